"""The model's mean at many rotations, as templates to correlate frames with."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.bases.directions import spaced
from posetorch.core.linalg import principal_axes
from posetorch.core.records import Record
from posetorch.features import filters
from posetorch.localizer.charts import Charts, roll_excess
from posetorch.localizer.gaussian import Level
from posetorch.localizer.maps import Guesses
from posetorch.localizer.planes import Extractor, alike
from posetorch.localizer.sampling import offsets, unspin

_TILT_STEP = 10.0  # No training view is further than this from a template, in degrees.
_ROLL_STEP = 10
_ENERGY, _MAX_RANK = 0.85, 160  # What the basis images keep of the templates.
_NEARBY = 1.5  # The blur, in cells, that a plane is compared with.
_SHARPENING = 0.6  # The share of that blur which is taken off; all of it, for brightness.
_OUTLINE_WEIGHT = 1.5  # Edges hold across changes of light and background; colours less.


@dataclass
class Templates(Record):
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

    def __post_init__(self) -> None:
        self._spectra: dict[int, Tensor] = {}

    def spectra(self, tile: int) -> Tensor:
        """(C, rank, tile, tile / 2 + 1) the kernels' conjugate transforms."""
        if tile not in self._spectra:
            transforms = torch.fft.rfft2(self.kernels.transpose(0, 1), (tile, tile))
            self._spectra[tile] = transforms.conj_physical().contiguous()
        return self._spectra[tile]

    @cached_property
    def _codes(self) -> Tensor:
        radians = self.angles.deg2rad()
        return torch.cat([radians.cos(), radians.sin()], dim=1)

    def near(self, chosen: Tensor, degrees: float) -> Tensor:
        """(..., T) which templates are within about `degrees` of those `chosen` (...)."""
        return self._codes[chosen] @ self._codes.T > 2 + math.cos(math.radians(degrees))

    def only(self, planes: list[int]) -> "Templates":
        """For frames in which the other planes are 0."""
        return replace(self, kernels=self.kernels[:, planes], weights=self.weights[planes])

    def slide(self, planes: Tensor) -> Tensor:
        """(n, rank, h, w): each kernel's correlation with `planes` (n, C, h, w), by tiles."""
        (count, _, height, width), reach = planes.shape, self.kernels.shape[-1] // 2
        tile = max(64, 16 * math.ceil(reach / 4))
        step = tile - 2 * reach
        if (alone := 8 * math.ceil((max(height, width, reach + 1) + reach) / 8)) <= tile:
            tile, step = alone, alone - reach  # It wraps round into its own margin.
        ends = [tile - reach - step + -side % step for side in (width, height)]
        wide = functional.pad(planes, (reach, ends[0], reach, ends[1]))
        tiles = wide.unfold(2, tile, step).unfold(3, tile, step).permute(0, 2, 3, 1, 4, 5)
        out = planes.new_empty(count, len(self.kernels), tiles.shape[1], step, tiles.shape[2], step)
        spectra = torch.fft.rfft2(tiles)[..., None, :, :]
        # On a CPU, one tile's products stay in the cache.
        each = product(*map(range, tiles.shape[:3])) if planes.is_cpu else [(slice(None),) * 3]
        for index in each:
            first, *rest = zip(spectra[index].unbind(dim=-4), self.spectra(tile), strict=True)
            total = first[0] * first[1]
            for ours, theirs in rest:
                total.addcmul_(ours, theirs)
            out.permute(0, 2, 4, 1, 3, 5)[index] = torch.fft.irfft2(total)[..., :step, :step]
        return out.flatten(4).flatten(2, 3)[..., :height, :width]


def contrast(extractor: Extractor, planes: Tensor) -> Tensor:
    """Planes (n, C, h, w) with the length of each kind bounded, and mostly their detail."""
    lit = extractor.each("lit", planes)[..., None]
    planes = planes.addcmul(lit, filters.gaussian_blur(planes, _NEARBY), value=-1)
    planes = planes / extractor.derived(planes, _saturations)
    lengths = extractor.derived(planes, alike, "lit") @ planes.square().flatten(2)
    planes = planes * (lengths + 1).rsqrt().view_as(planes)
    return planes.addcmul(1 - lit, filters.gaussian_blur(planes, _NEARBY), value=-_SHARPENING)


