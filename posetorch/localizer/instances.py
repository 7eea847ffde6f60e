"""Telling the instances in one frame apart, by the pixels that they explain."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.features import filters
from posetorch.geometry.poses import Poses
from posetorch.localizer.features import sampling
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.model.part import Part
from posetorch.localizer.pipeline import Verdict

BLOCK = 2  # Pixels along the side of a block, which is explained whole or not at all.
_DUPLICATE = 0.9  # Whatever the overlap allowed, this share of it is the same instance again.
_DENSITY = 1.5  # Samples for each block's side, so that a turned cell leaves no holes.


def alphas(part: Part, hypotheses: Hypotheses) -> Tensor:
    """(n, k, M) how much of each of the finest cells the part covers."""
    level = part.levels[-1]
    return level.covered(level.basis(hypotheses.pose[..., 3:5], hypotheses.chart))


def _dots(count: int, cell: float) -> Tensor:
    steps = ((torch.arange(count) + 0.5) / count - 0.5) * cell
    return torch.cartesian_prod(steps, steps)


def covered(poses: Tensor, alphas: Tensor, grid: Tensor, cell: float, block: int) -> Tensor:
    """(k, m, 2) pixels all over a part at `poses` (k, 6), or NaN.

    Its `alphas` (k, M) are of the `grid`.
    """
    count = math.ceil(_DENSITY * cell * float(poses[:, 5].max().exp()) / block)
    inside = alphas >= alphas.amax(dim=1, keepdim=True) / 2
    points = grid.T.where(inside[..., None], torch.nan)[:, inside.any(dim=0), None]
    points = (points + constants.constant(grid, _dots, count, cell)).flatten(1, 2)
    placed = sampling.affine(poses).mT
    return placed[:, 2:].baddbmm(points, placed[:, :2])


@dataclass(eq=False)
class Candidate:
    """One pose of one part.

    Attributes:
        poses, row: Where its columns are.
        verdict: What those were made of.
        pose: (6,) its pivot's, with true angles.
        ranking: Decides between equal scores, which may all be 0 or 1.
        blocks: The frame's that it covers, counted row by row.
        start: The index of the pose that it was refined from, if it was given one.
    """

    poses: Poses
    row: int
    verdict: Verdict
    pose: Tensor
    score: float
    ranking: float
    blocks: Tensor
    part: int = 0
    start: int | None = None


@dataclass
class Instances:
    """The candidates in one frame, of which the better explain their pixels first.

    Attributes:
        size: The frame's height and width.
        overlap: A candidate is another's duplicate if this share of it is explained.
        counts: The most instances of each part, or None for no limit.
        skipped: (h, w) 1 for the blocks where no new instance is looked for.
    """

    size: tuple[int, int]
    overlap: float
    counts: Sequence[int | None]
    block: int = BLOCK
    candidates: list[Candidate] = field(default_factory=list)
    kept: list[Candidate] = field(default_factory=list)
    skipped: Tensor | None = None

    @property
    def _shape(self) -> tuple[int, int]:
        return -(-self.size[0] // self.block), -(-self.size[1] // self.block)

    def blocks(self, pixels: Tensor) -> list[Tensor]:
        """For each row of `pixels` (k, m, 2), the blocks that have some of them."""
        rows, columns = self._shape
        x, y = ((pixels + 0.5) / self.block).floor_().unbind(dim=2)
        within = (x >= 0) & (x < columns) & (y >= 0) & (y < rows)
        numbers = x.long().add_(y.long(), alpha=columns)
        return [own[kept].unique() for own, kept in zip(numbers, within, strict=True)]

    def add(self, candidates: Iterable[Candidate]) -> None:
        """Take in more candidates, and choose anew."""
        self.candidates += candidates
        self.candidates.sort(key=lambda candidate: (-round(candidate.score, 2), -candidate.ranking))
        explained, self.kept = torch.zeros(math.prod(self._shape), dtype=torch.bool), []
        room = [math.inf if count is None else count for count in self.counts]
        allowed = min(self.overlap, _DUPLICATE)
        for candidate in self.candidates:
            blocks = candidate.blocks
            if room[candidate.part] and explained[blocks].sum() < max(
                allowed * len(blocks), 1
            ) <= len(blocks):
                explained[blocks] = True
                self.kept.append(candidate)
                room[candidate.part] -= 1

    def of(self, part: int, least: float) -> list[Candidate]:
        """The instances of a `part` that score `least`."""
        return [c for c in self.kept if c.part == part and c.score >= least]

    def claimed(self, least: float) -> Tensor:
        """(h, w) 1 for the blocks of the instances that score `least`."""
        mask = torch.zeros(math.prod(self._shape))
        for candidate in self.kept:
            mask[candidate.blocks] += candidate.score >= least
        return mask.view(self._shape).clamp_max_(1)

    def in_blocks(self, plane: Tensor) -> Tensor:
        """(h, w) from a `plane` of the frame at any resolution."""
        return filters.resize(plane[None, None], self._shape)[0, 0]

    def skip(self, mask: Tensor | None) -> None:
        """Look for no new instance where a `mask` of the frame is 1."""
        self.skipped = None if mask is None else self.in_blocks(mask)

    def closed(self, least: float) -> Tensor:
        """(h, w) 1 for the blocks that are `claimed` or `skipped`."""
        claimed = self.claimed(least)
        return claimed if self.skipped is None else claimed.maximum(self.skipped)

    def best_guesses(self, part: int) -> list[Candidate]:
        """All the instances of a `part`, and up to its count those that others explain."""
        kept, count = self.of(part, 0), self.counts[part]
        others = [c for c in self.candidates if c.part == part and c not in kept]
        return kept if count is None else (kept + others)[:count]
