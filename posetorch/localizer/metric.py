"""The last stage of a search with a camera: the mesh, or a sensor's depth, places the part."""

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.core.graphs import each_tensor
from posetorch.localizer import ranging
from posetorch.localizer.hypotheses import Hypotheses, side_by_side
from posetorch.localizer.pipeline import Limits, Pipeline, Verdict
from posetorch.localizer.rank import confidence, selection
from posetorch.localizer.refine.rigid import fit_to_mesh
from posetorch.localizer.refine.sight import Rigid, Sight
from posetorch.localizer.scene import Scene
from posetorch.localizer.tuning import Schedule

_AHEAD = 0.01  # Log odds that put one pose before another.
_FAR = 100.0  # Radii.
_INHERITED = ("fit", "detail", "area")  # From the leader, where nothing was taught.


def _in_frames(pipeline: Pipeline, sight: Sight, hypotheses: Hypotheses) -> Tensor:
    """(n, k, 6) in the frames' pixels, with true angles."""
    pose = hypotheses.pose
    angles = pipeline.part.charts.outside(pose[..., 2:5], hypotheses.chart)
    return torch.cat([pose[..., :2] + sight.corners[:, None], angles, pose[..., 5:]], dim=2)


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
    scene: Scene,
    sight: Sight,
    hypotheses: Hypotheses,
) -> Verdict:
    """The `hypotheses` after refining against the mesh, and beside them the leaders turned over."""
    part, pose = pipeline.part, _in_frames(pipeline, sight, hypotheses)
    given = (pipeline, schedule, limits, scene, sight)
    start = Rigid(*part.placement.rigid(pose, sight.camera))
    first = _fitted(*given, start, hypotheses.valid, None)
    if not schedule.leaders:
        return first
    leaders = first.columns(
        selection.best(part, first.hypotheses, first.ranking, schedule.leaders, 1)
    )
    assert leaders.rigid is not None and part.shape is not None
    # Among them is the leader itself again, from nearer: a blurred part has yet to settle.
    flips = torch.cat([part.shape.symmetries[:1], part.shape.flips])
    count = len(flips)
    each = each_tensor(lambda field: field.repeat_interleave(count, dim=1), leaders)
    flipped = _flipped(leaders.rigid, flips)
    tuning = part.tuning.fitting
    again = constants.like(pose, *[1, *[0] * (count - 1)] * leaders.hypotheses.width) > 0
    flipped = flipped._replace(
        point=flipped.point.where(~again[:, None], flipped.point * tuning.nearer)
    )
    second = _fitted(*given, flipped, each.ranking > -torch.inf, each.measures)
    again = again & (second.ranking + tuning.preferred > each.ranking)

    def inherited(own: Tensor, parent: Tensor) -> Tensor:
        return own.where(~again, own.maximum(parent + _AHEAD))

    second.measures["odds"] = inherited(second.measures["odds"], each.measures["odds"])
    second = second._replace(ranking=inherited(second.ranking, each.ranking))
    return each_tensor(lambda *fields: side_by_side(fields), first, second)


def _flipped(pose: Rigid, flips: Tensor) -> Rigid:
    """(n, k x F) the poses with nearly the same outline.

    The part's reflection is undone by one along the line of sight, which no outline shows.
    """
    rotation, point = pose.rotation[:, :, None], pose.point[:, :, None]
    ray = functional.normalize(point, dim=-1)[..., None]
    mirror = constants.constant(ray, torch.eye, 3) - 2 * ray @ ray.mT
    moved = rotation @ flips[:, :3]
    moved = torch.cat([moved[:, :, :-1], mirror @ moved[:, :, -1:]], dim=2)
    return Rigid(moved[..., :3].flatten(1, 2), (point + moved[..., 3]).flatten(1, 2))


def _fitted(
    pipeline: Pipeline,
    schedule: Schedule,
    limits: Limits,
    scene: Scene,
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
    rigid, information, measures = fit_to_mesh(part.shape, sight, start, rounds, tuning.fitting)
    pose = part.placement.apparent(*rigid, sight.camera)
    valid = valid & pose.isfinite().all(dim=2)
    pose = pose.nan_to_num(0, 0, 0) - functional.pad(sight.corners, (0, 4))[:, None]
    hypotheses, seen = pipeline.measured(limits, scene, part.hypotheses(pose)._replace(valid=valid))
    untaught = part.charts.beyond(pose[..., 2:5], pipeline.tilts) > tuning.confidence.tilt_slack
    for name in _INHERITED if parents else ():
        seen[name] = (parents or seen)[name].where(untaught, seen[name])
    measures |= seen | {"untaught": untaught.to(pose), "size": pose[..., 5] + pipeline.log_radius}
    odds = confidence.log_odds(pipeline.judges[-1], measures, tuning.confidence.mesh)
    odds = odds - tuning.confidence.untaught * untaught
    measures["odds"] = odds = odds.masked_fill(~hypotheses.valid, -torch.inf)
    ranking = (
        odds - tuning.ranking.box_weight * measures["misfit"] if "misfit" in measures else odds
    )
    return Verdict(hypotheses, ranking, measures, information, rigid)
