"""The search: propose, refine, rank and keep, for each stage of a schedule.

Nothing in a stage waits for the device, and every shape is fixed by the schedule, so each
method here traces as one graph. The paper's grid and simplex are the exceptions.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.core.trees import each_tensor
from posetorch.data.frames import to_float
from posetorch.features.pyramid import Atlas
from posetorch.localizer.features.pyramid import Memo, Pyramid, build_pyramid
from posetorch.localizer.hypotheses import Hypotheses, joined, side_by_side, taken
from posetorch.localizer.model.charts import Tilts, roll_excess
from posetorch.localizer.model.part import Part
from posetorch.localizer.model.pattern import Pattern
from posetorch.localizer.propose.correlation import Contrasts, Correlation, Correlator
from posetorch.localizer.propose.grid import best_node
from posetorch.localizer.propose.restarts import restarts
from posetorch.localizer.rank import confidence, selection
from posetorch.localizer.rank.evidence import Judge
from posetorch.localizer.rank.flat import FlatJudge
from posetorch.localizer.refine.flat import FlatLikelihood
from posetorch.localizer.refine.likelihood import Likelihood
from posetorch.localizer.refine.sight import Rigid
from posetorch.localizer.refine.solvers import SOLVERS, Refined
from posetorch.localizer.scene import Scene, along_rays
from posetorch.localizer.tuning import Schedule, Stage

_CELLS = {True: 2**16, False: 2**25}  # The most matched at once, on a CPU and elsewhere.
_FREE, _ANY_SCALE = (True,) * 6, (1e-3, 1e3)
_ROWS_WITH_SLOPES = 3  # Refining a hypothesis takes the memory of ranking about this many.


@dataclass(frozen=True)
class Limits:
    """The poses that a search may give.

    Attributes:
        scales: The least and the greatest, which may be equal.
        leeway: Degrees further beyond the `rolls` that a pose is followed, to be refused there.
    """

    scales: tuple[float, float]
    rolls: tuple[float, float] | None
    leeway: float = 0.0


class Ranked(NamedTuple):
    """What a stage makes of (n, k) hypotheses.

    Attributes:
        ranking: Their ranking scores, if the stage keeps only some; -inf where not valid.
    """

    hypotheses: Hypotheses
    ranking: Tensor | None


class Verdict(NamedTuple):
    """The (n, k) hypotheses that a schedule ends with, best first.

    Attributes:
        ranking: Without their support, so that the verdicts of all schedules compare.
        measures: Each (n, k); `confidence.measures` names the first of them.
        information: (n, k, 6, 6) the curvature of the cost, if there is a camera. It is along
            the hypotheses' six numbers, or given `rigid`, along its steps.
        rigid: The poses that the mesh fits, which the hypotheses then stand for.
        true: (n, k, 6) the hypotheses' poses with true angles, once the host has scored them.
    """

    hypotheses: Hypotheses
    ranking: Tensor
    measures: dict[str, Tensor]
    information: Tensor | None = None
    rigid: Rigid | None = None
    true: Tensor | None = None

    def columns(self, chosen: Tensor) -> "Verdict":
        """The `chosen` (n, j) of each frame's."""
        return each_tensor(partial(taken, columns=chosen), self)


