"""Whole frames of parts in clutter, still or moving, with their true poses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from posetorch.core.errors import whole
from posetorch.data.views import Views
from posetorch.datasets.scenes import clutter
from posetorch.geometry import perspective, rotations
from posetorch.geometry.camera import Camera
from posetorch.render.mesh import Mesh
from posetorch.render.renderer import render

_AMBIENT = 0.45
# The film's part sways this far either way: in degrees, and in shares of the frame and distance.
_TILT, _ROLL, _ACROSS, _NEARER = 15.0, 25.0, 0.22, 0.06


def still(meshes: Sequence[Mesh], matrices: Tensor, camera: Camera, seed: int = 0) -> Tensor:
    """(1, 3, H, W) uint8: each of the `meshes` at its pose (n, 4, 4), before clutter."""
    assert camera.size is not None
    placed = [m.moved(pose[:3, 3], pose[:3, :3]) for m, pose in zip(meshes, matrices, strict=True)]
    size = camera.size[::-1]
    looks: dict[str, Any] = {
        "camera": camera,
        "ambient": _AMBIENT,
        "background": clutter(1, size, seed),
    }
    return render(Mesh.join(placed), torch.eye(3), (0, 0, 0), size=size, **looks).images


def film(mesh: Mesh, camera: Camera, distance: float, frames: int = 60, seed: int = 0) -> Views:
    """One loop of a part that sways before clutter, about `distance` mm from the `camera`."""
    assert camera.size is not None
    phase = torch.arange(whole("frames", frames)) * (2 * torch.pi / frames)
    sin, cos, size = phase.sin(), phase.cos(), camera.size[::-1]
    pixels = torch.tensor(camera.size) * (0.5 + _ACROSS * torch.stack([sin, cos / 2], dim=1))
    shift = camera.rays(pixels) * (distance * (1 + _NEARER * cos))[:, None]
    turn = perspective.facing(shift) @ rotations.from_angles(_TILT * sin, _TILT * cos, _ROLL * sin)
    behind = clutter(1, size, seed)
    seen = render(mesh, turn, shift, size=size, camera=camera, ambient=_AMBIENT, background=behind)
    poses = perspective.apparent(turn, shift, camera)
    columns: dict[str, Any] = poses.replace(matrix=perspective.transform(turn, shift)).columns
    return Views(seen.images, camera=camera, **columns)
