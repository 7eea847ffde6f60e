"""The depth objective: how far the sensor's points are from the planes of a mesh's surface."""

from typing import NamedTuple

import torch
from torch import Tensor

from posetorch.localizer.model.shape import Shape
from posetorch.localizer.refine.outline import Lines
from posetorch.localizer.refine.sight import Rigid, Sight, slopes
from posetorch.localizer.tuning import Fitting


class Ranges(NamedTuple):
    """The sensor's depth at the F surface points of (n, k) poses.

    Attributes:
        arms, normals: (n, k, F, 3) from the pivot to each, and its normal.
        excess: (n, k, F) the measured depth over the point's, less 1; NaN if there is none.
        gaps: (n, k, F) mm from each point's plane to the sensor's point, along its normal.
    """

    arms: Tensor
    normals: Tensor
    excess: Tensor
    gaps: Tensor


def facing(shape: Shape, view: Tensor, most: int | None = None) -> Tensor:
    """(n, k, F) the rows of `shape.surface` that each `view` sees; by default all of them."""
    return shape.facing[:, :: shape.facing.shape[1] // most if most else 1][view].long()


def read_ranges(shape: Shape, sight: Sight, pose: Rigid, rows: Tensor, offset: Tensor) -> Ranges:
    """At the `facing` rows. `offset` (n, k, 3) is how far aside the sensor sees the part, in mm."""
    arms, normals = pose.turned(shape.surface[rows])
    points = arms + (pose.point + offset)[:, :, None]
    z = sight.z(sight.grid(points))
    excess = (z / points[..., 2] - 1).where(z > 0, torch.nan)
    return Ranges(arms, normals, excess, excess * (normals * points).sum(dim=-1))


def at_measured_distance(pose: Rigid, ranges: Ranges, tuning: Fitting) -> Rigid:
    """The poses moved along their rays to the sensor's median, unless that contradicts them."""
    excess = ranges.excess.nanmedian(dim=-1, keepdim=True).values
    enough = ranges.excess.isfinite().sum(dim=-1, keepdim=True) > tuning.few
    gain = (1 + excess).where(enough & (excess.log1p().abs() < tuning.contradiction), 1)
    return pose._replace(point=pose.point * gain)


def tolerance(shape: Shape, pose: Rigid, spacing: float, tuning: Fitting) -> Tensor:
    """(n, k, 1) the standard deviation of a gap, in a round whose steps are `spacing` radii."""
    return pose.point[..., 2:] * tuning.depth_noise + spacing * tuning.depth_slack * shape.radius


def residuals(ranges: Ranges, deviation: Tensor) -> tuple[Tensor, Tensor]:
    """(n, k, F, 9) each gap, and its slopes by the pose and the offset; (n, k, F) its weight."""
    rows = [-ranges.gaps.nan_to_num()[..., None], slopes(ranges.arms, ranges.normals)]
    rows = [*rows, ranges.normals[..., :2]]
    return torch.cat(rows, dim=-1) / deviation[..., None], ranges.gaps.isfinite().to(deviation)


def measures(ranges: Ranges, lines: Lines, deviation: Tensor, tuning: Fitting) -> dict[str, Tensor]:
    """Each (n, k): how the sensor's depth bears the poses out. All are 0 where it has none."""
    assert lines.beyond is not None
    near = (ranges.gaps / deviation).square_().add_(tuning.agreeing**2).reciprocal_()
    near = near.mul_(tuning.agreeing**2).nan_to_num_()
    known, outer = ranges.gaps.isfinite(), (lines.runs[..., 1] > 0) & lines.beyond.isfinite()
    count, edges = (mask.sum(dim=-1) + tuning.few for mask in (known, outer))
    step = lines.beyond / (tuning.agreeing * deviation)
    share, misses = known.sum(dim=-1) / count, (1 - near).square() * known

    def logged(values: Tensor) -> Tensor:
        return share * (values.sum(dim=-1) / count + tuning.least_share).log()

    return {
        "depth_known": share,
        "depth_misses": logged(misses),
        "depth_absent": logged(misses * (ranges.excess > 0)),
        "depth_agrees": near.square().sum(dim=-1) / count,
        "depth_through": (misses * (ranges.excess > 0)).sum(dim=-1) / count,
        "depth_hidden": (misses * (ranges.excess < 0)).sum(dim=-1) / count,
        "depth_steps": (outer & (step > 2)).sum(dim=-1) / edges,
        "depth_runs_on": (outer & (step.abs() < 1)).sum(dim=-1) / edges,
    }
