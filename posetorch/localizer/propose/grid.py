"""The paper's global search: the Gaussian's likelihood on a grid of all five parameters.

At each roll the positions lie on the part's own lattice of cells, turned with it. The frame
is then read once a roll, and the likelihood at all positions is a correlation, done by FFT.
"""

import math
from itertools import product
from typing import NamedTuple

import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn import functional

from posetorch.features.pyramid import homogeneous
from posetorch.localizer.features import sampling
from posetorch.localizer.features.pyramid import Pyramid
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.refine.likelihood import Likelihood
from posetorch.localizer.scene import Scene

_VALUES = {True: 2**20, False: 2**26}  # The most costs held at once, on a CPU and elsewhere.
_ALL_ROLLS = (-180.0, 180.0)
_INSET = 0.25  # Radii: nearer to the border than this, little of the part would be seen.


def _nodes(low: float, high: float, step: float, like: Tensor) -> Tensor:
    """The middles of equal parts of a range, each at most `step` long."""
    count = max(1, math.ceil((high - low) / step))
    return (low + (torch.arange(count) + 0.5) * ((high - low) / count)).to(like)


def _square(first: int, side: int, cell: float, like: Tensor) -> Tensor:
    """(3, side²) homogeneous points a `cell` apart, row by row from cell number `first`."""
    steps = (torch.arange(side) + first).to(like) * cell
    return homogeneous(torch.cartesian_prod(steps, steps).flip(1).T)


def _terms(features: Tensor) -> Tensor:
    """(..., 3 C, h, w): the features, their squares, and each times its left neighbour."""
    return torch.cat([features, features.square(), features * features.roll(1, -1)], dim=-3)


def _kernels(
    likelihood: Likelihood, tilts: Tensor, middle: Tensor, half: int
) -> tuple[Tensor, Tensor]:
    """Twice the negative log-likelihood, expanded in the `_terms` of features less `middle`.

    Returns:
        Their weights (T, 3 C, 2 half + 1, 2 half + 1), and the constant (T,).
    """
    density, level, side = likelihood.density, likelihood.level, 2 * half + 1
    design = level.basis(tilts)
    mean = density.decorrelate(density.mean(design) - middle)
    precision = density.spread(design).expand_as(mean).reciprocal()
    x, y = (level.grid / level.cell).round().long() + half
    places, pull = y * side + x, 2 * mean * precision
    weights = mean.new_zeros(len(mean), 3 * len(middle), side**2)
    weights[..., places] = torch.cat([-pull, precision, torch.zeros_like(mean)], dim=1)
    if density.left is not None and (share := density.autoregression) is not None:
        weights[:, -len(middle) :, places] = -2 * share * precision
        beside = torch.cat([share * pull, share.square() * precision], dim=1)
        weights[:, : -len(middle)].index_add_(2, places[density.left], beside)
    fixed = (mean.square() * precision - precision.log()).sum(dim=(1, 2))
    return weights.unflatten(2, (side, side)), fixed


class _Model(NamedTuple):
    """The part at T `tilts`.

    Attributes:
        middle: (C, 1) each plane's usual value. Taking it off keeps the expanded square accurate.
        spectra: (frequencies, 3 C, T) of the `_kernels`, whose constants are `fixed`.
    """

    tilts: Tensor
    middle: Tensor
    spectra: Tensor
    fixed: Tensor


