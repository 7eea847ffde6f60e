"""The pyramid: a batch of frames' features at each cell size, on a fixed ladder of scales."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.features.pyramid import Atlas, Layer
from posetorch.localizer.features.planes import Extractor

Memo = dict[Hashable, list[Layer]]
RUNGS_PER_OCTAVE = 3  # Refining bridges the 12% to the nearest; a fourth rung gains no recall.
_REACH = 0.6  # How many rungs' steps beyond itself the last rung may serve.
_CACHED = 2**18  # The pixels whose planes stay in a CPU's cache.


def rung(scale: float) -> float:
    """The nearest scale of the ladder."""
    return 2 ** (round(math.log2(scale) * RUNGS_PER_OCTAVE) / RUNGS_PER_OCTAVE)


def ladder(low: float, high: float) -> tuple[float, ...]:
    """The rungs that serve the scales from `low` to `high`."""
    first = math.ceil(math.log2(low) * RUNGS_PER_OCTAVE + _REACH - 1)
    last = math.floor(math.log2(high) * RUNGS_PER_OCTAVE + 1 - _REACH)
    steps = range(first, last + 1)
    return tuple(2 ** (step / RUNGS_PER_OCTAVE) for step in steps) or (rung((low * high) ** 0.5),)


class Pyramid(NamedTuple):
    """The planes of n frames.

    Attributes:
        levels: Coarse to fine, each with a layer for each of the `scales`.
        size: The frames' height and width.
    """

    levels: tuple[Atlas, ...]
    scales: tuple[float, ...]
    size: tuple[int, int]

    def nearest(self, log_scale: Tensor) -> Tensor | None:
        """The layer (...) for each `log_scale` (...); None if there is only one."""
        if len(self.scales) == 1:
            return None
        logs = constants.like(log_scale, *map(math.log, self.scales))
        return (log_scale[..., None] - logs).abs().argmin(dim=-1)


def build_pyramid(
    extractor: Extractor,
    images: Tensor,
    depth: Tensor | None,
    cells: Sequence[float],
    scales: tuple[float, ...],
    masks: Tensor | None = None,
    outline: Tensor | None = None,
    memo: Memo | None = None,
) -> Pyramid:
    """The `Extractor.layers` of float `images` (n, C, H, W) at each of the `scales`.

    A `memo` keeps the layers of these frames, for other parts whose cells are on the ladder too.
    """
    size = (images.shape[2], images.shape[3])
    some = max(1, _CACHED // math.prod(size)) if images.is_cpu else len(images)
    runs = []
    for start in range(0, len(images), some):
        rows = slice(start, start + some)
        shown, lifted = (planes if planes is None else planes[rows] for planes in (masks, outline))
        ranged = extractor.prepared(depth[rows]) if depth is not None and extractor.senses else None
        by_scale, known = [], {} if memo is None or extractor.recipe() is None else memo
        for scale in scales:
            key = (extractor.recipe(), start, *(round(cell * scale, 6) for cell in cells))
            if key not in known:
                known[key] = extractor.layers(images[rows], ranged, shown, lifted, cells, scale)
            by_scale.append(known[key])
        runs.append([Atlas.of(layers) for layers in zip(*by_scale, strict=True)])
    levels = runs[0]
    if len(runs) > 1:
        levels = [
            Atlas(torch.cat([piece.samples for piece in pieces]), pieces[0].rasters)
            for pieces in zip(*runs, strict=True)
        ]
    return Pyramid(tuple(levels), scales, size)
