"""Random projection."""

import torch
from torch import Tensor

from posetorch.core.errors import whole


def random_projection(K: int, N: int, seed: int = 0) -> Tensor:
    """The (K, N) matrix R of Ou et al., eq. 2: Gaussian rows of unit length."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(whole("K", K), whole("N", N), generator=generator)
    return rows / rows.norm(dim=1, keepdim=True)
