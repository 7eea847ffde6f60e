"""Whether a match holds in its fine detail, and only where it lies.

The likelihood takes cells as independent, so it is too impressed by a patch of the right
colour or by one long edge. Such a match is as good when it is slid a few cells; a true one
is not.
"""

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.features import filters
from posetorch.localizer.matching import Match
from posetorch.localizer.planes import Extractor, alike

_BLUR = 1.0  # Detail is what a blur of this many cells takes away.
_COLOR_SHARE = 0.5  # Of an edge plane's weight: colours depend on the light.
_HISS = 0.02  # The energy of a cell without detail, in units of noise.


def _kinship(extractor: Extractor) -> Tensor:
    """(C, C) which takes the planes' energies to that of each one's kind, over its share."""
    shares = [1.0 if p.spin or p.sensed else _COLOR_SHARE for p in extractor.planes]
    return alike(extractor) / torch.tensor(shares)


def sharpness(match: Match) -> Tensor:
    """(n, h) the correlation of the model's detail with the frame's, in units of chance.

    Chance is the geometric mean of two estimates: the correlation at all other shifts,
    which is large for a long edge, and its cells' scatter, which is large if a few make it.
    """
    nearest, used = match.level.square
    both = torch.stack([match.expected, match.features])[..., nearest]
    blur = constants.constant(both, filters.blur_matrix, len(nearest), _BLUR)
    weight = match.weight.sqrt() * match.seen
    detail = (both - blur @ both @ blur.T) * (weight[..., nearest] * used)
    kinship = match.extractor.derived(both, _kinship)
    energy = detail.square().sum(dim=(-2, -1)) + _HISS * (1 + match.weight.sum(dim=-1))
    detail = detail * (energy @ kinship).rsqrt()[..., None, None]
    cells = (detail[0] * detail[1]).sum(dim=2).flatten(2)
    ours, theirs = torch.fft.rfft2(detail)
    shifted = torch.fft.irfft2((theirs * ours.conj()).sum(dim=2)).flatten(2)
    chance = shifted.square().mean(dim=2) * cells.square().sum(dim=2)
    return cells.sum(dim=2) * (chance + 1e-24) ** -0.25
