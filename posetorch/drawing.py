"""Poses drawn on images."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from posetorch.core.errors import InputError
from posetorch.data import stacks
from posetorch.data.frames import to_bytes
from posetorch.data.views import Views
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import ANGLES, Poses
from posetorch.localizer.estimator import Localizer

AXES = ("#ff3b30", "#2ecc40", "#2f7bff")  # x, y and z.
_PARTS = ("#ffe119", "#00e5ff", "#ff5cf4", "#ff9f1a", "#b6ff3d", "#c7a3ff", "#ffffff", "#ffb3a7")
_PIXELS_A_LINE = 500  # Lines and text grow by a step for every so many pixels of the long side.
_TEXT = 11  # Pixels high, at the first step.
_AXIS_SHARE = 0.15  # Of the long side: an axis' length, where no outline gives the part's size.


@cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


class Sketch:
    """An RGB copy of a (C, H, W) `image`, enlarged by `zoom`. Places are in the image's pixels."""

    def __init__(self, image: Tensor, zoom: float = 1.0) -> None:
        pixels = to_bytes(image.detach().cpu()).expand(3, -1, -1).movedim(0, -1)
        size = [max(1, round(side * zoom)) for side in image.shape[:0:-1]]
        self.canvas = Image.fromarray(pixels.numpy()).resize((size[0], size[1]))
        self._pen, self._zoom = ImageDraw.Draw(self.canvas), zoom
        self._step = max(1, round(max(size) / _PIXELS_A_LINE))
        self._notes = 0

    def _placed(self, pixels: Tensor) -> list[list[float]]:
        """On the canvas. Pillow rounds down, so pixel centres lie at halves."""
        placed = (pixels.detach().cpu().reshape(-1, 2) + 0.5) * self._zoom
        far = 8 * max(self.canvas.size)  # Its integers would overflow long before floats do.
        return placed.nan_to_num(-far).clamp(-far, far).tolist()

    def dots(self, pixels: Tensor, color: str, side: int = 2) -> None:
        """A square at each of `pixels` (n, 2)."""
        half = (side * self._step - 1) / 2
        for x, y in self._placed(pixels):
            self._pen.rectangle((x - half, y - half, x + half, y + half), color)

    def text(self, text: str, color: str, above: Tensor | None = None) -> None:
        """A line of `text` over the pixel `above`, or the next one in the top left corner."""
        size = _TEXT * self._step + 1
        text, font = " ".join(text.split()), _font(size)
        if above is None:
            x, y, self._notes = 2.0, 1.2 * size * self._notes, self._notes + 1
        else:
            ((x, y),), length = self._placed(above), font.getlength(text)
            x = max(0, min(x - length / 2, self.canvas.width - length))
            y = max(0, min(y, self.canvas.height) - 1.4 * size)
        self._pen.text((x, y), text, color, font, stroke_width=self._step, stroke_fill="black")

    def axes(
        self,
        pose: Poses,
        camera: Camera | None = None,
        length: float | None = None,
        colors: Sequence[str] = AXES,
        width: int = 2,
    ) -> Tensor | None:
        """The origin and axes of one `pose`, `length` pixels long. Returns the origin, if any."""
        length = length or _AXIS_SHARE * max(self.canvas.size) / self._zoom
        if pose.matrix is not None and camera is not None:
            turn, shift = pose.matrix[0, :3, :3], pose.matrix[0, :3, 3]
            origin = camera.project(shift)
            tips = camera.project(shift + turn.T * shift[2] * min(length / camera.focal, 0.5))
        elif pose.x is not None and pose.y is not None:
            origin = torch.cat([pose.x, pose.y])
            turns = pose.rotation if pose.matrix is None else pose.matrix
            known = turns is not None and (pose.roll is not None or pose.matrix is not None)
            tips = origin + length * turns[0, :2, :3].T if known else origin[None][:0]  # type: ignore[index]
        else:
            return None
        if not origin.isfinite().all():
            return None
        for tip, color in zip(self._placed(tips), colors, strict=False):
            self._pen.line([*self._placed(origin)[0], *tip], color, width * self._step)
        self.dots(origin, colors[0], width + 2)
        return origin

    def pose(self, pose: Poses, model: Any, camera: Camera | None, name: str, color: str) -> None:
        """One `pose` with its outline and axes, labelled with `name` and its score."""
        words = [name] + ([] if pose.track_id is None else [f"#{int(pose.track_id)}"])
        words += [] if pose.score is None else [f"{float(pose.score):.2f}"]
        if pose.found is not None and not pose.found.item():
            self.text(" ".join([*words, "not found"]), color)
            return
        length = above = None
        if isinstance(model, Localizer):
            lens = camera if pose.matrix is not None else None
            if len(outline := model.outline(pose.to(model.device), lens)[0].cpu()):
                self.dots(outline, color)
                low, high = outline.aminmax(dim=0)
                length = float((high - low).norm()) / 4
                above = torch.stack([(low[0] + high[0]) / 2, low[1]])
        origin = self.axes(pose, camera, length)
        if origin is None:
            words += [f"{n} {float(pose.column(n)):.1f}" for n in ANGLES if n in pose.columns]
        self.text(" ".join(words), color, origin if above is None else above)

    def pixels(self) -> Tensor:
        """(3, H, W) uint8."""
        return torch.from_numpy(np.array(self.canvas)).movedim(-1, 0)


