"""Telling the user of frames that do not suit the part or the camera."""

import warnings

from torch import Tensor

from posetorch.core.errors import InputError
from posetorch.data.frames import Frames
from posetorch.geometry.camera import Camera
from posetorch.localizer.tuning import Confidence

_OTHER_CENTRE = 0.3  # Of a side: a principal point this far from the middle suggests a resize.
_SEVERAL = 3  # Frames in a row whose depth must be out of line before the user is told.


def check_size(frames: Frames, camera: Camera | None, radius: float) -> None:
    """Refuse frames that are not the camera's size, or too small for a part of that `radius`."""
    height, width = frames.size
    if camera is not None and camera.size not in (None, (width, height)):
        raise InputError(
            f"{frames.source}: {width} x {height} is not the camera's size, {camera.size}"
        )
    if min(height, width) < radius:
        raise InputError(
            f"{frames.source}: {width} x {height} is under half the size of the part,"
            f" which is {2 * radius:.0f} pixels across; images are never resized"
        )
    if camera is not None and camera.size is None:
        x, y = camera.matrix[:2, 2].tolist()
        if min(abs(2 * x / width - 1), abs(2 * y / height - 1)) > _OTHER_CENTRE:
            warnings.warn(
                f"camera: its centre ({x:g}, {y:g}) is far from the middle of a {width} x"
                f" {height} image. If the image was resized, scale the camera's matrix too,"
                " or distances will be wrong",
                stacklevel=2,
            )


class AlignmentWatch:
    """Warns once the depth has lain aside of the colour image in several frames in a row."""

    def __init__(self) -> None:
        self._run = 0

    def note(self, measures: dict[str, Tensor], min_score: float, tuning: Confidence) -> None:
        """Take in the `measures` (n, 1) of the next frames' best poses."""
        if "misaligned" not in measures:
            return
        for pixels in measures["misaligned"][measures["score"] >= min_score].tolist():
            self._run = (self._run + 1) * (pixels > tuning.misaligned)
            if self._run == _SEVERAL:
                warnings.warn(
                    f"depth: it lies about {pixels:.0f} pixels aside of the colour image, frame"
                    " after frame. Poses follow the colour image; align the depth to it",
                    stacklevel=2,
                )
