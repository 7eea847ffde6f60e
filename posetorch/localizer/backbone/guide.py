"""`Guide`: the backbone's share in a search, as a proposer and as a measure."""

import math
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.core.errors import InputError
from posetorch.localizer import metric, windows
from posetorch.localizer.backbone.looks import viewer
from posetorch.localizer.backbone.matching import MEASURES
from posetorch.localizer.backbone.network import Network, network
from posetorch.localizer.backbone.scout import Scout
from posetorch.localizer.model.part import Part
from posetorch.localizer.pipeline import Verdict, better
from posetorch.localizer.rank import confidence
from posetorch.localizer.search import Batch, Finding, Search
from posetorch.localizer.windows import Form, Window

_SAME_NETWORK = 0.02  # The relative gap between fingerprints that rounding may cause.


class Guide:
    """Serves one `Search` for a `part` that was taught with the backbone of that `name`."""

    def __init__(self, name: str, part: Part) -> None:
        if part.bank is None:
            raise InputError("backbone: this model was taught without one; teach it again")
        self._name, self._bank, self._like = name, part.bank, part.levels[0].grid
        self._scouts: dict[int, Scout] = {}

    @cached_property
    def _network(self) -> Network:
        opened = network(self._name, self._like.device)
        ours, theirs = opened.fingerprint, torch.tensor(self._bank.fingerprint)
        if ours.shape != theirs.shape or (ours - theirs).norm() > _SAME_NETWORK * theirs.norm():
            raise InputError(
                f"backbone: this model was taught with other weights than {self._name}"
            )
        return opened

    def scout(self, search: Search, row: int) -> Scout:
        """That of the search's frame in one `row`."""
        if row not in self._scouts:
            seen = viewer(self._network, search.frames, row, self._like, self._bank.tuning)
            low, high = (scale * search.pipeline.part.radius for scale in search.limits.scales)
            self._scouts[row] = Scout(self._bank, seen, (low, high), search.limits.rolls)
        return self._scouts[row]

    def findings(self, search: Search, count: int | None, boxes: Tensor | None) -> list[Finding]:
        """What comes of the backbone's poses for `count` instances in each frame, or its box."""
        search, found = replace(search, graphs=search.graphs and search.graphs.replays), []
        for row in range(len(search.frames)):
            box = None if boxes is None else boxes[row].tolist()
            for starts in self.scout(search, row).starts(count or self._bank.tuning.instances, box):
                found.append(self._refined(search, row, starts, box))
        return found

    def _refined(
        self, search: Search, row: int, starts: Tensor, box: list[float] | None
    ) -> Finding:
        """Refine the `starts` of one place together, in one window."""
        pipeline, size = search.pipeline, search.frames.size
        part = pipeline.part
        starts = starts - starts.new_tensor([0, 0, 0, 0, 0, pipeline.log_radius])
        if box is None:
            window = replace(
                windows.around_pose(part, row, size, 0, starts[0].tolist()), index=None
            )
        else:
            window = windows.around_box(part, Window(row, (0, 0), Form(size, search.scales)), box)
        own = starts - functional.pad(starts.new_tensor(window.corner), (0, 4))
        start = part.hypotheses(own[None].to(self._like))
        batch = search.observe([window])._replace(contrasts=None, start=start)
        return search.attempt(self._bank.tuning.schedule, batch, [window])

    def refitted(self, search: Search, batch: Batch, verdict: Verdict) -> Verdict:
        """A `verdict` of the mesh without depth, with each pose fitted once more.

        Its measures stay, and so does a pose that would lose much by that.
        """
        tuning, (pose, *_) = self._bank.tuning, verdict.hypotheses
        assert batch.sight is not None
        larger = verdict.hypotheses.at(pose + constants.like(pose, 0, 0, 0, 0, 0, tuning.enlarged))
        alone = replace(tuning.schedule, leaders=0)
        again = search.replayed(
            metric.meshed, search.pipeline, alone, search.limits, batch.scene, batch.sight, larger
        )
        again = better(again, verdict, tuning.tolerated)
        return again._replace(ranking=verdict.ranking, measures=verdict.measures)

    def judged(self, search: Search, some: list[Window], verdict: Verdict) -> Verdict:
        """A host's `verdict` on `some` windows, with the backbone's say in its odds and ranking."""
        outcome, valid = search.outcome, verdict.ranking > -math.inf
        before = outcome.odds(verdict).masked_fill(~valid, -math.inf)
        poses = outcome.charts.true(verdict.hypotheses)
        poses[..., 5] += search.pipeline.log_radius
        rows = [
            self.scout(search, window.frame).measures(own, odds)
            for window, own, odds in zip(some, poses, before, strict=True)
        ]
        ours = dict(zip(MEASURES, torch.stack(rows).unbind(dim=2), strict=True))
        measures = verdict.measures | ours | {"unaided": before.where(valid, 0)}
        odds = confidence.log_odds(outcome.judge, measures, self._bank.tuning.weights)
        ranking = verdict.ranking + odds - measures["unaided"]
        measures["odds"] = odds.masked_fill(~valid, -math.inf)
        return verdict._replace(ranking=ranking, measures=measures)
