"""What a fitted `Localizer` knows of its part."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from posetorch.core.records import Record
from posetorch.localizer.features.planes import Extractor
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.model.charts import Charts
from posetorch.localizer.model.level import Level
from posetorch.localizer.model.placement import Placement
from posetorch.localizer.model.templates import Templates
from posetorch.localizer.tuning import Tuning


@dataclass
class Part(Record, kind="localizer.part"):
    """A fitted `Localizer`'s state.

    Attributes:
        levels: Coarse to fine.
        radius: In pixels at scale 1.
        templates: For the correlation, if that proposes the poses.
    """

    extractor: Extractor
    placement: Placement
    charts: Charts
    levels: list[Level]
    radius: float
    templates: Templates | None = None
    tuning: Tuning = field(default_factory=Tuning)

    def without_depth(self) -> "Part":
        """The same part for frames that have no depth, so that they do not pay for it."""
        if not self.extractor.senses:
            return self
        kept = [index for index, plane in enumerate(self.extractor.planes) if not plane.sensed]
        extractor = replace(
            self.extractor,
            channels=[channel for channel in self.extractor.channels if not channel.needs_depth],
            planes=[self.extractor.planes[index] for index in kept],
        )
        levels = [replace(level, density=level.density.only(kept)) for level in self.levels]
        templates = self.templates and self.templates.only(kept)
        return replace(self, extractor=extractor, levels=levels, templates=templates)

    def hypotheses(self, poses: Tensor) -> Hypotheses:
        """The pivot's `poses` (n, k, 6), with true angles, each in its best chart."""
        chart = self.charts.home(poses[..., 2:5].detach())
        angles = self.charts.inside(poses[..., 2:5], chart)
        pose = torch.cat([poses[..., :2], angles, poses[..., 5:]], dim=2)
        return Hypotheses.of(pose, chart)
