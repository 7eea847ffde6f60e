"""Small tensors that are made, and copied to their device, only once."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

HELD: dict[Hashable, Tensor] = {}
_MOST = 1024


def constant(like: Tensor, make: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`make(*arguments)` on the device and in the dtype of `like`. Do not write to it."""
    key = (make, arguments, like.device, like.dtype)
    if (held := HELD.get(key)) is None:
        if len(HELD) >= _MOST:
            HELD.clear()
        with torch.inference_mode(False):
            held = HELD[key] = make(*arguments).to(like.device, like.dtype)
    return held


def _listed(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def like(tensor: Tensor, *values: Any) -> Tensor:
    """The `constant` tensor of `values`: numbers, or tuples of them."""
    return constant(tensor, _listed, *values)
