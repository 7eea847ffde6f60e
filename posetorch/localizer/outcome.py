"""From a search's best hypotheses to the caller's poses."""

import torch
from torch import Tensor

from posetorch.geometry import rotations
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import Poses
from posetorch.localizer import ranging
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.model.part import Part


def as_poses(
    part: Part, hypotheses: Hypotheses, score: Tensor, depth: Tensor | None, camera: Camera | None
) -> Poses:
    """The caller's columns, frame by frame, for (n, k) `hypotheses` in their frames' pixels."""
    own = hypotheses.pose
    angles = part.charts.outside(own[..., 2:5], hypotheses.chart)
    pose, score = (
        torch.cat([own[..., :2], angles, own[..., 5:]], dim=2).flatten(0, 1),
        score.flatten(),
    )
    if camera is None:
        poses = part.placement.outward(pose)
    else:
        point, level = part.placement.point(pose, camera), part.levels[0]
        if depth is not None and level.relative_depth is not None:
            design = level.basis(own[..., 3:5], hypotheses.chart)
            seen = ranging.relative_depth(depth, own, level.grid, part.placement, camera)
            further = ranging.correction(
                seen, design @ level.relative_depth[:, 0], level.covered(design)
            )
            gain = 1 + further.nan_to_num().view(-1, 1) / point.norm(dim=1, keepdim=True)
            agrees = gain[:, 0].log().abs() < part.tuning.ranking.contradiction
            point, score = point * gain, score * agrees
        poses = part.placement.outward_metric(pose, point, camera)
    yaw = part.charts.yaws.report(poses.column("yaw"))
    return poses.replace(roll=rotations.wrap(poses.column("roll")), yaw=yaw, score=score)
