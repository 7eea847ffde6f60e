"""The likelihood of a flat part's pose, at whatever contrast the frame shows it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.features.pyramid import homogeneous
from posetorch.localizer.features import sampling
from posetorch.localizer.features.gradients import energy
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.model.part import Part
from posetorch.localizer.model.pattern import Pattern, drawn
from posetorch.localizer.refine.likelihood import Likelihood, Match, Reading, Site, Surroundings
from posetorch.localizer.scene import Scene
from posetorch.search import overlay
from posetorch.search.levenberg import Linearization

_ON_RIM = 0.02  # From this squared strength of the rim, what crosses it may be the backdrop's.
_AGREEING = 0.75  # The squared cosine of 30 degrees.
_FAINTEST = 0.004  # The squared strength of a gradient that no longer tells the contrast.


def _carriers(scaled: bool) -> Tensor:
    """(5, 24): the entries of a 2 x 2 matrix, and 1, times this are the (6, 4) of `linearize`."""
    table = torch.zeros(5, 6, 4, dtype=torch.float64)
    table[:4, :2, :2] = torch.eye(4).view(4, 2, 2)
    table[4, 2, 2], table[4, 5, 3] = 1, scaled
    return table.flatten(1)


def _median(values: Tensor, seen: Tensor) -> Tensor:
    """(..., 1) of the `values` (..., K) that are `seen`, or 0."""
    return values.where(seen, torch.nan).nanmedian(dim=-1, keepdim=True).values.nan_to_num()


class FlatLikelihood(Likelihood):
    """The features are divided by their contrast, which is the median ratio to the part's edges.

    What is expected is a mix of shapes: the part's own gradients and, given a mask, a step along
    its outline in each colour, whose height depends on the backdrop. The part looks the same at
    every pose, so slopes come from the model, and a frame is read once for each step.

    A match's `shift` is (n, k, 1 + J): the contrast, and then the mix.
    """

    level: Pattern

    def __init__(self, part: Part, index: int, robust: bool) -> None:
        super().__init__(part, index, robust)
        level, count = self.level, len(self.planes)
        self.grid, self.cells = homogeneous(level.points), level.points.shape[1]
        self.matching = tuning = level.tuning
        self.mean, self.variance = self.density.coefficients[0], self.density.variance[:1]
        # The share of each cell's variance that is not from the unknown beyond the picture.
        self.trust = tuning.variance(energy(self.mean)) / self.variance[0]
        shapes = self._shapes(torch.cat([self.mean[None], level.slopes[:, :count]]), level.rim)
        self.mirrored, telling = None, self.mean
        if (other := level.mirrored) is not None:
            self.mirrored = self._shapes(other[:, 2 : 2 + count], other[:, :2])
        if level.rim is not None:
            rim, pairs = level.rim[0], self.mean.unflatten(0, (-1, 2))
            self.on_rim = energy(rim)
            across = (pairs * rim).sum(dim=1, keepdim=True) / (self.on_rim + _ON_RIM)
            telling = (pairs - across * rim).flatten(0, 1)
            self.rim_probes = drawn(self.on_rim.square(), tuning.probes)
            self.rim_duals = rim[:, self.rim_probes] / self.on_rim[self.rim_probes]
        self.probes = drawn(tuning.edginess(energy(telling)) ** 2 * self.trust, tuning.probes)
        self.duals = (telling / ((telling * self.mean).sum(dim=0) + _FAINTEST))[:, self.probes]
        self.agreeing = _AGREEING * energy(self.duals)
        self.shapes, slopes = shapes[:, 0].flatten(1), shapes[:, 1:].flatten(0, 1)
        self.slopes = slopes.flatten(1).T
        self.curvatures = torch.einsum("icm,jcm->mij", slopes, slopes).flatten(1)

    def _shapes(self, own: Tensor, rim: Tensor | None) -> Tensor:
        """(J, j, C, M): the part's `own` (j, C, M); if it is masked, the `rim` in each colour."""
        if rim is None or self.level.rim is None:
            return own[None]
        eye = torch.eye(own.shape[1] // 2).to(own)[:, None, :, None, None]
        return torch.cat([own[None], (eye * rim[:, None]).flatten(2, 3)])

    def lay(
        self, scene: Scene, hypotheses: Hypotheses, free: Sequence[bool] = (), tails: bool = True
    ) -> Match:
        pyramid, pose = scene.pyramid, hypotheses.pose
        layer = pyramid.nearest(pose[..., 5:].detach())
        nudges, tail = tuple(map(float, free)) or None, self.tail if tails else None
        site = Site(pyramid.levels[self.index], layer, None, None, nudges, tail)
        reading = self._read(site, pose, self.grid)
        return self._compared(site, reading, self._seen(reading, pyramid.size))

    def moved(self, around: Surroundings, pose: Tensor) -> Match:
        return self._compared(around.site, self._read(around.site, pose, self.grid), around.seen)

    def _read(self, site: Site, pose: Tensor, points: Tensor) -> Reading:
        given = (self.planes, site.atlas, pose[:, :, None], None, points, site.layer)
        return Reading(*sampling.sample(*given), self.mean, None, None)

    def _contrasts(self, features: Tensor, seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The contrast (n, k, 1), the mix (n, k, J) and the variance, for (n, k, C, M)."""
        tuning, least = self.matching, self.matching.least_contrast * self.level.unit
        probed, usable = features.index_select(3, self.probes), seen[:, :, 0, self.probes]
        ratios = (probed * self.duals).sum(dim=2)
        if self.level.rim is None:  # An edge that points another way is hidden.
            usable = usable & (ratios.square() > energy(probed) * self.agreeing)
        gain = _median(ratios, usable)
        gain = gain if tuning.inverted else gain.clamp_min(0)
        if self.level.rim is None:
            return gain.abs().clamp_min(least), torch.ones_like(gain).copysign(gain), self.variance
        rest = features[..., self.rim_probes] - gain[..., None] * self.mean[:, self.rim_probes]
        steps = (rest.unflatten(2, (-1, 2)) * self.rim_duals).sum(dim=3)
        step = _median(steps, seen[:, :, :1, self.rim_probes])
        height = torch.linalg.vector_norm(step, dim=2)
        contrast = (tuning.outline_contrast * height).maximum(gain.abs()).clamp_min(least)
        # A backdrop that changes along the outline makes that less sure.
        unsure = energy(steps - step).mean(dim=2, keepdim=True) + (tuning.slack * height) ** 2
        variance = self.variance + (unsure / contrast.square() * self.on_rim)[:, :, None, None]
        return contrast, torch.cat([gain, step[..., 0]], dim=2) / contrast, variance

    def _compared(self, site: Site, reading: Reading, seen: Tensor) -> Match:
        contrast, mix, variance = self._contrasts(reading.features[:, :, 0], seen[:, :, 0])
        features = reading.features / contrast[..., None, None]
        expected = (mix @ self.shapes).view(features.shape)
        gain = seen[..., :1, :] * variance.rsqrt()
        around = Surroundings(site, None, self.trust, seen, variance, gain, None)
        residuals, shift = (features - expected) * gain, torch.cat([contrast, mix], dim=2)
        return Match(around, reading._replace(features=features), expected, residuals, shift)

    def linearize(self, match: Match) -> Linearization:
        site, gain = match.around.site, match.around.gain
        assert site.nudges is not None and match.shift is not None
        costs, doubt = overlay.cell_costs(match.residuals, site.tail)
        weight = gain if doubt is None else gain / doubt
        gradient = (match.residuals * weight).flatten(2) @ self.slopes
        curvature = ((weight * gain).flatten(2) @ self.curvatures).view(*gradient.shape, -1)
        # From the four slopes of each shape, along the grid, to those of a pose's six numbers.
        placed = match.reading.placed[:, :, 0, :, :2].flatten(2)
        back = 2 * placed / placed.square().sum(dim=2, keepdim=True)
        table = constants.constant(back, _carriers, bool(site.nudges[5]))
        carry = (back @ table[:4] + table[4]).unflatten(2, (6, 1, 4))
        carry = (carry * match.shift[:, :, None, 1:, None]).flatten(3)
        system = carry @ torch.cat([gradient[..., None], curvature @ carry.mT], dim=3)
        return Linearization(costs.sum(dim=(2, 3, 4)), system)
