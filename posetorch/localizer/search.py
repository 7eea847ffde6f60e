"""What the host decides: which windows there are, and which schedule each one gets."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core.constants import uploaded
from posetorch.core.graphs import Graphs
from posetorch.core.trees import each_tensor, fetched, rows_of
from posetorch.data.frames import Frames, to_float
from posetorch.features.channels import measured
from posetorch.geometry.camera import Camera
from posetorch.localizer import instances, metric, rendering, sizes, windows
from posetorch.localizer.alignment import aligned
from posetorch.localizer.features.pyramid import Memo
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.outcome import Outcome
from posetorch.localizer.pipeline import Limits, Pipeline, Verdict
from posetorch.localizer.propose.correlation import Contrasts, places
from posetorch.localizer.rank import confidence
from posetorch.localizer.refine.sight import Sight
from posetorch.localizer.scene import Scene, lens_atlas
from posetorch.localizer.tuning import Schedule
from posetorch.localizer.windows import Form, Window

if TYPE_CHECKING:
    from posetorch.localizer.backbone.guide import Guide

_BATCH_BYTES = {True: windows.WINDOW_BYTES, False: 2**32}  # On a CPU, and elsewhere.
_USUAL_STARTS = 32  # The `starts` that leaves the schedules as they are written.


class Batch(NamedTuple):
    """Windows of one form, as a pipeline takes them.

    Attributes:
        sight: Their pixels, if there is a camera.
    """

    scene: Scene
    contrasts: Contrasts | None
    allowed: Tensor | None
    start: Hypotheses | None
    sight: Sight | None


class Finding(NamedTuple):
    """A scored verdict on some windows, on the host and in their frames' pixels.

    Attributes:
        alphas: `instances.alphas`, if they were asked for.
    """

    windows: list[Window]
    verdict: Verdict
    alphas: Tensor | None


@dataclass
class Shared:
    """What the searches of the same frames for several `parts` have in common.

    Attributes:
        layers: For each run of whole frames, those of its pyramids.
    """

    parts: int
    layers: dict[tuple[int, ...], Memo] = field(default_factory=dict)


@dataclass
class Search:
    """A search of some frames for one part.

    Attributes:
        scales: The rungs of the ladder that serve the `limits`.
        starts: As `Localizer` takes it.
        graphs: Given these, the pipeline runs compiled.
        covering: Whether findings tell which cells they cover.
        guide: A backbone, which proposes poses first and has a say in every verdict.
    """

    outcome: Outcome
    frames: Frames
    camera: Camera | None
    limits: Limits
    scales: tuple[float, ...]
    starts: int | None
    graphs: Graphs | None
    covering: bool = False
    shared: Shared | None = None
    guide: "Guide | None" = None

    @property
    def pipeline(self) -> Pipeline:
        """The components."""
        return self.outcome.pipeline

    @property
    def meshed(self) -> bool:
        """Whether poses are refined against the mesh."""
        return self.camera is not None and self.pipeline.fits_mesh

    @property
    def _ranged(self) -> bool:
        """Whether a sensor's depth is used, which tells the size at each place."""
        senses = (
            self.frames.depth is not None
            and self.pipeline.part.levels[0].relative_depth is not None
        )
        return senses and self.camera is not None

    def bands(self) -> list[tuple[float, ...]]:
        """The runs of rungs to search in turn."""
        scales, depth = self.scales, self.frames.depth
        if self._ranged and self.pipeline.part.reach and self.camera and depth is not None:
            scales = sizes.with_depth_for(self.pipeline.part, self.camera, scales, depth)
        return sizes.bands(scales)

    def findings(self, boxes: Tensor | None = None) -> list[Finding]:
        """All that a search for one instance comes to in each frame, or in its box."""
        found = self.guided(1, boxes)
        for scales in self.bands() if boxes is None else [self.scales]:
            sure = {w.frame for finding in found for w in self._sure(finding)}
            rows = [row for row in range(len(self.frames)) if row not in sure]
            for some in self.windows(rows, scales, boxes):
                found += self._settle(self.observe(some), some)
        return found

    def guided(self, count: int | None, boxes: Tensor | None = None) -> list[Finding]:
        """What comes of the `guide`'s poses for `count` instances in each frame."""
        return self.guide.findings(self, count, boxes) if self.guide else []

    def refined(self, rows: Sequence[int], starts: Tensor, schedule: Schedule) -> list[Finding]:
        """What comes of the pivot's poses `starts` (m, 6), in those `rows` of the frames."""
        part, pairs = self.pipeline.part, enumerate(zip(rows, starts.tolist(), strict=True))
        wanted = [windows.around_pose(part, row, self.frames.size, i, s) for i, (row, s) in pairs]
        found = []
        for some in windows.batched(part, wanted, _BATCH_BYTES[self.frames.images.is_cpu]):
            if schedule.stages:
                found.append(self.attempt(schedule, self.observe(some), some))
            else:  # The mesh needs no features.
                poses = self._starts(some)
                held = Hypotheses.of(poses, torch.zeros_like(poses[..., 0], dtype=torch.int64))
                given = (schedule, self.limits, None, self._cut(some)[2], held)
                found.append(self._finding(some, self._call(metric.meshed, self.pipeline, *given)))
        return found

    def log_likelihood(self, poses: Tensor) -> Tensor:
        """(n, k) at the pivot's `poses` (n, k, 6), with true angles, on the finest level."""
        pipeline, frames = self.pipeline, self.frames
        logs = poses.detach()[..., 5].flatten().tolist()
        scales = {min(self.scales, key=lambda scale: abs(math.log(scale) - log)) for log in logs}
        lens = lens_atlas(self.camera, frames.size, [(0, 0)] * len(frames), poses)
        pyramid = pipeline.pyramid(frames.images, frames.depth, lens, tuple(sorted(scales)))
        likelihood = pipeline.likelihoods[-1]
        match = likelihood.lay(Scene(pyramid, lens), pipeline.part.hypotheses(poses))
        value = likelihood.log_likelihood(match)
        if not likelihood.robust:
            return value
        usual = pipeline.judges[-1].background.usual(pyramid.levels[-1])
        cells = match.around.seen.sum(dim=(2, 3, 4)) / len(likelihood.planes)
        return value - usual[:, None] * cells

    def _call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        if self.graphs is None or not self.pipeline.traceable:
            return function(*arguments)
        return self.graphs(function, *arguments)

    def replayed[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(*arguments)`, which waits for nothing, and is not worth compiling."""
        return self.graphs.replays(function, *arguments) if self.graphs else function(*arguments)

    def windows(
        self, rows: Sequence[int], scales: tuple[float, ...], boxes: Tensor | None = None
    ) -> Iterator[list[Window]]:
        """Batches of the windows that cover those `rows` of the frames, or their `boxes`."""
        part, form = self.pipeline.part, Form(self.frames.size, scales)
        if boxes is None:
            tiles = windows.within_memory(part, Window(0, (0, 0), form))
            pieces = [Window(row, tile.corner, tile.form) for row in rows for tile in tiles]
        else:
            whole = (Window(row, (0, 0), form) for row in rows)
            boxed = (windows.around_box(part, w, boxes[w.frame].tolist()) for w in whole)
            pieces = [piece for window in boxed for piece in windows.within_memory(part, window)]
        return windows.batched(part, pieces, _BATCH_BYTES[self.frames.images.is_cpu])

    def _cut(self, some: list[Window]) -> tuple[Tensor, Tensor | None, Sight | None]:
        """The images of `some` windows, their depth if it is used, and what the camera sees."""
        pipeline, frames, (rows, columns) = self.pipeline, self.frames, some[0].form.size
        like, corners = pipeline.like, [window.corner for window in some]

        def cut(planes: Tensor) -> Tensor:
            if (rows, columns) == frames.size and [w.frame for w in some] == [*range(len(planes))]:
                return planes
            pairs = zip(some, corners, strict=True)
            return torch.stack(
                [planes[w.frame, ..., y : y + rows, x : x + columns] for w, (x, y) in pairs]
            )

        images, senses = cut(frames.images), pipeline.part.extractor.senses
        depth = cut(frames.depth) if frames.depth is not None and (senses or self._ranged) else None
        if self.camera is None:
            return images, depth, None
        images, z, moved = to_float(images, like.dtype), None, None
        if depth is not None and self._ranged:
            depth = measured(depth.to(like), "sensor")[0]
            if self.meshed:
                depth, moved = self._call(aligned, images, depth)
            z = depth[:, None]
        return images, depth, Sight(images, z, uploaded(corners, like), self.camera, moved)

    def _starts(self, some: list[Window]) -> Tensor:
        """(n, 1, 6) the poses that `some` windows are around, in their own pixels."""
        poses = torch.tensor([window.start for window in some], dtype=self.pipeline.like.dtype)
        return (poses - _shifts(some, poses))[:, None].to(
            self.pipeline.like.device, non_blocking=True
        )

    def observe(self, some: list[Window]) -> Batch:
        """Cut `some` windows out, and compute their features."""
        pipeline, frames, (first, *_) = self.pipeline, self.frames, some
        form, like, corners = first.form, pipeline.like, [window.corner for window in some]
        (images, depth, sight), allowed = self._cut(some), None
        lens = lens_atlas(self.camera, form.size, corners, like)
        given = (images, depth if pipeline.part.extractor.senses else None, lens, form.scales)
        if first.start is not None:
            scene = Scene(self._call(pipeline.pyramid, *given), lens)
            start = self.replayed(pipeline.part.hypotheses, self._starts(some))
            return Batch(scene, None, None, start, sight)
        memo = None  # Tiles keep none, since their frames' layers would not fit the memory.
        if self.shared is not None and self.graphs is None and form.size == frames.size:
            memo = self.shared.layers.setdefault(tuple(window.frame for window in some), {})
        pyramid, contrasts = self._call(pipeline.observe, *given, memo)
        scene = Scene(pyramid, lens)
        if first.box is not None:
            boxes = uploaded([w.box for w in some], like) - uploaded([2 * c for c in corners], like)
            scene = Scene(pyramid, lens, boxes, form.reach)
            away = (places(pyramid)[:, :2] - scene.middles()[:, None]).abs().amax(dim=2)
            allowed = away <= form.reach
        elif sight is not None and sight.depth is not None and contrasts is not None:
            ranges = (pipeline.part, sight.camera, pyramid, sight.depth)
            allowed = self.replayed(sizes.allowed_by_depth, *ranges)
        return Batch(scene, contrasts, allowed, None, sight)

    def _on_rows(
        self, work: Callable[..., Verdict], rows: list[int] | None, *given: Any
    ) -> Verdict:
        """`work(*given)` on some `rows` of a batch, which is the first of them; by default all."""
        count = len(given[0].scene.pyramid.levels[0].samples)
        if rows is None or len(rows) == count:
            return work(*given)
        # Repeating a row up to a power of 2 leaves few shapes to compile.
        padded = min(count, 2 ** math.ceil(math.log2(len(rows)))) if self.graphs else len(rows)
        verdict = work(*rows_of(given, rows + rows[:1] * (padded - len(rows))))
        return each_tensor(lambda tensor: tensor[: len(rows)], verdict)

    def _budgeted(self, schedule: Schedule) -> Schedule:
        times = (self.starts or _USUAL_STARTS) / _USUAL_STARTS
        if self.shared is not None:
            times *= self.shared.parts**-self.pipeline.part.tuning.proposing.sharing
        return schedule.widened(times) if times != 1 and schedule.whitened else schedule

    def _run(self, schedule: Schedule, batch: Batch, earlier: Verdict | None = None) -> Verdict:
        given = (self._budgeted(schedule), self.limits, *batch[:4], earlier)
        return self._call(self.pipeline.run, *given)

    def _placed(self, schedule: Schedule, batch: Batch, verdict: Verdict | None = None) -> Verdict:
        """The metric stage on a `verdict`, by default on what the `schedule` comes to."""
        pipeline, sight = self.pipeline, batch.sight
        if sight is None or not self.meshed:
            verdict = verdict or self._run(schedule, batch)
            return (
                verdict if sight is None else self.replayed(metric.ranged, pipeline, sight, verdict)
            )
        if verdict is None:
            held = self._call(pipeline.advance, self._budgeted(schedule), self.limits, *batch[:4])
        else:
            held = verdict.hypotheses
        given = (pipeline, schedule, self.limits, batch.scene, sight, held)
        verdict = self._call(metric.meshed, *given)
        if sight.depth is not None or schedule.rounds:  # Depth tells more, and a tracker hurries.
            return verdict
        verdict = verdict if self.guide is None else self.guide.refitted(self, batch, verdict)
        return rendering.compared(self.outcome, self.limits, sight, verdict, schedule.leaders > 0)

    def attempt(
        self,
        schedule: Schedule,
        batch: Batch,
        some: list[Window],
        rows: list[int] | None = None,
        verdict: Verdict | None = None,
    ) -> Finding:
        """Run a `schedule` to its end on `rows` of a `batch` of `some` windows.

        Given its `verdict`, only the metric stage is left to do.
        """
        verdict = self._on_rows(partial(self._placed, schedule), rows, batch, verdict)
        return self._finding(some if rows is None else [some[row] for row in rows], verdict)

    def _finding(self, some: list[Window], verdict: Verdict) -> Finding:
        alphas = None
        if self.covering:
            alphas = self.replayed(instances.alphas, self.pipeline.part, verdict.hypotheses)
        verdict, alphas = fetched((verdict, alphas))
        if any(any(window.corner) for window in some):
            pose = verdict.hypotheses.pose
            moved = verdict.hypotheses.at(pose + _shifts(some, pose)[:, None])
            verdict = verdict._replace(hypotheses=moved)
        if self.guide is not None:
            verdict = self.guide.judged(self, some, verdict)
        return Finding(some, self.outcome.scored(verdict, self.limits, self.camera), alphas)

    def _sure(self, finding: Finding) -> list[Window]:
        measures, tuning = finding.verdict.measures, self.pipeline.part.tuning
        scores = measures["score"]
        if "outlying" in measures:
            forgiven = measures["outlying"].clamp_max(tuning.synthesis.forgiven)
            scores = (scores.logit() + forgiven).sigmoid()
        sure = (scores >= tuning.confidence.sure).any(dim=1).tolist()
        return list(compress(finding.windows, sure))

    def _settle(self, batch: Batch, some: list[Window]) -> list[Finding]:
        """A cheap schedule on every window, then a longer one on all that it leaves in doubt."""
        tuning = self.pipeline.part.tuning
        if batch.contrasts is None:
            return [self.attempt(tuning.grid, batch, some)]
        if batch.scene.boxes is not None:
            return [self.attempt(tuning.meshed_boxed if self.meshed else tuning.boxed, batch, some)]
        quick = tuning.quick if self.pipeline.part.extractor.senses else tuning.quick_flat
        verdict = self._run(quick, batch)
        longer = self._longer(seen := fetched(verdict), len(batch.scene.pyramid.scales) > 1)
        if batch.sight is None and not self.covering and not any(longer):
            return [self._finding(some, seen)]
        for schedule in (
            (tuning.close,) if self.meshed else (tuning.close, tuning.thorough, tuning.scaled)
        ):
            if rows := [row for row, wanted in enumerate(longer) if wanted is schedule]:
                newer = self._on_rows(partial(self._run, schedule), rows, batch, verdict)
                verdict = _with_rows(verdict, rows, newer)
        if not self.meshed:
            return [self.attempt(quick, batch, some, None, verdict)]
        rows = [row for row, wanted in enumerate(longer) if wanted in (None, tuning.close)]
        found = [self.attempt(quick, batch, some, rows, verdict)] if rows else []
        sure = self._sure(found[0]) if found else []
        if rows := [row for row, window in enumerate(some) if window not in sure]:
            found.append(self.attempt(tuning.meshed, batch, some, rows))
        return found

    def _longer(self, verdict: Verdict, scaled: bool) -> list[Schedule | None]:
        """The schedule that the host's quick `verdict` leaves to do on each window."""
        tuning, judge = self.pipeline.part.tuning, self.pipeline.judges[-1]
        measures, ranking = verdict.measures, verdict.ranking
        agreement, (least, calm) = confidence.agreement(judge, measures), tuning.ranking.plain
        ring = measures.get("ring", agreement + math.inf)
        directed = any(plane.spin for plane in judge.planes)  # Colours fit false tilts too.

        def choice(rank: float, agrees: float, fit: float, busy: float, settled: float) -> Any:
            plain, certain = agrees >= least and busy < calm, fit >= tuning.ranking.certain
            if rank == -math.inf or not (plain or certain):
                return tuning.scaled if scaled else tuning.thorough
            return None if certain and settled and directed else tuning.close

        columns = (ranking, agreement, measures["fit"], ring, measures["settled"])
        return [choice(*row) for row in torch.cat(columns, dim=1).tolist()]


def _shifts(some: list[Window], like: Tensor) -> Tensor:
    """(n, 6) from a pose in each window's pixels to one in its frame's."""
    return functional.pad(uploaded([window.corner for window in some], like), (0, 4))


def _with_rows(verdict: Verdict, rows: list[int], newer: Verdict) -> Verdict:
    """`verdict` with its `rows` replaced."""
    if len(rows) == len(verdict.ranking):
        return newer
    index = uploaded(rows, verdict.ranking, torch.int64)
    return each_tensor(lambda old, new: old.index_copy(0, index, new), verdict, newer)


def winners(found: Sequence[Finding], key: Callable[[Window], int]) -> Verdict:
    """(m, 1) the best hypothesis among the windows of each `key`, in the keys' order."""
    leaders = []
    for verdict in (finding.verdict for finding in found):
        best = verdict.ranking.nan_to_num(-math.inf).argmax(dim=1, keepdim=True)
        leaders.append(verdict if verdict.hypotheses.width == 1 else verdict.columns(best))
    verdict = leaders[0] if len(found) == 1 else each_tensor(lambda *f: torch.cat(f), *leaders)
    keys = [key(window) for finding in found for window in finding.windows]
    if keys == list(range(len(keys))):
        return verdict
    rankings = verdict.ranking[:, 0].nan_to_num(-math.inf).tolist()
    chosen = {keys[row]: row for row in sorted(range(len(keys)), key=rankings.__getitem__)}
    rows = torch.tensor([chosen[own] for own in sorted(chosen)])
    return each_tensor(lambda values: values[rows], verdict)
