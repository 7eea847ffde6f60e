"""From a pose in the image to a grasp in the robot's coordinates."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core.errors import InputError
from posetorch.geometry import perspective
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import Poses, as_tensor
from posetorch.geometry.rotations import about
from posetorch.grasp.geometry import Cylinder, height, resting
from posetorch.render.mesh import Mesh


@dataclass
class Grasps:
    """Where to grasp, in the robot's frame. Both vectors are NaN unless `found`.

    Attributes:
        point: (N, 3) the part's centre, in mm.
        axis: (N, 3) the unit vector along the part, towards its raised end.
        found: (N,) bool.
    """

    point: Tensor
    axis: Tensor
    found: Tensor


def rigid(transforms: Any, count: int) -> Tensor:
    """(count, 4, 4) float64 from one camera-to-robot transform, or one for each frame."""
    matrix = as_tensor("camera_to_robot", transforms, torch.float64).cpu()
    if matrix.shape not in ((4, 4), (1, 4, 4), (count, 4, 4)):
        raise InputError(
            f"camera_to_robot: expected (4, 4) or ({count}, 4, 4), got {tuple(matrix.shape)}"
        )
    matrix = matrix.expand(count, 4, 4)
    turn = matrix[:, :3, :3]
    whole = (turn.mT @ turn - torch.eye(3)).abs().amax(dim=(1, 2)) < 2e-3
    whole &= (matrix[:, 3] - torch.eye(4)[3]).abs().amax(dim=1) < 1e-6
    whole &= matrix.isfinite().all(dim=2).all(dim=1) & (turn.det() > 0)
    if not whole.all():
        raise InputError(
            f"camera_to_robot: transform {int(whole.byte().argmin())} is not rigid; expected a"
            " rotation and a translation in mm, above the row 0 0 0 1"
        )
    return matrix


def belt_in_camera(plane: Any, transforms: Tensor) -> tuple[Tensor, Tensor]:
    """The direction into the belt (N, 3), and each camera's height (N,) above it."""
    terms = as_tensor("belt", plane, torch.float64).cpu()
    if terms.shape != (4,) or not (terms.isfinite().all() and terms[:3].any()):
        raise InputError("belt: expected the plane (a, b, c, d) with ax + by + cz + d = 0")
    seen = terms / terms[:3].norm() @ transforms
    down = -seen[:, :3] * seen[:, 3:].sign()
    if not ((seen[:, 3].abs() > 10) & (down[:, 2] > 0)).all():
        raise InputError(
            "camera_to_robot: the camera is within 10 mm of the belt or looks away from it;"
            " are the transform and the plane in mm, and from the camera to the robot?"
        )
    return down, seen[:, 3].abs()


def _labelled_axes(tilts: Tensor, sense: Tensor, offset: Tensor) -> Tensor:
    return resting(tilts[..., 0], sense * tilts[..., 1] + offset)[..., 0]


def heading_convention(mount: Tensor, tilts: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
    """The sense and the offset that take yaw labels to headings in the belt's frame.

    They are those under which the axis of each training view at `tilts` (T, 2), seen
    through `mount` (3, 3), runs along its silhouette, `turns` (T, 2). From straight
    above, that leaves open which end is raised: at yaw 0 it is the one to the right, or
    if the part is then upright in the image, the one below.
    """
    sense, offset = (
        torch.cartesian_prod(torch.tensor([1.0, -1.0]), torch.arange(-180.0, 180, 0.5)).double().T
    )
    axes = (_labelled_axes(tilts, sense[:, None], offset[:, None]) @ mount.T)[..., :2]
    misfit = (axes[..., 0] * turns[:, 1] - axes[..., 1] * turns[:, 0]).square().mean(dim=1)
    best = (misfit + 1e-3 * ((offset <= -80) | (offset > 100))).argmin()
    return sense[best], offset[best]


def grasps(
    poses: Poses,
    geometry: Cylinder | Mesh,
    camera: Camera,
    transforms: Tensor,
    plane: Any,
    mount: float | None,
    taught: tuple[Tensor, Tensor],
) -> Grasps:
    """Intersect each ray with the plane that the part's centre is in.

    Args:
        mount: The training camera's tilt, if the views were rendered. Otherwise the
            camera is taken to be tilted as it was then.
        taught: Some training poses and their silhouettes' directions.
    """
    down, altitude = belt_in_camera(plane, transforms)
    x, y, pitch, yaw = (poses.column(n).cpu().double() for n in ("x", "y", "pitch", "yaw"))
    tilts = torch.stack([pitch, yaw], dim=1)
    if mount is None:
        mounts = perspective.facing(down)
        sense, offset = heading_convention(mounts[0], *(t.cpu().double() for t in taught))
    else:
        mounts, sense, offset = (
            about("x", -down.new_tensor(mount)),
            down.new_ones(()),
            down.new_zeros(()),
        )
    # The labels are as the part looks along its ray, not along the camera's axis.
    rays = camera.rays(torch.stack([x, y], dim=1))
    axis = (perspective.facing(rays) @ mounts @ _labelled_axes(tilts, sense, offset)[..., None])[
        ..., 0
    ]
    rise = -(axis * down).sum(dim=1).clamp(-1, 1).asin().rad2deg()
    reach = (altitude - height(geometry, rise)) / (rays * down).sum(dim=1)
    found = poses.column("found").cpu() & (reach > 0)
    point = transforms @ functional.pad(rays * reach[:, None], (0, 1), value=1.0)[..., None]
    vectors = (point[:, :3, 0], (transforms[:, :3, :3] @ axis[..., None])[..., 0])
    like = poses.column("x")
    point, axis = (v.where(found[:, None], torch.nan).to(like) for v in vectors)
    return Grasps(point, axis, found.to(like.device))
