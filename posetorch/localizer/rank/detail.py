"""Whether a match holds in its fine detail, and only where it lies.

The likelihood takes cells as independent, so it is too impressed by a patch of the right
colour or by one long edge. Such a match is as good when it is slid a few cells; a true one
is not.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.features import filters
from posetorch.localizer.features.planes import Plane, alike
from posetorch.localizer.model.level import Level
from posetorch.localizer.tuning import Ranking


class Detail:
    """Compares the detail of pictures on one level's grid."""

    def __init__(self, planes: Sequence[Plane], level: Level, tuning: Ranking) -> None:
        self.hiss, (self.nearest, self.used) = tuning.hiss, level.square()
        self.blur = filters.blur_matrix(len(self.nearest), tuning.detail_blur).to(level.grid)
        shares = [1.0 if p.spin or p.sensed else tuning.color_detail for p in planes]
        # This takes the planes' energies to that of each one's kind, over its share.
        self.kinship = alike(planes, level.grid) / constants.like(level.grid, *shares)
        # This takes the squares of half a spectrum to the mean square of its picture.
        side = len(self.nearest)
        counts = torch.full((side, side // 2 + 1, 2), 2 / side**4)
        counts[:, [0, -1]] /= 2
        self.parseval = counts.flatten().to(level.grid)

    def peak_to_sidelobe(
        self, expected: Tensor, features: Tensor, weight: Tensor, seen: Tensor, area: Tensor
    ) -> Tensor:
        """(n, k) the correlation of two pictures' (n, k, C, M) detail, in units of chance.

        Chance is the geometric mean of two estimates: the correlation at all other shifts,
        which is large for a long edge, and its cells' scatter, which is large if a few make it.
        """
        window = weight.sqrt() * seen
        pictures = torch.stack([expected, features, window]).index_select(
            -1, self.nearest.flatten()
        )
        both, window = pictures.unflatten(-1, self.nearest.shape).split([2, 1])
        detail = (both - self.blur @ (both @ self.blur.T)).mul_(window * self.used).flatten(-2)
        energy = torch.linalg.vector_norm(detail, dim=-1).square_().add_(area, alpha=self.hiss)
        ours, theirs = detail.mul_((energy @ self.kinship).rsqrt_()[..., None]).unbind()
        cells = (ours * theirs).sum(dim=2)
        ours, theirs = torch.fft.rfft2(detail.unflatten(-1, self.nearest.shape))
        spectrum = torch.view_as_real((theirs * ours.conj()).sum(dim=2)).flatten(2)
        sidelobes = spectrum.square() @ self.parseval
        return cells.sum(dim=2) * (sidelobes * cells.square().sum(dim=2)).clamp_min_(1e-24) ** -0.25
