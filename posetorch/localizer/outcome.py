"""From a search's best guesses to the caller's poses."""

import torch
from torch import Tensor

from posetorch.geometry import rotations
from posetorch.geometry.poses import Poses
from posetorch.localizer import ranging
from posetorch.localizer.maps import Guesses
from posetorch.localizer.search import Search


def as_poses(search: Search, guesses: Guesses, score: Tensor, depth: Tensor | None) -> Poses:
    """The caller's columns for one guess (n, 1) in each frame."""
    part, camera, pose = search.part, search.camera, guesses.pose[:, 0]
    angles = part.charts.outside(pose[:, 2:5], guesses.chart[:, 0])
    pose, score = torch.cat([pose[:, :2], angles, pose[:, 5:]], dim=1), score[:, 0]
    if camera is None:
        poses = part.placement.outward(pose)
    else:
        point, level = part.placement.point(pose, camera), part.levels[0]
        if depth is not None and level.relief is not None:
            match = search.match(0, guesses)
            seen = ranging.relief(depth, match.guesses, level.grid, part.placement, camera)
            expected = (match.design @ level.relief[:, 0])[:, :, 0]
            further = ranging.correction(seen, expected, match.cover[:, :, 0])
            gain = 1 + further.nan_to_num() / point.norm(dim=1, keepdim=True)
            # A sensor that contradicts the apparent size sees something else.
            point, score = point * gain, score * (gain[:, 0].log().abs() < 0.3)
        poses = part.placement.outward_metric(pose, point, camera)
    yaw = part.charts.yaws.report(poses.column("yaw"))
    return poses.replace(roll=rotations.wrap(poses.column("roll")), yaw=yaw, score=score)
