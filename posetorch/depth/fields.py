"""Small filters on planes (N, C, H, W), which both ways of finding displacement share."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants

_ROUGH = 0.05  # The squared pixels by which a field strays from its local mean at an edge.


def padded(planes: Tensor, reach: int) -> Tensor:
    """With the border repeated `reach` times."""
    return functional.pad(planes, (reach,) * 4, mode="replicate")


def around(planes: Tensor, jump: int) -> list[Tensor]:
    """The values `jump` pixels above, below, to the left and to the right."""
    (height, width), wide = planes.shape[2:], padded(planes, jump)
    corners = ((0, jump), (2 * jump, jump), (jump, 0), (jump, 2 * jump))
    return [wide[..., y : y + height, x : x + width] for y, x in corners]


def box_sums(planes: Tensor, side: int) -> Tensor:
    """The sum over 3 x 3 or 5 x 5."""
    sums = padded(planes, side // 2)
    for axis in (2, 3):
        n = planes.shape[axis]
        runs = sums.narrow(axis, 0, n + side - 3) + sums.narrow(axis, 1, n + side - 3)
        if side == 5:
            runs = runs.narrow(axis, 0, n) + runs.narrow(axis, 2, n)
        sums = runs.add_(sums.narrow(axis, side - 1, n))
    return sums


def window(planes: Tensor) -> Tensor:
    """The mean over 5 x 5."""
    return box_sums(planes, 5).mul_(1 / 25)


def median(planes: Tensor) -> Tensor:
    """The median of 5 down the columns, then along the rows."""
    planes = padded(planes, 2)
    for axis in (2, 3):
        a, b, c, d, e = planes.unfold(axis, 5, 1).unbind(dim=-1)
        low, high = (a.minimum(b).maximum(c.minimum(d)), a.maximum(b).minimum(c.maximum(d)))
        planes = e.clamp(low.minimum(high), low.maximum(high))
    return planes


def smoothed(d: Tensor) -> tuple[Tensor, Tensor]:
    """The field `d` averaged where it is smooth, and that smoothness (N, 1, H, W) from 0 to 1."""
    change = window(d).sub_(d)
    squares = reduce(torch.add, (change * change).split(1, dim=1))
    smoothness = box_sums(squares, 5).mul_(1 / (25 * _ROUGH)).add_(1).reciprocal_()
    return d.addcmul(change, smoothness), smoothness


def linear(images: Tensor, pixels: Tensor, size: Sequence[int]) -> Tensor:
    """`images` at `pixels` (N, 2, h, w) of a frame of `size` that they span."""
    gain = constants.like(images, *(2 / side for side in size[::-1]))[:, None, None]
    grid = (pixels * gain).add_(gain / 2 - 1).movedim(1, -1)
    return functional.grid_sample(images, grid, "bilinear", "border", align_corners=False)


def inside(pixels: Tensor) -> Tensor:
    """(N, 1, H, W) 1 where `pixels` (N, 2, H, W) lie within a frame of their own size, else 0."""
    half = constants.like(pixels, *((side / 2,) for side in pixels.shape[:1:-1]))[..., None]
    x, y = (half - (pixels + (0.5 - half)).abs_()).split(1, dim=1)
    return x.minimum(y).ceil_().clamp_(0, 1)
