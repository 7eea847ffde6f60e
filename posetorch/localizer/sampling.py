"""Reading the maps at a grid that a guess has moved, turned and scaled."""

import math

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.localizer.maps import Guesses, Maps
from posetorch.localizer.planes import Extractor

_RADIAN = math.pi / 180


def offsets(guesses: Guesses, grid: Tensor) -> Tensor:
    """(n, h, 2, M): where each guess puts the cells `grid` (2, M), from its origin."""
    _, _, roll, _, _, log_scale = guesses.pose[..., None, None].unbind(dim=2)
    phases = constants.like(grid, (math.pi / 2, math.pi), (0.0, math.pi / 2))
    turn = phases.add(roll, alpha=_RADIAN).sin() * log_scale.exp()
    return (turn if guesses.warp is None else guesses.warp @ turn) @ grid


def _spinner(extractor: Extractor) -> Tensor:
    """(C, C) the change of the planes per degree that their frame turns."""
    spins = torch.tensor([plane.spin for plane in extractor.planes], dtype=torch.float64)
    return (spins[:-1].clamp_min(0).diag(1) + spins[1:].clamp_max(0).diag(-1)) * _RADIAN


def _spin_rates(extractor: Extractor) -> Tensor:
    spinner = _spinner(extractor)
    return spinner + spinner.sum(dim=1).diag()


def unspin(extractor: Extractor, values: Tensor, roll: Tensor) -> Tensor:
    """Directions among `values` (..., C, M) as seen from a frame at `roll` (...)."""
    if not any(plane.spin for plane in extractor.planes):
        return values
    cosines = constants.constant(values, _cosine_phases, len(extractor.planes))
    rates = extractor.derived(values, _spin_rates)
    return cosines.addcmul(rates, roll[..., None, None]).sin() @ values


def _cosine_phases(count: int) -> Tensor:
    return torch.eye(count, dtype=torch.float64) * (math.pi / 2)


class Sample:
    """Pösl's c_A: the features at the transformed `grid` (2, M).

    Args:
        nudge: The step in pixels of the finite differences, if `slopes` are wanted.

    Attributes:
        pixels: (n, h, 2, M) where the cells lie.
        features: (n, h, C, M).
        further: The maps' planes after the extractor's own.
    """

    def __init__(
        self, extractor: Extractor, maps: Maps, guesses: Guesses, grid: Tensor, nudge: float = 0
    ) -> None:
        self._extractor, self._nudge = extractor, nudge
        self._away = offsets(guesses, grid)
        self.pixels = places = self._away + guesses.pose[..., :2, None]
        if nudge:
            steps = constants.like(places, ((0.0,), (nudge,), (0.0,)), ((0.0,), (0.0,), (nudge,)))
            places = (places[..., None, :] + steps).flatten(3)
        own, further = maps.read(places, guesses.layer).tensor_split([len(extractor.planes)], 2)
        turned = unspin(extractor, own, guesses.pose[..., 2])
        self.features, *self._beside = turned.split(grid.shape[1], dim=3)
        self.further = further[..., : grid.shape[1]]

    def slopes(self, scaled: bool) -> list[Tensor]:
        """The features' slopes in x, y, roll and, if `scaled`, log scale."""
        by_x, by_y = ((other - self.features).div_(self._nudge) for other in self._beside)
        dx, dy = self._away.chunk(2, dim=2)
        by_roll = self._extractor.derived(by_x, _spinner) @ self.features
        by_roll.addcmul_(by_y, dx, value=_RADIAN).addcmul_(by_x, dy, value=-_RADIAN)
        return [by_x, by_y, by_roll, *([(by_x * dx).addcmul_(by_y, dy)] if scaled else [])]
