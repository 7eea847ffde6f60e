"""A scanline rasteriser: triangles become row spans, and spans become samples.

Every quantity is a flat tensor of its own, since torch is several times faster on those
than on a short last axis.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_LOW = 2**32 - 1  # The bits of a sort key that hold an index.


def _take(rows: Tensor, *columns: Tensor) -> list[Tensor]:
    return [column.index_select(0, rows) for column in columns]


def _expand(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """For every integer in the ranges [start, end): its range's number, and itself. int32."""
    counts = (ends - starts).int()
    owner = torch.repeat_interleave(counts)
    shifts = ends.int() - counts.cumsum(0, dtype=torch.int32)
    whole = torch.arange(len(owner), dtype=torch.int32, device=owner.device)
    return owner, whole.add_(shifts.index_select(0, owner))


def _first_sample(position: Tensor, limit: int) -> Tensor:
    return position.ceil().clamp_(0, limit)


def _triangles(
    x: Tensor, y: Tensor, faces: Tensor, size: tuple[int, int], cull: bool
) -> list[Tensor]:
    """The top, middle and bottom corners (T,) of the triangles that may hold a sample.

    `x` and `y` are (V, N), and a corner is an index into them when flattened.
    """
    count, corners = x.shape[1], faces.T.contiguous()
    rows, columns = _first_sample(y, size[0]), _first_sample(x, size[1])
    (x0, x1, x2), (y0, y1, y2), (r0, r1, r2), (c0, c1, c2) = (
        [plane.index_select(0, corner) for corner in corners]
        for plane in (x, y, rows.int(), columns.int())
    )
    area = x1.sub_(x0).mul_(y2.sub_(y0)).sub_(x2.sub_(x0).mul_(y1.sub_(y0)))
    crosses = ((r0 ^ r1) | (r0 ^ r2)).minimum((c0 ^ c1) | (c0 ^ c2))  # 0 between two lines.
    face, view = (area.clamp_max_(0) if cull else area).mul_(crosses).nonzero(as_tuple=True)
    index = torch.arange(x.numel(), device=x.device)
    keys = index.add_(rows.flatten().long(), alpha=_LOW + 1)
    a, b, c = (keys.index_select(0, v.add_(view)) for v in _take(face, *corners * count))
    top, bottom = a.minimum(b).minimum(c), a.maximum(b).maximum(c)
    return [(key & _LOW).int() for key in (top, a ^ b ^ c ^ top ^ bottom, bottom)]


def _spans(
    xs: list[Tensor], ys: list[Tensor], size: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """The triangle, row and column (M,) of each sample within corners sorted from the top.

    An edge is followed from its upper end, so neighbours get the same bits and leave no crack.
    """
    (x0, x1, x2), (y0, y1, y2) = xs, ys
    top, middle, bottom = (_first_sample(y, size[0]) for y in ys)
    half, row = _expand(torch.cat([top, middle]), torch.cat([middle, bottom]))
    triangle = torch.arange(len(x0), dtype=torch.int32, device=x0.device)
    triangle = triangle.repeat(2).index_select(0, half)
    slopes = torch.cat([(x1 - x0) / (y1 - y0), (x2 - x1) / (y2 - y1)])
    edges = (
        _take(triangle, x0, y0, (x2 - x0) / (y2 - y0)),
        _take(half, torch.cat([x0, x1]), torch.cat([y0, y1]), slopes),
    )
    level = row.float()
    long, short = (_first_sample((level - y).mul_(m).add_(x), size[1]) for x, y, m in edges)
    span, column = _expand(long.minimum(short), long.maximum(short))
    return triangle.index_select(0, span), row.index_select(0, span), column


def rasterize(
    points: Tensor, faces: Tensor, size: tuple[int, int], cull: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Find the nearest surface at each integer position.

    Args:
        points: (N, V, 3 + A) each view's vertices: x, y, a nearness that is larger
            in front, and A more values. All must be linear across the screen. They are
            not copied if their axes lie in memory in the reverse order.
        faces: (F, 3).
        size: Height and width.
        cull: Skip the faces that look away.

    Returns:
        For the M covered samples: the row, counted through all views (M,), the
        column (M,), and the interpolated nearness and values (M, 1 + A).
    """
    count, (height, width) = len(points), size
    planes = points.permute(2, 1, 0).contiguous()
    corners = _triangles(planes[0], planes[1], faces, size, cull)
    x, y, *values = planes.flatten(1)
    xs, ys = ([plane.index_select(0, corner) for corner in corners] for plane in (x, y))
    triangle, row, column = _spans(xs, ys, size)

    # Barycentric weights of the middle and bottom corners; clamped, for the sake of slivers.
    (dx1, dx2), (dy1, dy2) = ([end - ends[0] for end in ends[1:]] for ends in (xs, ys))
    area = dx1 * dy2 - dx2 * dy1
    across, down = _take(triangle, xs[0], ys[0])
    across, down = column - across, row - down
    weights = []
    for gradient in ((dy2, -dx2), (-dy1, dx1)):
        by_x, by_y = _take(triangle, *(part / area for part in gradient))
        weights.append(by_x.mul_(across).addcmul_(by_y, down).nan_to_num_(0).clamp_(0, 1))

    def interpolated(value: Tensor, triangle: Tensor, weights: list[Tensor]) -> Tensor:
        top, middle, bottom = (value.index_select(0, corner) for corner in corners)
        top, first, second = _take(triangle, top, middle.sub_(top), bottom.sub_(top))
        return top.addcmul_(weights[0], first).addcmul_(weights[1], second)

    row += (corners[0] % count * height).index_select(0, triangle)
    near = interpolated(values[0], triangle, weights)
    visible = _nearest(column.add(row, alpha=width).long(), near, count * height * width)
    triangle, row, column, near, *weights = _take(visible, triangle, row, column, near, *weights)
    hits = torch.stack([near, *(interpolated(value, triangle, weights) for value in values[1:])])
    return row.long(), column.long(), hits.T


def pixel_means(
    row: Tensor, column: Tensor, values: Sequence[Tensor], shape: tuple[int, int, int], samples: int
) -> Tensor:
    """(N, A, H, W) for a `shape` (N, H, W): each pixel's mean of A `values` (M,), 0 off the mesh.

    `row` and `column` are as `rasterize` gave them, with `samples` along each pixel's side.
    """
    count, height, width = shape
    # Small tables of where each fine row and column lies: division is slow on integers.
    rows, columns = (torch.arange(n * samples, device=row.device) for n in (count * height, width))
    pixel = (rows // samples * width).index_select(0, row)
    pixel += (columns // samples).index_select(0, column)
    sums = values[0].new_zeros(len(values), count * height * width)
    for plane, part in zip(sums, values, strict=True):
        plane.scatter_add_(0, pixel, part)
    return sums.div_(samples**2).unflatten(1, shape).transpose(0, 1)


def _nearest(sample: Tensor, near: Tensor, count: int) -> Tensor:
    """The index of the greatest `near` (M,) at each `sample` (M,), which are under `count`."""
    if not len(near):
        return sample
    # Positive floats order as their bits do, and the index rides in the low half.
    bits = (near - near.min()).view(torch.int32)
    key = torch.arange(len(near), device=near.device).add_(bits, alpha=_LOW + 1)
    best = key.new_empty(count).scatter_reduce_(0, sample, key, "amax", include_self=False)
    return (best.index_select(0, sample) == key).nonzero()[:, 0]
