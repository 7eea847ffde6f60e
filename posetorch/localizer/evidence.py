"""How much better the part explains its cells than the frame's background does."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.localizer.background import Background
from posetorch.localizer.matching import Match

_STRAIN = 3.0  # The weight on a shift of the whole part.


def strain(match: Match) -> Tensor:
    """(n, h, C, 1) what the part's shift costs each cell; it is nearly free up to its drift."""
    each, core = match.extractor.each, match.cover.square().square()
    tint = match.expected @ core.mT / (core.sum(dim=-1, keepdim=True) + 1e-9)
    tint = tint * (0.3 - 0.3 * each("lit", tint))
    allowed = each("drift", tint).square() + tint.square() + 1e-6
    return _STRAIN * (match.shift.square() / allowed).log1p()


def log_ratio(match: Match, background: Background, outliers: float) -> Tensor:
    """(n, h) the sum over the part's cells of log((1 - e) p(part) / p(other) + e)."""
    squares = match.whitened.square() + strain(match)
    return _ratio(match, background, outliers, squares, match.features, match.seen)


def fit(match: Match, background: Background, outliers: float) -> Tensor:
    """(n, h) from 0 to 1: the root of the `log_ratio` over a perfect match's.

    The perfect match has none of the part out of the frame.
    """
    each = match.extractor.each
    whole = match.seen.maximum(each("counted", match.seen) - each("sensed", match.seen))
    perfect = match.expected.addcmul(match.shift, match.cover)
    ideal = _ratio(match, background, outliers, 0.0, perfect, whole)
    # The constant keeps a part that could hardly be seen from being seen anywhere.
    ideal = ideal.clamp_min(1e-6).add(match.cover.sum(dim=(2, 3)), alpha=0.1)
    return (log_ratio(match, background, outliers) / ideal).nan_to_num().clamp(0, 1).sqrt()


def _ratio(
    match: Match,
    background: Background,
    outliers: float,
    squares: Tensor | float,
    features: Tensor,
    seen: Tensor,
) -> Tensor:
    misfit = ((squares + match.variance.log()) * seen).sum(dim=2)
    odds = torch.add(background.log_density(features, seen), misfit, alpha=0.5)
    cells = functional.softplus(math.log(1 / outliers - 1) - odds) + math.log(outliers)
    return (cells * match.weight[:, :, 0] * seen.amax(dim=2)).sum(dim=-1)
