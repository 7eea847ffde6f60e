"""Comparing a bank's patches with a look's: where the part is, at what pose, and how surely.

Poses are (k, 6) as a `Lattice` has them. The part is drawn without perspective.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.features import filters
from posetorch.geometry import rotations
from posetorch.localizer.backbone.bank import Patches, view_keys
from posetorch.localizer.backbone.looks import Look, Viewer, nodes
from posetorch.localizer.backbone.tuning import Guiding

_BLUR = 0.8  # Patches: a part's matches come in a group, and chance's alone.
_GATE = 3.0  # Reaches: a patch with no match within these has left the look.
_LONGEST = 0.35  # One round's change in log size.
_EXPLAINS = 0.9  # Patches: how far from its place a view's patch may stand for the frame's.
_STRESS = 4  # The power of a cosine that leaves little but the part's own patches.
# How much better the patches fit at a pose than shuffled ones would; and the share that it explains
# of all that looks like the part nearby, which is small for a pose that has shrunk onto a piece.
MEASURES = ("pattern", "coverage")


class Whitened(NamedTuple):
    """`Patches` as they are compared in one frame.

    Attributes:
        features: (V, J, D) of unit length.
        usual: (D,) their mean.
    """

    angles: Tensor
    points: Tensor
    shares: Tensor
    features: Tensor
    usual: Tensor

    @classmethod
    def of(cls, patches: Patches, viewer: Viewer, rows: Tensor | slice = slice(None)) -> "Whitened":
        """Those of the views in some `rows`."""
        features, shares = viewer.whitened(patches.features()[rows]), patches.shares[rows]
        usual = shares.flatten() @ features.flatten(0, 1) / len(shares)
        return cls(patches.angles[rows], patches.points[rows], shares, features, usual)


def _read(maps: Tensor, size: tuple[int, int], places: Tensor) -> Tensor:
    """(A, B, m) of `maps` (A, B, rows x columns), each at its own `places` (A, B, m, 2)."""
    grid = places * constants.like(places, 2 / size[1], 2 / size[0])
    values = functional.grid_sample(
        maps.reshape(-1, 1, *size), grid.flatten(0, 1)[:, None], align_corners=False
    )
    return values.view(places.shape[:3])


def _voted(bank: Whitened, maps: Tensor, look: Look, tries: Tensor) -> Tensor:
    """(V, m) each view's mean of its patches' `maps`, if it is moved by each of the `tries`."""
    linear = rotations.in_plane(tries[:, 2]) * tries[:, 5, None, None].exp()
    places = (bank.points[..., :2] @ linear.flatten(0, 1).T).unflatten(2, (-1, 2)) + tries[:, :2]
    return (bank.shares[:, None] @ _read(maps, look.lattice.size, places))[:, 0]


def places(
    bank: Whitened, look: Look, radii: Tensor, allowed: Tensor | None, tuning: Guiding
) -> tuple[Tensor, Tensor]:
    """The `allowed` patches of an overview that are most like any of the part's.

    Returns:
        For each, the best pose (c, 6) in the frame that covers it, at one of the log `radii`;
        and its likeness (c,). That ranks places better than the pose's votes do, since a thin
        part fits along any line.
    """
    size = look.lattice.size
    maps = (bank.features @ look.features).relu_().square_().mul_(bank.shares[..., None] > 0)
    heat = filters.gaussian_blur(maps.amax(dim=(0, 1)).view(1, 1, *size), _BLUR).flatten()
    heat = heat if allowed is None else heat.masked_fill(~allowed, -torch.inf)
    heat, chosen = heat.topk(min(tuning.centres, len(heat)))
    centres = constants.constant(maps, nodes, size)[chosen]
    tries = functional.pad(centres, (0, 4))[:, None] + functional.pad(radii[:, None], (5, 0))
    tries = tries.flatten(0, 1)
    votes, views = _voted(bank, maps, look, tries).max(dim=0)
    covers = torch.cdist(centres, tries[:, :2]) < tuning.within * tries[:, 5].exp()
    best = (votes * (tuning.growth * tries[:, 5]).exp() * covers).argmax(dim=1)
    poses = tries[best] + functional.pad(bank.angles[views[best]], (2, 1))
    return look.lattice.outward(poses), heat


def _tries(radius: float, shift: float, rolls: tuple[float], sizes: tuple[float]) -> Tensor:
    aside, level = torch.tensor([-1.0, 0, 1]) * shift * radius, torch.zeros(1)
    logs = torch.tensor(sizes) + torch.tensor(radius).log()
    return torch.cartesian_prod(aside, aside, torch.tensor(rolls), level, level, logs)


class Comparison:
    """The upright views' patches beside those of one close-up, in which the part has `radius`."""

    def __init__(self, bank: Whitened, look: Look, radius: float, tuning: Guiding) -> None:
        self.bank, self.look, self.radius, self.tuning = bank, look, radius, tuning
        turns = rotations.composed(bank.angles, "zxy")
        self._keys, self._points = view_keys(turns), bank.points @ turns
        self._cosines = bank.features @ look.features
        self._usual = bank.usual @ look.features
        self._nodes = constants.constant(look.features, nodes, look.lattice.size)

    def poses(self) -> tuple[Tensor, Tensor]:
        """The best views' poses (k, 6) in the frame, aligned; and their agreement (k,)."""
        bank, tuning = self.bank, self.tuning
        given = (self.radius, tuning.shift, tuning.rolls, tuning.sizes)
        tries = constants.constant(self._usual, _tries, *given)
        pattern = self._cosines - self._usual
        votes, best = _voted(bank, pattern, self.look, tries).max(dim=1)
        views = votes.topk(min(tuning.views, len(votes))).indices
        poses = self._aligned(tries[best[views]] + functional.pad(bank.angles[views], (2, 1)))
        return self.look.lattice.outward(poses), torch.add(*self._agreement(*self._placed(poses)))

    def measures(self, poses: Tensor) -> Tensor:
        """(k, 2) the `MEASURES` at `poses` in the frame."""
        own = self.look.lattice.inward(poses)
        at, cosines, shares = placed = self._placed(own)
        reached = (torch.cdist(at, self._nodes[None]) < _EXPLAINS) & (shares[..., None] > 0)
        explained = (cosines * reached).amax(dim=1).relu() ** _STRESS
        alike = (self._cosines * (self.bank.shares[..., None] > 0)).amax(
            dim=(0, 1)
        ).relu() ** _STRESS
        coverage = explained.sum(dim=1) / (alike.sum() + 1e-9)
        return torch.stack([self._agreement(*placed)[1], coverage], dim=1)

    def _drawn(self, rotation: Tensor, radius: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The nearest views' patches: their points (k, m, 3), cosines (k, m, P) and shares."""
        count = min(self.tuning.neighbors, len(self._keys))
        views = (view_keys(rotation) @ self._keys.T).topk(count, dim=1).indices
        points = self._points[views].flatten(1, 2) @ rotation.mT * radius[:, None, None]
        shares = self.bank.shares[views].flatten(1) / count
        return points, self._cosines[views].flatten(1, 2), shares

    def _placed(self, poses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `_drawn`, with the places (k, m, 2) in the close-up where the `poses` put them."""
        rotation = rotations.composed(poses[:, 2:5], "zxy")
        points, cosines, shares = self._drawn(rotation, poses[:, 5].exp())
        return points[..., :2] + poses[:, None, :2], cosines, shares

    def _agreement(self, at: Tensor, cosines: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """Each (k,): the mean cosine of `_placed` patches, and the measure `pattern`."""
        likeness, usual = (
            (_read(maps, self.look.lattice.size, at[:, :, None])[..., 0] * shares).sum(dim=1)
            for maps in (cosines, self._usual.expand_as(cosines))
        )
        return likeness, likeness - usual

    def _aligned(self, poses: Tensor) -> Tensor:
        """In rounds, each patch finds its soft match nearby, and the pose follows the matches."""
        tuning, grid = self.tuning, self._nodes
        rotation = rotations.composed(poses[:, 2:5], "zxy")
        centre, radius = poses[:, :2], poses[:, 5].exp()
        for reach in tuning.reaches:
            points, cosines, shares = self._drawn(rotation, radius)
            at = points[..., :2] + centre[:, None]
            away = torch.cdist(at, grid[None]).square_() / reach**2
            chances = (cosines / tuning.softness - away / 2).softmax(dim=2)
            errors = chances @ grid - at
            weights = (chances * cosines).sum(dim=2).relu() * shares
            weights = weights / (1 + errors.square().sum(dim=2) / reach**2)
            weights = weights * ((chances * away).sum(dim=2) < _GATE**2)
            weights = functional.normalize(weights, p=1, dim=1)
            step = _step(points, errors, weights, radius, tuning.damping)
            rotation = rotations.from_vector(step[:, :3].rad2deg()) @ rotation
            centre = centre + step[:, 3:5]
            spreads = _spread(grid, (weights[:, None] @ chances)[:, 0]), _spread(at, weights)
            growth = step[:, 5].lerp((spreads[0] / spreads[1]).log(), tuning.widening)
            radius = radius * growth.clamp(-_LONGEST, _LONGEST).exp()
        pitch, yaw, roll = rotations.to_angles(rotation)
        return torch.cat([centre, torch.stack([roll, pitch, yaw, radius.log()], dim=1)], dim=1)


def _spread(points: Tensor, weights: Tensor) -> Tensor:
    """(k,) the deviation of `points` (..., m, 2) from their mean, by `weights` (k, m)."""
    mean = weights[:, None] @ points
    return ((weights * (points - mean).square().sum(dim=-1)).sum(dim=1) + 1e-6).sqrt()


def _step(
    points: Tensor, errors: Tensor, weights: Tensor, radius: Tensor, damping: tuple[float, ...]
) -> Tensor:
    """(k, 6) the turn in radians, the shift and the growth that best remove the `errors`."""
    x, y, z = points.unbind(dim=2)
    none, one = torch.zeros_like(x), torch.ones_like(x)
    rows = torch.stack([none, z, -y, one, none, x, -z, none, x, none, one, y], dim=2)
    slopes = rows.view(len(x), -1, 6)
    weighted = slopes.mT * weights.repeat_interleave(2, dim=1)[:, None]
    tilt, roll, shift = damping
    arms = radius[:, None] ** constants.like(x, 2, 2, 2, 0, 0, 2)
    prior = (arms * constants.like(x, tilt, tilt, roll, shift, shift, roll)).diag_embed()
    moved = weighted @ errors.reshape(len(x), -1, 1)
    return torch.linalg.solve_ex(weighted @ slopes + prior, moved).result[..., 0]
