"""What a graph that is compiled for CUDA has in place of the libraries' small linear algebra.

cuBLAS gives each small product a launch of its own, and a solve a dozen. Written as sums, the
products fuse with their neighbours.
"""

from functools import reduce
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_SHORT = 8  # Terms of a sum that is unrolled.
_FEW = 128  # Entries of a product that cannot keep a GPU busy, however long their sums are.
_UNKNOWNS = 16  # Of a system that fits one warp's registers.


def _product(left: Tensor, right: Tensor) -> Any:
    rows, terms, columns = *left.shape[-2:], right.shape[-1]
    if terms > _SHORT and rows * columns > _FEW:
        return NotImplemented
    return (left[..., None] * right[..., None, :, :]).sum(dim=-2).contiguous()


def _added_product(bias: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    product = _product(left, right)
    return product if product is NotImplemented else beta * bias + alpha * product


def _convolution(planes: Tensor, kernel: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """Of each plane by itself, along one axis."""
    stride, padding, dilation, transposed, _, groups = settings
    plain = bias is None and not (transposed or any(padding)) and set(dilation) == {1}
    if not plain or planes.ndim != 4 or len(kernel) != groups or kernel.shape[1:].count(1) != 2:
        return NotImplemented
    windows = planes.unfold(2, kernel.shape[2], stride[0]).unfold(3, kernel.shape[3], stride[-1])
    return _unrolled(windows.flatten(4), kernel.flatten(1)[:, None, None])


def _resized(planes: Tensor, size: list[int], align_corners: bool, *scales: Any) -> Any:
    """Bilinear and antialiased, one axis after the other."""
    if align_corners or any(scales):
        return NotImplemented
    for count in size:
        planes = planes.mT
        length, device = planes.shape[3], planes.device
        reach = max(length / count, 1)
        centres = (torch.arange(count, device=device)[:, None] + 0.5) * (length / count) - 0.5
        near = (centres - reach).ceil().long() + torch.arange(int(2 * reach) + 1, device=device)
        weights = (reach - (near - centres).abs()).relu() * ((near >= 0) & (near < length))
        weights = weights / weights.sum(dim=1, keepdim=True)
        planes = _unrolled(planes[..., near.clamp(0, length - 1)], weights.to(planes))
    return planes


def _unrolled(values: Tensor, weights: Tensor) -> Tensor:
    """Their products' sum along the last axis, term by term, which needs no kernel of its own."""
    terms = map(torch.mul, values.unbind(dim=-1), weights.unbind(dim=-1))
    return reduce(torch.add, terms).contiguous()


@triton.jit
def _eliminate(
    matrices: tl.tensor,
    sides: tl.tensor,
    out: tl.tensor,
    d: tl.constexpr,
    m: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """Gauss-Jordan with partial pivoting, on one system of d unknowns and m right-hand sides."""
    system = tl.program_id(0).to(tl.int64)
    row, column = tl.arange(0, size)[:, None], tl.arange(0, 2 * size)[None, :]
    right = (row < d) & (column >= d) & (column < d + m)
    place = (system * d + row) * m + column - d
    both = tl.load(matrices + (system * d + row) * d + column, (row < d) & (column < d), 0.0)
    both += tl.load(sides + place, right, 0.0)
    for k in range(d):
        factors = tl.sum(tl.where(column == k, both, 0.0), 1, keep_dims=True)
        best = tl.argmax(tl.where((row >= k) & (row < d), tl.abs(factors), -1.0), 0, keep_dims=True)
        pivot = tl.sum(tl.where(row == best, both, 0.0), 0, keep_dims=True)
        both = tl.where(row == best, tl.sum(tl.where(row == k, both, 0.0), 0, keep_dims=True), both)
        pivot /= tl.sum(tl.where(column == k, pivot, 0.0), 1, keep_dims=True)
        factors = tl.sum(tl.where(column == k, both, 0.0), 1, keep_dims=True)
        both = tl.where(row == k, pivot, both - factors * pivot)
    tl.store(out + place, both, right)


@torch.library.custom_op("posetorch::solve", mutates_args=())
def solve(matrix: Tensor, sides: Tensor) -> Tensor:
    """(..., d, m) in one launch, for `matrix` (..., d, d) and `sides` (..., d, m)."""
    (d, m), out = sides.shape[-2:], sides.new_empty(sides.shape)
    given = (matrix.contiguous(), sides.contiguous(), out, d, m, triton.next_power_of_2(max(d, m)))
    _eliminate[(sides.shape[:-2].numel(),)](*given, num_warps=1)
    return out


solve.register_fake(lambda _, sides: sides.new_empty(sides.shape))


def _solve_ex(matrix: Tensor, sides: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    if not left or sides.shape[:-1] != matrix.shape[:-1] or max(sides.shape[-2:]) > _UNKNOWNS:
        return NotImplemented
    none = matrix.new_zeros(matrix.shape[:-1], dtype=torch.int32)
    return solve(matrix, sides), matrix, none, none[..., 0]  # The factors go unread.


_aten = torch.ops.aten
DECOMPOSITIONS = {
    _aten.mm.default: _product,
    _aten.bmm.default: _product,
    _aten.addmm.default: _added_product,
    _aten.baddbmm.default: _added_product,
    _aten._linalg_solve_ex.default: _solve_ex,
    _aten.convolution.default: _convolution,
    _aten._upsample_bilinear2d_aa.default: _resized,
}
