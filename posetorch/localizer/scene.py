"""`Scene`: everything that a search reads of a batch of frames."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.features.pyramid import Atlas, Raster
from posetorch.geometry import perspective
from posetorch.geometry.camera import Camera
from posetorch.localizer.features.pyramid import Pyramid

_NODES = 33  # Along each side of a frame. A lens changes slowly enough to interpolate them.


def _lens_field(camera: Camera, size: tuple[int, int], corner: tuple[int, int]) -> Tensor:
    x, y = (torch.linspace(0, n - 1, _NODES) + at for n, at in zip(size[::-1], corner, strict=True))
    pixels = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1)
    warps, lengths = perspective.stretch(camera, pixels)[0], camera.rays(pixels).norm(dim=-1)
    return torch.cat([warps.flatten(2).movedim(2, 0), lengths[None]])


def lens_atlas(
    camera: Camera | None, size: tuple[int, int], corners: list[tuple[int, int]], like: Tensor
) -> Atlas | None:
    """Over windows of `size` at `corners`: `perspective.stretch`'s warp, and the ray's length."""
    if camera is None:
        return None
    fields = torch.stack([constants.constant(like, _lens_field, camera, size, c) for c in corners])
    height, width = (max(side - 1, 1) / (_NODES - 1) for side in size)
    return Atlas(fields, (Raster((_NODES, _NODES), (0, 0), (width, height)),))


def along_rays(depth: Tensor, kind: str | None, lens: Atlas | None) -> Tensor:
    """Sensor `depth` (n, H, W) as the distance from the camera, if that is known.

    Unlike z, that slopes the same way over the part wherever in the frame it is. Another
    `kind` of depth is left as it is.
    """
    if lens is None or kind != "sensor":
        return depth
    lengths = lens.samples[:, 4:]
    return (
        depth
        * functional.interpolate(lengths, depth.shape[1:], mode="bilinear", align_corners=True)[
            :, 0
        ]
    )


class Scene(NamedTuple):
    """n frames, or windows of them, with all positions in their own pixels.

    Attributes:
        lens: The `lens_atlas`, if there is a camera.
        boxes: (n, 4) the left, top, right and bottom of a box around the part.
        reach: How far the part's pivot may be from a box's middle, in pixels.
    """

    pyramid: Pyramid
    lens: Atlas | None = None
    boxes: Tensor | None = None
    reach: float = 0.0

    def warp(self, pose: Tensor) -> Tensor | None:
        """(n, k, 2, 2) how the camera stretches a part at `pose` (n, k, 6)."""
        if self.lens is None:
            return None
        there = functional.pad(pose.detach()[..., :2, None], (2, 0))
        values = self.lens.read(there, constants.like(pose, (0,), (0,), (1,)))
        return values[..., :4, 0].unflatten(-1, (2, 2))

    def middles(self) -> Tensor:
        """(n, 2) of the boxes."""
        assert self.boxes is not None
        return self.boxes[:, :2].lerp(self.boxes[:, 2:], 0.5)
