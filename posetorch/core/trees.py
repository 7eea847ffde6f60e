"""Working on all the tensors in a tree of dicts, tuples and named tuples at once."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, cast

import torch
from torch import Tensor

from posetorch.core.constants import uploaded


def each_tensor[T](change: Callable[..., Tensor], tree: T, *others: T) -> T:
    """`tree` with `change` applied to each of its tensors.

    `change` also gets the tensors at the same place in the `others`.
    """
    if isinstance(tree, Tensor):
        return cast(T, change(tree, *others))
    if isinstance(tree, dict):
        trees: Any = (tree, *others)
        return cast(T, {key: each_tensor(change, *(t[key] for t in trees)) for key in tree})
    if not isinstance(tree, tuple):
        return tree
    fields = [each_tensor(change, *same) for same in zip(tree, *cast(Any, others), strict=True)]
    return cast(T, getattr(tree, "_make", tuple)(fields))


def form(tree: Any, tensors: list[Tensor]) -> Hashable:
    """All of `tree` but the values of its tensors, which are added to `tensors`."""
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return tree.shape, tree.stride(), tree.dtype, tree.device
    if isinstance(tree, dict):
        tree = tuple(tree.items())
    return tuple([form(field, tensors) for field in tree]) if isinstance(tree, tuple) else tree


def listed(tree: Any) -> list[Tensor]:
    """The tensors in `tree`."""
    tensors: list[Tensor] = []
    form(tree, tensors)
    return tensors


def _first(tree: Any) -> Tensor:
    """`listed(tree)[0]`, without a walk through the others where that can be spared."""
    head = tree
    while isinstance(head, tuple) and head:
        head = head[0]
    return head if isinstance(head, Tensor) else listed(tree)[0]


def refilled[T](tree: T, tensors: Iterable[Tensor]) -> T:
    """`tree` with `tensors` in the place of its own."""
    fresh = iter(tensors)
    return each_tensor(lambda _: next(fresh), tree)


def rows_of[T](tree: T, rows: list[int]) -> T:
    """Those `rows` of each tensor in a `tree`."""
    index = uploaded(rows, _first(tree), torch.int64)
    return each_tensor(lambda tensor: tensor[index], tree)


def fetched[T](tree: T) -> T:
    """`tree` on the CPU, after one wait for the device. Its integers must be small."""
    if _first(tree).is_cpu:
        return tree
    tensors = listed(tree)
    packed = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    pieces = iter(packed.split([tensor.numel() for tensor in tensors]))
    return each_tensor(lambda tensor: next(pieces).view(tensor.shape).to(tensor.dtype), tree)
