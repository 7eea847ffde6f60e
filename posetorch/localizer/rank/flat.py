"""The evidence for a flat part: how much of its edges a frame shows."""

import math

import torch
from torch import Tensor

from posetorch.localizer.features.gradients import energy
from posetorch.localizer.rank.evidence import Evidence, Judge
from posetorch.localizer.refine.flat import FlatLikelihood
from posetorch.localizer.refine.likelihood import Likelihood, Match

_HALVES = 8  # Ways to halve the part, one of which is about clear of what hides it.
_FLAWLESS = 0.05  # Fits that are this near to 1 differ by chance.
_FEW = 0.02  # Of all the edges: a measure from fewer cells is drawn towards 0.


class FlatJudge(Judge):
    """Weighs each edge alike, so that what is hidden or damaged costs its share and no more.

    `fit` is the mean cosine between the edges and the frame's gradients, and `area` their number.
    The further measures are the share of edges that are `aligned`, and that are `near` in strength
    too; the fit of the best `half`; the squared share `outside` the frame; and by how much the
    part's `mirrored` image fits better, as the log of the ratio of the misfits.
    """

    likelihood: FlatLikelihood

    def __init__(self, likelihood: Likelihood, outliers: float) -> None:
        assert isinstance(likelihood, FlatLikelihood)
        super().__init__(likelihood, outliers)
        self.matching, points = likelihood.matching, likelihood.level.points
        self.edges = self.matching.edginess(energy(likelihood.mean))
        turns = torch.arange(_HALVES).to(points) * (math.tau / _HALVES)
        along = torch.stack([turns.cos(), turns.sin()], dim=1) @ points
        self.halves = (along > along.median(dim=1, keepdim=True).values).T.to(points)

    def _cosines(self, features: Tensor, expected: Tensor, wanted: Tensor) -> Tensor:
        """(n, k, j, M) between `features` and what is `expected`, whose energies are `wanted`."""
        lengths = (energy(features) + self.matching.hiss**2) * wanted + 1e-12
        return (features * expected).sum(dim=3) * lengths.rsqrt()

    def __call__(self, match: Match, moved: bool = False) -> Evidence:
        features = match.reading.features * match.around.seen
        wanted = energy(match.expected)
        edges = self.edges.maximum(self.matching.edginess(wanted))
        weight = edges.square() * self.likelihood.trust
        area = weight.sum(dim=3, keepdim=True) + 1e-6
        cosine, share = self._cosines(features, match.expected, wanted), weight / area
        fit, area = (cosine * share).sum(dim=(2, 3)).clamp(0, 1), area[:, :, 0, 0]
        evidence = Evidence(fit, fit * area.sqrt(), area, None)
        if moved or self.likelihood.mirrored is None:  # These stages rank, and give no verdict.
            return evidence
        misfit = energy(features - match.expected) / (wanted + self.matching.faint**2)
        near = (1 + (misfit / self.matching.unlike**2).square()).reciprocal()
        halves = (cosine * share) @ self.halves / (share @ self.halves + _FEW)
        outside = (share * ~match.around.seen[..., 0, :]).sum(dim=(2, 3))
        misfits = torch.stack([fit, self._mirrored_fit(match, features)]).neg().add(1 + _FLAWLESS)
        more = {
            "aligned": (cosine.relu() ** self.matching.alignment * share).sum(dim=(2, 3)),
            "near": (near * share).sum(dim=(2, 3)),
            "half": halves.amax(dim=(2, 3)),
            "outside": outside.square(),
            "mirrored": (misfits[0] / misfits[1]).log().relu(),
        }
        return evidence._replace(more=more)

    def _mirrored_fit(self, match: Match, features: Tensor) -> Tensor:
        """(n, k) the `fit` of the part's mirror image, where that is most like the part."""
        assert match.shift is not None and self.likelihood.mirrored is not None
        shapes = self.likelihood.mirrored
        expected = (match.shift[..., 1:] @ shapes.flatten(1)).unflatten(2, shapes.shape[1:])
        wanted = energy(expected)
        weight = self.matching.edginess(wanted).square() * self.likelihood.trust
        agreed = (self._cosines(features, expected, wanted) * weight).sum(dim=3)
        return (agreed / (weight.sum(dim=3) + 1e-6)).amax(dim=2)
