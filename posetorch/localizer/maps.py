"""Feature maps of a batch of frames, and guesses at the poses in them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.features import filters
from posetorch.localizer.planes import Extractor

_SIGMA = 1.1  # Of the blur, in samples; a cell is two samples.
_CACHED = 2**18  # Pixels.


@dataclass
class Guesses:
    """h guesses at the pose in each of n frames.

    Attributes:
        pose: (n, h, 6) x, y, then roll, pitch and yaw in the chart, and log scale.
        chart: (n, h) int64.
        layer: (n, h) int64, the scale of the maps that the guess reads.
        warp: (n, h, 2, 2) how the camera stretches what is off its axis, if known.
    """

    pose: Tensor
    chart: Tensor
    layer: Tensor
    warp: Tensor | None = None

    def _each(self, change: Any) -> "Guesses":
        warp = None if self.warp is None else change(self.warp)
        return Guesses(change(self.pose), change(self.chart), change(self.layer), warp)

    def at(self, pose: Tensor) -> "Guesses":
        """The same guesses, moved."""
        return Guesses(pose, self.chart, self.layer, self.warp)

    def take(self, columns: Tensor) -> "Guesses":
        """The guesses `columns` (n, k) of each frame."""
        rows = torch.arange(len(columns), device=columns.device)[:, None]
        return self._each(lambda part: part[rows, columns])

    def repeated(self, times: int) -> "Guesses":
        """Each guess `times` times in a row."""
        return self._each(lambda part: part.repeat_interleave(times, dim=1))

    def joined(self, other: "Guesses") -> "Guesses":
        """These guesses and the `other`'s, without a warp."""
        pairs = ((self.pose, other.pose), (self.chart, other.chart), (self.layer, other.layer))
        return Guesses(*(torch.cat(pair, dim=1) for pair in pairs))

    def grouped(self, rows: int) -> "Guesses":
        """The same guesses, in order, in that many equal `rows`."""
        return self._each(lambda part: part.reshape(rows, -1, *part.shape[2:]))

    def split(self, size: int) -> list["Guesses"]:
        """Runs of `size` guesses for each frame."""
        starts = range(0, self.pose.shape[1], size)
        return [self._each(lambda part, s=s: part[:, s : s + size]) for s in starts]


@dataclass
class Maps:
    """The planes of n frames for one cell size, at one or more scales.

    Attributes:
        layers: For each scale, (n, C, h, w).
        atlas: The layers one below another.
        placement: (scales, 2, 2) the gain and the shift that take a pixel (x, y) to
            `grid_sample`'s coordinates in the atlas.
        steps: For each scale, the pixel of sample (0, 0) and the pixels between samples.
        size: The frames' height and width.
        corner: The x and y that their first pixel has in the caller's image.
    """

    layers: list[Tensor]
    atlas: Tensor
    placement: Tensor
    steps: list[tuple[tuple[float, float], tuple[float, float]]]
    size: tuple[int, int]
    corner: tuple[int, int]

    @classmethod
    def of(
        cls, layers: list[Tensor], steps: list[Any], size: tuple[int, int], corner: tuple[int, int]
    ) -> "Maps":
        """Pack the `layers` into an atlas."""
        width = max(layer.shape[3] for layer in layers)
        atlas, tops = layers[0], [0]
        if len(layers) > 1:
            padded = [
                functional.pad(layer, (0, width - layer.shape[3], 1, 1), mode="replicate")
                for layer in layers
            ]
            atlas = torch.cat(padded, dim=2)
            tops = [1 + sum(p.shape[2] for p in padded[:i]) for i in range(len(layers))]
        placement = []
        for ((x, y), (dx, dy)), top in zip(steps, tops, strict=True):
            gain = (2 / (dx * width), 2 / (dy * atlas.shape[2]))
            start = ((0.5 - x / dx) / width, (top + 0.5 - y / dy) / atlas.shape[2])
            placement.append((gain, tuple(2 * part - 1 for part in start)))
        return cls(layers, atlas, constants.like(atlas, *placement), steps, size, corner)

    def select(self, rows: Tensor) -> "Maps":
        """The maps of some frames."""
        return Maps.of([layer[rows] for layer in self.layers], self.steps, self.size, self.corner)

    def read(self, pixels: Tensor, layer: Tensor) -> Tensor:
        """Interpolate linearly at `pixels` (n, h, 2, M); gives (n, h, C, M)."""
        placement = self.placement if len(self.layers) == 1 else self.placement[layer]
        gain, shift = placement[..., None].unbind(dim=-3)
        grid = torch.addcmul(shift, pixels, gain).mT
        values = functional.grid_sample(
            self.atlas, grid, padding_mode="border", align_corners=False
        )
        return values.transpose(1, 2)

    def contains(self, pixels: Tensor) -> Tensor:
        """(n, h, 1, M): whether `pixels` (n, h, 2, M) are in the frame."""
        half = [(side / 2,) for side in self.size[::-1]]
        middle = [(first - 0.5 + h,) for first, (h,) in zip(self.corner, half, strict=True)]
        inside = (pixels - constants.like(pixels, *middle)).abs() < constants.like(pixels, *half)
        return inside[:, :, :1] & inside[:, :, 1:]


