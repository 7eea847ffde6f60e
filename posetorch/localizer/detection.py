"""Finding every instance: rounds of the search on what earlier rounds left unexplained."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from posetorch.core.errors import InputError, number
from posetorch.data.frames import Frames
from posetorch.data.views import Views
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import Poses, Reason
from posetorch.localizer import instances
from posetorch.localizer.instances import Candidate, Instances
from posetorch.localizer.search import Finding, Search, Shared
from posetorch.localizer.windows import Window

if TYPE_CHECKING:
    from posetorch.localizer.estimator import Localizer

EVEN = 0.5  # The score from which a pose is more likely right than wrong.
_WIDEST = 12  # Times a schedule: choosing among hypotheses costs the square of their number.
_FULL = 0.8  # After a round with a smaller share of new instances, few are left for the next.


def detect_all(
    models: Sequence["Localizer"],
    views: Views,
    camera: Any,
    counts: Sequence[int | None],
    overlap: float | None,
) -> Poses:
    """The instances of each of the `models`, best first, with `image_index` and `part`.

    The `counts` are the most of each in a frame; one whose count is 0 is not searched.
    """
    first, rows = models[0], []
    lenses = [model.camera_for(views, camera) for model in models]
    with first.computing(torch.inference_mode):
        for frames in first.batches(views, "detecting"):
            found = blank_instances(models, frames, counts, overlap)
            search_all(models, frames, lenses, found)
            for index, frame in zip(frames.rows, found, strict=True):
                rows += [(index, candidate) for candidate in reportable(frame, models)]
    rows.sort(key=lambda row: -row[1].score)
    indices = {"image_index": [index for index, _ in rows], "part": [c.part for _, c in rows]}
    return (
        tabled([candidate for _, candidate in rows], models, lenses)
        .replace(**indices)
        .to(first.device)
    )


def blank_instances(
    models: Sequence["Localizer"], frames: Frames, counts: Sequence[int | None], overlap: Any
) -> list[Instances]:
    """For each of the `frames`, no instances yet."""
    usual = models[0].state.tuning.ranking.overlap
    share = usual if overlap is None else number("overlap", overlap, 0, 1)
    block = min(model.state.tuning.ranking.block for model in models)
    return [Instances(frames.size, share, counts, block) for _ in frames.rows]


def search_all(
    models: Sequence["Localizer"],
    frames: Frames,
    lenses: Sequence[Camera | None],
    found: Sequence[Instances],
    least: float = 0.0,
) -> None:
    """Add every part's instances to what is `found`; `least` stands for a `min_score` of 0."""
    wanted = [part for part, count in enumerate(found[0].counts) if count != 0]
    shared = Shared(len(wanted)) if len(wanted) > 1 else None
    for part in wanted:
        search = replace(models[part].search_of(frames, lenses[part]), shared=shared, covering=True)
        _detect(search, found, part, models[part].min_score or least)


def reportable(frame: Instances, models: Sequence["Localizer"]) -> list[Candidate]:
    """The instances that score enough for their own model."""
    return [
        candidate
        for part, model in enumerate(models)
        for candidate in (
            frame.of(part, model.min_score) if model.min_score else frame.best_guesses(part)
        )
    ]


def tabled(
    candidates: Sequence[Candidate | None],
    models: Sequence["Localizer"],
    lenses: Sequence[Camera | None],
) -> Poses:
    """The `candidates` as rows, with the columns that all the `models` have. None is not found."""
    blank, *others = (model.blank(lens, 1) for model, lens in zip(models, lenses, strict=True))
    blank = blank.replace(reason=Reason.LOW_SCORE)
    rows = [(blank, 0) if c is None else (c.poses, c.row) for c in candidates]
    columns = {
        name: torch.cat([column[:0], *(getattr(poses, name)[row, None] for poses, row in rows)])
        for name, column in blank.tensors().items()
        if all(getattr(other, name) is not None for other in others)
    }
    return Poses(**columns, found=[candidate is not None for candidate in candidates])


