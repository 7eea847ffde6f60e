"""Matching estimates to targets, and the recalls that follow."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posetorch.bop import pose_errors
from posetorch.bop.results import Estimate
from posetorch.core.errors import InputError, positive
from posetorch.core.progress import track
from posetorch.data.views import Views
from posetorch.datasets.bop_layout import mesh_file, parsing, read_json
from posetorch.geometry.camera import Camera
from posetorch.geometry.symmetry import symmetries
from posetorch.render.cad import read_mesh

# The toolkit's thresholds.
SHARES = torch.arange(1, 11, dtype=torch.float64) / 20  # Of the diameter, and for VSD's error.
PIXELS = 100 * SHARES  # In an image of this width:
_WIDTH = 640
_ADD_SHARE = 0.1
_DELTA, _ITODD_DELTA = 15.0, 5.0  # mm, for VSD's visibility.


@dataclass
class Target:
    """An object to find `count` times in one image.

    Attributes:
        truths: (n, 4, 4) float64, the instances that count.
        view: The image as one row, with its camera and any depth.
    """

    scene_id: int
    im_id: int
    obj_id: int
    count: int
    truths: Tensor
    view: Views


@dataclass
class Outcome:
    """A target, and its best `count` estimates by falling score.

    Attributes:
        errors: By measure, (estimates, truths, ...) in the units of its thresholds.
    """

    target: Target
    estimates: list[Estimate]
    errors: dict[str, Tensor]


def object_info(models: str | Path, obj_id: int) -> dict[str, Any]:
    """An object's entry in `models`/models_info.json."""
    file = Path(models, "models_info.json")
    if str(obj_id) not in (listed := read_json(file)):
        raise InputError(f"{file}: has no object {obj_id}")
    return listed[str(obj_id)]


class _Judge:
    """Measures the estimates of one object."""

    def __init__(self, models: Path, obj_id: int) -> None:
        info = object_info(models, obj_id)
        self.mesh = read_mesh(mesh_file(models, obj_id))
        self.vertices = self.mesh.vertices.unique(dim=0).double()
        with parsing(models / "models_info.json"):
            self.same, self.diameter = symmetries(info), positive("diameter", info["diameter"])
        self.delta = _ITODD_DELTA if models.absolute().parent.name == "itodd" else _DELTA

    def __call__(self, target: Target, estimates: list[Estimate]) -> Outcome:
        (frame,), camera = target.view.batches(), Camera.of(target.view.camera)
        guesses, shape = [e.matrix for e in estimates], (len(estimates), len(target.truths))
        pairs = [
            pose_errors.errors(guess, truth, self.vertices, self.same, camera.matrix)
            for guess, truth in product(guesses, target.truths)
        ]
        units = {"mssd": self.diameter, "mspd": frame.size[1] / _WIDTH, "add": self.diameter}
        errors = {n: torch.tensor([p[n] / u for p in pairs]).view(shape) for n, u in units.items()}
        if frame.depth is not None:
            lengths = pose_errors.ray_lengths(camera, frame.size)
            ours, theirs = (
                [pose_errors.rendered_depth(self.mesh, p, camera, frame.size) * lengths for p in ps]
                for ps in (guesses, target.truths)
            )
            measured, taus = frame.depth[0] * lengths, SHARES * self.diameter
            shares = [
                pose_errors.vsd(*pair, measured, self.delta, taus).tolist()
                for pair in product(ours, theirs)
            ]
            errors["vsd"] = torch.tensor(shares).view(*shape, len(taus))
        return Outcome(target, estimates, errors)


def judge(
    estimates: Sequence[Estimate], targets: Sequence[Target], models: str | Path
) -> list[Outcome]:
    """Each target's outcome. A `models_eval` beside the folder `models` takes its place."""
    folder = Path(models).expanduser().absolute()
    if folder.name.startswith("models") and folder.with_name("models_eval").is_dir():
        folder = folder.with_name("models_eval")
    ranked = defaultdict(list)
    for estimate in sorted(estimates, key=lambda e: -e.score):
        if estimate.matrix.isfinite().all():
            ranked[estimate.scene_id, estimate.im_id, estimate.obj_id].append(estimate)
    judge_of = cache(partial(_Judge, folder))
    return [
        judge_of(t.obj_id)(t, ranked[t.scene_id, t.im_id, t.obj_id][: t.count])
        for t in track(targets, len(targets), "scoring", lambda _: 1)
    ]


def matches(errors: Tensor, thresholds: Tensor) -> Tensor:
    """Whether each estimate, in turn, gets the nearest truth that is free and near enough.

    Args:
        errors: (estimates, truths, ...), the best score first.
        thresholds: (T,).

    Returns:
        (estimates, ..., T) bool.
    """
    near = errors[..., None].where(errors[..., None] < thresholds, torch.inf)
    matched = torch.zeros(len(near), *near.shape[2:], dtype=torch.bool)
    for row in range(len(near) if near.shape[1] else 0):
        least, truth = near[row].min(dim=0, keepdim=True)
        matched[row] = least[0].isfinite()
        taken = torch.zeros_like(near[row], dtype=torch.bool).scatter(0, truth, least.isfinite())
        near = near.masked_fill(taken, torch.inf)
    return matched


def curves(outcomes: Sequence[Outcome]) -> dict[str, Tensor]:
    """By measure, the recall at each threshold. VSD's is a mean over its tolerances."""
    total = sum(len(outcome.target.truths) for outcome in outcomes)
    if not total:
        raise InputError("there is no target with ground truth to score")
    limits = {"mssd": SHARES, "mspd": PIXELS, "add": torch.tensor([_ADD_SHARE]), "vsd": SHARES}
    recalls = {}
    for name, thresholds in limits.items():
        if all(name in outcome.errors for outcome in outcomes):
            hits = torch.cat([matches(o.errors[name], thresholds) for o in outcomes]).sum(dim=0)
            recalls[name] = hits.double().view(-1, len(thresholds)).mean(dim=0) / total
    return recalls


def recalls(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """The figures, from 0 to 1, that docs/bop.md defines, and the number of `targets`."""
    means = {name: float(curve.mean()) for name, curve in curves(outcomes).items()}
    figures = {f"{name}_recall": mean for name, mean in means.items()}
    figures["average_recall"] = (means["mssd"] + means["mspd"]) / 2
    if "vsd" in means:
        figures["bop19_average_recall"] = (means["mssd"] + means["mspd"] + means["vsd"]) / 3
    return figures | {"targets": sum(len(outcome.target.truths) for outcome in outcomes)}
