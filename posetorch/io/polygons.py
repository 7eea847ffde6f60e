"""Concave faces, which trimesh fills in by splitting every polygon as a fan."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

Polygons = tuple[np.ndarray, Any]  # Vertices (V, 3), and each face's rows of them.


def with_absolute_indices(obj: bytes) -> bytes:
    """An OBJ file without negative indices, which trimesh counts from the end of the file."""
    if not re.search(rb"\nf[^\n#-]*-", obj):
        return obj
    lines, seen = obj.splitlines(), {b"v": 0, b"vt": 0, b"vn": 0}

    def absolute(corner: bytes) -> bytes:
        pairs = zip(corner.split(b"/"), seen.values(), strict=False)
        return b"/".join(b"%d" % (n + 1 + int(i)) if i[:1] == b"-" else i for i, n in pairs)

    for number, line in enumerate(lines):
        key, *corners = line.partition(b"#")[0].split() or [b""]
        if key in seen:
            seen[key] += 1
        elif key == b"f":
            lines[number] = b" ".join([key, *map(absolute, corners)])
    return b"\n".join(lines)


def of_obj(text: bytes) -> Polygons:
    """The faces of an OBJ file that have more than three corners."""
    text = re.sub(rb"\\\r?\n", b"", text)
    faces = re.findall(rb"^f((?:[ \t]+[^\s#]+){4,})", text, re.MULTILINE)
    if not faces:
        return np.empty((0, 3)), []
    vertices = np.array(re.findall(rb"^v\s+(\S+)\s+(\S+)\s+(\S+)", text, re.MULTILINE), float)
    rows = ([int(corner.partition(b"/")[0]) - 1 for corner in face.split()] for face in faces)
    return vertices, list(rows)


def of_off(text: bytes) -> Polygons:
    """The faces of an OFF file."""
    body = re.sub(rb"#.*", b"", text).partition(b"OFF")[2]
    (count, faces, *_), *lines = filter(None, map(bytes.split, body.splitlines()))
    vertices = np.array([line[:3] for line in lines[: int(count)]], float)
    rows = lines[int(count) : int(count) + int(faces)]
    return vertices, [list(map(int, line[1 : int(line[0]) + 1])) for line in rows]


def of_ply(elements: dict[str, Any]) -> Polygons:
    """The faces among a PLY file's `elements`, as trimesh keeps them."""
    vertices = np.column_stack([elements["vertex"]["data"][axis] for axis in "xyz"])
    data, names = elements["face"]["data"], list(elements["face"]["properties"])
    faces = data[next((name for name in names if name.startswith("vertex_ind")), names[0])]
    return vertices, faces["f1"] if faces.dtype.names else faces


def concave(vertices: np.ndarray, faces: Any) -> Iterator[np.ndarray]:
    """The corners (n, 3) of each face whose fan folds over itself."""
    by_sides: dict[int, Any] = defaultdict(list)
    if isinstance(faces, np.ndarray) and faces.ndim == 2:
        by_sides[faces.shape[1]] = faces
    else:
        for face in faces:
            by_sides[len(face)].append(face)
    for sides, rows in by_sides.items():
        if sides > 3:
            corners = vertices[np.array(rows, int)].astype(float)
            areas = _fan_areas(corners)
            normal = areas.sum(axis=1, keepdims=True)
            folded = (areas * normal).sum(axis=2) < -1e-6 * (normal**2).sum(axis=2)
            yield from corners[folded.any(axis=1)]


def _fan_areas(corners: np.ndarray) -> np.ndarray:
    spokes = corners[..., 1:, :] - corners[..., :1, :]
    return np.cross(spokes[..., :-1, :], spokes[..., 1:, :])


def recut(points: np.ndarray, faces: np.ndarray, polygons: list[np.ndarray]) -> np.ndarray:
    """`faces` (F, 3) of `points` (V, 3), with the fan of each of `polygons` cut properly."""
    import mapbox_earcut
    from scipy.spatial import KDTree

    def signature(triangles: np.ndarray) -> np.ndarray:
        return np.sort(triangles, axis=1).reshape(-1, 9)

    tree, faces = KDTree(signature(points[faces])), faces.copy()
    for polygon in polygons:
        fan = np.array([(0, k, k + 1) for k in range(1, len(polygon) - 1)])
        rows = tree.query(signature(polygon[fan]))[1]
        used = np.unique(faces[rows])
        vertices = used[KDTree(points[used]).query(polygon)[1]]
        normal = _fan_areas(polygon).sum(axis=0)
        flat = np.ascontiguousarray(np.delete(polygon, np.abs(normal).argmax(), axis=1))
        cut = mapbox_earcut.triangulate_float64(flat, np.array([len(flat)], np.uint32))
        cut = cut.reshape(-1, 3)[: len(rows)]
        backwards = _fan_areas(polygon[cut])[:, 0] @ normal < 0
        cut[backwards] = cut[backwards, ::-1]
        faces[rows] = vertices[0]  # Corners in a straight line need fewer triangles.
        faces[rows[: len(cut)]] = vertices[cut]
    return faces
