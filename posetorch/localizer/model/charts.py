"""Euler angles without their poles.

Near pitch = 90 the picture spins with yaw, so no smooth function of (pitch, yaw)
describes it. Views there are measured in a chart whose equator runs through the pole:
R = Rz(roll) Rx(pitch) Ry(yaw) Rx(pole), with pole = 90 or -90. Chart 0 has pole = 0.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from posetorch.bases.directions import direction
from posetorch.core.records import Record
from posetorch.geometry import rotations
from posetorch.geometry.spans import Span
from posetorch.localizer.hypotheses import Hypotheses

Tilts = tuple[tuple[tuple[float, ...], tuple[float, ...]], ...]
_SEAM = 55.0  # The pitch at which a polar chart takes over.
_OVERLAP = 14.0  # How far past the seam a chart still learns.
MARGIN = 3.0  # How far past its training views a chart is trusted.


@dataclass
class Charts(Record, kind="localizer.charts"):
    """The charts that the training views need.

    Attributes:
        poles: (c,) degrees.
        low, high: (c, 2) the pitch and yaw that a search may reach in each.
        yaws: The training yaws, whose convention results follow.
    """

    poles: Tensor
    low: Tensor
    high: Tensor
    yaws: Span

    @classmethod
    def over(cls, angles: Tensor, polar: bool) -> "Charts":
        """The charts for training `angles` (n, 3): roll, pitch and yaw."""
        yaws = Span.of("yaw", angles[:, 2])
        ends = torch.stack([angles[:, 1], yaws.unwrap(angles[:, 2])]).aminmax(dim=1)
        margin = MARGIN * (ends.max > ends.min)
        low, high = [ends.min - margin], [ends.max + margin]
        if yaws.periodic:
            low[0][1], high[0][1] = -1e4, 1e4
        poles = [0.0]
        for side in (1, -1):
            if polar and (side * angles[:, 1]).max() > _SEAM + _OVERLAP:
                poles.append(90.0 * side)
                (high if side > 0 else low)[0][0] = side * (_SEAM + _OVERLAP)
                high.append(angles.new_full((2,), 90 - _SEAM + _OVERLAP))
                low.append(-high[-1])
        return cls(angles.new_tensor(poles), torch.stack(low), torch.stack(high), yaws)

    def tilts(self) -> Tilts:
        """`low` and `high` of each chart, on the host."""
        ends = torch.stack([self.low, self.high], dim=1).tolist()
        return tuple((tuple(low), tuple(high)) for low, high in ends)

    def rotation(self, angles: Tensor, chart: Tensor) -> Tensor:
        """The rotations (..., 3, 3) that `angles` (..., 3) stand for in `chart` (...)."""
        if len(self.poles) == 1:
            return rotations.composed(angles, "zxy")
        return rotations.composed(torch.cat([angles, self.poles[chart, None]], dim=-1), "zxyx")

    def home(self, angles: Tensor) -> Tensor:
        """The chart (...) that serves each of the true `angles` (..., 3) best."""
        chart = torch.zeros_like(angles[..., 0], dtype=torch.int64)
        for index in range(1, len(self.poles)):
            chart = chart.masked_fill(self._latitude(angles, index) > _SEAM, index)
        return chart

    def _latitude(self, angles: Tensor, chart: int) -> Tensor:
        sine = direction(angles[..., 1:])[..., 1] * self.poles[chart].sign()
        return sine.asin().rad2deg()

    def learners(self, angles: Tensor) -> Tensor:
        """(n, 2) the charts that learn from each view; the second may be -1."""
        home = self.home(angles)
        other = torch.full_like(home, -1)
        for index in range(1, len(self.poles)):
            near = (self._latitude(angles, index) - _SEAM).abs() < _OVERLAP
            other = (index - home).where(near, other)
        return torch.stack([home, other], dim=1)

    def beyond(self, angles: Tensor, tilts: Tilts) -> Tensor:
        """How many degrees (...) true `angles` (..., 3) are past the tilts that a search may reach.

        It is negative within them. A tilt that the views did not vary has no limit. `tilts`
        are the charts' own, which spares a wait for the device.
        """
        (low, high), seam = tilts[0], _SEAM + _OVERLAP
        pitch, yaw = angles[..., 1], self.yaws.unwrap(angles[..., 2])
        excesses = [torch.full_like(pitch, -90)]
        if low[0] < high[0]:
            excesses += [low[0] - pitch] * (low[0] != -seam) + [pitch - high[0]] * (high[0] != seam)
        if low[1] < high[1]:
            excesses.append((low[1] - yaw).maximum(yaw - high[1]) * pitch.deg2rad().cos().abs())
        return torch.stack(excesses).amax(dim=0)

    def _turned(self, angles: Tensor, turn: Tensor) -> Tensor:
        rotation = rotations.composed(torch.cat([angles, turn[..., None]], dim=-1), "zxyx")
        pitch, yaw, roll = rotations.to_angles(rotation)
        return angles.where(turn[..., None] == 0, torch.stack([roll, pitch, yaw], -1))

    def inside(self, angles: Tensor, chart: Tensor) -> Tensor:
        """True `angles` (..., 3) as those of `chart` (...)."""
        angles = torch.cat([angles[..., :2], self.yaws.unwrap(angles[..., 2:])], dim=-1)
        return (
            angles if len(self.poles) == 1 else self._turned(angles, -self.poles[chart].to(angles))
        )

    def true(self, hypotheses: Hypotheses) -> Tensor:
        """(n, k, 6) their poses with true angles."""
        pose = hypotheses.pose
        angles = self.outside(pose[..., 2:5], hypotheses.chart)
        return torch.cat([pose[..., :2], angles, pose[..., 5:]], dim=2)

    def outside(self, angles: Tensor, chart: Tensor) -> Tensor:
        """The true angles (..., 3) of those in `chart` (...)."""
        return (
            angles if len(self.poles) == 1 else self._turned(angles, self.poles[chart].to(angles))
        )


def roll_excess(angles: Tensor, rolls: tuple[float, float]) -> Tensor:
    """About how many degrees (...) true `angles` are from a rotation with such a roll."""
    low, high = rolls
    beyond = rotations.wrap(angles[..., 0] - (low + high) / 2).abs() - (high - low) / 2
    return beyond.clamp_min(0) * angles[..., 1].deg2rad().cos().abs()
