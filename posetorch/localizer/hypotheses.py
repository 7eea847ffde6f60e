"""`Hypotheses`: a fixed number of poses for each frame."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Hypotheses(NamedTuple):
    """k poses in each of n frames.

    Attributes:
        pose: (n, k, 6) x and y of the part's pivot; roll, pitch and yaw in the chart; log scale.
        chart: (n, k) int64.
        valid: (n, k) false for those that only fill the shape.
        support: (n, k) what its proposer and earlier stages add to its ranking score.
    """

    pose: Tensor
    chart: Tensor
    valid: Tensor
    support: Tensor

    @classmethod
    def of(cls, pose: Tensor, chart: Tensor) -> "Hypotheses":
        """Valid ones without support."""
        return cls(
            pose, chart, torch.ones_like(chart, dtype=torch.bool), torch.zeros_like(pose[..., 0])
        )

    @property
    def width(self) -> int:
        """k."""
        return self.pose.shape[1]

    def at(self, pose: Tensor) -> "Hypotheses":
        """The same hypotheses, moved."""
        return self._replace(pose=pose)

    def columns(self, start: int, stop: int) -> "Hypotheses":
        """A run of each frame's hypotheses."""
        return Hypotheses(*(field[:, start:stop] for field in self))


def taken(values: Tensor, columns: Tensor) -> Tensor:
    """The `columns` (n, j) of each row of `values` (n, k, ...)."""
    if len(values) == 1:  # Whole rows are copied faster than they are gathered.
        return values.index_select(1, columns[0])
    index = columns[(..., *[None] * (values.ndim - 2))].expand(-1, -1, *values.shape[2:])
    return values.gather(1, index)


def side_by_side(pieces: Sequence[Tensor]) -> Tensor:
    """`pieces` (n, k, ...) joined along k."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim=1)


def joined(groups: Sequence[Hypotheses]) -> Hypotheses:
    """All the `groups`' hypotheses, in order."""
    return Hypotheses(*map(side_by_side, zip(*groups, strict=True)))
