"""From the evidence for hypotheses to their order, and to the probability that one is right."""

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.rank import selection
from posetorch.localizer.rank.evidence import Evidence, Judge
from posetorch.localizer.refine.likelihood import Match
from posetorch.localizer.scene import Scene

_FITS = (0.05, 0.999)  # Beyond these, a fit says no more, and its logarithms would be infinite.
_SUREST = 0.01  # Likewise for an agreement this near to 0 or 1.
_UNSHADED = 0.02  # The `shading` that a flat patch gets by chance.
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
        total = total.sub_(_unlike(judge, evidence.shift), alpha=tuning.shift_weight)
    if scene.boxes is not None and match.reading.clear is not None:
        misfit = _box_misfit(match, judge.likelihood.grid, scene.boxes, tuning.box_slack)
        total = total.sub_(misfit, alpha=tuning.box_weight)
    return total


def _unlike(judge: Judge, shift: Tensor) -> Tensor:
    """From 0 up: how unusual a `shift` of the part's brightness is."""
    one = constants.like(shift, 1.0)
    return one.addcmul(shift, shift, value=judge.tuning.usual_shift**-2).log_()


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


def measures(judge: Judge, match: Match, evidence: Evidence, scene: Scene) -> dict[str, Tensor]:
    """What a verdict keeps of the `evidence`, each (n, k).

    Beside that, `ring` is how far the surroundings deviate from a plain backdrop, in units of
    noise, and `misfit` how badly the silhouette fills its box.
    """
    likelihood = judge.likelihood
    kept = {name: value for name, value in evidence._asdict().items() if value is not None}
    kept |= kept.pop("more", {})
    if match.around.busy is not None:  # A sensor's noise on the wall is no clutter.
        shares = ((not plane.sensed) / likelihood.level.ring.shape[1] for plane in judge.planes)
        busy = match.around.busy.flatten(2)
        kept["ring"] = (busy * constants.like(busy, *shares)).amax(dim=2)
    if scene.boxes is not None and match.reading.clear is not None:
        kept["misfit"] = _box_misfit(match, likelihood.grid, scene.boxes, judge.tuning.box_slack)
    return kept


def _distinctness(judge: Judge, measures: dict[str, Tensor]) -> Tensor:
    """(n, k) the detail's peak-to-sidelobe ratio, over the one that chance does not reach."""
    tuning, side = judge.tuning, len(judge.detail.nearest)
    return measures["detail"].clamp_min(0.1) / min(tuning.distinct, tuning.distinct_per_cell * side)


def agreement(judge: Judge, measures: dict[str, Tensor]) -> Tensor:
    """(n, k) from 0 to 1: the fit, to a power that falls as its detail gets more distinct.

    So a partial fit must be distinct, and a nearly perfect one needs no such proof.
    """
    fit, (low, high) = measures["fit"], judge.tuning.flawless
    power = _distinctness(judge, measures) ** -judge.tuning.detail_power
    flawless = ((fit - low) / (high - low)).clamp_(0, 1)
    return fit ** power.clamp_min(0.5).lerp(constants.like(power, 0.5), flawless)


def _relief(measures: dict[str, Tensor]) -> dict[str, Tensor]:
    """Creases speak for a pose only as far as the image shows them, as edges and as shading."""
    creases, shading = measures["creases"], measures["shading"]
    return {
        "faint_creases": creases * measures["crease_gaps"],
        "shaded_creases": 3 * creases * shading,  # So that it varies as much as the others.
        "log_shading": (shading + _UNSHADED).log(),
    }


def terms(judge: Judge, measures: dict[str, Tensor]) -> dict[str, Tensor]:
    """The `measures`, and the functions of them that the log odds are linear in."""
    tuning, one = judge.tuning, torch.ones_like(measures["fit" if "fit" in measures else "size"])
    derived = {"bias": one}
    if sum(plane.drift > 0 for plane in judge.planes) == 1:  # Regions differ less without hues.
        derived["mono"] = one
    if "shading" in measures:
        derived |= _relief(measures)
    if "fit" not in measures:  # The mesh alone has judged.
        return measures | derived
    fit, detail = measures["fit"], measures["detail"].clamp(0, tuning.enough_detail)
    derived |= {
        "agreement": agreement(judge, measures).logit(_SUREST),
        "closeness": -fit.clamp(*_FITS).log().neg().log(),
        "detail": detail,
        "area": measures["area"].log1p(),
    }
    if tuning.shift_weight and "shift" in measures:  # Its colours are known, so its looks say more.
        unlike = _unlike(judge, measures["shift"])
        derived |= {"painted": one, "unlike": unlike, "painted_fit": fit, "painted_detail": detail}
    return measures | derived


def log_odds(judge: Judge, measures: dict[str, Tensor], weights: dict[str, float]) -> Tensor:
    """(n, k) that each pose is right, if it has no rival. A measure that is absent adds nothing."""
    given = terms(judge, measures)
    names = [name for name in weights if name in given]
    values = torch.stack([given[name] for name in names], dim=-1).nan_to_num()
    return values @ constants.like(values, *(weights[name] for name in names))


def probability(odds: Tensor, rivals: Tensor | None, rivalry: float) -> Tensor:
    """(n, k) from the log `odds`: either a pose is right, or one of its rivals is, or none.

    `rivals` (n, k, k) is true for the pairs that cannot both be right. Rivals share their light
    and their clutter, so the difference of their odds counts `rivalry` times.
    """
    if rivals is None:
        return odds.sigmoid()
    # Several hypotheses may have come to one rival pose, and only their best stands for it.
    order = selection.ranks(odds)
    same_and_better = ~rivals & (order[:, :, None] < order[:, None])
    counted = rivals & (rivals.to(odds) @ same_and_better.to(odds) == 0)
    leads = (rivalry * (odds[:, None] - odds[..., None])).masked_fill(~counted, -torch.inf)
    return torch.cat([-odds[..., None], leads], dim=2).logsumexp(dim=2).neg().sigmoid()
