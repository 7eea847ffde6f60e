"""The density of one level's features, given the pose (Pösl, section 2.2)."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from posetorch.bases.directions import Basis
from posetorch.bases.regression import ridge
from posetorch.core.linalg import principal_axes
from posetorch.core.records import Record


@dataclass
class Gaussian(Record):
    """A normal density over M cells of C planes.

    Attributes:
        coefficients: (L, C, M) the mean's, in the basis that the design came from.
        variance: (C, M) of each cell, given its left neighbour.
        left: (M,) int64, each cell's left neighbour, if rows are dependent.
        carry: (C, M) how much of that neighbour's residual the cell repeats.
        factors: (rank, C M) what whitened residuals share; removing their part along
            these, r - r F^T F, leaves the independent noise.
        swell: (L, C, M) the logarithm of a gain on the variance, if it varies.
    """

    coefficients: Tensor
    variance: Tensor
    left: Tensor | None = None
    carry: Tensor | None = None
    factors: Tensor | None = None
    swell: Tensor | None = None

    def mean(self, design: Tensor) -> Tensor:
        """(..., C, M) at the basis values `design` (..., L)."""
        return _combine(design, self.coefficients)

    def spread(self, design: Tensor) -> Tensor:
        """The variance, (C, M) or (..., C, M)."""
        if self.swell is None:
            return self.variance
        return self.variance * _combine(design, self.swell).clamp(-3, 3).exp()

    def only(self, planes: list[int]) -> "Gaussian":
        """The density of some planes, with the others held at their mean."""
        factors = self.factors
        if factors is not None:
            factors = factors.unflatten(1, self.variance.shape)[:, planes].flatten(1)
        carry, swell = (t if t is None else t[..., planes, :] for t in (self.carry, self.swell))
        coefficients, variance = self.coefficients[:, planes], self.variance[planes]
        return Gaussian(coefficients, variance, self.left, carry, factors, swell)

    def decorrelate(self, residuals: Tensor) -> Tensor:
        """`residuals` (..., C, M) less what each left neighbour predicts."""
        if self.left is None or self.carry is None:
            return residuals
        return residuals - self.carry * residuals[..., self.left]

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
        counted: (C, 1) 0 for each plane to leave out of the factors.
    """
    coefficients, residuals = regress(design, features, penalty)
    residuals = residuals if slip is None else residuals - slip
    model = Gaussian(coefficients, residuals.new_empty(0))
    if left is not None:
        beside = residuals[..., left]
        carry = (residuals * beside).mean(dim=0) / (beside.square().mean(dim=0) + floor)
        starts = left == torch.arange(len(left), device=left.device)
        model.left, model.carry = left, carry.masked_fill(starts, 0)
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
        # The logarithm of a squared normal variable is 1.27 too low on average.
        ratio = ((residuals.square() + floor) / model.variance).log()
        ratio = ratio + 1.27 * (1 - floor / model.variance)
        penalty = float(design.square().sum()) / design.shape[1] * 0.03
        model.swell, _ = regress(design, ratio, penalty)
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


@dataclass
class Level(Record):
    """The model at one cell size.

    Attributes:
        cell: The grid's spacing, in the training views' pixels.
        grid: (2, M) the cells, from the object's origin at roll 0.
        ring: (2, R) places just outside the object, which show its background.
        density: Of the features; with `cover`, of the object's share of them.
        cover: (L, 1, M) the share of each cell that the object covers.
        relief: (L, 1, M) mm from the pivot to the surface, times the cover.
    """

    cell: float
    grid: Tensor
    ring: Tensor
    basis: Basis
    density: Gaussian
    cover: Tensor | None
    relief: Tensor | None

    @cached_property
    def places(self) -> Tensor:
        """(2, M + R) the grid, then the ring."""
        with torch.inference_mode(False):  # So that gradients can pass through it.
            return torch.cat([self.grid, self.ring], dim=1)

    @cached_property
    def square(self) -> tuple[Tensor, Tensor]:
        """For each pixel (side, side) of a picture, the nearest cell and whether it is one."""
        cells = (self.grid - self.grid.amin(dim=1, keepdim=True)).T / self.cell
        side = 4 * (round(float(cells.max())) // 4 + 1)
        steps = torch.arange(side).to(cells)
        away, nearest = torch.cdist(torch.cartesian_prod(steps, steps).flip(1), cells).min(dim=1)
        return nearest.view(side, side), (away < 0.5).view(side, side).to(cells)

    def covered(self, design: Tensor) -> Tensor:
        """(..., 1, M) `cover` at `design` (..., L), unclamped so that it is linear."""
        assert self.cover is not None
        return _combine(design, self.cover)
