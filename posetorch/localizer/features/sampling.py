"""Reading a pyramid on a grid that a pose has moved, turned and scaled."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from posetorch.features.pyramid import Atlas
from posetorch.geometry import rotations
from posetorch.localizer.features.planes import Plane


@cache
def _generator(spins: tuple[int, ...]) -> Any:
    """Of the turn of planes with these `spins`, in which +k is followed by its -k."""
    columns = range(len(spins))
    return tuple(
        tuple(spin * (column == row + (1 if spin > 0 else -1)) for column in columns)
        for row, spin in enumerate(spins)
    )


def unspin(planes: Sequence[Plane], values: Tensor, roll: Tensor) -> Tensor:
    """Directions among `values` (..., C, M) as seen from a frame at `roll` (...)."""
    return rotations.turn(_generator(tuple(plane.spin for plane in planes)), roll) @ values


def _affine(turn: Tensor, pose: Tensor, warp: Tensor | None) -> Tensor:
    linear = turn * pose[..., 5:, None].exp()
    return torch.cat([linear if warp is None else warp @ linear, pose[..., :2, None]], dim=-1)


def affine(pose: Tensor, warp: Tensor | None = None) -> Tensor:
    """(..., 2, 3) from the part's grid to pixels.

    Args:
        pose: (..., 6) x, y, roll, pitch, yaw and log scale.
        warp: (..., 2, 2) how the camera stretches what is off its axis.
    """
    return _affine(rotations.in_plane(pose[..., 2]), pose, warp)


def sample(
    planes: Sequence[Plane],
    atlas: Atlas,
    pose: Tensor,
    warp: Tensor | None,
    points: Tensor,
    layer: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Pösl's c_A: the features at the `points` (3, M) of a grid at `pose` (n, ..., 6).

    Returns:
        The `affine`; the features (n, ..., C, M), unspun; and the atlas's further planes.
    """
    spins = tuple(plane.spin for plane in planes)
    turns = rotations.turn(_generator((1, -1, *spins)), pose[..., 2])  # The grid's, then theirs.
    placed = _affine(turns[..., :2, :2].mT, pose, warp)
    own, further = atlas.read(placed, points, layer).tensor_split([len(planes)], dim=-2)
    return placed, turns[..., 2:, 2:] @ own if any(spins) else own, further
