"""The forms in which images, depth maps and masks may come."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from posetorch.core import limits
from posetorch.core.errors import InputError

Convert = Callable[[Any, object], Tensor]


@dataclass
class Stack:
    """Pictures in one tensor, or in a list whose files are decoded on demand.

    `exif` and `counts` are `read_image`'s.
    """

    rows: Tensor | list[Tensor | Path]
    convert: Convert
    exif: str = "upright"
    counts: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, rows: Sequence[int]) -> "Stack":
        """The given rows; a run of them shares the tensor's memory."""
        if not isinstance(self.rows, Tensor):
            return replace(self, rows=[self.rows[row] for row in rows])
        if isinstance(rows, range) and rows.step == 1:
            return replace(self, rows=self.rows[rows.start : rows.stop])
        return replace(self, rows=self.rows[list(rows)])

    def name(self, row: int) -> str:
        """The row's file, or its number."""
        item = self.rows[row]
        return str(item) if isinstance(item, Path) else f"image {row}"

    def read(self, row: int) -> Tensor:
        """One picture, without a batch axis."""
        item = self.rows[row]
        if isinstance(item, Tensor):
            return item
        from posetorch.io.images import read_image

        return _single(self.convert(read_image(item, self.exif, self.counts), item), item)


def cat(parts: Sequence[Stack]) -> Stack:
    """The rows of all `parts`. Their files are read, since each has its own units."""
    rows: list[Tensor] = [p.read(row) for p in parts for row in range(len(p))]
    whole = joined(rows)
    return Stack(whole if isinstance(whole, Tensor) else [*rows], parts[0].convert)


def joined(rows: list[Tensor]) -> Tensor | list[Tensor]:
    """The `rows` as one tensor, if they are alike."""
    alike = len({(row.shape, row.dtype) for row in rows}) == 1
    return torch.stack(rows) if alike else rows


def _single(batch: Tensor, source: object) -> Tensor:
    if len(batch) != 1:
        raise InputError(f"{source}: expected one picture, got {len(batch)}")
    return batch[0]


def _stack(name: str, value: Any, convert: Convert, exif: str, counts: bool = False) -> Stack:
    def converted(item: Any, source: str) -> Tensor:
        return convert(_array(item, source, exif), source)

    def row(item: Any, index: int) -> Tensor | Path:
        if isinstance(item, str | os.PathLike):
            return Path(item)
        return _single(converted(item, f"{name}[{index}]"), f"{name}[{index}]")

    if isinstance(value, str | os.PathLike):
        value = [value]
    listed = isinstance(value, list | tuple)
    rows = [row(v, i) for i, v in enumerate(value)] if listed else converted(value, name)
    limits.within(len(rows), limits.VIEWS, "pictures", name)
    return Stack(rows, convert, exif, counts)


def _array(value: Any, source: object, exif: str) -> np.ndarray | Tensor:
    if isinstance(value, np.ndarray | Tensor):
        return value
    from posetorch.io.images import Image, from_pillow

    if isinstance(value, Image.Image):
        return from_pillow(value, exif, source)
    raise InputError(
        f"{source}: expected a tensor, an array, a Pillow image, a path or a list of"
        f" these, got {type(value).__name__}"
    )


def _tensor(value: np.ndarray | Tensor, source: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if value.dtype.kind not in "buif":
        raise InputError(f"{source}: expected numbers, got {value.dtype}")
    native = value.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(value, native, ["C", "W"]))


def _images(array: np.ndarray | Tensor, source: object, bgr: bool) -> Tensor:
    """(N, C, H, W) uint8, or float from 0 to 1."""
    images = _tensor(array, source)
    if isinstance(array, np.ndarray) and array.ndim > 2:
        has_channels = array.ndim == 4 or array.shape[-1] in (1, 3, 4)
        images = images.movedim(-1, -3) if has_channels else images[:, None]
    if images.ndim in (2, 3):
        images = images[(None,) * (4 - images.ndim)]
    if images.ndim != 4 or images.shape[1] not in (1, 3, 4) or 0 in images.shape[2:]:
        raise InputError(
            f"{source}: expected a tensor (N, C, H, W) or an array (N, H, W, C) with"
            f" 1, 3 or 4 channels, got shape {tuple(array.shape)}"
        )
    limits.within(images.shape[2] * images.shape[3], limits.PIXELS, "pixels", source)
    if images.dtype == torch.uint16:
        images = images.float() / 65535
    elif images.is_floating_point():
        _check_range(images.detach(), source)
    elif images.dtype != torch.uint8:
        raise InputError(f"{source}: expected uint8, uint16 or float pixels, got {images.dtype}")
    if bgr and images.shape[1] > 1:
        images = images[:, [2, 1, 0, 3][: images.shape[1]]]
    return images


def _check_range(images: Tensor, source: object) -> None:
    """Refuse floats on another scale, but let noise and overexposure through."""
    low, high = torch.stack(images.aminmax()).tolist() if len(images) else (0, 1)
    if not np.isfinite([low, high]).all():
        raise InputError(f"{source}: has NaN or infinite pixels")
    if low < -0.5 or high > 2:
        raise InputError(
            f"{source}: float pixels must run from 0 to 1, got {low:g} to {high:g};"
            " rescale them (divide 0..255 by 255) or pass uint8"
        )


def _planes(value: Any, source: object) -> Tensor:
    planes = _tensor(value, source)
    if planes.ndim == 4 and 1 in (planes.shape[1], planes.shape[3]):
        planes = planes.squeeze(1 if planes.shape[1] == 1 else 3)
    if planes.ndim not in (2, 3):
        raise InputError(f"{source}: expected (N, H, W), got {tuple(planes.shape)}")
    return planes if planes.ndim == 3 else planes[None]


def _depth(value: Any, source: object, scale: float, file_scale: float) -> Tensor:
    depth = _planes(value, source)
    if isinstance(source, Path):
        scale = file_scale
        if depth.is_signed() and not depth.is_floating_point():
            depth = depth.clamp_min(0)  # A sensor's mark for "not measured".
    if isinstance(source, Path) and len(depth) > 1:
        raise InputError(f"{source}: a depth map has one channel; this is in colour")
    depth = depth if depth.dtype == torch.float64 else depth.float()
    return depth if scale == 1 else depth * scale


def _masks(value: Any, source: object) -> Tensor:
    if isinstance(source, Path) and value.ndim == 3:
        has_alpha = value.shape[2] == 4 and value[..., 3].min() == 0
        value = value[..., 3] if has_alpha else value[..., :3].max(axis=2)
    masks = _planes(value, source)
    if masks.dtype == torch.bool:
        return masks
    masks = masks.float()
    return masks > masks.amax(dim=(1, 2), keepdim=True) / 2


def image_stack(value: Any, bgr: bool = False, exif: str = "upright") -> Stack:
    """Rows of (C, H, W), in RGB order."""
    return _stack("images", value, partial(_images, bgr=bgr), exif)


def depth_stack(value: Any, scale: float, file_scale: float, exif: str) -> Stack:
    """Rows of (H, W) float: arrays multiplied by `scale`, and files by `file_scale`."""
    convert = partial(_depth, scale=scale, file_scale=file_scale)
    return _stack("depth", value, convert, exif, counts=True)


def mask_stack(value: Any, exif: str) -> Stack:
    """Rows of (H, W) bool."""
    return _stack("masks", value, _masks, exif)
