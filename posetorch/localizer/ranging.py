"""The distance to the part, from a depth sensor."""

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.features.channels import measured
from posetorch.features.pyramid import homogeneous
from posetorch.geometry import perspective
from posetorch.geometry.camera import Camera
from posetorch.localizer.features import sampling
from posetorch.localizer.model.placement import Placement

_INSIDE = 0.9  # The alpha from which a cell is clear of the outline, where depth is ragged.
_LEAST_MEASURED = 0.1  # Of those cells; fewer could all be strays.


def relative_depth(
    depth: Tensor,
    pose: Tensor,
    grid: Tensor,
    placement: Placement,
    camera: Camera,
    corners: Tensor | float = 0.0,
) -> Tensor:
    """(n, k, M): how many mm the surface at each cell is behind the pivot, along its ray.

    The pivot is where the apparent size of `pose` (n, k, 6) puts it. Cells without depth
    are NaN. `corners` (n, 1, 1, 2) are where `depth` starts in its frames.
    """
    warp = perspective.stretch(camera, pose[..., :2])[0]
    pixels = (sampling.affine(pose, warp) @ homogeneous(grid)).mT
    size = constants.like(pixels, *depth.shape[:0:-1])
    z = functional.grid_sample(
        depth.to(pixels)[:, None],
        (2 * (pixels - corners) + 1) / size - 1,
        "nearest",
        align_corners=False,
    )
    z, _ = measured(z[:, 0], "sensor")
    pivot = placement.point(pose, camera)[:, :, None]
    ahead = functional.normalize(pivot, dim=-1)
    behind = ((camera.rays(pixels) * z[..., None] - pivot) * ahead).sum(dim=-1)
    return behind.where(z > 0, torch.nan)


def correction(seen: Tensor, expected: Tensor, alpha: Tensor) -> Tensor:
    """(n, k) mm to add to the pivot's distance: the median over cells inside the part.

    It is NaN where too few of them have depth.
    """
    inside = alpha > _INSIDE
    errors = (seen - expected / alpha).where(inside, torch.nan)
    enough = errors.isfinite().sum(dim=-1) > _LEAST_MEASURED * inside.sum(dim=-1)
    return errors.nanmedian(dim=-1).values.where(enough, torch.nan)
