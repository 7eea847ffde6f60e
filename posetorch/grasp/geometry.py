"""How a part rests on the belt.

The belt's frame has x and y in the belt and z into it, as a camera above would. The
part's axis points to its raised end: pitch is its tilt, and yaw its heading.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from posetorch.core.errors import positive
from posetorch.core.records import Record
from posetorch.geometry.rotations import about
from posetorch.render.mesh import Mesh
from posetorch.render.shapes import lathe


@dataclass
class Cylinder(Record, kind="cylinder"):
    """A shaft that rests on the rim of one end. Both sizes are in mm."""

    length: float
    radius: float

    def __post_init__(self) -> None:
        self.length = positive("length", self.length)
        self.radius = positive("radius", self.radius)


def resting(pitch: Tensor, yaw: Tensor) -> Tensor:
    """(..., 3, 3) from a part along x to the belt's frame."""
    return about("z", yaw) @ about("y", pitch)


def laid_down(geometry: Cylinder | Mesh) -> Mesh:
    """The part about its centre, lying flat in the belt's frame.

    A mesh is taken to have its long axis along x, and z up.
    """
    if isinstance(geometry, Cylinder):
        half, radius = geometry.length / 2, geometry.radius
        return lathe([(-half, 0), (-half, radius), (half, radius), (half, 0)], 0.62)
    low, high = geometry.vertices.aminmax(dim=0)
    return geometry.moved(-(low + high) / 2).moved(rotation=about("x", torch.tensor(180.0)))


def height(geometry: Cylinder | Mesh, pitch: Tensor) -> Tensor:
    """Step 3: the mm (N,) from the belt up to the centre of a part at `pitch` (N,)."""
    sin, cos = pitch.deg2rad().sin(), pitch.deg2rad().cos()
    if isinstance(geometry, Cylinder):
        return geometry.length / 2 * sin.abs() + geometry.radius * cos.abs()
    low, high = geometry.vertices.aminmax(dim=0)
    side = (geometry.vertices - (low + high) / 2)[:, ::2].to(pitch)
    runs = torch.stack([sin, cos], dim=1).split(1 + 2**22 // len(side))
    return torch.cat([-(run @ side.T).amin(dim=1) for run in runs])
