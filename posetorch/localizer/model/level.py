"""The model of a part at one cell size."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from posetorch.bases.directions import Basis
from posetorch.core import constants
from posetorch.core.records import Record
from posetorch.localizer.features.planes import Plane
from posetorch.localizer.model.gaussian import Gaussian


@dataclass
class Level(Record, kind="localizer.level"):
    """The density of the features on one grid, and what else was learnt there.

    Attributes:
        cell: The grid's spacing, in the training views' pixels.
        grid: (2, M) the cells, from the part's pivot at roll 0.
        ring: (2, R) places just outside the part, which show its backdrop.
        density: Of the features; with `alpha`, of the part's share of them.
        alpha: (L, 1, M) in the basis: the share of each cell that the part covers.
        relative_depth: (L, 1, M) likewise: mm from the pivot to the surface, times alpha.
    """

    cell: float
    grid: Tensor
    ring: Tensor
    basis: Basis
    density: Gaussian
    alpha: Tensor | None = None
    relative_depth: Tensor | None = None

    def square(self) -> tuple[Tensor, Tensor]:
        """For each pixel (side, side) of a picture, the nearest cell and whether it is one."""
        cells = ((self.grid - self.grid.amin(dim=1, keepdim=True)).T / self.cell).round()
        side = 4 * (int(cells.max()) // 4 + 1)  # A multiple of 4 transforms quickly.
        steps = torch.arange(side).to(cells)
        away, nearest = torch.cdist(torch.cartesian_prod(steps, steps).flip(1), cells).min(dim=1)
        return nearest.view(side, side), (away < 0.5).view(side, side).to(cells)

    def covered(self, design: Tensor) -> Tensor:
        """(..., M) alpha at the basis values `design` (..., L); all 1 without an outline."""
        if self.alpha is None:
            return design.new_ones(*design.shape[:-1], self.grid.shape[1])
        return (design @ self.alpha[:, 0]).clamp(0, 1)


def backdrop(planes: Sequence[Plane], ring: Tensor) -> Tensor:
    """(..., C, 1) what to expect behind the part, from a `ring` (..., C, R) around it."""
    middle = ring.median(dim=-1, keepdim=True).values
    return middle * constants.like(ring, *((not plane.outline,) for plane in planes))