def _saturations(extractor: Extractor) -> Tensor:
    """(C, 1, 1) in units of noise: where brightness, directions and hues stop counting more."""
    return torch.tensor([[[1.5 if p.lit else 3.0 if p.spin else 5.0]] for p in extractor.planes])


def make_templates(
    extractor: Extractor,
    level: Level,
    charts: Charts,
    angles: Tensor,
    rolls: tuple[float, float] | None,
) -> Templates:
    """Templates near all the training `angles` (n, 3), at each allowed roll."""
    home = charts.home(angles)
    tilts = charts.inside(angles, home)[:, 1:]
    rows = spaced(tilts, home, _TILT_STEP, 512)
    design = level.basis(tilts[rows], home[rows])[:, 0]
    mean = level.density.mean(design)
    cover = torch.ones_like(mean[:, :1])
    if level.cover is not None:
        cover = level.covered(design).clamp(0, 1)
    # The background is taken to be as bright as the part, and otherwise blank.
    lit = extractor.each("lit", mean) > 0
    level_of = mean.sum(dim=2, keepdim=True) / cover.sum(dim=2, keepdim=True)
    mean = mean - lit * level_of * cover
    noise = level.density.variance
    reach = round(float(level.grid.abs().max()) / level.cell)
    side = 2 * reach + 1
    x, y = (level.grid / level.cell).round().long() + reach
    pictures = mean.new_zeros(*mean.shape[:2], side, side)
    pictures[..., y, x] = mean
    typical = ((noise * cover).sum(dim=(0, 2)) / cover.sum())[:, None]
    stress = 1 + (_OUTLINE_WEIGHT - 1) * extractor.each("outline", mean)
    weights = (typical.rsqrt() * stress)[..., None]
    support = mean.new_zeros(side, side)
    support[y, x] = 1
    pictures = contrast(extractor, pictures) * support * weights
    pictures = pictures - support * pictures.sum(dim=(2, 3), keepdim=True) / support.sum()

    steps = torch.arange(-reach, reach + 1).to(mean) / (reach + 0.5)
    square = torch.cartesian_prod(steps, steps).flip(1).T
    turned, kept = [], []
    for roll in range(-180, 180, _ROLL_STEP):
        pose = mean.new_tensor([[[0, 0, -roll, 0, 0, 0]]])
        here = functional.pad(tilts[rows], (1, 0), value=roll)
        allowed = torch.ones_like(rows, dtype=torch.bool)
        if rolls is not None:
            excess = roll_excess(charts.outside(here, home[rows]), rolls)
            allowed = excess <= _ROLL_STEP / 2
        grid = offsets(Guesses(pose, home, home), square).mT.expand(len(rows), -1, -1, -1)
        values = functional.grid_sample(pictures, grid, "bicubic", align_corners=False)
        turned.append(unspin(extractor, values[:, :, 0], pose[0, :, 2])[allowed])
        kept.append(torch.cat([here, home[rows, None]], dim=1)[allowed])
    bank = functional.normalize(torch.cat(turned).flatten(1), dim=1)
    sample = bank[:: 1 + len(bank) // 1500]
    singular, axes = principal_axes(sample, min(_MAX_RANK, *sample.shape))
    rank = int((singular.square().cumsum(0) < _ENERGY * len(sample)).sum()) + 1
    axes = axes[:, : 8 * math.ceil(rank / 8)]
    mixes = functional.normalize(bank @ axes, dim=1).T
    kernels = axes.T.reshape(-1, mean.shape[1], side, side)
    poses = torch.cat(kept)
    return Templates(kernels, mixes, poses[:, :3], poses[:, 3].long(), weights)
