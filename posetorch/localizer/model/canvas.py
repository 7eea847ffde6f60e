"""Reading one picture's gradients on a flat part's grid."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.features.channels import Channel, Gray
from posetorch.features.pyramid import Atlas, homogeneous
from posetorch.geometry import rotations
from posetorch.localizer.features import sampling
from posetorch.localizer.features.gradients import GradientFeatures, energy, resampled
from posetorch.localizer.picture import Picture

_MARGIN = 3  # Coarse cells that the blur reaches.
_TOUCHED = 0.003  # A cell with this share of the part feels its edges.


def lattice(reach: int, like: Tensor, samples: int = 1) -> Tensor:
    """(2, M) a square of cells, row by row, or that many `samples` along the side of each."""
    side = (2 * reach + 1) * samples
    steps = (torch.arange(side).to(like) - (side - 1) / 2) / samples
    return torch.cartesian_prod(steps, steps).flip(1).T


class Canvas:
    """A picture with a margin, at each of the `cells`.

    Attributes:
        image: If it is masked, less the colour of the part's rim, and 0 beyond that. What is left
            of the outline then does not depend on the backdrop.
        known: 1 for the pixels that the picture tells of.
        pose: (1, 6) of the pivot.
        gradients, rims: For each level, those of the `image`, and of a step onto what is `known`.
        peaks: The strongest of each of the `rims`.
    """

    def __init__(self, picture: Picture, channel: Channel, cells: list[float]) -> None:
        self.masked, self.scale, self.cells = picture.masked, math.exp(picture.pose[5]), cells
        (middle, radius), self.span = picture.circle(), picture.span()
        sides = (math.ceil(_MARGIN * cells[0] * self.scale),) * 4
        self.cover = functional.pad(picture.cover, sides)
        self.known = self.cover if self.masked else functional.pad(picture.cover * 0 + 1, sides)
        image = functional.pad(picture.image, sides, mode="replicate")
        if self.masked:
            rim = self.known * functional.max_pool2d(1 - self.known, 3, 1, 1)
            image = self.known * (image - (image * rim).sum(dim=(2, 3), keepdim=True) / rim.sum())
        self.image, self.radius = image, radius / self.scale
        self.pose = torch.cat([middle + sides[0], picture.pose[2:]])[None]
        self.planes = GradientFeatures.of(channel, cells, 1.0).planes
        self.gradients, self.rims = self._levels(channel, image), self._levels(Gray(), self.known)
        self.peaks = [float(energy(rim.samples.flatten(2)).max().sqrt()) for rim in self.rims]

    def _levels(self, channel: Channel, image: Tensor) -> list[Atlas]:
        extractor = GradientFeatures.of(channel, self.cells, 1.0)
        layers = extractor.layers(image, None, None, None, self.cells, self.scale)
        return [Atlas.of([layer]) for layer in layers]

    def read(self, atlas: Atlas, points: Tensor, poses: Tensor | None = None) -> Tensor:
        """(k, C, M) at the `points` (2, M) of a grid at `poses` (k, 6); by default the part's."""
        planes, poses = self.planes[: atlas.samples.shape[1]], self.pose if poses is None else poses
        return sampling.sample(planes, atlas, poses[None], None, homogeneous(points), None)[1][0]

    def sloped(self, atlas: Atlas, points: Tensor) -> Tensor:
        """(5, C, M): `read`, then its slopes as `Pattern` has them."""
        step = atlas.rasters[0].step[0] / self.scale / 2
        steps = points.new_tensor(
            [step, step, math.degrees(step / self.radius), step / self.radius]
        )
        along = rotations.in_plane(self.pose[0, 2]).T * self.scale
        nudges = torch.block_diag(along, torch.eye(4).to(along)[[0, 3]]) * steps[:, None]
        ahead, behind = (self.read(atlas, points, self.pose + side * nudges) for side in (1, -1))
        return torch.cat([self.read(atlas, points), (ahead - behind) / (2 * steps[:, None, None])])

    def share(self, plane: Tensor, points: Tensor, reach: float) -> Tensor:
        """(M,) the mean of a `plane` (1, 1, H, W) within about `reach` of the `points`."""
        atlas = Atlas.of([resampled(plane, 1.0, max(1.0, reach * self.scale))])
        return atlas.read(sampling.affine(self.pose), homogeneous(points))[0, 0]

    def learnt(self, points: Tensor, cell: float) -> Tensor:
        """(M,) true for the `points` that the part's edges reach, and that the picture tells of."""
        near = self.share(self.cover, points, cell) > _TOUCHED
        return near if self.masked else near & (self.share(self.known, points, cell / 4) > 0.5)

    def grid(self, cell: float, roll: float = 0.0) -> Tensor:
        """(2, M) those that are `learnt` of a lattice that is turned by `roll`."""
        square = lattice(math.ceil(self.radius / cell) + 1, self.pose) * cell
        turned = rotations.in_plane(square.new_tensor(roll)) @ square
        return turned[:, self.learnt(turned, cell)]
