"""The last word on a pose in colour alone: the mesh is rendered, and the pixels decide."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core.constants import uploaded
from posetorch.core.trees import each_tensor, fetched, rows_of
from posetorch.geometry import rotations, symmetry
from posetorch.localizer import metric
from posetorch.localizer.outcome import Outcome
from posetorch.localizer.pipeline import Limits, Verdict
from posetorch.localizer.refine.crop import Crop
from posetorch.localizer.refine.sight import Rigid, Sight
from posetorch.localizer.refine.synthesis import Fit, descended
from posetorch.localizer.tuning import Synthesis

_SIDE_STEP = 8  # A multiple of this transforms quickly.


def compared(
    outcome: Outcome, limits: Limits, sight: Sight, verdict: Verdict, flipping: bool
) -> Verdict:
    """The mesh's `verdict`, with new poses and odds at each place that a rendering explains.

    If `flipping`, the best pose there is also tried turned over. The measure `outlying` is the
    log odds that a place has lost for what is left along its outline.
    """
    pipeline, tuning = outcome.pipeline, outcome.tuning
    measures = verdict.measures | {"outlying": torch.zeros_like(verdict.ranking)}
    asked = measures["odds"] + tuning.confidence.untaught * measures["untaught"]
    fits = _fits(outcome, sight, verdict, asked, flipping)
    if not fits:
        return verdict._replace(measures=measures)
    verdict = verdict._replace(measures=measures | {"odds": asked})
    for row, place, fit in fits:
        verdict = _replaced(verdict, row, place, fit, tuning.synthesis)
    rigid, measures = verdict.rigid, verdict.measures
    assert rigid is not None
    hypotheses, angles = metric.apparent(pipeline, sight, rigid, verdict.hypotheses.valid)
    hypotheses = hypotheses._replace(valid=pipeline.valid(limits, hypotheses))
    measures["untaught"] = metric.unasked(pipeline, limits, angles).to(asked)
    return metric.judged(pipeline, verdict._replace(hypotheses=hypotheses))


def _replaced(verdict: Verdict, row: int, place: list[int], fit: Fit, tuning: Synthesis) -> Verdict:
    """With the `fit` in the columns of a `place`, and its leader's other measures there.

    The worst of the `fit` fills the columns that are left.
    """
    fit = rows_of(fit, [min(index, len(fit.blur) - 1) for index in range(len(place))])
    logs = (fit.unexplained + tuning.least).log()
    leader = each_tensor(lambda field: field[row, place[0]], verdict)._replace(rigid=fit.pose)
    leader.measures["outlying"] = lost = tuning.outlying * fit.outlying[0].relu()
    won = tuning.flawless[1] * (math.log(tuning.flawless[0]) - logs[0]).relu()
    leader.measures["odds"] = (
        leader.measures["odds"] + won - lost - tuning.rivalry * (logs - logs[0])
    )
    at = tuple(uploaded([[row] * len(place), place], logs, torch.int64))
    return each_tensor(lambda field, own: field.index_put(at, own), verdict, leader)


def _fits(
    outcome: Outcome, sight: Sight, verdict: Verdict, odds: Tensor, flipping: bool
) -> list[tuple[int, list[int], Fit]]:
    """The row and the columns of each place that a rendering explains, and its fits."""
    assert verdict.rigid is not None
    rigid, odds, corners = fetched((verdict.rigid, odds, sight.corners))
    fits = []
    for row, poses in enumerate(map(Rigid, *rigid)):
        for place in _places(outcome, poses, odds[row]):
            starts = _starts(outcome, rows_of(poses, place), odds[row, place])
            if (crop := _crop(outcome, sight, row, corners[row], starts)) is not None:
                starts = Rigid(*(field.to(crop.values) for field in starts))
                if (fit := _fitted(outcome, crop, starts, flipping)) is not None:
                    fits.append((row, place, fit))
    return fits


def _places(outcome: Outcome, poses: Rigid, odds: Tensor) -> list[list[int]]:
    """For each place that may have the part, its columns of `poses`, best first."""
    places, rays = list[list[int]](), poses.point / poses.point[:, 2:]
    reach = outcome.tuning.confidence.rival[0] * outcome.shape.radius / poses.point[:, 2:]
    together, values = (torch.cdist(rays, rays) < reach).tolist(), odds.tolist()
    for column in odds.argsort(descending=True, stable=True).tolist():
        if place := next((place for place in places if together[place[0]][column]), None):
            place.append(column)
        elif values[column] > outcome.tuning.synthesis.hopeful:
            places.append([column])
    return places


def _starts(outcome: Outcome, poses: Rigid, odds: Tensor) -> Rigid:
    """Those of a place's `poses`, best first, that are likely and distinct."""
    tuning, rows = outcome.tuning.synthesis, list[int]()
    between = poses.rotation[:, None].mT @ poses.rotation
    same = symmetry.nearest(outcome.geometry[0], between)[..., :3, :3]
    alike = (rotations.geodesic(between, same) < tuning.distinct).tolist()
    for row in range(int((odds > odds[0] - tuning.behind).sum())):
        if not any(alike[row][other] for other in rows):
            rows.append(row)
    return rows_of(poses, rows[: tuning.starts])


def _crop(outcome: Outcome, sight: Sight, row: int, corner: Tensor, poses: Rigid) -> Crop | None:
    """Around the part at all the host's `poses`; None if it is too near or too large to draw."""
    tuning, camera, mesh = outcome.tuning.synthesis, sight.camera, outcome.mesh
    points = mesh.vertices.to(corner) @ poses.rotation.mT + poses.point[:, None]
    if points[..., 2].min() <= 0:
        return None
    step = math.ceil(camera.focal * outcome.shape.radius / float(poses.point[0, 2]) / tuning.radius)
    ends = torch.stack((camera.project(points.flatten(0, 1)) - corner).aminmax(dim=0))
    run, pieces = step * _SIDE_STEP, []
    for (low, high), limit in zip(ends.T.tolist(), sight.images.shape[:1:-1], strict=True):
        if limit < run:
            return None
        side = run * min(math.ceil((high - low + 2 * step * tuning.margin) / run), limit // run)
        start = min(max(round((low + high - side) / 2), 0), limit - side)
        pieces.append(slice(start, start + side))
    x, y = pieces
    first = sight.corners[row] + uploaded([x.start, y.start], sight.corners)
    return Crop(functional.avg_pool2d(sight.images[row, :, y, x], step), first, step, camera, mesh)


def _fitted(outcome: Outcome, crop: Crop, starts: Rigid, flipping: bool) -> Fit | None:
    """What comes of the `starts`, and of the best one's flips, best first."""
    tuning, flips = outcome.tuning.synthesis, outcome.shape.flips
    crop = crop.mixed(starts, tuning)
    fit = descended(crop, Fit.at(starts, tuning), tuning)
    if fit is None or not flipping:
        return fit
    rotation, point = metric.flipped(Rigid(*(field[None, :1] for field in fit.pose)), flips)
    turned = Fit.at(Rigid(rotation[0], point[0]), tuning)
    turned = turned._replace(blur=fit.blur[:1].expand_as(turned.blur))
    if (others := descended(crop, turned, tuning, float(fit.unexplained[0]))) is None:
        return fit
    both = each_tensor(lambda *fields: torch.cat(fields), fit, others)
    return rows_of(both, both.unexplained.argsort().tolist())
