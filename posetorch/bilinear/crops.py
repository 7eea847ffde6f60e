"""From a centred crop to the vector g of Ou et al."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from posetorch.core.errors import InputError
from posetorch.core.records import Record
from posetorch.data.frames import Frames, to_float
from posetorch.features.channels import Channel, check_frames, measured, planes_of
from posetorch.features.filters import shrink


@dataclass
class Thumbnails(Record, kind="bilinear.thumbnails"):
    """How crops are shrunk.

    Attributes:
        size: The thumbnail's side, in pixels.
        crop: The training views' height and width.
        normalize: Whether the exposure is divided out.
    """

    size: int
    crop: tuple[int, int]
    channels: list[Channel]
    depth_kind: str | None
    normalize: bool

    def check_shape(self, height: float, width: float, source: str) -> None:
        """Raise unless a crop has the training views' shape, up to rounding."""
        rows, columns = self.crop
        slack = 0.005 * width * rows + 0.5 * (rows + columns)
        if min(height, width) <= 0 or abs(width * rows - height * columns) > slack:
            raise InputError(
                f"{source}: {width:g} x {height:g} is not the aspect ratio of the"
                f" training views, {columns} x {rows}; crop it, or pass boxes="
            )

    def check(self, frames: Frames) -> None:
        """Raise unless `frames` have the training views' shape and channels."""
        self.check_shape(*frames.size, frames.source)
        check_frames(frames, self.channels)

    def __call__(self, frames: Frames, dtype: torch.dtype) -> list[Tensor]:
        """Each channel's thumbnails, (n, c, size, size)."""
        self.check(frames)
        side = self.size * (1 if all(c.linear for c in self.channels) else 2)
        images = shrink(frames.images, (side, side), dtype)
        if self.normalize:
            level = images.square().mean(dim=(1, 2, 3), keepdim=True).sqrt()
            images = images / (2 * level).clamp_min(1e-6)
        depth = None
        if frames.depth is not None and any(c.needs_depth for c in self.channels):
            depth = self._relative(frames.depth, side, dtype)
        planes = [planes_of(channel, images, depth) for channel in self.channels]
        if side == self.size:
            return planes
        return [shrink(p.nan_to_num(), (self.size, self.size), dtype) for p in planes]

    def _relative(self, depth: Tensor, side: int, dtype: torch.dtype) -> Tensor:
        """Depth about its mean, fading to 0 where nothing was measured."""
        total, share = (
            shrink(plane, (side, side), dtype) for plane in measured(depth, self.depth_kind)
        )
        if self.depth_kind == "neighbors":
            return total
        sums = [p.sum(dim=(1, 2), keepdim=True) for p in (total, share, share.square())]
        distance, usual = (part / sums[1].clamp_min(1e-9) for part in sums[::2])
        return (total - distance * share) / usual.clamp_min(1e-9)


def cut(frames: Frames, boxes: Tensor, thumbnails: Thumbnails) -> Frames:
    """Each frame's box (n, 4), at the size of the training views."""
    from torchvision.ops import roi_align

    for row, (x, y, width, height) in zip(frames.rows, boxes.tolist(), strict=True):
        thumbnails.check_shape(height, width, f"boxes[{row}]")
        if min(x, y, frames.size[1] - x - width, frames.size[0] - y - height) < -0.5:
            raise InputError(f"boxes[{row}]: passes the border of its image")
    index = torch.arange(len(boxes))[:, None]
    corners = torch.cat([index, boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1)

    def inside(planes: Tensor) -> Tensor:
        return roi_align(planes, corners.to(planes), thumbnails.crop, aligned=True)

    depth = frames.depth
    if depth is not None:
        both = inside(torch.stack(measured(depth, thumbnails.depth_kind), dim=1))
        depth = both[:, 0] / both[:, 1]
    return replace(frames, images=inside(to_float(frames.images)), depth=depth)
