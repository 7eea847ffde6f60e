"""From one picture to the model of a flat part."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.bases.directions import Polynomial
from posetorch.core.errors import InputError
from posetorch.features.channels import Channel
from posetorch.geometry import rotations
from posetorch.localizer import flat_tuning
from posetorch.localizer.features.gradients import GradientFeatures, energy
from posetorch.localizer.model.canvas import Canvas, lattice
from posetorch.localizer.model.charts import Charts
from posetorch.localizer.model.gaussian import Gaussian
from posetorch.localizer.model.part import Part
from posetorch.localizer.model.pattern import LOOK_SAMPLES, Matching, Pattern, drawn
from posetorch.localizer.model.placement import Placement
from posetorch.localizer.model.templates import make_templates
from posetorch.localizer.picture import Picture
from posetorch.localizer.pipeline import Limits, Pipeline
from posetorch.localizer.scene import Scene

_ACROSS = (7, 12)  # Coarse cells across a square part: the least, and the usual.
_SMALL_CELL = 4.0  # Pixels: a finer coarse cell makes a frame slow, so it is for tiny parts only.
_LEAST_CELL, _MOST_REACH = 2.0, 28  # The pixels of a coarse cell, and those cells in a radius.
_FINER = 2.3  # Fine cells along a usual coarse one's side.
# A coarse level that keeps less of the edges, as of small print, shrinks; but to this at most.
_KEPT, _SHRUNK = 0.4, 0.7
# Fine cells of over twice 3 pixels place a part too roughly. It gets a third level, which is up
# to 4 times finer and is read on the edges only.
_SHARP_CELL, _SHARPER, _SHARP_POINTS = 3.0, 4.0, 700
_BORDERING = 10.0  # A cell at a picture's border says this many times less of its usual edge.
_LEAST_OUTLINE = 0.1  # Of the full range: a masked part with fainter edges is found by its outline.
_NOISE = (1 / 255, 0.1)  # Edges lower than this, and than this share of the range, are noise.
# Interpolation shifts an edge by a share of a sample that depends on its phase among them. On a
# lattice that is askew to them, by this spacing and these degrees, the shifts cancel.
_ASKEW = (1.06, 21.0)


def _inner(canvas: Canvas, index: int, points: Tensor) -> Tensor:
    """(M,) from 1 down, as the `points` near the end of what is known."""
    rim = canvas.read(canvas.rims[index], points)[0] / canvas.peaks[index]
    return 1 / (1 + _BORDERING * energy(rim))


def _kept(canvas: Canvas) -> float:
    """The share of the fine level's edges that the coarse one keeps: about 1 for plain steps."""
    coarse, fine = canvas.cells
    points = canvas.grid(fine)
    inner = _inner(canvas, 0, points)
    sums = [float(energy(canvas.read(atlas, points)[0]) @ inner) for atlas in canvas.gradients]
    return sums[0] / max(sums[1], 1e-20) * fine / coarse


def _cells(picture: Picture, channel: Channel, cell: float | None) -> list[float]:
    """Each level's, at scale 1. Given a `cell`, that is the fine one."""
    scale, radius, cover = math.exp(picture.pose[5]), picture.circle()[1], picture.cover
    blocks = functional.max_pool2d(cover, max(1, round(radius / 16)), ceil_mode=True)
    side = math.sqrt(float(functional.max_pool2d(blocks, 3, 1, 1).mean()) * cover.numel())
    coarse = max(side / _ACROSS[1], min(_SMALL_CELL, side / _ACROSS[0]), _LEAST_CELL)
    fine = max(coarse / _FINER, 1.0)
    kept = _kept(Canvas(picture, channel, [coarse / scale, fine / scale]))
    coarse *= 1 if picture.masked else min(max(kept / _KEPT, _SHRUNK), 1)
    if cell is not None and not radius / 64 <= (fine := cell * scale) <= radius / 4:
        raise InputError(f"cell: {cell:g} pixels do not suit a part of radius {radius:.0f}")
    pixels = [max(coarse, fine, _LEAST_CELL, radius / _MOST_REACH), fine]
    pixels += [max(fine / _SHARPER, _SHARP_CELL)] * (fine > 2 * _SHARP_CELL)
    return [length / scale for length in pixels]


