"""The model of a flat part at one cell size."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from posetorch.core.records import Record
from posetorch.localizer.model.level import Level

LOOK_SAMPLES = 3  # Along a cell's side, so that a look can be turned without aliasing.


@dataclass(frozen=True)
class Matching(Record, kind="tuning.matching"):
    """The constants of laying a flat part over frames. Gradients are in units of a usual edge."""

    noise: float = 0.12  # The deviation of a gradient where the part has no edge.
    slack: float = 0.2  # What an edge adds to that, as a share of itself: blur and wear change it.
    faint: float = 0.25  # A gradient of this strength counts as half an edge.
    hiss: float = 0.08  # One of this strength has little of a direction.
    alignment: float = 8.0  # The power of a cosine that is a half at 23 degrees.
    unlike: float = 0.55  # A gradient that is off by this share of an edge is half as near to it.
    least_contrast: float = 0.03  # Of the picture's: a blank place is not scaled up to a match.
    outline_contrast: float = 0.4  # The share of an outline's contrast that stands for the part's.
    probes: int = 96  # The cells whose median gives the contrast, to a few percent.
    inverted: bool = False  # Whether dark and light may be swapped.

    def edginess(self, energies: Tensor) -> Tensor:
        """From 0 to 1: how far gradients with those `energies` are edges."""
        return energies / (energies + self.faint**2)

    def variance(self, energies: Tensor) -> Tensor:
        """That of gradients with those `energies`."""
        return self.noise**2 + self.slack**2 * energies


def drawn(weights: Tensor, count: int) -> Tensor:
    """`count` cells, evenly spread and each about as often as its share of the `weights` (M,)."""
    shares = (weights + 1e-12).cumsum(0)
    steps = (torch.arange(count).to(weights) + 0.5) / count
    return (shares < shares[-1] * steps[:, None]).sum(dim=1)


@dataclass(kw_only=True)
class Pattern(Level, kind="localizer.pattern"):
    """A level whose mean is one picture's gradients, in units of its usual edge.

    Attributes:
        unit: That edge, in the pyramid's units.
        points: (2, M) where the frame is read, which the density is of. The `grid` is for alpha.
        slopes: (4, C, M) how the mean changes as a pose moves along the grid's x and y, and as
            its roll and its log scale rise.
        rim: (5, 2, M) given a mask, the gradient of a step onto it, 1 at most; then its slopes.
        mirrored: (A, 2 + C, M) for the fine level, the rim and the mean of the part's mirror image,
            in the A poses at which that is most like the part.
        looks: (V, C, side, side) for the coarsest level, the ways that the part may look, with
            several pixels to a cell.
    """

    unit: float
    points: Tensor
    slopes: Tensor
    rim: Tensor | None = None
    mirrored: Tensor | None = None
    looks: Tensor | None = None
    tuning: Matching = field(default_factory=Matching)
