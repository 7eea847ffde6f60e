"""A mesh as geometry: fewer faces, points spread over it, and its edges."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.render.mesh import Mesh

_CREASE = math.radians(30)  # Faces that meet at more than this are shaded apart.
_FIRST_VOXELS, _COARSER = 160, 0.8  # Along the longest side; and from one try to the next.
_NORMAL_STEPS = 1.5  # For each unit of a normal's components: about one for each crease.
_AGGRESSIVENESS = 2  # Slivers do not collapse; at the default of 7, the rest is ruined instead.
_MOST_REDUCTION = 6  # Collapsing further takes longer than the faces that it spares would.
_DENSE, _AVERAGED = 40_000, 16  # So many of so many points lie within about 3% of the radius.
_OTHER_SIDE = -0.5  # The cosine between normals from which a point is on a plate's other side.


def simplified(mesh: Mesh, most: int) -> Mesh:
    """For drawing: the mesh with at most `most` faces, by merging the vertices in each voxel.

    Its colours stay evenly sampled, but small faces tilt and fold.
    """
    if len(mesh.faces) <= most:
        return mesh
    low, high = mesh.vertices.aminmax(dim=0)
    voxels = float(_FIRST_VOXELS)
    while True:
        voxel = _groups((mesh.vertices - low) * (voxels / (high - low).max()))
        corners = voxel[mesh.faces]
        kept = (corners != corners.roll(1, dims=1)).all(dim=1)
        if (count := int(kept.sum())) <= most:
            break
        voxels *= min(_COARSER, math.sqrt(most / count))
    # Vertices on two sides of a crease share a place, but stay apart for their shading.
    side = _groups((mesh.normals + 1) * _NORMAL_STEPS)
    merged = (voxel * (side.max() + 1) + side).unique(return_inverse=True)[1]
    vertices = _means(_means(mesh.vertices, voxel)[voxel], merged)
    colors = _means(mesh.colors, merged)
    return Mesh(vertices, merged[mesh.faces[kept]], colors, mesh.closed, painted=mesh.painted)


def decimated(mesh: Mesh, most: int) -> Mesh:
    """The mesh's geometry in `most` faces; a huge or intricate one keeps more.

    Edges are collapsed in the order of their quadric errors, which adds no creases.
    """
    if len(mesh.faces) <= most:
        return mesh
    from fast_simplification import simplify

    vertices, faces = _welded(mesh)
    middle, span = vertices.mean(dim=0), vertices.std(dim=0).norm()  # Its tolerances are absolute.
    given = ((vertices - middle) / span).numpy(), faces.numpy()
    count = max(most, len(faces) // _MOST_REDUCTION)
    points, kept = simplify(*given, target_count=count, agg=_AGGRESSIVENESS)
    return Mesh(torch.from_numpy(points) * span + middle, kept, closed=mesh.closed)


def _welded(mesh: Mesh) -> tuple[Tensor, Tensor]:
    """The vertices, one for each place, and the faces that still have three."""
    low, high = mesh.vertices.aminmax(dim=0)
    place = _groups((mesh.vertices - low) * (2**16 / (high - low).max()))
    faces = place[mesh.faces]
    return _means(mesh.vertices, place), faces[(faces != faces.roll(1, dims=1)).all(dim=1)]


def _groups(points: Tensor) -> Tensor:
    """(V,) a number from 0 for each unit cube that has some of the positive `points` (V, 3)."""
    x, y, z = points.round().long().T
    return (x << 42 | y << 21 | z).unique(return_inverse=True)[1]


def _means(values: Tensor, groups: Tensor) -> Tensor:
    sums = values.new_zeros(int(groups.max()) + 1, 3).index_add_(0, groups, values)
    return sums / groups.bincount()[:, None]


def evenly(weights: Tensor, count: int) -> Tensor:
    """(..., count) indices into `weights` (..., m), each as often as its weight says."""
    totals = weights.double().cumsum(dim=-1)
    marks = totals[..., -1:] * ((torch.arange(count) + 0.5) / count)
    return torch.searchsorted(totals, marks).clamp_max(weights.shape[-1] - 1)


def scattered(mesh: Mesh, count: int, seed: int) -> Tensor:
    """(count, 9) points spread over the surface, each with its normal and its colour."""
    corners = mesh.vertices[mesh.faces]
    areas = torch.linalg.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    face = evenly(areas.norm(dim=1), count)
    random = torch.Generator().manual_seed(seed)
    shares = functional.normalize(-torch.rand(count, 1, 3, generator=random).log(), p=1, dim=2)
    points, colors = (shares @ v[mesh.faces[face]] for v in (mesh.vertices, mesh.colors))
    return torch.cat([points[:, 0], functional.normalize(areas[face], dim=1), colors[:, 0]], dim=1)


def blurred(mesh: Mesh, surface: Tensor) -> Tensor:
    """(P, 6) the mean normal and colour around some points with normals, `surface` (P, 6)."""
    from scipy.spatial import KDTree

    dense = scattered(mesh, _DENSE, seed=1)
    tree = KDTree(dense[:, :3].numpy(), balanced_tree=False)
    near = dense[:, 3:][torch.from_numpy(tree.query(surface[:, :3].numpy(), _AVERAGED)[1])]
    same_side = near[..., :3] @ surface[:, 3:, None] > _OTHER_SIDE
    return (near * same_side).sum(dim=1) / same_side.sum(dim=1).clamp_min(1)


class MeshEdges(NamedTuple):
    """E edges, each with the two faces that meet there; at a border, one face twice.

    Attributes:
        start, span: (E, 3) one end, and from it to the other.
        sides: (2, E, 3) the span's cross product with the way into each face, of length 1.
        normals: (2, E, 3) of the faces.
        creased: (E,) bool.
    """

    start: Tensor
    span: Tensor
    sides: Tensor
    normals: Tensor
    creased: Tensor

    @classmethod
    def of(cls, mesh: Mesh) -> "MeshEdges":
        """Those that can be seen as a line from somewhere: not those within a plane."""
        vertices, faces = _welded(mesh)
        first, second, third = (faces.roll(-turn, dims=1).flatten() for turn in range(3))
        start, end = first.minimum(second), first.maximum(second)
        keys, order = (start * len(vertices) + end).sort(stable=True)
        counts = keys.unique_consecutive(return_counts=True)[1]
        halves = order[torch.stack([counts.cumsum(0) - counts, counts.cumsum(0) - 1])]
        origin = vertices[start[halves[0]]]
        span = vertices[end[halves[0]]] - origin
        sides = torch.linalg.cross(span[None], vertices[third[halves]] - origin)
        sides = functional.normalize(sides, dim=2)
        normals = sides * (second - first)[halves, None].sign()
        bend = -(sides[0] * sides[1]).sum(dim=1)
        kept = bend < 1 - 1e-6
        creased = bend < math.cos(_CREASE)
        return cls(origin[kept], span[kept], sides[:, kept], normals[:, kept], creased[kept])
