"""The outline objective: how far each of a mesh's edges is from the image's.

The image is read along the normal at each edge point. An edge there counts, and so does a
change from the colours just inside the outline to those just outside. Both come from the
image alone, so the mesh needs no colour.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.localizer.model.shape import Shape
from posetorch.localizer.refine.sight import Rigid, Sight, slopes
from posetorch.localizer.tuning import Fitting

_REACH = 8  # Steps each way at which an edge may be.
_ASIDE = 0.6  # Steps from the normal to each of two rails, whose difference shows the direction.
_BINS = (12, 5, 5)  # Of brightness and two hues.
OPPONENT = ((1 / 3, 1 / 3, 1 / 3), (0.5, -0.5, 0.0), (0.25, 0.25, -0.5))
_DAMPING = 1e-4  # Of a normal matrix, which is singular for a body of revolution.
_REGION = 4  # Steps each way over which colours speak for an edge.


def _rails() -> Tensor:
    """(2, 2 (2 R + 2)) each sample's steps along the normal and the tangent."""
    along = torch.arange(-_REACH - 0.5, _REACH + 1)
    return torch.cartesian_prod(torch.tensor([-_ASIDE, _ASIDE]), along).flip(1).T


def _offsets() -> Tensor:
    return torch.arange(-_REACH, _REACH + 1.0)


def _sides() -> Tensor:
    """((L + 1)^2, 2 R + 2) for each pair of runs: 1 at samples on the part, -1 at those off it."""
    along, runs = _rails()[0, : 2 * _REACH + 2], torch.arange(_REACH + 2)[:, None]
    return (
        ((along < 0) & (along > -runs))[:, None] * 1.0 - ((along > 0) & (along < runs)) * 1.0
    ).flatten(0, 1)


class Lines(NamedTuple):
    """The image across the E edge points of (n, k) poses.

    Attributes:
        arms, gradients: (n, k, E, 3) from the pivot to each; and its steps outwards for a mm.
        step: (n, k, 1) in pixels.
        shown: (n, k, E) 1 for a point that is in the window and that nothing nearer hides.
        runs: (n, k, E, 2) int64, `Shape.runs` in steps.
        strength: (n, k, E, 2 R + 1) the squared step in colour, where it is along the normal.
        part: (n, k, E, 2 R + 2) from -1 to 1: how much each sample's colour is the part's.
        beyond: (n, k, E) how much further the sensor sees just outside; NaN where it sees nothing.
    """

    arms: Tensor
    gradients: Tensor
    step: Tensor
    shown: Tensor
    runs: Tensor
    strength: Tensor
    part: Tensor
    beyond: Tensor | None


def read_lines(
    shape: Shape, sight: Sight, pose: Rigid, view: Tensor, spacing: float, tuning: Fitting
) -> Lines:
    """Read the image in steps of `spacing` radii."""
    arms, tangents = pose.turned(shape.edges[view])
    points, focal = arms + pose.point[:, :, None], sight.camera.focal
    zoom = focal / pose.point[..., 2:]
    step = (zoom * (spacing * shape.radius)).clamp_min(tuning.least_step)
    planes = torch.linalg.cross(tangents, points)
    planes = planes / planes[..., :2].norm(dim=-1, keepdim=True).clamp_min(1e-9)
    grid, normals = sight.grid(points), planes[..., :2]
    axes = normals @ constants.like(normals, (1, 0, 0, 1), (0, -1, 1, 0))
    axes = (axes * step[..., None]).unflatten(-1, (2, 2)) * sight.pixel()[:, None]
    samples = grid[..., None] + axes @ constants.constant(grid, _rails)
    left, right = sight.colors(samples.mT).tensor_split(2, dim=-1)
    shown, beyond = (grid.abs().amax(dim=-1) < 1).to(grid), None
    if sight.depth is not None:
        outside = sight.z(samples[..., -1].lerp(grid, 0.5))
        beyond = (outside - points[..., 2]).where(outside > 0, torch.nan)
        shown = shown.masked_fill(beyond < -tuning.hiding * shape.radius, 0)
    both = left + right
    unit = both.mean(dim=(1, 3, 4), keepdim=True).clamp_min(1e-6)
    colors, aside = both / unit, (left - right) * (1 / (2 * _ASIDE) / unit)
    across = colors.diff().square_().mean(dim=1)
    along = (aside[..., 1:] + aside[..., :-1]).square_().mean(dim=1)
    strength = across * (across / (across + along + 1e-12)).square_()
    runs = (shape.runs[view] * (zoom * shape.run_unit / step)[..., None]).clamp(0, _REACH + 1)
    runs = runs.ceil().long()
    sides = constants.constant(grid, _sides)[runs[..., 0] * (_REACH + 2) + runs[..., 1]]
    part = _belonging(colors, sides * shown[..., None], tuning)
    gradients = planes * (focal / points[..., 2:] / step[..., None])
    return Lines(arms, gradients, step, shown, runs, strength, part, beyond)


