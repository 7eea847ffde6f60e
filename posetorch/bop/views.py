"""Scoring and writing the poses for one object's rows, `read_views(split, object=)`."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from posetorch.bop import scoring
from posetorch.bop.results import Estimate, write_estimates
from posetorch.core.errors import InputError
from posetorch.data.views import Views
from posetorch.datasets.bop_layout import camera_of
from posetorch.geometry.poses import Poses


def _ids(views: Views) -> list[tuple[int, int, int]]:
    if "obj_id" not in views.labels:
        raise InputError("expected views of a BOP split, from read_views(split, object=)")
    return list(zip(*(views.labels[n] for n in ("scene_id", "im_id", "obj_id")), strict=True))


def _estimates(poses: Poses, views: Views) -> list[Estimate]:
    """The poses that were found, each once, though an image has a row for each instance."""
    if poses.matrix is None:
        raise InputError("expected metric poses; teach the model from a mesh and a camera")
    if poses.image_index is None and len(poses) != len(views):
        raise InputError(f"expected a pose for each of {len(views)} rows, got {len(poses)}")
    rows = list(range(len(views))) if poses.image_index is None else poses.image_index.tolist()
    if not all(0 <= row < len(views) for row in rows):
        raise InputError(f"image_index: expected rows of the {len(views)} views")
    ids, counted = _ids(views), views.labels.get("target", [True] * len(views))
    given = zip(rows, poses.column("score", 1.0).tolist(), poses.matrix.detach().cpu(), strict=True)
    by_image: dict[Any, list[Estimate]] = defaultdict(list)
    # Among equal scores the toolkit takes the earlier, so the rows of targets go first.
    for row, score, matrix in sorted(given, key=lambda item: not counted[item[0]]):
        pose, earlier = matrix.double(), by_image[ids[row]]
        if pose.isfinite().all() and not any(pose.allclose(e.matrix, atol=1e-2) for e in earlier):
            earlier.append(Estimate(*ids[row], score, pose))
    return [estimate for listed in by_image.values() for estimate in listed]


def _targets(views: Views) -> list[scoring.Target]:
    ids, truths = _ids(views), views.poses.matrix
    if truths is None:
        raise InputError("the split has no ground truth; write_results serves BOP's server")
    counted = defaultdict(list)
    for row in torch.tensor(views.labels["target"]).nonzero()[:, 0].tolist():
        counted[ids[row]].append(row)
    targets = []
    for (scene, image, part), rows in counted.items():
        view = views[rows[0]]
        view.camera = camera_of(view.labels["cam_K"][0])
        targets.append(scoring.Target(scene, image, part, len(rows), truths[rows].double(), view))
    return targets


def model_info(models: str | Path, views: Views) -> dict[str, Any]:
    """The entry of the views' object in `models`/models_info.json."""
    return scoring.object_info(models, views.labels["obj_id"][0])


def score(poses: Poses, views: Views, models: str | Path) -> dict[str, float]:
    """The recalls, from 0 to 1, of `poses` from `predict` or `detect` on `views`.

    `average_recall` is the mean of MSSD's and MSPD's. Where the views have depth,
    `bop19_average_recall` adds VSD's, as the official figure does.
    """
    return scoring.recalls(scoring.judge(_estimates(poses, views), _targets(views), models))


def write_results(path: str | Path, poses: Poses, views: Views, seconds: float = -1) -> None:
    """Write the found `poses` as BOP's CSV, with the `seconds` that an image took."""
    write_estimates(path, _estimates(poses, views), defaultdict(lambda: seconds))
