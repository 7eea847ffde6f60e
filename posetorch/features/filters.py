"""Linear filters on images."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core.constants import constant

_BAND = 2**18  # Pixels.
_SMALL = 96  # Up to this side, two matrix products blur faster than a convolution starts.


def pixel_grid(like: Tensor) -> Tensor:
    """(2, H, W) the x and y of each pixel of `like` (..., H, W)."""
    y, x = (torch.arange(n, device=like.device, dtype=like.dtype) for n in like.shape[-2:])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"))


def area_matrix(length: int, cells: int) -> Tensor:
    """(cells, length): each cell's mean over its share of the pixels."""
    edges = torch.linspace(0, length, cells + 1, dtype=torch.float64)[:, None]
    return (edges - torch.arange(length)).clamp(0, 1).diff(dim=0) * (cells / length)


def blur_matrix(length: int, sigma: float) -> Tensor:
    """(length, length) float64: a Gaussian blur whose rows sum to 1."""
    place = torch.arange(length, dtype=torch.float64)
    return (-((place[:, None] - place) / max(sigma, 1e-3)).square() / 2).softmax(dim=1)


def shrink(images: Tensor, size: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """Resize (..., H, W) to (..., *size) by area; uint8 comes out from 0 to 1."""
    (height, width), (rows, columns) = images.shape[-2:], size
    # Adding whole rows first reads the bytes once and converts only their sums.
    run = max(n for n in range(1, min(height // rows or 1, 128) + 1) if not height % n)
    as_bytes, runs = images.dtype == torch.uint8, images.unflatten(-2, (-1, run))
    if as_bytes and images.is_cpu and images.ndim > 2 and images.numel() > 2 * _BAND:
        step = max(1, 8 * _BAND // images[0].numel())
        narrow = torch.cat([_narrowed(some, columns, dtype) for some in runs.split(step)])
    else:
        sums = runs.sum(dim=-2, dtype=torch.int16 if as_bytes else dtype).to(dtype)
        narrow = sums @ constant(sums, area_matrix, width, columns).T
    down = constant(narrow, area_matrix, height // run, rows)
    return down / (255 * run if as_bytes else run) @ narrow


def _narrowed(runs: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    """(..., columns) the sums of `runs` (..., rows, W) of bytes, resized along W. For a CPU."""
    first, *others = runs.unbind(dim=-2)
    sums = first.to(torch.int16, memory_format=torch.contiguous_format)
    for other in others:  # `sum` would first make a wide copy of them all.
        sums += other
    # The matrix is mostly zeros, around a block that repeats.
    blocks = math.gcd(runs.shape[-1], columns, 4)
    pieces = sums.to(dtype).view(-1, runs.shape[-1] // blocks)
    block = constant(pieces, area_matrix, pieces.shape[1], columns // blocks)
    return (block @ pieces.T).T.reshape(*sums.shape[:-1], columns)


def _gaussian(sigma: float) -> Tensor:
    reach = math.ceil(2.5 * sigma)
    return (
        (torch.arange(-reach, reach + 1, dtype=torch.float64) / sigma).square().div(-2).softmax(0)
    )


def _blurring(length: int, sigma: float, stride: int) -> Tensor:
    """`gaussian_blur` along one axis, as a matrix."""
    taps = _gaussian(sigma)
    sources = torch.arange(0, length, stride)[:, None] + torch.arange(len(taps)) - len(taps) // 2
    matrix = taps.new_zeros(len(sources), length)
    return matrix.scatter_add_(1, sources.clamp(0, length - 1), taps.expand_as(sources))


def gaussian_blur(planes: Tensor, sigma: float, stride: int = 1) -> Tensor:
    """Blur (N, C, H, W), repeating the border, and keep pixels 0, stride, and so on."""
    if max(planes.shape[2:]) <= _SMALL:
        down, across = (constant(planes, _blurring, n, sigma, stride) for n in planes.shape[2:])
        return down @ (planes @ across.T)
    # A depthwise convolution is fast only with several channels side by side.
    several = planes.shape[1] >= 4
    taps = constant(planes, _gaussian, sigma)
    padded = functional.pad(planes, (len(taps) // 2,) * 4, mode="replicate")
    if planes.is_cpu and planes.shape[:2].numel() < 4:  # Sums are up to ten times quicker then.
        for axis in (2, 3):
            first, *shifted = padded.unfold(axis, len(taps), stride).unbind(dim=-1)
            padded = first * taps[0]
            for plane, tap in zip(shifted, taps[1:], strict=True):
                padded.addcmul_(plane, tap)
        return padded
    packed = (
        padded.contiguous(memory_format=torch.channels_last)
        if several
        else padded.flatten(0, 1)[None]
    )
    count = packed.shape[1]
    kernel = taps.expand(count, 1, -1)
    down = functional.conv2d(packed, kernel[..., None], stride=(stride, 1), groups=count)
    both = functional.conv2d(down, kernel[:, None], stride=(1, stride), groups=count)
    return both if several else both.view(*planes.shape[:2], *both.shape[2:])


def box_blur(planes: Tensor) -> Tensor:
    """The mean of each 3 x 3 block of (N, C, H, W), with 0 beyond the border."""
    if not planes.is_cpu:
        return functional.avg_pool2d(planes, 3, 1, 1)
    padded = functional.pad(planes, (1, 1, 1, 1))  # A CPU's pooling is ten times slower than sums.
    rows = (padded[..., :-2] + padded[..., 2:]).add_(padded[..., 1:-1])
    return (rows[..., :-2, :] + rows[..., 2:, :]).add_(rows[..., 1:-1, :]).mul_(1 / 9)


def by_bands(f: Callable[..., Tensor], reach: int, *planes: Tensor) -> Tensor:
    """`f(*planes)`, all (N, C, H, W), for an `f` that looks at most `reach` rows away.

    A CPU does it a band of rows at a time, so that what `f` makes stays in the cache.
    """
    count, _, height, width = planes[0].shape
    rows = max(_BAND // (count * width), 16 * reach)
    if rows >= height or not planes[0].is_cpu:
        return f(*planes)
    bands = []
    for start in range(0, height, rows):
        top = max(0, start - reach)
        band = f(*(plane[:, :, top : start + rows + reach] for plane in planes))
        bands.append(band[:, :, start - top : start - top + rows])
    return torch.cat(bands, dim=2)


def differences(planes: Tensor) -> tuple[Tensor, Tensor]:
    """Right minus left neighbour, and lower minus upper, of (N, C, H, W)."""
    padded = functional.pad(planes, (1, 1, 1, 1), mode="replicate")
    return (
        padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2],
        padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1],
    )


def resize(planes: Tensor, size: tuple[int, int]) -> Tensor:
    """Resample floats (N, C, H, W) to `size`, antialiased, in time linear in pixels."""
    if planes.shape[2:] == size:
        return planes
    return functional.interpolate(planes, size, mode="bilinear", antialias=True)
