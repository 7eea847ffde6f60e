"""`AsymmetricBilinear`: Tenenbaum and Freeman's model of content under a style."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from posetorch.bilinear import algorithms, training
from posetorch.bilinear.base import CropEstimator, Fit, Head, Plan
from posetorch.bilinear.lattice import Lattice
from posetorch.core.errors import InputError, whole
from posetorch.core.linalg import solve_positive
from posetorch.data.views import Views

_DRIFT = 0.3  # How much of the change between styles the whitening discounts.
_EM_STEPS = 8
_MIN_IMAGES = 3
_IMAGES_TO_VARY = 40  # From this many, the mix of styles may change with the pose.


def _slow_gains(factors: Tensor, periodic: bool) -> Tensor:
    """(3, I, I): multiplying by 1 and by two slow waves, as maps of `factors` (T, I)."""
    if len(factors) == 1:
        return factors[None]
    turn = torch.linspace(0, torch.pi, len(factors)).to(factors)
    waves = torch.stack([turn**0, (2 * turn).cos(), (2 * turn).sin() if periodic else turn.cos()])
    return factors.T @ (waves[..., None] * factors)


class AsymmetricBilinear(CropEstimator, kind="asymmetric_bilinear"):
    """`Bilinear` under a changing style, such as the light.

    Each style has its own linear map from a content vector, which is a smooth
    function of the pose. `predict` tries every known style. The options not listed
    here are `Bilinear`'s.

    Args:
        style: The label column that names each training view's style.
        rank: The length of the content vector, at most.
    """

    def __init__(
        self,
        *,
        K: int | None = 256,
        style: str = "light",
        rank: int = 128,
        size: int = 32,
        factors: Sequence[str] | None = None,
        channels: Any = None,
        blur: float = 2.5,
        normalize: bool = True,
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
        self.style = style
        self.rank = whole("rank", rank)

    def _style_rows(self, views: Views) -> dict[Any, list[int]]:
        if self.style not in views.labels:
            raise InputError(
                f"style: the views have no label {self.style!r}, only {list(views.labels)}"
            )
        rows: dict[Any, list[int]] = {}
        for row, label in enumerate(views.labels[self.style]):
            rows.setdefault(label, []).append(row)
        if len(rows) < 2:
            raise InputError(
                f"style: every view has the same {self.style}; one style needs Bilinear"
            )
        return rows

    def plan(self, views: Views) -> Plan:
        styles, plan = self._style_rows(views), super().plan(views)
        for label, rows in styles.items():
            if min(len(column.unique()) for column in plan.labels[rows].T) < 3:
                raise InputError(
                    f"too few views with {self.style} = {label}: each pose column needs"
                    " at least 3 different values in each style"
                )
        return plan

    def factorize(self, z: Tensor, drifts: Iterable[Tensor], views: Views, plan: Plan) -> Fit:
        styles = [
            training.Samples.of(plan.labels[rows], z[rows])
            for rows in self._style_rows(views).values()
        ]
        values = training.lattice_values(plan.spans, plan.labels.unique(dim=0))
        Z, errors = training.interpolate(plan.spans, styles, values)
        between = (Z - Z.mean(dim=0)).flatten(0, 2)
        whiten, misfits = training.whitening(errors, between * _DRIFT)
        misfits = training.local_misfits(plan.spans, styles, values, misfits)
        misfits = misfits + (between @ whiten).square().sum(dim=1).mean()
        mean = z.mean(dim=0)
        stacked = ((Z - mean) @ whiten).movedim(0, 2).flatten(2)  # (Tp, Ty, S K)
        ranks = training.enough_ranks(stacked, errors @ whiten)
        core, A, B = algorithms.fit_bilinear(stacked, *ranks)
        # A and B are orthonormal, so the core has the same SVD as the whole lattice.
        by_style = core.flatten(0, 1).unflatten(1, (len(Z), -1)).movedim(1, 0)
        rank = min(self.rank, by_style.shape[1], stacked.shape[2])
        maps, contents = algorithms.fit_asymmetric(by_style, rank)
        W = (contents @ maps).unflatten(1, ranks)
        lattice = Lattice.of(plan.spans, values, W, A, B)
        return Fit(lattice, mean, whiten, misfits)

    def adapt(self, images: Any, depth: Any = None, *, bgr: bool = False) -> Self:
        """Learn one more style from unlabelled images of the part, all in that style.

        The new map is a linear mix of the known ones, found by alternating between
        the images' poses and the mix. If the images do not show the part, this
        raises and the model stays as it was.
        """
        views = self.inputs(images, depth, None, bgr)
        if len(views) < _MIN_IMAGES:
            raise InputError(f"adapt: needs {_MIN_IMAGES} images, got {len(views)}")
        heads = list(self.state)
        for index, head in enumerate(heads):
            if views.depth_kind or head is heads[-1]:
                with self.computing():
                    z = [head.encode(frames) for frames in self.batches(views, "adapting")]
                    heads[index] = self._with_style_of(head, torch.cat(z))
        self.remember(heads)
        return self

    def _with_style_of(self, head: Head, z: Tensor) -> Head:
        known = trial = head.lattice
        A, B = known.A[:, 0], known.B[:, 0]
        maps = known.W
        if len(z) >= _IMAGES_TO_VARY:
            periodic = [False, *(span.periodic for span in known.spans)][-2:]
            by_a, by_b = map(_slow_gains, (A, B), periodic)
            maps = torch.einsum("pil,qjm,slmk->spqijk", by_a, by_b, maps).flatten(0, 2)
        for _ in range(_EM_STEPS):
            nodes, steps, residuals, overshoot = trial.fit_directly(z)
            local = known.mixtures(*nodes.T)
            mixtures = local[:, 0] + (steps[:, :, None] * local[:, 1:]).sum(dim=1)
            # Images that fit badly, of something else perhaps, count for less.
            misfit = residuals.square().sum(dim=1, keepdim=True)
            trust = (misfit + misfit.median() + 1e-12).rsqrt()
            seen = (mixtures @ maps.flatten(1, 2) * trust).flatten(1).double()
            mix = solve_positive(seen @ seen.T, seen @ (z * trust).flatten().double())
            W = torch.einsum("s,sijk->ijk", mix.to(z), maps)[None]
            trial = replace(known, W=W, energies=algorithms.node_energies(W, A, B))
        if head.score(z, nodes, residuals, overshoot).median() < self.min_score:
            raise InputError(
                "adapt: most of the images do not look like the part in any mix of the known styles"
            )
        both = replace(
            known,
            W=torch.cat([known.W, trial.W]),
            energies=torch.cat([known.energies, trial.energies]),
        )
        return replace(head, lattice=both)
