"""The search: propose, refine, rank and keep, for each stage of a schedule.

Nothing in a stage waits for the device, and every shape is fixed by the schedule, so each
method here traces as one graph. The paper's grid and simplex are the exceptions.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.core.graphs import each_tensor
from posetorch.data.frames import to_float
from posetorch.features.pyramid import Atlas
from posetorch.localizer.features.pyramid import Pyramid, build_pyramid
from posetorch.localizer.hypotheses import Hypotheses, joined, side_by_side, taken
from posetorch.localizer.model.charts import roll_excess
from posetorch.localizer.model.part import Part
from posetorch.localizer.propose.correlation import Contrasts, Correlation, Correlator
from posetorch.localizer.propose.grid import best_node
from posetorch.localizer.propose.restarts import restarts
from posetorch.localizer.rank import confidence, selection
from posetorch.localizer.rank.evidence import Evidence, Judge
from posetorch.localizer.refine.likelihood import Likelihood
from posetorch.localizer.refine.solvers import SOLVERS, Refined
from posetorch.localizer.scene import Scene, along_rays
from posetorch.localizer.tuning import Schedule, Stage
from posetorch.search.levenberg import Bounds

Tilts = tuple[tuple[tuple[float, ...], tuple[float, ...]], ...]
_CELLS = {True: 2**16, False: 2**25}  # The most matched at once, on a CPU and elsewhere.
_ROWS_WITH_SLOPES = 3  # Refining a hypothesis takes the memory of ranking about this many.


@dataclass(frozen=True)
class Limits:
    """The poses that a search may give.

    Attributes:
        scales: The least and the greatest, which may be equal.
    """

    scales: tuple[float, float]
    rolls: tuple[float, float] | None


class Verdict(NamedTuple):
    """What a stage makes of (n, k) hypotheses. A schedule's last gives all of it, best first.

    Attributes:
        ranking: Their ranking scores; -inf for those that are not valid.
        measures: (n, k, m) the score; the fit; 1 if the refinement came to rest; and, if the
            part has an outline, each plane's `Surroundings.busy`.
    """

    hypotheses: Hypotheses
    ranking: Tensor
    measures: Tensor

    @property
    def score(self) -> Tensor:
        """(n, k)."""
        return self.measures[..., 0]


class Pipeline:
    """The components that search for one part.

    Args:
        outliers, refine: As `Localizer` takes them.
    """

    def __init__(self, part: Part, outliers: float, refine: str) -> None:
        self.part, self.solver = part, SOLVERS[refine]
        self.traceable = refine == "lm" and part.templates is not None
        self.likelihoods = [Likelihood(part, i, outliers > 0) for i in range(len(part.levels))]
        self.judges = [Judge(likelihood, outliers) for likelihood in self.likelihoods]
        self.correlator = None if part.templates is None else Correlator(part)
        self.like = part.levels[0].grid
        ends = torch.stack([part.charts.low, part.charts.high], dim=1).tolist()
        self.tilts: Tilts = tuple((tuple(low), tuple(high)) for low, high in ends)

    def pyramid(
        self, images: Tensor, depth: Tensor | None, lens: Atlas | None, scales: tuple[float, ...]
    ) -> Pyramid:
        """The features of `images` (n, C, H, W) and `depth` (n, H, W) at the `scales`."""
        part, dtype = self.part, self.like.dtype
        if depth is not None:
            depth = along_rays(depth.to(dtype), part.extractor.depth_kind, lens)
        cells = [level.cell for level in part.levels]
        return build_pyramid(part.extractor, to_float(images, dtype), depth, cells, scales)

    def observe(
        self, images: Tensor, depth: Tensor | None, lens: Atlas | None, scales: tuple[float, ...]
    ) -> tuple[Pyramid, Contrasts | None]:
        """The `pyramid`, and what the correlator sees of it if there is one."""
        pyramid = self.pyramid(images, depth, lens, scales)
        return pyramid, self.correlator and self.correlator.contrasts(pyramid)

    def run(
        self,
        schedule: Schedule,
        limits: Limits,
        scene: Scene,
        contrasts: Contrasts | None,
        allowed: Tensor | None,
        earlier: Verdict | None,
    ) -> Verdict:
        """Search the frames at the `allowed` (n, P) places; an `earlier` best stays if it is better."""
        correlation = None
        if self.correlator is not None and contrasts is not None:
            correlation = self.correlator.correlation(scene.pyramid, contrasts, schedule, allowed)
        verdict = earlier
        for index, stage in enumerate(schedule.stages, 1):
            held = verdict and verdict.hypotheses
            held = joined(self._proposals(schedule, stage, limits, scene, correlation, held))
            verdict = self._judged(stage, limits, scene, held, index == len(schedule.stages))
            if stage.keep is not None and held.width > 1:
                columns = selection.best(self.part, *verdict[:2], stage.keep, stage.per_place)
                verdict = each_tensor(partial(taken, columns=columns), verdict)
        assert verdict is not None
        return verdict if earlier is None else better(verdict, earlier)

    def _proposals(
        self,
        schedule: Schedule,
        stage: Stage,
        limits: Limits,
        scene: Scene,
        correlation: Correlation | None,
        held: Hypotheses | None,
    ) -> list[Hypotheses]:
        """Those `held`, and what the stage's proposers add."""
        groups, pyramid, correlator = [] if held is None else [held], scene.pyramid, self.correlator
        if stage.nodes:
            groups.append(best_node(self.likelihoods[0], scene, limits.rolls))
        if stage.restarts and held is not None:
            groups.append(restarts(held.columns(0, 1), self.part.tuning.proposing.restart_tilt))
        if correlator is None or correlation is None:
            return groups
        if stage.peaks:
            tried = correlator.likeliest(correlation, schedule.places)
            groups.append(correlator.peaks(correlation, tried, stage.peaks))
        if stage.rotations:
            if stage.around and held is not None:
                regions = correlator.around(pyramid, held.columns(0, stage.around))
            else:
                regions = correlator.likeliest(correlation, schedule.places)[:, None]
            groups.append(correlator.rotations(correlation, regions, stage.rotations))
        return groups

    def _bounds(self, limits: Limits, hypotheses: Hypotheses) -> Bounds:
        """The least and the greatest pose, (n, k, 6) or (6,)."""
        ends = constants.constant(hypotheses.pose, _ends, self.tilts, limits.scales)
        low, high = (ends[0] if len(ends) == 1 else ends[hypotheses.chart]).unbind(dim=-2)
        return low, high

    def _within(self, limits: Limits, hypotheses: Hypotheses) -> Tensor:
        """(n, k) whether their rolls are among those asked for."""
        assert limits.rolls is not None
        angles = self.part.charts.outside(hypotheses.pose[..., 2:5], hypotheses.chart)
        return roll_excess(angles, limits.rolls) <= self.part.tuning.ranking.roll_slack

    def _judged(
        self, stage: Stage, limits: Limits, scene: Scene, hypotheses: Hypotheses, last: bool
    ) -> Verdict:
        """Refine and rank, as many hypotheses at a time as the memory suits."""
        cells = self.likelihoods[stage.level].cells * (_ROWS_WITH_SLOPES if stage.steps else 1)
        most = max(1, _CELLS[hypotheses.pose.is_cpu] // (cells * len(hypotheses.pose)))
        some = math.ceil(hypotheses.width / math.ceil(hypotheses.width / most))
        if some == hypotheses.width:
            return self._piece(stage, limits, scene, hypotheses, last)
        runs = (
            hypotheses.columns(start, start + some) for start in range(0, hypotheses.width, some)
        )
        pieces = [self._piece(stage, limits, scene, run, last) for run in runs]
        return each_tensor(lambda *fields: side_by_side(fields), *pieces)

    def _refined(
        self, stage: Stage, limits: Limits, scene: Scene, hypotheses: Hypotheses
    ) -> Refined:
        """At the stage's level, by way of any between that and the coarsest."""
        bounds, (low, high) = self._bounds(limits, hypotheses), self.tilts[0]
        free = (
            True,
            True,
            True,
            low[0] < high[0],
            low[1] < high[1],
            limits.scales[0] < limits.scales[1],
        )
        for between in self.likelihoods[1:-1] if stage.level else ():
            hypotheses = hypotheses.at(
                self.solver(between, scene, hypotheses, bounds, free, stage).onward
            )
        return self.solver(self.likelihoods[stage.level], scene, hypotheses, bounds, free, stage)

    def _piece(
        self, stage: Stage, limits: Limits, scene: Scene, hypotheses: Hypotheses, last: bool
    ) -> Verdict:
        likelihood, tuning = self.likelihoods[stage.level], self.part.tuning.ranking
        ranking = None
        if not stage.steps:
            match = likelihood.lay(scene, hypotheses)
        else:
            tried, cost, pose, match = self._refined(stage, limits, scene, hypotheses)
            if last:  # No later stage will try the step, so it is taken only if it is short.
                short = constants.like(pose, *likelihood.steps(likelihood.tuning.settled))
                settled = ((pose - tried).abs_() < short).all(dim=2)
                pose = pose.where(settled[..., None], tried)
            hypotheses = hypotheses.at(pose)
            if stage.keep is None:
                return Verdict(hypotheses, None, None)
            ranking = None if stage.evidence else -cost
        if last or (stage.evidence and likelihood.robust):
            evidence = self.judges[stage.level](match)
            if likelihood.robust:
                ranking = confidence.ranking_score(evidence, hypotheses.pose[..., 5], tuning)
                if stage.carried:
                    hypotheses = hypotheses._replace(
                        support=hypotheses.support.add(
                            evidence.detail.clamp_max(tuning.enough_detail), alpha=stage.carried
                        )
                    )
                if not last:  # Verdicts of different schedules must compare.
                    ranking = ranking + hypotheses.support
                if scene.boxes is not None and likelihood.level.alpha is not None:
                    ranking = ranking - confidence.box_misfit(
                        match, likelihood.grid, scene.boxes, tuning
                    )
        ranking = likelihood.log_likelihood(match) if ranking is None else ranking
        valid = (
            hypotheses.valid & self._within(limits, hypotheses)
            if limits.rolls
            else hypotheses.valid
        )
        ranking = ranking.where(valid, constants.like(ranking, -math.inf))
        if not last:
            return Verdict(hypotheses, ranking, None)
        score = confidence.score(evidence, len(self.judges[-1].detail.nearest), tuning)
        measures = torch.stack([score * valid, evidence.fit, settled], dim=2)
        if match.around.busy is not None:
            measures = torch.cat([measures, match.around.busy.flatten(2)], dim=2)
        return Verdict(hypotheses, ranking, measures)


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


def better(first: Verdict, second: Verdict) -> Verdict:
    """For each frame, whichever of two verdicts (n, 1) ranks higher."""
    keep = first.ranking >= second.ranking
    return each_tensor(
        lambda ours, theirs: ours.where(keep[(..., *[None] * (ours.ndim - 2))], theirs),
        first,
        second,
    )
