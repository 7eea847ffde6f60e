"""The decompositions and solves that the estimators share."""

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.core.errors import InputError


def principal_axes(matrix: Tensor, rank: int | None = None) -> tuple[Tensor, Tensor]:
    """The leading part of the SVD `matrix = U diag(S) V^T`.

    It is computed in float64 from the smaller Gram matrix, which is many times
    quicker than LAPACK's SVD on the long, thin matrices that we have.

    Args:
        matrix: (..., m, n).
        rank: How many to keep; by default min(m, n).

    Returns:
        S (..., rank), falling, and V (..., n, rank), orthonormal. The sign of each
        column is fixed, so that devices agree.
    """
    rows, columns = matrix.shape[-2:]
    rank = min(rows, columns) if rank is None else rank
    if not 1 <= rank <= min(rows, columns):
        raise InputError(f"a {rows} x {columns} matrix has no rank {rank}")
    wide = matrix.double()
    gram = wide.mT @ wide if columns <= rows else wide @ wide.mT
    energy, vectors = (part.flip(-1)[..., :rank] for part in torch.linalg.eigh(gram))
    if columns > rows:
        vectors = torch.linalg.qr(wide.mT @ vectors).Q
    # Weights that grow along the column break the tie in a mirror-symmetric one.
    ramp = torch.linspace(1, 2, columns, dtype=wide.dtype, device=wide.device)
    lean = (vectors**3 * ramp[:, None]).sum(dim=-2, keepdim=True)
    vectors = vectors.where(lean >= 0, -vectors)
    return energy.clamp_min(0).sqrt().to(matrix.dtype), vectors.to(matrix.dtype)


def ridged(matrix: Tensor, damping: Tensor, held: Tensor | None = None) -> Tensor:
    """Positive semi-definite matrices (..., d, d), made safe to solve with.

    A ridge at the level of underflow keeps a singular system finite, so that one degenerate
    sample spares the rest.

    Args:
        damping: (..., 1) the share of itself that the diagonal is raised by.
        held: (..., d) bool, the unknowns that are to come out as 0.
    """
    precision = torch.finfo(matrix.dtype)
    ridge = constants.like(matrix, precision.tiny**0.5)
    if held is not None:
        ridge = constants.like(matrix, precision.max**0.5).where(held, ridge)
    rise = ridge.addcmul(matrix.diagonal(dim1=-2, dim2=-1), damping)
    return matrix.addcmul(constants.constant(matrix, torch.eye, matrix.shape[-1]), rise[..., None])


def solve_positive(matrix: Tensor, vector: Tensor) -> Tensor:
    """Solve (..., d, d) x = (..., d) for positive semi-definite matrices, without waiting."""
    rounding = constants.like(matrix, 4 * torch.finfo(matrix.dtype).eps)
    return (
        torch.linalg.solve_ex(ridged(matrix, rounding), vector[..., None])
        .result[..., 0]
        .nan_to_num()
    )
