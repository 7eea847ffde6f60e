"""Nelder and Mead's downhill simplex, for many searches at once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from posetorch.core.errors import InputError
from posetorch.search.result import Minimum


def simplex(
    f: Callable[[Tensor], Tensor],
    start: Tensor,
    step: float | Sequence[float] | Tensor,
    *,
    steps: int | None = None,
    tolerance: float | None = None,
) -> Minimum:
    """Minimise n functions without derivatives. A cost of NaN counts as infinite.

    Args:
        f: Maps points (n, m, d) to costs (n, m).
        start: (n, d).
        step: The first simplex's edges: a number, (d,) or (n, d).
        steps: The most iterations; by default 400 d.
        tolerance: A search ends when its simplex is this share of `step` across. By
            default as small as the dtype can resolve.
    """
    if start.ndim != 2 or not start.is_floating_point():
        raise InputError(f"start: expected floats (n, d), got {tuple(start.shape)}")
    n, d = start.shape
    edges = torch.as_tensor(step).to(start)
    if edges.shape not in ((), (d,), (n, d)) or not edges.all():
        raise InputError(f"step: expected one number or {d}, none of them 0")
    edges, eps = edges.expand(n, d), torch.finfo(start.dtype).eps
    small = edges.abs() * (eps**0.6 if tolerance is None else tolerance)

    def cost(points: Tensor) -> Tensor:
        return f(points).nan_to_num(torch.inf, torch.inf, -torch.inf)

    def ordered(points: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        values, order = values.sort(dim=1, stable=True)
        return points.take_along_dim(order[..., None], dim=1), values

    points = torch.cat([start[:, None], start[:, None] + edges.diag_embed()], dim=1)
    points, values = ordered(points, cost(points))
    taken = torch.zeros(n, dtype=torch.int64, device=start.device)
    active = torch.ones_like(taken, dtype=torch.bool)
    for _ in range(400 * d if steps is None else steps):
        points, values = ordered(*_iterate(cost, points, values, active))
        taken += active
        across = (points - points[:, :1]).abs().amax(dim=1)
        active &= (across > small + 4 * eps * points[:, 0].abs()).any(dim=1)
        if not active.any():
            break
    return Minimum(points[:, 0], values[:, 0], taken, ~active & values[:, 0].isfinite())


def _iterate(
    cost: Callable[[Tensor], Tensor], points: Tensor, values: Tensor, active: Tensor
) -> tuple[Tensor, Tensor]:
    """One move of the `active` simplices, whose corners are sorted best first."""
    centre = points[:, :-1].mean(dim=1, keepdim=True)
    away = centre - points[:, -1:]
    best, runner_up, worst = values[:, :1], values[:, -2:-1], values[:, -1:]
    reflected = cost(centre + away)
    expand, contract = reflected < best, reflected >= runner_up
    reach = torch.where(expand, 2.0, torch.where(reflected < worst, 0.5, -0.5))
    second = cost(centre + reach[..., None] * away)
    better = second < reflected.minimum(worst)
    use_second = (expand | contract) & better
    moved = centre + reach.where(use_second, 1.0)[..., None] * away
    shrink = active[:, None] & contract & ~better
    replace = active[:, None] & ~shrink
    last = moved.where(replace[..., None], points[:, -1:])
    value = second.where(use_second, reflected).where(replace, worst)
    points = torch.cat([points[:, :-1], last], dim=1)
    values = torch.cat([values[:, :-1], value], dim=1)
    if shrink.any():
        points = ((points + points[:, :1]) / 2).where(shrink[..., None], points)
        values = cost(points).where(shrink, values)
    return points, values
