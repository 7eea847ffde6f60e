"""The one picture that a flat part is taught by."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from posetorch.core.errors import InputError
from posetorch.data.frames import parse_boxes, to_float
from posetorch.data.views import Views
from posetorch.geometry.poses import as_tensor


@dataclass
class Picture:
    """A flat part as it was shown.

    Attributes:
        image: (1, C, H, W) float.
        region: (H, W) true for the pixels that are learnt.
        origin: The x and y of the point whose place is reported.
    """

    image: Tensor
    region: Tensor
    origin: tuple[float, float]

    def views(self) -> Views:
        """As many copies as a fit needs."""
        images, masks = self.image.expand(4, -1, -1, -1), self.region.expand(4, -1, -1)
        return Views(images, masks=masks, x=self.origin[0], y=self.origin[1], roll=0.0)


def read(image: Any, mask: Any, box: Any, origin: Any, bgr: bool) -> Picture:
    """The arguments of `Localizer.teach_image`."""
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
    region = torch.zeros(frames.size, dtype=torch.bool)
    region[top:bottom, left:right] = True
    if frames.masks is not None:
        region &= frames.masks[0]
    point = as_tensor(
        "origin", (x + (width - 1) / 2, y + (height - 1) / 2) if origin is None else origin
    )
    if point.shape != (2,) or not point.isfinite().all():
        raise InputError(f"origin: expected the x and y of a pixel, got {origin!r}")
    return Picture(to_float(frames.images), region, (float(point[0]), float(point[1])))
