"""Bases of the viewing direction: polynomials for a narrow range, kernels for any."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from posetorch.bases.regression import ridge, spread_out
from posetorch.core.constants import constant
from posetorch.core.errors import InputError
from posetorch.core.records import Record

_RADIAN = math.pi / 180


def _factors() -> Tensor:
    """(3, 3, 3, 2): the size, rate and phase of the two sines that make each entry below."""
    sin, cos, one = (1, _RADIAN, 0), (1, _RADIAN, math.pi / 2), (1, 0, math.pi / 2)
    minus_sin = (-1, _RADIAN, 0)
    factors = torch.tensor([[cos, minus_sin], [sin, one], [cos, cos]], dtype=torch.float64)
    rows = factors.repeat(3, 1, 1, 1)
    for angle in range(2):
        size, rate, phase = rows[1 + angle, :, angle].unbind(-1)
        size *= rate
        phase += math.pi / 2
    return rows.movedim(-1, 0)


def _with_slopes(tilt: Tensor) -> Tensor:
    """(..., 3, 3) the `direction`, and its slopes per degree of pitch and of yaw."""
    size, rate, phase = constant(tilt, _factors)
    return (phase.addcmul(rate, tilt[..., None, None, :]).sin() * size).prod(dim=-1)


def direction(tilt: Tensor) -> Tensor:
    """The camera's z axis (..., 3) in the object's frame, at (pitch, yaw) (..., 2)."""
    return _with_slopes(tilt)[..., 0, :]


@dataclass
class Polynomial(Record):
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

    def __call__(self, tilt: Tensor, chart: Tensor, slopes: bool = False) -> Tensor:
        """(..., 1, L) values, or (..., 3, L) with their slopes per degree."""
        unit = ((tilt - self.middle) / self.reach)[..., None, :]
        terms = unit**self.powers
        rows = [terms[..., 0] * terms[..., 1]]
        if slopes:
            rises = self.powers * unit ** (self.powers - 1).clamp_min(0) / self.reach
            rows += [rises[..., 0] * terms[..., 1], rises[..., 1] * terms[..., 0]]
        return torch.stack(rows, dim=-2)


@dataclass
class Kernels(Record):
    """Gaussian bumps on the sphere, scaled to sum to 1 within each chart.

    Attributes:
        centres: (L, 3) unit vectors, divided by the squared width in radians.
        charts: (L,) int64.
    """

    centres: Tensor
    charts: Tensor

    def __call__(self, tilt: Tensor, chart: Tensor, slopes: bool = False) -> Tensor:
        """(..., 1, L) values, or (..., 3, L) with their slopes per degree."""
        products = _with_slopes(tilt).narrow(-2, 0, 3 if slopes else 1) @ self.centres.T
        nearness, rises = products.tensor_split([1], dim=-2)
        nearness = nearness.masked_fill(chart[..., None, None] != self.charts, -1e9)
        # The floor keeps far bumps out of the denormal range, which is slow.
        values = nearness.log_softmax(dim=-1).clamp_min(-30).exp()
        if not slopes:
            return values
        return torch.cat([values, values * (rises - rises @ values.mT)], dim=-2)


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
        design = basis(tilts, charts)[:, 0]
        for share in (3e-4, 1e-2) if exact else (3e-4, 1e-2, 0.1):
            penalty = share * float(design.square().sum()) / len(rows)
            error = ridge(design, centred, penalty)[1].norm(dim=1).mean()
            trials.append((float(error), basis, penalty))
    return min(trials, key=lambda trial: trial[0])[1:]
