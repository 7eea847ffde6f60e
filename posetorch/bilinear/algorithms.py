"""The tensor algorithms of Ou, Liu and Su, and Tenenbaum and Freeman's asymmetric fit.

Factors are stored one per row: our A and B are the transposes of the paper's.
"""

import torch
from torch import Tensor

from posetorch.core.errors import InputError, positive, whole
from posetorch.core.linalg import principal_axes, solve_positive


def fit_bilinear(Z: Tensor, I: int, J: int, *, steps: int = 100) -> tuple[Tensor, Tensor, Tensor]:
    """Algorithm I: minimise eq. 5 by alternating SVDs.

    Args:
        Z: (..., Tp, Ty, K) observations on a grid of pitches and yaws.
        I, J: The lengths of the pitch and yaw factors.
        steps: The most alternations; it stops once eq. 5 no longer falls.

    Returns:
        W (..., I, J, K), A (..., Tp, I) and B (..., Ty, J). A and B have orthonormal
        columns, the most important first, and Z[p, y] is near A[p] W B[y].
    """
    if Z.ndim < 3:
        raise InputError(f"Z: expected (..., Tp, Ty, K), got {tuple(Z.shape)}")
    Tp, Ty, K = Z.shape[-3:]
    whole("I", I, 1, min(Tp, J * K if J > 0 else Tp))
    whole("J", J, 1, min(Ty, I * K))
    data = Z.double()
    total = data.square().sum(dim=(-3, -2, -1))
    _, B = principal_axes(data.mT.flatten(-3, -2), J)  # Step 1.
    error = total
    for _ in range(whole("steps", steps)):
        by_pitch = B.mT[..., None, :, :] @ data  # (..., Tp, J, K)
        _, A = principal_axes(by_pitch.flatten(-2).mT, I)  # Step 2.
        by_yaw = (A.mT @ data.flatten(-2)).unflatten(-1, (Ty, K))  # (..., I, Ty, K)
        singular, B = principal_axes(by_yaw.mT.flatten(-3, -2), J)  # Step 3.
        before, error = error, total - singular.square().sum(dim=-1)
        if (before - error <= 1e-7 * error + 1e-14 * total).all():  # Step 4.
            break
    W = B.mT[..., None, :, :] @ by_yaw  # Step 5, whose Y is Z.
    return W.to(Z.dtype), A.to(Z.dtype), B.to(Z.dtype)


def infer_factors(W: Tensor, B: Tensor, z: Tensor, *, steps: int = 100) -> tuple[Tensor, Tensor]:
    """Algorithm II: the factors of new observations, by alternating least squares.

    The printed pseudo-inverses are replaced by their normal equations, which come
    from the Gram tensor of W and one product W z, and so do not grow with K.

    Args:
        W: (I, J, K).
        B: (Ty, J), whose mean is the start.
        z: (n, K).
        steps: The most alternations. Each observation stops when it has converged.

    Returns:
        a (n, I) and b (n, J), defined up to (c a, b / c); see `pin_scale`.
    """
    if W.ndim != 3 or B.shape[1:] != W.shape[1:2] or z.shape[1:] != W.shape[2:]:
        shapes = ", ".join(str(tuple(part.shape)) for part in (W, B, z))
        raise InputError(f"expected W (I, J, K), B (Ty, J) and z (n, K), got {shapes}")
    I, J, _ = W.shape
    gram = torch.einsum("ijk,lmk->iljm", W.double(), W.double())
    gram = gram.reshape(I * I, J * J).to(z.dtype)
    loads = (z @ W.flatten(0, 1).T).unflatten(1, (I, J))
    tolerance = torch.finfo(z.dtype).eps ** 0.75

    def half_step(other: Tensor, gram: Tensor, loads: Tensor) -> Tensor:
        outer = (other[:, :, None] * other[:, None]).flatten(1)
        normal = (outer @ gram).unflatten(1, (loads.shape[1], -1))
        return solve_positive(normal, (loads * other[:, None]).sum(dim=2))

    a, b = z.new_zeros(len(z), I), B.mean(dim=0).repeat(len(z), 1)  # Step 1.
    active = torch.arange(len(z), device=z.device)
    for _ in range(whole("steps", steps)):
        old, held = b[active], loads[active]
        a[active] = new_a = half_step(old, gram.T, held)  # Step 2.
        b[active] = new_b = half_step(new_a, gram, held.mT)  # Step 3.
        active = active[(new_b - old).norm(dim=1) > tolerance * old.norm(dim=1)]
        if not len(active):  # Step 4.
            break
    return a, b


