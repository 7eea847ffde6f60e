"""OpenCV's LINEMOD, on arrays. It runs in a process of its own, which needs no torch."""

import tempfile
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

_STRIDE = 320  # LINEMOD crashes on most images whose sides are not multiples of this.
_WALL = 1200  # mm. It takes no depth for granted, so a wall stands where none was measured.
_CLASS, _FILE = "part", "%s.yaml.gz"
LEAST_SIMILARITY = 75  # Percent. Below it the matches are too many to sort in time.


def _padded(plane: np.ndarray, mode: Any = "edge") -> np.ndarray:
    widths = [(0, -side % _STRIDE) for side in plane.shape[:2]] + [(0, 0)] * (plane.ndim - 2)
    return np.ascontiguousarray(np.pad(plane, widths, mode))


def _sources(image: np.ndarray, depth: np.ndarray | None) -> list[np.ndarray]:
    planes = [image.transpose(1, 2, 0)]
    if depth is not None:
        planes.append(np.where(depth > 0, depth, _WALL).astype(np.uint16))
    return [_padded(plane) for plane in planes]


def new_detector(with_depth: bool) -> Any:
    """LINEMOD, or without depth LINE-2D."""
    import cv2

    return cv2.linemod.getDefaultLINEMOD() if with_depth else cv2.linemod.getDefaultLINE()


def add_templates(detector: Any, views: Iterable[Sequence[Any]]) -> list[tuple[int, int, int]]:
    """The row, left and top of each (image, depth, mask) that has features enough."""
    kept = []
    for row, (image, depth, mask) in enumerate(views):
        outline = _padded(mask.astype(np.uint8) * 255, "constant")
        index, (left, top, _, _) = detector.addTemplate(_sources(image, depth), _CLASS, outline)
        if index >= 0:
            kept.append((row, left, top))
    return kept


def best_match(detector: Any, image: np.ndarray, depth: np.ndarray | None) -> list[float]:
    """The template, its left and top, and its similarity from 0 to 1, which is 0 if none fits."""
    for best in detector.match(_sources(image, depth), LEAST_SIMILARITY)[0][:1]:
        return [best.template_id, best.x, best.y, min(best.similarity / 100, 1)]
    return [0, 0, 0, 0]


def teach(views: Sequence[Sequence[Any]]) -> tuple[list[tuple[int, int, int]], bytes]:
    """`add_templates` to a new detector, and its templates as OpenCV's file."""
    detector = new_detector(views[0][1] is not None)
    if not (kept := add_templates(detector, views)):
        return [], b""
    with tempfile.TemporaryDirectory() as folder:
        detector.writeClasses(str(Path(folder, _FILE)))
        return kept, Path(folder, _FILE % _CLASS).read_bytes()


@lru_cache(maxsize=1)
def _opened(templates: bytes, with_depth: bool) -> Any:
    detector = new_detector(with_depth)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _FILE % _CLASS).write_bytes(templates)
        detector.readClasses([_CLASS], str(Path(folder, _FILE)))
    return detector


def match(templates: bytes, frames: Sequence[Sequence[Any]]) -> list[list[float]]:
    """The `best_match` of what `teach` gave in each (image, depth, mask)."""
    detector = _opened(templates, frames[0][1] is not None)
    return [best_match(detector, image, depth) for image, depth, _ in frames]
