"""The small pictures in reports, as PNG bytes."""

import io
from typing import Any

from PIL import Image
from torch import Tensor

from posetorch.drawing import AXES, Sketch
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import Poses
from posetorch.localizer.estimator import Localizer

_SIDE = 256


def encoded(image: Image.Image) -> bytes:
    """The picture as a PNG file."""
    buffer = io.BytesIO()
    image.save(buffer, format="png", compress_level=3)
    return buffer.getvalue()


def with_poses(
    image: Tensor, estimate: Poses, truth: Poses, model: Any = None, camera: Camera | None = None
) -> bytes:
    """A small copy of `image` with the estimate in colour, over the truth's axes in white.

    Poses without a position draw nothing.
    """
    sketch = Sketch(image, _SIDE / max(image.shape[1:]))
    if isinstance(model, Localizer):
        sketch.dots(model.outline(estimate, camera)[0], "#ffe119", 1)
    if truth.matrix is None or estimate.matrix is None:  # So that both are in one frame.
        truth, estimate = truth.replace(matrix=None), estimate.replace(matrix=None)
    for row in range(len(truth)):
        sketch.axes(truth[row], camera, colors=["white"] * 3, width=5)
    sketch.axes(estimate, camera)
    return encoded(sketch.canvas)


def with_points(image: Tensor, points: Tensor) -> bytes:
    """`image` with a dot at each of `points` (n, 2)."""
    sketch = Sketch(image)
    sketch.dots(points, AXES[1], 1)
    return encoded(sketch.canvas)
