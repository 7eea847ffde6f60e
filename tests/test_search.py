"""The minimisers, against SciPy and their own laws."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from posetorch import functional

FUNCTIONS = {
    "rosenbrock": lambda x, y: 100 * (y - x * x) ** 2 + (1 - x) ** 2,
    "booth": lambda x, y: (x + 2 * y - 7) ** 2 + (2 * x + y - 5) ** 2,
    "himmelblau": lambda x, y: (x * x + y - 11) ** 2 + (x + y * y - 7) ** 2,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_simplex_reaches_scipys_minima(name, device):
    f, starts = FUNCTIONS[name], torch.randn(6, 2, dtype=torch.float64) * 2
    found = functional.simplex(lambda p: f(*p.unbind(-1)), starts.to(device), 0.5)
    assert found.converged.all()
    for start, x in zip(starts.numpy(), found.x.cpu(), strict=True):
        options = {"initial_simplex": start + np.eye(3, 2, -1) / 2, "xatol": 1e-9, "fatol": 1e-14}
        want = minimize(lambda p: f(*p), start, method="Nelder-Mead", options=options)
        np.testing.assert_allclose(x, want.x, atol=1e-6)


def test_one_failed_search_spares_the_rest():
    poison = torch.tensor([[1.0], [torch.nan]])
    found = functional.simplex(lambda p: (p - 2).square().sum(-1) * poison, torch.zeros(2, 3), 1.0)
    assert found.converged.tolist() == [True, False]
    assert found.x[0].tolist() == pytest.approx([2, 2, 2], abs=1e-3)


def rosenbrock(points):
    x, y = points.T
    jacobian = torch.stack([-20 * x, 10 + 0 * x, -1 + 0 * x, 0 * x], dim=1).view(-1, 2, 2)
    return functional.normal_equations(torch.stack([10 * (y - x * x), 1 - x], dim=1), jacobian)


def test_levenberg_marquardt_converges_and_never_rises(device):
    start = torch.randn(8, 2, dtype=torch.float64).to(device)
    runs = [
        functional.levenberg_marquardt(rosenbrock, start, steps=n) for n in (0, 1, 2, 3, 5, 200)
    ]
    assert (torch.stack([run.value for run in runs]).diff(dim=0) <= 0).all()
    torch.testing.assert_close(runs[-1].x, torch.ones_like(start))
    assert runs[-1].converged.all() and not runs[1].converged.any()


def test_a_tolerance_ends_each_search_by_itself(device):
    start, calls = torch.randn(8, 2, dtype=torch.float64).to(device), []

    def counted(points):
        calls.append(len(points))
        return rosenbrock(points)

    def search(rows):
        tolerance = start.new_full((2,), 1e-3)
        return functional.levenberg_marquardt(counted, rows, steps=200, tolerance=tolerance)

    together = search(start)
    assert together.converged.all() and (len(calls) < 150 or not start.is_cpu)
    torch.testing.assert_close(together.x, torch.ones_like(start), atol=1e-3, rtol=0)
    torch.testing.assert_close(together.x, torch.cat([search(row).x for row in start.split(1)]))


@pytest.mark.parametrize("tolerance", [None, torch.full((2,), 1e-3)])
@pytest.mark.parametrize("poisoned", range(3))
def test_nan_is_not_converged(poisoned, tolerance):
    def f(points):
        parts = list(rosenbrock(points))
        parts[poisoned][1] = torch.nan
        return parts

    found = functional.levenberg_marquardt(f, torch.ones(2, 2), tolerance=tolerance)
    assert found.converged.tolist() == [True, False] and found.x.isfinite().all()


def test_levenberg_marquardt_slides_along_a_bound():
    bounds = (torch.tensor([-5.0, -5]), torch.tensor([0.5, 5]))
    found = functional.levenberg_marquardt(rosenbrock, torch.zeros(1, 2), steps=60, bounds=bounds)
    assert found.x[0].tolist() == pytest.approx([0.5, 0.25], abs=1e-4)


def test_grid_search_finds_each_nearest_node(device):
    targets = (torch.rand(5, 2) * 9).to(device)
    axes = [torch.arange(10.0, device=device)] * 2
    found = functional.grid_search(lambda nodes: torch.cdist(targets, nodes), axes, chunk=7)
    assert torch.equal(found.x, targets.round())
