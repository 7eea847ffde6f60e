"""The slope of sensor depth, which does not change with the part's distance."""

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.features import filters

_FAR = 1e6  # mm: where nothing was measured, the surface is taken to fall away to here.
_SURROUNDED = 0.5  # A hole with more of its 3 x 3 block measured is a dropout, not an outline.
_CLIFF = 8.0  # The slope that the end of the measured depth counts as, before it saturates.
_UNBROKEN = 0.6  # Of its usual density, the share from which depth counts as unbroken.


def bounded_steps(both: Tensor, jump: float) -> list[Tensor]:
    """The mm across and down each pixel (n, 1, H, W), but at most `jump`.

    So an outline looks the same before any wall, and before none. Within the bound the
    steps are linear in depth, so a sensor's noise averages out and biases nothing.

    Args:
        both: (n, 2, H, W) 1 where depth was measured; and the depth, or 0.
    """
    depth = both[:, 1:]
    share, total = filters.box_blur(both).split(1, dim=1)
    patched = (total / share).where(share > _SURROUNDED, constants.like(both, _FAR))
    return [
        steps.clamp_(-jump, jump) for steps in filters.differences(depth.where(depth > 0, patched))
    ]


def saturated(both: Tensor, unit: float) -> Tensor:
    """(n, 2, h, w) the steps of `both` after resizing, in `unit`s, with a length under 1."""
    share, total = both.split(1, dim=1)
    sums = [part.sum(dim=(2, 3), keepdim=True) for part in (share.square(), share)]
    unbroken = (share / (_UNBROKEN * sums[0] / sums[1]).nan_to_num(1)).clamp_max(1)
    holed = (total / share).where(share > 1e-3, torch.nan)
    rises = torch.cat(filters.differences(holed), dim=1).nan_to_num(0)
    slopes = rises / unit - _CLIFF * torch.cat(filters.differences(unbroken), dim=1)
    return slopes * (1 + slopes.square().sum(dim=1, keepdim=True)).rsqrt()
