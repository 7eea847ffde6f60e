"""Telling the instances in one frame apart, by the cells that they cover."""

from typing import NamedTuple

import torch
from torch import Tensor

from posetorch.features.pyramid import homogeneous
from posetorch.localizer.features import sampling
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.model.part import Part
from posetorch.localizer.pipeline import Verdict

_TOUCHING = 0.71  # Cells: no point of a grid is further than this from one of its nodes.


class Candidate(NamedTuple):
    """One hypothesis, as the host sees it.

    Attributes:
        pose: Its six numbers, in the frame's pixels.
        cells: (m, 2) the pixels of the cells that it covers.
        cell: Their spacing.
    """

    ranking: float
    score: float
    pose: list[float]
    chart: int
    cells: Tensor
    cell: float


class Instances:
    """The candidates of one frame that no better one overlaps.

    Attributes:
        least: The score that makes a new one worth another round.
    """

    def __init__(self, part: Part, least: float) -> None:
        self.overlap, self.least = part.tuning.ranking.overlap, least
        self.kept: list[Candidate] = []

    @staticmethod
    def candidates(part: Part, verdict: Verdict) -> list[list[Candidate]]:
        """The valid ones of each frame, after one wait for the device."""
        level, (pose, chart, *_) = part.levels[0], verdict.hypotheses
        pixels = sampling.affine(pose) @ homogeneous(level.grid)
        alpha = level.covered(level.basis(pose[..., 3:5], chart))
        numbers = torch.stack(
            [verdict.ranking, verdict.score, chart.to(pose), pose[..., 5].exp()], dim=2
        )
        packed = torch.cat([numbers, pose, alpha, pixels.flatten(2)], dim=2).cpu()

        def candidate(row: Tensor) -> Candidate:
            ranking, score, chart, scale, *pose = row[:10].tolist()
            alpha, x, y = row[10:].view(3, -1)
            cells = torch.stack([x, y], dim=1)[alpha >= alpha.max() / 2]
            return Candidate(ranking, score, pose, int(chart), cells, level.cell * scale)

        return [[candidate(row) for row in frame if row[0] > -torch.inf] for frame in packed]

    def _clash(self, first: Candidate, second: Candidate) -> bool:
        """Whether most of either lies on the other."""
        near = torch.cdist(first.cells, second.cells) < _TOUCHING * max(first.cell, second.cell)
        return max(float(near.any(dim=axis).float().mean()) for axis in (0, 1)) >= self.overlap

    def add(self, candidates: list[Candidate]) -> bool:
        """Take in `candidates`, and tell whether one was a new instance that scores `least`."""
        progress = False
        for candidate in candidates:
            clashes = [self._clash(candidate, other) for other in self.kept]
            rivals = [other for other, clash in zip(self.kept, clashes, strict=True) if clash]
            if all(candidate.ranking > rival.ranking for rival in rivals):
                self.kept = [
                    other for other, clash in zip(self.kept, clashes, strict=True) if not clash
                ]
                self.kept.append(candidate)
                progress |= (
                    candidate.score >= self.least > max((r.score for r in rivals), default=0)
                )
        return progress

    def hypotheses(self, like: Tensor) -> tuple[Hypotheses, Tensor]:
        """Those kept (1, k) and their scores, on the device of `like`."""
        rows = [(*candidate.pose, candidate.chart, candidate.score) for candidate in self.kept]
        packed = (
            torch.tensor(rows, dtype=like.dtype)
            .view(1, len(rows), 8)
            .to(like.device, non_blocking=True)
        )
        chart = packed[..., 6].long()
        return Hypotheses.of(packed[..., :6], chart), packed[..., 7]
