"""`Bilinear`: the symmetric model of Ou, Liu and Su."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from posetorch.bilinear import training
from posetorch.bilinear.algorithms import fit_bilinear
from posetorch.bilinear.base import CropEstimator, Fit, Head, Plan
from posetorch.bilinear.lattice import Lattice
from posetorch.core.errors import InputError, choice, positive, whole
from posetorch.data.views import Views

PAPER_BETA = 2.0
_IDENTIFIED_RANKS = (6, 8)  # Algorithm II is unstable with many more.


class Bilinear(CropEstimator, kind="bilinear"):
    """One or two pose columns of a centred crop, as the factors of a bilinear model.

    Args:
        K: The random projection's dimension; None skips it.
        beta: None fits the pose directly. A number identifies Algorithm II's factors
            by the weighted distance (eq. 11-13), and "plain" by eq. 9-10.
        ranks: The length of each factor. By default as many as the views support,
            or (6, 8) when `beta` is given.
        size: The side of the thumbnail, in pixels.
        factors: The pose columns; by default those that vary, angles first.
        channels: From "gray", "color", "depth", "edges" and your own `Channel`s; by
            default colour or gray, and depth if the views have it.
        blur: The Gaussian's sigma, in thumbnail pixels.
        normalize: Divide out the exposure.
        smooth: Interpolate between the views. If false, they must fill a grid.
        whiten: Trust least what the held-out views were predicted worst in, and what a
            shifted box or a side light would change.
    """

    def __init__(
        self,
        *,
        K: int | None = 256,
        beta: float | str | None = None,
        ranks: int | Sequence[int] | None = None,
        size: int = 32,
        factors: Sequence[str] | None = None,
        channels: Any = None,
        blur: float = 2.5,
        normalize: bool = True,
        smooth: bool = True,
        whiten: bool = True,
        min_score: float = 0.5,
        seed: int = 0,
    ) -> None:
        super().__init__(
            K=K,
            size=size,
            blur=blur,
            normalize=normalize,
            factors=factors,
            channels=channels,
            min_score=min_score,
            seed=seed,
        )
        self.beta: float | str | None = None
        if isinstance(beta, str):
            self.beta = choice("beta", beta, ["plain"])
        elif beta is not None:
            self.beta = positive("beta", beta)
        self.ranks = None
        if ranks is not None:
            listed = ranks if isinstance(ranks, Sequence) else [ranks]
            self.ranks = tuple(whole("ranks", rank) for rank in listed)
        self.smooth, self.whiten = bool(smooth), bool(whiten)

    @classmethod
    def paper(cls, **options: Any) -> Self:
        """The published method. `options` change any of its settings."""
        published: dict[str, Any] = {
            "K": 128,
            "beta": PAPER_BETA,
            "size": 24,
            "channels": ["gray"],
            "blur": 0.0,
            "normalize": False,
            "smooth": False,
            "whiten": False,
            "min_score": 0.0,
        }
        return cls(**published | options)

    def _ranks(self, Z: Tensor, errors: Tensor, plan: Plan) -> tuple[int, int]:
        Tp, Ty, K = Z.shape
        if self.ranks is None:
            direct = self.beta is None
            I, J = training.enough_ranks(Z, errors) if direct else _IDENTIFIED_RANKS
            return min(I, Tp, J * K), min(J, Ty, min(I, Tp) * K)
        names = [span.name for span in plan.spans]
        if len(self.ranks) != len(names):
            raise InputError(f"ranks: expected one for each of {names}, got {self.ranks}")
        for name, rank, labels in zip(names, self.ranks, plan.labels.T, strict=True):
            if rank > (count := len(labels.unique())):
                raise InputError(f"too few views for ranks={self.ranks}: {name} has {count} values")
        return (1, *self.ranks)[-2], self.ranks[-1]

    def factorize(self, z: Tensor, drifts: Iterable[Tensor], views: Views, plan: Plan) -> Fit:
        samples = training.Samples.of(plan.labels, z)
        errors = torch.zeros_like(samples.values)
        if self.smooth:
            values = training.lattice_values(plan.spans, samples.poses)
            (Z,), errors = training.interpolate(plan.spans, [samples], values)
        else:
            values, Z = training.given_grid(samples)
            if self.whiten:
                _, errors = training.interpolate(plan.spans, [samples], values)
        whiten, misfits = torch.eye(z.shape[1]).to(z), errors.square().sum(dim=1)
        if self.whiten:
            whiten, misfits = training.whitening(errors, training.drift_of(drifts, errors))
        # Algorithm II needs the mean left in, as the element that pins the scale.
        mean = z.mean(dim=0) * (self.beta is None)
        Z = (Z - mean) @ whiten
        W, A, B = fit_bilinear(Z, *self._ranks(Z, errors @ whiten, plan))
        lattice = Lattice.of(plan.spans, values, W[None], A, B)
        truncation = (Z.square().sum() - W.square().sum()) / Z[..., 0].numel()
        expected = training.local_misfits(plan.spans, [samples], values, misfits)
        return Fit(lattice, mean, whiten, expected + truncation)

    def locate(self, head: Head, z: Tensor) -> dict[str, Tensor]:
        if self.beta is None:
            return super().locate(head, z)
        nodes, _, residuals = head.lattice.identify(z, self.beta)
        return head.lattice.columns(nodes, None) | {"score": head.score(z, nodes, residuals)}

    @property
    def traceable(self) -> bool:
        return self.beta is None
