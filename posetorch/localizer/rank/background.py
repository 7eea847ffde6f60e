"""The density of a cell that shows anything in the frame but the part."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.features.pyramid import Atlas
from posetorch.localizer.features.planes import Plane
from posetorch.localizer.tuning import Ranking

_RAREST = -60.0  # The least log density, which also keeps clear of slow denormal numbers.


def _scattered(count: int, rows: int, columns: int) -> Tensor:
    """(2, count) the rows and columns of samples that cover a layer evenly."""
    index = torch.arange(count, dtype=torch.float64) + 0.5
    return torch.stack([index / count * rows, index * (5**0.5 - 1) / 2 % 1 * columns]).long()


def _groups(planes: Sequence[Plane]) -> Tensor:
    """(G, C) the planes that are modelled together: the colours, then each direction."""
    groups = [[0.0] * len(planes)]
    for index, plane in enumerate(planes):
        is_color = not (plane.spin or plane.sensed)
        if not is_color and plane.spin >= 0:
            groups.append([0.0] * len(planes))
        groups[0 if is_color else -1][index] = 1
    return torch.tensor(groups).float()


class Background:
    """For each frame, a mixture of normal densities for each group of planes.

    Colours follow a kernel density of the frame's own, so that a common colour says
    little and a rare one much. Edges and depth are either calm or cluttered.
    """

    def __init__(self, planes: Sequence[Plane], tuning: Ranking, like: Tensor) -> None:
        groups, count = _groups(planes), tuning.swatches
        others = len(groups) - 1
        # The normal densities: one for each swatch, a wide one for each group, the calm ones.
        components = torch.eye(len(groups))[
            :, [*[0] * count, *range(others + 1), *range(1, others + 1)]
        ]
        members = components.T @ groups
        variances = torch.full_like(members, tuning.calm_variance)
        variances[:count] = tuning.bandwidth
        variances[count : count + others + 1] = torch.tensor([p.clutter**2 for p in planes])
        shares = [(1 - tuning.unsampled) / count] * count + [tuning.unsampled]
        shares += [1 - tuning.calm_share] * others + [tuning.calm_share] * others
        mixes = torch.cat(
            [torch.eye(count), torch.full((1, count), 1 / count), torch.zeros(2 * others, count)]
        )
        bias = torch.tensor(shares).log() - (members * variances.log()).sum(dim=1) / 2
        self.groups, self.components, self.mixes = (
            groups.to(like),
            components.to(like),
            mixes.to(like),
        )
        self.precisions, self.bias = (members / variances).to(like), bias.to(like)[:, None]
        self.means = self.groups / self.groups.sum(dim=1, keepdim=True).clamp_min(1)
        self.halves = self.precisions / -2

    def swatches(self, atlas: Atlas) -> Tensor:
        """(n, S, C) features from all over each frame."""
        layer = atlas.layer(len(atlas.rasters) // 2)
        rows, columns = constants.constant(layer, _scattered, self.mixes.shape[1], *layer.shape[2:])
        return layer[:, : self.groups.shape[1], rows, columns].mT

    def terms(self, atlas: Atlas) -> Tensor:
        """(n, 1, K, 2 C + 1): each log density is linear in the features, their squares and 1."""
        means = self.mixes.expand(len(atlas.samples), -1, -1) @ self.swatches(atlas)
        pulls = means * self.precisions
        bias = self.bias.sub((means * pulls).sum(dim=2, keepdim=True), alpha=0.5)
        return torch.cat([pulls, self.halves.expand_as(pulls), bias], dim=2)[:, None]

    def log_density(self, terms: Tensor, features: Tensor, seen: Tensor) -> Tensor:
        """(n, k, M) for `features` (n, k, C, M), less each plane's constant, log 2 pi over 2."""
        one = constants.like(features, 1.0).expand_as(features[..., :1, :])
        logs = terms @ torch.cat([features, features.square(), one], dim=-2)
        logs = (self.components @ logs.clamp_min_(_RAREST).exp_()).log()
        return (logs * (self.means @ seen)).sum(dim=-2)

    def usual(self, atlas: Atlas) -> Tensor:
        """(n,) the log density of a cell, on average over each frame."""
        features = self.swatches(atlas).mT[:, None]
        logs = self.log_density(self.terms(atlas), features, torch.ones_like(features))
        return logs.mean(dim=(1, 2)) - features.shape[2] * math.log(math.tau) / 2
