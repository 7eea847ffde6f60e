"""Video files, through PyAV."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from posetorch.core import limits
from posetorch.core.errors import InputError
from posetorch.io.atomic import staged

_CODECS = dict.fromkeys((".mp4", ".m4v", ".mov", ".mkv", ".avi"), "h264") | {".webm": "vp9"}
SUFFIXES = frozenset(_CODECS)
USUAL_RATE = Fraction(30)  # Frames a second, for images that state none.
_QUALITY = {"crf": "18"}  # Fine enough to keep a line of one pixel.


@dataclass
class Video:
    """A file's first video stream.

    Attributes:
        rate: Frames a second, on average.
        count: The frames that the file declares; 0 if it does not.
    """

    path: Path
    rate: Fraction
    count: int

    @classmethod
    def open(cls, path: str | Path) -> "Video":
        """Read the file's header."""
        file = limits.readable(path)
        with _stream(file) as stream:
            codec = stream.codec_context
            limits.within(codec.width * codec.height, limits.PIXELS, "pixels", path)
            return cls(file, stream.average_rate or USUAL_RATE, stream.frames)

    def frames(self) -> Iterator[tuple[np.ndarray, float, int]]:
        """Each frame as stored, (H, W, 3) uint8; its time in seconds; and the quarter turns
        anticlockwise that a player gives it.
        """
        count = 0
        with _stream(self.path) as stream:
            stamped = stream.container.format.name != "avi"  # Its stamps are in decoding order.
            for count, frame in enumerate(stream.container.decode(stream), 1):
                timed = stamped and frame.pts is not None
                seconds = frame.time if timed else float((count - 1) / self.rate)
                yield frame.to_ndarray(format="rgb24"), seconds, round(frame.rotation / 90) % 4
        if not count:
            raise InputError(f"{self.path}: the video has no frames")
        if count < self.count:
            message = f"{self.path}: only {count} of its {self.count} frames could be read"
            warnings.warn(message, stacklevel=2)


@contextmanager
def _stream(file: Path) -> Iterator[Any]:
    try:
        # A playlist may name other addresses, which are not to be followed.
        with av.open(file.absolute(), container_options={"protocol_whitelist": "file"}) as opened:
            if not opened.streams.video:
                raise InputError(f"{file}: has no video stream")
            yield opened.streams.video[0]
    except av.FFmpegError as error:
        raise InputError(f"{file}: not a readable video ({error.strerror})") from error


@contextmanager
def writing(
    path: str | Path, rate: Fraction = USUAL_RATE
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends an (H, W, 3) uint8 frame. The file appears at the end."""

    def append(pixels: np.ndarray) -> None:
        # Players need half-size colour planes, and so even sides.
        even = np.pad(pixels, [(0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)], "edge")
        if not codec.is_open:
            codec.height, codec.width = even.shape[:2]
        if even.shape[:2] != (codec.height, codec.width):
            raise InputError(f"{path}: a video's frames must be of one size; write a folder")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(even, format="rgb24")))

    with staged(path) as draft, av.open(draft, "w") as container:
        stream: Any = container.add_stream(_CODECS[draft.suffix.lower()], rate, _QUALITY)
        codec = stream.codec_context
        codec.pix_fmt = "yuv420p"
        yield append
        container.mux(stream.encode())
