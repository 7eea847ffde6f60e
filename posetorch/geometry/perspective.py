"""Between a pose as it appears along a ray, and the metric transform of a real camera."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.core.errors import InputError, choice
from posetorch.geometry import rotations
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import Poses

# For each name of the axis that points up: a turn from the mesh to the upright object.
_UPRIGHT = {
    "-y": ("x", 0.0),
    "y": ("x", 180.0),
    "z": ("x", 90.0),
    "-z": ("x", -90.0),
    "x": ("z", -90.0),
    "-x": ("z", 90.0),
}


def upright(up: str) -> Tensor:
    """The rotation (3, 3) that turns a mesh's `up` axis to -y, the top of the image."""
    axis, angle = _UPRIGHT[choice("up", str(up).removeprefix("+"), _UPRIGHT)]
    return rotations.about(axis, torch.tensor(angle)).round()


def facing(rays: Tensor) -> Tensor:
    """The least rotations (..., 3, 3) that turn the z axis onto `rays` (..., 3)."""
    # The reflection that swaps z and minus the ray, after one that negates z.
    halfway = functional.normalize(rays, dim=-1) + constants.like(rays, 0, 0, 1)
    signs = constants.like(rays, 1, 1, -1)
    weighted = (halfway * signs / halfway[..., 2:])[..., None, :]
    return constants.constant(rays, _negated_z).addcmul(halfway[..., None], weighted, value=-1)


def _negated_z() -> Tensor:
    return torch.tensor([1.0, 1.0, -1.0]).diag()


def stretch(camera: Camera, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """How the camera draws a small thing on the ray through `pixels` (..., 2).

    Returns:
        Its distortion (..., 2, 2), of determinant 1, and its pixels per radian (...).
    """
    frame, step = facing(camera.rays(pixels)).mT, 0.01
    ahead, aside = frame[..., 2:, :], frame[..., :2, :] * step
    change = (camera.project(ahead + aside) - camera.project(ahead - aside)).mT / (2 * step)
    (a, b), (c, d) = (row.unbind(-1) for row in change.unbind(-2))
    power = (a * d - b * c).abs().sqrt()
    return change / power[..., None, None], power


def magnification(camera: Camera, rays: Tensor) -> Tensor:
    """(...) the pixels per radian on `rays` (..., 3)."""
    if camera.distortion:
        return stretch(camera, camera.project(rays))[1]
    return camera.focal * (torch.linalg.vector_norm(rays, dim=-1) / rays[..., 2].abs()) ** 1.5


def transform(rotation: Tensor, translation: Tensor) -> Tensor:
    """(..., 4, 4) from (..., 3, 3) and (..., 3)."""
    top = functional.pad(torch.cat([rotation, translation[..., None]], dim=-1), (0, 0, 0, 1))
    top[..., 3, 3] = 1
    return top


def apparent(rotation: Tensor, translation: Tensor, camera: Camera) -> Poses:
    """The pose columns of upright objects at (N, 3, 3) and (N, 3) before `camera`."""
    seen = facing(translation / translation[:, 2:]).mT @ rotation
    pitch, yaw, roll = rotations.to_angles(seen)
    x, y = camera.project(translation).T
    return Poses(pitch=pitch, yaw=yaw, roll=roll, x=x, y=y, z=translation[:, 2])


def metric(poses: Poses, camera: Camera) -> tuple[Tensor, Tensor]:
    """Undo `apparent`."""
    rays = camera.rays(torch.stack([poses.column("x"), poses.column("y")], dim=1))
    angles = (poses.column(name, 0.0) for name in ("pitch", "yaw", "roll"))
    return facing(rays) @ rotations.from_angles(*angles), rays * poses.column("z")[:, None]


def cropped(camera: Camera, radius: float, distance: float) -> tuple[Camera, int]:
    """A camera of the same focal lengths whose square frame just holds the part."""
    fx, fy, _ = camera.matrix.diagonal().tolist()
    if distance < 1.2 * radius:
        raise InputError(
            f"distance: {distance:g} mm is too near for a part {2 * radius:.3g} mm across;"
            " check it, and the mesh's units"
        )
    across = 2 * max(fx, fy) * radius / math.sqrt(distance**2 - radius**2)
    if across < 12:
        raise InputError(
            f"distance: from {distance:g} mm the part, {2 * radius:.3g} mm across, covers"
            f" only {across:.1f} pixels; check it, and the mesh's units"
        )
    size = math.ceil(1.1 * across) + 4
    centre = (size - 1) / 2
    return Camera([[fx, 0, centre], [0, fy, centre], [0, 0, 1]], size=(size, size)), size
