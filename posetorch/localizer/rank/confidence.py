"""From the evidence for hypotheses to their order, and to a score from 0 to 1."""

from torch import Tensor

from posetorch.core import constants
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.rank.evidence import Evidence, Judge
from posetorch.localizer.refine.likelihood import Match
from posetorch.localizer.scene import Scene

_FITS = (0.05, 0.999)  # Beyond these, a fit says no more, and its logarithms would be infinite.
_SILHOUETTE = 0.4  # The alpha at which a blurred outline ends.


def ranking_score(
    judge: Judge, match: Match, evidence: Evidence, hypotheses: Hypotheses, scene: Scene
) -> Tensor:
    """(n, k) the weighted sum of the `evidence`: about the log odds of being the right pose."""
    tuning = judge.tuning
    doubt = evidence.fit.clamp(*_FITS).log_().neg_().log_()
    total = evidence.detail.clamp_max(tuning.enough_detail).sub_(doubt, alpha=tuning.fit_weight)
    total = total.add_(evidence.area.log1p(), alpha=tuning.area_weight).add_(
        hypotheses.pose[..., 5], alpha=tuning.size_weight
    )
    if evidence.shift is not None:
        one = constants.like(total, 1.0)
        unlike = one.addcmul(evidence.shift, evidence.shift, value=tuning.usual_shift**-2)
        total = total.sub_(unlike.log_(), alpha=tuning.shift_weight)
    if scene.boxes is not None and match.reading.clear is not None:
        misfit = _box_misfit(match, judge.likelihood.grid, scene.boxes, tuning.box_slack)
        total = total.sub_(misfit, alpha=tuning.box_weight)
    return total


def _box_misfit(match: Match, grid: Tensor, boxes: Tensor, slack: float) -> Tensor:
    """(n, k) from 0 up: how badly each silhouette fills its box."""
    pixels = match.reading.placed[:, :, 0] @ grid
    signs = constants.like(pixels, (-1,), (-1,), (1,), (1,))
    outward = (pixels.repeat(1, 1, 2, 1) * signs).where(
        match.around.alpha[:, :, 0] > _SILHOUETTE, -1e4
    )
    side = (boxes[:, 2:] - boxes[:, :2]).amax(dim=1)[:, None, None]
    off = (outward.amax(dim=-1) - (boxes * signs[:, 0])[:, None]) / side
    return (off.square().mean(dim=-1) / slack**2).log1p()


def score(judge: Judge, evidence: Evidence) -> Tensor:
    """(n, k) the fit, to a power that falls as its detail gets more distinct.

    So a partial fit must be distinct, and a nearly perfect one needs no such proof.
    """
    tuning, side = judge.tuning, len(judge.detail.nearest)
    usual, (low, high) = min(tuning.distinct, tuning.distinct_per_cell * side), tuning.flawless
    power = (evidence.detail.clamp_min(0.1) / usual) ** -tuning.detail_power
    flawless = (
        constants.like(power, -low / (high - low))
        .add(evidence.fit, alpha=1 / (high - low))
        .clamp_(0, 1)
    )
    return evidence.fit ** power.clamp_min(0.5).lerp(constants.like(power, 0.5), flawless)
