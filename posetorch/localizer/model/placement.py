"""Between users' poses, which are of the object's origin, and those of its middle.

The model's grid is centred on the part. An origin far from the part, a perspective
camera and a changing distance all come down to a pose (x, y, roll, pitch, yaw, log
scale) of that middle, the pivot, along the ray through it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.core.errors import InputError
from posetorch.core.records import Record
from posetorch.data.views import Views
from posetorch.geometry import perspective, rotations
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import Poses

_DEFAULTS = {"x": torch.nan, "y": torch.nan, "roll": 0, "pitch": 0, "yaw": 0, "scale": 1}


def _packed(poses: Poses) -> Tensor:
    pose = torch.stack([poses.column(name, v) for name, v in _DEFAULTS.items()], dim=1)
    return torch.cat([pose[:, :5], pose[:, 5:].log()], dim=1)


def _rotation(pose: Tensor) -> Tensor:
    return rotations.composed(pose[..., 2:5], "zxy")


@dataclass
class Placement(Record, kind="localizer.placement"):
    """Where the model's grid sits on the object.

    Attributes:
        pivot: (3,) from the origin to the part's middle, in the upright object's frame,
            in pixels at scale 1. None if the origin is near enough to serve.
        pixels_per_mm: At scale 1, if the training views had a camera and z.
        focal: That camera's focal length, in pixels.
        up: The mesh's axis that points up.
    """

    pivot: Tensor | None = None
    pixels_per_mm: float | None = None
    focal: float | None = None
    up: str = "-y"

    @classmethod
    def of(cls, views: Views) -> "Placement":
        """What the views' labels say; the pivot is left to `pivot_of`."""
        ups = set(views.labels.get("up", ["-y"]))
        if len(ups) > 1:
            raise InputError(f"up: the views disagree about it: {sorted(ups)}")
        perspective.upright(up := ups.pop())
        poses = views.poses
        if views.camera is None or poses.z is None or poses.x is None or poses.y is None:
            return cls(up=up)
        if poses.z.median() <= 0:
            raise InputError("z: expected distances in front of the camera, in mm")
        focal = views.camera.focal
        return cls(None, focal / float(poses.z.median()), focal, up)

    def pivot_of(self, poses: Poses, camera: Camera | None, middles: Tensor) -> Tensor:
        """The point of the object that projects nearest to the pixels `middles` (n, 2)."""
        if camera is None or self.pixels_per_mm is None:
            pose = _packed(poses).to(middles)
            rows = _rotation(pose)[:, :2] * pose[:, 5:, None].exp()
            wanted = (middles - pose[:, :2]).nan_to_num()
        else:
            rotation, origin = (p.to(middles) for p in perspective.metric(poses, camera))
            rays = camera.rays(middles)[:, :2]
            rows = rotation[:, :2] - rays[..., None] * rotation[:, 2:]
            wanted = (rays * origin[:, 2:] - origin[:, :2]) * self.pixels_per_mm
        rows = rows.flatten(0, 1)
        normal = rows.T @ rows + 1e-4 * len(rows) * torch.eye(3).to(rows)
        return torch.linalg.solve(normal, rows.T @ wanted.flatten())

    def inward(self, poses: Poses, camera: Camera | None = None) -> Tensor:
        """The pivot's poses (N, 6); x and y are NaN where `poses` have none."""
        pose = _packed(poses)
        if camera is None or self.pixels_per_mm is None:
            return pose if self.pivot is None else self._shifted(pose, self.pivot)
        rotation, point = perspective.metric(poses, camera)
        if self.pivot is not None:
            point = point + rotation @ self.pivot.to(point) / self.pixels_per_mm
            pose = _packed(perspective.apparent(rotation, point, camera))
        scale = perspective.magnification(camera, point) / point.norm(dim=1)
        return torch.cat([pose[:, :5], (scale / self.pixels_per_mm).log()[:, None]], dim=1)

    def given(self, poses: Poses, camera: Camera | None) -> Tensor:
        """As `inward`, for a caller's `poses`, whose `matrix` decides if there is a camera."""
        if camera is not None and poses.matrix is not None:
            rotation = poses.matrix[:, :3, :3] @ perspective.upright(self.up).to(poses.matrix).T
            poses = perspective.apparent(rotation, poses.matrix[:, :3, 3], camera)
        elif poses.x is None or poses.y is None:
            raise InputError(
                f"poses: expected x and y, or with a camera a matrix; got {list(poses.columns)}"
            )
        return self.inward(poses, None if poses.z is None else camera)

    @staticmethod
    def _shifted(pose: Tensor, offset: Tensor) -> Tensor:
        shift = (_rotation(pose) @ offset.to(pose))[:, :2] * pose[:, 5:].exp()
        return pose + functional.pad(shift, (0, 4))

    def point(self, pose: Tensor, camera: Camera) -> Tensor:
        """The pivot (..., 3) in the camera's frame, by its apparent size."""
        assert self.pixels_per_mm is not None
        rays = functional.normalize(camera.rays(pose[..., :2]), dim=-1)
        distance = perspective.magnification(camera, rays) / (
            self.pixels_per_mm * pose[..., 5].exp()
        )
        return rays * distance[..., None]

    def rigid(self, pose: Tensor, camera: Camera) -> tuple[Tensor, Tensor]:
        """The upright part's rotation (..., 3, 3) and its `point`, from `pose` (..., 6)."""
        point = self.point(pose, camera)
        return perspective.facing(point) @ _rotation(pose), point

    def apparent(self, rotation: Tensor, point: Tensor, camera: Camera) -> Tensor:
        """Undo `rigid`."""
        assert self.pixels_per_mm is not None
        pitch, yaw, roll = rotations.to_angles(perspective.facing(point).mT @ rotation)
        pixel = camera.project(point)
        scale = perspective.magnification(camera, point) / (self.pixels_per_mm * point.norm(dim=-1))
        return torch.cat([pixel, torch.stack([roll, pitch, yaw, scale.log()], dim=-1)], dim=-1)

    def outward(self, pose: Tensor) -> Poses:
        """Undo `inward` without a camera."""
        pose = pose if self.pivot is None else self._shifted(pose, -self.pivot)
        x, y, roll, pitch, yaw, log_scale = pose.unbind(dim=1)
        return Poses(x=x, y=y, roll=roll, pitch=pitch, yaw=yaw, scale=log_scale.exp())

    def outward_metric(
        self, pose: Tensor, rotation: Tensor, point: Tensor, camera: Camera
    ) -> Poses:
        """Undo `inward` for a part that is at `rigid`'s pair, and add the mesh's transform."""
        assert self.pixels_per_mm is not None
        poses = self.outward(pose).replace(z=point[:, 2])
        if self.pivot is not None:
            point = point - rotation @ self.pivot / self.pixels_per_mm
            poses = perspective.apparent(rotation, point, camera).replace(scale=poses.scale)
        upright = constants.constant(pose, perspective.upright, self.up)
        return poses.replace(matrix=perspective.transform(rotation @ upright, point))
