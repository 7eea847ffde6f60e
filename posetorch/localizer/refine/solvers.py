"""Moving hypotheses to the nearest maximum of their likelihood."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.refine.likelihood import Likelihood, Match
from posetorch.localizer.scene import Scene
from posetorch.localizer.tuning import Stage
from posetorch.search.levenberg import Bounds, Linearization, descend
from posetorch.search.simplex import simplex

# The simplex starts half a cell and half a node of the grid across, and ends 200 times smaller.
_EDGE_CELLS, _EDGE_DEGREES, _EDGE_SCALE, _SHRINKAGE = 0.5, 6.0, 0.05, 0.005
_MOVES_PER_STEP = 50  # Of the simplex, for each step of Levenberg-Marquardt.


class Refined(NamedTuple):
    """What a solver made of (n, k) hypotheses.

    Attributes:
        pose: (n, k, 6) the best that it tried.
        cost: (n, k) there, which falls as the likelihood rises.
        onward: (n, k, 6) where it would go from there.
        match: The last that it tried.
    """

    pose: Tensor
    cost: Tensor
    onward: Tensor
    match: Match


Solver = Callable[[Likelihood, Scene, Hypotheses, Bounds, Sequence[bool], Stage], Refined]


def by_levenberg_marquardt(
    likelihood: Likelihood,
    scene: Scene,
    hypotheses: Hypotheses,
    bounds: Bounds,
    free: Sequence[bool],
    stage: Stage,
) -> Refined:
    """Evaluate the likelihood and its slopes once for each of the stage's steps."""
    start = hypotheses.pose.clamp(*bounds)
    match = likelihood.lay(scene, hypotheses.at(start), free, stage.tails)

    def linearize(pose: Tensor) -> Linearization:
        nonlocal match
        match = likelihood.moved(match.around, pose)
        return likelihood.linearize(match)

    first, boost = likelihood.linearize(match), stage.boost
    ends = descend(linearize, start, first, trials=stage.steps - 1, bounds=bounds, boost=boost)
    return Refined(*ends, match)


def by_simplex(
    likelihood: Likelihood,
    scene: Scene,
    hypotheses: Hypotheses,
    bounds: Bounds,
    free: Sequence[bool],
    stage: Stage,
) -> Refined:
    """The paper's downhill simplex, which takes no slopes but waits for the device."""
    rows = hypotheses.chart.shape
    low, high = (end.expand(*rows, 6).flatten(0, 1)[:, None] for end in bounds)
    start = hypotheses.pose.flatten(0, 1).clamp(low[:, 0], high[:, 0])
    count = 6 if free[5] else 5

    def whole(x: Tensor) -> Tensor:
        return torch.cat([x, start[:, None, count:].expand(-1, x.shape[1], -1)], dim=2)

    def costs(x: Tensor) -> Tensor:
        """(n k, m) from (n k, m, count), rising beyond the bounds."""
        inside = whole(x).clamp(low, high)
        chart = hypotheses.chart.repeat_interleave(x.shape[1], dim=1)
        match = likelihood.lay(scene, Hypotheses.of(inside.view(rows[0], -1, 6), chart))
        beyond = (whole(x) - inside).square().sum(dim=2)
        return beyond - likelihood.log_likelihood(match).view_as(beyond)

    pixels = _EDGE_CELLS * likelihood.level.cell
    edges = constants.like(start, pixels, pixels, *[_EDGE_DEGREES] * 3, _EDGE_SCALE)[:count]
    x = simplex(
        costs, start[:, :count], edges, steps=_MOVES_PER_STEP * stage.steps, tolerance=_SHRINKAGE
    ).x
    pose = whole(x[:, None]).clamp(low, high).view(*rows, 6)
    match = likelihood.lay(scene, hypotheses.at(pose))
    return Refined(pose, -likelihood.log_likelihood(match), pose, match)


SOLVERS: dict[str, Solver] = {"lm": by_levenberg_marquardt, "simplex": by_simplex}
