"""What a part's mesh shows from each side: points on its edges, and on its surface."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core.records import Record
from posetorch.geometry import perspective, rotations
from posetorch.localizer.model.surface import (
    MeshEdges,
    blurred,
    decimated,
    evenly,
    scattered,
    simplified,
)
from posetorch.localizer.model.symmetries import find_symmetries, near_spins, near_symmetries
from posetorch.render.mesh import Mesh
from posetorch.render.raster import rasterize

MOST_FACES = 24_000  # That are kept: an edge is then within 0.2% of the diameter.
DRAWN_FACES = 6000  # That are drawn in a small view: each is then about a pixel.
_VIEWS = 800  # No side is over 5 degrees from one, which moves a round outline by 0.4%.
_EDGE_POINTS, _SURFACE_POINTS = 192, 640
_CANDIDATES, _POOL = 640, 4096  # Edge points and surface points that are tested for being seen.
_SIDE = 128  # Pixels of the depth maps that tell what is seen.
_RUN = 16  # The most of those pixels that are followed across an edge.
_SLACK = 1.5  # Pixels by which a point that is seen may lie behind the depth map.
_GRAZING = 0.25  # The cosine under which a sensor measures a surface badly.
_FLIPS = 4  # A body of revolution with a handle has three quarter turns, and one upside down.
_CHUNK = 2**21  # Faces, edges and pixels that are drawn at once.


@dataclass
class Shape(Record, kind="localizer.shape"):
    """A part's geometry. Points are in mm from its pivot, in the upright frame.

    Attributes:
        mesh: In the file's own frame, with at most `MOST_FACES`.
        to_mesh: (4, 4) from the points' frame to the mesh's.
        symmetries: (S, 4, 4) in the points' frame.
        flips: (F, 4, 4) likewise: its near symmetries, and last a reflection in the plane that
            it is flattest along.
        radius: In mm.
        directions: (V, 3) from each view's eye to the pivot.
        edges: (V, E, 6) points on the outline and on creases, and their tangents. A tangent's
            cross product with the line of sight points out of the part.
        runs: (V, E, 2) uint8: for how many `run_unit`s the part goes on inwards from each point,
            and the background outwards. Both are 0 for a point within the outline.
        surface: (P, 6) points and their normals.
        facing: (V, F) int16, the rows of `surface` that each view sees.
        looks: (P, 6) the mean normal and the mean colour around each of those points.
        spins: (T, 4, 4) if it is nearly a body of revolution, turns about that axis.
    """

    mesh: Mesh
    to_mesh: Tensor
    symmetries: Tensor
    flips: Tensor
    radius: float
    directions: Tensor
    edges: Tensor
    runs: Tensor
    run_unit: float
    surface: Tensor
    facing: Tensor
    looks: Tensor | None = None
    spins: Tensor | None = None

    def view(self, rotation: Tensor, point: Tensor) -> Tensor:
        """(...) the nearest view of a part at `rotation` (..., 3, 3) and `point` (..., 3)."""
        return ((point[..., None, :] @ rotation)[..., 0, :] @ self.directions.T).argmax(dim=-1)


def make_shape(mesh: Mesh, up: str, pivot: Tensor, distance: float | None) -> Shape:
    """The shape of a `mesh`, about its `pivot` (3,) in mm, as seen from about `distance`."""
    upright, kept = perspective.upright(up), simplified(mesh, MOST_FACES)
    kept = Mesh(kept.vertices, kept.faces, kept.colors, kept.closed, kept.painted)  # No texture.
    solid = kept.moved(-pivot, upright)
    radius = float(solid.vertices[solid.faces].norm(dim=2).max())
    away = 20 * radius if distance is None else max(distance, 1.5 * radius)
    index = torch.arange(_VIEWS) + 0.5
    pitch, yaw = (2 * index / _VIEWS - 1).asin().rad2deg(), index * 180 * (3 - math.sqrt(5))
    turns = rotations.from_angles(pitch, yaw, torch.zeros_like(yaw))
    exact = decimated(mesh, MOST_FACES).moved(-pivot, upright)
    edges, surface = MeshEdges.of(exact), scattered(exact, _POOL, seed=0)[:, :6]
    focal = (_SIDE / 2 - 2) * math.sqrt(away**2 - radius**2) / radius
    drawn, tables = simplified(solid, DRAWN_FACES), []
    each = 4 * len(drawn.faces) + 2 * len(edges.start) + _SIDE**2
    for some in turns.split(max(1, _CHUNK // each)):
        views = _Views.of(drawn, some, away, focal)
        tables.append((*_edge_points(views, edges, solid.closed), _surface_points(views, surface)))
    points, runs, facing = map(torch.cat, zip(*tables, strict=True))
    symmetries, sparse = find_symmetries(solid), surface[::2]
    flips = _flips(sparse, symmetries)
    return Shape(
        kept,
        perspective.transform(upright.T, pivot @ upright),
        symmetries,
        flips,
        radius,
        turns[:, 2],
        points,
        runs,
        away / focal,
        surface,
        facing,
        blurred(solid, surface),
        near_spins(sparse, symmetries, flips[:-1]),
    )


def _flips(surface: Tensor, symmetries: Tensor) -> Tensor:
    points = surface[:, :3]
    flattest = torch.linalg.eigh(points.T.cov()).eigenvectors[:, 0]
    mirror = torch.eye(3) - 2 * flattest.outer(flattest)
    reflection = perspective.transform(mirror, flattest * torch.add(*(points @ flattest).aminmax()))
    return torch.cat([near_symmetries(surface, symmetries, _FLIPS), reflection[None]])


class _Views(NamedTuple):
    """n depth maps (n, side * side) of a mesh, with inf off it."""

    turns: Tensor
    away: float
    focal: float
    depth: Tensor

    @classmethod
    def of(cls, mesh: Mesh, turns: Tensor, away: float, focal: float) -> "_Views":
        views = cls(turns, away, focal, torch.full((len(turns), _SIDE**2), torch.inf))
        pixels, z = views.project(mesh.vertices)
        screen = torch.cat([pixels, 1 / z[..., None]], dim=2)
        row, column, near = rasterize(screen, mesh.faces, (_SIDE, _SIDE), mesh.closed)
        views.depth.view(-1)[row * _SIDE + column] = 1 / near[:, 0]
        return views

    @property
    def eyes(self) -> Tensor:
        """(n, 3) in the mesh's frame."""
        return -self.away * self.turns[:, 2]

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The pixels (n, m, 2) and the z (n, m) of `points` (m, 3) or (n, m, 3)."""
        turned = points @ self.turns.mT
        z = turned[..., 2] + self.away
        return turned[..., :2] * (self.focal / z)[..., None] + (_SIDE - 1) / 2, z

    def at(self, pixels: Tensor) -> Tensor:
        """The depth (n, ...) nearest to `pixels` (n, ..., 2)."""
        x, y = pixels.round().clamp(0, _SIDE - 1).unbind(dim=-1)
        return self.depth.gather(1, x.add(y, alpha=_SIDE).long().flatten(1)).view(x.shape)


def _rows(values: Tensor, rows: Tensor) -> Tensor:
    return values.take_along_dim(rows[..., None], dim=1)


def _edge_points(views: _Views, edges: MeshEdges, closed: bool) -> tuple[Tensor, Tensor]:
    """`Shape.edges` and `Shape.runs`."""

    def towards_eyes(normals: Tensor) -> Tensor:
        return views.eyes @ normals.mT - (normals * edges.start).sum(dim=2)[:, None]

    sides = towards_eyes(edges.sides)
    drawn = (sides[0] * sides[1] > 0) | edges.creased
    if closed:
        drawn &= towards_eyes(edges.normals).amax(dim=0) > 0
    lengths = (edges.span.square().sum(dim=1) - (views.turns[:, 2] @ edges.span.T).square()).relu()
    edge = evenly(lengths.sqrt() * drawn, _CANDIDATES)
    along = (torch.arange(_CANDIDATES) * (math.sqrt(5) - 1) / 2 % 1)[:, None]
    points = edges.start[edge] + along * edges.span[edge]
    outward = -sides.sum(dim=0).gather(1, edge).sign()[..., None]
    tangents = functional.normalize(edges.span[edge], dim=2) * outward
    pixels, z = views.project(points)
    normals = torch.linalg.cross(tangents, points - views.eyes[:, None]) @ views.turns.mT
    normals = functional.normalize(normals[..., :2], dim=2)[:, :, None]
    beside = views.at(pixels[:, :, None] + normals * torch.tensor([[-0.7], [0.0], [0.7]]))
    seen = z < beside.amax(dim=2) + _SLACK * views.away / views.focal
    rows = evenly(seen, _EDGE_POINTS)
    steps = torch.arange(1.0, _RUN + 1) * torch.tensor([[-1], [1]])
    across = _rows(pixels, rows)[:, :, None] + _rows(normals[:, :, 0], rows)[
        :, :, None
    ] * steps.view(-1, 1)
    on_part = views.at(across).isfinite().unflatten(2, steps.shape)
    runs = (on_part == (steps < 0)).cumprod(dim=3).sum(dim=3)
    runs = runs.clamp_min(1) * (runs[..., 1:] > 0)
    return _rows(torch.cat([points, tangents], dim=2), rows), runs.to(torch.uint8)


def _surface_points(views: _Views, surface: Tensor) -> Tensor:
    """`Shape.facing`, spread evenly over each picture."""
    points, normals = surface.split(3, dim=1)
    pixels, z = views.project(points)
    cosine = (views.turns[:, 2] @ normals.T).abs()
    behind = (z - views.at(pixels)).abs() * cosine
    seen = behind < _SLACK * views.away / views.focal / 2
    weights = seen * cosine.where(cosine > _GRAZING, 1e-3)
    return evenly(weights, _SURFACE_POINTS).to(torch.int16)
