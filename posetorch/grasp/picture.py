"""A bilinear model of the part's picture, and laying it over a frame.

Each view is first turned so that the part lies along x. What is left changes slowly
with the heading, however the camera is mounted, and so interpolates well.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.bases.process import Process, fit_process, tune_kernel
from posetorch.bilinear import training
from posetorch.bilinear.algorithms import fit_bilinear
from posetorch.core import constants
from posetorch.core.linalg import principal_axes
from posetorch.core.records import Record
from posetorch.features import filters
from posetorch.features.pyramid import Atlas, homogeneous, octaves
from posetorch.geometry.spans import Span
from posetorch.search import overlay
from posetorch.search.levenberg import Linearization, descend

_BLUR = 0.75  # In samples.
_ROUND = 0.15  # The elongation under which a silhouette has no direction.
_ROUND_COST = 30.0  # Degrees: a round view is this much further off, as a guide to the others.
_MOST_AXES, _MOST_RANKS = 160, (16, 24)  # Of the pictures; and of their pitch and yaw factors.
# Finite differences in x, y, pitch, yaw, log scale and gain. The tilts come last, so that the
# last three nudged poses are those with pictures of their own.
_NUDGES, _ORDER = (0.1, 0.1, 0.1, 0.1, 0.001, 0.01), (0, 1, 5, 4, 2, 3)
_PICTURE = (0, 0, 0, 0, 0, 1, 2)
_FREE = (-math.inf, math.inf)
_TILT_SLACK, _SCALE_SLACK = 1.0, 0.015  # In degrees and log scale: well over the errors.
_TAIL = 0.02  # A sample is doubted from this share of the part's squared contrast with the belt.
_OUTLINE, _MISSED = 0.3, 0.03  # The alpha from which a sample counts in full; and is the belt's.
_BOOST = 1.3  # Reweighted steps fall short.


def principal_angles(masks: Tensor) -> tuple[Tensor, Tensor]:
    """Each of `masks`' (N, H, W) direction in radians, up to pi, and elongation (0 to 1)."""
    y, x = (torch.arange(side).to(masks) for side in masks.shape[1:])
    weights = masks / masks.sum(dim=(1, 2), keepdim=True).clamp_min(1e-9)
    columns, rows = weights.sum(dim=1), weights.sum(dim=2)
    dx, dy = x - (columns @ x)[:, None], y - (rows @ y)[:, None]
    xx, yy = (columns * dx * dx).sum(dim=1), (rows * dy * dy).sum(dim=1)
    xy = (dy[:, None] @ weights @ dx[..., None])[:, 0, 0]
    return torch.atan2(2 * xy, xx - yy) / 2, (xx - yy).hypot(2 * xy) / (xx + yy + 1e-9)


def fit_turns(spans: list[Span], labels: Tensor, angles: Tensor, elongation: Tensor) -> Process:
    """A smooth (cos, sin) of the part's direction in the image, over (pitch, yaw)."""
    apart = torch.stack([s.distance(c[:, None], c) for s, c in zip(spans, labels.T, strict=True)])
    apart = apart.norm(dim=0) + _ROUND_COST * (1 - elongation)
    apart, turned = apart.cpu().numpy(), angles.tolist()
    # An axis has two ends. Spread one choice from view to view, through the clearest.
    first = int(elongation.argmax())
    nearest, source, done = apart[first].copy(), [first] * len(turned), {first}
    while len(done) < len(turned):
        nearest[list(done)] = math.inf
        view = int(nearest.argmin())
        turned[view] += math.pi * (math.cos(turned[view] - turned[source[view]]) < 0)
        done.add(view)
        for other in (apart[view] < nearest).nonzero()[0]:
            nearest[other], source[other] = apart[view, other], view
    radians = labels.new_tensor(turned) * (elongation.median() > _ROUND)
    samples = training.Samples.of(labels, torch.stack([radians.cos(), radians.sin()], dim=1))
    return fit_process(
        tune_kernel(spans, samples.poses, samples.values), samples.poses, samples.values
    )


def pyramid(planes: Tensor, step: int) -> list[Atlas]:
    """`planes` (N, C, H, W) blurred, with pixel i at 2 `step` i, and then at `step` i."""
    finest = filters.gaussian_blur(planes, _BLUR * step, step)
    return [Atlas.of([layer]) for layer in octaves(finest, (0, 0), (step, step), 2, 2 * _BLUR)]


def placed(centres: Tensor, turns: Tensor) -> Tensor:
    """(..., 2, 3) from a picture's grid to pixels, with its origin at `centres` (..., 2).

    `turns` (..., 2) is the scale times the cosine and sine of the grid's angle.
    """
    return torch.stack([turns, turns.flip(-1) * constants.like(turns, -1, 1), centres], dim=-1)


def _weight(alpha: Tensor) -> Tensor:
    """How much each sample counts: fully, out to the part's blurred outline."""
    return alpha.clamp(0, _OUTLINE) / _OUTLINE


