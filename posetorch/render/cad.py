"""Meshes from CAD files, in millimetres."""

from pathlib import Path

import torch
from torch import Tensor

from posetorch.core.errors import InputError, choice
from posetorch.io import meshes
from posetorch.render.mesh import GRAY, Mesh
from posetorch.render.texture import Texture

MILLIMETRES = {"mm": 1.0, "cm": 10.0, "m": 1000.0, "in": 25.4, "inch": 25.4}
_PLAUSIBLE = (2.0, 10_000.0)  # mm, of a part's longest side.


def read_mesh(source: str | Path | Mesh, units: str | None = None) -> Mesh:
    """A mesh in millimetres, from a file in `units`. An implausible size is an error.

    By default the unit is the format's own: metres for glTF, the one that a STEP file
    states, and millimetres for the formats that have none.
    """
    suffix = Path(source).suffix.lower() if isinstance(source, str | Path) else ""
    if units is None:
        units = "m" if suffix in meshes.GLTF else "mm"
    gain = MILLIMETRES[choice("units", units, MILLIMETRES)]
    if isinstance(source, Mesh):
        mesh = source.replace(vertices=source.vertices * gain)
    elif isinstance(source, str | Path):
        if suffix in meshes.STEP:
            if units != "mm":
                raise InputError("units: a STEP file states its own")
            gain = 1000.0  # trimesh gives it in metres.
        mesh = _from_file(meshes.read_mesh(source), gain)
    else:
        raise InputError(f"mesh: expected a path or a Mesh, got {type(source).__name__}")
    longest = float(extent(mesh).max())
    if not _PLAUSIBLE[0] <= longest <= _PLAUSIBLE[1]:
        raise InputError(
            f"{source}: with units={units} the part is {longest:.3g} mm long, which is"
            f" implausible; set units to one of {', '.join(MILLIMETRES)}"
        )
    return mesh


def _from_file(file: meshes.MeshFile, gain: float) -> Mesh:
    tint = torch.from_numpy(file.tint).float()
    painted, tint = not tint.isnan().all(), tint.nan_to_num(GRAY)
    if not file.images:
        return Mesh(file.vertices * gain, file.faces, tint, file.closed, painted)
    images = [torch.from_numpy(image).movedim(2, 0) for image in file.images]
    texture = Texture(images, torch.from_numpy(file.uv).float(), torch.from_numpy(file.index), tint)
    return Mesh(file.vertices * gain, file.faces, closed=file.closed, texture=texture)


def extent(mesh: Mesh) -> Tensor:
    """(3,) the sides of the mesh's bounding box."""
    return mesh.vertices.amax(dim=0) - mesh.vertices.amin(dim=0)
