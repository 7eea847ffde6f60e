"""`Sight`: the pixels of some windows, and where a camera draws a rigid part in them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.geometry import rotations
from posetorch.geometry.camera import Camera


class Rigid(NamedTuple):
    """(n, k) metric poses.

    Attributes:
        rotation: (n, k, 3, 3) from the upright part to the camera.
        point: (n, k, 3) its pivot, in mm.
    """

    rotation: Tensor
    point: Tensor

    def moved(self, step: Tensor) -> "Rigid":
        """Turned about the pivot by `step[..., :3]` degrees, and shifted by the next three."""
        turn = rotations.from_vector(step[..., :3])
        return Rigid(turn @ self.rotation, self.point + step[..., 3:6])

    def turned(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Two (n, k, m, 3) in the camera's axes, from `vectors` (n, k, m, 6) in the part's."""
        both = vectors.reshape(*vectors.shape[:2], -1, 3) @ self.rotation.mT
        return both[:, :, ::2], both[:, :, 1::2]


def slopes(arms: Tensor, gradients: Tensor) -> Tensor:
    """(..., 6) along a `Rigid.moved` step, from the `gradients` (..., 3) at points `arms` out."""
    return torch.cat([torch.linalg.cross(arms, gradients).deg2rad(), gradients], dim=-1)


class Sight(NamedTuple):
    """n windows of frames.

    Attributes:
        images: (n, C, H, W) float.
        depth: (n, 1, H, W) mm along z, and 0 where none was measured.
        corners: (n, 2) each window's first pixel in its frame.
        moved: (n,) by how many pixels the depth was moved onto the images.
    """

    images: Tensor
    depth: Tensor | None
    corners: Tensor
    camera: Camera
    moved: Tensor | None = None

    def grid(self, points: Tensor) -> Tensor:
        """(n, k, m, 2) where `points` (n, k, m, 3) are, with the window from -1 to 1."""
        pixels = self.camera.project(points) - (self.corners - 0.5)[:, None, None]
        return pixels * self.pixel() - 1

    def pixel(self) -> Tensor:
        """(2,) the size of a pixel on that `grid`."""
        return constants.like(self.images, *(2 / side for side in self.images.shape[:1:-1]))

    def colors(self, grid: Tensor) -> Tensor:
        """(n, C, k, ...) on a `grid` (n, k, ..., 2)."""
        values = functional.grid_sample(
            self.images, grid.flatten(2, -2), padding_mode="border", align_corners=False
        )
        return values.unflatten(3, grid.shape[2:-1])

    def z(self, grid: Tensor) -> Tensor:
        """(n, k, m) the depth nearest to a `grid` (n, k, m, 2); 0 beyond the window."""
        assert self.depth is not None
        return functional.grid_sample(self.depth, grid, "nearest", align_corners=False)[:, 0]
