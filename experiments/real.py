"""The real sets in BOP's layout, as the experiments on CAD files use them."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from PIL import Image

import posetorch as pt
from posetorch.geometry import perspective, rotations
from posetorch.localizer import teaching

LMO_TUNING = (1, 6, 9, 11)  # Constants are chosen on these objects, and reported on the others.
PILES_FITTED = 3  # The score is fitted on this many of the piles' first frames.
GIVEN = {
    "lmo": {"distance": (500, 1430), "pitch": (0, 90), "up": "z", "rolls": (-50, 50)},
    "piles": {"distance": (330, 420)},
}
UNRANGED = {"distance": None, "pitch": (-90, 90), "rolls": None}
LEAST_VISIBLE, MOST_DEGREES = 0.1, 20


def teach(folder, obj, work, **options):
    """The model of one object, given what `GIVEN` says of its set; it is kept in `work`."""
    name = "-".join([folder.name, str(obj), *map(str, options.values())])
    if not (file := work / f"{name}.safetensors").exists():
        mesh, given = folder / f"models/obj_{obj:06d}.ply", GIVEN.get(folder.name, {}) | options
        pt.Localizer.from_mesh(mesh, folder / "camera.json", **given).save(file)
    return retuned(pt.load(file))


def retuned(model):
    """A `model` from an earlier run, with the constants and the weights as they are now."""
    model.remember(replace(model.state, tuning=teaching.tuning_for(model.mesh)))
    return model


@cache
def read_frames(folder):
    """For each frame its image, depth or None, camera, and each object's transforms (m, 4, 4)."""
    frames = []
    for scene in sorted((folder / "test").iterdir()):
        truth, cameras, details = (
            json.loads(file.read_text()) if (file := scene / f"scene_{name}.json").exists() else {}
            for name in ("gt", "camera", "gt_info")
        )
        for key, instances in truth.items():
            stem, poses = f"{int(key):06d}", {}
            for index, row in enumerate(instances):
                if not details or details[key][index]["visib_fract"] >= LEAST_VISIBLE:
                    left, _, right = torch.linalg.svd(torch.tensor(row["cam_R_m2c"]).view(3, 3))
                    pose = perspective.transform(left @ right, torch.tensor(row["cam_t_m2c"]))
                    poses.setdefault(row["obj_id"], []).append(pose)
            image, depth = pt.Views(next(scene.glob(f"rgb/{stem}.*"))).images[0], None
            if (file := scene / f"depth/{stem}.png").exists():
                depth = torch.from_numpy(
                    np.float32(Image.open(file)) * cameras[key].get("depth_scale", 1)
                )
            camera = pt.Camera(np.reshape(cameras[key]["cam_K"], (3, 3)))
            frames.append((image, depth, camera, {o: torch.stack(p) for o, p in poses.items()}))
    return frames


def errors(model, estimates, truths, symmetries, camera):
    """MSSD in mm and MSPD in pixels, each (k, m), of k `estimates` against m `truths`."""
    vertices = model.mesh.vertices[:: 1 + len(model.mesh.vertices) // 400]
    points = torch.nn.functional.pad(vertices, (0, 1), value=1.0).T
    symmetries = symmetries[:: 1 + len(symmetries) // 181]
    ours = (estimates @ points)[:, None, None, :3].mT
    theirs = (truths[:, None] @ symmetries @ points)[..., :3, :].mT
    gaps = (ours - theirs, camera.project(ours) - camera.project(theirs))
    return [gap.norm(dim=4).amax(dim=3).amin(dim=2) for gap in gaps]


def sizes(model, truths, camera):
    """(m,) the part's diameter in pixels at each of the `truths`."""
    return 2 * model.state.shape.radius * camera.focal / truths[:, 2, 3]


def is_right(model, estimates, truths, symmetries, camera):
    """(k,) whether each is within a sixth of the part's size of one of the `truths`, as drawn.

    Its rotation must be right too, since a mirrored tilt is drawn alike.
    """
    drawn = errors(model, estimates, truths, symmetries, camera)[1]
    same = (truths[:, None] @ symmetries)[..., :3, :3]
    degrees = rotations.geodesic(estimates[:, None, None, :3, :3], same).amin(dim=2)
    return ((drawn < sizes(model, truths, camera) / 6) & (degrees < MOST_DEGREES)).any(dim=1)


def is_outlined(model, estimates, truths, camera):
    """(k, m) whether two poses are drawn within 12 pixels and a tenth of the part's size."""
    points = torch.nn.functional.pad(model.state.shape.surface[::4, :3], (0, 1), value=1.0)
    points = model.state.shape.to_mesh @ points.T
    ours, theirs = (camera.project((m @ points)[:, :3].mT) for m in (estimates, truths))
    gaps = torch.zeros(len(ours), len(theirs))
    for row, drawn in zip(gaps, ours, strict=True):
        apart = torch.cdist(drawn[None], theirs)
        row[:] = apart.amin(dim=1).amax(dim=1).maximum(apart.amin(dim=2).amax(dim=1))
    return gaps < 12 + sizes(model, truths, camera) / 10
