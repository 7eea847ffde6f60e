"""Tables with one byte for each value."""

import torch
from torch import Tensor

_LEVELS = 127  # Each way.


def quantized(table: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes for a `table` (L, ...), and the float16 step (...) of each of its columns.

    A table that `rounded` gave is coded without loss.
    """
    steps = (table.abs().amax(dim=0) / _LEVELS).clamp_min(torch.finfo(torch.float16).tiny).half()
    return (table / steps).round_().to(torch.int8), steps


def widened(codes: Tensor, steps: Tensor) -> Tensor:
    """The float32 table that `quantized` gave these for."""
    return codes * steps.float()


def rounded(table: Tensor) -> Tensor:
    """The nearest table that takes a byte for each value."""
    return widened(*quantized(table)).to(table)
