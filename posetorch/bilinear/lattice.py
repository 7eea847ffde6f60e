"""A bilinear model tabulated on a lattice of poses, and the search on it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from posetorch.bilinear import algorithms
from posetorch.core import constants
from posetorch.core.linalg import solve_positive
from posetorch.core.records import Record
from posetorch.geometry.spans import Span

_FAR = 9.0  # Degrees or pixels by which a pose is wrong, unless that is over a third of its span.
_LONGEST_STEP = 1.5  # Nodes over which the model is about linear.


class Match(NamedTuple):
    """The best pose on the lattice for each of n observations.

    Attributes:
        nodes: (n, 2).
        steps: (n, 2) from the nodes, in nodes.
        residuals: (n, K).
        overshoot: (n, 2) how much further the observation pulls, as it does past the end of a
            span. 1 is a far move.
    """

    nodes: Tensor
    steps: Tensor
    residuals: Tensor
    overshoot: Tensor


def _with_slope(table: Tensor, periodic: bool) -> Tensor:
    """(T, 2, ...): each row of `table` (T, ...), and its change per row."""
    if periodic:
        slope = (table.roll(-1, 0) - table.roll(1, 0)) / 2
    elif len(table) > 1:
        (slope,) = torch.gradient(table, dim=0, edge_order=min(2, len(table) - 1))
    else:
        slope = torch.zeros_like(table)
    return torch.stack([table, slope], dim=1)


@dataclass
class Lattice(Record, kind="bilinear.lattice"):
    """The model's observation at node (p, y) in style s is A[p] W[s] B[y].

    With one pose column, A has a single row.

    Attributes:
        spans: The one or two pose columns.
        nodes: For each of them (T, 2), the nodes' values and their spacing.
        W: (S, I, J, K) basis images, for S styles.
        A: (Tp, 2, I) the first column's factors, and their slopes.
        B: (Ty, 2, J) the last column's.
        energies: (S, Tp, Ty) half the squared length of each node's observation.
    """

    spans: list[Span]
    nodes: list[Tensor]
    W: Tensor
    A: Tensor
    B: Tensor
    energies: Tensor

    @classmethod
    def of(
        cls, spans: list[Span], values: list[Tensor], W: Tensor, A: Tensor, B: Tensor
    ) -> "Lattice":
        """Tabulate the factors A (Tp, I) and B (Ty, J), given at `values`."""
        return cls(
            spans,
            [_with_slope(column, periodic=False) for column in values],
            W,
            _with_slope(A, len(spans) == 2 and spans[0].periodic),
            _with_slope(B, spans[-1].periodic),
            algorithms.node_energies(W, A, B),
        )

    def _far(self) -> tuple[int, ...]:
        """How many nodes make a far move along each of the two axes."""
        shares = [1.0, *(min(1 / 3, _FAR / (span.high - span.low)) for span in self.spans)][-2:]
        counts = (len(self.A), len(self.B))
        return tuple(math.ceil(n * share) for n, share in zip(counts, shares, strict=True))

    def separation(self) -> Tensor:
        """(Tp, Ty) the least squared change that a far move along one column makes."""
        Z = algorithms.compose(self.W.mean(dim=0), self.A[:, 0], self.B[:, 0])
        least = torch.full_like(Z[..., 0], torch.inf)
        for axis, span in zip((0, 1)[-len(self.spans) :], self.spans, strict=True):
            reach = self._far()[axis]
            for shift in (-reach, reach):
                change = (Z - Z.roll(shift, axis)).square().sum(dim=-1)
                if not span.periodic:  # These rolled over the end.
                    change.narrow(axis, min(shift, 0), reach).fill_(torch.inf)
                least = least.minimum(change)
        return least

    def mixtures(self, p: Tensor, y: Tensor) -> Tensor:
        """(n, 3, I J): the weights on W at nodes (p, y), and their two slopes."""
        (a, a_slope), (b, b_slope) = self.A[p].unbind(dim=1), self.B[y].unbind(dim=1)
        first, last = torch.stack([a, a_slope, a], dim=1), torch.stack([b, b, b_slope], dim=1)
        return (first[..., None] * last[:, :, None]).flatten(2)

    def _observations(self, mixtures: Tensor, style: Tensor) -> Tensor:
        if len(self.W) > 1:
            styles = torch.arange(len(self.W), device=style.device)
            chosen = (style[:, None] == styles)[:, None, :, None]
            mixtures = (mixtures[:, :, None] * chosen).flatten(2)
        return mixtures @ self.W.flatten(0, 2)

    def fit_directly(self, z: Tensor) -> Match:
        """Minimise |z - model| over the pose: the best node, then a Gauss-Newton step."""
        loads = algorithms.loads_of(self.W, z)
        style, p, y = algorithms.nearest_node(loads, self.A[:, 0], self.B[:, 0], self.energies)
        local = self._observations(self.mixtures(p, y), style)
        residuals, slopes = z - local[:, 0], local[:, 1:]
        pull = (slopes * residuals[:, None]).sum(dim=2)
        wanted = solve_positive(slopes @ slopes.mT, pull)
        steps = wanted.clamp(-_LONGEST_STEP, _LONGEST_STEP)
        residuals = residuals - (steps[:, :, None] * slopes).sum(dim=1)
        overshoot = (wanted - steps) / constants.like(z, *self._far())
        return Match(torch.stack([p, y], dim=1), steps, residuals, overshoot)

    def identify(self, z: Tensor, beta: float | str) -> tuple[Tensor, Tensor, Tensor]:
        """The paper's way: Algorithm II, then the nearest factor on each axis.

        Returns:
            The nodes (n, 2), the sum of the two distances (n,), and the residuals.
        """
        A, B = self.A[:, 0], self.B[:, 0]
        a, b = algorithms.pin_scale(*algorithms.infer_factors(self.W[0], B, z), B)
        (off_a, p), (off_b, y) = (algorithms.identify(a, A, beta), algorithms.identify(b, B, beta))
        residuals = z - self.mixtures(p, y)[:, 0] @ self.W[0].flatten(0, 1)
        return torch.stack([p, y], dim=1), off_a + off_b, residuals

    def columns(self, nodes: Tensor, steps: Tensor | None) -> dict[str, Tensor]:
        """The pose columns, each (n,), at `steps` from the `nodes` (n, 2)."""
        columns = {}
        for axis in range(-len(self.spans), 0):
            value, spacing = self.nodes[axis][nodes[:, axis]].unbind(dim=1)
            value = value if steps is None else value.addcmul(spacing, steps[:, axis])
            columns[self.spans[axis].name] = self.spans[axis].report(value)
        return columns
