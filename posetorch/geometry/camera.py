"""`Camera`: a pinhole with OpenCV's lens distortion."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.core.errors import InputError, positive, whole
from posetorch.core.records import Record
from posetorch.geometry.poses import as_tensor


class Camera(Record, kind="camera"):
    """Intrinsics, in pixels.

    Attributes:
        matrix: (3, 3) float64, [[fx, 0, cx], [0, fy, cy], [0, 0, 1]].
        distortion: OpenCV's (k1, k2, p1, p2, k3, k4, k5, k6); the rest are 0.
        size: The frame's (width, height), if it is known.
        depth_scale: Millimetres per unit of the camera's depth files, if the file that it was
            read from says. It is not saved, and plays no part in comparisons.
    """

    depth_scale: float | None = None

    def __init__(self, matrix: Any, distortion: Any = (), size: Any = None) -> None:
        self.matrix = as_tensor("camera", matrix, torch.float64).cpu()
        if self.matrix.shape != (3, 3):
            raise InputError(f"camera: expected a 3 x 3 matrix, got {tuple(self.matrix.shape)}")
        (fx, _, _), (below, fy, _), last = self.matrix.tolist()
        pinhole = fx > 0 and fy > 0 and below == 0 and last == [0, 0, 1]
        if not (pinhole and self.matrix.isfinite().all()):
            raise InputError(
                "camera: expected [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with positive"
                f" focal lengths, got {self.matrix.tolist()}"
            )
        terms = as_tensor("distortion", distortion, torch.float64).flatten()
        if len(terms) not in (0, 4, 5, 8) or not terms.isfinite().all():
            raise InputError(
                f"distortion: expected 4, 5 or 8 of OpenCV's terms, got {terms.tolist()}"
            )
        self.distortion = tuple(terms.tolist()) if terms.any() else ()
        self.size = size and tuple(whole("camera size", side) for side in size)

    def __repr__(self) -> str:
        return f"Camera({self.matrix.tolist()}, {self.distortion}, {self.size})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Camera) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    @cached_property
    def focal(self) -> float:
        """The geometric mean of the focal lengths, in pixels."""
        return float(self.matrix[0, 0] * self.matrix[1, 1]) ** 0.5

    @cached_property
    def _affines(self) -> list[Any]:
        """The columns of the maps to pixels and back."""
        return [[*map(tuple, m[:2].T.tolist())] for m in (self.matrix, self.matrix.inverse())]

    @classmethod
    def of(cls, camera: Any) -> "Camera":
        """A `Camera` as it is, or from a 3 x 3 matrix or a file."""
        if isinstance(camera, Camera):
            return camera
        return cls.read(camera) if isinstance(camera, str | Path) else cls(camera)

    @classmethod
    def read(cls, path: str | Path) -> "Camera":
        """Read BOP's `camera.json`, or a file of OpenCV, ROS or RealSense, or a bare matrix."""
        from posetorch.io.calibration import read_calibration

        file = read_calibration(path)
        try:
            camera = cls(file.matrix, file.terms, file.size)
            if file.depth_scale is not None:
                camera.depth_scale = positive("depth_scale", file.depth_scale)
            return camera
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    def fields(self) -> dict[str, Any]:
        """What `read` takes."""
        (fx, _, cx), (_, fy, cy), _ = self.matrix.tolist()
        fields: dict[str, Any] = {
            "fx": fx,
            "fy": fy,
            "cx": cx,
            "cy": cy,
            "distortion": self.distortion,
        }
        if self.matrix[0, 1]:  # A skew has no name of its own.
            fields = {"camera_matrix": self.matrix.tolist(), "distortion": self.distortion}
        return fields | dict(zip(("width", "height"), self.size or (), strict=False))

    def _lens(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The radial gain (..., 1) and the tangential shift (..., 2) at `points`."""
        k1, k2, p1, p2, k3, k4, k5, k6 = (*self.distortion, *(0.0,) * 8)[:8]
        x, y = points.unbind(-1)
        r2 = x * x + y * y
        gain = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
        gain = gain / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))
        dx = 2 * p1 * x * y + p2 * (r2 + 2 * x * x)
        dy = 2 * p2 * x * y + p1 * (r2 + 2 * y * y)
        return gain[..., None], torch.stack([dx, dy], dim=-1)

    def project(self, points: Tensor) -> Tensor:
        """The pixels (..., 2) of `points` (..., 3) in the camera's frame."""
        plane = points[..., :2] / points[..., 2:]
        if self.distortion:
            gain, shift = self._lens(plane)
            plane = plane * gain + shift
        return _mapped(self._affines[0], plane)

    def rays(self, pixels: Tensor) -> Tensor:
        """The points (..., 3) at z = 1 that project onto `pixels` (..., 2)."""
        plane = distorted = _mapped(self._affines[1], pixels)
        for _ in range(20 if self.distortion else 0):
            gain, shift = self._lens(plane)
            plane = (distorted - shift) / gain
        return torch.nn.functional.pad(plane, (0, 1), value=1.0)


def _mapped(columns: Any, points: Tensor) -> Tensor:
    """`points` (..., 2) under an affine map's `columns`, with no product for autocast to lower."""
    by_x, by_y, shift = constants.like(points, *columns)
    return shift.addcmul(by_x, points[..., :1]).addcmul(by_y, points[..., 1:])
