"""How well a mesh's normals and colours explain the image within its outline, under any light.

The outline is the same for a box that is turned over, or a can that is turned about its axis.
What lies within it is not. It is a measure for every pose, and an objective for a tracked one.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.localizer.model.shape import Shape
from posetorch.localizer.refine.outline import OPPONENT
from posetorch.localizer.refine.sight import Rigid, Sight, slopes
from posetorch.localizer.tuning import Fitting

_TAPS = ((-1.0, -1.0), (-1.0, 1.0), (1.0, -1.0), (1.0, 1.0))
_TAP_SPACING = 0.015  # Radii: the four taps blur as much as `Shape.looks` is blurred.
_DARK = 0.25  # Of the mean brightness, added before the logarithm, since shadows are noisy.
_LEAST_HUE = 0.03  # A spread of log hues that is only noise.
# Added to the mean square of each row of the regression: a constant; a slope across the part; the
# normal; and its second-order harmonics, which a lamp gives less of.
_LIGHT_RIDGES = (1e-6, *[0.003] * 5, *[0.012] * 6)
_PAINT_RIDGE, _IMAGE_RIDGE = 0.0003, 0.0001  # The same for the mesh's tones, and the image's.
_TAIL = 4.0  # The squared deviations from which a tone is doubted.
_SMOOTH = 3  # The first rows, which any patch of the image may follow.


class Tones(NamedTuple):
    """The image at the F surface points of (n, k) poses.

    Attributes:
        arms: (n, k, F, 3) from the pivot to each.
        weights: (n, k, 1, F) equal for those that are shown, with a sum of 1.
        taps: (n, C, k, 4, F) the colours around each, a `spacing` of mm away along x and y.
        dark: (n, k, 1, 1) what is added to those before the logarithm.
        paint, seen: (n, k, 3, F) the mesh's and the image's log brightness and hues, centred.
        terms: (n, k, 12, F) the rows of the regression that a light has.
    """

    arms: Tensor
    weights: Tensor
    taps: Tensor
    spacing: float
    dark: Tensor
    paint: Tensor
    seen: Tensor
    terms: Tensor


def read_tones(
    shape: Shape,
    sight: Sight,
    pose: Rigid,
    rows: Tensor,
    shown: Tensor,
    radii: float = _TAP_SPACING,
) -> Tones:
    """At the `rows` (n, k, F) of the surface that are `shown`, with taps that many `radii` away."""
    assert shape.looks is not None
    arms = shape.surface[rows, :3] @ pose.rotation.mT
    normals, paint = shape.looks[rows].mT.chunk(2, dim=2)
    grid, zoom = sight.grid(arms + pose.point[:, :, None]), sight.camera.focal / pose.point[..., 2]
    taps = constants.like(grid, *_TAPS)[:, None] * sight.pixel() * (spacing := radii * shape.radius)
    taps = sight.colors(grid[:, :, None] + taps * zoom[..., None, None, None])
    weights = (shown & (grid.abs().amax(dim=-1) < 1))[:, :, None].to(grid)
    weights = weights / weights.sum(dim=-1, keepdim=True).clamp_min(1)
    colors = torch.stack(torch.broadcast_tensors(paint, taps.mean(dim=3).movedim(1, 2)))
    dark = _DARK * (colors.mean(dim=3, keepdim=True) * weights).sum(dim=-1, keepdim=True) + 1e-3
    logs = constants.like(grid, *OPPONENT) @ (colors + dark).log()
    logs = logs - (logs * weights).sum(dim=-1, keepdim=True)
    normals = pose.rotation @ normals
    squares = normals.square(), normals * normals.roll(1, dims=2)
    place = arms.mT[:, :, :2] / shape.radius
    terms = torch.cat([torch.ones_like(weights), place, normals, *squares], dim=2)
    return Tones(arms, weights, taps, spacing, dark[1], logs[0], logs[1], terms)


def residuals(tones: Tones, pose: Rigid, tuning: Fitting) -> tuple[Tensor, Tensor]:
    """(n, k, 3 F, 7) how far each tone is off the lit mesh's, and its slopes; and its weight.

    Brightness and each hue count as far as the mesh explains them, so a print counts for little.
    """
    weights, seen, terms = tones.weights, tones.seen, torch.cat([tones.terms, tones.paint], dim=2)
    ridges = constants.like(seen, *_LIGHT_RIDGES, *[_PAINT_RIDGE] * 3).diag()
    weighted = terms * weights
    light = torch.linalg.solve_ex(weighted @ terms.mT + ridges, weighted @ seen.mT).result
    left = seen - light.mT @ terms
    variance, whole = (torch.stack([left, seen]).square() @ weights.mT).add(_LEAST_HUE**2).unbind()
    logs = (tones.taps.movedim(1, 3) + tones.dark[..., None]).log().expand(-1, -1, -1, 3, -1)
    steps = constants.like(seen, *_TAPS).T @ (constants.like(seen, *OPPONENT) @ logs).flatten(3)
    across = steps.mT.unflatten(2, (3, -1)) / (len(_TAPS) * tones.spacing)
    points = (tones.arms + pose.point[:, :, None])[:, :, None]
    away = -(across * points[..., :2]).sum(dim=4, keepdim=True) / points[..., 2:]
    rows = slopes(tones.arms[:, :, None], torch.cat([across, away], dim=4))
    rows = torch.cat([left[..., None], rows], dim=4) * (_TAIL * variance).rsqrt()[..., None]
    telling = tuning.shading_weight * (1 - variance / whole).square()
    return rows.flatten(2, 3), (telling * (weights > 0)).flatten(2)


def measures(tones: Tones) -> dict[str, Tensor]:
    """Each (n, k) from 0 to 1.

    `shading` is the squared share of the brightness's variance that the mesh explains, and `hues`
    the squared correlation of the image's hues with the mesh's.
    """
    weights, logs = tones.weights, torch.stack([tones.paint, tones.seen])
    terms = torch.cat([tones.terms, *logs[:, :, :, :1]], dim=2)
    ridges = constants.like(terms, *_LIGHT_RIDGES, _PAINT_RIDGE, _IMAGE_RIDGE).diag()
    products = (terms * weights) @ terms.mT + ridges
    # The last row of the factor has what each term explains beyond those before it.
    shares = torch.linalg.cholesky_ex(products).L[..., -1, _SMOOTH:].square()
    found = {"shading": (1 - shares[..., -1] / shares.sum(dim=-1)).square()}
    if tones.taps.shape[1] > 1:
        hues = logs[:, :, :, 1:]
        spreads = (hues.square() * weights).sum(dim=(3, 4)) + _LEAST_HUE**2
        together = (hues.prod(dim=0) * weights).sum(dim=(2, 3))
        found["hues"] = together.relu().square() / spreads.prod(dim=0)
    return found
