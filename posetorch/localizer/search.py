"""What the host decides: which windows there are, and which schedule each one gets."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from posetorch.core.graphs import Graphs, each_tensor
from posetorch.data.frames import Frames
from posetorch.geometry.camera import Camera
from posetorch.localizer import windows
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.instances import Instances
from posetorch.localizer.pipeline import Limits, Pipeline, Verdict
from posetorch.localizer.propose.correlation import Contrasts, places
from posetorch.localizer.scene import Scene, lens_atlas
from posetorch.localizer.tuning import Schedule
from posetorch.localizer.windows import Form, Window

T = TypeVar("T")
_BATCH_BYTES = {True: windows.WINDOW_BYTES, False: 2**32}  # On a CPU, and elsewhere.
_USUAL_STARTS = 32  # The `starts` that leaves the schedules as they are written.


class _Batch(NamedTuple):
    """Windows of one form, as a pipeline takes them."""

    scene: Scene
    contrasts: Contrasts | None
    allowed: Tensor | None


def _uploaded(values: Sequence[Any], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.tensor(values, dtype=dtype or like.dtype).to(like.device, non_blocking=True)


@dataclass
class Search:
    """A search of some frames for one part.

    Attributes:
        scales: The rungs of the ladder that serve the `limits`.
        starts: As `Localizer` takes it.
        graphs: Given these, the pipeline runs compiled.
    """

    pipeline: Pipeline
    frames: Frames
    camera: Camera | None
    limits: Limits
    scales: tuple[float, ...]
    starts: int | None
    graphs: Graphs | None

    def best(self, boxes: Tensor | None) -> tuple[Hypotheses, Tensor]:
        """Each frame's best hypothesis (n, 1) and its score, within its box if it has one."""
        searched: list[Window] = []
        verdicts = []
        for some in self.windows(boxes):
            searched += some
            verdicts.append(self._in_frames(self.settle(self.observe(some)), some))
        verdict = (
            verdicts[0] if len(verdicts) == 1 else each_tensor(lambda *f: torch.cat(f), *verdicts)
        )
        if [window.frame for window in searched] != list(range(len(self.frames))):
            owners = _uploaded([window.frame for window in searched], verdict.score, torch.int64)
            own = owners == torch.arange(len(self.frames), device=owners.device)[:, None]
            rows = verdict.ranking[:, 0].nan_to_num().where(own, -torch.inf).argmax(dim=1)
            verdict = each_tensor(lambda field: field[rows], verdict)
        return verdict.hypotheses, verdict.score

    def instances(self, least: float) -> list[Instances]:
        """What each frame has. A window gets rounds until one finds nothing that scores `least`."""
        part = self.pipeline.part
        found = [Instances(part, max(least, part.tuning.ranking.hopeful)) for _ in self.frames.rows]
        for some in self.windows(None):
            batch = self.observe(some)
            spots = places(batch.scene.pyramid)[:, :2]
            allowed = torch.ones(len(some), len(spots), dtype=torch.bool, device=spots.device)
            rows = list(range(len(some)))
            while rows:
                verdict = self.run(part.tuning.instances, batch._replace(allowed=allowed), rows)
                pose = verdict.hypotheses.pose
                away = torch.cdist(
                    pose[..., :2], spots[None], compute_mode="donot_use_mm_for_euclid_dist"
                )
                near = away < part.tuning.ranking.claimed * part.radius * pose[..., 5:].exp()
                taken = (near & (verdict.score >= found[0].least)[..., None]).any(dim=1)
                allowed[_uploaded(rows, allowed, torch.int64)] &= ~taken
                verdict = self._in_frames(verdict, [some[row] for row in rows])
                each = zip(rows, Instances.candidates(part, verdict), strict=True)
                rows = [row for row, candidates in each if found[some[row].frame].add(candidates)]
        return found

    def log_likelihood(self, poses: Tensor) -> Tensor:
        """(n, k) at the pivot's `poses` (n, k, 6), with true angles, on the finest level."""
        pipeline, frames, logs = (
            self.pipeline,
            self.frames,
            poses.detach()[..., 5].flatten().tolist(),
        )
        scales = {min(self.scales, key=lambda scale: abs(math.log(scale) - log)) for log in logs}
        lens = lens_atlas(self.camera, frames.size, [(0, 0)] * len(frames), poses)
        scene = Scene(
            pipeline.pyramid(frames.images, frames.depth, lens, tuple(sorted(scales))), lens
        )
        likelihood = pipeline.likelihoods[-1]
        match = likelihood.lay(scene, pipeline.part.hypotheses(poses))
        value = likelihood.log_likelihood(match)
        if not likelihood.robust:
            return value
        usual = pipeline.judges[-1].background.usual(scene.pyramid.levels[-1])
        return value - usual[:, None] * match.around.seen.sum(dim=(2, 3, 4)) / len(
            likelihood.planes
        )

    def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        if self.graphs is None or not self.pipeline.traceable:
            return function(*arguments)
        return self.graphs(function, *arguments)

    def windows(self, boxes: Tensor | None) -> Iterator[list[Window]]:
        part, form = self.pipeline.part, Form(self.frames.size, self.scales)
        wanted = [Window(row, (0, 0), form) for row in range(len(self.frames))]
        if boxes is not None:
            wanted = [
                windows.around_box(part, *pair) for pair in zip(wanted, boxes.tolist(), strict=True)
            ]
        pieces = [piece for window in wanted for piece in windows.within_memory(part, window)]
        return windows.batched(part, pieces, _BATCH_BYTES[self.frames.images.is_cpu])

    def observe(self, some: list[Window]) -> _Batch:
        form, like, corners = some[0].form, self.pipeline.like, [window.corner for window in some]

        def cut(planes: Tensor) -> Tensor:
            if form.size == self.frames.size and [w.frame for w in some] == list(
                range(len(planes))
            ):
                return planes
            (rows, columns), pairs = form.size, zip(some, corners, strict=True)
            return torch.stack(
                [planes[w.frame, ..., y : y + rows, x : x + columns] for w, (x, y) in pairs]
            )

        depth = self.frames.depth if self.pipeline.part.extractor.senses else None
        lens = lens_atlas(self.camera, form.size, corners, like)
        given = (cut(self.frames.images), None if depth is None else cut(depth), lens, form.scales)
        pyramid, contrasts = self._call(self.pipeline.observe, *given)
        if some[0].box is None:
            return _Batch(Scene(pyramid, lens), contrasts, None)
        boxes = _uploaded([w.box for w in some], like) - _uploaded([2 * c for c in corners], like)
        scene = Scene(pyramid, lens, boxes, form.reach)
        away = (places(pyramid)[:, :2] - scene.middles()[:, None]).abs().amax(dim=2)
        return _Batch(scene, contrasts, away <= form.reach)

    def run(
        self,
        schedule: Schedule,
        batch: _Batch,
        rows: list[int] | None = None,
        earlier: Verdict | None = None,
    ) -> Verdict:
        """One schedule on some `rows` of a `batch`, by default all."""
        count = len(batch.scene.pyramid.levels[0].samples)
        given = (batch, earlier)
        if rows is not None and len(rows) < count:
            # Repeating a row up to a power of 2 leaves few shapes to compile.
            padded = min(count, 2 ** math.ceil(math.log2(len(rows)))) if self.graphs else len(rows)
            index = _uploaded(
                rows + rows[:1] * (padded - len(rows)), self.pipeline.like, torch.int64
            )
            given = each_tensor(lambda tensor: tensor[index], given)
        if self.starts is not None and schedule.whitened:
            schedule = schedule.widened(self.starts / _USUAL_STARTS)
        verdict = self._call(self.pipeline.run, schedule, self.limits, *given[0], given[1])
        if rows is None or len(rows) == len(verdict.score):
            return verdict
        return each_tensor(lambda tensor: tensor[: len(rows)], verdict)

    def settle(self, batch: _Batch) -> Verdict:
        """A cheap schedule on every window, then a longer one on all that it leaves in doubt."""
        tuning = self.pipeline.part.tuning
        if batch.contrasts is None:
            return self.run(tuning.grid, batch)
        if batch.scene.boxes is not None:
            return self.run(tuning.boxed, batch)
        verdict = self.run(
            tuning.quick if self.pipeline.part.extractor.senses else tuning.quick_flat, batch
        )
        longer = [self._longer(*row) for row in verdict.measures[:, 0].tolist()]
        for schedule in (tuning.close, tuning.thorough, tuning.scaled):
            if rows := [row for row, wanted in enumerate(longer) if wanted is schedule]:
                verdict = _with_rows(verdict, rows, self.run(schedule, batch, rows, verdict))
        return verdict

    def _longer(self, score: float, fit: float, settled: float, *busy: float) -> Schedule | None:
        """The schedule that a quick verdict with these measures leaves to do."""
        tuning, likelihood = self.pipeline.part.tuning, self.pipeline.likelihoods[-1]
        least, calm = tuning.ranking.plain
        # A sensor's noise on the wall is no clutter.
        ring = [
            total for total, plane in zip(busy, likelihood.planes, strict=False) if not plane.sensed
        ]
        plain = (
            score >= least and max(ring, default=math.inf) < calm * likelihood.level.ring.shape[1]
        )
        certain = score > 0 and fit >= tuning.ranking.certain
        if not (plain or certain):
            return tuning.scaled if len(self.scales) > 1 else tuning.thorough
        directed = any(plane.spin for plane in likelihood.planes)  # Colours fit false tilts too.
        return None if certain and settled and directed else tuning.close

    @staticmethod
    def _in_frames(verdict: Verdict, some: list[Window]) -> Verdict:
        """From the pixels of `some` windows to those of their frames."""
        if not any(any(window.corner) for window in some):
            return verdict
        pose = verdict.hypotheses.pose
        corners = _uploaded([(*window.corner, 0, 0, 0, 0) for window in some], pose)
        return verdict._replace(hypotheses=verdict.hypotheses.at(pose + corners[:, None]))


def _with_rows(verdict: Verdict, rows: list[int], newer: Verdict) -> Verdict:
    """`verdict` with its `rows` replaced."""
    if len(rows) == len(verdict.score):
        return newer
    index = _uploaded(rows, verdict.score, torch.int64)
    return each_tensor(lambda old, new: old.index_copy(0, index, new), verdict, newer)
