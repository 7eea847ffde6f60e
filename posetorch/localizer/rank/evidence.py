"""The named measures by which a match is ranked and scored."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.localizer.rank.background import Background
from posetorch.localizer.rank.detail import Detail
from posetorch.localizer.refine.likelihood import Likelihood, Match


class Evidence(NamedTuple):
    """For (n, k) matches.

    Attributes:
        fit: From 0 to 1: the root of the log of the likelihood's ratio to the background's,
            over that of a perfect match with none of the part out of the frame.
        detail: The peak-to-sidelobe ratio of the correlation of fine detail.
        area: The cells that it covers. Chance has more tries at a small match than a large one.
        shift: (n, k) of its brightness from the views', in units of noise, if it may shift.
        more: Further measures for the score, by name.
    """

    fit: Tensor
    detail: Tensor
    area: Tensor
    shift: Tensor | None
    more: dict[str, Tensor] | None = None


class Judge:
    """Gathers the `Evidence` for one likelihood's matches."""

    def __init__(self, likelihood: Likelihood, outliers: float) -> None:
        self.likelihood, self.planes = likelihood, likelihood.planes
        self.tuning = likelihood.part.tuning.ranking
        self.outliers = outliers or self.tuning.outliers
        self.background = Background(self.planes, self.tuning, likelihood.grid)
        self.lit = next((index for index, plane in enumerate(self.planes) if plane.lit), None)
        self.detail = Detail(self.planes, likelihood.level, self.tuning)

    def __call__(self, match: Match, moved: bool = False) -> Evidence:
        """If the tilt has `moved` far since the match's surroundings, its alpha is read anew."""
        features, expected = match.reading.features[:, :, 0], match.expected[:, :, 0]
        alpha, seen = match.around.alpha[:, :, 0], match.around.seen[:, :, 0].to(features)
        if moved and match.reading.clear is not None:
            alpha = (1 - match.reading.clear[:, :, 0]).clamp_(0, 1)
        weight = (self.tuning.outline_weight * alpha).clamp_max(1)
        area = weight.sum(dim=-1)
        fit = self._fit(match, features, expected, alpha, weight, seen)
        detail = self.detail.peak_to_sidelobe(expected, features, weight, seen, area)
        shift = (
            None if match.shift is None or self.lit is None else match.shift[:, :, 0, self.lit, 0]
        )
        return Evidence(fit, detail, area[..., 0], shift)

    def _strain(self, shift: Tensor, expected: Tensor, alpha: Tensor) -> Tensor:
        """(n, k, C, 1) the cost of a `shift` of the part, beyond its drift and its own tint."""
        core = alpha**4
        tint = expected @ core.mT / (core.sum(dim=-1, keepdim=True) + 1e-9)
        shares = constants.like(
            tint, *((0 if p.lit else self.tuning.tint**2,) for p in self.planes)
        )
        drifts = constants.like(tint, *((p.drift**2 + 1e-6,) for p in self.planes))
        return (shift.square() / drifts.addcmul(tint.square(), shares)).log1p()

    def _fit(
        self,
        match: Match,
        features: Tensor,
        expected: Tensor,
        alpha: Tensor,
        weight: Tensor,
        seen: Tensor,
    ) -> Tensor:
        logs, perfect = self.likelihood.log_variances(match), expected
        residuals = match.residuals[:, :, 0]
        costs = logs.addcmul(residuals, residuals)
        if match.shift is not None:
            shift = match.shift[:, :, 0]
            costs = costs.add(self._strain(shift, expected, alpha), alpha=self.tuning.strain)
            perfect = expected.addcmul(shift, alpha)
        whole = seen.maximum(constants.like(seen, *((not p.sensed,) for p in self.planes)))
        # The match and a perfect one, side by side.
        pairs = ((costs, logs), (features, perfect), (seen, whole))
        costs, features, seen = (torch.cat(pair, dim=-1) for pair in pairs)
        terms = self.background.terms(match.around.site.atlas)
        elsewhere = self.background.log_density(terms, features, seen)
        against = elsewhere.add_((costs * seen).sum(dim=-2), alpha=0.5)
        # Each cell gives log((1 - e) p(part) / p(background) + e), for a share e of outliers.
        inlier, outlier = constants.like(
            against, math.log(1 - self.outliers), math.log(self.outliers)
        )
        cells = outlier.logaddexp(inlier - against)
        ratio, ideal = (
            ((cells * seen.amax(dim=-2)).unflatten(-1, (2, -1)) * weight).sum(dim=-1).unbind(dim=-1)
        )
        ideal = ideal.clamp_min(1e-6).add(alpha.sum(dim=(2, 3)), alpha=self.tuning.faint)
        return (ratio / ideal).nan_to_num().clamp(0, 1).sqrt()
