"""The paper's global search: the Gaussian's likelihood on a grid of all five parameters."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.localizer.features import sampling
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.refine.likelihood import Likelihood
from posetorch.localizer.scene import Scene
from posetorch.search.grid import grid_search

_VALUES = {True: 2**20, False: 2**28}  # The most features held at once, on a CPU and elsewhere.
_ALL_ROLLS = (-180.0, 180.0)
_INSET = 0.25  # Radii: nearer to the border than this, little of the part would be seen.


def _nodes(low: float, high: float, step: float, like: Tensor) -> Tensor:
    """The middles of equal parts of a range, each at most `step` long."""
    count = max(1, math.ceil((high - low) / step))
    return (low + (torch.arange(count) + 0.5) * ((high - low) / count)).to(like)


def best_node(
    likelihood: Likelihood, scene: Scene, rolls: tuple[float, float] | None
) -> Hypotheses:
    """Each frame's likeliest node (n, 1)."""
    part, density, pyramid = likelihood.part, likelihood.density, scene.pyramid
    atlas, like, angle = pyramid.levels[0], likelihood.grid, part.tuning.proposing.grid_angle
    low, high = part.charts.low[0].clamp_min(-360).tolist(), part.charts.high[0].tolist()
    axes = [_nodes(a, min(b, a + 360), angle, like) for a, b in zip(low, high, strict=True)]
    tilts = torch.cartesian_prod(*axes)
    design = likelihood.level.basis(tilts)
    middle = density.mean(design).mean(dim=0)  # Keeps the expanded square accurate.
    mean = density.decorrelate(density.mean(design) - middle)
    variance = density.spread(design).expand_as(mean)
    fixed = (mean.square() / variance + variance.log()).sum(dim=(1, 2))
    pulls, precisions = (mean / variance).flatten(1).T, variance.reciprocal().flatten(1).T

    count, halves = len(atlas.samples), [(side - 1) / 2 for side in pyramid.size[::-1]]
    centres = like.new_tensor(halves).expand(count, 2)
    reaches = [half - _INSET * part.radius * pyramid.scales[0] for half in halves]
    if scene.boxes is not None:
        centres, reaches = scene.middles(), [scene.reach] * 2

    def poses(nodes: Tensor) -> Tensor:
        """(n, m, 6) from nodes (n or 1, m, 6), whose x and y are from the centres."""
        return nodes + functional.pad(centres, (0, 4))[:, None]

    def costs(pose: Tensor) -> Tensor:
        """(n, m, tilts) twice the negative log-likelihood, with the square expanded."""
        layer = pyramid.nearest(pose[..., 5])
        _, seen, _ = sampling.sample(likelihood.planes, atlas, pose, None, likelihood.grid, layer)
        seen = density.decorrelate(seen - middle).flatten(2)
        return seen.square() @ precisions - 2 * (seen @ pulls) + fixed

    axes = [_nodes(-reach, reach, likelihood.level.cell, like) for reach in reaches]
    axes += [_nodes(*(rolls or _ALL_ROLLS), angle, like), like.new_zeros(1), like.new_zeros(1)]
    axes += [like.new_tensor(pyramid.scales).log()]
    chunk = max(1, _VALUES[like.is_cpu] // (count * mean[0].numel()))
    pose = poses(
        grid_search(lambda x: costs(poses(x[None])).amin(dim=2), axes, chunk=chunk).x[:, None]
    )
    pose[..., 3:5] = tilts[costs(pose).argmin(dim=2)]
    chart = torch.zeros_like(pose[..., 0], dtype=torch.int64)
    return Hypotheses.of(pose, chart)
