"""One evaluation: running it, and the files that it leaves."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from posetorch import bop
from posetorch.app import console, data, models, predictions, provenance
from posetorch.data.views import Views
from posetorch.estimator import Estimator
from posetorch.geometry import rotations
from posetorch.geometry.poses import ANGLES, Poses
from posetorch.io.atomic import write_text
from posetorch.io.tables import write_table
from posetorch.metrics import evaluate

_SAME_ANGLE = 1e-3  # Degrees: above float32's rounding, and below any estimate's error.


@dataclass
class Result:
    """A fitted `model`, and its `poses` for the `test` views.

    Attributes:
        leads: False in DDP's other ranks, which have the same result and write nothing.
        history: The figures of each epoch, if channels were trained.
    """

    cfg: DictConfig
    model: Estimator
    test: Views
    poses: Poses
    metrics: dict[str, float]
    symmetries: Tensor | None
    leads: bool
    history: list[dict[str, float]]

    @property
    def title(self) -> str:
        """The model and the data, in a few words."""
        given = self.cfg.data
        builtin = f"the built-in {given.builtin} {given.options.get('name', '')}".strip()
        source = given.path or given.mesh or builtin
        return f"{type(self.model).__name__} on {source}"

    @property
    def learning(self) -> dict[str, list[float]]:
        """The `history` in columns."""
        return {name: [epoch[name] for epoch in self.history] for name in self.history[0]}

    def write(self, folder: Path) -> None:
        """Write the figures, the predictions, the config and a newly fitted model."""
        figures = {n: None if math.isnan(v) else v for n, v in self.metrics.items()}
        write_text(folder / "metrics.json", json.dumps(figures, indent=2) + "\n")
        columns = {"image": self.test.names, **predictions.flat(self.poses)}
        write_table(folder / "predictions.csv", columns)
        write_text(folder / "config.yaml", config_text(self.cfg))
        if self.history:
            write_table(folder / "learning.csv", self.learning)
        if "average_recall" in self.metrics:
            seconds = self.metrics["seconds_per_image"]
            bop.write_results(folder / "bop_results.csv", self.poses, self.test, seconds)
        if self.cfg.weights is None:
            self.model.save(folder / "model.safetensors")


def config_text(cfg: DictConfig) -> str:
    """The resolved config and what software ran it, as YAML."""
    return OmegaConf.to_yaml(cfg, resolve=True) + OmegaConf.to_yaml(provenance.software())


def _grid_floors(poses: Poses, train: Poses, truth: Poses) -> dict[str, float]:
    """The least mean error of each angle that is only ever given as a training view's own."""
    floors, found = {}, poses.column("found")
    for name in ANGLES:
        if found.any() and all(name in p.columns for p in (poses, train, truth)):
            nodes = train.column(name).unique()
            given, true = (
                rotations.wrap(p.column(name)[found, None] - nodes).abs().amin(dim=1)
                for p in (poses, truth)
            )
            if given.max() < _SAME_ANGLE < true.mean():
                floors[name + console.GRID_FLOOR] = float(true.mean())
    return floors


def run_evaluation(cfg: DictConfig, **sharing: Any) -> Result:
    """Fit a model or load one, and score it. `sharing` has `Data`'s cache and inputs."""
    device = models.pick_device(cfg.device)
    fresh = cfg.weights is None
    model = models.new_model(cfg) if fresh else models.saved_model(cfg, device)
    source = data.Data(cfg, device, **sharing)
    if fresh:
        source.choose_builtin(model)
    train, fit_seconds = None, 0.0
    if not fresh:
        test = source.test(model)
    elif cfg.data.path is not None and (camera := source.camera_to_teach_with(model)):
        test, fit_seconds = source.test(model), source.teach(camera, model)
    else:
        train, test = source.train_and_test(model)
    from posetorch.app.training import Session  # Slow to import; bad input ends sooner.

    session = Session(model, cfg, device)
    fit_seconds += 0.0 if train is None else session.fit(train)
    same = source.symmetries(test, model)
    model.check_camera(cfg.camera)
    poses, seconds = session.test(test)
    times = {"fit_seconds": fit_seconds, "seconds_per_image": seconds / len(test)}
    metrics = evaluate(poses, test.poses, same) | times
    if train is not None:
        metrics |= _grid_floors(poses, train.poses, test.poses)
    if poses.matrix is not None and (folder := source.bop_models(test)):
        metrics |= bop.score(poses, test, folder)
    return Result(cfg, model.cpu(), test, poses, metrics, same, session.leads, session.history)
