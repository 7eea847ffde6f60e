"""Angles in degrees, and the convention R = Rz(roll) Rx(pitch) Ry(yaw)."""

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.core.precision import full_precision

_GENERATORS = {
    "x": ((0, 0, 0), (0, 0, -1), (0, 1, 0)),
    "y": ((0, 0, 1), (0, 0, 0), (-1, 0, 0)),
    "z": ((0, -1, 0), (1, 0, 0), (0, 0, 0)),
}


def wrap(angle: Tensor, low: float = -180.0) -> Tensor:
    """The same angle in [low, low + 360)."""
    wrapped = (angle - low).remainder(360.0) + low
    return wrapped.masked_fill(wrapped >= low + 360.0, low)  # Rounding can reach it.


def _sinusoids(listed: Any) -> Tensor:
    """(2, ..., n, n) the rate and the phase of the sine that each entry of a `turn` is."""
    generator = torch.tensor(listed, dtype=torch.float64)
    rates = generator + generator.abs().sum(dim=-1).diag_embed()
    phases = torch.eye(generator.shape[-1], dtype=torch.float64).expand_as(rates) * (math.pi / 2)
    return torch.stack([rates.deg2rad(), phases])


def turn(generator: Any, angle: Tensor) -> Tensor:
    """exp(`angle` (...) times a `generator`), which turns separate pairs of axes: (..., n, n).

    The generator is nested tuples, in turns per turn. One sine for the whole matrix is two
    kernel launches, where stacking its entries is seven.
    """
    rates, phases = constants.constant(angle, _sinusoids, generator)
    return phases.addcmul(rates, angle[..., None, None]).sin()


def in_plane(angle: Tensor) -> Tensor:
    """Rotations (..., 2, 2) by `angle` (...), from x towards y."""
    return turn(((0, -1), (1, 0)), angle)


def about(axis: str, angle: Tensor) -> Tensor:
    """Right-handed rotations (..., 3, 3) by `angle` (...) about "x", "y" or "z"."""
    return turn(_GENERATORS[axis], angle if angle.is_floating_point() else angle.float())


def from_angles(pitch: Tensor, yaw: Tensor, roll: Tensor) -> Tensor:
    """Object-to-camera rotations (..., 3, 3)."""
    return composed(torch.stack(torch.broadcast_tensors(roll, pitch, yaw), dim=-1) * 1.0, "zxy")


def composed(angles: Tensor, axes: str) -> Tensor:
    """The product (..., 3, 3) of the rotations by `angles` (..., k) about k `axes`, in order."""
    with full_precision(angles.device):
        return reduce(torch.matmul, turn(tuple(map(_GENERATORS.get, axes)), angles).unbind(-3))


def to_angles(rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pitch in [-90, 90], yaw and roll, each (...), of rotations (..., 3, 3)."""
    first, _, last = rotation.unbind(-1)
    left, up, ahead = rotation[..., 2, :].unbind(-1)
    pitch, yaw = torch.atan2(up, torch.hypot(left, ahead)), torch.atan2(-left, ahead)
    # Roll is read after undoing yaw, so the two stay consistent at the poles.
    x, y, _ = (first * yaw.cos()[..., None]).addcmul(last, yaw.sin()[..., None]).unbind(-1)
    roll = torch.atan2(y, x).rad2deg()
    return pitch.rad2deg(), yaw.rad2deg(), roll.masked_fill(roll >= 180, -180)


def geodesic(first: Tensor, second: Tensor) -> Tensor:
    """The angle (...) of the rotation that takes `first` to `second` (..., 3, 3)."""
    with full_precision(first.device):
        turn = first.mT @ second
    sine = torch.linalg.matrix_norm(turn - turn.mT) / 8**0.5
    cosine = (turn.diagonal(dim1=-2, dim2=-1).sum(-1) - 1) / 2
    return torch.atan2(sine, cosine).rad2deg()


def from_vector(vector: Tensor) -> Tensor:
    """The rotations (..., 3, 3) about `vector` (..., 3) by its length, in degrees."""
    generators = constants.like(vector, *_GENERATORS.values()).flatten(1)
    with full_precision(vector.device):
        cross = (vector.deg2rad() @ generators).unflatten(-1, (3, 3))
        halves = vector.norm(dim=-1)[..., None, None] / 180  # Half turns, as sinc takes them.
        eye = constants.constant(vector, torch.eye, 3)
        return eye + halves.sinc() * cross + (halves / 2).sinc().square() / 2 * (cross @ cross)
