"""Simple solids, from which the built-in parts are made."""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any

import torch

from posetorch.geometry import rotations
from posetorch.render.mesh import Mesh


def lathe(profile: Sequence[tuple[float, float]], color: Any, sides: int = 48) -> Mesh:
    """The solid that a `profile` of (x, radius) sweeps about the x axis.

    The profile runs towards +x along the outside, and ends on the axis or where it
    began.
    """
    turn = torch.arange(sides) * (2 * torch.pi / sides)
    here, after = torch.arange(sides), torch.arange(sides).roll(-1)
    faces = torch.cat(
        [
            torch.stack([here, after, after + sides], dim=1),
            torch.stack([here, after + sides, here + sides], dim=1),
        ]
    )
    bands = []
    for ends in pairwise(profile):
        rings = [
            torch.stack([torch.full_like(turn, x), r * turn.cos(), r * turn.sin()], dim=1)
            for x, r in ends
        ]
        bands.append(Mesh(torch.cat(rings), faces, color, closed=True))
    return Mesh.join(bands)


def box(size: Sequence[float], color: Any, tiles: int = 1) -> Mesh:
    """A box of `size` (x, y, z) about the origin, each side of `tiles` squared quads."""
    u, v = torch.cartesian_prod(*[torch.linspace(-1, 1, tiles + 1)] * 2).T
    first = torch.arange(len(u)).view(tiles + 1, -1)[:-1, :-1].reshape(-1, 1)
    below = tiles + 1
    faces = (first + torch.tensor([0, below, below + 1, 0, below + 1, 1])).view(-1, 3)
    sides = []
    for axis, sign in product(range(3), (-1.0, 1.0)):
        points = torch.stack([torch.full_like(u, sign), u, v * sign], dim=1)
        corners = points.roll(axis, dims=1) * torch.tensor(size) / 2
        sides.append(Mesh(corners, faces, color, closed=True))
    return Mesh.join(sides)


def peg(
    radius: float, height: float, color: Any, x: float, y: float, z: float, sides: int = 24
) -> Mesh:
    """A cylinder or prism that stands on the plane `z`, towards the camera."""
    solid = lathe([(0, 0), (0, radius), (height, radius), (height, 0)], color, sides)
    return solid.moved((x, y, z), rotations.about("y", torch.tensor(90.0)))
