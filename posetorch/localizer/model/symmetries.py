"""Finding the rotations that leave a mesh looking the same."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.geometry import perspective, rotations
from posetorch.localizer.model.surface import scattered
from posetorch.render.mesh import Mesh

_TOLERANCE = 0.015  # Of the diameter: a scan's errors, and under a cell of the finest grid.
_COLOR_TOLERANCE = 0.15  # A difference in RGB that counts as much as that distance.
_STRAYS = 0.002  # The share of the surface that may go unmatched: a mark of 6% of the diameter.
_SURFACE, _PROBES, _FIRST_PROBES = 40_000, 4000, 64
_STEPS = 180  # Turns that stand for a body of revolution.
_ANY_TURNS = (37.0, 101.0, 163.0)  # Degrees that are near no simple fraction of a turn.
_MOST_IMAGES = 400  # Of each anchor.
_DISTINCT = 5.0  # Degrees between two symmetries.
_UNLIKE = 30.0  # Degrees between two near symmetries; nearer ones would refine to one pose.
_FAR = 0.2  # Radii by which a near symmetry may be off a turn of the principal axes.
_NEAR = 0.05  # The same for a symmetry, off a turn that matches its vertices.
_MOST_ALIGNED = 64  # Of those turns. Their products give the rest.
_ICP_NOISE = 1.5  # Degrees: a turn that ICP moves less was truer before.
_ICP_PROBES, _ICP_STEPS = 256, 10
_ICP_DAMPING = 0.003  # Keeps a surface from sliding along itself.
_SPINS = 24  # Around an axis: refining reaches half of the step between them.
_SLIDING = 0.04  # Radii along its normal, for a radian, that a point of a scanned can moves.
_REVOLVING = 0.6  # The share of a surface that must slide so.

type _Test = Callable[[Tensor], bool]


def find_symmetries(mesh: Mesh) -> Tensor:
    """(S, 4, 4) the identity, then the other rigid motions that keep its shape and colours."""
    surface, centre = scattered(mesh, _SURFACE, seed=0).double(), _centroid(mesh)
    points = mesh.vertices[mesh.faces.unique()].unique(dim=0).double() - centre
    reach = 2 * _TOLERANCE * float(points.norm(dim=1).max())
    nearly, holds = _tests(mesh, surface, centre, reach)
    offsets = surface[:, :3] - centre
    turns = _of_revolution(torch.linalg.eigh(offsets.T @ offsets).eigenvectors.T, holds)
    if turns is None:
        turns = torch.eye(3).double()[None]
        if near := [*filter(nearly, _candidates(points, reach))]:
            oriented = torch.cat([offsets, surface[:, 3:6]], dim=1)
            turns = _group(_settled(torch.stack(near), oriented), holds)
    return perspective.transform(turns, centre - turns @ centre).float()


def near_symmetries(surface: Tensor, symmetries: Tensor, count: int) -> Tensor:
    """(count, 4, 4) the motions that keep most of a `surface` (P, 6) in place, but not all.

    They give the poses that are easily taken for each other: a mug turned about its axis, or a
    plate turned over. Each starts as a turn of a cube on the principal axes, and ends by ICP.
    """
    from scipy.spatial.transform import Rotation

    points = surface[:, :3].double()
    axes = torch.linalg.eigh(points.T.cov()).eigenvectors
    middle = axes @ torch.add(*(points @ axes).aminmax(dim=0)) / 2
    turns = axes @ torch.from_numpy(Rotation.create_group("O").as_matrix()) @ axes.T
    starts = perspective.transform(turns, middle - turns @ middle)
    motions, fits = _aligned(surface.double(), middle, starts, _FAR)
    ranked = motions[fits.argsort(descending=True)].float()
    return torch.stack([*_apart(ranked, symmetries, _UNLIKE), torch.eye(4)][:count])


def _aligned(surface: Tensor, middle: Tensor, motions: Tensor, off: float) -> tuple[Tensor, Tensor]:
    """ICP of a `surface` (P, 6) onto itself, from `motions` (m, 4, 4) up to `off` radii off.

    Returns:
        The motions that it ends at, and how well each fits (m,).
    """
    from scipy.spatial import KDTree

    points, normals = surface.split(3, dim=1)
    tree, radius = KDTree(points.numpy()), float((points - middle).norm(dim=1).max())
    turns, shifts = motions[:, :3, :3], motions[:, :3, 3]
    probes = points[:: len(points) // _ICP_PROBES]
    damping = torch.tensor([radius**2] * 3 + [1.0] * 3).diag() * (len(probes) * _ICP_DAMPING)
    for reach in torch.logspace(math.log10(off), math.log10(2 * _TOLERANCE), _ICP_STEPS) * radius:
        moved = probes @ turns.mT + shifts[:, None]
        away, nearest = map(torch.from_numpy, tree.query(moved.numpy()))
        gaps = ((points[nearest] - moved) * normals[nearest]).sum(dim=2, keepdim=True)
        weights = (1 + gaps.square() / reach**2 + (away[..., None] / (3 * reach)) ** 2) ** -2
        slopes = torch.cat([torch.linalg.cross(moved, normals[nearest]), normals[nearest]], dim=2)
        weighted = (slopes * weights).mT
        step = torch.linalg.solve(weighted @ slopes + damping, weighted @ gaps)[..., 0]
        turn = rotations.from_vector(step[:, :3].rad2deg())
        turns, shifts = turn @ turns, (turn @ shifts[..., None])[..., 0] + step[:, 3:]
    return perspective.transform(turns, shifts), weights.sum(dim=(1, 2))


def near_spins(surface: Tensor, symmetries: Tensor, flips: Tensor) -> Tensor | None:
    """(T, 4, 4) turns about an axis that most of a `surface` (P, 6) revolves around, if any.

    A can with a label, or a shaft with a key, fits the image at any of them. Turned over by the
    best of the `flips` (F, 4, 4) that does so, it has as many again.
    """
    middle = surface[:, :3].mean(dim=0)
    radius = (surface[:, :3] - middle).norm(dim=1).max()
    points, normals = (surface[:, :3] - middle) / radius, surface[:, 3:]
    # A turn about the axis moves no point along its normal.
    moments, weights = torch.linalg.cross(points, normals), torch.ones_like(points[:, :1])
    for slack in torch.logspace(-0.5, math.log10(_SLIDING), _ICP_STEPS):
        weighted = normals * weights
        ridge = _ICP_DAMPING * weights.sum() * torch.eye(3)
        shifts = -torch.linalg.solve(weighted.T @ normals + ridge, weighted.T @ moments)
        rates = moments + normals @ shifts
        axis = torch.linalg.eigh((rates * weights).T @ rates).eigenvectors[:, 0]
        weights = (1 + (rates @ axis / slack).square())[:, None] ** -2
    around = torch.linalg.cross(normals, axis[None]).norm(dim=1) > 0.5  # Not a plate's faces.
    sliding = (rates @ axis).abs() < 2 * _SLIDING
    if min(sliding.float().mean(), sliding[around].float().mean()) < _REVOLVING:
        return None
    centre = middle + radius * torch.linalg.cross(axis, shifts @ axis)
    turns = rotations.from_vector(axis * torch.arange(_SPINS)[:, None] * (360 / _SPINS))
    spins = perspective.transform(turns, centre - turns @ centre)
    over = flips[flips[:, :3, :3] @ axis @ axis < -0.9][:1]
    both_ways = torch.cat([spins, (over[:, None] @ spins).flatten(0, 1)])
    chosen = _apart(both_ways, symmetries, 180 / _SPINS)
    return torch.stack(chosen) if len(chosen) > len(flips) else None


def _apart(motions: Tensor, symmetries: Tensor, degrees: float) -> list[Tensor]:
    """The `motions` (m, 4, 4) over that many `degrees` from the `symmetries` and earlier ones."""
    taken, chosen = symmetries[:, :3, :3], []
    for motion in motions:
        if rotations.geodesic(taken, motion[:3, :3]).min() > degrees:
            taken = torch.cat([taken, motion[:3, :3] @ symmetries[:, :3, :3]])
            chosen.append(motion)
    return chosen


def _centroid(mesh: Mesh) -> Tensor:
    a, b, c = mesh.vertices[mesh.faces].double().unbind(dim=1)
    areas = torch.linalg.cross(b - a, c - a).norm(dim=1)
    return areas @ (a + b + c) / (3 * areas.sum())


def _tests(mesh: Mesh, surface: Tensor, centre: Tensor, reach: float) -> tuple[_Test, _Test]:
    """Whether a rotation (3, 3) about the `centre` is near a symmetry; and whether it is one."""
    from scipy.spatial import KDTree

    def placed(samples: Tensor, turn: Tensor) -> Tensor:
        where = (samples[:, :3] - centre) @ turn.T / reach
        return torch.cat([where, samples[:, 6:] / _COLOR_TOLERANCE], dim=1)

    eye = torch.eye(3).double()
    tree = KDTree(placed(surface, eye).numpy(), balanced_tree=False)
    probes = scattered(mesh, _PROBES, seed=1).double()

    def strays(some: Tensor, turn: Tensor) -> float:
        return float((tree.query(placed(some, turn).numpy(), distance_upper_bound=1)[0] > 1).mean())

    allowed = _STRAYS + 2 * strays(probes, eye)  # Fine texture strays from itself too.
    few = probes[:: _PROBES // _FIRST_PROBES]

    def nearly(turn: Tensor) -> bool:
        return strays(few, turn) < 0.1 + allowed

    return nearly, lambda turn: nearly(turn) and strays(probes, turn) <= allowed


def _of_revolution(axes: Tensor, holds: _Test) -> Tensor | None:
    """The symmetries, if any turn about one of the principal `axes` (3, 3) is one."""
    for axis, across in zip(axes, axes.roll(1, dims=0), strict=True):
        if all(holds(rotations.from_vector(axis * angle)) for angle in _ANY_TURNS):
            turns = rotations.from_vector(axis * torch.arange(_STEPS)[:, None] * (360 / _STEPS))
            flip = rotations.from_vector(across * 180)
            return torch.cat([turns, flip @ turns]) if holds(flip) else turns
    return None


def _frames(first: Tensor, second: Tensor) -> Tensor:
    x = functional.normalize(first, dim=-1)
    z = functional.normalize(torch.linalg.cross(x, second), dim=-1)
    return torch.stack([x, torch.linalg.cross(z, x), z], dim=-1)


def _candidates(points: Tensor, reach: float) -> Iterator[Tensor]:
    """A symmetry takes two anchors among the vertices to two that lie alike; these turns do."""
    radii = points.norm(dim=1)
    first = points[radii.argmax()]
    second = points[torch.linalg.cross(points, first[None]).norm(dim=1).argmax()]
    offs = [(radii - anchor.norm()).abs() for anchor in (first, second)]
    nearest = [off.argsort()[: min(_MOST_IMAGES, int((off < reach).sum()))] for off in offs]
    ones, others = torch.cartesian_prod(*nearest).T
    apart = (points[ones] - points[others]).norm(dim=1) - (first - second).norm()
    misfit = apart.abs() + offs[0][ones] + offs[1][others]
    order = misfit.argsort()[: int((misfit < reach).sum())]
    turns = _frames(points[ones[order]], points[others[order]]) @ _frames(first, second).T
    turn = torch.eye(3).double()
    while len(turns := turns[rotations.geodesic(turns, turn) > _DISTINCT]):
        yield (turn := turns[0])  # The best fitting of each cluster stands for it.


def _settled(turns: Tensor, surface: Tensor) -> Tensor:
    """The `turns` (m, 3, 3), after what ICP makes of any that it moves.

    An anchor may lie on a round face, whose vertices do not share the part's symmetry.
    """
    starts, origins = turns[:_MOST_ALIGNED], torch.zeros_like(turns[:_MOST_ALIGNED, 0])
    ends = _aligned(surface, origins[0], perspective.transform(starts, origins), _NEAR)[0][
        :, :3, :3
    ]
    return torch.cat([ends[rotations.geodesic(ends, starts) > _ICP_NOISE], turns])


def _group(turns: Tensor, holds: _Test) -> Tensor:
    """The identity, and those of the `turns` and of their products that are symmetries."""
    found, waiting = torch.eye(3).double()[None], turns
    while len(waiting):
        turn, waiting = waiting[0], waiting[1:]
        # A slight turn of a nearly round part may pass for a symmetry, but not twice over.
        if rotations.geodesic(found, turn).min() > _DISTINCT and holds(turn) and holds(turn @ turn):
            found = torch.cat([found, turn[None]])
            waiting = torch.cat([waiting, found @ turn])
    return found