def _rows_by_image(poses: Poses, count: int) -> list[list[int]]:
    if poses.image_index is not None:
        images = poses.image_index.tolist()
    elif count in (1, len(poses)):
        images = [0] * len(poses) if count == 1 else list(range(count))
    else:
        raise InputError(
            f"poses: expected one for each of {count} images, or an image_index; got {len(poses)}"
        )
    rows: list[list[int]] = [[] for _ in range(count)]
    for row, image in enumerate(images):
        if not 0 <= image < count:
            raise InputError(f"poses: image_index {image} is not one of the {count} images")
        rows[image].append(row)
    return rows


def _part_of(pose: Poses, model: Any) -> tuple[Any, str, int]:
    """The model of one `pose`, its name, and its number among the parts."""
    if not hasattr(model, "names"):
        return model, "", 0 if pose.part is None else int(pose.part)
    if pose.part is None or not 0 <= (index := int(pose.part)) < len(model.names):
        raise InputError(f"poses: expected a part, as an index into {model.names}")
    return model[model.names[index]], model.names[index], index


def draw(
    images: Any, poses: Poses, model: Any = None, camera: Any = None, *, bgr: bool = False
) -> Tensor | list[Tensor]:
    """Copies of the images with each pose's outline, axes, name and score.

    The x, y and z axes are red, green and blue. A pose without a position is written out.

    Args:
        images: Whatever `predict` takes.
        poses: One for each image, or any number with their `image_index` or for one image.
        model: The `Localizer` or `PartSet` that gave them, for the outlines and names.
        camera: By default that of the `Views`, or the one that the model was taught with.
        bgr: Whether the images come in OpenCV's order. The result is RGB.

    Returns:
        (N, 3, H, W) uint8 on the CPU; a list if the images differ in size.
    """
    views = images if isinstance(images, Views) else Views(images, bgr=bgr)
    if not isinstance(poses, Poses):
        raise InputError(f"poses: expected Poses, got {type(poses).__name__}")
    lens = views.camera if camera is None else Camera.of(camera)
    poses, drawn = poses.to("cpu"), []
    rows = _rows_by_image(poses, len(views))
    for frames in views.batches(label="drawing"):
        for index, image in zip(frames.rows, frames.images, strict=True):
            sketch = Sketch(image)
            for row in rows[index]:
                own, name, number = _part_of(poses[row], model)
                sketch.pose(poses[row], own, lens, name, _PARTS[number % len(_PARTS)])
            drawn.append(sketch.pixels())
    return stacks.joined(drawn)
