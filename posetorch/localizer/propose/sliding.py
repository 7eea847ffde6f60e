"""Correlating planes with many kernels, in tiles of the frequency domain."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants

_TILES = range(24, 257, 8)  # The sides on offer. Each one used keeps its own spectra.
_TRANSFORM = (
    600  # A plane's forward transform, for each frequency, in the inverse's multiplications.
)
_CACHED = 2**21  # The products that stay in a CPU's cache.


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


def _spectra(planes: Tensor, tile: int) -> Tensor:
    """(frequencies, m, C, 2) of `planes` (m, C, h, w), column by column."""
    spectra = torch.fft.rfft2(planes, (tile, tile)).permute(3, 2, 0, 1)
    return torch.view_as_real(spectra.contiguous()).flatten(0, 1)


@cache
def _tiling(size: tuple[int, int], reach: int, forward: float) -> tuple[int, int]:
    """The side of a tile, and of the places that it keeps, that take the least work.

    `forward` is each kernel's share of the work on a frequency before the inverse transform.
    """
    options = []
    for tile in _TILES:
        # A lone tile wraps round into its own margin.
        alone = max(*size, reach + 1) + reach <= tile
        if (step := max(size) if alone else tile - 2 * reach) > 0:
            count = math.prod(-(-side // step) for side in size)
            options.append(
                (count * (2 * step * tile**2 + step**2 * tile + forward * tile**2), tile, step)
            )
    return min(options)[1:]


class Slider:
    """Slides `kernels` (R, C, side, side) over planes.

    The inverse transform is two matrix products. They compute only the places that a tile
    keeps, leave each place's R responses side by side, and use no complex numbers, for
    which `torch.compile` writes no code.
    """

    def __init__(self, kernels: Tensor) -> None:
        self.kernels, self.reach = kernels, kernels.shape[-1] // 2
        self._held: dict[tuple[int, int], Tensor] = {}

    def _multipliers(self, tile: int, rank: int) -> Tensor:
        """(frequencies, 2, 2 C, rank): for each part of the product with their conjugates."""
        if (tile, rank) not in self._held:
            real, imaginary = _spectra(self.kernels[:rank], tile).unbind(dim=-1)
            pairs = ((real, imaginary), (-imaginary, real))
            parts = [torch.stack(pair, dim=-1).flatten(2).mT for pair in pairs]
            self._held[tile, rank] = torch.stack(parts, dim=1).contiguous()
        return self._held[tile, rank]

    def __call__(self, planes: Tensor, rank: int | None = None) -> Tensor:
        """(n, h, w, rank) for the first `rank` kernels, with 0 beyond the `planes` (n, C, h, w)."""
        (height, width), rank = planes.shape[2:], len(self.kernels[:rank])
        tile, step = _tiling((height, width), self.reach, planes.shape[1] * (4 + _TRANSFORM / rank))
        ends = [tile - self.reach - step + -side % step for side in (width, height)]
        wide = functional.pad(planes, (self.reach, ends[0], self.reach, ends[1]))
        tiles = wide.unfold(2, tile, step).unfold(3, tile, step).permute(0, 2, 3, 1, 4, 5)
        down = constants.constant(planes, _inverse_down, tile, step).expand(tile // 2 + 1, -1, -1)
        across = constants.constant(planes, _inverse_across, tile, step)
        listed = tiles.flatten(0, 2)
        some = max(1, _CACHED // (rank * tile**2)) if planes.is_cpu else len(listed)
        pieces = []
        for run in listed.split(some):
            spectra = _spectra(run, tile).flatten(2)
            products = (spectra[:, None] @ self._multipliers(tile, rank)).view(
                len(down), 2 * tile, -1
            )
            values = across @ (down @ products).view(tile + 2, -1)
            pieces.append(values.view(step, step, -1, rank).permute(2, 1, 0, 3))
        whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        whole = whole.unflatten(0, tiles.shape[:3]).transpose(2, 3)
        return whole.flatten(3, 4).flatten(1, 2)[:, :height, :width]
