"""Where `overlays=` goes: a folder of pictures, one picture, or a video."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from PIL import Image
from torch import Tensor

from posetorch.app import guards
from posetorch.core.errors import InputError
from posetorch.datasets.recordings import Recording
from posetorch.io import images, video
from posetorch.io.atomic import is_taken, staged, staged_folder


def check_overlays(path: Path, recording: Recording, out: Path) -> None:
    """Raise unless `path` is new, and can hold a picture for each image."""
    if is_taken(path) or path.resolve() == out.resolve():
        raise InputError(f"overlays: {path} already exists or is also out; choose a new name")
    if path.suffix.lower() in images.SUFFIXES and recording.count != 1:
        raise InputError(f"overlays: {path} can hold one image; name a folder or a video")
    guards.check_writable("overlays", path)


def _file_names(recording: Recording) -> Iterator[str]:
    """Each image's own name, after its number if names repeat. A frame has only a number."""
    if recording.names is None:
        return (f"{frame:06d}.png" for frame in count())
    stems = [Path(name.replace("\\", "/")).stem for name in recording.names]
    repeated = len({stem.casefold() for stem in stems}) < len(stems)
    return (f"{row:06d}_" * repeated + f"{stem}.png" for row, stem in enumerate(stems))


@contextmanager
def writing(path: Path, recording: Recording) -> Iterator[Callable[[Tensor], None]]:
    """Yield a function that takes the next (3, H, W) picture. All appear when the block ends."""
    with ExitStack() as stack:
        if path.suffix.lower() in video.SUFFIXES:
            append = stack.enter_context(video.writing(path, recording.rate))
            yield lambda picture: append(picture.movedim(0, -1).numpy())
            return
        if path.suffix.lower() in images.SUFFIXES:
            files = iter([stack.enter_context(staged(path))])
        else:
            folder = stack.enter_context(staged_folder(path))
            files = (folder / name for name in _file_names(recording))
        yield lambda picture: Image.fromarray(picture.movedim(0, -1).numpy()).save(
            next(files), compress_level=1
        )
