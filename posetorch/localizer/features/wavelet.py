"""Pösl's features: the low-pass coefficients of a Johnston wavelet transform."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.features.channels import Channel, measured
from posetorch.features.pyramid import Layer, Raster
from posetorch.features.wavelets import low_pass, wavelet_features
from posetorch.localizer.features.planes import LEAST_RISE, Extractor

_DEVIATIONS_ACROSS = 8  # A part is about this many of its depth's median deviations deep.
_FARTHEST = 0.25  # The relief's gray far behind the part, well clear of the logarithm's floor.
_LEAST_MEASURED = 0.4  # Of a 3 x 3 block; with less, its depth is a hole.


@dataclass
class WaveletFeatures(Extractor, kind="features.wavelets"):
    """One coefficient a cell, on the frame's own grid whatever the part's scale.

    Attributes:
        depth_unit: The part's extent in depth.
        taps: The filter's length.
    """

    taps: int = 8

    def measuring(self, depth: Tensor, cell: float) -> Self:
        middle = depth.flatten(1).nanmedian(dim=1).values[:, None, None]
        extent = _DEVIATIONS_ACROSS * float((depth - middle).abs().nanmedian())
        return replace(self, depth_unit=max(extent, LEAST_RISE))

    def layers(
        self,
        images: Tensor,
        depth: Tensor | None,
        masks: Tensor | None,
        outline: Tensor | None,
        cells: Sequence[float],
        scale: float,
    ) -> list[Layer]:
        layers = []
        for cell in cells:
            shares = None if masks is None else functional.avg_pool2d(masks, int(cell))
            planes, first = self.joined(self.raw(images, depth, cell), shares), (cell - 1) / 2
            shape = (planes.shape[2], planes.shape[3])
            layers.append((planes, Raster(shape, (first, first), (cell, cell))))
        return layers

    def raw(
        self, images: Tensor, depth: Tensor | None, cell: float, outline: Tensor | None = None
    ) -> list[Tensor]:
        given = torch.ones_like(images[:, 0]) if depth is None else depth
        planes = [self._transform(c, images, given, int(cell)) for c in self.channels]
        return [*planes, torch.ones_like(planes[0][:, :1])]

    def _transform(self, channel: Channel, images: Tensor, depth: Tensor, cell: int) -> Tensor:
        if self.is_sensor(channel):
            return wavelet_features(self._relief(depth), cell, self.taps)
        if self.depth_kind == "sensor":
            depth = depth.where(depth > 0, torch.nan)
        planes = channel(images, depth).nan_to_num(0, 0, 0)
        transform = wavelet_features if channel.intensity else low_pass
        return transform(planes, cell, self.taps)

    def _relief(self, depth: Tensor) -> Tensor:
        """Sensor depth as a picture: white at the nearest point, and darker behind it."""
        both = torch.stack(measured(depth, "sensor"), dim=1)
        total, share = functional.avg_pool2d(both, 3, 1, 1).split(1, dim=1)
        filled = (total / share.clamp_min(1e-6)).where(share > _LEAST_MEASURED, torch.inf)
        behind = filled - filled.amin(dim=(2, 3), keepdim=True).nan_to_num(posinf=0)
        return 1 - (1 - _FARTHEST) * (behind / self.depth_unit).clamp_max(1)
