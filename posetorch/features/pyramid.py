"""Planes at several resolutions, and reading them on a grid that a pose has placed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.features import filters


@dataclass(frozen=True)
class Raster:
    """Where the samples of some planes lie in their frame.

    Attributes:
        shape: Their rows and columns.
        origin: The x and y of the first, in pixels.
        step: The pixels between them, in x and in y.
    """

    shape: tuple[int, int]
    origin: tuple[float, float]
    step: tuple[float, float]


Layer = tuple[Tensor, Raster]


def octaves(
    finest: Tensor, origin: tuple[float, float], step: tuple[float, float], count: int, blur: float
) -> list[Layer]:
    """`count` layers that end with `finest` (n, C, h, w), each half as fine as the next.

    `blur` is the sigma, in samples, that a layer gets before it is halved.
    """
    layers: list[Layer] = []
    for level in range(count):
        planes = filters.gaussian_blur(layers[0][0], blur, stride=2) if level else finest
        apart = (step[0] * 2**level, step[1] * 2**level)
        layers.insert(0, (planes, Raster((planes.shape[2], planes.shape[3]), origin, apart)))
    return layers


def _tops(rasters: Sequence[Raster]) -> list[int]:
    return [0, *accumulate(raster.shape[0] for raster in rasters)]


def _coordinates(rasters: tuple[Raster, ...]) -> Tensor:
    """(layers, 2, 6) for x and y: a gain, an affine shift of three, the least and the most.

    They take a pixel to `grid_sample`'s coordinates, and keep it within its own layer.
    """
    *tops, height = _tops(rasters)
    sides, rows = (max(raster.shape[1] for raster in rasters), height), []
    for raster, top in zip(rasters, tops, strict=True):
        axes = zip(raster.origin, raster.step, raster.shape[::-1], (0, top), sides, strict=True)
        for origin, step, count, start, side in axes:
            gain, first = 2 / (step * side), (2 * start + 1) / side - 1
            rows.append((gain, 0, 0, first - gain * origin, first, first + 2 * (count - 1) / side))
    return torch.tensor(rows, dtype=torch.float64).view(-1, 2, 6)


class Atlas(NamedTuple):
    """Layers of n frames one below another, so that one read serves poses of any scale.

    Attributes:
        samples: (n, C, H, W).
    """

    samples: Tensor
    rasters: tuple[Raster, ...]

    @classmethod
    def of(cls, layers: Sequence[Layer]) -> "Atlas":
        """Pack the `layers`."""
        first, rasters = layers[0][0], tuple(raster for _, raster in layers)
        if len(layers) == 1:
            return cls(first, rasters)
        size = (_tops(rasters)[-1], max(raster.shape[1] for raster in rasters))
        atlas = cls(first.new_zeros(len(first), *size, first.shape[1]).movedim(3, 1), rasters)
        for index, (planes, _) in enumerate(layers):
            atlas.layer(index).copy_(planes)
        return atlas

    def layer(self, index: int) -> Tensor:
        """(n, C, h, w) one layer's own samples."""
        top, (rows, columns) = _tops(self.rasters)[index], self.rasters[index].shape
        return self.samples[:, :, top : top + rows, :columns]

    def read(self, affine: Tensor, points: Tensor, layer: Tensor | None = None) -> Tensor:
        """Interpolate linearly, repeating the border; gives (n, ..., C, M).

        Args:
            affine: (n, ..., 2, 3) from the points to pixels.
            points: (3, M) homogeneous.
            layer: int64 that broadcasts to (n, ...), if there are several.
        """
        table = constants.constant(affine, _coordinates, self.rasters)
        gain, shift, low, high = (table if layer is None else table[layer]).split([1, 3, 1, 1], -1)
        grid = shift.addcmul(affine, gain) @ points
        grid = grid if layer is None else grid.clamp(low, high)
        # A lone frame is repeated for each pose, since a CPU's threads share out frames.
        count = affine.shape[:-2].numel() if len(affine) == 1 else len(affine)
        values = functional.grid_sample(
            self.samples.expand(count, -1, -1, -1),
            grid.view(count, -1, *grid.shape[-2:]).mT,
            padding_mode="border",
            align_corners=False,
        )
        return values.transpose(1, 2).view(*affine.shape[:-2], -1, points.shape[1])


def homogeneous(points: Tensor) -> Tensor:
    """(3, M) from (2, M)."""
    return functional.pad(points, (0, 0, 0, 1), value=1.0)
