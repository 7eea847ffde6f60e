"""Correlating planes with many kernels, in tiles of the frequency domain."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants

_Size = tuple[int, int]

# The rows and columns on offer: square, or as wide as a frame. Each one used keeps its own spectra.
_TILES = [
    (4 * math.ceil(side * tall / 4), side) for side in range(24, 257, 8) for tall in (0.75, 1)
]
_TRANSFORM = 600  # A plane's forward transform at one frequency, in the inverse's multiplications.
_CACHED = 2**21  # The products that stay in a CPU's cache.
_BLAS = 400  # Under this many multiplications each, torch's CPU takes a batch of products slowly.


def _inverse_down(tile: int, kept: int) -> Tensor:
    """(2 kept, 2 tile): the first rows of an inverse DFT, on real and imaginary parts."""
    angles = (
        torch.arange(kept, dtype=torch.float64)[:, None] * torch.arange(tile) * (math.tau / tile)
    )
    cos, sin = angles.cos() / tile, angles.sin() / tile
    return torch.cat([torch.stack(pair, dim=2).flatten(1) for pair in ((cos, -sin), (sin, cos))])


def _inverse_across(tile: int, kept: int) -> Tensor:
    """(kept, tile + 2): the same from half a spectrum to real values."""
    matrix = 2 * _inverse_down(tile, kept)[:kept, : tile + 2]
    matrix[:, :2] /= 2
    matrix[:, -2:] /= 2
    return matrix


def _spectra(planes: Tensor, tile: _Size) -> Tensor:
    """(frequencies, m, C, 2) of `planes` (m, C, h, w), column by column."""
    spectra = torch.fft.rfft2(planes, tile).permute(3, 2, 0, 1)
    return torch.view_as_real(spectra.contiguous()).flatten(0, 1)


def _step(side: int, tile: int, reach: int) -> int:
    """The places that a `tile` keeps along a `side`. A lone one wraps round into its own margin."""
    if max(side, reach + 1) + reach <= tile:
        return side
    return math.ceil(side / math.ceil(side / (tile - 2 * reach))) if tile > 2 * reach else 0


@cache
def _tiling(size: _Size, reach: int, forward: float) -> tuple[_Size, _Size]:
    """The size of a tile, and of the places that it keeps, that take the least work.

    `forward` is each kernel's share of the work on a frequency before the inverse transform.
    """
    options = []
    for tile in _TILES:
        rows, columns = (_step(side, own, reach) for side, own in zip(size, tile, strict=True))
        if rows and columns:
            count = math.ceil(size[0] / rows) * math.ceil(size[1] / columns)
            each = tile[1] * ((2 * rows + forward) * tile[0] + rows * columns)
            options.append((count * each, tile, (rows, columns)))
    return min(options)[1:]


class Slider:
    """Slides `kernels` (R, C, side, side) over planes.

    The inverse transform is two matrix products. They compute only the places that a tile
    keeps, leave each place's R responses side by side, and use no complex numbers, for
    which `torch.compile` writes no code.
    """

    def __init__(self, kernels: Tensor) -> None:
        self.kernels, self.reach = kernels, kernels.shape[-1] // 2
        self._held: dict[tuple[_Size, int], Tensor] = {}

    def _products(self, planes: Tensor, tile: _Size, rank: int) -> Tensor:
        """(frequencies, 2 m, rank): the real parts of their cross spectra, then the imaginary."""
        if (tile, rank) not in self._held:
            self._held[tile, rank] = _spectra(self.kernels[:rank], tile).flatten(2).mT.contiguous()
        spectra = _spectra(planes, tile)
        parts = [spectra, spectra.flip(3) * constants.like(planes, 1, -1)]
        each = spectra[0].numel() * rank
        parts += [spectra] * (math.ceil(_BLAS / each) - 2 if planes.is_cpu else 0)
        return (torch.cat(parts, dim=1).flatten(2) @ self._held[tile, rank])[:, : 2 * len(planes)]

    def __call__(self, planes: Tensor, rank: int | None = None) -> Tensor:
        """(n, h, w, rank) for the first `rank` kernels, with 0 beyond the `planes` (n, C, h, w)."""
        (height, width), rank = planes.shape[2:], len(self.kernels[:rank])
        tile, step = _tiling((height, width), self.reach, planes.shape[1] * (4 + _TRANSFORM / rank))
        below, right = (
            own - self.reach - kept + -side % kept
            for own, kept, side in zip(tile, step, (height, width), strict=True)
        )
        wide = functional.pad(planes, (self.reach, right, self.reach, below))
        tiles = (
            wide.unfold(2, tile[0], step[0]).unfold(3, tile[1], step[1]).permute(0, 2, 3, 1, 4, 5)
        )
        down = constants.constant(planes, _inverse_down, tile[0], step[0])
        down = down.expand(tile[1] // 2 + 1, -1, -1)
        across = constants.constant(planes, _inverse_across, tile[1], step[1])
        listed = tiles.flatten(0, 2)
        some = max(1, _CACHED // (rank * math.prod(tile))) if planes.is_cpu else len(listed)
        pieces = []
        for run in listed.split(some):
            products = self._products(run, tile, rank).reshape(len(down), 2 * tile[0], -1)
            values = across @ (down @ products).view(tile[1] + 2, -1)
            pieces.append(values.view(step[1], step[0], -1, rank).permute(2, 1, 0, 3))
        whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        whole = whole.unflatten(0, tiles.shape[:3]).transpose(2, 3)
        return whole.flatten(3, 4).flatten(1, 2)[:, :height, :width]