def _belonging(colors: Tensor, sides: Tensor, tuning: Fitting) -> Tensor:
    """`Lines.part`, from histograms of `colors` (n, C, k, E, L) on the two `sides`."""
    values = colors.movedim(1, 2).flatten(3)
    bins = _BINS[: values.shape[2]]
    if len(bins) > 1:
        values = constants.like(values, *OPPONENT) @ values
    values = values - values.mean(dim=-1, keepdim=True)
    spread = values.square().mean(dim=-1, keepdim=True).add_(tuning.noise**2).rsqrt_()
    levels = values.mul_(spread * 1.7).sigmoid_() * constants.like(
        values, *((b - 1e-3,) for b in bins)
    )
    strides = constants.like(values, (1, bins[0], bins[0] * _BINS[1])[: len(bins)])
    index = (strides @ levels.floor_()).long().expand(-1, -1, 2, -1)
    votes = (sides.flatten(2)[:, :, None] * constants.like(values, (1,), (-1,))).relu_()
    counts = values.new_zeros(*index.shape[:3], _BINS[0] * _BINS[1] * _BINS[2])
    counts = functional.normalize(counts.scatter_add_(3, index, votes), p=1, dim=3)
    inside, outside = counts.unbind(dim=2)
    leaning = (inside - outside) / (inside + outside + tuning.rare)
    return leaning.gather(2, index[:, :, 0]).view_as(sides)


def _regions(lines: Lines) -> Tensor:
    """(n, k, E, 2 R + 1) how much more the colours before each offset are the part's than after."""
    totals = functional.pad(lines.part.cumsum(dim=-1), (1, 0))
    here = constants.constant(totals, torch.arange, 1, 2 * _REACH + 2)
    inwards, outwards = lines.runs.clamp_max(_REGION).split(1, dim=-1)
    first = totals.gather(3, (here - inwards).clamp_min_(0))
    last = totals.gather(3, (here + outwards).clamp_max_(2 * _REACH + 2))
    return 2 * totals[..., 1:-1] - first - last


def residuals(lines: Lines, tuning: Fitting) -> tuple[Tensor, Tensor]:
    """(n, k, E, 7) each point's steps from its edge, and their slopes; (n, k, E) its weight."""
    offsets = constants.constant(lines.strength, _offsets)
    floor = lines.strength.mean(dim=-1, keepdim=True).mul_(tuning.stray).add_(tuning.noise**2)
    edges = lines.strength / floor
    odds = _regions(lines).mul_(tuning.region).sub_(offsets.square() / (2 * tuning.capture**2))
    chances = odds.add_(edges.log1p()).softmax(dim=-1)
    middle = offsets[chances.argmax(dim=-1, keepdim=True)]
    # The centroid of the steps in colour is where a blurred edge lies too.
    room = lines.runs.amin(dim=-1, keepdim=True)  # The part's other side is not this one's blur.
    width = (room / 4).clamp(tuning.width / 3, tuning.width).where(room > 0, tuning.crease_width)
    near = ((offsets - middle) / width).square_().mul_(-0.5).exp_()
    held = edges * near
    mass = held.sum(dim=-1)
    found = held @ offsets / (mass + 1e-9)
    weights = (chances * near).sum(dim=-1).square_() * (mass / (mass + 1)) * lines.shown
    return torch.cat([-found[..., None], slopes(lines.arms, lines.gradients)], dim=-1), weights


def measures(lines: Lines, tuning: Fitting) -> dict[str, Tensor]:
    """Each (n, k): how well the image shows the edges where they are."""
    outer = lines.shown * (lines.runs[..., 1] > 0)
    inner, strength = lines.shown - outer, lines.strength
    there = strength[..., _REACH - 1 : _REACH + 2].mean(dim=-1)
    usual = strength.mean(dim=-1) + tuning.noise**2 / 4
    peak, chance = there / (there + usual), 1 - tuning.noise**2 / 4 / usual
    sharp = (strength / (strength + 4 * tuning.noise**2)).sqrt_()
    contrast = sharp[..., _REACH - 1 : _REACH + 2].amax(dim=-1)
    gaps = (contrast + 0.1).log()
    region = _regions(lines)[..., _REACH] / lines.runs.clamp_max(_REGION).sum(dim=-1).clamp_min(1)

    def mean(values: Tensor, weights: Tensor, prior: float = 1.0) -> Tensor:
        return (values * weights).sum(dim=-1) / (weights.sum(dim=-1) + prior)

    # A few points, such as a rod's tip, are all that fixes some of a pose's numbers.
    rows = slopes(lines.arms, lines.gradients) * outer[..., None]
    normal = rows.mT @ rows
    normal = normal + (normal.diagonal(dim1=2, dim2=3) * _DAMPING + 1e-9).diag_embed()
    key = (rows.mT * torch.linalg.solve_ex(normal, rows.mT).result).sum(dim=2).square()
    return {
        "key_gaps": mean(gaps, key, 1e-9),
        "key_regions": mean(region, key, 1e-9),
        "outline_peak": mean(peak, outer),
        "outline_contrast": mean(contrast, outer),
        "outline_gaps": mean(gaps, outer),
        "outline_clutter": mean(sharp.mean(dim=-1), outer),
        "outline_regions": mean(region, outer),
        "crease_peak": mean(peak - chance / 2, inner, tuning.few),
        "crease_gaps": mean(gaps, inner, tuning.few),
        "creases": inner.mean(dim=-1),
        "shown": lines.shown.mean(dim=-1),
    }
