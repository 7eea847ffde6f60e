"""`Tracker`: instances that are followed from frame to frame."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from posetorch.core.errors import InputError
from posetorch.core.trees import each_tensor
from posetorch.data.frames import Frames
from posetorch.geometry import rotations
from posetorch.geometry.poses import Poses
from posetorch.localizer import detection, following
from posetorch.localizer.estimator import Localizer
from posetorch.localizer.instances import Candidate, Instances
from posetorch.localizer.parts import PartSet
from posetorch.localizer.search import Search
from posetorch.localizer.tuning import Schedule
from posetorch.localizer.watch import Watch

_PATIENCE = 30  # Frames for which a lost instance keeps its id: a second of video.
_MOMENTUM = 0.7  # Of the last turn. All of it would keep a turn going that the frames cannot show.
# Log odds for a mesh's pose that continues one that was sure. The score is fitted to the best of a
# whole frame's guesses, which chance flatters more than one guess at the expected place.
_CONTINUED = 1.5
# A pose that slides off the part loses its log odds slowly. It is doubted once they have fallen
# this far, beyond this much a frame.
_SAG = (2.5, 0.1)
_SUREST = 1 - 1e-5  # Beyond this, a float32 score tells no log odds.
# Log odds against a new instance in what was there while all the `counts` were held elsewhere;
_SCENERY = 3.0
_UNCHANGED = 0.8  # that is, this share of it.
# A track that is found again may be a look-alike. To be sure, it must come within these log odds of
# its own best, or reach this score.
_OWN_LEVEL = (3.0, 0.99)


def _shifted(score: float, odds: float) -> float:
    return score / (score + (1 - score) * math.exp(-odds))


@dataclass(eq=False)
class Track:
    """One instance.

    Attributes:
        pose, earlier: (6,) its pivot's when it was last seen, and in the frame before that.
        lost: For how many frames it has not been seen.
        level, best: Its highest score of late, and ever.
        sure: Whether it has had a score beyond doubt since it was last found.
    """

    id: int
    part: int
    pose: Tensor
    earlier: Tensor | None = None
    lost: int = 0
    level: float = 0.0
    best: float = 0.0
    sure: bool = False

    def expected(self) -> Tensor:
        """(6,) its next pose, if it goes on as it did."""
        if self.earlier is None:
            return self.pose
        now, before = rotations.composed(torch.stack([self.pose, self.earlier])[:, 2:5], "zxy")
        pitch, yaw, roll = rotations.to_angles(now.lerp(now @ before.T @ now, _MOMENTUM))
        place = 2 * self.pose[:2] - self.earlier[:2]
        return torch.cat([place, torch.stack([roll, pitch, yaw]), self.pose[5:]])


class Tracker:
    """Finds the instances in a film, follows them, reports their loss and finds them again.

    Args:
        model: A fitted `Localizer`, or a `PartSet`.
        counts, overlap: As `detect` takes them. While sure of `counts`, it does not search.
    """

    def __init__(
        self,
        model: Localizer | PartSet,
        *,
        counts: int | Mapping[str, int | None] | None = None,
        overlap: float | None = None,
    ) -> None:
        self.model, self.counts, self.overlap = model, counts, overlap
        self._parts = model if isinstance(model, PartSet) else PartSet({"the model": model})
        self._parts.counts_of(counts)
        self._tracks: list[Track] = []
        self._given: Poses | None = None
        self._ids, self._watch = itertools.count(), Watch()

    def start(self, poses: Poses) -> None:
        """Drop what is held, and begin from `poses`, as `refine_poses` takes them."""
        if not isinstance(poses, Poses):
            raise InputError(f"poses: expected Poses, got {type(poses).__name__}")
        parts = range(len(self._parts))
        if poses.part is None and len(parts) > 1 and len(poses):
            raise InputError("poses: expected each row's part, since there are several")
        if poses.part is not None and not set(poses.part.tolist()) <= set(parts):
            raise InputError(f"poses: a part is not an index into {self._parts.names}")
        self._tracks, self._given, self._watch = [], poses.to("cpu"), Watch()

    def step(
        self, image: Any, depth: Any = None, camera: Any = None, *, bgr: bool = False
    ) -> Poses:
        """A row for each instance that is held after this frame, in the order of `track_id`.

        A lost one is not `found`. It keeps its row and its id for 30 frames.
        """
        views, models = self._parts.inputs(image, depth, camera, bgr), self._models
        if len(views) != 1:
            raise InputError(f"image: a tracker takes one frame at a time, got {len(views)}")
        lenses = [model.camera_for(views, camera) for model in models]
        with models[0].computing(torch.inference_mode):
            (frames,) = models[0].batches(views, "tracking")
            searches = [m.search_of(frames, c, True) for m, c in zip(models, lenses, strict=True)]
            self._take_given(searches)
            counts = self._parts.counts_of(self.counts)
            (frame,) = detection.blank_instances(models, frames, counts, self.overlap)
            for part, search in enumerate(searches):
                self._follow(search, [t for t in self._tracks if t.part == part], frame)
            held = self._held(frame)
            lost = [track for track in self._tracks if track not in held]
            urgent = not held or any(not track.lost for track in lost)
            # One that was never sure may be clutter, which must not keep the part's place.
            proven = [track.part for track in held if self._sure(track, held[track])]
            full = all(proven.count(part) == count for part, count in enumerate(counts))
            if full:
                self._watch.rest(frames, frame)
            elif self._watch.due(frames, frame, urgent, bool(lost)):
                self._search(searches, frames, frame)
            return self._settle(frame, lenses)

    @property
    def _models(self) -> list[Localizer]:
        return list(self._parts.parts.values())

    def _take_given(self, searches: Sequence[Search]) -> None:
        given, self._given = self._given, None
        if given is None:
            return
        for row in range(len(given)):
            search = searches[part := int(given.column("part", 0)[row])]
            (pose,) = following.starts_of(search.outcome.placement, given[row], search.camera)
            if pose.isfinite().all():
                self._tracks.append(Track(next(self._ids), part, pose.to(search.outcome.grid)))

    def _refine(
        self,
        search: Search,
        tracks: list[Track],
        starts: list[Tensor],
        frame: Instances,
        how: Schedule,
    ) -> None:
        """Add what the schedule `how` makes of each track's start to the `frame`'s candidates."""
        if not tracks or not (good := following.usable(search, poses := torch.stack(starts))).any():
            return
        tracks = list(itertools.compress(tracks, good.tolist()))
        for finding in replace(search, covering=True).refined([0] * len(tracks), poses[good], how):
            own = [tracks[window.index or 0] for window in finding.windows]
            lately = torch.stack([track.pose for track in own])
            verdict = search.outcome.nearest(finding.verdict, lately, search.camera)
            sure = torch.tensor([[track.sure and search.meshed] for track in own])
            odds = verdict.measures["score"].logit() + _CONTINUED * sure
            verdict = verdict._replace(measures=verdict.measures | {"score": odds.sigmoid()})
            named = [replace(w, index=t.id) for w, t in zip(finding.windows, own, strict=True)]
            finding = finding._replace(windows=named, verdict=verdict)
            detection.take_in(search, finding, [frame], own[0].part)

    def _follow(self, search: Search, tracks: list[Track], frame: Instances) -> None:
        """A few steps from where each is expected; if those fail, more from where it was too."""
        tuning, tracks = search.pipeline.part.tuning, [t for t in tracks if not t.lost]
        moving, shape = [t for t in tracks if t.earlier is not None], search.pipeline.part.shape
        brief = tuning.followed
        if search.meshed and shape is not None:
            brief = tuning.meshed_followed if shape.looks is None else tuning.outlined
        self._refine(search, moving, [track.expected() for track in moving], frame, brief)
        scores = {candidate.start: candidate.score for candidate in reversed(frame.candidates)}
        least = self._models[tracks[0].part].min_score if tracks else 0
        doubted = [
            t for t in tracks if scores.get(t.id, -1) < max(least, _shifted(t.level, -_SAG[0]))
        ]
        for track in doubted:
            track.level = 0
        again = [track for track in doubted if track in moving]
        starts = [t.pose for t in doubted] + [t.expected() for t in again]
        self._refine(search, doubted + again, starts, frame, tuning.given)

    def _instances(self, frame: Instances) -> list[Candidate]:
        """Those that score enough. Even with a `min_score` of 0, a mere guess is not followed."""
        models = enumerate(self._models)
        return [c for part, m in models for c in frame.of(part, m.min_score or detection.EVEN)]

    def _held(self, frame: Instances) -> dict[Track, Candidate]:
        best = {candidate.start: candidate for candidate in reversed(self._instances(frame))}
        return {track: best[track.id] for track in self._tracks if track.id in best}

    def _sure(self, track: Track, candidate: Candidate) -> bool:
        """`Track.sure`, once the `candidate` is its next pose."""
        least = self._models[track.part].state.tuning.confidence.sure
        own = min(_shifted(track.best, -_OWN_LEVEL[0]), _OWN_LEVEL[1])
        return candidate.score >= max(least, own) or (track.sure and not track.lost)

    def _search(self, searches: Sequence[Search], frames: Frames, frame: Instances) -> None:
        """Search the frame, and give each new instance the nearest track that is free."""
        before = len(self._instances(frame))
        lenses = [search.camera for search in searches]
        frame.skip(self._watch.still(frames, frame))
        detection.search_all(self._models, frames, lenses, [frame], detection.EVEN)
        if (scenery := self._watch.scenery(frames, frame)) is not None:
            for candidate in (c for c in frame.candidates if c.start is None):
                if scenery[candidate.blocks].mean() > _UNCHANGED:
                    candidate.score = _shifted(candidate.score, -_SCENERY)
            frame.add([])
        held = self._held(frame)
        new = [c for c in self._instances(frame) if c not in held.values()]
        pairs = [(t, c) for t in self._tracks if t not in held for c in new if c.part == t.part]
        pairs.sort(key=lambda pair: float((pair[0].pose - pair[1].pose)[:2].norm()))
        for track, candidate in pairs:
            if track not in held and candidate in new:
                new.remove(held.setdefault(track, candidate))
                self._resume(searches[track.part], track, candidate)
        for candidate in new:
            self._tracks.append(Track(next(self._ids), candidate.part, candidate.pose, lost=1))
            candidate.start = self._tracks[-1].id
        self._watch.searched(frames, frame, len(self._instances(frame)) > before)

    @staticmethod
    def _resume(search: Search, track: Track, candidate: Candidate) -> None:
        """Make a `candidate` the `track`'s, in the equal pose that is nearest to its last."""
        row, column = divmod(candidate.row, candidate.verdict.hypotheses.width)
        verdict = each_tensor(lambda field: field[row, column][None, None], candidate.verdict)
        verdict = search.outcome.nearest(verdict, track.pose[None], search.camera)
        candidate.poses, candidate.row = search.outcome.poses(verdict, search.camera), 0
        assert verdict.true is not None
        candidate.pose, candidate.start = verdict.true[0, 0], track.id
        track.lost = max(track.lost, 1)  # A jump is no velocity.

    def _settle(self, frame: Instances, lenses: Sequence[Any]) -> Poses:
        """Move the tracks on to this `frame`, and list them."""
        held, models = self._held(frame), self._models
        for track in self._tracks:
            if track in held:
                track.earlier = None if track.lost else track.pose
                track.pose, score = held[track].pose, min(held[track].score, _SUREST)
                track.sure = self._sure(track, held[track])
                track.level = max(_shifted(track.level, -_SAG[1]), score)
                track.best = max(track.best, score)
            track.lost = 0 if track in held else track.lost + 1
        tracks = self._tracks = [track for track in self._tracks if track.lost <= _PATIENCE]
        poses = detection.tabled([held.get(track) for track in tracks], models, lenses)
        several = isinstance(self.model, PartSet)
        indices = {"track_id": [t.id for t in tracks], "part": [t.part for t in tracks]}
        return poses.replace(**indices | ({} if several else {"part": None})).to(models[0].device)
