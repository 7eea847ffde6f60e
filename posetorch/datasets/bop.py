"""Views from a split of a data set in the BOP benchmark's layout."""

import json
from pathlib import Path
from typing import Any

import torch

from posetorch.core import limits
from posetorch.core.errors import InputError
from posetorch.data.views import Views
from posetorch.geometry import perspective
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import Poses
from posetorch.io.images import list_images


def scenes_in(folder: Path) -> list[Path]:
    """The scene folders of a BOP split, or `folder` itself if it is one."""
    found = [*folder.glob("scene_gt.json"), *sorted(folder.glob("*/scene_gt.json"))]
    return [file.parent for file in found]


def read_json(path: Path) -> Any:
    """One of the data set's JSON files."""
    file = limits.readable(path, limits.TABLE_BYTES)
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from error


def _instances(scene: Path, wanted: int | None) -> list[dict[str, Any]]:
    truth = read_json(scene / "scene_gt.json")
    cameras = read_json(scene / "scene_camera.json")
    details = scene / "scene_gt_info.json"
    info = read_json(details) if details.exists() else {}
    pictures = scene / ("gray" if (scene / "gray").is_dir() else "rgb")
    files = {f.stem: f for f in list_images(pictures)} if pictures.is_dir() else {}
    rows = []
    for frame, instances in truth.items():
        stem = f"{int(frame):06d}"
        for index, instance in enumerate(instances):
            if wanted not in (None, instance["obj_id"]):
                continue
            if stem not in files:
                raise InputError(f"{pictures}: no image {stem}")
            row = instance | cameras[frame] | (info[frame][index] if info else {})
            row |= {"scene_id": int(scene.name), "im_id": int(frame), "image": files[stem]}
            row["depth"] = scene / "depth" / f"{stem}.png"
            row["mask"] = scene / "mask_visib" / f"{stem}_{index:06d}.png"
            rows.append(row)
    return rows


def _poses(row: dict[str, Any], up: str) -> Poses:
    given = torch.tensor(row["cam_R_m2c"], dtype=torch.float64).reshape(1, 3, 3)
    left, _, right = torch.linalg.svd(given)  # Some are only roughly orthonormal.
    rotation = left @ right
    translation = given.new_tensor(row["cam_t_m2c"]).reshape(1, 3)
    camera = Camera(given.new_tensor(row["cam_K"]).reshape(3, 3))
    turned = rotation @ perspective.upright(up).double().T
    poses = perspective.apparent(turned, translation, camera)
    return poses.replace(matrix=perspective.transform(rotation, translation))


def read_bop(folder: Path, wanted: int | None, up: str) -> Views:
    """One row for each instance of the object `wanted`."""
    try:
        rows = [row for scene in scenes_in(folder) for row in _instances(scene, wanted)]
        objects = sorted({row["obj_id"] for row in rows})
        if len(objects) != 1:
            cause = f"choose one of {objects}" if objects else f"{wanted} is in no scene"
            raise InputError(f"object: {folder} is a BOP split; {cause}")
        poses = Poses.cat([_poses(row, up) for row in rows])
    except InputError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{folder}: not in BOP's layout ({error!r})") from error

    def files(kind: str) -> list[Path] | None:
        listed = [row[kind] for row in rows]
        return listed if all(file.exists() for file in listed) else None

    def shared(key: str, default: Any) -> Any:
        values = [row.get(key, default) for row in rows]
        return values[0] if values.count(values[0]) == len(values) else None

    matrix, depth_scale = shared("cam_K", None), shared("depth_scale", 1.0)
    if depth_scale is None:
        raise InputError(f"{folder}: its frames differ in depth_scale; read one scene")
    names = ("scene_id", "im_id", "obj_id", "cam_K", "visib_fract", "bbox_obj")
    columns: dict[str, Any] = {n: [r[n] for r in rows] for n in names if n in rows[0]}
    columns |= {name: values.float() for name, values in poses.columns.items()}
    return Views(
        [row["image"] for row in rows],
        depth=files("depth"),
        masks=files("mask"),
        camera=matrix and [matrix[:3], matrix[3:6], matrix[6:]],
        depth_scale=depth_scale,
        names=[row["image"].relative_to(folder).as_posix() for row in rows],
        up=up,
        **columns,
    )
