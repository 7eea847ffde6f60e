"""Moving guesses to the nearest minimum of their cost."""

import math

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.localizer.maps import Guesses
from posetorch.localizer.matching import Match
from posetorch.localizer.search import Search
from posetorch.search.levenberg import levenberg_marquardt
from posetorch.search.simplex import simplex

_ROUGHLY, _EXACTLY = 0.2, 0.03  # The step, in cells, that ends a coarse level and the finest.


def _bounds(search: Search, guesses: Guesses) -> tuple[Tensor, Tensor]:
    """The least and the greatest pose (n h, 5), or (n h, 6) if the scale is free."""
    ends = search.part.charts.ends[guesses.chart.flatten()]
    if search.scale_bounds is not None:
        logs = constants.like(ends, *((math.log(end),) for end in search.scale_bounds))
        ends = torch.cat([ends, logs.expand(len(ends), -1, -1)], dim=2)
    low, high = ends.unbind(dim=1)
    return low, high


def settle(
    search: Search, level: int, guesses: Guesses, steps: int, boost: float
) -> tuple[Guesses, Tensor, Match]:
    """Each guess at its nearest minimum, whether it got there, and the match it began at."""
    (low, high), rows = _bounds(search, guesses), guesses.pose.shape[:2]
    count, cell = low.shape[1], search.part.levels[level].cell
    start, rest = guesses.pose.flatten(0, 1).tensor_split([count], dim=1)
    start = start.clamp(low, high)

    def poses(x: Tensor) -> Tensor:
        """(n, h, 6) from (n h, d)."""
        return torch.cat([x, rest], dim=1).view(*rows, 6)

    match = search.match(level, guesses.at(poses(start)), 0 if search.use_simplex else count)

    def costs(x: Tensor) -> Tensor:
        """(n h, k) from (n h, k, d), rising beyond the bounds."""
        inside = x.clamp(low[:, None], high[:, None])
        whole = torch.cat([inside, rest[:, None].expand(-1, x.shape[1], -1)], dim=2)
        beyond = (x - inside).square().sum(dim=2)
        return match.costs(whole.unflatten(0, rows)).flatten(0, 1) + beyond

    if search.use_simplex:
        edges = (cell / 2, cell / 2, 6.0, 6.0, 6.0, 0.05)[:count]
        best = simplex(costs, start, edges, steps=50 * steps, tolerance=0.005)
    else:
        near = cell * (_EXACTLY if cell == search.part.levels[-1].cell else _ROUGHLY)
        turn = math.degrees(near / search.part.radius)  # Moves the rim that far.
        ends = (near, near, turn, 2 * turn, 2 * turn, math.radians(turn))[:count]
        best = levenberg_marquardt(
            lambda x: match.quadratic(poses(x)),
            start,
            steps=steps,
            bounds=(low, high),
            boost=boost,
            first=match.quadratic(),
            tolerance=constants.like(start, *ends),
        )
    return guesses.at(poses(best.x.clamp(low, high))), best.converged.view(rows), match


def refine(search: Search, level: int, guesses: Guesses, steps: int) -> Guesses:
    """The guesses of `settle`, by the long steps that a fit with outliers needs."""
    return settle(search, level, guesses, steps, boost=1.3)[0]


def finish(search: Search, guesses: Guesses, steps: int) -> Guesses:
    """Refine on each level after the coarsest."""
    for level in range(1, len(search.maps)):
        guesses = refine(search, level, guesses, steps)
    return guesses
