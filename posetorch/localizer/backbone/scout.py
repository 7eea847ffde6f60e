"""`Scout`: one part in one frame, from overviews to close-ups to poses."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.core.trees import fetched
from posetorch.geometry import rotations
from posetorch.localizer.backbone import matching
from posetorch.localizer.backbone.bank import Bank
from posetorch.localizer.backbone.looks import Lattice, Look, Viewer, nodes
from posetorch.localizer.backbone.matching import Comparison, Whitened
from posetorch.localizer.backbone.tuning import Guiding
from posetorch.localizer.model.charts import roll_excess

_ROLL_SLACK = 20.0  # Degrees beyond `rolls` at which a view or a rough pose still serves.
_LARGEST = 1.75  # Of the far views' radius: a larger part is found in a smaller overview.


class Scout:
    """Poses here are (k, 6) on the host, in the frame's pixels, as a `Lattice` has them.

    Args:
        radii: The least and the greatest that the part may have, in pixels.
    """

    def __init__(
        self,
        bank: Bank,
        viewer: Viewer,
        radii: tuple[float, float],
        rolls: tuple[float, float] | None,
    ) -> None:
        self.bank, self.viewer, self.tuning = bank, viewer, bank.tuning
        self.sizes, self.rolls = (math.log(radii[0]), math.log(radii[1])), rolls
        self._closeups: list[Look] = []

    def starts(self, count: int, box: Sequence[float] | None) -> list[Tensor]:
        """Poses worth refining, at each of the likeliest places of `count` instances."""
        tuning, (low, high) = self.tuning, self.rolls or (-180, 180)
        turns = max(1, math.ceil(min(high - low, 360) / tuning.turn))
        rolls = [low + min(high - low, 360) * (i + 0.5) / turns for i in range(turns)]
        places = self._places(1 if box else tuning.places + count - 1, box)
        # A close-up tries sizes either way, which would be wasted beyond the limits.
        (least, most), reach = (
            self.sizes,
            min(max(tuning.sizes), (self.sizes[1] - self.sizes[0]) / 2),
        )
        places[:, 5].clamp_(least + reach, most - reach)
        wanted = [(x, y, roll, size) for x, y, *_, size in places.tolist() for roll in rolls]
        poses, agreement = self._matched(wanted)
        leaders = _apart(poses, agreement, 1 if box else count + tuning.spare, tuning)
        if not leaders:
            return []
        enough = tuning.hopeful * agreement[leaders[0]]
        leading = poses[leaders[:1] + [row for row in leaders[1:] if agreement[row] >= enough]]
        # A close-up that is centred, sized and turned to the first answer gives a better one.
        second = self._matched(leading[:, [0, 1, 2, 5]].tolist())
        poses, agreement = torch.cat([poses, second[0]]), torch.cat([agreement, second[1]])
        here = _together(leading, poses, tuning)
        return [_distinct(poses[own], agreement[own], tuning) for own in here]

    def measures(self, poses: Tensor, odds: Tensor) -> Tensor:
        """(k, 2) `Comparison.measures`, or 0 for the `poses` that no close-up serves.

        Those with the best log `odds` are given one.
        """
        taken = 0
        for row in odds.argsort(descending=True).tolist():
            wanted = odds[row] > (-math.inf if taken < self.tuning.checked else 0)
            if wanted and self._serving(poses[row, None]) < 0:
                self._look([poses[row, [0, 1, 2, 5]].tolist()])
                taken += 1
        serving = self._serving(poses).masked_fill(odds == -math.inf, -1)
        found = odds.new_zeros(len(odds), len(matching.MEASURES))
        for index in serving[serving >= 0].unique().tolist():
            own = poses[serving == index].to(self._near.usual)
            found[serving == index] = self._compared(self._closeups[index]).measures(own).cpu()
        return found

    @cached_property
    def _near(self) -> Whitened:
        return Whitened.of(self.bank.near, self.viewer)

    def _compared(self, look: Look) -> Comparison:
        return Comparison(self._near, look, self.bank.near.radius, self.tuning)

    def _excess(self, angles: Tensor) -> Tensor:
        return roll_excess(angles, self.rolls or (-180, 180))

    def _places(self, count: int, box: Sequence[float] | None) -> Tensor:
        """The `count` likeliest poses in the overviews, within a `box` if there is one."""
        far, viewer, (low, high) = self.bank.far, self.viewer, self.sizes
        rows = (self._excess(far.angles) <= _ROLL_SLACK).nonzero()[:, 0]
        bank, steps = Whitened.of(far, viewer, rows), round((high - low) / self.tuning.size_step)
        sizes = [low + (high - low) * (i + 0.5) / (steps + 1) for i in range(steps + 1)]

        def octave(size: float) -> int:
            excess = math.exp(size) / (_LARGEST * far.radius * viewer.step)
            return max(0, math.ceil(math.log2(excess)))

        found = []
        for level, own in groupby(sizes, octave):
            look = viewer.overview(level)
            radii = constants.uploaded([s - math.log(look.lattice.step) for s in own], far.unit)
            allowed = None if box is None else _within(look.lattice, box).to(radii.device)
            found.append(matching.places(bank, look, radii, allowed, self.tuning))
        poses, votes = fetched(tuple(map(torch.cat, zip(*found, strict=True))))
        return poses[_apart(poses, votes, count, self.tuning)]

    def _look(self, wanted: Sequence[Sequence[float]]) -> list[Look]:
        """Close-ups, each at an x, a y, a roll and a log radius."""
        radius = self.bank.near.radius
        size = (round(2 * radius * self.tuning.margin),) * 2
        lattices = [Lattice(x, y, roll, math.exp(s) / radius, size) for x, y, roll, s in wanted]
        self._closeups += (looks := self.viewer.looks(lattices))
        return looks

    def _matched(self, wanted: Sequence[Sequence[float]]) -> tuple[Tensor, Tensor]:
        """The poses in new close-ups, and their agreement: -inf for a roll not asked for."""
        found = [self._compared(look).poses() for look in self._look(wanted)]
        poses, agreement = fetched(tuple(map(torch.cat, zip(*found, strict=True))))
        poses[:, 5].clamp_(*self.sizes)
        valid = (self._excess(poses[:, 2:5]) <= _ROLL_SLACK) & poses.isfinite().all(dim=1)
        return poses, agreement.masked_fill(~valid, -math.inf)

    def _serving(self, poses: Tensor) -> Tensor:
        """(k,) the close-up that shows each pose best, or -1 if none does well enough."""
        radius, (aside, size) = self.bank.near.radius, self.tuning.serves
        misfits = [torch.ones_like(poses[:, 0])]
        for look in self._closeups:
            own = look.lattice.inward(poses)
            shift = own[:, :2].norm(dim=1) / (aside * radius)
            turn = roll_excess(own[:, 2:5], (0, 0)) / (self.tuning.turn / 2)
            growth = (own[:, 5] - math.log(radius)) / size
            misfits.append(torch.stack([shift, turn, growth]).square().sum(dim=0) / 2)
        return torch.stack(misfits).nan_to_num(math.inf).argmin(dim=0) - 1


def _within(lattice: Lattice, box: Sequence[float]) -> Tensor:
    """(P,) an overview's patches around the middle of a `box`: x, y, width and height."""
    corner, sides = torch.tensor(box).view(2, 2)
    pixels = nodes(lattice.size) * lattice.step + torch.tensor([lattice.x, lattice.y])
    away = ((pixels - corner - sides / 2).abs() - sides / 4).amax(dim=1)
    return away <= away.min().clamp_min(0)


def _together(ours: Tensor, theirs: Tensor, tuning: Guiding) -> Tensor:
    """(k, m) whether poses are at one place, by the size of `ours`."""
    return torch.cdist(ours[:, :2], theirs[:, :2]) < tuning.apart * ours[:, 5:].exp()


def _best(scores: Tensor, same: Tensor, count: int) -> list[int]:
    """The rows of up to `count` finite `scores`, none of them the `same` (k, k) as a better."""
    rows: list[int] = []
    while len(rows) < count and scores.max() > -math.inf:
        rows.append(int(scores.argmax()))
        scores = scores.masked_fill(same[rows[-1]], -math.inf)
    return rows


def _apart(poses: Tensor, scores: Tensor, count: int, tuning: Guiding) -> list[int]:
    return _best(scores, _together(poses, poses, tuning), count)


def _distinct(poses: Tensor, scores: Tensor, tuning: Guiding) -> Tensor:
    turns = rotations.composed(poses[:, 2:5], "zxy")
    same = rotations.geodesic(turns[:, None], turns) < tuning.distinct
    sizes = functional.pad(poses.new_tensor(tuning.spread)[:, None], (5, 0))
    return (poses[_best(scores, same, tuning.starts), None] + sizes).flatten(0, 1)
