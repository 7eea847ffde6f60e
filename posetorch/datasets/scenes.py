"""What surrounds a rendered part: clutter, occluders and a sensor's noise."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.data.frames import to_bytes, to_float
from posetorch.data.views import Views


def clutter(count: int, size: tuple[int, int], seed: int = 0) -> Tensor:
    """(count, 3, H, W) uint8: overlapping discs and bars, with the statistics of photos."""
    random = torch.Generator().manual_seed(seed)
    y, x = (torch.arange(side, dtype=torch.float32) for side in size)
    images = torch.rand(count, 3, 1, 1, generator=random).repeat(1, 1, *size)
    shapes = max(20, size[0] * size[1] // 1100)
    for image in images:
        for u, v, big, thin, turn, gray, *tint in torch.rand(shapes, 9, generator=random).tolist():
            radius, cx, cy = 6 / (big + 0.08), u * size[1], v * size[0]
            rows, columns = (slice(max(0, int(c - radius)), int(c + radius) + 2) for c in (cy, cx))
            dx, dy = x[columns] - cx, y[rows, None] - cy
            inside = (radius - dx.hypot(dy)).clamp(0, 1)
            if thin < 0.6:
                angle = torch.tensor(turn * torch.pi)
                inside *= (thin * radius - (dx * angle.cos() + dy * angle.sin()).abs()).clamp(0, 1)
            color = 0.6 * gray + 0.4 * torch.tensor(tint)[:, None, None]
            image[:, rows, columns].lerp_(color, inside)
    shade = torch.rand(count, 1, 5, 5, generator=random)
    return to_bytes(images * (0.7 + 0.4 * functional.interpolate(shade, size, mode="bicubic")))


def occluded(views: Views, covers: Tensor, share: float, seed: int = 0) -> Views:
    """`views` with `share` of the part hidden, from one side, behind `covers` (N, 3, H, W)."""
    turns = torch.rand(len(views), generator=torch.Generator().manual_seed(seed))
    (batch,) = views.batches(pixels=2**40)
    assert batch.masks is not None
    y, x = (torch.arange(side) for side in batch.size)
    hidden = []
    for mask, turn in zip(batch.masks, turns * 2 * torch.pi, strict=True):
        along = x * turn.cos() + y[:, None] * turn.sin()
        hidden.append(along > along[mask].quantile(1 - share))
    front = torch.stack(hidden)
    images = to_float(covers).where(front[:, None], to_float(batch.images))
    depth = batch.depth
    if depth is not None:
        depth = depth.masked_fill(front, float(depth[batch.masks].min()) - 30)
    columns: dict[str, Any] = {"masks": batch.masks & ~front} | views.poses.columns
    return Views(to_bytes(images), depth=depth, **columns)


def sensed(views: Views, wall: float = 1100.0, seed: int = 0) -> Views:
    """Rendered `views` as an RGB-D camera would give them, before a wall at `wall` mm.

    Colour gets shot noise, of about two gray levels at mid-gray. Depth gets 1 mm of
    noise, and is rounded to whole millimetres.
    """
    random = torch.Generator().manual_seed(seed)
    images, depths, masks = [], [], []
    for batch in views.batches():
        assert batch.depth is not None and batch.masks is not None
        light = to_float(batch.images)
        images.append(
            to_bytes(light + light.sqrt() * torch.randn(light.shape, generator=random) / 90)
        )
        depth = batch.depth.where(batch.depth > 0, wall)
        depths.append((depth + torch.randn(depth.shape, generator=random)).round())
        masks.append(batch.masks)
    columns: dict[str, Any] = views.poses.columns | views.labels
    return Views(torch.cat(images), depth=torch.cat(depths), masks=torch.cat(masks), **columns)
