"""Scoring metric poses as the BOP benchmark does, and writing its results file."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posetorch.core.errors import InputError
from posetorch.data.views import Views
from posetorch.datasets.bop import read_json
from posetorch.geometry.poses import Poses
from posetorch.geometry.symmetry import symmetries
from posetorch.io.tables import write_table
from posetorch.render.cad import read_mesh

_LEAST_VISIBLE = 0.1  # BOP's targets show at least this share of themselves.


def _moved(transforms: Tensor, points: Tensor) -> Tensor:
    return points @ transforms[..., :3, :3].mT + transforms[..., None, :3, 3]


def _pixels(points: Tensor, camera: Tensor) -> Tensor:
    return (points @ camera.T)[..., :2] / points[..., 2:]


def errors(
    estimate: Tensor, truth: Tensor, vertices: Tensor, same: Tensor, camera: Tensor
) -> dict[str, float]:
    """MSSD (mm), MSPD (pixels) and ADD (mm) of one pose; ADD-S if there are symmetries.

    Args:
        estimate, truth: (4, 4) from the mesh to the camera.
        vertices: (V, 3).
        same: (S, 4, 4) the mesh's symmetries, with the identity.
        camera: (3, 3).
    """
    ours, mssd, mspd = _moved(estimate, vertices), [], []
    for run in same.split(1 + 2**20 // len(vertices)):
        theirs = _moved(truth @ run, vertices)
        mssd.append((ours - theirs).norm(dim=2).amax(dim=1))
        mspd.append((_pixels(ours, camera) - _pixels(theirs, camera)).norm(dim=2).amax(dim=1))
    true = _moved(truth, vertices)
    if len(same) == 1:
        add = float((ours - true).norm(dim=1).mean())
    else:
        from scipy.spatial import KDTree

        add = float(KDTree(ours.numpy()).query(true.numpy())[0].mean())
    return {"mssd": float(torch.cat(mssd).min()), "mspd": float(torch.cat(mspd).min()), "add": add}


def _transforms(poses: Poses, views: Views) -> Tensor:
    if poses.matrix is None or "obj_id" not in views.labels or len(poses) != len(views):
        raise InputError(
            "expected views of a BOP split and a metric pose for each; the model must be"
            " taught from render_views(camera=, distance=)"
        )
    return poses.matrix.detach().cpu().double()


def model_info(models: str | Path, views: Views) -> dict[str, Any]:
    """The entry of the views' object in `models`/models_info.json."""
    file, wanted = Path(models, "models_info.json"), str(views.labels["obj_id"][0])
    if wanted not in (listed := read_json(file)):
        raise InputError(f"{file}: has no object {wanted}")
    return listed[wanted]


def score(poses: Poses, views: Views, models: str | Path) -> dict[str, float]:
    """The recalls, from 0 to 1, of `poses` for the rows of `read_views(split, object=)`.

    `average_recall` is the mean of MSSD's and MSPD's. The official one adds VSD.
    """
    estimates, info = _transforms(poses, views), model_info(models, views)
    mesh = read_mesh(Path(models, f"obj_{views.labels['obj_id'][0]:06d}.ply"))
    vertices, same = mesh.vertices.unique(dim=0).double(), symmetries(info)
    visible = views.labels.get("visib_fract", [1.0] * len(views))
    rows = []
    for estimate, truth, K, share in zip(
        estimates, _transforms(views.poses, views), views.labels["cam_K"], visible, strict=True
    ):
        if share >= _LEAST_VISIBLE:
            found = estimate.isfinite().all()
            camera = truth.new_tensor(K).view(3, 3)
            rows.append(
                [*errors(estimate, truth, vertices, same, camera).values()]
                if found
                else [torch.inf] * 3
            )
    mssd, mspd, add = torch.tensor(rows).reshape(-1, 3).T
    steps, width = torch.arange(1, 11), next(views.batches(range(1))).size[1]
    recalls = {
        "mssd_recall": float((mssd[:, None] < 0.05 * steps * info["diameter"]).double().mean()),
        "mspd_recall": float((mspd[:, None] < 5 * steps * width / 640).double().mean()),
    }
    return recalls | {
        "average_recall": sum(recalls.values()) / 2,
        "add_recall": float((add < 0.1 * info["diameter"]).double().mean()),
        "targets": len(rows),
    }


def write_results(path: str | Path, poses: Poses, views: Views, seconds: float = -1) -> None:
    """Write the found `poses` as BOP's CSV, with the `seconds` that an image took."""
    matrices = _transforms(poses, views)
    rows = matrices.isfinite().flatten(1).all(dim=1).nonzero()[:, 0].tolist()
    columns = {n: [views.labels[n][row] for row in rows] for n in ("scene_id", "im_id", "obj_id")}
    columns["score"] = poses.column("score", 1.0)[rows].tolist()
    for name, parts in (("R", matrices[rows, :3, :3]), ("t", matrices[rows, :3, 3])):
        columns[name] = [" ".join(f"{v:.8f}" for v in part.flatten().tolist()) for part in parts]
    write_table(path, columns | {"time": [seconds] * len(rows)})
