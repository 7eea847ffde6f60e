"""Mesh files."""

from pathlib import Path
from typing import Any

import numpy as np

from posetorch.core import limits
from posetorch.core.errors import InputError

GLTF, STEP = (".glb", ".gltf"), (".step", ".stp")
SUFFIXES = (".ply", ".stl", ".obj", ".off", *GLTF, *STEP)
_CREASE = np.radians(35)
_TEXTURED_FACES = 20_000  # A texture becomes vertex colours at about this resolution.


def read_mesh(path: str | Path) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, bool]:
    """Vertices (V, 3), faces (F, 3), colours (V, 3) from 0 to 1, and whether it is closed.

    The vertices are in the file's own unit, and are split along sharp edges.
    """
    import trimesh

    file = limits.readable(path, limits.MESH_BYTES)
    if file.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: expected a mesh file: {', '.join(SUFFIXES)}")
    try:
        scene = trimesh.load_scene(file, process=False)
        bodies: list[Any] = [body for body in scene.dump() if isinstance(body, trimesh.Trimesh)]
    except Exception as error:  # Each of trimesh's parsers fails in its own way.
        if file.suffix.lower() in (".step", ".stp") and isinstance(error, ImportError):
            raise InputError(f"{path}: STEP needs the extra posetorch[step]") from error
        raise InputError(f"{path}: not a readable mesh ({error!r})") from error
    count = sum(len(body.faces) for body in bodies)
    limits.within(count, limits.FACES, "faces", path)
    if not count or not all(np.isfinite(body.vertices).all() for body in bodies):
        raise InputError(f"{path}: has no triangles, or has vertices that are not finite")
    if any(body.faces.max(initial=0) >= len(body.vertices) for body in bodies):
        raise InputError(f"{path}: a face names a vertex that is not there")

    corners, colors = [], []
    for body in bodies:
        while body.visual.kind == "texture" and 4 * count <= 2 * _TEXTURED_FACES:
            body, count = body.subdivide(), count + 3 * len(body.faces)
        corners.append(body.triangles)
        colors.append(_corner_colors(body))
    return _welded(np.concatenate(corners), np.concatenate(colors))


def _corner_colors(body: Any) -> np.ndarray:
    """(F, 3, 3), NaN where the file gives none."""
    visual, shape = body.visual, (len(body.faces), 3, 3)
    if visual.kind == "face":
        return np.broadcast_to(visual.face_colors[:, None, :3] / 255, shape)
    if visual.kind == "vertex":
        return visual.vertex_colors[body.faces, :3] / 255
    if visual.kind is None:
        return np.full(shape, np.nan)
    sampled = None if visual.uv is None else visual.material.to_color(visual.uv)
    rgba = np.asarray(visual.material.main_color if sampled is None else sampled)
    return np.broadcast_to(rgba[..., :3], body.vertices.shape)[body.faces] / 255


def _welded(
    corners: np.ndarray, colors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, bool]:
    """Share each vertex among the faces that meet smoothly there and agree in colour."""
    import trimesh

    loose = np.arange(3 * len(corners)).reshape(-1, 3)
    solid = trimesh.Trimesh(corners.reshape(-1, 3), loose, process=True)
    smooth = solid.face_adjacency_angles < _CREASE
    pairs, shared = solid.face_adjacency[smooth], solid.face_adjacency_edges[smooth]
    slots = (solid.faces[pairs][:, None] == shared[..., None, None]).argmax(axis=3)
    links = (3 * pairs[:, None] + slots).reshape(-1, 2)
    flat = np.nan_to_num(colors.reshape(-1, 3), nan=0.7)
    links = links[(flat[links[:, 0]] == flat[links[:, 1]]).all(axis=1)]
    groups = trimesh.graph.connected_component_labels(links, node_count=loose.size)
    _, first = np.unique(groups, return_index=True)
    painted = None if np.isnan(colors).all() else flat[first]
    return (corners.reshape(-1, 3)[first], groups.reshape(-1, 3), painted, solid.is_volume)
