"""A separable Matérn Gaussian process over pose columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from posetorch.bases.regression import ridge, spread_out
from posetorch.geometry.spans import Span

_MAX_CENTRES = 1024  # More views than this are fitted through a subset of regressors.
_TUNING_VIEWS = 400


@dataclass(frozen=True)
class Matern:
    """A product of Matérn kernels, one for each pose column.

    Attributes:
        lengths: Each column's correlation length, in its own unit.
        smooth: Order 5/2 if true, 3/2 if false.
        nugget: The variance of the noise, relative to the signal's.
    """

    spans: Sequence[Span]
    lengths: tuple[float, ...]
    smooth: bool = False
    nugget: float = 1e-4

    def along(self, axis: int, first: Tensor, second: Tensor) -> Tensor:
        """The (n, m) kernel of one column's values (n,) and (m,)."""
        distance = self.spans[axis].distance(first[:, None], second)
        r = distance * ((5 if self.smooth else 3) ** 0.5 / self.lengths[axis])
        return (1 + r + r * r / 3 if self.smooth else 1 + r) * (-r).exp()

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        """The (n, m) kernel of poses (n, d) and (m, d)."""
        axes = range(len(self.spans))
        return torch.stack([self.along(i, first[:, i], second[:, i]) for i in axes]).prod(0)


@dataclass
class Process:
    """The posterior mean `offset + kernel(pose, centres) @ weights`.

    Attributes:
        residuals: (n, K) each training view's error when it is left out.
    """

    kernel: Matern
    centres: Tensor
    weights: Tensor
    offset: Tensor
    residuals: Tensor

    def __call__(self, poses: Tensor) -> Tensor:
        """The mean (n, K) at `poses` (n, d)."""
        return self.kernel(poses, self.centres) @ self.weights + self.offset

    def on_grid(self, values: Sequence[Tensor]) -> Tensor:
        """The mean (T1, T2, K) at all pairs of two columns' `values`, or (1, T, K) for one."""
        *first, last = (self.kernel.along(i, v, self.centres[:, i]) for i, v in enumerate(values))
        rows = first[0] if first else [1.0]
        return torch.stack([(last * row) @ self.weights for row in rows]) + self.offset


def _subset(kernel: Matern, poses: Tensor, count: int) -> Tensor:
    return spread_out(poses / poses.new_tensor(kernel.lengths), count)


def fit_process(kernel: Matern, poses: Tensor, values: Tensor) -> Process:
    """Condition on `values` (n, K) at `poses` (n, d), both float64."""
    centres = poses[_subset(kernel, poses, _MAX_CENTRES)]
    cross = kernel(centres, poses)
    prior = cross.clone() if len(centres) == len(poses) else kernel(centres, centres)
    prior.diagonal().add_(1e-10)
    factor = torch.linalg.cholesky(prior)
    design = torch.linalg.solve_triangular(factor, cross, upper=False).T
    offset = values.mean(dim=0)
    coefficients, residuals = ridge(design, values - offset, kernel.nugget)
    weights = torch.linalg.solve_triangular(factor.T, coefficients, upper=True)
    return Process(kernel, centres, weights, offset, residuals)


def tune_kernel(spans: Sequence[Span], poses: Tensor, values: Tensor) -> Matern:
    """The kernel with the least leave-one-out error, by coordinate descent."""
    extents = tuple(span.high - span.low for span in spans)
    rows = _subset(Matern(spans, extents), poses, _TUNING_VIEWS)
    poses, values = poses[rows], values[rows]
    # On a grid, a view is predicted by its own row, so a length too short to bridge the
    # rows would go unnoticed.
    shortest = [2.5 * float(column.unique().diff().median().nan_to_num(1)) for column in poses.T]
    best = Matern(spans, tuple(max(e / 4, s) for e, s in zip(extents, shortest, strict=True)))

    @cache
    def error(lengths: tuple[float, ...], smooth: bool, nugget: float) -> float:
        fitted = fit_process(Matern(spans, lengths, smooth, nugget), poses, values)
        return float(fitted.residuals.norm(dim=1).mean())

    for _ in range(8):
        moves = [best, replace(best, smooth=not best.smooth)]
        moves += [replace(best, nugget=best.nugget * k) for k in (0.1, 10)]
        for axis in range(len(spans)):
            for gain in (0.5, 2):
                lengths = list(best.lengths)
                lengths[axis] = max(min(gain * lengths[axis], 2 * extents[axis]), shortest[axis])
                moves.append(replace(best, lengths=tuple(lengths)))
        moves = [move for move in moves if 0.99e-6 <= move.nugget <= 1.01]
        errors = [error(move.lengths, move.smooth, move.nugget) for move in moves]
        if min(errors) > 0.995 * errors[0]:
            break
        best = moves[errors.index(min(errors))]
    return best
