"""What a fitted `Localizer` knows of its part."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from posetorch.localizer.charts import Charts
from posetorch.localizer.gaussian import Level
from posetorch.localizer.maps import Guesses
from posetorch.localizer.placement import Placement
from posetorch.localizer.planes import Extractor
from posetorch.localizer.templates import Templates
from posetorch.records import Record


@dataclass
class Part(Record):
    """A fitted `Localizer`'s state.

    Attributes:
        levels: Coarse to fine.
        templates: For the correlation search, if that is used.
        radius: In pixels at scale 1.
    """

    extractor: Extractor
    placement: Placement
    charts: Charts
    levels: list[Level]
    templates: Templates | None
    radius: float

    @cached_property
    def without_depth(self) -> "Part":
        """The same part for frames that have no depth, so that they do not pay for it."""
        extractor = self.extractor
        if not extractor.senses:
            return self
        kept = [index for index, plane in enumerate(extractor.planes) if not plane.sensed]
        channels = [channel for channel in extractor.channels if not channel.needs_depth]
        extractor = replace(
            extractor, channels=channels, planes=[extractor.planes[i] for i in kept]
        )
        with torch.inference_mode(False):
            levels = [replace(level, density=level.density.only(kept)) for level in self.levels]
            templates = self.templates and self.templates.only(kept)
        return replace(self, extractor=extractor, levels=levels, templates=templates)

    def guesses(self, poses: Tensor) -> Guesses:
        """The pivot's `poses` (n, h, 6), with true angles, each in its best chart."""
        chart = self.charts.home(poses[..., 2:5].detach())
        angles = self.charts.inside(poses[..., 2:5], chart)
        pose = torch.cat([poses[..., :2], angles, poses[..., 5:]], dim=2)
        return Guesses(pose, chart, torch.zeros_like(chart))
