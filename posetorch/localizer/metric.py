"""The last stage of a search with a camera: the mesh, or a sensor's depth, places the part."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.core.trees import each_tensor
from posetorch.localizer import ranging
from posetorch.localizer.hypotheses import Hypotheses, side_by_side
from posetorch.localizer.model.charts import roll_excess
from posetorch.localizer.pipeline import Limits, Pipeline, Verdict
from posetorch.localizer.rank import confidence, selection
from posetorch.localizer.refine.rigid import fit_to_mesh
from posetorch.localizer.refine.sight import Rigid, Sight
from posetorch.localizer.scene import Scene
from posetorch.localizer.tuning import Schedule

_AHEAD = 0.01  # Log odds that put one pose before another.
_FAR = 100.0  # Radii.
_INHERITED = ("fit", "detail", "area")  # From the leader, where nothing was taught.


def ranged(pipeline: Pipeline, sight: Sight, verdict: Verdict) -> Verdict:
    """Add the measure `further`: the mm by which depth puts the part beyond its apparent size."""
    part, (pose, chart, *_) = pipeline.part, verdict.hypotheses
    level = part.levels[0]
    if sight.depth is None or level.relative_depth is None:
        return verdict
    design, corners = level.basis(pose[..., 3:5], chart), sight.corners[:, None]
    own = pose + functional.pad(corners, (0, 4))
    seen = ranging.relative_depth(
        sight.depth[:, 0], own, level.grid, part.placement, sight.camera, corners[:, None]
    )
    further = ranging.correction(seen, design @ level.relative_depth[:, 0], level.covered(design))
    return verdict._replace(measures=verdict.measures | {"further": further})


def meshed(
    pipeline: Pipeline,
    schedule: Schedule,
    limits: Limits,
    scene: Scene | None,
    sight: Sight,
    hypotheses: Hypotheses,
) -> Verdict:
    """The `hypotheses` after refining against the mesh, and beside them the leaders' look-alikes.

    Without a `scene`, the mesh alone judges them.
    """
    part, shape = pipeline.part, pipeline.part.shape
    assert shape is not None
    fit = partial(_fitted, pipeline, schedule, limits, scene, sight)

    def leading(verdict: Verdict) -> Verdict:
        return verdict.columns(selection.best(part, *verdict[:2], schedule.leaders, 1))

    verdict = fit(_rigid(pipeline, sight, hypotheses), hypotheses.valid, None)
    if not schedule.leaders or scene is None:
        return verdict
    if shape.spins is not None:
        spun = _spun(pipeline, limits, scene, sight, leading(verdict), shape.spins)
        verdict = _joined(verdict, fit(_rigid(pipeline, sight, spun), spun.valid, None))
    leaders, tuning = leading(verdict), part.tuning.fitting
    assert leaders.rigid is not None
    # Among them is the leader itself again, from nearer: a blurred part has yet to settle.
    flips = torch.cat([shape.symmetries[:1], shape.flips])
    each = each_tensor(lambda field: field.repeat_interleave(len(flips), dim=1), leaders)
    rotation, point = flipped(leaders.rigid, flips)
    again = constants.like(point, *[1, *[0] * len(shape.flips)] * leaders.hypotheses.width) > 0
    start = Rigid(rotation, point.where(~again[:, None], point * tuning.nearer))
    second = fit(start, each.ranking > -torch.inf, each.measures)
    again = again & (second.ranking + tuning.preferred > each.ranking)

    def inherited(own: Tensor, parent: Tensor) -> Tensor:
        return own.where(~again, own.maximum(parent + _AHEAD))

    second.measures["odds"] = inherited(second.measures["odds"], each.measures["odds"])
    return _joined(verdict, second._replace(ranking=inherited(second.ranking, each.ranking)))


def _joined(first: Verdict, second: Verdict) -> Verdict:
    return each_tensor(lambda *fields: side_by_side(fields), first, second)


def _rigid(pipeline: Pipeline, sight: Sight, hypotheses: Hypotheses) -> Rigid:
    """The metric poses of `hypotheses` in the windows' pixels."""
    part, corners = pipeline.part, functional.pad(sight.corners, (0, 4))[:, None]
    return Rigid(*part.placement.rigid(part.charts.true(hypotheses) + corners, sight.camera))


def apparent(
    pipeline: Pipeline, sight: Sight, rigid: Rigid, valid: Tensor
) -> tuple[Hypotheses, Tensor]:
    """Undo `_rigid`; and the true angles (n, k, 3)."""
    pose = pipeline.part.placement.apparent(*rigid, sight.camera)
    valid = valid & pose.isfinite().all(dim=2)
    pose = pose.nan_to_num(0, 0, 0) - functional.pad(sight.corners, (0, 4))[:, None]
    return pipeline.part.hypotheses(pose)._replace(valid=valid), pose[..., 2:5]


