"""Poses drawn on images."""

import io

from PIL import Image, ImageDraw
from torch import Tensor

from posetorch.data.frames import to_bytes
from posetorch.geometry.poses import Poses

_AXES = ("#ff3b30", "#2ecc40", "#2f7bff")
_SIDE = 256


def picture(image: Tensor) -> Image.Image:
    """A (C, H, W) image in RGB."""
    pixels = to_bytes(image.detach().cpu()).expand(3, -1, -1).movedim(0, -1)
    return Image.fromarray(pixels.numpy())


def encoded(image: Image.Image) -> bytes:
    """The picture as a PNG file."""
    buffer = io.BytesIO()
    image.save(buffer, format="png", compress_level=3)
    return buffer.getvalue()


def with_poses(image: Tensor, estimate: Poses, truth: Poses) -> bytes:
    """A small copy of `image` with the axes of the estimate in colour, over the truth's.

    Poses without a position draw nothing.
    """
    zoom = _SIDE / max(image.shape[1:])
    canvas = picture(image).resize([max(1, round(n * zoom)) for n in image.shape[:0:-1]])
    pen = ImageDraw.Draw(canvas)
    for pose, colors, width in ((truth, ["white"] * 3, 5), (estimate, _AXES, 2)):
        if pose.x is None or pose.y is None or pose.x.isnan().any():
            continue
        x, y = ((float(value) + 0.5) * zoom for value in (pose.x, pose.y))
        pen.ellipse((x - width, y - width, x + width, y + width), fill=colors[0])
        turn = pose.rotation
        if turn is not None and estimate.roll is not None:
            tips = (turn[0, :2].T * _SIDE / 5).tolist()
            for (dx, dy), color in zip(tips, colors, strict=True):
                pen.line((x, y, x + dx, y + dy), fill=color, width=width)
    return encoded(canvas)


def with_points(image: Tensor, points: Tensor) -> bytes:
    """`image` with a dot at each of `points` (n, 2)."""
    canvas = picture(image)
    ImageDraw.Draw(canvas).point(points.flatten().tolist(), fill=_AXES[1])
    return encoded(canvas)
