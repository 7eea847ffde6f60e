"""Bases of the viewing direction: polynomials for a narrow range, kernels for any."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.bases.regression import ridge, spread_out
from posetorch.core.constants import like
from posetorch.core.errors import InputError
from posetorch.core.records import Record

_RADIAN = math.pi / 180
_SLIGHT = 1e-7  # A bump under this adds no more than rounding does.
_NEGLIGIBLE = 1e-13  # Far bumps become 0, since a CPU is slow on denormal numbers.


def direction(tilt: Tensor) -> Tensor:
    """The camera's z axis (..., 3) in the object's frame, at (pitch, yaw) (..., 2).

    It is (-cos pitch sin yaw, sin pitch, cos pitch cos yaw), as products of two sines.
    """
    rates = like(tilt, (_RADIAN, -_RADIAN), (_RADIAN, 0), (_RADIAN, _RADIAN))
    phases = like(tilt, (math.pi / 2, 0), (0, math.pi / 2), (math.pi / 2, math.pi / 2))
    return phases.addcmul(rates, tilt[..., None, :]).sin().prod(dim=-1)


@dataclass
class Polynomial(Record, kind="basis.polynomial"):
    """The first L monomials of (pitch, yaw) by degree; 21 reach degree 5.

    Attributes:
        middle, reach: (2,) the angles are first taken to -1..1 by these.
        powers: (L, 2).
    """

    middle: Tensor
    reach: Tensor
    powers: Tensor

    @classmethod
    def over(cls, tilts: Tensor, L: int) -> "Polynomial":
        """The basis for training views at `tilts` (n, 2)."""
        low, high = tilts.aminmax(dim=0)
        varies = (high > low).tolist()
        powers = [
            (degree - k, k)
            for degree in range(L)
            for k in range(degree + 1)
            if (varies[0] or k == degree) and (varies[1] or k == 0)
        ][:L]
        if (distinct := len(tilts.round(decimals=3).unique(dim=0))) < len(powers):
            raise InputError(
                f"too few views for the basis: L = {L} needs at least that many different"
                f" tilts, and the views have {distinct}"
            )
        reach = ((high - low) / 2).clamp_min(1)
        return cls((low + high) / 2, reach, tilts.new_tensor(powers))

    def __call__(self, tilt: Tensor, chart: Tensor | None = None) -> Tensor:
        """(..., L) at `tilt` (..., 2)."""
        terms = ((tilt - self.middle) / self.reach)[..., None, :] ** self.powers
        return terms[..., 0] * terms[..., 1]

    def active(self) -> int:
        """How many of the functions matter at any one tilt."""
        return len(self.powers)


@dataclass
class Kernels(Record, kind="basis.kernels"):
    """Gaussian bumps on the sphere, scaled to sum to 1 within each chart.

    Attributes:
        centres: (L, 3) unit vectors, divided by the squared width in radians.
        charts: (L,) int64.
    """

    centres: Tensor
    charts: Tensor

    def __call__(self, tilt: Tensor, chart: Tensor | None = None) -> Tensor:
        """(..., L) at `tilt` (..., 2), in its `chart` (...) if there are several."""
        nearness = direction(tilt) @ self.centres.T
        if chart is not None:
            nearness = nearness.masked_fill_(chart[..., None] != self.charts, -torch.inf)
        bumps = nearness.softmax(dim=-1)
        return functional.hardshrink(bumps, _NEGLIGIBLE) if bumps.is_cpu else bumps

    def active(self) -> int:
        """How many of the bumps matter at any one tilt."""
        centres, charts = self.centres.cpu(), self.charts.cpu()
        nearness = functional.normalize(centres, dim=1) @ centres.T
        bumps = nearness.masked_fill_(charts[:, None] != charts, -torch.inf).softmax(dim=1)
        return int((bumps > _SLIGHT).sum(dim=1).max())


Basis = Polynomial | Kernels


def spaced(tilts: Tensor, charts: Tensor, spacing: float, most: int) -> Tensor:
    """Rows that leave none of `tilts` (n, 2) over `spacing` degrees away in its chart."""
    points = torch.cat([direction(tilts), 4.0 * charts[:, None]], dim=1)
    return spread_out(points, most, spacing * _RADIAN)


def tune_kernels(
    tilts: Tensor, charts: Tensor, values: Tensor, spacing: float, most: int, exact: bool
) -> tuple[Kernels, float]:
    """The kernels and the ridge penalty that predict held-out `values` (n, K) best.

    Unless the `tilts` are `exact`, a heavy penalty is tried too, which averages their errors.
    """
    rows = spaced(tilts, charts, spacing, most)
    centres = direction(tilts[rows])
    apart = torch.cdist(centres, centres).fill_diagonal_(2)
    apart = apart.where(charts[rows, None] == charts[rows], 2)
    usual = float(apart.amin(dim=1).median())
    centred = values - values.mean(dim=0)
    trials = []
    for width in (0.7, 1.0, 1.5):
        basis = Kernels(centres / (width * usual) ** 2, charts[rows])
        design = basis(tilts, charts)
        for share in (3e-4, 1e-2) if exact else (3e-4, 1e-2, 0.1):
            penalty = share * float(design.square().sum()) / len(rows)
            error = ridge(design, centred, penalty)[1].norm(dim=1).mean()
            trials.append((float(error), basis, penalty))
    return min(trials, key=lambda trial: trial[0])[1:]
