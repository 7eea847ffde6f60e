"""The objective of laying a model over a frame: robust least squares on a grid of cells."""

from collections.abc import Sequence

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.search.levenberg import Linearization


def _offsets(nudges: tuple[float, ...], order: tuple[int, ...]) -> Tensor:
    return torch.tensor((0, *nudges), dtype=torch.float64).diag()[[0, *(1 + i for i in order)], 1:]


def nudged(x: Tensor, nudges: Sequence[float], order: Sequence[int]) -> Tensor:
    """(..., 1 + d, d): `x` (..., d), then `x` with each coordinate in that `order` nudged."""
    return x[..., None, :] + constants.constant(x, _offsets, tuple(nudges), tuple(order))


def differences(nudges: tuple[float, ...], order: tuple[int, ...]) -> Tensor:
    """(1 + d, 1 + d) from values at the `nudged` points to the first, and its d slopes.

    A coordinate whose nudge is 0 has no slope.
    """
    matrix = torch.zeros(1 + len(nudges), 1 + len(order), dtype=torch.float64)
    matrix[0, 0] = 1
    for point, coordinate in enumerate(order, 1):
        if nudge := nudges[coordinate]:
            matrix[1 + coordinate, point], matrix[1 + coordinate, 0] = 1 / nudge, -1 / nudge
    return matrix


def excess(residuals: Tensor, tail: float) -> Tensor:
    """(..., 1, M) one over Cauchy's weight of each cell of `residuals` (..., C, M).

    It is 2 where their squares sum to `tail`.
    """
    squares = (residuals * residuals).sum(dim=-2, keepdim=True)
    return constants.like(squares, 1.0).add(squares, alpha=1 / tail)


def cell_costs(residuals: Tensor, tail: float | None) -> tuple[Tensor, Tensor | None]:
    """Each cell's cost (..., 1, M), and its `excess`; a normal density's if `tail` is None."""
    if tail is None:
        return residuals.square().sum(dim=-2, keepdim=True) / 2, None
    doubt = excess(residuals, tail)
    return torch.xlogy(constants.like(doubt, tail / 2), doubt), doubt


def linearize(rows: Tensor, tail: float | None, weights: Tensor | None = None) -> Linearization:
    """The sum of the `cell_costs`, and its normal equations by reweighted least squares.

    Args:
        rows: (..., 1 + d, C, M) residuals in standard deviations, then their slopes.
        weights: (..., 1, 1, M) how much each cell counts.
    """
    if tail is None and weights is None:  # The cost is then among the products.
        products = rows.flatten(-2) @ rows.flatten(-2).mT
        return Linearization(products[..., 0, 0] / 2, products[..., 1:, :])
    costs, doubt = cell_costs(rows[..., :1, :, :], tail)
    slopes = rows[..., 1:, :, :]
    if doubt is not None:
        slopes = slopes / doubt
    if weights is not None:
        costs, slopes = costs * weights, slopes * weights
    return Linearization(costs.sum(dim=(-3, -2, -1)), slopes.flatten(-2) @ rows.flatten(-2).mT)
