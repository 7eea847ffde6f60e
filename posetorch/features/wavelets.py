"""The low-pass coefficients of Johnston's wavelet transform."""

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core.errors import InputError

# The first half of each of Johnston's symmetric filters, outermost tap first.
_HALVES = {
    8: (0.00938715, -0.07065183, 0.06942827, 0.4899808),
    12: (-0.003809699, 0.01885659, -0.002710326, -0.08469594, 0.08846992, 0.4843894),
}
FLOOR = 1 / 255  # The filters undershoot at edges, where the logarithm would fail.


def check_wavelet(cell: float, taps: int) -> None:
    """Raise unless there is such a transform."""
    if cell < 1 or cell != 2 ** (int(cell).bit_length() - 1):
        raise InputError(f"cell: a wavelet's cell is a power of 2, got {cell}")
    if taps not in _HALVES:
        raise InputError(f"taps: expected one of {list(_HALVES)}, got {taps!r}")


def low_pass(images: Tensor, cell: int = 8, taps: int = 8) -> Tensor:
    """(N, C, H // cell, W // cell) from floats (N, C, H, W), with unit gain.

    Cell i is centred on pixel cell * i + (cell - 1) / 2. The border is repeated.
    """
    check_wavelet(cell, taps)
    if images.ndim != 4 or min(images.shape[2:]) < cell:
        raise InputError(
            f"images: expected (N, C, H, W) of at least {cell} x {cell} pixels,"
            f" got {tuple(images.shape)}"
        )
    half = _HALVES[taps]
    weights = [tap / (2 * sum(half)) for tap in (*half, *reversed(half))]
    for _ in range(int(cell).bit_length() - 1):
        images = functional.pad(images, (taps // 2 - 1,) * 4, mode="replicate")
        for axis in (2, 3):
            first, *rest = images.unfold(axis, taps, 2).unbind(dim=-1)
            images = first * weights[0]
            for shifted, weight in zip(rest, weights[1:], strict=True):
                images = images.add(shifted, alpha=weight)
    return images


def wavelet_features(images: Tensor, cell: int = 8, taps: int = 8) -> Tensor:
    """Pösl's features (section 2.1): the logarithm of `low_pass`."""
    if not images.is_floating_point():
        images = images / torch.iinfo(images.dtype).max
    return low_pass(images, cell, taps).clamp_min(FLOOR).log()
