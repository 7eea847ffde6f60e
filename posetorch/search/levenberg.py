"""Levenberg-Marquardt, for many searches at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from posetorch.core.linalg import solve_positive
from posetorch.search.result import Minimum

Quadratic = tuple[Tensor, Tensor, Tensor]


def normal_equations(residuals: Tensor, jacobian: Tensor) -> Quadratic:
    """Cost, gradient and curvature of half the squared `residuals` (n, r).

    `jacobian` is (n, r, d).
    """
    gradient = (residuals[:, None] @ jacobian)[:, 0]
    return residuals.square().sum(dim=1) / 2, gradient, jacobian.mT @ jacobian


def levenberg_marquardt(
    f: Callable[[Tensor], Quadratic],
    start: Tensor,
    *,
    steps: int = 30,
    bounds: tuple[Tensor, Tensor] | None = None,
    boost: float = 1.0,
    first: Quadratic | None = None,
    tolerance: Tensor | None = None,
) -> Minimum:
    """Minimise n costs in at most `steps` steps, without waiting for a GPU.

    A step that would raise its cost is refused, so no cost ever rises.

    Args:
        f: Maps points (n, d) to the cost (n,), its gradient (n, d) and its
            Gauss-Newton curvature (n, d, d); see `normal_equations`.
        start: (n, d).
        bounds: The least and the greatest x, each (d,) or (n, d).
        boost: Lengthens the steps, where Gauss-Newton is known to fall short.
        first: `f(start)`, if that is known and within the bounds.
        tolerance: (d,) A step within this ends its search. It is taken untried, which
            saves a call of `f`, so the result's value is from before it.
    """
    x = start if bounds is None else start.clamp(*bounds)
    value, gradient, curvature = first or f(x)
    damping = torch.full_like(x[:, :1], 1e-3)
    taken = torch.zeros_like(value, dtype=torch.int64)
    going = torch.ones_like(value, dtype=torch.bool)
    move = pull = gradient
    for _ in range(steps):
        pull, damped = gradient, curvature
        if bounds is not None:  # Hold what is pushed against its bound.
            free = x != bounds[0].where(gradient > 0, bounds[1])
            pull, damped = pull * free, damped * (free[:, None] & free[:, :, None])
        move = solve_positive(damped, pull, damping)
        trial = x.addcdiv(move, damping.clamp_max(1).mul_(boost - 1).add_(1), value=-boost)
        trial = trial if bounds is None else trial.clamp(*bounds)
        if tolerance is not None:  # A step that damping made short does not count.
            last = going & (move.addcmul(move, damping, value=8).abs_() < tolerance).all(dim=1)
            x, going = trial.where(last[:, None], x), going ^ last
            if x.is_cpu and not going.any():
                return Minimum(x, value, taken, last.new_ones(len(x)))
        new_value, new_gradient, new_curvature = f(trial)
        better = going & (new_value < value)
        rows = better[:, None]
        x, gradient = trial.where(rows, x), new_gradient.where(rows, gradient)
        curvature = new_curvature.where(rows[..., None], curvature)
        value, taken = new_value.where(better, value), taken + better
        damping = (damping / 8).where(rows, (damping * 8).clamp(0.5, 1e12))
    precision = torch.finfo(x.dtype).eps
    flat = (move * pull).sum(dim=1) <= precision**0.5 * value.abs() + precision
    return Minimum(x, value, taken, (flat | ~going) & value.isfinite())
