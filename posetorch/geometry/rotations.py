"""Angles in degrees, and the convention R = Rz(roll) Rx(pitch) Ry(yaw)."""

import torch
from torch import Tensor


def wrap(angle: Tensor, low: float = -180.0) -> Tensor:
    """The same angle in [low, low + 360)."""
    wrapped = (angle - low).remainder(360.0) + low
    return wrapped.masked_fill(wrapped >= low + 360.0, low)  # Rounding can reach it.


def about(axis: str, angle: Tensor) -> Tensor:
    """Right-handed rotations (..., 3, 3) by `angle` (...) about "x", "y" or "z"."""
    radians = angle.deg2rad()
    cos, sin = radians.cos(), radians.sin()
    one, nil = torch.ones_like(cos), torch.zeros_like(cos)
    entries = {
        "x": (one, nil, nil, nil, cos, -sin, nil, sin, cos),
        "y": (cos, nil, sin, nil, one, nil, -sin, nil, cos),
        "z": (cos, -sin, nil, sin, cos, nil, nil, nil, one),
    }[axis]
    return torch.stack(entries, dim=-1).unflatten(-1, (3, 3))


def from_angles(pitch: Tensor, yaw: Tensor, roll: Tensor) -> Tensor:
    """Object-to-camera rotations (..., 3, 3)."""
    return about("z", roll) @ about("x", pitch) @ about("y", yaw)


def to_angles(rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pitch in [-90, 90], yaw and roll, each (...), of rotations (..., 3, 3)."""
    left, up, ahead = rotation[..., 2, :].unbind(-1)
    pitch = torch.atan2(up, torch.hypot(left, ahead))
    yaw = torch.atan2(-left, ahead)
    # Roll is read after undoing yaw, so the two stay consistent at the poles.
    column = rotation[..., 0] * yaw.cos()[..., None]
    column = column + rotation[..., 2] * yaw.sin()[..., None]
    roll = torch.atan2(column[..., 1], column[..., 0])
    return pitch.rad2deg(), yaw.rad2deg(), wrap(roll.rad2deg())


def geodesic(first: Tensor, second: Tensor) -> Tensor:
    """The angle (...) of the rotation that takes `first` to `second` (..., 3, 3)."""
    turn = first.mT @ second
    sine = torch.linalg.matrix_norm(turn - turn.mT) / 8**0.5
    cosine = (turn.diagonal(dim1=-2, dim2=-1).sum(-1) - 1) / 2
    return torch.atan2(sine, cosine).rad2deg()
