"""The default features: log opponent colour, edge directions and the slope of depth."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.features import filters
from posetorch.features.channels import Channel, Color, Edges, Gray, measured
from posetorch.features.pyramid import Layer, octaves
from posetorch.localizer.features import slopes
from posetorch.localizer.features.planes import BRIGHTNESS, LEAST_RISE, Extractor, Plane

SAMPLES_PER_CELL = 2
# Depth's steps are bounded at this many usual rises a pixel, a slope of about 80 degrees, and
# never at under this many mm, which clears a sensor's noise and rounding.
_JUMP, _LEAST_JUMP = 20.0, 6.0
_OPPONENT = ((1 / 3, 1 / 3, 1 / 3), (2**-0.5, -(2**-0.5), 0.0), (6**-0.5, 6**-0.5, -2 * 6**-0.5))
_HUE = Plane(noise=0.09, clutter=3.0, drift=1.5)
_EDGE = Plane(noise=0.06, clutter=5.0, outline=True)
_SLOPE = Plane(noise=0.08, clutter=4.0, sensed=True)
# A photo is this many times nearer to another photo than to a rendering of the CAD file.
_NEARER_COLOR, _NEARER_DEPTH = 2.0, 1.5


@dataclass
class DenseFeatures(Extractor, kind="features.dense"):
    """Planes that are blurred and sampled twice a cell, so that they interpolate well.

    Attributes:
        depth_unit: The part's usual rise in mm across a cell.
        jump: The most mm that sensor depth counts from a pixel's one side to its other. If it
            is None, slopes saturate instead, as the models of format 1 learnt them.
        blur: The Gaussian's sigma in samples: about half a cell.
        log_offset: Added before the logarithm, to keep the noise of black in bounds.
    """

    jump: float | None = None
    blur: float = 1.1
    log_offset: float = 0.1

    def describe(self, channel: Channel, sample: Tensor, rendered: bool) -> list[Plane]:
        if channel.intensity:
            planes = (
                [BRIGHTNESS, _HUE, _HUE] if sample.shape[1] == 3 else [BRIGHTNESS] * sample.shape[1]
            )
            return planes if rendered else [plane.finer(_NEARER_COLOR) for plane in planes]
        if isinstance(channel, Edges):
            return [replace(_EDGE, spin=spin) for spin in (channel.spin, -channel.spin)]
        if self.is_sensor(channel):
            plane = _SLOPE if rendered else _SLOPE.finer(_NEARER_DEPTH)
            return [replace(plane, spin=spin) for spin in (1, -1)]
        return super().describe(channel, sample, rendered)

    def measuring(self, depth: Tensor, cell: float) -> Self:
        gap = max(1, round(cell))
        across = depth[:, gap:, gap:] - depth[:, gap:, :-gap]
        down = depth[:, gap:, gap:] - depth[:, :-gap, gap:]
        rise = max(float(across.hypot(down).nanmedian().nan_to_num()) / gap, LEAST_RISE)
        jump = max(_JUMP * rise, _LEAST_JUMP)
        return replace(self, depth_unit=jump / _JUMP * cell, jump=jump)

    def recipe(self) -> Hashable:
        kinds = tuple(map(type, self.channels))
        if not set(kinds) <= {Gray, Color, Edges}:  # Depth is in the part's own units.
            return None
        return kinds, tuple(plane.noise for plane in self.planes), self.blur, self.log_offset

    def prepared(self, depth: Tensor) -> Tensor:
        """(n, j, H, W): the planes that are resized to each scale, first the share with depth."""
        filled, known = measured(depth, self.depth_kind)
        both = torch.stack([known, filled], dim=1)
        if self.jump is None:
            return both
        steps = slopes.bounded_steps(both, self.jump)
        others = any(c.needs_depth and not self.is_sensor(c) for c in self.channels)
        return torch.cat([both[:, : 1 + others], *steps], dim=1)

    def layers(
        self,
        images: Tensor,
        depth: Tensor | None,
        masks: Tensor | None,
        outline: Tensor | None,
        cells: Sequence[float],
        scale: float,
    ) -> list[Layer]:
        raw = self.raw(images, depth, cells[-1] * scale, outline)
        rows, columns = raw[0].shape[2:]
        planes = self.joined(raw, None if masks is None else filters.resize(masks, (rows, columns)))
        dx, dy = images.shape[3] / columns, images.shape[2] / rows
        finest = filters.gaussian_blur(planes, self.blur)
        # This further blur doubles the first.
        return octaves(
            finest, (dx / 2 - 0.5, dy / 2 - 0.5), (dx, dy), len(cells), self.blur * 3**0.5
        )

    def raw(
        self, images: Tensor, depth: Tensor | None, cell: float, outline: Tensor | None = None
    ) -> list[Tensor]:
        rows, columns = (max(2, round(SAMPLES_PER_CELL * side / cell)) for side in images.shape[2:])
        size = (rows, columns)
        images = filters.resize(images, size)
        # A dim frame, such as 12 bits in a 16-bit file, is brought up to half range.
        images = images / (2 * images.amax(dim=(1, 2, 3), keepdim=True)).clamp(1 / 256, 1)
        ranged = images if depth is None else filters.resize(depth, size)
        share, planes = ranged[:, :1], []
        for channel in self.channels:
            if self.is_sensor(channel) and self.jump is not None:
                planes.append(ranged[:, -2:] * (cell / (SAMPLES_PER_CELL * self.depth_unit)))
            elif self.is_sensor(channel):
                planes.append(slopes.saturated(ranged, SAMPLES_PER_CELL * self.depth_unit))
            elif isinstance(channel, Edges):
                outlined = images if outline is None else images + filters.resize(outline, size)
                planes.append(channel(self._visible(outlined)))
            else:  # Depth is NaN where none was measured.
                own = channel(images, ranged[:, 1] / share[:, 0] if channel.needs_depth else None)
                planes.append(self._logs(own) if channel.intensity else own.nan_to_num())
        return [*planes, share]

    def _visible(self, images: Tensor) -> Tensor:
        """The images as the model sees them: gray if it is gray."""
        seen = [channel for channel in self.channels if channel.intensity]
        return seen[0](images, None) if len(seen) == 1 else images

    def _logs(self, planes: Tensor) -> Tensor:
        logs = planes.clamp_min(0).add_(self.log_offset).log_()
        if logs.shape[1] != 3:
            return logs
        return (constants.like(logs, *_OPPONENT).expand(len(logs), 3, 3) @ logs.flatten(2)).view_as(
            logs
        )
