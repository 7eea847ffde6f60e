"""Fitting and scoring an estimator with Lightning's `Trainer`, on one process or many."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, LightningModule
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader

from posetorch.core.errors import whole
from posetorch.data.views import Views
from posetorch.datasets.bop import with_cameras
from posetorch.estimator import Estimator, Features, join
from posetorch.geometry.poses import Poses
from posetorch.metrics import evaluate


@dataclass
class Batch:
    """Some `rows` of `views`. The estimator reads them and moves them itself."""

    views: Views
    rows: list[int]


class ViewsDataModule(LightningDataModule):
    """Serves the train, val and test rows, or every row if there is no split column.

    Args:
        test_split: The rows that `Trainer.test` and `Trainer.predict` get.
    """

    def __init__(self, views: Views, batch_size: int = 64, test_split: str = "test") -> None:
        super().__init__()
        self.views, self.test_split = views, test_split
        self.batch_size = whole("batch_size", batch_size)

    def _loader(self, split: str) -> DataLoader[Any]:
        views = self.views.split_or_all(split)
        rows: Any = range(len(views))
        return DataLoader(rows, batch_size=self.batch_size, collate_fn=lambda r: Batch(views, r))

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader("train")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.test_split)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.test_split)


class EstimatorModule(LightningModule):
    """Fits in one epoch: each step reduces a batch, and the epoch's end solves.

    Attributes:
        poses: After `Trainer.test`, the estimate for every test row, on every rank.
        seconds: How long the last fit or test took.
    """

    def __init__(self, estimator: Estimator) -> None:
        super().__init__()
        self.estimator = estimator
        self.automatic_optimization = False
        self.unused = nn.Parameter(torch.zeros(()))  # DDP insists on a parameter.
        self.poses = Poses()
        self.seconds = 0.0
        self._planned: tuple[Views, torch.device, Any] | None = None
        self._begin()

    def plan(self, views: Views) -> Any:
        """The estimator's plan for `views`. Call it ahead of a fit to have bad views refused."""
        device = self.estimator.device
        if self._planned is None or self._planned[:2] != (views, device):
            self._planned = (views, device, self.estimator.begin_fit(views))
        return self._planned[2]

    def _begin(self) -> None:
        self._parts: list[Features] = []
        self._views: Any = None
        self._started = time.perf_counter()

    def _hold(self, batch: Batch, part: Features) -> None:
        self._views = batch.views
        self._parts.append(part | {"_rows": torch.tensor(batch.rows)})

    def _gathered(self) -> Features:
        """Every rank's rows in order, without those that the sampler repeated."""
        held = join(self._parts)
        if self.trainer.world_size > 1:
            ranks: list[Any] = [None] * self.trainer.world_size
            distributed.all_gather_object(ranks, {n: v.cpu() for n, v in held.items()})
            held = join(ranks)
        rows, order = held.pop("_rows").sort(stable=True)
        first: Tensor = rows.diff(prepend=rows[:1] - 1) > 0
        return {name: v[order[first]].to(self.device) for name, v in held.items()}

    def configure_optimizers(self) -> None:
        return None

    def transfer_batch_to_device(self, batch: Batch, *_: Any, **__: Any) -> Batch:
        return batch

    def on_train_epoch_start(self) -> None:
        self._begin()

    def on_test_epoch_start(self) -> None:
        self._begin()

    def training_step(self, batch: Batch, *_: Any) -> None:
        plan = self.plan(batch.views)
        frames = self.estimator.batches(batch.views, "fitting", batch.rows)
        with self.estimator.computing():
            self._hold(batch, join(self.estimator.reduce(f, plan) for f in frames))

    def on_train_epoch_end(self) -> None:
        with self.estimator.computing():
            state = self.estimator.solve(self._gathered(), self._views, self.plan(self._views))
        self.estimator.remember(state)
        self._planned = None
        self.seconds = time.perf_counter() - self._started
        self.trainer.should_stop = True

    def predict_step(self, batch: Batch, *_: Any) -> Poses:
        return Poses.cat([*map(self.estimator.predict, with_cameras(batch.views[batch.rows]))])

    def test_step(self, batch: Batch, *_: Any) -> None:
        self._hold(batch, self.predict_step(batch).tensors())

    def on_test_epoch_end(self) -> None:
        self.poses = Poses(**self._gathered()).to("cpu")
        self.seconds = time.perf_counter() - self._started
        figures = evaluate(self.poses, self._views.poses)
        self.log_dict({name: float(value) for name, value in figures.items()})