def _spun(
    pipeline: Pipeline, limits: Limits, scene: Scene, sight: Sight, leaders: Verdict, spins: Tensor
) -> Hypotheses:
    """The `leaders` at those of their `spins` where they look best."""
    assert leaders.rigid is not None
    start = _each(leaders.rigid, leaders.rigid.rotation[:, :, None] @ spins[:, :3])
    valid = (leaders.ranking > -torch.inf).repeat_interleave(len(spins), dim=1)
    choosing = pipeline.part.tuning.spun.widened(leaders.hypotheses.width)
    held = apparent(pipeline, sight, start, valid)[0]
    return pipeline.advance(choosing, limits, scene, None, None, held)


def flipped(pose: Rigid, flips: Tensor) -> Rigid:
    """(n, k x F) the poses with nearly the same outline.

    The part's reflection is undone by one along the line of sight, which no outline shows.
    """
    rotation, point = pose.rotation[:, :, None], pose.point[:, :, None]
    ray = functional.normalize(point, dim=-1)[..., None]
    mirror = constants.constant(ray, torch.eye, 3) - 2 * ray @ ray.mT
    moved = rotation @ flips[:, :3]
    return _each(pose, torch.cat([moved[:, :, :-1], mirror @ moved[:, :, -1:]], dim=2))


def _each(pose: Rigid, moved: Tensor) -> Rigid:
    """(n, k x F) from rotations, each beside a shift from the `pose`'s point: (n, k, F, 3, 4)."""
    point = pose.point[:, :, None] + moved[..., 3]
    return Rigid(moved[..., :3].flatten(1, 2), point.flatten(1, 2))


def _fitted(
    pipeline: Pipeline,
    schedule: Schedule,
    limits: Limits,
    scene: Scene | None,
    sight: Sight,
    start: Rigid,
    valid: Tensor,
    parents: dict[str, Tensor] | None,
) -> Verdict:
    part, tuning = pipeline.part, pipeline.part.tuning
    assert part.shape is not None
    # A blank frame leaves hypotheses that are NaN, which must not be used as indices.
    valid = valid & start.point.isfinite().all(dim=2) & start.rotation.isfinite().all(dim=(2, 3))
    far = _FAR * part.shape.radius
    start = Rigid(start.rotation.nan_to_num(), start.point.nan_to_num(far, far, far))
    rounds = tuning.fitting.rounds[-schedule.rounds :]
    # Without the appearance, only the shading tells how a nearly round part has turned.
    shaded = scene is None and part.shape.spins is not None
    rigid, information, measures = fit_to_mesh(
        part.shape, sight, start, rounds, tuning.fitting, shaded
    )
    # On a blank frame a pose may run far out of sight, where its measures mean nothing.
    hypotheses, angles = apparent(pipeline, sight, rigid, valid & (measures["shown"] > 0))
    untaught = _untaught(pipeline, angles)
    size = hypotheses.pose[..., 5] + pipeline.log_radius
    measures |= {"untaught": unasked(pipeline, limits, angles).to(size), "size": size}
    if scene is not None:
        hypotheses, seen = pipeline.measured(limits, scene, hypotheses)
        for name in _INHERITED if parents else ():
            seen[name] = (parents or seen)[name].where(untaught, seen[name])
        measures |= seen
    weights = tuning.confidence.outline if scene is None else tuning.confidence.mesh
    measures["odds"] = odds = confidence.log_odds(pipeline.judges[-1], measures, weights)
    return judged(pipeline, Verdict(hypotheses, odds, measures, information, rigid))


def _untaught(pipeline: Pipeline, angles: Tensor) -> Tensor:
    part = pipeline.part
    return part.charts.beyond(angles, pipeline.tilts) > part.tuning.confidence.tilt_slack


def unasked(pipeline: Pipeline, limits: Limits, angles: Tensor) -> Tensor:
    """(n, k) true for true `angles` (n, k, 3) beyond the tilts taught or the rolls searched."""
    if limits.rolls is None:
        return _untaught(pipeline, angles)
    rolled = roll_excess(angles, limits.rolls) > pipeline.part.tuning.ranking.roll_slack
    return _untaught(pipeline, angles) | rolled


def judged(pipeline: Pipeline, verdict: Verdict) -> Verdict:
    """The `verdict` with its ranking, from the `odds` that it would have at any angles."""
    tuning, measures = pipeline.part.tuning, verdict.measures
    odds = measures["odds"] - tuning.confidence.untaught * measures["untaught"]
    ranking = odds = odds.masked_fill(~verdict.hypotheses.valid, -torch.inf)
    if "misfit" in measures:
        ranking = odds - tuning.ranking.box_weight * measures["misfit"]
    return verdict._replace(ranking=ranking, measures=measures | {"odds": odds})