def pin_scale(a: Tensor, b: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """Choose c in (c a, b / c) so that b starts as the training factors B do.

    The paper leaves c open, and its distances depend on it.
    """
    c = b[..., :1] / B[:, 0].mean()
    return a * c, (b / c).nan_to_num(0, 0, 0)


def identify(query: Tensor, factors: Tensor, beta: float | str = "plain") -> tuple[Tensor, Tensor]:
    """The nearest training factor, by eq. 9-10 ("plain") or by eq. 11-13.

    Args:
        query: (..., L) from `infer_factors`, with its scale pinned.
        factors: (T, L), A or B.
        beta: The gain on the first two elements.

    Returns:
        The distance (...) and the int64 row of `factors` (...).
    """
    if factors.ndim != 2 or query.shape[-1:] != factors.shape[1:]:
        raise InputError(
            f"expected (..., L) and (T, L), got {tuple(query.shape)} and {tuple(factors.shape)}"
        )
    offsets = query[..., None, :] - factors
    if beta != "plain":
        L = factors.shape[1]
        u = torch.arange(L, 0, -1, dtype=query.dtype, device=query.device)
        u[:2] = positive("beta", beta) * L
        offsets = offsets * u
    distance, row = offsets.norm(dim=-1).min(dim=-1)
    return distance, row


def fit_asymmetric(Z: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Tenenbaum and Freeman's asymmetric model, by one SVD.

    Args:
        Z: (..., S, T, K): T contents, each seen in S styles.
        rank: The length of a content vector.

    Returns:
        A linear map per style (..., S, rank, K), and the contents (..., T, rank).
        Z[s] is near contents @ maps[s].
    """
    if Z.ndim < 3:
        raise InputError(f"Z: expected (..., S, T, K), got {tuple(Z.shape)}")
    _, contents = principal_axes(Z.mT.flatten(-3, -2), rank)
    return contents.mT[..., None, :, :] @ Z, contents


def infer_asymmetric(maps: Tensor, contents: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """The known style (n,) and content (n,) that explain each of z (n, K) best."""
    W, A = maps[:, None], maps.new_ones(1, 1)
    style, _, content = nearest_node(loads_of(W, z), A, contents, node_energies(W, A, contents))
    return style, content


def loads_of(W: Tensor, z: Tensor) -> Tensor:
    """The products (n, S, I, J) of z (n, K) with the basis images W (S, I, J, K)."""
    return (z @ W.flatten(0, 2).T).unflatten(1, W.shape[:3])


def compose(W: Tensor, A: Tensor, B: Tensor) -> Tensor:
    """Eq. 4 on a whole grid: (..., Tp, Ty, K) from W (..., I, J, K), A and B."""
    return (A @ (B @ W).flatten(-2)).unflatten(-1, (len(B), -1))


def node_energies(W: Tensor, A: Tensor, B: Tensor) -> Tensor:
    """Half the squared length (S, Tp, Ty) of each observation that the model makes."""
    return compose(W, A, B).square().sum(dim=-1) / 2


def nearest_node(
    loads: Tensor, A: Tensor, B: Tensor, energies: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The style, row of A and row of B, each (n,), nearest to each observation.

    The distances to all nodes follow from the `loads` by two small products.
    """
    Tp = energies.shape[1]
    costs = (A @ loads @ -B.T).add_(energies).flatten(1, 2)
    # The best row first: a CPU finds the least value far faster than its place.
    row = costs.amin(dim=2).argmin(dim=1)
    column = costs.take_along_dim(row[:, None, None], dim=1)[:, 0].argmin(dim=1)
    return row // Tp, row % Tp, column
