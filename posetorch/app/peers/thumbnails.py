"""Baselines that compare small copies of whole images: the nearest view, and kernel ridge."""

from itertools import product
from typing import Any

import torch
from kornia.filters import gaussian_blur2d
from torch import Tensor
from torch.nn import functional

from posetorch.core.errors import InputError, whole
from posetorch.data.frames import Frames, to_float
from posetorch.data.views import Views
from posetorch.estimator import Estimator, Features
from posetorch.geometry.poses import ANGLES, LABELLED, Poses

# What leave-one-out chooses from: pixels, inverse median squared distances, and penalties.
_BLURS, _WIDTHS, _PENALTIES = (1.0, 2.0, 3.0), (0.03, 0.1, 0.3, 1, 3), (1e-6, 1e-4, 1e-2)


class _OnThumbnails(Estimator):
    """Has no measure of doubt, so it finds a pose in every image."""

    def __init__(self, *, size: int = 32, min_score: float = 0.0, seed: int = 0) -> None:
        super().__init__(min_score=min_score, seed=seed)
        self.size = whole("size", size, 16, 256)

    def reduce(self, frames: Frames, plan: Any) -> Features:
        small = functional.adaptive_avg_pool2d(to_float(frames.images, self.dtype), self.size)
        return {"thumbnails": small.expand(-1, 3, -1, -1)}


def _labels(views: Views) -> dict[str, Tensor]:
    return {name: values for name, values in views.poses.columns.items() if name in LABELLED}


class NearestViewPeer(_OnThumbnails):
    """The pose of the training view whose thumbnail, `size` pixels square, correlates best."""

    def _unit(self, thumbnails: Tensor) -> Tensor:
        flat = thumbnails.flatten(1)
        return functional.normalize(flat - flat.mean(dim=1, keepdim=True))

    def solve(self, features: Features, views: Views, plan: Any) -> Any:
        return {"views": self._unit(features["thumbnails"]), "poses": _labels(views)}

    def estimate(self, frames: Frames) -> Poses:
        seen = self._unit(self.reduce(frames, None)["thumbnails"])
        score, view = (seen @ self.state["views"].T).max(dim=1)
        return Poses(**self.state["poses"])[view].replace(score=score.clamp(0, 1))


def _blurred(thumbnails: Tensor, blur: float) -> Tensor:
    """(n, 3 size²) float64: the kernel's matrix is too near singular for float32."""
    return gaussian_blur2d(thumbnails.double(), 8 * int(blur) + 1, (blur, blur)).flatten(1)


class KernelRidgePeer(_OnThumbnails):
    """Kernel ridge regression from blurred thumbnails to each angle's cosine and sine.

    The blur, the Gaussian kernel's width and the penalty are chosen by leave-one-out.
    """

    def solve(self, features: Features, views: Views, plan: Any) -> Any:
        thumbnails, names = features["thumbnails"], [n for n in _labels(views) if n in ANGLES]
        if not names or len(views) < 2:
            raise InputError(f"kernel ridge needs two or more views with an angle, got {views}")
        angles = torch.stack([views.poses.column(name) for name in names], dim=1)
        angles = angles.to(thumbnails.device, torch.float64).deg2rad()
        targets, trials = torch.cat([angles.cos(), angles.sin()], dim=1), []
        for blur in _BLURS:
            blurred = _blurred(thumbnails, blur)
            squared = torch.cdist(blurred, blurred).square()
            for width, penalty in product(_WIDTHS, _PENALTIES):
                gamma = width / float(squared.median().clamp_min(torch.finfo().eps))
                kernel = (-gamma * squared).exp()
                kernel.diagonal().add_(penalty)
                inverse = torch.linalg.inv(kernel)
                weights = inverse @ targets
                left_out = torch.complex(*(targets - weights / inverse.diag()[:, None]).chunk(2, 1))
                error = (left_out * (-1j * angles).exp()).angle().abs().mean()
                trials.append((float(error), blur, gamma, weights))
        _, blur, gamma, weights = min(trials, key=lambda trial: trial[0])
        exact = {"views": _blurred(thumbnails, blur), "weights": weights.contiguous()}
        bits = {name: values.view(torch.int64) for name, values in exact.items()}
        return bits | {"names": names, "blur": blur, "gamma": gamma}  # Floats would be rounded.

    def estimate(self, frames: Frames) -> Poses:
        state = self.state
        seen = _blurred(self.reduce(frames, None)["thumbnails"], state["blur"])
        kernel = (
            -state["gamma"] * torch.cdist(seen, state["views"].view(torch.float64)).square()
        ).exp()
        cos, sin = (kernel @ state["weights"].view(torch.float64)).to(self.dtype).chunk(2, dim=1)
        angles = dict(zip(state["names"], sin.atan2(cos).rad2deg().T, strict=True))
        return Poses(**angles, score=torch.ones_like(cos[:, 0]))
