"""Images to find parts in, which need no labels: files, folders and videos."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from posetorch.core.errors import InputError
from posetorch.data.views import Views
from posetorch.datasets.bop_layout import read_scene, scenes_in
from posetorch.datasets.folders import read_views
from posetorch.geometry.camera import Camera
from posetorch.io import images, video

_FILES_AT_ONCE = 256  # Enough to fill batches. Files are decoded only as they are needed.
_PIXELS_AT_ONCE = 2**22  # Of a video, whose frames are held in memory.
_PICTURES = ("rgb", "color", "gray")


@dataclass
class Recording:
    """Images in order, as `chunks` that can be gone through once.

    Attributes:
        chunks: A video's have the label `time`, in seconds.
        count: How many images; 0 if a video does not say.
        names: Those of the images. A video's frames have none.
        files: Every file that is read.
    """

    chunks: Iterable[Views]
    count: int
    names: Sequence[str] | None
    files: Sequence[Path]
    rate: Fraction = video.USUAL_RATE

    @classmethod
    def of(cls, parts: Sequence[Views]) -> "Recording":
        """The rows of all `parts`."""
        step = _FILES_AT_ONCE
        chunks = [v[start : start + step] for v in parts for start in range(0, len(v), step)]
        names = [name for views in parts for name in views.names]
        return cls(chunks, len(names), names, [file for views in parts for file in views.files])


def _in_order(files: Iterable[Path]) -> list[Path]:
    """By name, with numbers as numbers: frame 2 comes before frame 10."""

    def key(file: Path) -> list[Any]:
        return [int(p) if i % 2 else p for i, p in enumerate(re.split(r"([0-9]+)", file.name))]

    return sorted(files, key=key)


def _depth_files(pictures: Sequence[Path], folder: Path) -> list[Path]:
    """For each picture the file of its name, or else the one with the same numbers in its name."""
    files = [*images.list_images(folder), *folder.glob("[!.]*.npy")]
    for key in (lambda f: f.stem, lambda f: tuple(map(int, re.findall("[0-9]+", f.stem)))):
        named = {key(file): file for file in files}
        lacking = [picture for picture in pictures if key(picture) not in named]
        if not lacking and len(named) == len(files):
            matched = [named[key(picture)] for picture in pictures]
            if len(set(matched)) == len(matched):
                return matched
    raise InputError(
        f"{folder}: expected one depth file named or numbered like each image, such as"
        f" {(lacking or pictures)[0].name}"
    )


def _read_folder(folder: Path, depth_scale: float) -> Views:
    inner = next((folder / name for name in _PICTURES if (folder / name).is_dir()), folder)
    if not (pictures := _in_order(images.list_images(inner))):
        raise InputError(f"{folder}: has no images, no rgb/ folder of them and no poses.csv")
    depth = _depth_files(pictures, folder / "depth") if (folder / "depth").is_dir() else None
    camera = folder / "camera.json"
    return Views(
        pictures,
        depth=depth,
        depth_scale=depth_scale,
        camera=Camera.read(camera) if camera.exists() else None,
        names=[file.name for file in pictures],
    )


def _decoded(film: video.Video) -> Iterator[Views]:
    held: list[np.ndarray] = []
    times: list[float] = []
    for pixels, seconds, turns in film.frames():
        if len(held) * pixels[..., 0].size > _PIXELS_AT_ONCE:
            yield Views(held, time=times, names=[film.path.name] * len(held))
            held, times = [], []
        held.append(np.rot90(pixels, turns))
        times.append(seconds)
    yield Views(held, time=times, names=[film.path.name] * len(held))


def read_recording(path: str | Path, *, depth_scale: float = 1.0) -> Recording:
    """Read an image, a video, a table of views, or a folder.

    A folder may hold images, `rgb/` and `depth/`, a `poses.csv`, or BOP's scenes.
    """
    source = Path(path).expanduser()
    if not source.exists():
        raise InputError(f"{path}: no such file or folder")
    if source.suffix.lower() == ".csv" or (source / "poses.csv").is_file():
        return Recording.of([read_views(source, depth_scale=depth_scale)])
    if source.is_dir() and not scenes_in(source):
        return Recording.of([_read_folder(source, depth_scale)])
    if depth_scale != 1:
        raise InputError(f"depth_scale: {path} has no depth, or states its own scale")
    if source.is_dir():
        return Recording.of([f.views() for scene in scenes_in(source) for f in read_scene(scene)])
    if source.suffix.lower() in (*images.SUFFIXES, ".npy"):
        return Recording.of([Views(source, names=[source.name])])
    film = video.Video.open(source)
    return Recording(_decoded(film), film.count, None, [source], film.rate)