def take_in(
    search: Search, finding: Finding, found: Sequence[Instances], part: int, least: float = 0.0
) -> None:
    """Add the valid hypotheses of a `finding` that score `least` to what is `found`."""
    verdict, level = finding.verdict, search.pipeline.part.levels[-1]
    assert finding.alphas is not None and verdict.true is not None
    poses, width = search.outcome.poses(verdict, search.camera), verdict.hypotheses.width
    pose, scores = verdict.hypotheses.pose, verdict.measures["score"].tolist()
    for row, (window, rankings) in enumerate(
        zip(finding.windows, verdict.ranking.tolist(), strict=True)
    ):
        frame, candidates = found[window.frame], []
        columns = [c for c in range(width) if rankings[c] > -torch.inf and scores[row][c] >= least]
        if not columns:
            continue
        given = (pose[row, columns], finding.alphas[row, columns], search.outcome.grid, level.cell)
        for column, blocks in zip(
            columns, frame.blocks(instances.covered(*given, frame.block)), strict=True
        ):
            own = (poses, row * width + column, verdict, verdict.true[row, column])
            marks = (scores[row][column], rankings[column])
            candidates.append(Candidate(*own, *marks, blocks, part, window.index))
        frame.add(candidates)


def _detect(search: Search, found: Sequence[Instances], part: int, min_score: float) -> None:
    """Add the instances of a `part` to what is `found` in each of the search's frames."""
    if search.pipeline.correlator is None:
        raise InputError("detect: needs search='correlation'; a grid finds one part")
    tuning, count = search.pipeline.part.tuning, found[0].counts[part]
    if count == 1 and search.shared is None and found[0].skipped is None:
        for finding in search.findings():
            take_in(search, finding, found, part)
        return
    for finding in search.guided(count):
        take_in(search, finding, found, part)
    # Given a count, even a poor guess is set aside, so that the next is another.
    least = min_score if count else tuning.ranking.hopeful
    for scales in search.bands():
        rows = [
            row
            for row, frame in enumerate(found)
            if len(frame.of(part, tuning.confidence.sure)) != count
        ]
        for some in search.windows(rows, scales):
            _rounds(search, some, found, part, least, min(least, min_score))


def _rounds(
    search: Search,
    some: list[Window],
    found: Sequence[Instances],
    part: int,
    least: float,
    kept: float,
) -> None:
    """Search `some` windows until a round adds no instance that scores `least`.

    Guesses that score under `kept` are dropped.
    """
    batch, pipeline = search.observe(some), search.pipeline
    assert batch.contrasts is not None and pipeline.correlator is not None
    tuning, rows = pipeline.part.tuning, list(range(len(some)))
    one, several = (
        (tuning.meshed, tuning.meshed_instances)
        if search.meshed
        else (tuning.scaled, tuning.instances)
    )
    schedule = one if found[0].counts[part] == 1 else several
    roomy = batch.contrasts.gains.shape[1] // schedule.area if schedule.area else 1
    times = widest = min(max(roomy, 1), _WIDEST)
    while rows:
        before = [len(found[window.frame].of(part, least)) for window in some]
        claimed = torch.stack([_claimed(found[window.frame], window, least) for window in some])
        claimed = claimed.to(pipeline.like.dtype).to(pipeline.like.device, non_blocking=True)
        left = search.replayed(pipeline.correlator.without, batch.contrasts, claimed)
        finding = search.attempt(
            schedule.widened(times), batch._replace(contrasts=left), some, rows
        )
        take_in(search, finding, found, part, kept)
        now = [len(found[window.frame].of(part, least)) for window in some]
        rows = [row for row in rows if before[row] < now[row] != found[0].counts[part]]
        if schedule.spare is not None:
            share, fit = schedule.spare
            spare = _spare(finding, found, part, least, fit, pipeline.part.radius)
            rows = [row for row in rows if spare[some[row]] < share]
        full = max(map(operator.sub, now, before)) > _FULL * finding.verdict.hypotheses.width
        times = min(2 * times, widest) if full else max(times // 4, 1)


def _spare(
    finding: Finding, found: Sequence[Instances], part: int, least: float, fit: float, radius: float
) -> dict[Window, float]:
    """For each window, the share of its guesses under that `fit`, away from any instance."""
    pose, shares = finding.verdict.hypotheses.pose, {}
    poor = (finding.verdict.measures["fit"] < fit) & (finding.verdict.ranking > -torch.inf)
    for window, guesses, spare in zip(finding.windows, pose, poor, strict=True):
        if poses := [candidate.pose for candidate in found[window.frame].of(part, least)]:
            taken = torch.stack(poses)
            clear = torch.cdist(guesses[:, :2], taken[:, :2]) > radius * taken[:, 5].exp()
            spare = spare & clear.all(dim=1)
        shares[window] = int(spare.sum()) / len(spare)
    return shares


def _claimed(frame: Instances, window: Window, least: float) -> Tensor:
    left, top = (pixels // frame.block for pixels in window.corner)
    rows, columns = (pixels // frame.block for pixels in window.form.size)
    return frame.closed(least)[None, top : top + rows, left : left + columns]