def _pattern(canvas: Canvas, index: int, tuning: Matching) -> Pattern:
    """One level, whose `unit` is in those of the `canvas`."""
    cell, peak, masked = canvas.cells[index], canvas.peaks[index], canvas.masked
    points = canvas.grid(_ASKEW[0] * cell, _ASKEW[1])
    # What the part covers is told by the last level, for which the fine grid is enough.
    grid = canvas.grid(covering := canvas.cells[min(index, 1)])
    if min(grid.shape[1], points.shape[1]) < 4:
        raise InputError(f"the part is too thin for its length, or for cells of {cell:.3g} pixels")
    own = canvas.sloped(canvas.gradients[index], points)
    rim = canvas.sloped(canvas.rims[index], points) / peak
    # Each cell counts by its strength, so that it does not matter how few have an edge.
    strengths, inner = energy(own[0]).sqrt(), _inner(canvas, index, points)
    unit = float((strengths.square() @ inner) / (strengths @ inner).clamp_min(1e-12))
    own = own / (unit := max(unit, peak * (_LEAST_OUTLINE if masked else 1e-6)))
    if index == 2:
        telling = cell**2 * (energy(own[1:3]) + masked * energy(rim[1:3])).sum(dim=0)
        kept = drawn(tuning.edginess(telling).square(), _SHARP_POINTS).unique()
        points, own, rim = (field[..., kept] for field in (points, own, rim))
    # Beyond a picture's border there may be a step as high as any within it.
    leak = 0.0 if masked else canvas.span * peak / unit
    variance = tuning.variance(energy(own[0])) + leak**2 * energy(rim[0])
    return Pattern(
        covering,
        grid,
        grid[:, :1],
        Polynomial.over(canvas.pose[:, 3:5], 1),
        Gaussian(own[:1], variance.expand_as(own[0])),
        canvas.share(canvas.cover, grid, covering / 2)[None, None],
        unit=unit,
        points=points,
        slopes=own[1:],
        rim=rim if masked else None,
        looks=None if index else _looks(canvas, grid, unit, leak, tuning.inverted),
        tuning=tuning,
    )


def _looks(canvas: Canvas, grid: Tensor, unit: float, leak: float, inverted: bool) -> Tensor:
    """`Pattern.looks`. A masked part has one before a lighter backdrop, and one before a darker."""
    cell = canvas.cells[0]
    reach = round(float(grid.norm(dim=0).max()) / cell)
    points = lattice(reach, grid, LOOK_SAMPLES) * cell
    mean = canvas.read(canvas.gradients[0], points) / unit
    rim = canvas.read(canvas.rims[0], points) / canvas.peaks[0]
    if canvas.masked:
        step = functional.pad(rim, (0, 0, 0, mean.shape[1] - 2))
        looks = torch.cat([mean + step, mean - step])
    else:
        looks = mean / (1 + 2 * leak**2 * energy(rim[0]))
    looks = (torch.cat([looks, -looks]) if inverted else looks) * canvas.learnt(points, cell)
    return looks.unflatten(2, ((2 * reach + 1) * LOOK_SAMPLES, -1))


def _mirrored(part: Part, canvas: Canvas, fine: Pattern) -> Tensor:
    """`Pattern.mirrored`, from a search for the `part` in the `canvas` of its mirror image."""
    pipeline, scales = Pipeline(part, part.tuning.ranking.outliers, "lm"), (canvas.scale,)
    image = canvas.image - canvas.known * (canvas.masked * _LEAST_OUTLINE)
    pyramid, contrasts = pipeline.observe(image, None, None, scales, None)
    given = (
        Limits((canvas.scale, canvas.scale), None),
        Scene(pyramid),
        contrasts,
        None,
        None,
        None,
    )
    poses = pipeline.run(flat_tuning.MIRRORED, *given).hypotheses.pose[0]
    own = canvas.read(canvas.gradients[1], fine.points, poses) / fine.unit
    rim = canvas.read(canvas.rims[1], fine.points, poses) / canvas.peaks[1]
    return torch.cat([rim, own], dim=1)


def flat_part(picture: Picture, channel: Channel, cell: float | None, inverted: bool) -> Part:
    """The part, with templates at every roll. Given a `cell`, that is the fine level's."""
    cells, angles = _cells(picture, channel, cell), picture.pose[None, 2:5]
    canvas, matching = Canvas(picture, channel, cells), Matching(inverted=inverted)
    coarse, fine, *sharp = (_pattern(canvas, index, matching) for index in range(len(cells)))
    if coarse.unit / canvas.peaks[0] < min(_NOISE[0], _NOISE[1] * canvas.span):
        raise InputError("the picture is blank but for noise; it has no edge to find the part by")
    extractor = GradientFeatures.of(channel, cells, coarse.unit)
    levels = [replace(level, unit=level.unit / coarse.unit) for level in (coarse, fine, *sharp)]
    charts, proposing = Charts.over(angles, False), flat_tuning.proposing(coarse, canvas.radius)
    templates = make_templates(extractor.planes, coarse, charts, angles, None, proposing)
    offset = functional.pad(picture.circle()[0] - picture.pose[:2], (0, 1)) / canvas.scale
    placement = Placement(offset @ rotations.composed(angles[0], "zxy"))
    tuning = flat_tuning.tuning(proposing, templates, bool(sharp), fine.cell)
    part = Part(extractor, placement, charts, [*levels], canvas.radius, templates, tuning)
    levels[1].mirrored = _mirrored(part, Canvas(picture.flipped(), channel, cells), fine)
    return part
