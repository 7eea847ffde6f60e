"""`Texture`: pictures wrapped around a mesh."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core.errors import InputError
from posetorch.core.records import Record
from posetorch.data.frames import to_float


@dataclass(eq=False)
class Texture(Record, kind="texture"):
    """The pictures on a mesh, and each vertex's place in them.

    Attributes:
        images: Each (3, H, W) uint8.
        uv: (V, 2) from 0 at a picture's lower left corner to 1. Beyond that it repeats.
        index: (V,) int64, which picture; -1 for none. A face's corners agree in it.
        tint: (V, 3) multiplies the picture's colour, and is the colour where there is none.
    """

    images: list[Tensor]
    uv: Tensor
    index: Tensor
    tint: Tensor

    def __post_init__(self) -> None:
        count = len(self.index)
        if self.uv.shape != (count, 2) or self.tint.shape != (count, 3):
            raise InputError("texture: expected uv (V, 2), index (V,) and tint (V, 3)")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Texture) or len(self.images) != len(other.images):
            return False
        mine, theirs = ((t.uv, t.index, t.tint, *t.images) for t in (self, other))
        return all(map(torch.equal, mine, theirs))

    @classmethod
    def plain(cls, colors: Tensor) -> "Texture":
        """No pictures: only the `colors` (V, 3)."""
        return cls([], torch.zeros(len(colors), 2), torch.full((len(colors),), -1), colors)

    @classmethod
    def join(cls, parts: Sequence["Texture"]) -> "Texture":
        """The texture of the meshes that `parts` belong to, as one mesh."""
        images: list[Tensor] = []
        indices = []
        for part in parts:
            indices.append(part.index + len(images) * (part.index >= 0))
            images += part.images
        uv, tint = torch.cat([p.uv for p in parts]), torch.cat([p.tint for p in parts])
        return cls(images, uv, torch.cat(indices), tint)

    @cached_property
    def _reduced(self) -> dict[tuple[int, int, torch.device], Tensor]:
        return {}

    def _level(self, image: int, level: int, device: torch.device) -> Tensor:
        """(1, 3, h, w) floats: a picture halved `level` times."""
        if (image, level, device) not in self._reduced:
            pixels = to_float(self.images[image].to(device))[None]
            size = max(1, pixels.shape[2] >> level), max(1, pixels.shape[3] >> level)
            self._reduced[image, level, device] = functional.adaptive_avg_pool2d(pixels, size)
        return self._reduced[image, level, device]

    def sample(self, uv: Tensor, image: int, level: int = 0) -> Tensor:
        """(3, M) the colours at `uv` (2, M) of one picture, halved `level` times."""
        u, v = uv - (uv - 0.5).mul_(1 - 1e-5).round_()  # 0 and 1 stay on their own sides.
        grid = torch.stack([2 * u - 1, 1 - 2 * v], dim=1)[None, None]
        pixels = self._level(image, level, uv.device)
        colors = functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
        return colors[0, :, 0]

    def at(self, uv: Tensor, index: Tensor, level: Tensor) -> Tensor:
        """(3, M) as `sample`, for an `index` and a `level` (M,) each; 1 where `index` is -1."""
        stride = len(self.images) + 1
        kind = index + 1 + stride * level
        kinds = kind.bincount().nonzero()[:, 0].tolist()
        if len(kinds) == 1 and kinds[0] % stride:
            return self.sample(uv, kinds[0] % stride - 1, kinds[0] // stride)
        colors = uv.new_ones(3, len(kind))
        for one in kinds:
            if one % stride:
                rows = (kind == one).nonzero()[:, 0]
                colors[:, rows] = self.sample(uv[:, rows], one % stride - 1, one // stride)
        return colors

    def colors(self) -> Tensor:
        """(V, 3) at the vertices."""
        return self.tint * self.at(self.uv.T, self.index, torch.zeros_like(self.index)).T

    def density(self, vertices: Tensor, faces: Tensor) -> Tensor:
        """(len(images),) each picture's mean texels per mm on a mesh."""
        flat = functional.pad(self.uv, (0, 1))
        areas = []
        for a, b, c in (points[faces].unbind(dim=1) for points in (flat, vertices)):
            area = torch.linalg.cross(b - a, c - a).norm(dim=1)
            areas.append((self.index[faces[:, 0]] + 1).bincount(area, len(self.images) + 1)[1:])
        texels = torch.tensor([image[0].numel() for image in self.images])
        return (texels * areas[0] / areas[1].clamp_min(1e-12)).sqrt()
