"""Moving a depth map onto its colour image, where their edges show that it lies aside."""

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants

_ROWS = 240  # A larger window is subsampled to about this many.
_REACH = 16  # Samples each way: 32 pixels of a 640 x 480 frame.
_FILLED = 7  # Samples across the shadows that a sensor leaves beside a nearer surface.
_COLOR_STEP, _DEPTH_STEP = 0.1, 0.015  # An edge is half sure at these shares of white, and of z.
_CLEAR = 4.2  # Deviations by which a shift must stand out: the best of chance reaches 3.5.
_GAIN = 1.5  # And it must match this many times better than any within:
_SLIGHT = 2  # samples, which refining against the mesh bridges by itself.


def _edges(planes: Tensor, step: Tensor | float) -> Tensor:
    """(n, 2, h, w) at most of length 1, and turned by twice each edge's angle."""
    across = (planes[..., 1:-1, 2:] - planes[..., 1:-1, :-2]) / step
    down = (planes[..., 2:, 1:-1] - planes[..., :-2, 1:-1]) / step
    xx, yy, xy = ((a * b).mean(dim=1) for a, b in ((across, across), (down, down), (across, down)))
    return torch.stack([xx - yy, 2 * xy], dim=1) / (xx + yy + 1)[:, None]


def _shifts() -> Tensor:
    """(2, S) down and across."""
    return torch.cartesian_prod(*[torch.arange(-_REACH, _REACH + 1)] * 2).T


def aligned(images: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
    """`depth` (n, H, W), 0 where unknown, moved onto float `images`; and how far (n,)."""
    stride = max(1, min(depth.shape[1:]) // _ROWS)
    z = depth[:, None, ::stride, ::stride]
    if min(z.shape[2:]) < 4 * _REACH:
        return depth, depth.new_zeros(len(depth))
    columns = functional.max_pool2d(z, (_FILLED, 1), 1, (_FILLED // 2, 0))
    z = z.where(z > 0, functional.max_pool2d(columns, (1, _FILLED), 1, (0, _FILLED // 2)))
    steps = _edges(z.where(z > 0, torch.nan), _DEPTH_STEP * z[..., 1:-1, 1:-1]).nan_to_num()
    both = torch.cat([_edges(images[..., ::stride, ::stride], _COLOR_STEP), steps], dim=1)
    ours, theirs = torch.fft.rfft2(both, z.shape[2:]).split(2, dim=1)
    shifts = constants.constant(z, _shifts)
    spectrum = (ours * theirs.conj()).sum(dim=1)
    spectrum = spectrum * (spectrum.abs() + 1e-6).rsqrt()  # Half whitened, for a narrow peak.
    matches = torch.fft.irfft2(spectrum, z.shape[2:])[:, *shifts]
    best, index = matches.max(dim=1)
    slight = (matches * (shifts.abs().amax(dim=0) <= _SLIGHT)).amax(dim=1)
    clear = (best > matches.mean(dim=1) + _CLEAR * matches.std(dim=1)) & (best > _GAIN * slight)
    moves = shifts[:, index] * (stride * clear)
    for axis, move in enumerate(moves, start=1):
        source = constants.constant(z, torch.arange, depth.shape[axis]) - move[:, None]
        within = source.clamp(0, depth.shape[axis] - 1).unsqueeze(3 - axis)
        depth = depth.take_along_dim(within, dim=axis) * (within == source.unsqueeze(3 - axis))
    return depth, moves.to(z).norm(dim=0)
