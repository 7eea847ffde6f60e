"""The likelihood of a pose: the one that refining raises, and `log_likelihood` reports."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.features.pyramid import Atlas, homogeneous
from posetorch.localizer.features import sampling
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.model.level import backdrop
from posetorch.localizer.model.part import Part
from posetorch.localizer.model.pattern import Pattern
from posetorch.localizer.scene import Scene
from posetorch.search import overlay
from posetorch.search.levenberg import Linearization

# A tilt does not move the grid, and nothing else changes the view of the part. So with the
# coordinates nudged in this order, the first five poses read the frame, and the last three
# (one of them at the first's tilt) view the part.
_ORDER = (0, 1, 2, 5, 3, 4)
_READING, _VIEW = [0, 1, 2, 3, 4, 0, 0], [0, 0, 0, 0, 0, 1, 2]


def _slopes(nudges: tuple[float, ...]) -> Tensor:
    """(7, 8) from the five readings and three views to the residuals and their slopes."""
    subtraction = torch.cat([torch.eye(5)[_READING], -torch.eye(3)[_VIEW]], dim=1)
    return overlay.differences(nudges, _ORDER) @ subtraction.double()


class Site(NamedTuple):
    """Where (n, k) hypotheses read their frames. Each tensor has an axis for nudged poses.

    Attributes:
        nudges: The step of each coordinate's finite difference, if slopes are wanted.
        tail: Of each cell's Cauchy cost, or None for a normal density.
    """

    atlas: Atlas
    layer: Tensor | None
    warp: Tensor | None
    chart: Tensor | None
    nudges: tuple[float, ...] | None
    tail: float | None


class Reading(NamedTuple):
    """The frames and the model at (n, k) poses, with an axis for those nudged from them.

    Attributes:
        placed: (n, k, j, 2, 3) from the grid to pixels.
        features: (n, k, j, C, M).
        further: The pyramid's other planes there.
        mean: (n, k, j, C, M) the part's share of what is expected.
        clear: (n, k, j, 1, M) one less alpha, if the part has an outline.
        log_gain: (n, k, j, C, M) on the variance, if that varies with the tilt.
    """

    placed: Tensor
    features: Tensor
    further: Tensor
    mean: Tensor
    clear: Tensor | None
    log_gain: Tensor | None


class Surroundings(NamedTuple):
    """What is estimated from the frames where a stage starts, and held while it refines.

    Attributes:
        backdrop: (n, k, 1, C, 1) what is behind the part, if it has an outline.
        alpha: (n, k, 1, 1, M) the part's share of each cell.
        seen: (n, k, 1, C, M) true for each value that is in the frame and was measured.
        variance, gain: Likewise; the gain is `seen` over the standard deviation.
        busy: (n, k, 1, C, 1) the sum of the ring's deviations from the backdrop.
        lift: (n, k, 1, C, M) what a shift of the whole part adds to whitened residuals.
        shifter: Likewise, whose product with whitened residuals estimates that shift.
        doubt: (n, k, 1, 1, M) what divides each cell's say in the shift and the light.
    """

    site: Site
    backdrop: Tensor | None
    alpha: Tensor
    seen: Tensor
    variance: Tensor
    gain: Tensor
    busy: Tensor | None
    lift: Tensor | None = None
    shifter: Tensor | None = None
    doubt: Tensor | None = None


class Match(NamedTuple):
    """(n, k) hypotheses laid over their frames.

    Attributes:
        expected: (n, k, j, C, M) the part before its backdrop.
        residuals: (n, k, 1 or 7, C, M) whitened, then their slopes.
        shift: (n, k, 1 or 7, C, 1) of the whole part, as by exposure, if it may shift.
    """

    around: Surroundings
    reading: Reading
    expected: Tensor
    residuals: Tensor
    shift: Tensor | None


class Likelihood:
    """Of the features on one level's grid, given the pose.

    If `robust`, the part may shift in brightness and hue, cells outside the frame are left
    out, and each cell has Cauchy's tails. Otherwise it is the paper's normal density.
    """

    def __init__(self, part: Part, index: int, robust: bool) -> None:
        self.part, self.index, self.robust = part, index, robust
        self.tuning, self.level = part.tuning.refining, part.levels[index]
        self.planes = [plane for plane in part.extractor.planes if plane.counted]
        self.density = self.level.density.only(list(range(len(self.planes))))
        self.factors, self.log_volume = self.density.root(self.tuning.light if robust else 1)
        self.tail = float(len(self.planes)) if robust else None
        self.cells, grid = self.level.grid.shape[1], self.level.grid
        self.grid = homogeneous(grid)
        self.ringed = homogeneous(torch.cat([grid, self.level.ring], dim=1))
        # One product gives the mean and, after it, one less alpha.
        table, self.bias = self.density.coefficients, None
        if self.level.alpha is not None and not isinstance(self.level, Pattern):
            table = torch.cat([table, -self.level.alpha], dim=1)
            self.bias = functional.pad(torch.ones_like(grid[0]), (self.density.variance.numel(), 0))
        self.table, self.active = table.flatten(1), self.level.basis.active()
        # A cell is less sure by as much of the backdrop as it shows: 1 - hiding x alpha.
        tuning, outlined = self.tuning, self.bias is not None
        edge = (tuning.outline_variance, tuning.outline_hiding, tuning.outline_exposure)
        by_plane = [
            edge if plane.outline and outlined else (1, 1, tuning.exposure) for plane in self.planes
        ]
        steadiness, hiding, exposure = constants.like(grid, *by_plane).T[..., None]
        self.variance = self.density.variance * steadiness
        self.exposure = exposure.sqrt() / self.level.ring.shape[1]
        self.hiding = -self.exposure * hiding
        x, y, roll, _, _, scale = self.steps(tuning.nudge)
        self.nudges = (x, y, roll, tuning.tilt_nudge, tuning.tilt_nudge, scale)

    def steps(self, cells: float) -> tuple[float, ...]:
        """The change in each of a pose's six numbers that moves the rim by that many `cells`."""
        pixels = cells * self.level.cell
        turn = pixels / self.part.radius
        # A tilt moves the surface about half as far as a roll does.
        return (pixels, pixels, *(math.degrees(turn) * times for times in (1, 2, 2)), turn)

    def lay(
        self, scene: Scene, hypotheses: Hypotheses, free: Sequence[bool] = (), tails: bool = True
    ) -> Match:
        """Estimate the surroundings of the `hypotheses`, and match them there.

        Given which of the six coordinates are `free`, the match has slopes. Without
        `tails`, no cell is taken to be an outlier.
        """
        pose = hypotheses.pose
        chart = hypotheses.chart if len(self.part.charts.poles) > 1 else None
        each = (scene.pyramid.nearest(pose[..., 5].detach()), scene.warp(pose), chart)
        layer, warp, chart = (field if field is None else field[:, :, None] for field in each)
        nudges = tuple(map(operator.mul, self.nudges, free)) or None
        site = Site(
            scene.pyramid.levels[self.index],
            layer,
            warp,
            chart,
            nudges,
            self.tail if tails else None,
        )
        reading = self._read(site, pose, self.grid if self.bias is None else self.ringed)
        features, ring = reading.features.tensor_split([self.cells], dim=-1)
        reading = reading._replace(features=features)
        around = self._surroundings(site, reading, ring[:, :, :1], scene.pyramid.size)
        return self._match(around, reading, estimate_shift=self.robust)

    def moved(self, around: Surroundings, pose: Tensor) -> Match:
        """The match, with slopes, at a `pose` (n, k, 6) near where `around` was estimated."""
        return self._match(around, self._read(around.site, pose, self.grid), False)

    def _read(self, site: Site, pose: Tensor, points: Tensor) -> Reading:
        poses = (
            pose[:, :, None] if site.nudges is None else overlay.nudged(pose, site.nudges, _ORDER)
        )
        flat, tilts = poses[:, :, :5], poses[:, :, -3:, 3:5]
        sampled = sampling.sample(self.planes, site.atlas, flat, site.warp, points, site.layer)
        design = self.level.basis(tilts, site.chart)
        view = self._view(design).unflatten(-1, (-1, self.cells))
        mean, clear = view.tensor_split([len(self.planes)], dim=-2)
        outlined = None if self.bias is None else clear
        return Reading(*sampled, mean, outlined, self.density.log_gain(design))

    def _view(self, design: Tensor) -> Tensor:
        """The product of the basis values `design` (..., L) with the table."""
        rows = design.flatten(0, -2)
        if not rows.is_cpu or len(rows) * self.active > 2 * len(self.table):
            return functional.linear(design, self.table.T, self.bias)
        # For a few poses, a CPU reads only the rows of the views near them.
        weights, near = rows.topk(self.active, dim=1, sorted=False)
        view = functional.embedding_bag(near, self.table, per_sample_weights=weights, mode="sum")
        return (view if self.bias is None else view.add_(self.bias)).unflatten(0, design.shape[:-1])

    def _seen(self, reading: Reading, size: tuple[int, int]) -> Tensor:
        like, tests = reading.features[:, :, :1], []
        if self.robust:  # To coordinates in which the frame is the square from -1 to 1.
            gain = constants.like(like, *((2 / side,) for side in size[::-1]))
            shift = constants.like(like, *((0, 0, 1 / side - 1) for side in size[::-1]))
            square = shift.addcmul(reading.placed[:, :, :1].detach(), gain) @ self.grid
            tests += (square.abs_() < 1).split(1, dim=-2)
        if self.part.extractor.senses:
            least = [(self.tuning.least_depth if p.sensed else -1,) for p in self.planes]
            tests.append(
                reading.further[:, :, :1, -1:, : self.cells] > constants.like(like, *least)
            )
        return (
            reduce(operator.and_, tests).expand_as(like)
            if tests
            else torch.ones_like(like, dtype=torch.bool)
        )

    def _surroundings(
        self, site: Site, reading: Reading, ring: Tensor, size: tuple[int, int]
    ) -> Surroundings:
        seen, variance, behind, busy = self._seen(reading, size), self.variance, None, None
        if reading.clear is None:
            alpha = constants.like(variance, 1.0).expand_as(seen[..., :1, :])
        else:
            alpha = (1 - reading.clear[:, :, :1]).clamp_(0, 1)
            behind = backdrop(self.planes, ring)
            busy = torch.linalg.vector_norm(ring - behind, 1, dim=-1, keepdim=True)
            exposed = self.exposure.addcmul(self.hiding, alpha).relu_() * busy
            variance = variance.addcmul(exposed, exposed)
        return Surroundings(site, behind, alpha, seen, variance, seen * variance.rsqrt(), busy)

    def _with_shift(self, around: Surroundings, first: Tensor) -> Surroundings:
        """Add what estimates the part's shift, from the cells whose `first` residuals are small."""
        lift = around.alpha * around.gain
        prior = constants.like(
            lift, *((p.drift**-2 if p.drift else math.inf,) for p in self.planes)
        )

        def shifter(weighted: Tensor) -> Tensor:
            return weighted / (_dot(weighted, lift) + prior)

        around = around._replace(lift=lift, shifter=(plain := shifter(lift)))
        if (tail := around.site.tail) is None:
            return around
        level = first.addcmul(_dot(first, plain), lift, value=-1)
        doubt = overlay.excess(self._unlit(level, None), tail)
        return around._replace(shifter=shifter(lift / doubt), doubt=doubt)

    def _match(self, around: Surroundings, reading: Reading, estimate_shift: bool) -> Match:
        expected, features = reading.mean, reading.features
        if reading.clear is not None and around.backdrop is not None:
            expected = expected.addcmul(reading.clear, around.backdrop)
        if (nudges := around.site.nudges) is None:
            residuals = features - expected
        else:
            both = torch.cat([features, expected], dim=2).flatten(3)
            residuals = (constants.constant(both, _slopes, nudges) @ both).unflatten(
                3, features.shape[3:]
            )
        residuals = self.density.decorrelate(residuals) * around.gain
        if reading.log_gain is not None:  # By the product rule, where the variance has slopes too.
            log_gain, rises = _with_slopes(reading.log_gain, nudges).tensor_split([1], dim=2)
            here, slopes = (residuals * (log_gain / -2).exp()).tensor_split([1], dim=2)
            residuals = torch.cat([here, slopes - here * rises / 2], dim=2)
        if estimate_shift:
            around = self._with_shift(around, residuals[:, :, :1])
        shift = None
        if around.shifter is not None and around.lift is not None:
            shift = _dot(residuals, around.shifter)
            residuals = residuals.addcmul(shift, around.lift, value=-1)
        return Match(around, reading, expected, self._unlit(residuals, around.doubt), shift)

    def _unlit(self, residuals: Tensor, doubt: Tensor | None) -> Tensor:
        """`residuals` (..., C, M) with what the factors explain, such as light, scaled down."""
        if self.factors is None:
            return residuals
        trusted = residuals if doubt is None else residuals / doubt
        loads = trusted.reshape(-1, self.factors.shape[1]) @ self.factors.T
        flat = residuals.reshape(len(loads), -1).addmm(loads, self.factors, alpha=-1)
        return flat.view(residuals.shape)

    def linearize(self, match: Match) -> Linearization:
        """The negative `log_likelihood`, but for what the surroundings fix, and its slopes."""
        cost, system = overlay.linearize(match.residuals, match.around.site.tail)
        if match.reading.log_gain is not None:
            logs = _with_slopes(match.reading.log_gain, match.around.site.nudges)
            volumes = (logs * match.around.seen).sum(dim=(3, 4)) / 2
            cost, system = (
                cost + volumes[..., 0],
                system + functional.pad(volumes[..., 1:, None], (0, 6)),
            )
        return Linearization(cost, system)

    def log_variances(self, match: Match) -> Tensor:
        """(n, k, C, M) of each value, whether it is seen or not."""
        logs, log_gain = match.around.variance.log(), match.reading.log_gain
        logs = logs if log_gain is None else logs + log_gain[:, :, :1]
        return logs.expand_as(match.around.seen)[:, :, 0]

    def log_likelihood(self, match: Match) -> Tensor:
        """(n, k) of the values that are seen, in units of their noise."""
        volume = (self.log_variances(match) + math.log(math.tau)) * match.around.seen[:, :, 0]
        costs = overlay.cell_costs(match.residuals[:, :, 0], match.around.site.tail)[0]
        return (self.log_volume - volume.sum(dim=(2, 3))) / 2 - costs.sum(dim=(2, 3))


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(dim=-1, keepdim=True)


def _with_slopes(views: Tensor, nudges: tuple[float, ...] | None) -> Tensor:
    """From (n, k, 3, C, M) for the three views to (n, k, 7, C, M): the first, and its slopes."""
    if nudges is None:
        return views
    matrix = -constants.constant(views, _slopes, nudges)[:, 5:]
    return (matrix @ views.flatten(3)).unflatten(3, views.shape[3:])
