"""Judging guesses in one batch of frames."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.geometry import perspective
from posetorch.geometry.camera import Camera
from posetorch.localizer import evidence
from posetorch.localizer.background import Background
from posetorch.localizer.charts import roll_excess
from posetorch.localizer.maps import Guesses, Maps
from posetorch.localizer.matching import Match
from posetorch.localizer.part import Part
from posetorch.localizer.sharpness import sharpness

_SHARP = 10.3  # The sharpness at which the score is the fit; chance reaches about 9.
_SHARPNESS_POWER = 4.0
_FLAWLESS = 0.95  # The fit from which sharpness is not asked for.
_SIZE_POWER = 0.8  # Chance has more tries at a small match than at a large one.
_BOX_SLACK, _BOX_POWER = 0.1, 4.0  # A silhouette may be about this share of a box off it.
_SCORED_OUTLIERS = 0.3  # The share that scores a model which itself allows none.
_ROLL_SLACK = 4.0


@dataclass
class Search:
    """One batch of frames being searched.

    Attributes:
        scales: Those of the maps' layers.
        scale_bounds: What the refinement may reach; None keeps the scale fixed.
        box: (4,) x, y, width and height of a box around the part.
    """

    part: Part
    maps: list[Maps]
    outliers: float
    use_simplex: bool
    scales: list[float]
    scale_bounds: tuple[float, float] | None = None
    rolls: tuple[float, float] | None = None
    camera: Camera | None = None
    box: Tensor | None = None

    def __post_init__(self) -> None:
        self._backgrounds: dict[int, Background] = {}

    def background(self, level: int) -> Background:
        """What else the frames show, at one level."""
        level %= len(self.maps)
        if level not in self._backgrounds:
            self._backgrounds[level] = Background(self.part.counted.extractor, self.maps[level])
        return self._backgrounds[level]

    def select(self, rows: Tensor) -> "Search":
        """The search of some of the frames, in their order."""
        if len(rows) == len(self.maps[0].atlas):
            return self
        return replace(self, maps=[maps.select(rows) for maps in self.maps])

    def match(self, level: int, guesses: Guesses, free: int = 0) -> Match:
        """Lay `guesses` over the frames, each at its nearest layer."""
        pose = guesses.pose.detach()
        if len(self.maps[level].layers) > 1:
            logs = constants.like(pose, *map(math.log, self.scales))
            guesses = replace(guesses, layer=(pose[..., 5:] - logs).abs().argmin(dim=-1))
        if self.camera is not None:
            guesses = replace(guesses, warp=perspective.stretch(self.camera, pose[..., :2])[0])
        part = self.part.counted
        return Match(
            part.extractor, part.levels[level], self.maps[level], guesses, self.outliers > 0, free
        )

    def log_likelihood(self, level: int, match: Match) -> Tensor:
        """(n, h): against the background's if outliers are allowed, else the Gaussian's."""
        if self.outliers:
            return evidence.log_ratio(match, self.background(level), self.outliers)
        return match.log_density(match.design, match.features[:, :, None])[..., 0]

    def _misplaced(self, guesses: Guesses) -> Tensor:
        if self.rolls is None:
            return torch.zeros_like(guesses.chart, dtype=torch.bool)
        angles = self.part.charts.outside(guesses.pose[..., 2:5], guesses.chart)
        return roll_excess(angles, self.rolls) > _ROLL_SLACK

    def _box_misfit(self, match: Match) -> Tensor | float:
        """(n, h) from 0 up: how badly each silhouette fills the box."""
        if self.box is None or match.level.cover is None:
            return 0.0
        pixels = match.pixels
        both = torch.cat([-pixels, pixels], dim=2).where(match.cover > 0.4, -1e4)
        wanted = torch.cat([-self.box[:2], self.box[:2] + self.box[2:]])
        off = (both.amax(dim=-1) - wanted) / self.box[2:].max()
        return (off.square().mean(dim=-1) / _BOX_SLACK**2).log1p()

    def _fit(self, level: int, match: Match) -> Tensor:
        return evidence.fit(match, self.background(level), self.outliers or _SCORED_OUTLIERS)

    def merit(self, level: int, guesses: Guesses) -> Tensor:
        """(n, h) by which guesses are ranked: what makes the score, and what else is known."""
        on_cpu, merits = guesses.pose.device.type == "cpu", []
        budget = (2**15 if on_cpu else 2**23) // self.part.levels[level].grid.shape[1]
        for run in guesses.split(max(1, budget // len(guesses.pose))):
            match = self.match(level, run)
            if self.outliers:
                doubt = -self._fit(level, match).clamp(0.05, 0.999).log()
                merit = _SHARPNESS_POWER * sharpness(match).clamp_min(1).log() - doubt.log()
                merit += _SIZE_POWER * run.pose[..., 5] - _BOX_POWER * self._box_misfit(match)
            else:
                merit = self.log_likelihood(level, match)
            merits.append(merit - 1e6 * self._misplaced(run))
        return torch.cat(merits, dim=1)

    def score(self, guesses: Guesses, near: Match | None = None) -> tuple[Tensor, Tensor]:
        """The score and the fit, each (n, h) from 0 to 1.

        The score is the fit to a power that falls as the match gets sharper, so a
        partial fit must be sharp. A nearly perfect one needs no such proof.
        They are judged on the finest level's match `near` them, if one is at hand.
        """
        match = near or self.match(-1, guesses)
        fit = self._fit(-1, match).masked_fill(self._misplaced(guesses), 0)
        doubt = ((_FLAWLESS - fit) / 0.05).clamp(0, 1)
        if fit.is_cpu and not doubt.any():
            return fit.sqrt(), fit
        usual = min(_SHARP, 0.3 * len(match.level.square[0]))  # A small grid cannot be so sharp.
        power = (usual / sharpness(match).clamp_min(0.1)) ** _SHARPNESS_POWER
        return fit ** (0.5 + doubt * (power - 0.5).relu()), fit

    def best(self, level: int, guesses: Guesses, count: int) -> Guesses:
        """The `count` guesses of most merit, best first."""
        if guesses.pose.shape[1] == 1:
            return guesses
        return self.ranked(guesses, self.merit(level, guesses), count)

    def ranked(self, guesses: Guesses, merit: Tensor, count: int, apart: float = 0) -> Guesses:
        """The `count` best guesses by `merit` (n, h), best first.

        A guess goes last if a better one is the same pose, or, given `apart`, is
        within that many radii of it.
        """
        pose = guesses.pose
        if count > 1:
            near = (apart or 0.1) * self.part.radius
            unit = constants.like(pose, near, near, *((1e9,) * 4 if apart else (8, 8, 8, 0.1)))
            same = torch.cdist(pose / unit, pose / unit) < 1
            rank = merit.argsort(dim=1, descending=True).argsort(dim=1)
            merit = merit - 1e5 * (same & (rank[:, :, None] > rank[:, None])).any(dim=2)
        return guesses.take(merit.topk(min(count, merit.shape[1]), dim=1).indices)

    def overlap(self, found: Guesses, guess: Guesses) -> float:
        """The largest share of one `guess` (1, 1) that one of those `found` (1, k) covers."""
        match = self.match(0, guess.joined(found))
        cells = zip(match.pixels[0], match.cover[0], strict=True)
        own, *others = (pixels.T[cover[0] > 0.5] for pixels, cover in cells)
        reach = match.level.cell * float(match.guesses.pose[..., 5].max().exp()) * 0.7
        shares = [(torch.cdist(own, other) < reach).any(dim=1).float().mean() for other in others]
        return float(torch.stack(shares).nan_to_num(1).max())