def _belt(seen: Tensor, alpha: Tensor, dim: int) -> Tensor:
    """The median of the samples that the part just misses, over the axes from `dim` on."""
    missed = seen.where(alpha < _MISSED, torch.nan).flatten(dim)
    return missed.nanmedian(dim=dim, keepdim=True).values.nan_to_num()


def _total(values: Tensor) -> Tensor:
    return values.sum(dim=-1, keepdim=True)


def _between(table: Tensor, span: Span, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The two rows of `table` around each of `values` (...), and the second's share."""
    last = len(table) - (not span.periodic)
    place = (values - span.low) * (last / (span.high - span.low))
    below = place.floor() if span.periodic else place.floor().clamp(0, last - 1)
    return (below.long() % len(table), (below.long() + 1) % len(table), (place - below)[..., None])


@dataclass
class Picture(Record, kind="grasp.picture"):
    """The part's gray times its alpha, and its alpha, on a turned grid.

    Attributes:
        step: Pixels between the samples.
        grid: (2, M) pixels from the part's centre.
        beside: (2, M) int64, each sample's neighbours along and across the part.
        W: (I, J, 2 M), with A (Tp, I) and B (Ty, J) on the pose lattice.
    """

    step: int
    grid: Tensor
    beside: Tensor
    W: Tensor
    A: Tensor
    B: Tensor

    @classmethod
    def fit(
        cls,
        spans: list[Span],
        labels: Tensor,
        nodes: list[Tensor],
        step: int,
        grid: Tensor,
        values: Tensor,
    ) -> "Picture":
        """From the views' `values` (N, 2, M) on a square `grid`, row by row."""
        reached = values[:, 1].amax(dim=0) > 0.01
        side, index = math.isqrt(len(reached)), reached.cumsum(0) - 1
        own = reached.nonzero()[:, 0]
        others = (own + own.new_tensor([[1], [side]])).clamp_max(len(reached) - 1)
        beside = index[others].where(reached[others], index[own])
        flat = values[..., reached].flatten(1).double()
        _, axes = principal_axes(flat, min(_MOST_AXES, *flat.shape))
        samples = training.Samples.of(labels, flat @ axes)
        (Z,), errors = training.interpolate(spans, [samples], nodes)
        W, A, B = fit_bilinear(Z, *map(min, training.enough_ranks(Z, 5 * errors), _MOST_RANKS))
        return cls(step, grid[:, reached], beside, W @ axes.T, A, B)

    def at(self, spans: list[Span], tilts: Tensor) -> Tensor:
        """(..., 2, M) at (pitch, yaw) `tilts` (..., 2)."""
        factors = []
        for table, span, values in zip((self.A, self.B), spans, tilts.unbind(-1), strict=True):
            below, above, share = _between(table, span, values)
            factors.append(table[below].lerp(table[above], share))
        mixture = (factors[0][..., :, None] * factors[1][..., None, :]).flatten(-2)
        return (mixture @ self.W.flatten(0, 1)).unflatten(-1, (2, -1))


@dataclass
class Appearance(Record, kind="grasp.appearance"):
    """The `Picture`s, coarse then fine, and the angle that they lie at in a frame.

    Attributes:
        turns: (Tp, Ty, 2) its cosine and sine on the pose lattice.
    """

    spans: list[Span]
    turns: Tensor
    pictures: list[Picture]

    def limits(self, scales: tuple[float, float]) -> list[tuple[float, float]]:
        """The pitch, yaw and log scale that refining may reach: a little past those searched."""
        tilts = [
            _FREE if s.periodic else (s.low - _TILT_SLACK, s.high + _TILT_SLACK) for s in self.spans
        ]
        slack = _SCALE_SLACK * (scales[0] < scales[1])
        return [*tilts, (math.log(scales[0]) - slack, math.log(scales[1]) + slack)]

    def turn(self, tilts: Tensor) -> Tensor:
        """(..., 2) at (pitch, yaw) `tilts` (..., 2)."""
        p, next_p, down = _between(self.turns, self.spans[0], tilts[..., 0])
        y, next_y, across = _between(self.turns[0], self.spans[1], tilts[..., 1])
        upper, lower = (self.turns[r, y].lerp(self.turns[r, next_y], across) for r in (p, next_p))
        return functional.normalize(upper.lerp(lower, down), dim=-1)

    def read(self, level: int, frames: Atlas, poses: Tensor) -> Tensor:
        """(n, ..., M) the `frames` under a level's picture at `poses` (n, ..., 5)."""
        turns = self.turn(poses[..., 2:4]) * poses[..., 4:5].exp()
        points = homogeneous(self.pictures[level].grid)
        return frames.read(placed(poses[..., :2], turns), points)[..., 0, :]

    def best_of(
        self, frames: Atlas, centres: Tensor, tilts: Tensor, log_scale: Tensor, count: int
    ) -> Tensor:
        """(n, count, 5) the `tilts` (n, t, 2) whose coarse pictures correlate best with `frames`.

        Each takes the best of the `centres` (n, c, 2), at `log_scale` (n,).
        """
        drawn = self.pictures[0]
        gray, alpha = drawn.at(self.spans, tilts).unbind(dim=-2)
        turns = self.turn(tilts) * log_scale.exp()[:, None, None]
        places = placed(*torch.broadcast_tensors(centres[:, None], turns[:, :, None]))
        seen = frames.read(places, homogeneous(drawn.grid))[..., 0, :]
        belt = _belt(seen[:, ::4, ::4], alpha[:, ::4, None], dim=1)[..., None]  # Some are enough.
        seen, expected, weight = seen - belt[..., None], gray - alpha * belt, _weight(alpha)
        energy = (seen * seen) @ weight[..., None] * (expected**2 * weight).sum(2)[..., None, None]
        fits = seen @ (expected * weight)[..., None] * (energy + 1e-12).rsqrt()
        fit, place = fits[..., 0].max(dim=2)
        best = fit.topk(min(count, fit.shape[1]), dim=1).indices
        chosen = centres.take_along_dim(place.gather(1, best)[..., None], dim=1)
        tilts = tilts.take_along_dim(best[..., None], dim=1)
        return torch.cat([chosen, tilts, log_scale[:, None, None].expand(*best.shape, 1)], dim=2)


@dataclass(frozen=True)
class Overlay:
    """k hypotheses laid over each of n frames, on one level.

    Attributes:
        poses: (n, k, 5) x, y, pitch, yaw and log scale.
        seen, drawn, weight: (n, k, M) the frame under the picture's samples, what the picture
            expects there, and how much each counts.
        belt, gain: (n, k, 1) the belt's gray, and the part's over the picture's.
        precision: (n, k, 1, 1) one over the residual from which a sample is doubted.
    """

    model: Appearance
    level: int
    frames: Atlas
    poses: Tensor
    seen: Tensor
    drawn: Tensor
    weight: Tensor
    belt: Tensor
    gain: Tensor
    precision: Tensor

    @classmethod
    def of(cls, model: Appearance, level: int, levels: list[Atlas], poses: Tensor) -> "Overlay":
        """Estimate the belt and the gain at the `poses`."""
        seen = model.read(level, levels[level], poses)
        gray, alpha = model.pictures[level].at(model.spans, poses[..., 2:4]).unbind(dim=-2)
        belt = _belt(seen, alpha, dim=2)
        behind = (1 - alpha) * belt
        gain = _total((seen - behind) * gray) / (_total(gray.square()) + 1e-9)
        drawn = gain * gray + behind
        contrast = _total((drawn - belt).square() * alpha) / (_total(alpha).abs() + 1e-9)
        precision = (_TAIL * contrast[..., None].abs() + 1e-12).rsqrt()
        found = (seen, drawn, _weight(alpha), belt, gain, precision)
        return cls(model, level, levels[level], poses, *found)

    def _linearize(self, x: Tensor, nudges: tuple[float, ...]) -> Linearization:
        """The `overlay` objective at x (n, k, 6): the pose and the gain."""
        model, poses = self.model, overlay.nudged(x, nudges, _ORDER)
        pictures = model.pictures[self.level].at(model.spans, poses[:, :, -3:, 2:4]).unbind(dim=2)
        gray, alpha = torch.stack([pictures[index] for index in _PICTURE], dim=2).unbind(dim=-2)
        drawn = (poses[..., 5:] * gray).addcmul_(1 - alpha, self.belt[..., None])
        residuals = (model.read(self.level, self.frames, poses) - drawn) * self.precision
        rows = constants.constant(x, overlay.differences, nudges, _ORDER) @ residuals
        return overlay.linearize(rows[..., None, :], 1.0, self.weight[:, :, None, None])

    def refined(self, steps: int, scales: tuple[float, float]) -> Tensor:
        """The poses after Levenberg-Marquardt steps on them and on the gain."""
        ranges = [_FREE, _FREE, *self.model.limits(scales), (0, math.inf)]
        nudges = tuple(n * (low < high) for n, (low, high) in zip(_NUDGES, ranges, strict=True))
        low, high = constants.like(self.poses, *ranges).T
        start = torch.cat([self.poses, self.gain], dim=2).clamp(low, high)
        f = partial(self._linearize, nudges=nudges)
        best, *_ = descend(f, start, f(start), trials=steps, bounds=(low, high), boost=_BOOST)
        return best[..., :5]

    def score(self) -> Tensor:
        """(n, k) from 0 to 1: how the picture's gradients correlate with the frame's.

        Along the part and across it are judged apart, since a rail matches across.
        """
        beside = self.model.pictures[self.level].beside
        seen, drawn = (
            (values[..., beside] - values[:, :, None]) * self.weight[:, :, None]
            for values in (self.seen, self.drawn)
        )
        cosines = functional.cosine_similarity(seen, drawn, dim=-1, eps=1e-6)
        return cosines.clamp(0, 1).prod(dim=-1).sqrt() * (self.gain[..., 0] > 0)
