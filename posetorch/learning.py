"""Training a localiser's channels by gradient descent through its likelihood."""

import math
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from posetorch.core.errors import InputError, positive, whole
from posetorch.data.frames import Frames
from posetorch.data.views import Views
from posetorch.geometry.poses import Poses
from posetorch.localizer.estimator import Localizer
from posetorch.localizer.model.survey import placed
from posetorch.metrics import pose_errors

_FOLDS = 3  # Without a label to hold views apart by.
_ERRORS = ("rotation", "translation")
_NEAR = (0.1, 0.5)  # The least and the most cells by which a near pose moves the part's rim.
# Neighbouring cells err together, so log-likelihoods overstate the evidence by about this much.
_TEMPERATURE = 50.0
_TEMPERATURE_RATE = 0.05  # Its logarithm may have far to go, whatever the channels' rate is.


def _folds(views: Views, apart: str | None, seed: int) -> list[Tensor]:
    """The rows of each value of the label `apart`, or random thirds if it has no two."""
    labels = views.labels.get(apart or "", [])
    if len(set(labels)) < 2:
        order = torch.randperm(len(views), generator=torch.Generator().manual_seed(seed))
        return list(order.tensor_split(_FOLDS))
    return [
        torch.tensor([row for row, label in enumerate(labels) if label == value])
        for value in dict.fromkeys(labels)
    ]


class ChannelModule(LightningModule):
    """Trains the channels of `model` that have weights, and leaves it fitted on all the `views`.

    Each epoch fits the model in closed form on all folds of the views but one. On that one, the
    loss is the cross-entropy of the true pose among near ones, wrong ones and the model's own
    estimate, whose logits are their log-likelihoods over a learnt temperature. A checkpoint holds
    the weights and the optimiser, and no fit.

    Args:
        views: Labelled with poses. With a split column, only the train rows are used.
        lr: Adam's learning rate.
        batch_size: Views in each step, on each device.
        near: Pairs of poses on either side of the truth, for each view.
        wrong: Poses at the true place with another roll and another view's tilt, for each view.
        apart: The label whose values are the folds, so that the loss is always under a light
            that the fit has not seen. If the views lack it, the folds are random thirds.

    Attributes:
        history: Each epoch's `loss`, and the failures and errors of its estimates, found or not.
    """

    def __init__(
        self,
        model: Localizer,
        views: Views,
        *,
        lr: float = 0.02,
        batch_size: int = 4,
        near: int = 4,
        wrong: int = 2,
        apart: str | None = "light",
    ) -> None:
        super().__init__()
        if not isinstance(model, Localizer) or not any(p.requires_grad for p in model.parameters()):
            raise InputError("learning needs a Localizer with a channel that has weights")
        # No submodule: each epoch replaces its buffers, which DDP and checkpoints would carry.
        vars(self)["model"] = model
        self.model: Localizer
        self.channels = nn.ModuleList(model.weighted_channels)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(_TEMPERATURE)))
        self.views, self.lr = views.split_or_all("train"), positive("lr", lr)
        self.batch_size = whole("batch_size", batch_size)
        self.near, self.wrong = whole("near", near), whole("wrong", wrong, 0)
        model.begin_fit(self.views)  # Refuse bad views before DDP starts.
        self.folds = _folds(self.views, apart, model.seed)
        self.history: list[dict[str, float]] = []

    def train_dataloader(self) -> DataLoader[Any]:
        """Places in each epoch's shuffled fold."""
        places: Any = range(math.ceil(len(self.views) / len(self.folds)))
        sampler: Any = DistributedSampler(places, self.trainer.world_size, self.global_rank, False)
        return DataLoader(places, self.batch_size, sampler=sampler, collate_fn=list)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = torch.optim.Adam(self.channels.parameters(), self.lr)
        optimizer.add_param_group({"params": [self.log_temperature], "lr": _TEMPERATURE_RATE})
        return optimizer

    def on_train_epoch_start(self) -> None:
        """Renew the fit, and draw all that is random, so that no rank or resume changes it."""
        random = torch.Generator().manual_seed(self.model.seed * 2**20 + self.current_epoch)
        fold = self.folds[self.current_epoch % len(self.folds)]
        self._rows = fold[torch.randperm(len(fold), generator=random)].tolist()
        rest = torch.ones(len(self.views), dtype=torch.bool).index_fill(0, fold, False)
        self.model.to(self.log_temperature).fit(self.views[rest])
        self._camera = self.model.camera_for(self.views, None)
        self._truth = self.model.state.placement.inward(self.views.poses, self._camera)
        count, (low, high) = len(self.views), _NEAR
        cells = low * (high / low) ** torch.rand(count, self.near, 1, generator=random)
        self._nudges = cells * torch.randn(count, self.near, 6, generator=random)
        others = self._truth[torch.randint(count, (count, self.wrong), generator=random)]
        others[..., 2] = 360 * torch.rand(count, self.wrong, generator=random)
        self._angles = others[..., 2:5]

    def _log_likelihoods(self, frames: Frames, estimates: Poses) -> Tensor:
        """(n, k) at the truth, and then at its rivals."""
        search, rows = self.model.search_of(frames, self._camera), list(frames.rows)
        truth = placed(self._truth, frames)[:, None]
        own = self.model.state.placement.inward(estimates, self._camera)[:, None]
        steps = truth.new_tensor(search.pipeline.likelihoods[-1].steps(1.0))
        steps[5] *= search.limits.scales[0] < search.limits.scales[1]
        nudges, wrong = self._nudges[rows] * steps, truth.repeat(1, self.wrong, 1)
        wrong[..., 2:5] = self._angles[rows]
        poses = [truth, own.where(own.isfinite(), truth), truth + nudges, truth - nudges, wrong]
        return search.log_likelihood(torch.cat(poses, dim=1).to(self.log_temperature))

    def training_step(self, places: list[int], *_: Any) -> Tensor:
        model, rows = self.model, [self._rows[place % len(self._rows)] for place in places]
        values, estimates = [], []
        for frames in model.batches(self.views, "learning", rows):
            with model.computing():
                estimates.append(model.estimate(frames, self._camera).to("cpu"))
            with model.computing(torch.enable_grad):
                values.append(self._log_likelihoods(frames, estimates[-1]))
        loss = -(torch.cat(values) / self.log_temperature.exp()).log_softmax(dim=1)[:, 0].mean()
        errors = pose_errors(Poses.cat(estimates), self.views.poses[rows])
        figures = {"loss": loss, "fail_percent": 100 * errors["failed"].float().mean()}
        figures |= {f"{n}_mean": errors[n].nanmean() for n in _ERRORS if n in errors}
        self._logged = list(figures)
        self.log_dict(figures, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(rows))
        return loss

    def on_train_epoch_end(self) -> None:
        figures = {name: float(self.trainer.callback_metrics[name]) for name in self._logged}
        self.history.append({"epoch": self.current_epoch + 1} | figures)

    def on_fit_end(self) -> None:
        self.model.to(self.model.device).fit(self.views)  # Lightning has moved the channels.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]
