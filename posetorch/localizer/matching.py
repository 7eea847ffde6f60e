"""Guesses laid over their frames, and the cost that refines them."""

from functools import cached_property

import torch
from torch import Tensor

from posetorch.localizer.gaussian import Level, gaussian_log_density
from posetorch.localizer.maps import Guesses, Maps, observe, observe_slopes, offsets
from posetorch.localizer.planes import Extractor
from posetorch.search.levenberg import Quadratic


class Match:
    """Guesses laid over their frames at one level.

    What is estimated from the frames is fixed here, at the guesses as they are: the
    background around each, the cells that can be seen and their variances. The cost is
    then a plain function of the pose nearby.

    Attributes:
        robust: Whether a cell may be an outlier, and the part's brightness may shift.
            If not, the cost is the paper's Gaussian.
        features, expected, variance: (n, h, C, M).
        seen: (n, h, C, M) 1 for each value that is in the frame and was measured.
        cover: (n, h, 1, M) the part's share of each cell.
    """

    def __init__(
        self, extractor: Extractor, level: Level, maps: Maps, guesses: Guesses, robust: bool
    ) -> None:
        self.extractor, self.level, self.maps = extractor, level, maps
        self.guesses, self.robust = guesses, robust
        cells = level.grid.shape[1]
        values, share, inside = observe(extractor, maps, guesses, level.places)
        self.features, ring = values[..., :cells], values[..., cells:]
        self.seen = extractor.each("counted", values).expand_as(self.features)
        if robust:
            self.seen = self.seen * inside[..., :cells]
        if extractor.senses:
            unknown = extractor.each("sensed", values) * (share[..., :cells] < 0.02)
            self.seen = self.seen * (1 - unknown)

        self.design = level.basis(guesses.pose[..., 3:5], guesses.chart)
        self.variance = level.density.spread(self.design[:, :, 0])
        covered = None if level.cover is None else level.covered(self.design)
        if covered is None:
            self.cover = torch.ones_like(self.features[:, :, :1])
            self.background = torch.zeros_like(self.features[..., :1])
        else:
            self.cover = covered[:, :, 0].clamp(0, 1)
            self.background = backdrop(extractor, ring)
            busy = 2 * (ring - self.background).abs().mean(dim=-1, keepdim=True).square()
            outline = extractor.each("outline", ring)
            # An outline shows whatever is behind it, so the background disturbs it less.
            exposed = (1 - self.cover * (1 + 1.5 * outline)).relu()
            self.variance = (self.variance + exposed.square() * busy) * (1 - 0.3 * outline)
        self.expected = self._model(self.design, covered)[:, :, 0] + self.background
        # These have one more axis, for the rows that are whitened together.
        self._misfit = (self.features - self.expected)[:, :, None]
        self._seen = self.seen[:, :, None]
        self._gain = self._seen * self.variance.rsqrt().unsqueeze(-3)
        self._lift = self.cover[:, :, None] * self._gain
        self._tail = sum(plane.counted for plane in extractor.planes)
        # The part's shift and the light are read from the cells that roughly fit.
        self._trusting(1.0)
        if robust:
            self._trusting(self._judge(self._whiten(self._misfit))[0])

    @cached_property
    def weight(self) -> Tensor:
        """(n, h, 1, M) how much each cell counts as evidence: fully on the part's outline."""
        return (3 * self.cover).clamp_max(1)

    @property
    def pixels(self) -> Tensor:
        """(n, h, 2, M) where the cells lie in the frames."""
        return offsets(self.guesses, self.level.grid) + self.guesses.pose[..., :2, None]

    def _model(self, design: Tensor, covered: Tensor | None = None) -> Tensor:
        """The mean less the background, (n, h, k, C, M), for k rows of basis values."""
        mean = self.level.density.mean(design)
        if self.level.cover is None:
            return mean
        covered = self.level.covered(design) if covered is None else covered
        return mean.addcmul(covered, self.background[:, :, None], value=-1)

    def _trusting(self, trust: Tensor | float) -> None:
        prior = self.extractor.derived(self._lift, _drift_variance, self.robust)
        self._trust, weighted = trust, self._lift * trust
        known = (weighted * self._lift).sum(dim=-1, keepdim=True)
        self._reader = weighted * (prior / (1 + prior * known))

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
        squares = whitened.square().sum(dim=-2, keepdim=True)
        if not self.robust:
            return 1.0, squares.sum(dim=(-2, -1)) / 2
        excess = squares / self._tail + 1
        return excess.reciprocal(), excess.log().sum(dim=(-2, -1)) * (self._tail / 2)

    def log_density(self, design: Tensor, features: Tensor) -> Tensor:
        """The Gaussian's (n, h, k) for k rows, with unseen values at their mean."""
        density = self.level.density
        features = features.where(self.seen[:, :, None] > 0, density.mean(design))
        return gaussian_log_density(density, design, features)

    def costs(self, poses: Tensor) -> Tensor:
        """The cost (n, h, k) of k `poses` (n, h, k, 6) near each guess."""
        moved = self.guesses.repeated(poses.shape[2]).at(poses.flatten(1, 2))
        features, _, _ = observe(self.extractor, self.maps, moved, self.level.grid)
        features = features.unflatten(1, poses.shape[1:3])
        design = self.level.basis(poses[..., 3:5], self.guesses.chart[..., None])[..., 0, :]
        if not self.robust:
            return -self.log_density(design, features)
        misfit = features - self._model(design) - self.background[:, :, None]
        return self._judge(self._whiten(misfit))[1]

    def quadratic(self, pose: Tensor, scaled: bool) -> Quadratic:
        """The cost and its normal equations at `pose` (n, h, 6), flat over n and h.

        They are in the first five coordinates, and in all six if `scaled`.
        """
        level, moved = self.level, self.guesses.at(pose)
        here, by_x, by_y, by_roll, *by_scale = observe_slopes(
            self.extractor, self.maps, moved, level.grid, level.cell, scaled
        )
        design = level.basis(pose[..., 3:5], moved.chart, slopes=True)
        mean, by_pitch, by_yaw = self._model(-design).unbind(dim=2)
        rows = [here + mean - self.background, by_x, by_y, by_roll, by_pitch, by_yaw, *by_scale]
        whitened = self._whiten(torch.stack(rows, dim=2))
        weights, cost = self._judge(whitened[:, :, :1])
        products = ((whitened * weights).flatten(3) @ whitened.flatten(3).mT).flatten(0, 1)
        return cost.flatten(), products[:, 1:, 0], products[:, 1:, 1:]


def _drift_variance(extractor: Extractor, robust: bool) -> Tensor:
    return torch.tensor([[plane.drift**2 * robust] for plane in extractor.planes])


def backdrop(extractor: Extractor, ring: Tensor) -> Tensor:
    """(..., C, 1) what to expect behind the part, from a `ring` (..., C, R) around it."""
    middle = -(-ring).median(dim=-1, keepdim=True).values
    return middle * (1 - extractor.each("outline", ring))
