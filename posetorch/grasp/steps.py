"""The pipeline's first two steps on a batch of frames: locating, then the angles."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.bilinear.symmetric import PAPER_BETA
from posetorch.core import constants
from posetorch.core.errors import InputError
from posetorch.core.trees import each_tensor
from posetorch.data.frames import Frames, to_float
from posetorch.features import filters
from posetorch.features.channels import Gray
from posetorch.features.pyramid import Atlas, homogeneous
from posetorch.geometry.poses import as_tensor
from posetorch.geometry.rotations import wrap
from posetorch.grasp import locating, picture, training
from posetorch.grasp.training import Taught

Locate = Callable[[Tensor], Any]
SURE = 0.6  # The least score that gives a grasp point, whatever `min_score` is.
# Under these scores, the search is widened: across the part, and along it.
_FAIR, _CLEAR = 0.8, 0.92
_ASTRAY = 0.3  # Under this score, the best template lies along the part more surely than the pose.
_SLIDES, _SLIDE_REACH, _TILT_STEP = 15, 0.45, 5.0  # Places; radii each way; degrees.
_SAME_END = 1e3  # Degrees of cost: such a template serves only if no other heading was taught.
_PITCHES = 5  # Templates at each coarse yaw.
_TURNS = (0, -2, 2, -4, 4, -6, 6)  # Degrees of yaw, between the templates.
_STARTS = 6  # Poses that are refined at a time.
_GAP = 0.12  # Radii: no edge of a template counts as further from the frame's.
_ASIDE = 1 / 7  # Radii across the part: about the width of a thin shaft.
_RAIL = 3.0  # Radii: a line that is longer is not the part's.
_LOCATED = (0.3, 1.3)  # Radii from a caller's rough centre, to the true one and to its edges.
_SAME_PLACE = 1 / 8  # Radii.
_MOST_INSTANCES = 50


@dataclass
class Steps:
    """What each step made of n frames.

    Attributes:
        edges: (n, h, w) at the templates' resolution.
        located: (n, k, 5) x, y, pitch, yaw and log scale, from the templates.
        poses: (n, 5) the final ones.
    """

    edges: Tensor
    located: Tensor
    poses: Tensor
    score: Tensor


@dataclass
class Finder:
    """What was `taught`, with the options of `GraspPipeline` that matter to a frame."""

    taught: Taught
    angles: int
    distance: str
    scales: tuple[float, float] | None

    def _templates(self, angles: Tensor) -> Tensor:
        """(n, T): for each of the Hough transform's `angles` (n, a), five pitches' templates."""
        taught = self.taught
        pitch, yaw = taught.labels.T
        wanted = (
            pitch.min()
            + (pitch.max() - pitch.min()) * (torch.arange(_PITCHES).to(pitch) + 0.5) / _PITCHES
        )
        askew = wrap(2 * (taught.lines - angles[..., None])).abs() / 2
        cost = askew[:, :, None] + (pitch - wanted[:, None]).abs()
        rows = cost.argmin(dim=-1)
        if taught.head is not None:
            return rows.flatten(1)
        # Either end may be the raised one, wherever the views have both headings.
        turned = cost + _SAME_END * (wrap(yaw - yaw[rows][..., None]).abs() < 90)
        miss, others = (part.flatten(1) for part in turned.min(dim=-1))
        span = taught.appearance.spans[1]
        if span.high - span.low < 200:
            others = others.gather(1, miss.topk(_PITCHES, dim=1, largest=False).indices)
        return torch.cat([rows.flatten(1), others], dim=1)

    def _locate(self, edges: Tensor, angles: Tensor, allowed: Tensor | None, count: int) -> Tensor:
        """Step 1: the `count` best templates' poses (n, count, 5)."""
        taught = self.taught
        rows, zoom = self._templates(angles), taught.reduction
        if self.distance == "chamfer":
            costs = locating.chamfer(edges, taught.edges[rows], _GAP * taught.radius / zoom)
        else:
            costs = locating.hausdorff(edges, taught.edges[rows])
        costs = costs if allowed is None else costs.where(allowed[:, None], torch.inf)
        cost = costs.amin(dim=(2, 3))  # Far faster than finding where, which few need.
        best = cost.topk(min(count, cost.shape[1]), dim=1, largest=False).indices
        frame = torch.arange(len(best), device=best.device)[:, None]
        place, width = costs[frame, best].flatten(2).argmin(dim=2), edges.shape[2]
        corner = torch.stack([place % width, place // width], dim=-1).to(edges)
        corner = corner - edges.new_tensor([side // 2 for side in taught.edges.shape[:0:-1]])
        centre = corner * zoom + edges.new_tensor([(side - 1) / 2 for side in taught.crop[::-1]])
        tilts = taught.labels[rows.gather(1, best)]
        return functional.pad(torch.cat([centre, tilts], dim=2), (0, 1))

    def _aligned(self, poses: Tensor, angles: Tensor) -> Tensor:
        """Templates' `poses` (n, k, 5), turned a little towards the nearest of `angles` (n, a)."""
        turned = poses[:, :, None] + constants.like(poses, *((0, 0, 0, turn, 0) for turn in _TURNS))
        cos, sin = self.taught.appearance.turn(turned[..., 2:4])[..., None].unbind(dim=-2)
        lines = angles.deg2rad()[:, None, None]
        askew = (sin * lines.cos() - cos * lines.sin()).abs().amin(dim=3)
        return turned.take_along_dim(askew.argmin(dim=2)[..., None, None], dim=2)[:, :, 0]

    def _overlay(self, levels: list[Atlas], poses: Tensor) -> Tensor:
        """Step 2 by default: coarse to fine, keeping the hypotheses that correlate best."""
        model, scales = self.taught.appearance, self.scales or (1.0, 1.0)
        poses = picture.Overlay.of(model, 0, levels, poses).refined(3, scales)
        for level, kept in ((0, 2), (1, 1)):
            best = picture.Overlay.of(model, 0, levels, poses).score().topk(kept, dim=1).indices
            poses = poses.take_along_dim(best[..., None], dim=1)
            poses = picture.Overlay.of(model, level, levels, poses).refined(2 + level, scales)
        return poses[:, 0]

    def _score(self, levels: list[Atlas], poses: Tensor) -> Tensor:
        return picture.Overlay.of(self.taught.appearance, 1, levels, poses[:, None]).score()[:, 0]

    def _beside(self, poses: Tensor) -> Tensor:
        """`poses` (n, k, 5) as they are, and moved across the part to either side: (n, 3 k, 5)."""
        cos, sin = self.taught.appearance.turn(poses[..., 2:4]).unbind(dim=-1)
        across = functional.pad(torch.stack([-sin, cos], dim=-1), (0, 3)) * (
            _ASIDE * self.taught.radius
        )
        return torch.cat([poses, poses + across, poses - across], dim=1)

    def _along(self, levels: list[Atlas], poses: Tensor) -> Tensor:
        """(n, k, 5) the best starts on the lines of `poses` (n, 5), at any tilt, either way round.

        The edges of a thin part hardly change as it slides or tilts, so templates confuse these.
        """
        model, (pitch, yaw) = self.taught.appearance, self.taught.appearance.spans
        pitches = pitch.nodes(1 + math.ceil((pitch.high - pitch.low) / _TILT_STEP))
        yaws = yaw.unwrap(poses[:, 3:4] + poses.new_tensor([0, 180]))
        yaws = yaws if yaw.periodic else yaws.clamp(yaw.low, yaw.high)
        tilts = torch.stack(torch.broadcast_tensors(pitches.to(poses), yaws[..., None]), dim=-1)
        slides = torch.linspace(-1, 1, _SLIDES).to(poses) * _SLIDE_REACH * self.taught.radius
        centres = poses[:, None, :2] + slides[:, None] * model.turn(poses[:, None, 2:4])
        return model.best_of(levels[0], centres, tilts.flatten(1, 2), poses[:, 4], _STARTS)

    def _retried(
        self,
        levels: list[Atlas],
        best: tuple[Tensor, Tensor],
        under: float,
        propose: Callable[[list[Atlas], Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """The `best` poses and scores, improved where they score `under` that.

        `propose` maps the levels of those frames, and their rows, to other starts (m, k, 5).
        """
        poses, score = best
        if not len(rows := (score < under).nonzero()[:, 0]):
            return best
        some = list(each_tensor(lambda samples: samples[rows], tuple(levels)))
        again = self._overlay(some, propose(some, rows))
        newer = self._score(some, again)
        again = again.where((newer > score[rows])[:, None], poses[rows])
        return poses.index_copy(0, rows, again), score.index_copy(
            0, rows, newer.maximum(score[rows])
        )

    def _overlaid(
        self, levels: list[Atlas], located: Tensor, angles: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The poses and scores from the templates' `located`, and from others if they are poor."""
        poses, starts = self._overlay(levels, located), self._aligned(located, angles)
        best = poses, self._score(levels, poses)
        # With one side of the part lost in the belt, templates settle beside it.
        best = self._retried(levels, best, _FAIR, lambda _, rows: self._beside(starts[rows]))
        lines = best[0].where(best[1][:, None] > _ASTRAY, starts[:, 0])
        return self._retried(
            levels, best, _CLEAR, lambda some, rows: self._along(some, lines[rows])
        )

    def segments(self, gray: Tensor, pose: Tensor) -> Tensor:
        """Eq. 14: (n, 15, 1, H, W), each frame's sub-image cut by the templates around `pose`."""
        taught = self.taught
        assert taught.masks is not None
        near = []
        for column, value, reach in zip(taught.labels.T, pose[:, 2:4].T, (2, 1), strict=True):
            values = column.unique()
            index = (values - value[:, None]).abs().argmin(dim=1, keepdim=True)
            index = index + torch.arange(-reach, reach + 1, device=index.device)
            near.append(values[index.clamp(0, len(values) - 1)])
        wanted = torch.stack(torch.broadcast_tensors(near[0][:, :, None], near[1][:, None]), dim=-1)
        rows = torch.cdist(wanted.flatten(1, 2), taught.labels[None]).argmin(dim=2)
        y, x = (
            (pose[:, axis, None] + torch.arange(side).to(pose) - (side - 1) / 2)
            .round()
            .long()
            .clamp(0, limit - 1)
            for axis, side, limit in zip((1, 0), taught.crop, gray.shape[2:], strict=True)
        )
        crops = gray[torch.arange(len(gray))[:, None, None], 0, y[:, :, None], x[:, None]]
        return locating.segment(crops[:, None, None], taught.masks[rows])

    def _identify(self, gray: Tensor, pose: Tensor) -> Tensor:
        """Step 2 as published: the segment whose factors are nearest to known ones."""
        head, cuts = self.taught.head, self.segments(gray, pose)
        assert head is not None
        z = head.encode(Frames(cuts.flatten(0, 1), None, None, (), "segment"))
        nodes, distance, _ = head.lattice.identify(z, PAPER_BETA)
        best = distance.view(len(gray), -1).argmin(dim=1)
        nodes = nodes.view(len(gray), -1, 2).take_along_dim(best[:, None, None], dim=1)[:, 0]
        tilts = torch.stack(list(head.lattice.columns(nodes, None).values()), dim=1)
        yaw = self.taught.appearance.spans[1].unwrap(tilts[:, 1:])
        return torch.cat([pose[:, :2], tilts[:, :1], yaw, pose[:, 4:]], dim=1)

    def steps(
        self, frames: Frames, locate: Locate | None = None, erased: Tensor | None = None
    ) -> Steps:
        """Run the pipeline on `frames`, ignoring the edges where `erased` (n, h, w) is true."""
        taught = self.taught
        if min(frames.size) < taught.radius:
            raise InputError(
                f"{frames.source}: {frames.size[1]} x {frames.size[0]} is under half the size"
                f" of the part, {2 * taught.radius:.0f} pixels; frames are never resized"
            )
        gray = Gray()(to_float(frames.images, taught.labels.dtype))
        edges, allowed = locating.edge_map(training.reduced(gray, taught.reduction)), None
        edges = locating.without_long_lines(edges, _RAIL * taught.radius / taught.reduction)
        if locate is not None:
            centres = as_tensor("locate", locate(frames.images)).to(gray)
            if centres.shape != (len(gray), 2):
                raise InputError(
                    f"locate: expected x and y, ({len(gray)}, 2), got {tuple(centres.shape)}"
                )
            away = (self._pixels(edges) - centres[:, None, None]).norm(dim=-1)
            allowed, near = (away < reach * taught.radius for reach in _LOCATED)
            edges = edges * near
        edges = edges if erased is None else edges * ~erased
        levels = picture.pyramid(gray, taught.appearance.pictures[1].step)
        angles = locating.line_angles(edges, self.angles)
        if taught.head is None:
            located = self._locate(edges, angles, allowed, _STARTS)
            poses, score = self._overlaid(levels, located, angles)
        else:
            located = self._locate(edges, angles, allowed, 1)
            poses = self._identify(gray, located[:, 0])
            score = self._score(levels, poses)
        return Steps(edges, located, poses, score * edges.flatten(1).any(dim=1))

    def _pixels(self, edges: Tensor) -> Tensor:
        """(h, w, 2) the frame's x and y at each pixel of `edges`."""
        return (filters.pixel_grid(edges).movedim(0, -1) + 0.5) * self.taught.reduction - 0.5

    def covered(self, pose: Tensor, level: int, least: float) -> Tensor:
        """(m, 2) the samples of a level that the part at `pose` (5,) covers by `least`."""
        model = self.taught.appearance
        drawn = model.pictures[level]
        inside = drawn.grid[:, drawn.at(model.spans, pose[2:4])[1] > least]
        return (
            picture.placed(pose[:2], model.turn(pose[2:4]) * pose[4].exp()) @ homogeneous(inside)
        ).T

    def instances(self, frame: Frames) -> tuple[Tensor, Tensor]:
        """Find a part, erase its edges, and look again until two tries fail: poses and scores."""
        model, erased, misses = self.taught.appearance, None, 0
        poses: list[Tensor] = []
        scores = []
        while misses < 2 and len(poses) < _MOST_INSTANCES:
            steps = self.steps(frame, erased=erased)
            (pose,) = steps.poses
            again = any(
                (pose - other)[:2].norm() < _SAME_PLACE * self.taught.radius for other in poses
            )
            if not again:
                poses.append(pose)
                scores.append(steps.score)
            misses += bool(again or steps.score < SURE)
            cells = ((self.covered(pose, 0, 0.1) + 0.5) / self.taught.reduction).long()
            x, y = (
                c.clamp(0, n - 1) for c, n in zip(cells.T, steps.edges.shape[:0:-1], strict=True)
            )
            marks = torch.zeros_like(steps.edges)
            marks[0, y, x] = 1
            reach = -(-model.pictures[0].step // self.taught.reduction)
            near = functional.max_pool2d(marks, 2 * reach + 1, 1, reach) > 0
            erased = near if erased is None else erased | near
        return torch.stack(poses), torch.cat(scores)
