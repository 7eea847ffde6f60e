"""Proposals from the correlation of frames with the part's templates."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.features import filters
from posetorch.features.pyramid import Atlas, Raster, homogeneous
from posetorch.localizer.features import sampling
from posetorch.localizer.features.dense import SAMPLES_PER_CELL
from posetorch.localizer.features.pyramid import Pyramid
from posetorch.localizer.hypotheses import Hypotheses, side_by_side, taken
from posetorch.localizer.model.part import Part
from posetorch.localizer.model.templates import contrast
from posetorch.localizer.propose.sliding import Slider
from posetorch.localizer.tuning import Schedule

_WHITENING_PLACES = 8192  # Enough for a covariance of 160 responses.
_PEAK = 256.0  # More than any score.
_SCORES = {True: 2**20, False: 2**27}  # The most held at once, on a CPU and elsewhere.


def lattice(raster: Raster) -> tuple[int, int]:
    """The rows and columns of a layer's places."""
    rows, columns = (-(-side // SAMPLES_PER_CELL) for side in raster.shape)
    return rows, columns


def _places(rasters: tuple[Raster, ...], scales: tuple[float, ...]) -> Tensor:
    """(P, 6) a pose without angles at each cell of each layer, row by row."""
    places = []
    for raster, scale in zip(rasters, scales, strict=True):
        cells = torch.cartesian_prod(*map(torch.arange, lattice(raster))).flip(1).double()
        pixels = SAMPLES_PER_CELL * cells * torch.tensor(raster.step) + torch.tensor(raster.origin)
        places.append(functional.pad(functional.pad(pixels, (0, 3)), (0, 1), value=math.log(scale)))
    return torch.cat(places)


def places(pyramid: Pyramid) -> Tensor:
    """(P, 6) the poses, without angles, at which the frames are correlated."""
    atlas = pyramid.levels[0]
    return constants.constant(atlas.samples, _places, atlas.rasters, pyramid.scales)


def _lattices(rasters: tuple[Raster, ...]) -> Tensor:
    """(3, layers, 1, 2) for x and y: the gain and the shift from pixels to cells; the last cell."""
    rows = []
    for raster in rasters:
        gain = 1 / (SAMPLES_PER_CELL * torch.tensor(raster.step, dtype=torch.float64))
        last = torch.tensor(lattice(raster)[::-1]) - 1
        rows.append(torch.stack([gain, -gain * torch.tensor(raster.origin), last]))
    return torch.stack(rows, dim=1)[:, :, None]


def _strides(rasters: tuple[Raster, ...]) -> Tensor:
    """(2, layers, 1) each layer's first place, and its columns."""
    rows, columns = torch.tensor([lattice(raster) for raster in rasters]).T
    return torch.stack([(rows * columns).cumsum(0) - rows * columns, columns])[..., None]


def _square(reach: int) -> Tensor:
    return torch.cartesian_prod(*[torch.arange(-reach, reach + 1.0)] * 2)


def _layers(rasters: tuple[Raster, ...]) -> Tensor:
    """(P,) the layer of each of the `places`."""
    return torch.repeat_interleave(torch.tensor([math.prod(lattice(raster)) for raster in rasters]))


def _patches(
    scales: tuple[float, ...], cell: float, turn: float, rasters: tuple[Raster, ...]
) -> Tensor:
    """(P, 2, 2, 3) from a patch's cells to pixels at each of the `places`, turned either way."""
    poses = (
        _places(rasters, scales)[:, None] + torch.tensor([-turn, turn])[:, None] * torch.eye(6)[2]
    )
    return sampling.affine(poses) * torch.tensor([cell, cell, 1])


class Contrasts(NamedTuple):
    """n frames as templates see them, with one sample a cell.

    Attributes:
        gains: (n, P) on the responses at each of the `places`, lower where much goes on.
    """

    cells: Atlas
    gains: Tensor


class Correlation(NamedTuple):
    """How well the templates match n frames: a score is the responses times a mix.

    Attributes:
        responses: (n, P, r) to the first r basis images, at the `places`.
        mixes: (R, T), or (n, R, T) if they depend on the frame.
        allowed: (n, P) where the part may be, or None for anywhere.
    """

    pyramid: Pyramid
    contrasts: Contrasts
    responses: Tensor | None
    mixes: Tensor
    whitened: bool
    allowed: Tensor | None


class Correlator:
    """Proposes poses of one part."""

    def __init__(self, part: Part) -> None:
        assert part.templates is not None
        self.part, self.templates, self.tuning = part, part.templates, part.tuning.proposing
        self.slider = Slider(part.templates.kernels)
        self.poses = functional.pad(part.templates.angles, (2, 1))
        self.square = homogeneous(
            constants.constant(self.poses, _square, self.slider.reach).flip(1).T
        )
        self.neighbors = self._neighbors()

    def _neighbors(self) -> Tensor:
        """(T, K) the templates that are nearest to each in rotation, itself among them."""
        turns = (
            self.part.charts.rotation(self.templates.angles, self.templates.charts).cpu().flatten(1)
        )
        count = min(max(self.tuning.neighbors) + 1, len(turns))
        # Rounding, and then the order, settle ties in the same way on every device.
        ramp = torch.linspace(0, 5e-5, len(turns), dtype=torch.float64)
        nearness = ((run @ turns.T).round(decimals=3) + ramp for run in turns.split(512))
        return torch.cat([rows.topk(count).indices for rows in nearness]).to(self.poses.device)

    def contrasts(self, pyramid: Pyramid) -> Contrasts:
        """What is correlated, from the coarsest level."""
        atlas, planes, layers, gains = pyramid.levels[0], self.part.extractor.planes, [], []
        for index, raster in enumerate(atlas.rasters):
            cells = atlas.layer(index)[:, : len(planes), ::SAMPLES_PER_CELL, ::SAMPLES_PER_CELL]
            cells = contrast(planes, cells.contiguous(), self.tuning) * self.templates.weights
            step = (SAMPLES_PER_CELL * raster.step[0], SAMPLES_PER_CELL * raster.step[1])
            layers.append((cells, Raster(lattice(raster), raster.origin, step)))
            energy = (cells * cells).sum(dim=1, keepdim=True)
            gains.append(filters.gaussian_blur(energy, self.slider.reach / 4).flatten(1))
        return Contrasts(Atlas.of(layers), (side_by_side(gains) + self.tuning.calm_energy) ** -0.25)

    def without(self, contrasts: Contrasts, claimed: Tensor) -> Contrasts:
        """The `contrasts` with no detail on what is `claimed` (n, 1, h, w), from 0 to 1."""
        layers, most = [], self.part.tuning.ranking.claimed
        for index, raster in enumerate(contrasts.cells.rasters):
            left = (1 - filters.resize(claimed, raster.shape) / most).relu_()
            layers.append((contrasts.cells.layer(index) * left, raster))
        return contrasts._replace(cells=Atlas.of(layers))

    def correlation(
        self, pyramid: Pyramid, contrasts: Contrasts, schedule: Schedule, allowed: Tensor | None
    ) -> Correlation:
        """Slide as many basis images over the frames as the `schedule` asks for.

        If they are whitened, what is common in a frame counts for little. Without that, long
        straight edges match almost every template well.
        """
        plain = Correlation(
            pyramid, contrasts, None, self.templates.mixes, schedule.whitened, allowed
        )
        if not schedule.places:
            return plain
        rank, cells = self.tuning.kernels[schedule.whitened], contrasts.cells
        layers = [
            self.slider(cells.layer(i), rank).flatten(1, 2) for i in range(len(cells.rasters))
        ]
        responses = side_by_side(layers).mul_(contrasts.gains[..., None])
        if not schedule.whitened:
            return plain._replace(responses=responses)
        sample = responses[:, :: 1 + responses.shape[1] // _WHITENING_PLACES]
        centre = sample.mean(dim=1, keepdim=True)
        centred = sample - centre
        spread = centred.mT @ centred / sample.shape[1]
        eye = constants.constant(spread, torch.eye, spread.shape[1])
        usual = spread.diagonal(dim1=1, dim2=2).mean(dim=1)[:, None, None] + 1e-12
        root = torch.linalg.cholesky_ex(spread.addcmul(usual, eye, value=self.tuning.ridge)).L
        whiten = torch.linalg.solve_triangular(root, eye, upper=False)
        mixes = functional.normalize(whiten @ self.templates.mixes[:rank], dim=1)
        whitened = torch.baddbmm(centre @ whiten.mT, responses, whiten.mT, beta=-1)
        return plain._replace(responses=whitened, mixes=mixes)

    @staticmethod
    def likeliest(correlation: Correlation, count: int) -> Tensor:
        """(n, count) places. No template scores more than the length of a place's responses."""
        assert correlation.responses is not None
        bound = torch.linalg.vector_norm(correlation.responses, dim=2)
        if correlation.allowed is not None:
            bound = bound * correlation.allowed
        return bound.topk(min(count, bound.shape[1]), dim=1, sorted=False).indices

    def around(self, pyramid: Pyramid, leaders: Hypotheses) -> Tensor:
        """(n, r, p) the places near each of r `leaders`, at every scale."""
        rasters, pose = pyramid.levels[0].rasters, leaders.pose
        gain, shift, last = constants.constant(pose, _lattices, rasters)
        cells = shift.addcmul(pose[:, :, None, None, :2], gain).round().nan_to_num()
        cells = (cells + constants.constant(pose, _square, self.tuning.local_reach)).clamp_min(0)
        x, y = cells.minimum(last).long().unbind(dim=-1)
        first, columns = constants.constant(pose, _strides, rasters)
        return (first + x).addcmul(y, columns).flatten(2)

    def _hypotheses(
        self, correlation: Correlation, place: Tensor, template: Tensor, score: Tensor
    ) -> Hypotheses:
        valid = constants.constant(score, torch.tensor, True).expand_as(place)
        if correlation.allowed is not None:
            valid = correlation.allowed.gather(1, place)
        pose = places(correlation.pyramid)[place] + self.poses[template]
        return Hypotheses(pose, self.templates.charts[template], valid, score * self.tuning.support)

    @staticmethod
    def _at(correlation: Correlation, chosen: Tensor) -> Tensor:
        """The responses (n, p, R) at the places `chosen` (n, p); 0 where it is not allowed."""
        assert correlation.responses is not None
        responses = taken(correlation.responses, chosen)
        if correlation.allowed is None:
            return responses
        return responses * correlation.allowed.gather(1, chosen)[..., None]

    def _turned(self, correlation: Correlation, chosen: Tensor) -> Tensor:
        """The responses (n, 2 p, R) of patches at the places `chosen`, each turned either way.

        That halves the step between rolls. A long part would otherwise match the template
        whose tilt best mimics the roll in between.
        """
        (cells, gains), pyramid = correlation.contrasts, correlation.pyramid
        rasters, cell = pyramid.levels[0].rasters, self.part.levels[0].cell
        placed = constants.constant(
            gains, _patches, pyramid.scales, cell, self.tuning.turn, rasters
        )
        layer = (
            constants.constant(gains, _layers, rasters)[chosen, None] if len(rasters) > 1 else None
        )
        patches = cells.read(placed[chosen], self.square, layer)
        return patches.flatten(1, 2).flatten(2) @ self.templates.kernels.flatten(1).T

    def peaks(self, correlation: Correlation, tried: Tensor, count: int) -> Hypotheses:
        """The `count` best of the places `tried` (n, p), each with its best template.

        Those that beat their neighbours come first.
        """
        responses, mixes = self._at(correlation, tried), correlation.mixes
        some = max(1, _SCORES[responses.is_cpu] // (len(tried) * mixes.shape[-1]))
        best = side_by_side([(run @ mixes).amax(dim=2) for run in responses.split(some, dim=1)])
        shapes = [lattice(raster) for raster in correlation.pyramid.levels[0].rasters]
        dense = best.new_zeros(correlation.contrasts.gains.shape).scatter_(1, tried, best)
        layers = dense.split([math.prod(shape) for shape in shapes], dim=1)
        around = [
            functional.max_pool2d(layer.unflatten(1, shape), 3, 1, 1).flatten(1)
            for layer, shape in zip(layers, shapes, strict=True)
        ]
        top = _peaks_first(best, side_by_side(around).gather(1, tried), count)
        score, template = (taken(responses, top) @ mixes).max(dim=2)
        return self._hypotheses(correlation, tried.gather(1, top), template, score)

    def rotations(self, correlation: Correlation, regions: Tensor, count: int) -> Hypotheses:
        """For each of the `regions` (n, r, p) of places, the `count` best templates.

        Each is at its best place, and those that beat the rotations near them come first.
        """
        read = self._at if correlation.whitened else self._turned
        responses = read(correlation, regions.flatten(1)).unflatten(1, (regions.shape[1], -1))
        mixes = correlation.mixes
        some = max(1, _SCORES[mixes.is_cpu] // (responses[:, 0, :, 0].numel() * mixes.shape[-1]))
        runs = (
            (run.flatten(1, 2) @ mixes).view(*run.shape[:3], -1)
            for run in responses.split(some, dim=1)
        )
        best = side_by_side([run.amax(dim=2) for run in runs])
        near = self.neighbors[:, : 1 + self.tuning.neighbors[correlation.whitened]]
        template = _peaks_first(best, best[..., near].amax(dim=-1), count)
        chosen = taken(mixes.mT.expand(len(best), -1, -1), template.flatten(1))
        score, index = (chosen.unflatten(1, template.shape[1:]) @ responses.mT).max(dim=3)
        place = regions.gather(2, index if correlation.whitened else index // 2)
        found = self._hypotheses(
            correlation, place.flatten(1), template.flatten(1), score.flatten(1)
        )
        if correlation.whitened:
            return found
        turns = constants.like(
            best, *((0, 0, side * self.tuning.turn, 0, 0, 0) for side in (-1, 1))
        )
        return found.at(found.pose + turns[index.flatten(1) % 2])


def _peaks_first(scores: Tensor, around: Tensor, count: int) -> Tensor:
    """The `count` best indices into `scores` (..., m), first those that are the best `around`."""
    order = scores.add(scores >= around, alpha=_PEAK)
    return order.topk(min(count, scores.shape[-1]), dim=-1).indices
