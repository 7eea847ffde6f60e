"""Fitting and scoring through Lightning."""

import logging
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint, TQDMProgressBar
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from posetorch.app import cache, guards, models, provenance
from posetorch.app.data import plain
from posetorch.core.errors import InputError
from posetorch.data.views import Views
from posetorch.estimator import Estimator
from posetorch.geometry.poses import Poses
from posetorch.learning import ChannelModule
from posetorch.lightning import EstimatorModule, ViewsDataModule
from posetorch.localizer.estimator import Localizer

_PRECISIONS = ("32", "32-true", "64", "64-true")


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence Lightning's advice, which is about training networks."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        yield


def _checkpoints(cfg: DictConfig) -> Path | None:
    """A folder that only runs with the same settings and input files share."""
    if (root := cfg.learn.checkpoints) is None:
        if not models.in_sweep():
            return None
        root = Path(cfg.out, cache.FOLDER)
    guards.check_writable("learn.checkpoints", root := Path(root).expanduser())
    given = plain(cfg)
    settings = [given[name] for name in ("model", "data", "depth", "command")]
    settings += [_learning_options(cfg), provenance.fingerprints(cfg)]
    return root / provenance.digest(settings)


def _learning_options(cfg: DictConfig) -> dict[str, Any]:
    return {n: v for n, v in plain(cfg.learn).items() if n not in ("epochs", "checkpoints")}


class Session:
    """One `Trainer` around one estimator.

    Attributes:
        history: As `ChannelModule` has it, if channels were trained.
    """

    def __init__(self, model: Estimator, cfg: DictConfig, device: torch.device) -> None:
        self.module, self.device = EstimatorModule(model), device
        self.cfg, self.learns = cfg, models.learns(cfg, model)
        self.history: list[dict[str, float]] = []
        self.checkpoints = _checkpoints(cfg) if self.learns else None
        options = plain(cfg.trainer)
        if str(precision := options.get("precision", 32)) not in _PRECISIONS:
            raise InputError(
                f"trainer.precision: a model computes in float32 or float64, so {precision}"
                f" does not apply; expected one of {', '.join(_PRECISIONS)}"
            )
        if options["devices"] == options["num_nodes"] == 1:
            # A lone job of a SLURM sweep is not one rank of a larger job.
            options["plugins"] = [LightningEnvironment()]
        watched = sys.stderr.isatty()
        callbacks: list[Any] = [TQDMProgressBar()] if watched else []
        if self.checkpoints is not None:
            every: dict[str, Any] = {"save_top_k": -1, "enable_version_counter": False}
            callbacks.append(ModelCheckpoint(self.checkpoints, "{epoch}", **every))
        try:
            with _quietly():
                self.trainer = Trainer(
                    accelerator=device.type,
                    max_epochs=cfg.learn.epochs if self.learns else 1,
                    logger=False,
                    enable_checkpointing=self.checkpoints is not None,
                    enable_model_summary=False,
                    enable_progress_bar=watched,
                    callbacks=callbacks,
                    **options,
                )
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise InputError(f"trainer: {error}") from error

    @property
    def leads(self) -> bool:
        """False in DDP's other ranks, which run the same command but write nothing."""
        return self.trainer.is_global_zero

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Pass Ctrl-C on. Lightning ignores the signal from then on, and exits with 1."""
        handler = signal.getsignal(signal.SIGINT)
        try:
            with _quietly():
                yield
        except SystemExit as stop:
            if not isinstance(stop.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, handler)
            raise KeyboardInterrupt from None

    def _data(self, views: Views) -> ViewsDataModule:
        every_row = views[:]
        every_row.labels.pop("split", None)
        return ViewsDataModule(every_row, 64 if self.device.type == "cpu" else 512)

    def _learn(self, views: Views) -> None:
        if not isinstance(model := self.module.estimator.to(self.device), Localizer):
            raise InputError(
                "learn: only model=localizer trains a channel; learn.epochs=0 keeps its weights"
            )
        module, last = ChannelModule(model, views, **_learning_options(self.cfg)), None
        if self.checkpoints is not None:
            files = (self.checkpoints / f"epoch={n}.ckpt" for n in range(self.cfg.learn.epochs))
            *_, last = None, *filter(Path.exists, files)
        with self._running():
            self.trainer.fit(module, ckpt_path=last, weights_only=True)
        self.history = module.history

    def fit(self, views: Views) -> float:
        """Fit on all of `views`, and return the seconds that it took."""
        started, data = time.perf_counter(), self._data(views)
        if self.learns:
            self._learn(data.views)
            return time.perf_counter() - started
        self.module.to(self.device).plan(data.views)  # Fail before DDP starts.
        planning = time.perf_counter() - started
        with self._running():
            self.trainer.fit(self.module, data)
        return planning + self.module.seconds

    def test(self, views: Views) -> tuple[Poses, float]:
        """The estimates for all of `views`, and the seconds that they took."""
        with self._running():
            self.trainer.test(self.module, self._data(views), verbose=False)
        return self.module.poses, self.module.seconds
