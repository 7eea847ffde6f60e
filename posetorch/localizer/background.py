"""The density of a cell that shows anything in the frame but the part."""

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.localizer.maps import Maps
from posetorch.localizer.planes import Extractor

# Variances are in units of each plane's noise.
_BANDWIDTH = 2.5  # The variance about each swatch of the frame's colours.
_UNSAMPLED = 0.1  # The share of colours that are like no swatch.
_CALM = 4.0  # The variance of edges and depth where nothing is.
_SWATCHES = 48
_RAREST = -60.0  # The least log density, which also keeps clear of slow denormal numbers.


def _scattered(count: int) -> Tensor:
    """(count, 2) points that cover the square from -1 to 1 evenly."""
    index = torch.arange(count, dtype=torch.float64) + 0.5
    return 2 * torch.stack([index * (5**0.5 - 1) / 2 % 1, index / count], dim=1) - 1


def _groups(extractor: Extractor) -> Tensor:
    """(G, C) the planes that are modelled together: the colours, then each direction."""
    groups = [[0.0] * len(extractor.planes)]
    for index, plane in enumerate(extractor.planes):
        is_color = not (plane.spin or plane.sensed)
        if not is_color and plane.spin >= 0:
            groups.append([0.0] * len(extractor.planes))
        groups[0 if is_color else -1][index] = 1
    return torch.tensor(groups)


def _components(extractor: Extractor) -> Tensor:
    """(G, K) the group of each normal density: the swatches, the wide, then the calm ones."""
    count = len(_groups(extractor))
    return torch.eye(count)[:, [*[0] * _SWATCHES, *range(count), *range(1, count)]]


class Background:
    """For each frame, a mixture of normal densities for each group of planes.

    Colours follow a kernel density of the frame's own, so that a common colour says
    little and a rare one much. Edges and depth are either calm or cluttered.
    """

    def __init__(self, extractor: Extractor, maps: Maps) -> None:
        layer = maps.layers[len(maps.layers) // 2]
        spots = constants.constant(layer, _scattered, _SWATCHES).expand(len(layer), 1, -1, -1)
        swatches = functional.grid_sample(layer, spots, align_corners=False)
        swatches = swatches[:, : len(extractor.planes), 0].mT
        self.groups = extractor.derived(layer, _groups)
        self.components = extractor.derived(layer, _components)
        others = self.groups[1:]

        spread, middle = torch.var_mean(swatches, dim=1, correction=0, keepdim=True)
        wide = extractor.each("clutter", layer).square().T + spread * self.groups[0]
        means = functional.pad(torch.cat([swatches, middle], dim=1), (0, 0, 0, 2 * len(others)))
        variances = torch.full_like(means, _CALM)
        variances[:, :_SWATCHES] = _BANDWIDTH
        variances[:, _SWATCHES : _SWATCHES + len(self.groups)] = wide

        calm = (swatches.square() @ others.T < 2 * _CALM).to(layer).mean(dim=1).clamp(0.5, 0.9)
        colors = constants.like(layer, *[(1 - _UNSAMPLED) / _SWATCHES] * _SWATCHES, _UNSAMPLED)
        shares = torch.cat([colors.expand(len(layer), -1), 1 - calm, calm], dim=1)

        # Each log density is linear in the features, their squares and 1.
        members = self.components.T @ self.groups
        precisions = members / variances
        bias = (means.square() * precisions + members * variances.log()).sum(dim=2)
        bias = shares.log().sub(bias, alpha=0.5)[..., None]
        self.terms = torch.cat([means * precisions, precisions / -2, bias], dim=2)[:, None]

    def log_density(self, features: Tensor, seen: Tensor) -> Tensor:
        """(..., n, h, M) for `features` (..., n, h, C, M), less the part's constant."""
        one = torch.ones_like(features[..., :1, :])
        logs = self.terms @ torch.cat([features, features.square(), one], dim=-2)
        logs = (self.components @ logs.clamp_min_(_RAREST).exp_()).log()
        return (logs * (self.groups @ seen).clamp_max(1)).sum(dim=-2)
