"""What a fitted `Localizer` knows of its part."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.bases.directions import Kernels
from posetorch.core import constants
from posetorch.core.records import Record
from posetorch.features.channels import Color, Gray
from posetorch.geometry.camera import Camera
from posetorch.localizer.backbone.bank import Bank
from posetorch.localizer.features.planes import Extractor
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.model.charts import Charts
from posetorch.localizer.model.level import Level
from posetorch.localizer.model.placement import Placement
from posetorch.localizer.model.shape import Shape
from posetorch.localizer.model.templates import Templates
from posetorch.localizer.tuning import Tuning

_TILTS = 40  # Along pitch and along yaw: more than there are templates.


@dataclass
class Reach(Record, kind="localizer.reach"):
    """The camera that a part was taught for, and the mm (near, far) that it may be from it."""

    camera: Camera
    distances: tuple[float, float] | None = None


@dataclass(eq=False)
class Part(Record, kind="localizer.part"):
    """A fitted `Localizer`'s state.

    Attributes:
        levels: Coarse to fine.
        radius: In pixels at scale 1.
        templates: For the correlation, if that proposes the poses.
        shape: Its geometry, if the views were of a mesh.
        reach: If it was taught from the mesh and a camera alone.
        bank: If it was taught with a backbone.
    """

    extractor: Extractor
    placement: Placement
    charts: Charts
    levels: list[Level]
    radius: float
    templates: Templates | None = None
    tuning: Tuning = field(default_factory=Tuning)
    shape: Shape | None = None
    reach: Reach | None = None
    bank: Bank | None = None

    def seen_with(self, depth: bool, color: bool) -> "Part":
        """The same part for frames that may lack depth or colour, and do not pay for them."""
        planes, channels = self.extractor.planes, self.extractor.channels
        each = 2 if planes[0].spin else 1  # A colour is a plane, or its gradient a pair.
        hues = range(each, 3 * each) if not color and isinstance(channels[0], Color) else ()
        kept = [
            i for i, plane in enumerate(planes) if i not in hues and (depth or not plane.sensed)
        ]
        if len(kept) == len(planes):
            return self
        channels = [c for c in channels if depth or not c.needs_depth]
        extractor = replace(
            self.extractor,
            channels=[Gray(), *channels[1:]] if hues else channels,
            planes=[planes[index] for index in kept],
        )
        levels = [replace(level, density=level.density.only(kept)) for level in self.levels]
        templates = self.templates and self.templates.only(kept)
        return replace(self, extractor=extractor, levels=levels, templates=templates)

    def taught_angles(self) -> Tensor:
        """(m, 3) true angles, without roll, of views that cover the tilts that were taught."""
        basis, low, high = self.levels[0].basis, self.charts.low[0], self.charts.high[0]
        if not isinstance(basis, Kernels):
            shares = torch.cartesian_prod(*[torch.linspace(0, 1, _TILTS)] * 2).to(low)
            return functional.pad(low.lerp(high.minimum(low + 360), shares), (1, 0))
        x, y, z = basis.centres.T
        own = torch.stack([torch.zeros_like(x), y.atan2(x.hypot(z)), (-x).atan2(z)], dim=1)
        return self.charts.outside(own.rad2deg(), basis.charts) * constants.like(own, 0, 1, 1)

    def hypotheses(self, poses: Tensor) -> Hypotheses:
        """The pivot's `poses` (n, k, 6), with true angles, each in its best chart."""
        chart = self.charts.home(poses[..., 2:5].detach())
        angles = self.charts.inside(poses[..., 2:5], chart)
        pose = torch.cat([poses[..., :2], angles, poses[..., 5:]], dim=2)
        return Hypotheses.of(pose, chart)
