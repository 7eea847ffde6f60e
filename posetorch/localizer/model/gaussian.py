"""The density of one level's features, given the pose (Pösl, section 2.2)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from posetorch.bases.regression import ridge
from posetorch.core.linalg import principal_axes
from posetorch.core.records import Record

_MOST_LOG_GAIN = 3.0  # Few views stand behind a varying variance, so it stays within 20 times.
_LOG_SQUARE_BIAS = 1.27  # The logarithm of a squared normal variable is this low on average.
_VARIANCE_PENALTY = 0.03  # Of the design's mean energy: squares are far noisier than means.


@dataclass
class Gaussian(Record, kind="gaussian"):
    """A normal density over M cells of C planes.

    Attributes:
        coefficients: (L, C, M) the mean's, in the basis that the design came from.
        variance: (C, M) of each cell, given its left neighbour.
        left: (M,) int64, each cell's left neighbour, if rows are dependent.
        autoregression: (C, M) how much of that neighbour's residual the cell repeats.
        factors: (rank, C M) what whitened residuals share; removing their part along
            these, r - r F^T F, leaves the independent noise.
        log_variance: (L, C, M) the logarithm of a gain on the variance, if it varies.
    """

    coefficients: Tensor
    variance: Tensor
    left: Tensor | None = None
    autoregression: Tensor | None = None
    factors: Tensor | None = None
    log_variance: Tensor | None = None

    def mean(self, design: Tensor) -> Tensor:
        """(..., C, M) at the basis values `design` (..., L)."""
        return _combine(design, self.coefficients)

    def log_gain(self, design: Tensor) -> Tensor | None:
        """(..., C, M) the logarithm of the gain on the variance, if that varies."""
        if self.log_variance is None:
            return None
        return _combine(design, self.log_variance).clamp(-_MOST_LOG_GAIN, _MOST_LOG_GAIN)

    def spread(self, design: Tensor) -> Tensor:
        """The variance, (C, M) or (..., C, M)."""
        log_gain = self.log_gain(design)
        return self.variance if log_gain is None else self.variance * log_gain.exp()

    def root(self, power: float = 1.0) -> tuple[Tensor | None, float]:
        """G such that I - G^T G is the square root of I - F^T F; and the latter's log determinant.

        A `power` over 1 is that of I - F^T F, and widens the density along each factor.
        """
        if self.factors is None:
            return None, 0.0
        factors = self.factors.cpu().double()
        shares, axes = torch.linalg.eigh(factors @ factors.T)
        shares = shares.clamp(1e-12, 1 - 1e-12)
        left = (1 - shares) ** power
        root = ((1 - left.sqrt()) / shares).sqrt()[:, None] * axes.T @ factors
        return root.to(self.factors), float(left.log().sum())

    def only(self, planes: list[int]) -> "Gaussian":
        """The density of some planes, with the others held at their mean."""
        if len(planes) == len(self.variance):
            return self
        factors = self.factors
        if factors is not None:
            factors = factors.unflatten(1, self.variance.shape)[:, planes].flatten(1)
        autoregression, log_variance = (
            t if t is None else t[..., planes, :] for t in (self.autoregression, self.log_variance)
        )
        coefficients, variance = self.coefficients[:, planes], self.variance[planes]
        return Gaussian(coefficients, variance, self.left, autoregression, factors, log_variance)

    def decorrelate(self, residuals: Tensor) -> Tensor:
        """`residuals` (..., C, M) less what each left neighbour predicts."""
        if self.left is None or self.autoregression is None:
            return residuals
        return residuals - self.autoregression * residuals[..., self.left]

    def shared(self, whitened: Tensor) -> Tensor:
        """The part of `whitened` residuals (..., C, M) that the factors explain."""
        assert self.factors is not None
        loads = whitened.flatten(-2) @ self.factors.T
        return (loads @ self.factors).view(whitened.shape)


def _combine(design: Tensor, coefficients: Tensor) -> Tensor:
    return (design @ coefficients.flatten(1)).unflatten(-1, coefficients.shape[1:])


def regress(design: Tensor, values: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """Coefficients (L, ...) and held-out residuals for `values` (n, ...).

    The penalty draws them towards the values' mean, which the basis must be able to
    represent.
    """
    mean = values.mean(dim=0)
    fitted, residuals = ridge(design.double(), (values - mean).flatten(1), penalty)
    one, _ = ridge(design.double(), design.new_ones(len(design), 1).double(), 1e-9)
    coefficients = fitted.to(values) + one.to(values) * mean.flatten()
    return coefficients.unflatten(1, mean.shape), residuals.view(values.shape)


def fit_gaussian(
    design: Tensor,
    features: Tensor,
    *,
    penalty: float = 1e-9,
    left: Tensor | None = None,
    rank: int = 0,
    varying: bool = False,
    floor: float = 1e-6,
    slip: Tensor | None = None,
    counted: Tensor | float = 1.0,
) -> Gaussian:
    """Estimate the density in closed form, with its covariance from held-out residuals.

    Args:
        design: (n, L) the basis functions at each training view; they must span 1.
        features: (n, C, M).
        left: (M,) each cell's left neighbour, or itself at the start of a row. Given
            this, the inverse covariance is tridiagonal.
        rank: How many factors the cells share.
        varying: Let the variance depend on the pose too.
        floor: Added to every variance.
        slip: (n, C, M) a part of the residuals that the caller accounts for.
        counted: (C, 1) how much each plane counts in the factors, from 0 to 1.
    """
    coefficients, residuals = regress(design, features, penalty)
    residuals = residuals if slip is None else residuals - slip
    model = Gaussian(coefficients, residuals.new_empty(0))
    if left is not None:
        beside = residuals[..., left]
        autoregression = (residuals * beside).mean(dim=0) / (beside.square().mean(dim=0) + floor)
        starts = left == torch.arange(len(left), device=left.device)
        model.left, model.autoregression = left, autoregression.masked_fill(starts, 0)
        residuals = model.decorrelate(residuals)
    model.variance = residuals.square().mean(dim=0) + floor
    rank = min(rank, len(residuals) // 4, residuals[0].numel() // 4)
    if rank:
        for most in (256, 1024):  # The factors, then the noise that they leave, and again.
            rows = residuals[:: 1 + len(residuals) // (most + 4 * rank)]
            scale = model.variance.sqrt()
            singular, axes = principal_axes((rows * counted / scale).flatten(1), rank)
            energy = singular.square() / len(rows)
            model.factors = (axes * (energy / (energy + 1)).sqrt()).T
            rest = residuals - model.shared(residuals / scale) * scale
            model.variance = rest.square().mean(dim=0) + floor
        residuals = rest
    if varying:
        ratio = ((residuals.square() + floor) / model.variance).log()
        ratio = ratio + _LOG_SQUARE_BIAS * (1 - floor / model.variance)
        penalty = float(design.square().sum()) / design.shape[1] * _VARIANCE_PENALTY
        model.log_variance, _ = regress(design, ratio, penalty)
    return model


def gaussian_log_density(model: Gaussian, design: Tensor, features: Tensor) -> Tensor:
    """log N(features (..., C, M) | mean, covariance) at the basis values (..., L)."""
    variance = model.spread(design)
    whitened = model.decorrelate(features - model.mean(design)) * variance.rsqrt()
    squares = whitened.square() + (2 * torch.pi * variance).log()
    if model.factors is None:
        return -squares.sum(dim=(-2, -1)) / 2
    squares = squares - whitened * model.shared(whitened)
    volume = (-model.factors.square().sum(dim=1)).log1p().sum()
    return (volume - squares.sum(dim=(-2, -1))) / 2
