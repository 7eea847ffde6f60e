"""`Poses`: a table of poses with one row per image or instance."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.core.errors import InputError, choice
from posetorch.core.precision import full_precision
from posetorch.geometry import rotations

ANGLES = ("pitch", "yaw", "roll")
LABELLED = (*ANGLES, "x", "y", "z", "height")
QUANTITIES = (*LABELLED, "scale", "matrix")
_INDICES = ("image_index", "part", "track_id")
_COLUMNS = (*QUANTITIES, "covariance", "score", "found", *_INDICES)
_NAMES = (*_COLUMNS, "reason")
_DTYPES = {"found": torch.bool} | dict.fromkeys((*_INDICES, "reason"), torch.int64)
_SHAPES = {"matrix": (4, 4), "covariance": (6, 6)}


class Reason(IntEnum):
    """What lowered a score."""

    LOW_SCORE = 0
    SIZE_LIMIT = 1
    ANGLE_LIMIT = 2
    DEPTH = 3
    AMBIGUOUS = 4
    NO_START = 5


_STATUS = {
    Reason.LOW_SCORE: "low score",
    Reason.SIZE_LIMIT: "at the limit of the sizes searched",
    Reason.ANGLE_LIMIT: "at the limit of the angles searched",
    Reason.DEPTH: "depth disagrees",
    Reason.AMBIGUOUS: "ambiguous: another pose fits as well",
    Reason.NO_START: "no pose to refine",
}


def as_tensor(name: str, value: Any, dtype: torch.dtype | None = None) -> Tensor:
    """`value` as a tensor of `dtype`; by default float32, or the float that it is."""
    if isinstance(value, Tensor):
        keep = value.is_floating_point() if dtype is None else value.dtype == dtype
        return value if keep else value.to(dtype or torch.float32)
    try:
        array = np.array(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: expected numbers ({error})") from error
    return torch.from_numpy(array).to(dtype or torch.float32)


class Poses:
    """Columns of equal length N; a quantity that is not known is None.

    Attributes:
        pitch, yaw, roll: (N,) degrees.
        x, y: (N,) the pixel onto which the object's origin projects.
        z, height: (N,) mm from the camera along its axis, and above the belt.
        scale: (N,) apparent size relative to the training views.
        matrix: (N, 4, 4) object-to-camera transforms, in mm.
        covariance: (N, 6, 6) of the error of `matrix`: a rotation vector w in degrees, in the
            camera's axes, with R_true = exp(w) R; then the origin's shift in mm.
        score: (N,) from 0 to 1.
        found: (N,) bool. The pose is NaN where it is false.
        image_index: (N,) int64, the image that a detection is in.
        part: (N,) int64, an index into `PartSet.names`.
        track_id: (N,) int64, the same for one instance from frame to frame.
        reason: (N,) int64, the `Reason` that `status` gives where a row is not found.
    """

    pitch: Tensor | None = None
    yaw: Tensor | None = None
    roll: Tensor | None = None
    x: Tensor | None = None
    y: Tensor | None = None
    z: Tensor | None = None
    height: Tensor | None = None
    scale: Tensor | None = None
    matrix: Tensor | None = None
    covariance: Tensor | None = None
    score: Tensor | None = None
    found: Tensor | None = None
    image_index: Tensor | None = None
    part: Tensor | None = None
    track_id: Tensor | None = None
    reason: Tensor | None = None

    def __init__(self, **columns: Any) -> None:
        """Take each column as a tensor, array or list; a number serves every row."""
        self._fill(columns, None)

    def _fill(self, columns: dict[str, Any], count: int | None) -> None:
        """Set `columns` of `count` rows; by default, as many as the first has."""
        for name in columns.keys() - _NAMES:
            choice("Poses", name, _NAMES)
        given = {
            name: as_tensor(name, value, _DTYPES.get(name))
            for name, value in columns.items()
            if value is not None
        }
        if count is None:
            count = next((value.shape[0] for value in given.values() if value.ndim), 1)
        for name, value in given.items():
            shape = (count, *_SHAPES.get(name, ()))
            column = value if value.ndim else value.repeat(count)
            if column.shape != shape:
                raise InputError(f"{name}: expected shape {shape}, got {tuple(value.shape)}")
            setattr(self, name, column)

    @property
    def columns(self) -> dict[str, Tensor]:
        """The columns that are present, by name."""
        present = vars(self)
        return {n: present[n] for n in _COLUMNS if present.get(n) is not None}

    def tensors(self) -> dict[str, Tensor]:
        """All that `Poses(**...)` needs to make a copy."""
        return self.columns | ({} if self.reason is None else {"reason": self.reason})

    @property
    def status(self) -> list[str] | None:
        """For each row "found", or why it is not."""
        if self.found is None:
            return None
        reasons = [Reason.LOW_SCORE] * len(self) if self.reason is None else self.reason.tolist()
        rows = zip(self.found.tolist(), reasons, strict=True)
        return ["found" if found else _STATUS[reason] for found, reason in rows]

    def column(self, name: str, default: float | None = None) -> Tensor:
        """The column `name`; if it is absent, `default` in every row, or an error."""
        columns = self.columns
        if name in columns:
            return columns[name]
        if default is None or not columns:
            raise InputError(f"the poses have no {name}; they have {list(columns)}")
        like = next(iter(columns.values()))
        return like.new_full((len(like),), default, dtype=like.mul(1.0).dtype)

    @property
    def rotation(self) -> Tensor | None:
        """(N, 3, 3) Rz(roll) Rx(pitch) Ry(yaw), with absent angles taken as 0."""
        if not self.columns.keys() & set(ANGLES):
            return None
        angles = torch.stack([self.column(name, 0.0) for name in ANGLES])
        return rotations.from_angles(*angles)

    def __len__(self) -> int:
        return next((value.shape[0] for value in self.columns.values()), 0)

    def __getitem__(self, rows: Any) -> "Poses":
        rows = [rows] if isinstance(rows, int | np.integer) else rows
        return Poses(**{name: value[rows] for name, value in self.tensors().items()})

    def __repr__(self) -> str:
        return f"Poses({', '.join(f'{n}={v}' for n, v in self.columns.items())})"

    def replace(self, **columns: Any) -> "Poses":
        """A copy with `columns` set, or removed where they are None."""
        kept, copy = {n: v for n, v in self.tensors().items() if n not in columns}, Poses()
        vars(copy).update(kept)
        copy._fill(columns, next((value.shape[0] for value in kept.values()), None))
        return copy

    def to(self, device: torch.device | str) -> "Poses":
        """A copy on `device`."""
        upload = torch.device(device).type != "cpu"  # Only a download must be waited for.
        return Poses(**{n: v.to(device, non_blocking=upload) for n, v in self.tensors().items()})

    def transformed(self, transform: Any) -> "Poses":
        """A copy with `matrix` and `covariance` in another frame, such as a robot's.

        The other columns describe the image, and stay as they are.

        Args:
            transform: (4, 4) or (N, 4, 4) from the camera's frame to that one, in mm.
        """
        if self.matrix is None:
            raise InputError("transformed: the poses have no matrix; predict with a camera")
        given = as_tensor("transform", transform, torch.float64).cpu()
        if given.shape not in ((4, 4), (len(self), 4, 4)):
            raise InputError(
                f"transform: expected (4, 4) or ({len(self)}, 4, 4), got {tuple(given.shape)}"
            )
        turn, eye = given[..., :3, :3], torch.eye(4).double()
        is_rotation = torch.allclose(turn.mT @ turn, eye[:3, :3], atol=0.01)
        if not (is_rotation and (turn.det() > 0).all() and (given[..., 3, :] == eye[3]).all()):
            raise InputError("transform: expected a rotation and a shift, over 0, 0, 0, 1")
        both = torch.kron(eye[:2, :2].contiguous(), turn.contiguous()).to(self.matrix)
        with full_precision(self.matrix.device):
            return self.replace(
                matrix=given.to(self.matrix) @ self.matrix,
                covariance=None if self.covariance is None else both @ self.covariance @ both.mT,
            )

    def judged(self, min_score: float) -> "Poses":
        """A copy with `found` set from the score, and NaN poses where it is false."""
        found = self.column("score") >= min_score
        columns = self.tensors()
        for name in columns.keys() & {*QUANTITIES, "covariance"}:
            keep = found[:, None, None] if name in _SHAPES else found
            columns[name] = columns[name].where(keep, constants.like(columns[name], torch.nan))
        return Poses(**columns | {"found": found, "score": columns["score"].clone()})

    @staticmethod
    def cat(parts: Sequence["Poses"]) -> "Poses":
        """The rows of all `parts`, in order."""
        if len(parts) == 1:
            return parts[0]
        joined = {n: torch.cat([p.column(n) for p in parts]) for n in parts[0].columns}
        reasons = [p.reason for p in parts if p.reason is not None]
        return Poses(**joined, reason=torch.cat(reasons) if len(reasons) == len(parts) else None)
