"""How well a mesh's normals and colours explain the image within its outline, under any light.

The outline is the same for a box that is turned over, or a can that is turned about its axis.
What lies within it is not.
"""

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.localizer.model.shape import Shape
from posetorch.localizer.refine.outline import OPPONENT
from posetorch.localizer.refine.sight import Rigid, Sight

_TAPS = ((-1.0, -1.0), (-1.0, 1.0), (1.0, -1.0), (1.0, 1.0))
_TAP_SPACING = 0.015  # Radii: the four taps blur as much as `Shape.looks` is blurred.
_DARK = 0.25  # Of the mean brightness, added before the logarithm, since shadows are noisy.
_LEAST_HUE = 0.03  # A spread of log hues that is only noise.
# Added to the mean square of each row of the regression: a constant; a slope across the part; the
# normal; its second-order harmonics, which a lamp gives less of; the mesh's brightness.
# The last is the noise of the image's.
_RIDGES = (1e-6, *[0.003] * 5, *[0.012] * 6, 0.0003, 0.0001)
_SMOOTH = 3  # The first rows, which any patch of the image may follow.


def measures(
    shape: Shape, sight: Sight, pose: Rigid, rows: Tensor, shown: Tensor
) -> dict[str, Tensor]:
    """Each (n, k) from 0 to 1, at the `rows` (n, k, F) of the surface that are `shown`.

    `shading` is the squared share of the brightness's variance that the mesh explains, and `hues`
    the squared correlation of the image's hues with the mesh's.
    """
    assert shape.looks is not None
    arms, (normals, paint) = (
        shape.surface[rows, :3] @ pose.rotation.mT,
        shape.looks[rows].mT.chunk(2, dim=2),
    )
    grid, zoom = sight.grid(arms + pose.point[:, :, None]), sight.camera.focal / pose.point[..., 2]
    taps = constants.like(grid, *_TAPS)[:, None] * sight.pixel() * (_TAP_SPACING * shape.radius)
    seen = sight.colors(grid[:, :, None] + taps * zoom[..., None, None, None]).mean(dim=3)
    weights = (shown & (grid.abs().amax(dim=-1) < 1))[:, :, None].to(grid)
    weights = weights / weights.sum(dim=-1, keepdim=True).clamp_min(1)

    def centred(values: Tensor) -> Tensor:
        return values - (values * weights).sum(dim=-1, keepdim=True)

    colors = torch.stack(torch.broadcast_tensors(paint, seen.movedim(1, 2)))
    usual = (colors.mean(dim=3, keepdim=True) * weights).sum(dim=-1, keepdim=True)
    logs = centred(constants.like(grid, *OPPONENT) @ (colors + (_DARK * usual + 1e-3)).log())
    normals = pose.rotation @ normals
    squares = normals.repeat(1, 1, 2, 1) * torch.cat([normals, normals.roll(1, dims=2)], dim=2)
    place = arms.mT[:, :, :2] / shape.radius
    terms = torch.cat(
        [torch.ones_like(weights), place, normals, squares, *logs[:, :, :, :1]], dim=2
    )
    products = (terms * weights) @ terms.mT + constants.like(grid, *_RIDGES).diag()
    # The last row of the factor has what each term explains beyond those before it.
    shares = torch.linalg.cholesky_ex(products).L[..., -1, _SMOOTH:].square()
    found = {"shading": (1 - shares[..., -1] / shares.sum(dim=-1)).square()}
    if len(seen[0]) > 1:
        hues = logs[:, :, :, 1:]
        spreads = (hues.square() * weights).sum(dim=(3, 4)) + _LEAST_HUE**2
        together = (hues.prod(dim=0) * weights).sum(dim=(2, 3))
        found["hues"] = together.relu().square() / spreads.prod(dim=0)
    return found
