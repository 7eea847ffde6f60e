"""The features of a flat part: gradients, which a change of contrast only multiplies."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.features import filters
from posetorch.features.channels import Channel, Color, Gray
from posetorch.features.pyramid import Layer, Raster
from posetorch.localizer.features.dense import SAMPLES_PER_CELL
from posetorch.localizer.features.planes import Extractor, Plane

_HUES = ((0.5, -0.5, 0.0), (0.29, 0.29, -0.58))  # An edge in one colour counts as in the luma.


def energy(gradients: Tensor) -> Tensor:
    """(..., M) the squared length of `gradients` (..., C, M)."""
    return (gradients * gradients).sum(dim=-2)


def resampled(planes: Tensor, step: float, wanted: float) -> Layer:
    """`planes` (n, C, h, w) whose samples are a `step` apart, with them exactly as `wanted`.

    Unlike fitting a whole number of samples to the frame, this blurs frames of any size alike.
    """
    if wanted != step:
        planes = functional.interpolate(
            planes, scale_factor=step / wanted, mode="bilinear", antialias=True
        )
    origin, shape = wanted / 2 - 0.5, (planes.shape[2], planes.shape[3])
    return planes, Raster(shape, (origin, origin), (wanted, wanted))


@dataclass
class GradientFeatures(Extractor, kind="features.gradients"):
    """The steps across and down of the luma; for colour, then those of two hues.

    Attributes:
        cells: Those that the levels are blurred for, coarse to fine, in pixels at scale 1. They
            need not halve, and stand for the ones that `layers` is given.
        blur: The Gaussian's sigma, in cells.
    """

    cells: list[float]
    blur: float = 0.45

    @classmethod
    def of(cls, channel: Channel, cells: list[float], unit: float) -> "GradientFeatures":
        """For a gray or a colour `channel`, with gradients measured in that `unit`."""
        pair = [Plane(noise=unit, clutter=1.0, spin=spin) for spin in (1, -1)]
        return cls([channel], None, 1.0, pair * (3 if isinstance(channel, Color) else 1), cells)

    def _intensities(self, images: Tensor) -> Tensor:
        luma = Gray()(images)
        if not isinstance(self.channels[0], Color):
            return luma
        hues = constants.like(images, *_HUES) @ images.flatten(2)
        return torch.cat([luma, hues.unflatten(2, images.shape[2:])], dim=1)

    def layers(
        self,
        images: Tensor,
        depth: Tensor | None,
        masks: Tensor | None,
        outline: Tensor | None,
        cells: Sequence[float],
        scale: float,
    ) -> list[Layer]:
        step, layers = 1.0, list[Layer]()
        for index, cell in reversed([*enumerate(self.cells)]):
            # Only the correlation needs samples between the pixels.
            wanted = max(cell * scale / SAMPLES_PER_CELL, float(index > 0))
            images, raster = resampled(images, step, step := wanted)
            samples = cell * scale / step
            planes = filters.gaussian_blur(self._intensities(images), self.blur * samples)
            gradients = torch.stack(filters.differences(planes), dim=2).flatten(1, 2)
            layers.insert(0, (gradients.mul_(samples / self.planes[0].noise), raster))
        return layers
