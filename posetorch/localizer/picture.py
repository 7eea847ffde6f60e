"""The one picture that a flat part is taught by."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core.errors import InputError
from posetorch.data.frames import Frames, parse_boxes, to_float
from posetorch.data.views import Views
from posetorch.features.channels import Channel, Color, Gray
from posetorch.geometry.poses import as_tensor
from posetorch.localizer.model.placement import Placement
from posetorch.localizer.model.survey import border, placed, silhouettes

_LEAST_SIDE, _LEAST_AREA = 3, 36  # Pixels: less has no room for an edge and its two sides.
_PLAIN = 0.1  # A border that strays less than this share of the picture's range is a backdrop.
_MARGIN = 0.15  # Of a silhouette's longer side: the backdrop that is kept around it.
_CLEAR = 0.05  # An alpha under this is a halo, and no part of the part.
_BLANK = 2e-5  # A range of less than two 16-bit levels.


@dataclass
class Picture:
    """A flat part as it was shown, cut to what is learnt.

    Attributes:
        image: (1, C, H, W) float.
        cover: (1, 1, H, W) 1 on the part and 0 elsewhere.
        masked: Whether nothing is known of the pixels that it does not cover.
        pose: (6,) of its origin, in these pixels.
    """

    image: Tensor
    cover: Tensor
    masked: bool
    pose: Tensor

    def to(self, like: Tensor) -> "Picture":
        """On the device of `like`, and in its dtype."""
        return Picture(self.image.to(like), self.cover.to(like), self.masked, self.pose.to(like))

    def cut(self, left: int, top: int, right: int, bottom: int) -> "Picture":
        """The pixels from the first two up to the last two, as far as there are any."""
        left, top = max(left, 0), max(top, 0)
        image, cover = (planes[..., top:bottom, left:right] for planes in (self.image, self.cover))
        shift = self.pose.new_tensor([left, top, 0, 0, 0, 0])
        return replace(self, image=image, cover=cover, pose=self.pose - shift)

    def bounds(self) -> tuple[int, int, int, int]:
        """What `cut` takes to leave just the `cover`."""
        x, y = (self.cover[0, 0].amax(dim=axis).nonzero()[:, 0].tolist() for axis in (0, 1))
        return x[0], y[0], x[-1] + 1, y[-1] + 1

    def span(self) -> float:
        """From its darkest to its lightest, in the colour where that is most."""
        low, high = self.image.flatten(2).aminmax(dim=2)
        return float((high - low).max())

    def circle(self) -> tuple[Tensor, float]:
        """The middle (2,) of the `cover`, and its radius about that."""
        left, top, right, bottom = self.bounds()
        middle = self.pose.new_tensor([left + right - 1, top + bottom - 1]) / 2
        y, x = (torch.arange(side).to(middle) for side in self.cover.shape[2:])
        away = (x - middle[0]).hypot(y[:, None] - middle[1])
        return middle, float((away * self.cover).max()) + 0.5

    def channel(self, listed: Sequence[Channel] | None) -> Channel:
        """The one that is `listed`, or else colour if the picture has any."""
        colored = bool((self.image != self.image[:, :1]).any())
        if listed is None:
            return Color() if colored else Gray()
        if len(listed) > 1 or type(listed[0]) not in (Gray, Color):
            raise InputError(f"channels: one picture teaches either gray or color, got {listed}")
        if isinstance(listed[0], Color) and not colored:
            raise InputError("channels: color is listed, but the picture is gray")
        return listed[0]

    def flipped(self) -> "Picture":
        """The mirror image, as a part looks that lies on its other side."""
        return replace(self, image=self.image.flip(3), cover=self.cover.flip(3))


def read(image: Any, mask: Any, box: Any, origin: Any, bgr: bool) -> Picture:
    """From the arguments of `Localizer.teach_image`."""
    views = Views(image, masks=mask, bgr=bgr)
    if len(views) != 1:
        raise InputError(f"image: expected one picture, got {len(views)}")
    frames = next(views.batches())
    rows, columns = frames.size
    x, y, width, height = (0, 0, columns, rows) if box is None else parse_boxes(box, 1)[0].tolist()
    left, top, right, bottom = map(round, (x, y, x + width, y + height))
    if left < 0 or top < 0 or right > columns or bottom > rows:
        raise InputError(
            f"box: x, y, width and height {box} reach beyond the {columns} x {rows} picture"
        )
    centre = (x + (width - 1) / 2, y + (height - 1) / 2)
    point = as_tensor("origin", centre if origin is None else origin, torch.float32).cpu()
    if point.shape != (2,) or not point.isfinite().all():
        raise InputError(f"origin: expected the x and y of a pixel, got {origin!r}")
    whole = _whole(frames, functional.pad(point, (0, 4)))
    if mask is None and whole.masked:  # An alpha tells where the outline lies within a pixel.
        alpha = to_float(views.images[0][None, 3:].detach().cpu())
        whole.cover = functional.hardshrink(alpha / alpha.max().clamp_min(0.5), _CLEAR)
    return _trimmed(whole.cut(left, top, right, bottom), frames.source)


def of_view(views: Views) -> Picture:
    """From a single view, whose labels are the part's pose in it."""
    frames = next(views.batches())
    pose = placed(Placement().inward(views.poses).float(), frames)[0]
    return _trimmed(_whole(frames, pose), frames.source)


def _whole(frames: Frames, pose: Tensor) -> Picture:
    image = to_float(frames.images.detach())
    cover = torch.ones_like(image[:, :1]) if frames.masks is None else frames.masks[None].float()
    return Picture(image, cover, frames.masks is not None, pose)


def _trimmed(picture: Picture, source: str) -> Picture:
    """Without what a mask hides, or most of a plain backdrop."""
    too_small = InputError(
        f"{source}: the part must have at least {_LEAST_AREA} pixels, and be {_LEAST_SIDE} wide;"
        " check the picture, and its mask or box"
    )
    if picture.cover.sum() < _LEAST_AREA:
        raise too_small
    # A mask that hides nothing says nothing of an outline.
    picture = replace(picture, masked=not picture.cover.all()).cut(*picture.bounds())
    if min(picture.image.shape[2:]) < _LEAST_SIDE:
        raise too_small
    if picture.masked:
        return picture
    if picture.span() < _BLANK:
        raise InputError(f"{source}: the picture is blank; it has no edge to find the part by")
    if border(picture.image)[1] > _PLAIN * picture.span():
        return picture
    shown = silhouettes(Frames(picture.image, None, None, [0], source), None)
    if shown.sum() < _LEAST_AREA:
        return picture
    picture = replace(picture, cover=shown[None].float())
    left, top, right, bottom = picture.bounds()
    margin = round(_MARGIN * max(right - left, bottom - top))
    return picture.cut(left - margin, top - margin, right + margin, bottom + margin)
