"""The paper's global search: the Gaussian's likelihood on a grid of all five parameters."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.localizer.charts import Charts
from posetorch.localizer.gaussian import Level
from posetorch.localizer.maps import Guesses, Maps
from posetorch.localizer.planes import Extractor
from posetorch.localizer.sampling import Sample
from posetorch.search.grid import grid_search

_ANGLE_STEP = 12.0


def _nodes(low: float, high: float, step: float, like: Tensor) -> Tensor:
    """The middles of equal parts of a range, each at most `step` long."""
    count = max(1, math.ceil((high - low) / step))
    return (low + (torch.arange(count) + 0.5) * ((high - low) / count)).to(like)


def search_grid(
    extractor: Extractor,
    level: Level,
    charts: Charts,
    maps: Maps,
    window: tuple[float, float, float, float],
    rolls: tuple[float, float],
    scales: list[float],
) -> Guesses:
    """Each frame's best node, with x and y from `window`'s first pair to its second."""
    like, density = maps.atlas, level.density
    low, high = charts.low[0].clamp_min(-360).tolist(), charts.high[0].tolist()
    axes = [_nodes(a, min(b, a + 360), _ANGLE_STEP, like) for a, b in zip(low, high, strict=True)]
    tilts = torch.cartesian_prod(*axes)
    design = level.basis(tilts, torch.zeros_like(tilts[:, 0]).long())[:, 0]
    middle = density.mean(design).mean(dim=0)  # Keeps the expanded square accurate.
    mean = density.decorrelate(density.mean(design) - middle)
    variance = density.spread(design).expand_as(mean)
    # Depth counts only if some was measured.
    used = 1 - extractor.each("sensed", like) * ~maps.atlas[:, -1].any()
    precision = used / variance
    fixed = (mean.square() * precision + used * variance.log()).sum(dim=(1, 2))

    def guesses(nodes: Tensor) -> Guesses:
        """From (n, m, 4): x, y, roll and the scale's number."""
        scale = like.new_tensor(scales).log()[nodes[..., 3:].long()]
        pose = torch.cat([functional.pad(nodes[..., :3], (0, 2)), scale], dim=-1)
        layer = nodes[..., 3].long() * (len(maps.layers) > 1)
        return Guesses(pose, torch.zeros_like(layer), layer)

    def costs(nodes: Tensor) -> Tensor:
        """(n, m, tilts) twice the negative log-likelihood, with the square expanded."""
        seen = Sample(extractor, maps, guesses(nodes), level.grid).features
        seen = density.decorrelate(seen - middle).flatten(2)
        cross = seen @ (mean * precision).flatten(1).T
        return seen.square() @ precision.flatten(1).T - 2 * cross + fixed

    axes = [
        _nodes(window[0], window[2], level.cell, like),
        _nodes(window[1], window[3], level.cell, like),
        _nodes(*rolls, _ANGLE_STEP, like),
        torch.arange(len(scales)).to(like),
    ]
    budget = 2**20 if like.device.type == "cpu" else 2**28
    best = grid_search(
        lambda nodes: costs(nodes.expand(len(like), -1, -1)).amin(dim=2),
        axes,
        chunk=max(1, budget // (len(like) * mean[0].numel())),
    ).x[:, None]
    found = guesses(best)
    found.pose[..., 3:5] = tilts[costs(best).argmin(dim=2)]
    return found