class _Lattice:
    """The positions within `reaches` (x, y) of a centre, at one `scale`."""

    def __init__(self, likelihood: Likelihood, reaches: list[float], scale: float) -> None:
        self.likelihood, level, like = likelihood, likelihood.level, likelihood.grid
        reaches = [max(reach, 0.0) + level.cell * scale / 2 for reach in reaches]
        most = int(math.hypot(*reaches) / (level.cell * scale))
        self.half = round(float(level.grid.abs().max()) / level.cell)
        self.across = 2 * most + 1
        self.size = (next_fast_len(self.across + 2 * self.half, real=True),) * 2
        self.points = _square(-most - self.half, self.size[0], level.cell, like)
        self.nodes = _square(-most, self.across, level.cell, like)
        self.reaches = like.new_tensor(reaches)

    def model(self, tilts: Tensor) -> _Model:
        """What `best` needs of the part at those `tilts` (T, 2)."""
        density, basis = self.likelihood.density, self.likelihood.level.basis
        middle = density.mean(basis(tilts)).mean(dim=(0, 2))[:, None]
        weights, fixed = _kernels(self.likelihood, tilts, middle, self.half)
        spectra = torch.fft.rfft2(weights.flip(2, 3), self.size).flatten(2)
        return _Model(tilts, middle, spectra.permute(2, 1, 0).contiguous(), fixed)

    def best(self, model: _Model, pyramid: Pyramid, centred: Tensor) -> tuple[Tensor, Tensor]:
        """Each frame's least cost (n,) and its pose (n, 6), around poses `centred` (n, R, 6)."""
        planes, layer = self.likelihood.planes, pyramid.nearest(centred[..., 5])
        placed, seen, _ = sampling.sample(
            planes, pyramid.levels[0], centred, None, self.points, layer
        )
        terms = torch.fft.rfft2(_terms((seen - model.middle).unflatten(3, self.size)))
        mixed = terms.flatten(3).flatten(0, 1).permute(2, 0, 1).contiguous() @ model.spectra
        mixed = mixed.permute(1, 2, 0).reshape(*centred.shape[:2], len(model.tilts), -1)
        costs = torch.fft.irfft2(mixed.unflatten(3, terms.shape[3:]), self.size)
        whole = slice(2 * self.half, 2 * self.half + self.across)  # Where nothing has wrapped.
        costs = (costs[..., whole, whole] + model.fixed[:, None, None]).flatten(3)
        places = (placed @ self.nodes).mT
        beyond = ((places - centred[:, :, None, :2]).abs() > self.reaches).any(dim=3)
        least = costs.amin(dim=2).nan_to_num(torch.inf).masked_fill(beyond, torch.inf)
        cost, index = least.flatten(1).min(dim=1)
        rows = torch.arange(len(index), device=index.device)
        roll, node = index // self.across**2, index % self.across**2
        tilt, pose = model.tilts[costs[rows, roll, :, node].argmin(dim=1)], centred[rows, roll]
        return cost, torch.cat([places[rows, roll, node], pose[:, 2:3], tilt, pose[:, 5:]], dim=1)


def best_node(
    likelihood: Likelihood, scene: Scene, rolls: tuple[float, float] | None
) -> Hypotheses:
    """Each frame's likeliest node (n, 1)."""
    part, pyramid, like = likelihood.part, scene.pyramid, likelihood.grid
    atlas, angle = pyramid.levels[0], part.tuning.proposing.grid_angle
    low, high = part.charts.low[0].clamp_min(-360).tolist(), part.charts.high[0].tolist()
    axes = [_nodes(a, min(b, a + 360), angle, like) for a, b in zip(low, high, strict=True)]
    tilts, turns = torch.cartesian_prod(*axes), _nodes(*(rolls or _ALL_ROLLS), angle, like)
    count, halves = len(atlas.samples), [(side - 1) / 2 for side in pyramid.size[::-1]]
    centres = like.new_tensor(halves).expand(count, 2)
    reaches = [half - _INSET * part.radius * pyramid.scales[0] for half in halves]
    if scene.boxes is not None:
        centres, reaches = scene.middles(), [scene.reach] * 2
    least, pose = like.new_full((count,), torch.inf), functional.pad(centres, (0, 4))
    for scale in pyramid.scales:
        lattice = _Lattice(likelihood, reaches, scale)
        turned = torch.cartesian_prod(turns, *like.new_tensor([[0], [0], [math.log(scale)]]))
        centred = functional.pad(centres, (0, 4))[:, None] + functional.pad(turned, (2, 0))
        room = max(1, _VALUES[like.is_cpu] // math.prod(lattice.size))
        for model in map(lattice.model, tilts.split(room)):
            per_frame = min(len(turns), room // len(model.tilts))
            frames = room // (len(model.tilts) * per_frame)
            for start, run in product(range(0, count, frames), centred.split(per_frame, dim=1)):
                rows = slice(start, start + frames)
                own = pyramid._replace(levels=(atlas._replace(samples=atlas.samples[rows]),))
                cost, best = lattice.best(model, own, run[rows])
                pose[rows] = best.where((cost < least[rows])[:, None], pose[rows])
                least[rows] = cost.minimum(least[rows])
    return Hypotheses.of(pose[:, None], torch.zeros_like(least[:, None], dtype=torch.int64))
