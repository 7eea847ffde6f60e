"""The distance to the part, from a depth sensor."""

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.features.channels import measured
from posetorch.geometry import perspective
from posetorch.geometry.camera import Camera
from posetorch.localizer.maps import Guesses
from posetorch.localizer.placement import Placement
from posetorch.localizer.sampling import offsets


def relief(
    depth: Tensor, guesses: Guesses, grid: Tensor, placement: Placement, camera: Camera
) -> Tensor:
    """(n, h, M): how many mm the surface at each cell is behind the pivot, along its ray.

    The pivot is where its apparent size puts it. Cells without depth are NaN.
    """
    pixels = (offsets(guesses, grid) + guesses.pose[..., :2, None]).mT
    size = constants.like(pixels, *depth.shape[:0:-1])
    filled, _ = measured(depth.to(pixels), "sensor")
    z = functional.grid_sample(
        filled[:, None], (2 * pixels + 1) / size - 1, "nearest", align_corners=False
    )[:, 0]
    pivot = placement.point(guesses.pose, camera)[:, :, None]
    ahead = perspective.facing(pivot)[..., 2]
    behind = ((camera.rays(pixels) * z[..., None] - pivot) * ahead).sum(dim=-1)
    return behind.where(z > 0, torch.nan)


def correction(seen: Tensor, expected: Tensor, cover: Tensor) -> Tensor:
    """(n, h) mm to add to the pivot's distance: the median over cells inside the part.

    It is NaN where under a tenth of them have depth.
    """
    inside = cover > 0.9
    errors = (seen - expected / cover).where(inside, torch.nan)
    enough = 10 * errors.isfinite().sum(dim=-1) > inside.sum(dim=-1)
    return errors.nanmedian(dim=-1).values.where(enough, torch.nan)


def along_rays(
    depth: Tensor, kind: str | None, camera: Camera | None, corner: tuple[int, int] = (0, 0)
) -> Tensor:
    """Sensor `depth` (n, H, W) as the distance from the camera, if that is known.

    Unlike z, that slopes the same way over the part wherever in the frame it is. Another
    `kind` of depth is left as it is.
    """
    if camera is None or kind != "sensor":
        return depth
    x, y = (
        torch.linspace(0, n - 1, 33) + start
        for n, start in zip(depth.shape[:0:-1], corner, strict=True)
    )
    lengths = camera.rays(torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1)).norm(dim=-1)
    coarse = lengths.to(depth)[None, None]
    return (
        depth
        * functional.interpolate(coarse, depth.shape[1:], mode="bilinear", align_corners=True)[0]
    )
