"""From labelled feature vectors to the grid Z that Algorithm I takes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from posetorch.bases.process import fit_process, tune_kernel
from posetorch.core.errors import InputError
from posetorch.core.linalg import principal_axes
from posetorch.geometry.spans import Span

_SHRINKAGE = 0.3  # Of the residuals' mean eigenvalue.
_MAX_RANK = 64
_NUISANCE = 1.0  # The most that one weighs, in usual errors; more costs dense views accuracy.
_REACH = 0.7  # Of the views' mean spacing: the two nearest views then outweigh all the others.


@dataclass
class Samples:
    """One style's views, with those at the same pose averaged.

    Attributes:
        poses: (n, d), distinct and sorted.
        values: (n, K).
        scatter: (m, K) how the repeated views differ from their mean.
    """

    poses: Tensor
    values: Tensor
    scatter: Tensor

    @classmethod
    def of(cls, poses: Tensor, z: Tensor) -> "Samples":
        """Merge the repeats among `poses` (N, d) and z (N, K)."""
        distinct, group, counts = poses.unique(dim=0, return_inverse=True, return_counts=True)
        values = z.new_zeros(len(distinct), z.shape[1]).index_add_(0, group, z)
        values = values / counts[:, None]
        return cls(distinct, values, (z - values[group])[counts[group] > 1])


def given_grid(samples: Samples) -> tuple[list[Tensor], Tensor]:
    """Each column's values, and Z (Tp, Ty, K), of views that fill a grid."""
    values = [column.unique() for column in samples.poses.T]
    counts = [len(column) for column in values]
    if math.prod(counts) != len(samples.poses):
        raise InputError(
            f"smooth=False, as in the paper, needs a view at every node of a grid: the"
            f" labels span {' x '.join(map(str, counts))} nodes, and {len(samples.poses)}"
            " have one. The default Bilinear() takes scattered views"
        )
    return values, samples.values.reshape(-1, counts[-1], samples.values.shape[1])


def lattice_values(spans: list[Span], poses: Tensor) -> list[Tensor]:
    """Nodes some times denser than the `poses` (n, d), so that one linear step serves."""
    if len(spans) == 1:
        return [spans[0].nodes(720).to(poses)]
    counts = [min(3 * len(column.unique()), 4 * math.isqrt(len(poses)), 192) for column in poses.T]
    return [
        span.nodes(max(count, 144 if span.periodic else 48)).to(poses)
        for span, count in zip(spans, counts, strict=True)
    ]


def interpolate(
    spans: list[Span], styles: list[Samples], values: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """Z (S, Tp, Ty, K) at the nodes, and the errors (m, K) to expect of it."""
    largest = max(styles, key=lambda samples: len(samples.poses))
    kernel = tune_kernel(spans, largest.poses, largest.values)
    processes = [fit_process(kernel, s.poses, s.values) for s in styles]
    Z = torch.stack([process.on_grid(values) for process in processes])
    errors = [process.residuals for process in processes] + [s.scatter for s in styles]
    return Z, torch.cat(errors)


def drift_of(nuisances: Iterable[Tensor], errors: Tensor) -> Tensor:
    """The rows of all `nuisances`, each (n, K), none much larger than the `errors` (m, K)."""
    most = _NUISANCE * errors.norm(dim=1).median()
    return torch.cat(
        [
            rows * (most / rows.norm(dim=1).median().clamp_min(1e-12)).clamp_max(1)
            for rows in nuisances
        ]
    )


def whitening(errors: Tensor, drift: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A metric that evens out the `errors` (m, K).

    Each row counts by its direction alone, so that a few wide gaps between views do
    not decide the metric. `drift` (m', K) holds more directions to discount, at
    their own size.

    Returns:
        The (K, K) whitening matrix, and each error's squared length (m,) as it
        would be had that error not helped to make the matrix.
    """
    count, K = errors.shape
    lengths = errors.norm(dim=1, keepdim=True)
    usual = lengths.median().clamp_min(1e-9)
    rows = errors / lengths.clamp_min(usual / 100) / math.sqrt(count)
    if drift is not None:
        rows = torch.cat([rows, drift / usual / math.sqrt(len(drift))])
    rows = rows * math.sqrt(K / _SHRINKAGE)
    singular, axes = principal_axes(rows)
    whiten = (axes * ((1 + singular.square()).rsqrt() - 1)) @ axes.T
    whiten.diagonal().add_(1)
    leverage = (rows[:count] @ whiten).square().sum(dim=1)
    whiten = whiten / usual
    return whiten, (errors @ whiten).square().sum(dim=1) / (1 - leverage)


def local_misfits(
    spans: list[Span], styles: list[Samples], values: list[Tensor], misfits: Tensor
) -> Tensor:
    """(Tp, Ty) the misfit to expect at each node: that of the held-out views around it.

    `misfits` (m,) are those of `interpolate`'s errors, which end with the repeated views'.
    """
    poses = torch.cat([samples.poses for samples in styles])
    held_out, repeated = misfits[: len(poses)], misfits[len(poses) :]
    per_axis = (len(poses) / len(styles)) ** (1 / len(spans))
    weights = []
    for span, nodes, labels in zip(spans, values, poses.T, strict=True):
        reach = _REACH * (span.high - span.low) / per_axis
        weights.append((1 + (span.distance(nodes[:, None], labels) / reach) ** 2) ** -2)
    first, last = [torch.ones_like(held_out)[None], *weights][-2:]
    return (first * held_out) @ last.T / (first @ last.T) + repeated.sum() / max(1, len(repeated))


def enough_ranks(Z: Tensor, errors: Tensor) -> tuple[int, int]:
    """The least ranks of Z (Tp, Ty, K) whose loss is small beside the `errors`."""
    allowed = errors.square().sum(dim=1).median() * Z[..., 0].numel() / 200
    ranks = []
    for unfolded in (Z.flatten(1).T, Z.mT.flatten(0, 1)):
        lost = principal_axes(unfolded)[0].square().flip(0).cumsum(0)
        ranks.append(min(max(int((lost > allowed).sum()), 1), _MAX_RANK))
    return ranks[0], ranks[1]
