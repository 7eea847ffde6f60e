"""The coarse search: where in the frames the templates match."""

import copy
import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.features import filters
from posetorch.localizer.maps import Guesses, Maps
from posetorch.localizer.planes import Extractor
from posetorch.localizer.templates import Templates, contrast

_DIFFERENT = 28.0  # Degrees between the templates that one place offers.
_PRODUCTS = 5 * 10**9  # The most multiplications that one proposal may take.
_UNLIKE = 60.0  # Degrees from the best template to its rivals.


def _correlate(extractor: Extractor, templates: Templates, layer: Tensor) -> Tensor:
    """(n, rank, h, w): each kernel's response at every second sample of `layer`."""
    planes = layer[:, : len(extractor.planes), ::2, ::2]
    planes = contrast(extractor, planes) * templates.weights
    reach = templates.kernels.shape[-1] // 2
    responses = templates.slide(planes)
    energy = filters.gaussian_blur(planes.square().sum(dim=1, keepdim=True), reach / 4)
    return responses * (energy + 0.02) ** -0.25


class Correlation:
    """How well each template matches at each place and scale of some frames.

    Attributes:
        places: (P, 4) x, y, log scale and layer.
        reach: The largest template's radius, in pixels.
        responses: (n, rank, P) of the basis images.
    """

    def __init__(
        self, extractor: Extractor, templates: Templates, maps: Maps, scales: list[float]
    ) -> None:
        self.templates, self.mixes = templates, templates.mixes
        layers = [_correlate(extractor, templates, layer) for layer in maps.layers]
        self.reach = templates.kernels.shape[-1] * maps.steps[-1][1][0]
        self.shapes = tuple(tuple(layer.shape[2:]) for layer in layers)
        self.places = constants.constant(
            maps.atlas, _places, self.shapes, tuple(maps.steps), tuple(scales)
        )
        self.responses = torch.cat([layer.flatten(2) for layer in layers], dim=2)

    def _with(self, responses: Tensor) -> "Correlation":
        other = copy.copy(self)
        other.responses = responses
        vars(other).pop("_bound", None)
        return other

    def select(self, rows: Tensor) -> "Correlation":
        """That of some of the frames, in their order."""
        return self if len(rows) == len(self.responses) else self._with(self.responses[rows])

    def contrasted(self) -> "Correlation":
        """One frame's, whitened, so that what is common in the frame counts for little.

        Without this, long straight edges match almost every template well.
        """
        sample = self.responses[0, :, :: 1 + self.responses.shape[2] // 8192]
        centre = sample.mean(dim=1, keepdim=True)
        spread = (sample - centre) @ (sample - centre).T
        spread.diagonal().add_(0.5 * spread.trace() / len(spread) + 1e-9)
        whiten = torch.linalg.cholesky_ex(spread / sample.shape[1]).L.inverse()
        other = self._with((whiten @ self.responses).sub_(whiten @ centre))
        other.mixes = functional.normalize(whiten @ self.mixes, dim=0)
        return other

    @cached_property
    def _bound(self) -> Tensor:
        """(n, P): no template can correlate more than the length of the responses."""
        return torch.linalg.vecdot(self.responses, self.responses, dim=1)

    def _likeliest(self, count: int, allowed: Tensor | None) -> tuple[Tensor, Tensor]:
        """(n, k) false for padding, and up to `count` allowed places of the highest bound."""
        bound = self._bound
        if allowed is not None:
            bound, count = bound.where(allowed, -1), min(count, int(allowed.sum(dim=-1).max()))
        bound, places = bound.topk(min(max(count, 1), len(self.places)), dim=1)
        return bound >= 0, places.where(bound >= 0, places[:, :1])

    def _at(self, places: Tensor) -> Tensor:
        """The responses (n, k, rank) at `places` (n, k); one frame serves any n."""
        frames = torch.arange(len(self.responses), device=places.device)[:, None]
        return self.responses.mT[frames, places]

    def _guesses(self, places: Tensor, chosen: Tensor) -> Guesses:
        xy, log_scale, layer = self.places[places].split([2, 1, 1], dim=2)
        pose = torch.cat([xy, self.templates.angles[chosen], log_scale], dim=2)
        return Guesses(pose, self.templates.charts[chosen], layer[..., 0].long())

    def peak(self, allowed: Tensor | None = None) -> tuple[Guesses, Tensor]:
        """Each frame's best guess (n, 1), and the share of its correlation that a rival has."""
        places = self._likeliest(24, allowed)[1]
        scores = self._at(places) @ self.mixes
        best, index = scores.flatten(1).max(dim=1, keepdim=True)
        place, chosen = places.gather(1, index // scores.shape[2]), index % scores.shape[2]
        # A peak somewhere else is another instance, and no rival.
        apart = (self.places[places, :2] - self.places[place, :2]).norm(dim=2, keepdim=True)
        rivals = scores * (apart < self.reach) * ~self.templates.near(chosen, _UNLIKE)
        return self._guesses(place, chosen), rivals.amax(dim=(1, 2))[:, None] / best

    def propose(
        self, tried: int, kept: int, each: int, allowed: Tensor | None = None, apart: bool = False
    ) -> Guesses:
        """The best `kept` x `each` guesses of each frame, or of each region.

        Args:
            tried: How many places meet every template, at most.
            kept: How many of those are kept.
            each: How many different templates each kept place offers.
            allowed: (P,) which places to look at; or (r, P), in r regions of one frame.
            apart: Prefer places that beat their neighbours.
        """
        mixes, total = self.mixes, self.responses.shape[2]
        real, places = self._likeliest(min(tried, max(_PRODUCTS // mixes.numel(), 1024)), allowed)
        count, responses = len(places), self._at(places)
        runs = responses.split(max(64, 2**21 // (count * mixes.shape[1])), dim=1)
        best = torch.cat([(run @ mixes).amax(dim=2) for run in runs], dim=1)
        if apart:
            dense = best.new_full((count, total), -1e9).scatter(1, places, best)
            layers = dense.split([rows * columns for rows, columns in self.shapes], dim=1)
            around = [
                functional.max_pool2d(layer.view(count, 1, *shape), 3, 1, 1).flatten(1)
                for layer, shape in zip(layers, self.shapes, strict=True)
            ]
            best = best - 1e3 * (torch.cat(around, dim=1).gather(1, places) > best)
        top = (best - 1e4 * ~real).topk(min(kept, best.shape[1]), dim=1).indices
        scores = responses.take_along_dim(top[..., None], dim=1) @ mixes
        chosen = self._different(scores, each).flatten(1)
        return self._guesses(places.gather(1, top).repeat_interleave(each, dim=1), chosen)

    def _different(self, scores: Tensor, count: int) -> Tensor:
        """The `count` best templates (..., count), no two of them neighbours."""
        chosen = [scores.argmax(dim=-1)]
        while len(chosen) < count:
            scores = scores.masked_fill(self.templates.near(chosen[-1], _DIFFERENT), -1e9)
            chosen.append(scores.argmax(dim=-1))
        return torch.stack(chosen, dim=-1)


def _places(shapes: Any, steps: Any, scales: Any) -> Tensor:
    places = []
    for layer, (shape, (first, step)) in enumerate(zip(shapes, steps, strict=True)):
        cells = torch.cartesian_prod(*map(torch.arange, shape)).flip(1).double()
        pixels = 2 * cells * torch.tensor(step) + torch.tensor(first)
        rest = pixels.new_tensor([math.log(scales[layer]), layer]).expand_as(pixels)
        places.append(torch.cat([pixels, rest], dim=1))
    return torch.cat(places)
