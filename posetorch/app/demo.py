"""The command `demo`: a little of everything, on built-in parts."""

import time
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor
from torchvision.utils import make_grid

import posetorch as pt
from posetorch.app import console, drawing, models, report, results, tracking
from posetorch.datasets import films, parts
from posetorch.drawing import Sketch, draw
from posetorch.geometry import perspective, rotations
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import Poses
from posetorch.io import video
from posetorch.io.atomic import staged_folder
from posetorch.localizer.estimator import Localizer

_CAMERA = Camera([[520, 0, 199.5], [0, 520, 149.5], [0, 0, 1]], size=(400, 300))
_DISTANCE = 700.0
# Narrow ranges and few views, so that each part is taught in a second or two.
_TEACHING: dict[str, Any] = {
    "distance": (620, 780),
    "pitch": (-25, 25),
    "yaw": (-25, 25),
    "count": 120,
}
# Each instance in the scene: its part; pitch, yaw and roll; and its place in mm.
_SCENE: Any = (
    ("a", (12, -10, 20), (-150, -95, 690)),
    ("b", (-8, 14, -35), (20, -100, 720)),
    ("c", (10, 8, 70), (160, 10, 680)),
    ("b", (15, -6, 160), (-130, 85, 660)),
    ("a", (-12, 10, -100), (25, 75, 740)),
)
_STILLS = 6  # Of the film, side by side.


def _errors(estimates: Tensor, truths: Tensor) -> tuple[list[float], list[float]]:
    """The degrees and the millimetres between poses (n, 4, 4)."""
    degrees = rotations.geodesic(estimates[:, :3, :3], truths[:, :3, :3])
    return degrees.tolist(), (estimates - truths)[:, :3, 3].norm(dim=1).tolist()


def _scene(part_set: Any) -> report.Section:
    names, angles, places = zip(*_SCENE, strict=True)
    shifts = torch.tensor(places).float()
    turns = perspective.facing(shifts) @ rotations.from_angles(*torch.tensor(angles).float().T)
    truths = perspective.transform(turns, shifts)
    image = films.still([parts.part_mesh(name) for name in names], truths, _CAMERA)
    started = time.perf_counter()
    poses = part_set.detect(image).to("cpu")
    seconds, matrices = time.perf_counter() - started, poses.column("matrix")
    nearest = torch.cdist(matrices[:, :3, 3], shifts).argmin(dim=1)
    columns = (
        [part_set.names[part] for part in poses.column("part")],
        [names[truth] for truth in nearest],
        poses.column("score").tolist(),
        *_errors(matrices, truths[nearest]),
    )
    picture = drawing.encoded(Sketch(draw(image, poses, part_set)[0], 2).canvas)
    return report.Section(
        "Several parts in clutter, taught from their meshes",
        f"{len(poses)} found, of {len(names)} instances, in colour alone; {seconds:.1f} s",
        ["part", "true part", "score", "error (°)", "error (mm)"],
        list(zip(*columns, strict=True)),
        pictures={"What was found": picture},
    )


def _film(model: Localizer, file: Path) -> report.Section:
    views, tracker = films.film(parts.part_mesh("b"), _CAMERA, _DISTANCE, seed=1), pt.Tracker(model)
    started = time.perf_counter()
    steps = [tracker.step(image).to("cpu") for image in views.images]
    seconds = time.perf_counter() - started
    poses = Poses.cat([step.replace(image_index=[n] * len(step)) for n, step in enumerate(steps)])
    drawn, held = draw(views, poses, model), poses[poses.column("found")]
    with video.writing(file) as append:
        for picture in drawn:
            append(picture.movedim(0, -1).numpy())
    frames = held.column("image_index")
    errors = torch.tensor(_errors(held.column("matrix"), views.poses.column("matrix")[frames]))
    sheet = make_grid(list(drawn[:: len(views) // _STILLS]), _STILLS // 2)
    return report.Section(
        "A part tracked through a film",
        f"Held in {len(frames.unique())} of {len(views)} frames, in colour alone;"
        f" {1000 * seconds / len(views):.0f} ms a frame, the first search included",
        ["error", "mean", "median"],
        [
            [name, float(error.mean()), float(error.median())]
            for name, error in zip(("rotation (°)", "position (mm)"), errors, strict=True)
        ],
        pictures={"Some of its frames": drawing.encoded(Sketch(sheet).canvas)},
        film=file.read_bytes(),
    )


def demo(cfg: DictConfig) -> None:
    """Score both kinds of model, find several parts in one image, and track one."""
    out, device, second = Path(cfg.out), models.pick_device(cfg.device), cfg.copy()
    second.model = OmegaConf.create((files("posetorch.conf") / "model/localizer.yaml").read_text())
    second.data.builtin, cfg.data.builtin = "part", "axle"
    second.data.options = {"name": "b", "train_side": 10, "test_side": 8}
    console.say("Fitting and scoring a bilinear model and a localiser.")
    bilinear, localizer = results.run_evaluation(cfg), results.run_evaluation(second)
    console.say("Teaching three parts from their meshes.")
    taught = {
        name: Localizer.from_mesh(parts.part_mesh(name), _CAMERA, device=device, **_TEACHING)
        for name in "abc"
    }
    with staged_folder(out) as draft:
        bilinear.write(draft)
        localizer.write(draft / "localizer")
        sections = [_scene(pt.PartSet(taught)), _film(taught["b"], draft / "tracked.mp4")]
        sections += [report.describe(localizer), report.describe(bilinear)]
        report.write_report(draft / "report.html", sections, cfg.note)
    tracking.log_run(cfg, out, bilinear, sections[-1])
    report.announce(out, sections)
    tracking.say_how_to_sync(out)
