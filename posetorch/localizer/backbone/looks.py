"""What the network sees of a frame: overviews that all parts share, and close-ups of one."""

import math
import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.data.frames import Frames, to_float
from posetorch.features import filters
from posetorch.geometry import rotations
from posetorch.localizer.backbone.network import Network
from posetorch.localizer.backbone.tuning import Guiding

_ALIASING = 1.25  # An image is smoothed before it is sampled more coarsely than this.
_LEAST_VARIANCE = 1e-6  # Keeps the whitening of a blank frame finite.


class Lattice(NamedTuple):
    """A grid of patches that lies on an image.

    Poses here are (..., 6): x, y, roll, pitch, yaw, and the log of the part's radius.

    Attributes:
        x, y: The pixel at its middle.
        roll: Degrees by which it is turned.
        step: Pixels between its patches.
        size: Its rows and columns.
    """

    x: float
    y: float
    roll: float
    step: float
    size: tuple[int, int]

    def _origin(self, like: Tensor) -> tuple[Tensor, Tensor]:
        origin = constants.uploaded([self.x, self.y, self.roll, 0, 0, math.log(self.step)], like)
        return origin, rotations.in_plane(origin[2])

    def inward(self, poses: Tensor) -> Tensor:
        """`poses` in the image's pixels, as in patches from the grid's middle."""
        origin, turn = self._origin(poses)
        moved = poses - origin
        return torch.cat([moved[..., :2] @ turn / self.step, moved[..., 2:]], dim=-1)

    def outward(self, poses: Tensor) -> Tensor:
        """Undo `inward`."""
        origin, turn = self._origin(poses)
        return origin + torch.cat([poses[..., :2] @ turn.T * self.step, poses[..., 2:]], dim=-1)

    def cut(self, image: Tensor, patch: int) -> Tensor:
        """(1, C, rows x patch, columns x patch) of an `image` (1, C, H, W), with its border."""
        (height, width), spacing = image.shape[2:], self.step / patch
        if spacing > _ALIASING:
            image = filters.resize(image, (math.ceil(height / spacing), math.ceil(width / spacing)))
        size = self.size[0] * patch, self.size[1] * patch
        origin, turn = self._origin(image)
        pixels = origin[:2] + constants.constant(image, nodes, size) @ turn.T * spacing
        grid = (pixels + 0.5) * constants.like(image, 2 / width, 2 / height) - 1
        return functional.grid_sample(
            image, grid.view(1, *size, 2), "bicubic", "border", align_corners=False
        )


def nodes(size: tuple[int, int]) -> Tensor:
    """(rows x columns, 2) the x and y of a grid's nodes from its middle, row by row."""
    return torch.cartesian_prod(*(torch.arange(n) - (n - 1) / 2 for n in size)).flip(1)


class Look(NamedTuple):
    """The whitened `features` (D, rows x columns), of unit length, on a `lattice`."""

    lattice: Lattice
    features: Tensor


class Viewer:
    """One frame's looks.

    Features are whitened by the frame's own, so that what is common in it counts for little.
    """

    def __init__(self, network: Network, image: Tensor, patches: int, ridge: float) -> None:
        self._network, self._image = network, image
        self.step = max(network.patch, math.sqrt(image[0, 0].numel() / patches))
        whole = self._whole(0)
        features = self._features([whole])[0]
        self._mean = features.mean(dim=0)
        covariance = features.T.cov(correction=0)
        floor = ridge * covariance.diagonal().mean() + _LEAST_VARIANCE
        eye = constants.constant(features, torch.eye, len(covariance))
        root = torch.linalg.cholesky_ex(covariance + floor * eye).L
        self._whitening = torch.linalg.solve_triangular(root, eye, upper=False).T
        self._overviews = {0: Look(whole, self.whitened(features).T)}

    def whitened(self, features: Tensor) -> Tensor:
        """The network's `features` (..., D) as they are compared in this frame."""
        return functional.normalize((features - self._mean) @ self._whitening, dim=-1)

    def overview(self, octave: int) -> Look:
        """The whole frame, with patches `step` pixels apart times 2 to the `octave`."""
        if octave not in self._overviews:
            (self._overviews[octave],) = self.looks([self._whole(octave)])
        return self._overviews[octave]

    def looks(self, lattices: list[Lattice]) -> list[Look]:
        """The frame on `lattices` of one size."""
        features = self.whitened(self._features(lattices))
        return [Look(lattice, own.T) for lattice, own in zip(lattices, features, strict=True)]

    def _whole(self, octave: int) -> Lattice:
        (height, width), step = self._image.shape[2:], self.step * 2**octave
        size = max(1, round(height / step)), max(1, round(width / step))
        return Lattice((width - 1) / 2, (height - 1) / 2, 0.0, step, size)

    def _features(self, lattices: list[Lattice]) -> Tensor:
        cuts = torch.cat([lattice.cut(self._image, self._network.patch) for lattice in lattices])
        return self._network(cuts).flatten(2).mT


# By the identity of a `Frames`, for as long as it lives: every part is searched in the same one.
_viewers: dict[int, dict[object, Viewer]] = {}


def viewer(network: Network, frames: Frames, row: int, like: Tensor, tuning: Guiding) -> Viewer:
    """That of one of the `frames`, which is made once for all parts."""
    if id(frames) not in _viewers:
        _viewers[id(frames)] = {}
        weakref.finalize(frames, _viewers.pop, id(frames))
    held, key = _viewers[id(frames)], (network, row, like.dtype, tuning.patches, tuning.ridge)
    if key not in held:
        image = to_float(frames.images[row : row + 1], like.dtype)
        held[key] = Viewer(network, image, tuning.patches, tuning.ridge)
    return held[key]