class Pipeline:
    """The components that search for one part.

    Args:
        outliers, refine: As `Localizer` takes them.
    """

    def __init__(self, part: Part, outliers: float, refine: str) -> None:
        self.part, self.solver = part, SOLVERS[refine]
        self.traceable = refine == "lm" and part.templates is not None
        flat = isinstance(part.levels[0], Pattern)
        laying, judging = (FlatLikelihood, FlatJudge) if flat else (Likelihood, Judge)
        self.likelihoods = [laying(part, i, outliers > 0) for i in range(len(part.levels))]
        self.judges = [judging(likelihood, outliers) for likelihood in self.likelihoods]
        self.correlator = None if part.templates is None else Correlator(part)
        self.like = part.levels[0].grid
        self.tilts, self.log_radius = part.charts.tilts(), math.log(part.radius)
        self.fits_mesh = part.shape is not None and self.traceable and outliers > 0

    def pyramid(
        self,
        images: Tensor,
        depth: Tensor | None,
        lens: Atlas | None,
        scales: tuple[float, ...],
        memo: Memo | None = None,
    ) -> Pyramid:
        """The features of `images` (n, C, H, W) and `depth` (n, H, W) at the `scales`."""
        part, dtype = self.part, self.like.dtype
        if depth is not None:
            depth = along_rays(depth.to(dtype), part.extractor.depth_kind, lens)
        cells = [level.cell for level in part.levels]
        return build_pyramid(
            part.extractor, to_float(images, dtype), depth, cells, scales, memo=memo
        )

    def observe(
        self,
        images: Tensor,
        depth: Tensor | None,
        lens: Atlas | None,
        scales: tuple[float, ...],
        memo: Memo | None,
    ) -> tuple[Pyramid, Contrasts | None]:
        """The `pyramid`, and what the correlator sees of it if there is one."""
        pyramid = self.pyramid(images, depth, lens, scales, memo)
        return pyramid, None if self.correlator is None else self.correlator.contrasts(pyramid)

    def run(
        self,
        schedule: Schedule,
        limits: Limits,
        scene: Scene,
        contrasts: Contrasts | None,
        allowed: Tensor | None,
        start: Hypotheses | None,
        earlier: Verdict | None,
    ) -> Verdict:
        """Search at the `allowed` (n, P) places, from a `start` or an `earlier` verdict."""
        *stages, last = schedule.stages
        proposing = replace(schedule, stages=(*stages, replace(last, steps=0, keep=None)))
        held = start if earlier is None else earlier.hypotheses
        held = self.advance(proposing, limits, scene, contrasts, allowed, held)
        verdict = self._stage(self._verdict, last, limits, scene, held)
        jitter = self.part.tuning.ranking.jitter
        return verdict if earlier is None else better(verdict, earlier, jitter)

    def advance(
        self,
        schedule: Schedule,
        limits: Limits,
        scene: Scene,
        contrasts: Contrasts | None,
        allowed: Tensor | None,
        held: Hypotheses | None,
    ) -> Hypotheses:
        """As `run`, to hypotheses that are yet to be judged."""
        correlation = None
        if self.correlator is not None and contrasts is not None:
            correlation = self.correlator.correlation(scene.pyramid, contrasts, schedule, allowed)
        for stage in schedule.stages:
            held = self._proposals(schedule, limits, scene, correlation, stage, held)
            if stage.steps or stage.keep:
                held = self._stage(self._ranked, stage, limits, scene, held).hypotheses
        assert held is not None
        return held

    def _proposals(
        self,
        schedule: Schedule,
        limits: Limits,
        scene: Scene,
        correlation: Correlation | None,
        stage: Stage,
        held: Hypotheses | None,
    ) -> Hypotheses:
        """Those `held`, and what the stage's proposers add."""
        groups, pyramid, correlator = [] if held is None else [held], scene.pyramid, self.correlator
        if stage.nodes:
            groups.append(best_node(self.likelihoods[0], scene, limits.rolls))
        if stage.restarts and held is not None:
            groups.append(restarts(held.columns(0, 1), self.part.tuning.proposing.restart_tilt))
        if correlator is None or correlation is None:
            return joined(groups)
        if stage.peaks:
            tried = correlator.likeliest(correlation, schedule.places)
            groups.append(correlator.peaks(correlation, tried, stage.peaks))
        if stage.rotations:
            if stage.around and held is not None:
                regions = correlator.around(pyramid, held.columns(0, stage.around))
            else:
                regions = correlator.likeliest(correlation, schedule.places)[:, None]
            groups.append(correlator.rotations(correlation, regions, stage.rotations))
        return joined(groups)

    def _stage[Outcome: (Ranked, Verdict)](
        self,
        judge: Callable[[Stage, Limits, Scene, Hypotheses], Outcome],
        stage: Stage,
        limits: Limits,
        scene: Scene,
        hypotheses: Hypotheses,
    ) -> Outcome:
        """`judge` as many hypotheses at a time as the memory suits, and keep the best."""
        cells = self.likelihoods[stage.level].cells * (_ROWS_WITH_SLOPES if stage.steps else 1)
        most = max(1, _CELLS[hypotheses.pose.is_cpu] // (cells * len(hypotheses.pose)))
        width = hypotheses.width
        some = math.ceil(width / math.ceil(width / most))
        runs = (hypotheses.columns(start, start + some) for start in range(0, width, some))
        pieces = [judge(stage, limits, scene, run) for run in runs]
        outcome = (
            each_tensor(lambda *fields: side_by_side(fields), *pieces) if pieces[1:] else pieces[0]
        )
        if stage.keep is None or outcome.ranking is None or width == 1:
            return outcome
        columns = selection.best(
            self.part, outcome.hypotheses, outcome.ranking, stage.keep, stage.per_place
        )
        return each_tensor(partial(taken, columns=columns), outcome)

    def _refined(
        self, stage: Stage, limits: Limits, scene: Scene, hypotheses: Hypotheses
    ) -> Refined:
        """At the stage's level, by way of any between that and the coarsest."""
        ends = constants.constant(hypotheses.pose, _ends, self.tilts, limits.scales)
        low, high = (ends[0] if len(ends) == 1 else ends[hypotheses.chart]).unbind(dim=-2)
        ranges = (*zip(*self.tilts[0], strict=True), limits.scales)
        free = (True, True, True, *(least < most for least, most in ranges))
        for between in self.likelihoods[1:-1] if stage.level < 0 else ():
            hypotheses = hypotheses.at(
                self.solver(between, scene, hypotheses, (low, high), free, stage).onward
            )
        return self.solver(
            self.likelihoods[stage.level], scene, hypotheses, (low, high), free, stage
        )

    def valid(self, limits: Limits, hypotheses: Hypotheses) -> Tensor:
        """(n, k) false for those that only fill the shape, or whose roll was not asked for."""
        if limits.rolls is None:
            return hypotheses.valid
        angles = self.part.charts.outside(hypotheses.pose[..., 2:5], hypotheses.chart)
        slack = self.part.tuning.ranking.roll_slack + limits.leeway
        return hypotheses.valid & (roll_excess(angles, limits.rolls) <= slack)

    def _ranked(self, stage: Stage, limits: Limits, scene: Scene, hypotheses: Hypotheses) -> Ranked:
        """What any stage but the last makes of some hypotheses."""
        likelihood, judge, cost = self.likelihoods[stage.level], self.judges[stage.level], None
        if stage.steps:
            _, cost, pose, match = self._refined(stage, limits, scene, hypotheses)
            hypotheses = hypotheses.at(pose)
        else:
            match = likelihood.lay(scene, hypotheses)
        if stage.keep is None:
            return Ranked(hypotheses, None)
        if stage.evidence and likelihood.robust:
            evidence = judge(match, moved=stage.steps > 0)
            if stage.carried:
                detail = evidence.detail.clamp_max(judge.tuning.enough_detail)
                support = hypotheses.support.add(detail, alpha=stage.carried)
                hypotheses = hypotheses._replace(support=support)
            ranking = (
                confidence.ranking_score(judge, match, evidence, hypotheses, scene)
                + hypotheses.support
            )
        else:
            ranking = likelihood.log_likelihood(match) if cost is None else -cost
        return Ranked(hypotheses, _masked(ranking, self.valid(limits, hypotheses)))

    def _verdict(
        self, stage: Stage, limits: Limits, scene: Scene, hypotheses: Hypotheses
    ) -> Verdict:
        """What the last stage makes of some hypotheses."""
        likelihood, judge = self.likelihoods[stage.level], self.judges[stage.level]
        tried, _, onward, match = self._refined(stage, limits, scene, hypotheses)
        # No later stage will try the next step, so it is taken only if it is short.
        short = constants.like(tried, *likelihood.steps(likelihood.tuning.settled))
        settled = ((onward - tried).abs_() < short).all(dim=2)
        hypotheses = hypotheses.at(onward.where(settled[..., None], tried))
        evidence, valid = judge(match), self.valid(limits, hypotheses)
        if likelihood.robust:
            ranking = confidence.ranking_score(judge, match, evidence, hypotheses, scene)
        else:
            ranking = likelihood.log_likelihood(match)
        measures = confidence.measures(judge, match, evidence, scene) | {"settled": settled}
        information = None
        if scene.lens is not None:
            sloped = match if match.around.site.nudges else likelihood.lay(scene, hypotheses, _FREE)
            information = likelihood.linearize(sloped).system[..., 1:]
        return Verdict(hypotheses, _masked(ranking, valid), measures, information)

    def measured(
        self, limits: Limits, scene: Scene, hypotheses: Hypotheses
    ) -> tuple[Hypotheses, dict[str, Tensor]]:
        """The `hypotheses`, invalid if their roll is; and the nearest taught tilt's measures."""
        ends = constants.constant(hypotheses.pose, _ends, self.tilts, _ANY_SCALE)
        within = hypotheses.pose.clamp(*ends[hypotheses.chart].unbind(dim=-2))
        judge, match = self.judges[-1], self.likelihoods[-1].lay(scene, hypotheses.at(within))
        if self.part.extractor.senses:  # The mesh judges depth, without the noise of its slopes.
            shown = constants.like(within, *((not plane.sensed,) for plane in judge.planes)) > 0
            match = match._replace(around=match.around._replace(seen=match.around.seen & shown))
        measures = confidence.measures(judge, match, judge(match), scene)
        return hypotheses._replace(valid=self.valid(limits, hypotheses)), measures


def _masked(ranking: Tensor, valid: Tensor) -> Tensor:
    return ranking.where(valid, constants.like(ranking, -math.inf))


def _ends(tilts: Tilts, scales: tuple[float, float]) -> Tensor:
    """(charts, 2, 6) the least and the greatest pose."""
    rows = [
        [
            (*[free] * 3, *tilt, math.log(scale))
            for free, tilt, scale in zip((-math.inf, math.inf), ends, scales, strict=True)
        ]
        for ends in tilts
    ]
    return torch.tensor(rows, dtype=torch.float64)


def better(first: Verdict, second: Verdict, jitter: float) -> Verdict:
    """For each frame, the `first` verdict (n, 1), unless the `second` ranks clearly higher."""
    keep = first.ranking + jitter >= second.ranking
    return each_tensor(
        lambda ours, theirs: ours.where(keep[(..., *[None] * (ours.ndim - 2))], theirs),
        first,
        second,
    )
