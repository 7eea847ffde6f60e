"""What stands in for small products and solves on CUDA; without a GPU, in Triton's interpreter."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from posetorch.core.precision import full_precision
from posetorch.features import filters

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DECOMPOSITIONS = pytest.importorskip("posetorch.core.lowering").DECOMPOSITIONS  # It needs Triton.


@pytest.mark.parametrize(("unknowns", "sides"), [(2, 1), (6, 1), (9, 1), (3, 6), (16, 16), (17, 1)])
def test_a_lowered_graph_for_cuda_matches_numpy(unknowns, sides):
    def solved(left, right, bias):
        return torch.linalg.solve_ex(
            bias.baddbmm(left, right, beta=-2), bias[..., :1].expand(5, -1, sides)
        ).result

    left, right = torch.randn(5, unknowns, 7).double(), torch.randn(5, 7, unknowns).double()
    bias = torch.randn(5, unknowns, unknowns).double()
    left[:, 0], bias[:, 0, 0] = 0, 0  # So the first pivot is not on the diagonal.
    given = [tensor.to(DEVICE) for tensor in (left, right, bias)]
    graph = make_fx(solved, DECOMPOSITIONS)(*given)
    assert "bmm" not in graph.code and ("posetorch.solve" in graph.code) == (unknowns <= 16)
    want = np.linalg.solve(left @ right - 2 * bias, bias[..., :1].expand(5, -1, sides))
    np.testing.assert_allclose(graph(*given).cpu(), want, atol=1e-9)


@pytest.mark.parametrize("size", [(101, 75), (14, 200), (130, 7)])
@pytest.mark.parametrize("stride", [1, 2])
def test_filters_lowered_for_cuda_match_torchs_own(size, stride):
    def filtered(planes):
        return filters.resize(filters.gaussian_blur(planes, 1.5, stride), size)

    planes = torch.rand(2, 4, 120, 99, device=DEVICE)
    with full_precision(planes.device):
        want = filtered(planes)
    graph = make_fx(filtered, DECOMPOSITIONS)(planes)
    assert "convolution" not in graph.code and "upsample" not in graph.code
    torch.testing.assert_close(graph(planes), want)
