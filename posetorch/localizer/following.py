"""Refining poses that are given: a caller's rough ones, or those that a tracker expects."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from posetorch.core.errors import InputError
from posetorch.data.views import Views
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import Poses
from posetorch.localizer.model.placement import Placement
from posetorch.localizer.search import Search, winners

if TYPE_CHECKING:
    from posetorch.localizer.estimator import Localizer

_RADII = (3.0, 4.0)  # A start's radius is at least this many pixels, and at most this many frames.


def usable(search: Search, starts: Tensor) -> Tensor:
    """(m,) false for `starts` (m, 6) that are NaN, out of the frame, or of an absurd size."""
    radius, size = search.pipeline.part.radius * starts[:, 5].exp(), search.frames.size
    middle = (starts.new_tensor(size[::-1]) - 1) / 2
    within = ((starts[:, :2] - middle).abs() - middle).amax(dim=1) < radius
    return (
        starts.isfinite().all(dim=1)
        & within
        & (radius > _RADII[0])
        & (radius < _RADII[1] * max(size))
    )


def starts_of(placement: Placement, poses: Poses, camera: Camera | None) -> Tensor:
    """(m, 6) on the host: the pivot's poses, NaN for those behind the camera."""
    poses = poses.to("cpu")
    starts = placement.given(poses, camera).detach()
    z = poses.column("z", 1.0) if poses.matrix is None else poses.matrix[:, 2, 3]
    return starts.where(z[:, None] > 0, torch.nan)


def _images_of(rough: Poses, count: int) -> list[int]:
    if not isinstance(rough, Poses):
        raise InputError(f"rough: expected Poses, got {type(rough).__name__}; see Poses(matrix=)")
    if rough.image_index is None and count not in (1, len(rough)):
        raise InputError(f"rough: {len(rough)} poses for {count} images, and no image_index")
    if rough.image_index is None:
        return [row % count for row in range(len(rough))]
    if not all(0 <= index < count for index in rough.image_index.tolist()):
        raise InputError(f"rough: an image_index is not one of the {count} images")
    return rough.image_index.tolist()


def refine_all(model: "Localizer", views: Views, rough: Poses, camera: Camera | None) -> Poses:
    """`Localizer.refine_poses`."""
    images = _images_of(rough, len(views))
    columns = model.blank(camera, len(rough)).tensors()
    with model.computing():
        for frames in model.batches(views, "refining") if images else ():
            search = model.search_of(frames, camera, given=True)
            rows = torch.tensor([row for row, index in enumerate(images) if index in frames.rows])
            starts = starts_of(search.outcome.placement, rough[rows.long()], camera)
            if not (good := usable(search, starts)).any():
                continue
            own = [frames.rows.index(images[row]) for row in rows[good].tolist()]
            found = search.refined(own, starts[good], model.state.tuning.given)
            poses = search.outcome.poses(winners(found, lambda w: w.index or 0), camera)
            for name, column in columns.items():
                column[rows[good]] = poses.tensors()[name]
    poses = Poses(**columns).judged(model.min_score)
    placed = poses.column("found") & poses.column("x").isfinite()
    kept = {name: getattr(rough, name) for name in ("image_index", "part", "track_id")}
    return poses.replace(found=placed, **kept).to(model.device)
