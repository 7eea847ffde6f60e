"""What changes a crop without changing its pose: an off-centre box and a side light."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from posetorch.bilinear.crops import Thumbnails

_VIEWS = 32  # Enough to cover the poses; each is changed in up to eight ways.
_SHIFT = 1 / 32  # Of the crop's side. A larger one would also hide changes of the pose.
_SIDE_LIGHT = 0.3  # The gain at one border of the crop, and the loss at the other.


def nuisances(
    planes: list[Tensor], thumbnails: Thumbnails, factors: Collection[str]
) -> Iterator[Tensor]:
    """For each nuisance, what it adds (n, D) to some of the thumbnails `planes` (N, c, s, s).

    A shift is no nuisance along an axis that is one of the `factors`.
    """
    planes = [plane[:: -(-len(plane) // _VIEWS)] for plane in planes]
    size, device = thumbnails.size, planes[0].device
    pairs = list(zip(planes, thumbnails.channels, strict=True))

    def change(changed: list[Tensor]) -> Tensor:
        return torch.cat([(a - b).flatten(1) for a, b in zip(changed, planes, strict=True)], dim=1)

    for name, axis in (("x", 3), ("y", 2)):
        for sign in (-1, 1):
            ramp = torch.linspace(-sign, sign, size).to(planes[0])
            gain = 1 + _SIDE_LIGHT * (ramp if name == "x" else ramp[:, None])
            yield change([_relit(p, gain, thumbnails) if c.intensity else p for p, c in pairs])
            if name not in factors:
                source = torch.arange(size, device=device) + sign * max(1, round(_SHIFT * size))
                yield change([p.index_select(axis, source.clamp(0, size - 1)) for p in planes])


def _relit(plane: Tensor, gain: Tensor, thumbnails: Thumbnails) -> Tensor:
    relit = plane * gain
    if not thumbnails.normalize:
        return relit
    before, after = (p.flatten(1).norm(dim=1)[:, None, None, None] for p in (plane, relit))
    return relit * before / after.clamp_min(1e-9)
