"""From loose triangles to a surface: shared vertices, sharp edges, and an outside."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

_CREASE = np.radians(35)
_GRID = 2**21 - 1  # Vertices within one step of this many, across the mesh, are at one place.


def _components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    links = sparse.coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(links, directed=False)[1]


def _following(corners: np.ndarray) -> np.ndarray:
    """The next corner around the same face, where face f has corners 3f to 3f + 2."""
    return corners + np.array([1, 1, -2])[corners % 3]


def weld(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Share each vertex among the faces that meet smoothly there and agree in its looks.

    Args:
        vertices: (V, 3 + A) each one's position and its looks.
        faces: (F, 3).

    Returns:
        Vertices, faces, and whether they enclose solids; if so, each is turned right side out.
    """
    points = vertices[:, :3] - vertices[:, :3].min(axis=0)
    x, y, z = (points * (_GRID / (points.max() or 1))).round().astype(np.int64).T
    place = np.unique(x << 42 | y << 21 | z, return_inverse=True)[1][faces]
    proper = (place != np.roll(place, 1, axis=1)).all(axis=1)
    faces, place = faces[proper], place[proper]

    # An edge is named by the corner it starts from. Pair those that run between two places.
    start, end = place.ravel(), np.roll(place, -1, axis=1).ravel()
    keys = np.minimum(start, end) * len(points) + np.maximum(start, end)
    order = keys.argsort()
    runs = np.flatnonzero(np.diff(keys[order], prepend=-1, append=-1))
    twice = runs[:-1][np.diff(runs) == 2]
    one, other = order[twice], order[twice + 1]
    opposed = start[one] == end[other]
    one, other = one[opposed], other[opposed]
    # A body is closed if its other edges, too, are run along equally often in both directions.
    body = _components(one // 3, other // 3, len(faces))
    rest = np.delete(np.arange(faces.size), np.concatenate([one, other]))
    edge = np.unique(keys[rest], return_inverse=True)[1] * len(faces) + body[rest // 3]
    runs = np.bincount(np.unique(edge, return_inverse=True)[1], np.sign(end[rest] - start[rest]))
    closed = not runs.any()

    a, b, c = (points[corner] for corner in faces.T)
    areas = np.cross(b - a, c - a)
    normals = areas / np.linalg.norm(areas, axis=1, keepdims=True).clip(1e-30)
    smooth = np.einsum("ij,ij->i", normals[one // 3], normals[other // 3]) > np.cos(_CREASE)
    first = np.concatenate([one[smooth], _following(one[smooth])])
    second = np.concatenate([_following(other[smooth]), other[smooth]])
    alike, corners = np.ones(len(first), bool), faces.ravel()
    apart = np.flatnonzero(corners[first] != corners[second])
    own, beside = [vertices[corners[side[apart]], 3:] for side in (first, second)]
    alike[apart] = np.isclose(own, beside, rtol=0, atol=1e-6, equal_nan=True).all(axis=1)
    groups = _components(first[alike], second[alike], faces.size)
    kept = np.empty(groups.max(initial=-1) + 1, np.int64)
    kept[groups] = corners
    faces = groups.reshape(-1, 3).astype(np.int64)
    if closed:
        inside_out = np.bincount(body, np.einsum("ij,ij->i", a, areas))[body] < 0
        faces[inside_out] = faces[inside_out, ::-1]
    return vertices[kept], faces, closed
