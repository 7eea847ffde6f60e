"""Views from a split of a data set in the BOP benchmark's layout."""

import warnings
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posetorch.core.errors import InputError
from posetorch.data.views import Views
from posetorch.datasets.bop_layout import Frame, Split, camera_of, parsing, scenes_in
from posetorch.geometry import perspective
from posetorch.geometry.poses import Poses

__all__ = ["read_bop", "scenes_in", "true_matrix", "with_cameras"]
_LABELS = ("scene_id", "im_id", "obj_id", "cam_K", "visib_fract", "bbox_obj", "target")


def true_matrix(instance: dict[str, Any]) -> Tensor:
    """(4, 4) float64, from the mesh to the camera, as the data set gives it."""
    rotation = torch.tensor(instance["cam_R_m2c"], dtype=torch.float64).reshape(3, 3)
    return perspective.transform(rotation, rotation.new_tensor(instance["cam_t_m2c"]).reshape(3))


def _poses(row: dict[str, Any], up: str) -> Poses:
    given = true_matrix(row)[None]
    left, _, right = torch.linalg.svd(given[:, :3, :3])  # Some are only roughly orthonormal.
    rotation, translation = left @ right, given[:, :3, 3]
    turned = rotation @ perspective.upright(up).double().T
    poses = perspective.apparent(turned, translation, camera_of(row["cam_K"]))
    return poses.replace(matrix=perspective.transform(rotation, translation))


def _rows(frame: Frame, wanted: int | None) -> list[dict[str, Any]]:
    """One for each instance. Without ground truth, one if the image is to be searched."""
    if frame.instances is not None:
        return [vars(frame) | i for i in frame.instances if wanted in (None, i["obj_id"])]
    if wanted is None:
        return [vars(frame)]
    return [vars(frame) | {"obj_id": wanted}] * (frame.counts is None or wanted in frame.counts)


def read_bop(folder: Path, wanted: int | None, up: str) -> Views:
    """One row for each instance of the object `wanted`, or for each unlabelled image."""
    with parsing(folder):
        rows = [row for frame in Split.find(folder).frames() for row in _rows(frame, wanted)]
        objects = sorted({row.get("obj_id") for row in rows})  # type: ignore[type-var]
        if len(objects) != 1:
            cause = f"choose one of {objects}" if objects else f"{wanted} is in no scene"
            raise InputError(f"object: {folder} is a BOP split; {cause}")
        columns: dict[str, Any] = {n: [r[n] for r in rows] for n in _LABELS if n in rows[0]}
        if any("cam_R_m2c" in row for row in rows):
            poses = Poses.cat([_poses(row, up) for row in rows])
            columns |= {name: values.float() for name, values in poses.columns.items()}

    def files(kind: str) -> list[Path] | None:
        present = [row[kind] for row in rows if row.get(kind) and row[kind].exists()]
        if 0 < len(present) < len(rows):
            warnings.warn(
                f"{folder}: only {len(present)} of {len(rows)} rows have a {kind} file, so"
                " none is read",
                stacklevel=4,
            )
        return present if len(present) == len(rows) else None

    def shared(key: str) -> Any:
        values = [row[key] for row in rows]
        return values[0] if values.count(values[0]) == len(values) else None

    matrix, depth_scale = shared("cam_K"), shared("depth_scale")
    if depth_scale is None:
        raise InputError(f"{folder}: its frames differ in depth_scale; read one scene")
    levels = 2 if scenes_in(folder) == [folder] else 3
    return Views(
        [row["image"] for row in rows],
        depth=files("depth"),
        masks=files("mask"),
        camera=matrix and camera_of(matrix),
        depth_scale=depth_scale,
        names=["/".join(row["image"].parts[-levels:]) for row in rows],
        up=up,
        **columns,
    )


def with_cameras(views: Views) -> Iterator[Views]:
    """`views` in runs of rows that share a camera. A BOP split's may change with the image."""
    cameras = views.labels.get("cam_K", [None])
    if views.camera is not None or not isinstance(cameras[0], list):
        yield views
        return
    for cam_K, rows in groupby(range(len(views)), cameras.__getitem__):
        run = views[list(rows)]
        run.camera = camera_of(cam_K)
        yield run
