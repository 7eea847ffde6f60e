"""Mesh files."""

import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from posetorch.core import limits
from posetorch.core.errors import InputError
from posetorch.io import polygons

GLTF, STEP = (".glb", ".gltf"), (".step", ".stp")
SUFFIXES = (".ply", ".stl", ".obj", ".off", *GLTF, *STEP)
# A textured mesh is divided while it stays within this many faces, so that the colours at
# its vertices are a fair copy of the texture.
_TEXTURED_FACES = 16_000


@dataclass
class MeshFile:
    """What a mesh file holds. Its vertices are split along sharp edges and seams.

    Attributes:
        vertices: (V, 3) in the file's own unit.
        faces: (F, 3).
        closed: Whether they enclose solids.
        tint: (V, 3) sRGB from 0 to 1: the colour, or what multiplies the texture. NaN where
            the file gives neither.
        images: The textures, each (H, W, 3) uint8.
        uv, index: (V, 2) each vertex's place in a texture, and (V,) which; -1 for none.
    """

    vertices: np.ndarray
    faces: np.ndarray
    closed: bool
    tint: np.ndarray
    images: list[np.ndarray]
    uv: np.ndarray
    index: np.ndarray


def read_mesh(path: str | Path) -> MeshFile:
    """Read every body in a file as one mesh. A lost material or texture draws a warning."""
    from trimesh.remesh import subdivide

    from posetorch.io.materials import Companions
    from posetorch.io.welding import weld

    file = limits.readable(path, limits.MESH_BYTES)
    if file.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: expected a mesh file: {', '.join(SUFFIXES)}")
    companions = Companions(file)
    try:
        vertices, faces, images = _parsed(file, companions)
    except InputError:
        raise
    except Exception as error:  # Each of trimesh's parsers fails in its own way.
        if file.suffix.lower() in STEP and isinstance(error, ImportError):
            raise InputError(f"{path}: STEP needs the extra posetorch[step]") from error
        raise InputError(f"{path}: not a readable mesh ({error!r})") from error
    if companions.lost:
        warnings.warn(
            f"{path}: names {', '.join(dict.fromkeys(companions.lost))}, which is missing or"
            " unreadable, so its colours are left out. Put it in the mesh's folder",
            stacklevel=3,
        )
    while images and 4 * len(faces) <= _TEXTURED_FACES:
        vertices, faces = subdivide(vertices, faces)[:2]
    vertices, faces, closed = weld(vertices, faces)
    if not len(faces):
        raise InputError(f"{path}: has no triangles with an area")
    points, tint, uv, index = np.split(vertices, [3, 6, 8], axis=1)
    return MeshFile(points, faces, closed, tint, images, uv, index[:, 0].astype(np.int64))


def _parsed(file: Path, companions: Any) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Vertices (V, 9) as position, tint, uv and texture index; faces; and the textures."""
    import trimesh

    from posetorch.io import materials

    scene, outlines = _loaded(file, companions)
    nodes = (scene.graph[node] for node in scene.graph.nodes_geometry)
    placed: list[Any] = [(matrix, scene.geometry[name]) for matrix, name in nodes]
    placed = [(m, b) for m, b in placed if isinstance(b, trimesh.Trimesh) and len(b.faces)]
    limits.within(sum(len(body.faces) for _, body in placed), limits.FACES, "faces", file)
    if not placed or not all(np.isfinite(body.vertices).all() for _, body in placed):
        raise InputError(f"{file}: has no triangles, or has vertices that are not finite")
    if any(body.faces.max() >= len(body.vertices) for _, body in placed):
        raise InputError(f"{file}: a face names a vertex that is not there")

    pictures: dict[int, Any] = {}
    all_vertices, all_faces, count = [], [], 0
    for matrix, body in placed:
        own, faces = np.zeros((len(body.vertices), 9)), np.asarray(body.faces)
        own[:, :3] = trimesh.transform_points(body.vertices, matrix)
        own[:, 3:6], own[:, 8] = materials.tint_of(body, file.suffix.lower() in GLTF + STEP), -1
        if (picture := materials.picture_of(body)) is not None:
            pictures[id(picture)] = picture
            own[:, 6:8] = np.nan_to_num(body.visual.uv)
            own[:, 8] = list(pictures).index(id(picture))
        if body.visual.kind == "face":
            own, faces = own[faces.ravel()], np.arange(faces.size).reshape(-1, 3)
            own[:, 3:6] = body.visual.face_colors[:, :3].repeat(3, axis=0) / 255
        all_vertices.append(own)
        all_faces.append(faces + count)
        count += len(own)
    vertices, faces = np.concatenate(all_vertices), np.concatenate(all_faces)
    if folded := list(polygons.concave(*outlines)):
        faces = polygons.recut(vertices[:, :3], faces, folded)
    return vertices, faces, [materials.pixels_of(picture, file) for picture in pictures.values()]


def _loaded(file: Path, companions: Any) -> tuple[Any, polygons.Polygons]:
    """A trimesh scene, and the file's faces as they were before they became triangles."""
    import trimesh

    def load(data: bytes, **options: Any) -> Any:
        return trimesh.load_scene(io.BytesIO(data), kind, companions, process=False, **options)

    data, kind = file.read_bytes(), file.suffix.lower()[1:]
    if kind == "obj":
        data = polygons.with_absolute_indices(data)
        return load(data), polygons.of_obj(data)
    if kind == "off":  # trimesh's reader fails on faces of over four sides.
        vertices, faces = polygons.of_off(data)
        fans = trimesh.geometry.triangulate_quads(faces)
        return trimesh.Scene(trimesh.Trimesh(vertices, fans, process=False)), (vertices, faces)
    if kind == "ply":  # Splitting vertices at a texture's seams would drop their colours.
        scene = load(data, fix_texture=b"texturefile" in data[: data.find(b"end_header")].lower())
        for body in scene.geometry.values():
            if isinstance(body, trimesh.Trimesh):
                return scene, polygons.of_ply(body.metadata["_ply_raw"])
    return load(data), (np.empty((0, 3)), [])
