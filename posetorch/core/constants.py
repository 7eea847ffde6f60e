"""Small tensors that are made, and copied to their device, only once."""

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

_alive = weakref.WeakValueDictionary[int, Tensor]()


@lru_cache(maxsize=2048)
def _held(make: Callable[..., Tensor], arguments: Any, device: Any, dtype: Any) -> Tensor:
    with torch.inference_mode(False):  # So that gradients can pass through it.
        made = make(*arguments)
        made = made.to(device, dtype if made.is_floating_point() else None, non_blocking=True)
    _alive[id(made)] = made
    return made


def alive() -> list[Tensor]:
    """Every `constant` in memory, for one who must keep them there."""
    return list(_alive.values())


def constant(like: Tensor, make: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`make(*arguments)` on the device of `like`, with floats in its dtype. Do not write to it."""
    return _held(make, arguments, like.device, like.dtype)


def uploaded(values: Sequence[Any], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`values` that change from call to call, on the device of `like`, without a wait."""
    return torch.tensor(values, dtype=dtype or like.dtype).to(like.device, non_blocking=True)


def _listed(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def like(tensor: Tensor, *values: Any) -> Tensor:
    """The `constant` tensor of `values`: numbers, or tuples of them."""
    return constant(tensor, _listed, *values)
