"""Refining metric poses against the mesh, in true perspective."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.localizer.model.shape import Shape
from posetorch.localizer.refine import outline, shading, surface
from posetorch.localizer.refine.sight import Rigid, Sight
from posetorch.localizer.tuning import Fitting
from posetorch.search import overlay
from posetorch.search.levenberg import Linearization, descend

_FITTED_POINTS = 160  # Of the surface. All of them judge the result, so that small features count.


class Fitted(NamedTuple):
    """(n, k) poses after refining.

    Attributes:
        information: (n, k, 6, 6) the inverse covariance of a `Rigid.moved` step.
        measures: Those of the outline, the shading, and depth if there is any. `distance_doubt`
            is the log of the distance's relative deviation.
    """

    pose: Rigid
    information: Tensor
    measures: dict[str, Tensor]


def fit_to_mesh(
    shape: Shape,
    sight: Sight,
    pose: Rigid,
    rounds: tuple[float, ...],
    tuning: Fitting,
    shaded: bool,
) -> Fitted:
    """Each of the `rounds` finds where the image and the depth put the mesh's points.

    A round is the spacing of its samples, in radii. The costs of the outline, of the depth and,
    if `shaded`, of the shading add, and the solver takes a step in the tangent space of the
    round's pose.
    """
    offset = turned = torch.zeros_like(pose.point)
    swell = offset[..., :1]  # The pixels by which shading and blur move the whole outline.
    if sight.depth is not None:
        points = surface.facing(shape, shape.view(*pose), _FITTED_POINTS)
        ranges = surface.read_ranges(shape, sight, pose, points, offset)
        pose = surface.at_measured_distance(pose, ranges, tuning)
    for spacing in rounds:
        view = shape.view(*pose)
        lines = outline.read_lines(shape, sight, pose, view, spacing, tuning)
        rows, weights = outline.residuals(lines, tuning)
        outwards = ((lines.runs[..., 1] > 0) / lines.step)[..., None]
        rows = rows + functional.pad(outwards * swell[:, :, None], (0, 6))
        rows = torch.cat([functional.pad(rows, (0, 2)), outwards], dim=3)
        rows = rows * min(1, tuning.converged / spacing)
        points = surface.facing(shape, view, _FITTED_POINTS)
        if sight.depth is not None:
            ranges = surface.read_ranges(shape, sight, pose, points, offset)
            deviation = surface.tolerance(shape, pose, spacing, tuning)
            gaps, known = surface.residuals(ranges, deviation)
            rows = torch.cat([rows, functional.pad(gaps, (0, 1))], dim=2)
            weights = torch.cat([weights, known * tuning.depth_weight], dim=2)
        if shaded:
            tones = shading.read_tones(shape, sight, pose, points, points >= 0, 2 * spacing)
            unlike, telling = shading.residuals(tones, pose, tuning)
            rows = torch.cat([rows, functional.pad(unlike, (0, 3))], dim=2)
            weights = torch.cat([weights, telling], dim=2)
        held = torch.cat([turned, torch.zeros_like(turned), offset[..., :2], swell], dim=2)
        step, curvature = _solved(rows, weights, _prior(shape, tuning, rows), held)
        turned = turned.add(step[..., :3], alpha=tuning.anchor)
        pose, offset = pose.moved(step), offset + functional.pad(step[..., 6:8], (0, 1))
        swell = swell + step[..., 8:]
    left = rows[..., 0] + (rows[..., 1:] @ step[..., None])[..., 0]
    view = shape.view(*pose)
    lines = outline.read_lines(shape, sight, pose, view, tuning.judged, tuning)
    measures, edges = outline.measures(lines, tuning), lines.shown.shape[2]
    misses = left[..., :edges].square_().div_(tuning.tight**2).clamp_max_(1)
    share = (misses * weights[..., :edges]).sum(dim=2) / (weights[..., :edges].sum(dim=2) + 1e-6)
    measures["outline_misses"] = (share + tuning.least_share).log()
    points = surface.facing(shape, view)
    shown = points >= 0
    if sight.depth is not None:
        ranges = surface.read_ranges(shape, sight, pose, points, offset)
        shown = ~(ranges.excess * pose.point[..., 2:] < -tuning.hiding * shape.radius)
        deviation = surface.tolerance(shape, pose, tuning.judged, tuning)
        measures |= surface.measures(ranges, lines, deviation, tuning)
        aside = offset.norm(dim=2) * sight.camera.focal / pose.point[..., 2]
        measures["misaligned"] = aside if sight.moved is None else aside + sight.moved[:, None]
    if shape.looks is not None:
        measures |= shading.measures(shading.read_tones(shape, sight, pose, points, shown))
    # The prior only kept the steps short: what no point fixes is hardly known.
    loosened = constants.like(curvature, *[1 - tuning.loose**-2] * 6, 0, 0, 0)
    curvature = curvature - (_prior(shape, tuning, curvature) * loosened).diag_embed()
    own, shared = curvature[..., :6, :6], curvature[..., :6, 6:]
    information = own - shared @ torch.linalg.solve_ex(curvature[..., 6:, 6:], shared.mT).result
    away = torch.linalg.inv_ex(information).inverse[..., 5, 5]
    measures["distance_doubt"] = (away.sqrt() / pose.point[..., 2]).log()
    return Fitted(pose, information, measures)


def _prior(shape: Shape, tuning: Fitting, like: Tensor) -> Tensor:
    """(9,) the precisions that keep a step short where nothing else decides it."""
    degrees, aside, away, offset = tuning.prior
    lengths = (share * shape.radius for share in (aside, aside, away, offset, offset))
    return constants.like(
        like, *(spread**-2 for spread in (*[degrees] * 3, *lengths, tuning.swell))
    )


def _solved(rows: Tensor, weights: Tensor, prior: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """The step (n, k, 9) that minimises the robust cost of linear `rows`, and its curvature.

    The `prior` draws it towards minus `held`.
    """
    (values, gradients), weights = rows.mT.tensor_split([1], dim=2), weights[:, :, None, None]
    stiffness = prior.diag_embed()

    def linearize(step: Tensor) -> Linearization:
        moved = torch.cat([values + step[:, :, None] @ gradients, gradients], dim=2)
        cost, system = overlay.linearize(moved[..., None, :], 1.0, weights)
        pull = prior * (step + held)
        system = system + torch.cat([pull[..., None], stiffness.expand_as(system[..., 1:])], dim=3)
        return Linearization(cost + (pull * (step + held)).sum(dim=2) / 2, system)

    start = torch.zeros_like(held)
    first = linearize(start)
    *_, step = descend(linearize, start, first, trials=1, bounds=None, boost=1.0)
    return step, first.system[..., 1:]
