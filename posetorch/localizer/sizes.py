"""Which apparent sizes are searched, in what order, and where depth leaves room for each."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.features import filters
from posetorch.features.channels import measured
from posetorch.geometry.camera import Camera
from posetorch.localizer.features.pyramid import RUNGS_PER_OCTAVE, Pyramid
from posetorch.localizer.model.part import Part
from posetorch.localizer.propose.correlation import lattice

AROUND_TAUGHT = (0.7, 1.4)  # Of the taught size: what a camera searches by default.
_SPANS = (0.1, 1.25)  # A part's diameter over the frame's short side; no view shows all of it.
_LEAST_RANGED = 32.0  # Pixels across: with depth, a part may be this small.
_NEAREST = 1.5  # Radii from the camera.
_BAND = 7  # The most rungs that share one budget of hypotheses.
_RUNG_REACH = 2 ** (0.75 / RUNGS_PER_OCTAVE)  # A rung serves sizes within this, with overlap.
_LEAST_SUPPORT = 0.03  # Of a part's disc, which a thin one covers.
_DEPTH_SAMPLES = 160  # Along a frame's short side, to tell which distances it has.


def scale_range(
    part: Part, camera: Camera, size: tuple[int, int], with_depth: bool
) -> tuple[float, float]:
    """The apparent sizes that a metric model searches by default, in frames of that `size`."""
    placement, reach = part.placement, part.reach
    assert placement.focal is not None and placement.pixels_per_mm is not None
    if reach is None:
        zoom = camera.focal / placement.focal
        return zoom * AROUND_TAUGHT[0], zoom * AROUND_TAUGHT[1]
    if reach.distances is not None:
        high, low = (camera.focal / (placement.pixels_per_mm * mm) for mm in reach.distances)
        return low, high
    least, most = (share * min(size) / 2 for share in _SPANS)
    least = min(least, _LEAST_RANGED / 2) if with_depth else least
    most = max(least, min(most, camera.focal / _NEAREST))
    return least / part.radius, most / part.radius


def bands(scales: tuple[float, ...]) -> list[tuple[float, ...]]:
    """The rungs in runs that are searched in turn. Large sizes cost least, so they come first."""
    count = math.ceil(len(scales) / _BAND)
    ends = [round(len(scales) * index / count) for index in range(count + 1)]
    return [scales[ends[index] : ends[index + 1]] for index in reversed(range(count))]


def _distances(part: Part, camera: Camera, scale: float) -> tuple[float, float]:
    """The least and the greatest z of the surface of a part that a rung serves."""
    assert part.placement.pixels_per_mm is not None
    z, radius = (
        pixels / part.placement.pixels_per_mm for pixels in (camera.focal / scale, part.radius)
    )
    return z / _RUNG_REACH - radius, z * _RUNG_REACH


def _sampled(depth: Tensor) -> Tensor:
    stride = max(1, min(depth.shape[-2:]) // _DEPTH_SAMPLES)
    return measured(depth[..., stride // 2 :: stride, stride // 2 :: stride], "sensor")[0]


def with_depth_for(
    part: Part, camera: Camera, scales: tuple[float, ...], depth: Tensor
) -> tuple[float, ...]:
    """The `scales` at whose distance `depth` (n, H, W) has something; if none has, all."""
    z = _sampled(depth)
    area, ranges = z[0].numel() / depth[0].numel(), [_distances(part, camera, s) for s in scales]
    near, far = constants.like(z, *((max(near, 0), far) for near, far in ranges)).T[..., None]
    z = z.flatten(1)[:, None]
    counts = ((z > near) & (z < far)).sum(dim=2).amax(dim=0).tolist()
    present = [
        count > _LEAST_SUPPORT * math.pi * (part.radius * scale) ** 2 * area
        for scale, count in zip(scales, counts, strict=True)
    ]
    return tuple(scale for scale, has in zip(scales, present, strict=True) if has) or scales


def allowed_by_depth(part: Part, camera: Camera, pyramid: Pyramid, depth: Tensor) -> Tensor:
    """(n, P) the places near which `depth` (n, 1, H, W) suits their size, or was not measured."""
    z, layers = _sampled(depth), []
    reach = round(part.radius / part.levels[0].cell / 2)
    for raster, scale in zip(pyramid.levels[0].rasters, pyramid.scales, strict=True):
        near, far = _distances(part, camera, scale)
        suits = filters.resize(((z < far) & ((z > near) | (z == 0))).to(z), lattice(raster))
        for kernel in ((2 * reach + 1, 1), (1, 2 * reach + 1)):
            suits = functional.avg_pool2d(suits, kernel, 1, (kernel[0] // 2, kernel[1] // 2))
        layers.append(suits.flatten(1))
    return torch.cat(layers, dim=1) > 2 * _LEAST_SUPPORT
