"""What a fitted `Localizer` knows of its part."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from posetorch.core.records import Record
from posetorch.features.channels import Channel
from posetorch.localizer.charts import Charts
from posetorch.localizer.gaussian import Level
from posetorch.localizer.maps import Guesses
from posetorch.localizer.placement import Placement
from posetorch.localizer.planes import Extractor
from posetorch.localizer.templates import Templates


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

    def _only(self, kept: list[int], channels: list[Channel]) -> "Part":
        """The part as the planes `kept`, which are those of the `channels`, see it."""
        planes = [self.extractor.planes[index] for index in kept]
        if len(planes) == len(self.extractor.planes):
            return self
        extractor = replace(self.extractor, channels=channels, planes=planes)
        with torch.inference_mode(False):
            levels = [replace(level, density=level.density.only(kept)) for level in self.levels]
            templates = self.templates and self.templates.only(kept)
        return replace(self, extractor=extractor, levels=levels, templates=templates)

    @cached_property
    def without_depth(self) -> "Part":
        """The same part for frames that have no depth, so that they do not pay for it."""
        kept = [index for index, plane in enumerate(self.extractor.planes) if not plane.sensed]
        return self._only(kept, [c for c in self.extractor.channels if not c.needs_depth])

    @cached_property
    def counted(self) -> "Part":
        """The same part without the last channel, if that only proposes poses."""
        kept = [index for index, plane in enumerate(self.extractor.planes) if plane.counted]
        return self._only(kept, self.extractor.channels[:-1])

    def guesses(self, poses: Tensor) -> Guesses:
        """The pivot's `poses` (n, h, 6), with true angles, each in its best chart."""
        chart = self.charts.home(poses[..., 2:5].detach())
        angles = self.charts.inside(poses[..., 2:5], chart)
        pose = torch.cat([poses[..., :2], angles, poses[..., 5:]], dim=2)
        return Guesses(pose, chart, torch.zeros_like(chart))
