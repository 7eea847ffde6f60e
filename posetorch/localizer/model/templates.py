"""The model's mean at many rotations, as templates to correlate frames with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.bases.directions import direction, spaced
from posetorch.core import constants
from posetorch.core.linalg import principal_axes
from posetorch.core.records import Record
from posetorch.features import filters
from posetorch.geometry import rotations
from posetorch.localizer.features.planes import Plane, alike, column
from posetorch.localizer.features.sampling import unspin
from posetorch.localizer.model.charts import Charts, roll_excess
from posetorch.localizer.model.level import Level
from posetorch.localizer.model.pattern import LOOK_SAMPLES, Pattern
from posetorch.localizer.tuning import Proposing

_TILT_STEP = 10.0  # No training view is further than this from a template, in degrees.
_ENERGY, _MAX_RANK = 0.85, 160  # What the basis images keep of the templates.
_MOST_TILTS, _SAMPLED = 512, 1500  # Templates at one roll; and those that the basis is fitted to.
_OUTLINE_WEIGHT = 1.5  # Edges hold across changes of light and background; colours less.


@dataclass
class Templates(Record, kind="localizer.templates"):
    """T templates of unit length, as mixes of a few basis images.

    Attributes:
        kernels: (rank, C, side, side), one pixel to a cell.
        mixes: (rank, T).
        angles: (T, 3) roll, pitch and yaw in the chart.
        charts: (T,) int64.
        weights: (C, 1, 1) how much each plane is trusted.
    """

    kernels: Tensor
    mixes: Tensor
    angles: Tensor
    charts: Tensor
    weights: Tensor

    def only(self, planes: list[int]) -> "Templates":
        """For frames in which the other planes are 0."""
        return replace(self, kernels=self.kernels[:, planes], weights=self.weights[planes])


def contrast(planes: Sequence[Plane], values: Tensor, tuning: Proposing) -> Tensor:
    """`values` (n, C, h, w) with the length of each kind bounded, and mostly their detail."""
    brightness, direction, hue = tuning.saturations
    limits = ((brightness if p.lit else direction if p.spin else hue,) for p in planes)
    sharpening = ((0 if p.lit else tuning.sharpening,) for p in planes)
    lit = column(planes, "lit", values)[..., None]
    if any(plane.lit for plane in planes):
        values = values.addcmul(lit, filters.gaussian_blur(values, tuning.nearby), value=-1)
    values = values / constants.like(values, *limits)[..., None]
    kin = alike(planes, values, "lit").expand(len(values), -1, -1)
    lengths = constants.like(values, 1.0).baddbmm(kin, values.square().flatten(2))
    values = values * lengths.rsqrt().view_as(values)
    if not tuning.sharpening:
        return values
    blurred = filters.gaussian_blur(values, tuning.nearby)
    return values.addcmul(constants.like(values, *sharpening)[..., None], blurred, value=-1)


def _distinct(directions: Tensor, symmetries: Tensor) -> Tensor:
    """(n,) true for enough of the `directions` (n, 3) that their `symmetries` give the rest.

    Of those that are alike, the one nearest to the first stands for all.
    """
    if len(symmetries) == 1:
        return torch.ones_like(directions[:, 0], dtype=torch.bool)
    first, near = directions[len(directions) // 3], math.cos(math.radians(_TILT_STEP / 2))
    order = (directions @ first).argsort(descending=True)
    kept, left = torch.zeros_like(order, dtype=torch.bool), directions[order]
    while len(order):
        kept[order[0]] = True
        others = (left @ (symmetries @ left[0]).T).amax(dim=1) < near
        order, left = order[others], left[others]
    return kept


def _means(
    planes: Sequence[Plane], level: Level, design: Tensor, tuning: Proposing
) -> tuple[Tensor, Tensor]:
    """The mean (n, C, side, side) at each `design`, as correlated; and the planes' weights."""
    mean = level.density.mean(design)
    alpha = level.covered(design)[:, None]
    # The background is taken to be as bright as the part, and otherwise blank.
    lit = column(planes, "lit", mean) > 0
    level_of = mean.sum(dim=2, keepdim=True) / alpha.sum(dim=2, keepdim=True)
    mean = mean - lit * level_of * alpha
    noise = level.density.variance
    reach = round(float(level.grid.abs().max()) / level.cell)
    side = 2 * reach + 1
    x, y = (level.grid / level.cell).round().long() + reach
    pictures = mean.new_zeros(*mean.shape[:2], side, side)
    pictures[..., y, x] = mean
    typical = ((noise * alpha).sum(dim=(0, 2)) / alpha.sum())[:, None]
    stress = 1 + (_OUTLINE_WEIGHT - 1) * column(planes, "outline", mean)
    weights = (typical.rsqrt() * stress)[..., None]
    support = mean.new_zeros(side, side)
    support[y, x] = 1
    pictures = contrast(planes, pictures, tuning) * support * weights
    pictures = pictures - support * pictures.sum(dim=(2, 3), keepdim=True) / support.sum()
    return pictures, weights


