"""Guesses laid over their frames, and the cost that refines them."""

from functools import cached_property

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.localizer.gaussian import Level, gaussian_log_density
from posetorch.localizer.maps import Guesses, Maps
from posetorch.localizer.planes import Extractor
from posetorch.localizer.sampling import Sample
from posetorch.search.levenberg import Quadratic

_NUDGE = 0.05  # The step of a finite difference, in cells.


class Match:
    """Guesses laid over their frames at one level.

    What is estimated from the frames is fixed here, at the guesses as they are: the
    background around each, the cells that can be seen and their variances. The cost is
    then a plain function of the pose nearby.

    Attributes:
        robust: Whether a cell may be an outlier, and the part's brightness may shift.
            If not, the cost is the paper's Gaussian.
        free: How many coordinates `quadratic` is in: the first 5, or all 6; or 0.
        pixels: (n, h, 2, M) where the cells lie in the frames.
        features, expected, variance: (n, h, C, M).
        seen: (n, h, C, M) 1 for each value that is in the frame and was measured.
        cover: (n, h, 1, M) the part's share of each cell.
    """

    def __init__(
        self,
        extractor: Extractor,
        level: Level,
        maps: Maps,
        guesses: Guesses,
        robust: bool,
        free: int = 0,
    ) -> None:
        self.extractor, self.level, self.maps = extractor, level, maps
        self.guesses, self.robust, self.free = guesses, robust, free
        cells = level.grid.shape[1]
        self._sample = self._read(guesses, level.places)
        self.features, ring = self._sample.features.tensor_split([cells], dim=3)
        self.pixels = self._sample.pixels[..., :cells]
        self.seen = (maps.contains(self.pixels) | (not robust)).to(ring).expand_as(self.features)
        if extractor.senses:
            unknown = self._sample.further[:, :, -1:, :cells] < 0.02
            self.seen = self.seen.masked_fill(unknown & extractor.each("sensed", unknown), 0)

        design = level.basis(guesses.pose[..., 3:5], guesses.chart, slopes=free > 0)
        self.design = design[:, :, :1]
        self.variance = level.density.spread(self.design[:, :, 0])
        covered = None if level.cover is None else level.covered(design)
        if covered is None:
            self.cover = torch.ones_like(self.features[:, :, :1])
            self.background = torch.zeros_like(self.features[..., :1])
        else:
            self.cover = covered[:, :, 0].clamp(0, 1)
            self.background = backdrop(extractor, ring)
            busy = (ring - self.background).abs().mean(dim=-1, keepdim=True)
            hiding, calming = extractor.derived(ring, _outline_gains)
            exposed = (1 - self.cover * hiding).relu() * busy
            self.variance = self.variance.addcmul(exposed, exposed, value=2) * calming
        self._means = self._model(design, covered)
        self.expected = self._means[:, :, 0] + self.background
        # These have one more axis, for the rows that are whitened together.
        self._misfit = (self.features - self.expected)[:, :, None]
        self._seen = self.seen[:, :, None]
        self._gain = self._seen * self.variance.rsqrt().unsqueeze(-3)
        self._lift = self.cover[:, :, None] * self._gain
        # The part's shift and the light are read from the cells that roughly fit.
        self._trusting(1.0)
        if robust:
            self._trusting(self._judge(self._whiten(self._misfit))[0])

    @cached_property
    def weight(self) -> Tensor:
        """(n, h, 1, M) how much each cell counts as evidence: fully on the part's outline."""
        return (3 * self.cover).clamp_max(1)

    def _read(self, guesses: Guesses, grid: Tensor) -> Sample:
        nudge = _NUDGE * self.level.cell if self.free else 0
        return Sample(self.extractor, self.maps, guesses, grid, nudge)

    def _model(self, design: Tensor, covered: Tensor | None = None) -> Tensor:
        """The mean less the background, (n, h, k, C, M), for k rows of basis values."""
        mean = self.level.density.mean(design)
        if self.level.cover is None:
            return mean
        covered = self.level.covered(design) if covered is None else covered
        return mean.addcmul(covered, self.background[:, :, None], value=-1)

    def _trusting(self, trust: Tensor | float) -> None:
        precision = self.extractor.derived(self._lift, _drift_precision, self.robust)
        self._trust, weighted = trust, self._lift * trust
        known = (weighted * self._lift).sum(dim=-1, keepdim=True)
        self._reader = weighted / (known + precision)

    def _whiten(self, rows: Tensor) -> Tensor:
        """Residuals or their slopes (n, h, k, C, M), in standard deviations."""
        density = self.level.density
        rows = density.decorrelate(rows) * self._gain
        if self.robust:
            shift = (rows * self._reader).sum(dim=-1, keepdim=True)
            rows = rows.addcmul(shift, self._lift, value=-1)
        if density.factors is not None:
            rows = rows.addcmul(density.shared(rows * self._trust), self._seen, value=-1)
        return rows

    @cached_property
    def whitened(self) -> Tensor:
        """The guesses' own residuals (n, h, C, M), in standard deviations."""
        return self._whiten(self._misfit)[:, :, 0]

    @cached_property
    def shift(self) -> Tensor:
        """(n, h, C, 1) how far the whole part is from its mean, as by exposure."""
        return (self._misfit * self._gain * self._reader).sum(dim=-1, keepdim=True)[:, :, 0]

    def _judge(self, whitened: Tensor) -> tuple[Tensor | float, Tensor]:
        """Each cell's weight (..., 1, M), Cauchy's if robust, and the cost (...)."""
        squares = (whitened * whitened).sum(dim=-2, keepdim=True)
        if not self.robust:
            return 1.0, squares.sum(dim=(-2, -1)) / 2
        one, tail = constants.like(squares, 1.0), len(self.extractor.planes)
        excess = one.add(squares, alpha=1 / tail)
        return excess.reciprocal(), excess.log().sum(dim=(-2, -1)) * (tail / 2)

    def log_density(self, design: Tensor, features: Tensor) -> Tensor:
        """The Gaussian's (n, h, k) for k rows, with unseen values at their mean."""
        density = self.level.density
        features = features.where(self.seen[:, :, None] > 0, density.mean(design))
        return gaussian_log_density(density, design, features)

    def costs(self, poses: Tensor) -> Tensor:
        """The cost (n, h, k) of k `poses` (n, h, k, 6) near each guess."""
        moved = self.guesses.repeated(poses.shape[2]).at(poses.flatten(1, 2))
        features = self._read(moved, self.level.grid).features.unflatten(1, poses.shape[1:3])
        design = self.level.basis(poses[..., 3:5], self.guesses.chart[..., None])[..., 0, :]
        if not self.robust:
            return -self.log_density(design, features)
        misfit = features - self._model(design) - self.background[:, :, None]
        return self._judge(self._whiten(misfit))[1]

    def quadratic(self, pose: Tensor | None = None) -> Quadratic:
        """The cost and its normal equations, flat over n and h.

        They are at `pose` (n, h, 6), by default the guesses' own.
        """
        sample, means, level = self._sample, self._means, self.level
        if pose is not None:
            sample = self._read(self.guesses.at(pose), level.grid)
            means = self._model(level.basis(pose[..., 3:5], self.guesses.chart, slopes=True))
        observed = [sample.features - self.background, *sample.slopes(self.free == 6)]
        here, *by_place = (rows[..., : level.grid.shape[1]] for rows in observed)
        mean, *by_tilt = (-means).unbind(dim=2)
        rows = [here + mean, *by_place[:3], *by_tilt, *by_place[3:]]
        whitened = self._whiten(torch.stack(rows, dim=2))
        weights, cost = self._judge(whitened[:, :, :1])
        products = ((whitened * weights).flatten(3) @ whitened.flatten(3).mT).flatten(0, 1)
        return cost.flatten(), products[:, 1:, 0], products[:, 1:, 1:]


def _outline_gains(extractor: Extractor) -> Tensor:
    """(2, C, 1) on the cover and the variance: an outline shows whatever is behind it."""
    gains = [(2.5, 0.7) if plane.outline else (1.0, 1.0) for plane in extractor.planes]
    return torch.tensor(gains, dtype=torch.float64).T[..., None]


def _drift_precision(extractor: Extractor, robust: bool) -> Tensor:
    """(C, 1) infinite for a plane that may not shift."""
    return torch.tensor([[plane.drift**2 * robust] for plane in extractor.planes]).reciprocal()


def backdrop(extractor: Extractor, ring: Tensor) -> Tensor:
    """(..., C, 1) what to expect behind the part, from a `ring` (..., C, R) around it."""
    middle = -(-ring).median(dim=-1, keepdim=True).values
    return middle * (1 - extractor.each("outline", ring))