def _pyramid(
    extractor: Extractor,
    size: tuple[int, int],
    count: int,
    images: Tensor,
    depth: Tensor | None,
    masks: Tensor | None,
    outline: Tensor | None,
) -> list[Tensor]:
    """Blurred planes of `size`, and then of each half the one before."""
    planes = extractor(images, depth, size, outline)
    if masks is not None:
        planes = torch.cat([planes, filters.resize(masks, size)], dim=1)
    levels = [filters.gaussian_blur(planes, _SIGMA)]
    while len(levels) < count:
        levels.append(filters.gaussian_blur(levels[-1], _SIGMA * math.sqrt(3), stride=2))
    return levels


def build_maps(
    extractor: Extractor,
    images: Tensor,
    depth: Tensor | None,
    cells: Sequence[float],
    scales: Sequence[float] = (1.0,),
    corner: tuple[int, int] = (0, 0),
    masks: Tensor | None = None,
    outline: Tensor | None = None,
) -> list[Maps]:
    """The `Maps` for each of `cells`, which halve from one to the next.

    Float `masks` (n, 1, H, W) become one more plane, filtered like the others.
    `outline` goes to the extractor.
    """
    size = (images.shape[2], images.shape[3])
    if extractor.taps:
        levels = []
        for cell in map(int, cells):
            planes = extractor(images, depth, cell)
            if masks is not None:
                planes = torch.cat([planes, functional.avg_pool2d(masks, cell)], dim=1)
            first = tuple(start + (cell - 1) / 2 for start in corner)
            levels.append(Maps.of([planes], [(first, (cell, cell))], size, corner))
        return levels
    layers: list[list[Tensor]] = [[] for _ in cells]
    steps: list[list[Any]] = [[] for _ in cells]
    # On a CPU, a few frames at a time stay in the cache.
    some = max(1, _CACHED // (size[0] * size[1])) if images.is_cpu else len(images)
    runs: list[list[Any]] = [
        [p if p is None else p[start : start + some] for p in (images, depth, masks, outline)]
        for start in range(0, len(images), some)
    ]
    for scale in scales:
        rows, columns = (max(2, round(2 * side / (cells[-1] * scale))) for side in size)
        pyramids = [_pyramid(extractor, (rows, columns), len(cells), *run) for run in runs]
        dx, dy = size[1] / columns, size[0] / rows
        for halvings, pieces in enumerate(zip(*pyramids, strict=True)):
            layers[-1 - halvings].append(pieces[0] if len(pieces) == 1 else torch.cat(pieces))
            step = (dx * 2**halvings, dy * 2**halvings)
            first = (corner[0] + dx / 2 - 0.5, corner[1] + dy / 2 - 0.5)
            steps[-1 - halvings].append((first, step))
    return [Maps.of(level, apart, size, corner) for level, apart in zip(layers, steps, strict=True)]
