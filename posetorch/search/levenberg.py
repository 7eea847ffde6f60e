"""Levenberg-Marquardt, for many searches at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.core.linalg import ridged
from posetorch.search.result import Minimum

Quadratic = tuple[Tensor, Tensor, Tensor]
Bounds = tuple[Tensor, Tensor]

# Damping is a share of the curvature's diagonal. It starts near Gauss-Newton's step, and one
# failure shortens that by a third at once, since a search here has few steps to spare.
_FIRST_DAMPING, _DAMPING_ON_FAILURE, _DAMPING_RATIO, _MOST_DAMPING = 1e-3, 0.5, 8.0, 1e12


class Linearization(NamedTuple):
    """A cost near some points.

    Attributes:
        value: (...).
        system: (..., d, 1 + d) the gradient, beside the Gauss-Newton curvature.
    """

    value: Tensor
    system: Tensor


class _State(NamedTuple):
    """The best point (..., d) so far, the cost there, and the damping (..., 1)."""

    x: Tensor
    there: Linearization
    damping: Tensor


def normal_equations(residuals: Tensor, jacobian: Tensor) -> Quadratic:
    """Cost, gradient and curvature of half the squared `residuals` (n, r).

    `jacobian` is (n, r, d).
    """
    gradient = (residuals[:, None] @ jacobian)[:, 0]
    return residuals.square().sum(dim=1) / 2, gradient, jacobian.mT @ jacobian


def _move(state: _State, held: Tensor | None) -> Tensor:
    """The damped Gauss-Newton step (..., d), to be subtracted; 0 where it is `held`."""
    gradient, curvature = state.there.system.tensor_split([1], dim=-1)
    return torch.linalg.solve_ex(ridged(curvature, state.damping, held), gradient).result[..., 0]


def _moved(x: Tensor, move: Tensor, bounds: Bounds | None, boost: float) -> Tensor:
    trial = x.sub(move, alpha=boost)
    return trial if bounds is None else trial.clamp(*bounds)


def _judge(
    state: _State, trial: Tensor, there: Linearization, better: Tensor, eased: Tensor
) -> _State:
    """Keep the `trial`, with the damping `eased`, where it is `better`; elsewhere damp more."""
    rows, (value, system) = better[..., None], state.there
    raised = constants.like(eased, _DAMPING_ON_FAILURE).add(state.damping, alpha=_DAMPING_RATIO)
    kept = Linearization(
        there.value.where(better, value), there.system.where(rows[..., None], system)
    )
    return _State(trial.where(rows, state.x), kept, eased.where(rows, raised))


def descend(
    f: Callable[[Tensor], Linearization],
    start: Tensor,
    first: Linearization,
    *,
    trials: int,
    bounds: Bounds | None,
    boost: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The steps of `levenberg_marquardt` for a few calls of `f`, from `first` = `f(start)`.

    It keeps no count and tests no convergence. Steps are cut at the `bounds`, so a
    coordinate that may not move at all must have no slope.

    Returns:
        The best points (..., d), their costs (...), and the points that it would try next.
    """
    state = _State(start, first, least := constants.like(start, _FIRST_DAMPING))
    for _ in range(trials):
        there = f(trial := _moved(state.x, _move(state, None), bounds, boost))
        state = _judge(state, trial, there, there.value < state.there.value, least)
    return (
        state.x,
        state.there.value,
        _moved(state.x, _move(state, None).nan_to_num(), bounds, boost),
    )


def levenberg_marquardt(
    f: Callable[[Tensor], Quadratic],
    start: Tensor,
    *,
    steps: int = 30,
    bounds: Bounds | None = None,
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

    def linearized(value: Tensor, gradient: Tensor, curvature: Tensor) -> Linearization:
        return Linearization(value, torch.cat([gradient[..., None], curvature], dim=-1))

    x = start if bounds is None else start.clamp(*bounds)
    state = _State(x, linearized(*first or f(x)), constants.like(x, _FIRST_DAMPING))
    taken = torch.zeros_like(state.there.value, dtype=torch.int64)
    going = torch.ones_like(taken, dtype=torch.bool)
    move = gradient = state.there.system[..., 0]
    for _ in range(steps):
        gradient, held = state.there.system[..., 0], None
        if bounds is not None:  # What is pushed against its bound stays there.
            held = state.x == bounds[0].where(gradient > 0, bounds[1])
        trial = _moved(state.x, move := _move(state, held), bounds, boost)
        if tolerance is not None:  # A step that damping made short does not count.
            last = going & (move.abs() * (1 + _DAMPING_RATIO * state.damping) < tolerance).all(
                dim=1
            )
            state, going = state._replace(x=trial.where(last[:, None], state.x)), going ^ last
            if x.is_cpu and not going.any():
                break
        there = linearized(*f(trial))
        better = going & (there.value < state.there.value)
        state = _judge(state, trial, there, better, state.damping / _DAMPING_RATIO)
        state.damping.clamp_max_(_MOST_DAMPING)
        taken = taken + better
    value, precision = state.there.value, torch.finfo(x.dtype).eps
    flat = (move * gradient).sum(dim=1) <= precision**0.5 * value.abs() + precision
    return Minimum(state.x, value, taken, (flat | ~going) & value.isfinite())
