"""How much better the part explains its cells than the frame's background does."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.localizer.background import Background
from posetorch.localizer.matching import Match

_STRAIN = 3.0  # The weight on a shift of the whole part.


def _squares(match: Match) -> Tensor:
    """(n, h, C, M) the misfit, plus the strain of a shift of the part beyond its drift."""
    each, core = match.extractor.each, match.cover.square().square()
    tint = match.expected @ core.mT / (core.sum(dim=-1, keepdim=True) + 1e-9)
    tint = tint * (0.3 - 0.3 * each("lit", tint))
    allowed = each("drift", tint).square() + tint.square() + 1e-6
    strain = (match.shift.square() / allowed).log1p()
    return match.whitened.square().add(strain, alpha=_STRAIN)


def log_ratio(match: Match, background: Background, outliers: float) -> Tensor:
    """(n, h) the sum over the part's cells of log((1 - e) p(part) / p(other) + e)."""
    return _ratio(match, background, outliers, _squares(match), match.features, match.seen)


def fit(match: Match, background: Background, outliers: float) -> Tensor:
    """(n, h) from 0 to 1: the root of the `log_ratio` over a perfect match's.

    The perfect match has none of the part out of the frame.
    """
    squares = _squares(match)
    whole = match.seen.maximum(1 - match.extractor.each("sensed", squares))
    perfect = match.expected.addcmul(match.shift, match.cover)
    pairs = ((squares, torch.zeros_like(squares)), (match.features, perfect), (match.seen, whole))
    ratio, ideal = _ratio(match, background, outliers, *(torch.stack(pair) for pair in pairs))
    # The constant keeps a part that could hardly be seen from being seen anywhere.
    ideal = ideal.clamp_min(1e-6).add(match.cover.sum(dim=(2, 3)), alpha=0.1)
    return (ratio / ideal).nan_to_num().clamp(0, 1).sqrt()


def _ratio(
    match: Match,
    background: Background,
    outliers: float,
    squares: Tensor,
    features: Tensor,
    seen: Tensor,
) -> Tensor:
    """(..., n, h), where the last three arguments are (..., n, h, C, M)."""
    misfit = ((squares + match.variance.log()) * seen).sum(dim=-2)
    odds = torch.add(background.log_density(features, seen), misfit, alpha=0.5)
    cells = functional.softplus(math.log(1 / outliers - 1) - odds) + math.log(outliers)
    return (cells * match.weight[:, :, 0] * seen.amax(dim=-2)).sum(dim=-1)