def make_templates(
    planes: Sequence[Plane],
    level: Level,
    charts: Charts,
    angles: Tensor,
    rolls: tuple[float, float] | None,
    tuning: Proposing,
    symmetries: Tensor | None = None,
) -> Templates:
    """Templates near all the training `angles` (n, 3), at each allowed roll.

    Views that the `symmetries` (S, 3, 3) make alike share one, if any roll is allowed.
    """
    if symmetries is not None and rolls is None:
        angles = angles[_distinct(direction(angles[:, 1:]), symmetries)]
    home = charts.home(angles)
    tilts = charts.inside(angles, home)[:, 1:]
    rows = spaced(tilts, home, _TILT_STEP, _MOST_TILTS)
    if isinstance(level, Pattern) and level.looks is not None:
        pictures, weights = (
            contrast(planes, level.looks, tuning),
            level.grid.new_ones(len(planes), 1, 1),
        )
        rows, reach = rows.expand(len(pictures)), pictures.shape[-1] // LOOK_SAMPLES // 2
    else:
        pictures, weights = _means(planes, level, level.basis(tilts[rows], home[rows]), tuning)
        reach = pictures.shape[-1] // 2
    side, apart = 2 * reach + 1, 4 * tuning.turn
    steps = torch.arange(-reach, reach + 1).to(pictures) / (reach + 0.5)
    square = torch.cartesian_prod(steps, steps).flip(1).T
    turned, kept = [], []
    for roll in (index * apart - 180 for index in range(round(360 / apart))):
        back = pictures.new_tensor(-roll)
        here = functional.pad(tilts[rows], (1, 0), value=roll)
        allowed = torch.ones_like(rows, dtype=torch.bool)
        if rolls is not None:
            excess = roll_excess(charts.outside(here, home[rows]), rolls)
            allowed = excess <= apart / 2
        grid = (rotations.in_plane(back) @ square).T.expand(len(rows), 1, -1, -1)
        values = functional.grid_sample(pictures, grid, "bicubic", align_corners=False)
        turned.append(unspin(planes, values[:, :, 0], back)[allowed])
        kept.append(torch.cat([here, home[rows, None]], dim=1)[allowed])
    bank = functional.normalize(torch.cat(turned).flatten(1), dim=1)
    sample = bank[:: 1 + len(bank) // _SAMPLED]
    singular, axes = principal_axes(sample, min(_MAX_RANK, *sample.shape))
    rank = int((singular.square().cumsum(0) < _ENERGY * len(sample)).sum()) + 1
    axes = axes[:, : 8 * math.ceil(rank / 8)]
    mixes = functional.normalize(bank @ axes, dim=1).T
    kernels = axes.T.reshape(-1, pictures.shape[1], side, side)
    poses = torch.cat(kept)
    return Templates(kernels, mixes, poses[:, :3], poses[:, 3].long(), weights)
