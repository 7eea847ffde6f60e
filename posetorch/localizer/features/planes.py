"""What is assumed of each feature plane, and the interface of what computes them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.core.records import Record
from posetorch.features.channels import Channel, Depth
from posetorch.features.pyramid import Layer

LEAST_RISE = 1e-3  # mm: the unit of depth for a part that has no relief at all.
_OWN_NOISE = 0.25  # Of a user's channel, as a share of its usual size: as for brightness.


@dataclass(frozen=True)
class Plane(Record, kind="features.plane"):
    """What is assumed of one plane before any view is seen.

    Attributes:
        noise: The least standard deviation, in the channel's own unit. Planes are divided by it.
        clutter: That of unrelated things, in units of `noise`.
        drift: That of a shift of the whole part, as by exposure; likewise.
        spin: +k and -k for a pair that turns k times as the image does.
        lit: Whether it is a brightness.
        outline: Whether it marks the part's outline, whatever lies behind.
        sensed: Whether it is unknown where depth was not measured.
        counted: False for a plane that only proposes poses. Such planes come last.
    """

    noise: float
    clutter: float
    drift: float = 0.0
    spin: int = 0
    lit: bool = False
    outline: bool = False
    sensed: bool = False
    counted: bool = True

    def finer(self, times: float) -> "Plane":
        """The same plane with that many times less noise."""
        spreads = {"clutter": self.clutter * times, "drift": self.drift * times}
        return replace(self, noise=self.noise / times, **dict[str, Any](spreads))


BRIGHTNESS = Plane(noise=0.2, clutter=4.0, drift=8.0, lit=True)


def column(planes: Sequence[Plane], name: str, like: Tensor) -> Tensor:
    """One attribute of every plane, (C, 1)."""
    return constants.like(like, *((getattr(plane, name),) for plane in planes))


def alike(planes: Sequence[Plane], like: Tensor, *traits: str) -> Tensor:
    """(C, C) 1 for planes that turn alike, come from one source and share the `traits`."""
    kinds = [(abs(p.spin), p.sensed, *(getattr(p, t) for t in traits)) for p in planes]
    return constants.like(like, *(tuple(first == second for second in kinds) for first in kinds))


@dataclass
class Extractor(Record):
    """Turns images and depth into C planes, and one more for where depth is known.

    Attributes:
        depth_unit: For sensor depth, the mm that its planes are measured in.
    """

    channels: list[Channel]
    depth_kind: str | None
    depth_unit: float
    planes: list[Plane]

    @property
    def senses(self) -> bool:
        """Whether the last plane tells where depth was measured."""
        return any(plane.sensed for plane in self.planes)

    def is_sensor(self, channel: Channel) -> bool:
        """Whether `channel` is a depth sensor's, whose distance means nothing."""
        return isinstance(channel, Depth) and self.depth_kind == "sensor"

    def raw(
        self, images: Tensor, depth: Tensor | None, cell: float, outline: Tensor | None = None
    ) -> list[Tensor]:
        """Each channel's planes for cells of that many pixels, then the share with depth.

        `outline` (n, 1, H, W) is added to the images for their edges only.
        """
        raise NotImplementedError

    def layers(
        self,
        images: Tensor,
        depth: Tensor | None,
        masks: Tensor | None,
        outline: Tensor | None,
        cells: Sequence[float],
        scale: float,
    ) -> list[Layer]:
        """The planes for each of `cells`, which halve from one to the next, at one `scale`.

        Float `masks` (n, 1, H, W) become one more plane, filtered like the others.
        """
        raise NotImplementedError

    def recipe(self) -> Hashable:
        """Equal for extractors whose `layers` are; None if they suit this part alone."""
        return None

    def prepared(self, depth: Tensor) -> Tensor:
        """`depth` (n, H, W) as `raw` and `layers` take it, after the work that all scales share."""
        return depth

    def measuring(self, depth: Tensor, cell: float) -> Self:
        """A copy with the units that suit sensor `depth` (n, H, W), which is NaN off the part."""
        raise NotImplementedError

    def describe(self, channel: Channel, sample: Tensor, rendered: bool) -> list[Plane]:
        """The `Plane`s of `channel`, given a `sample` (n, c, h, w) of its output."""
        count = sample.shape[1]
        if channel.intensity:
            return [BRIGHTNESS if rendered else BRIGHTNESS.finer(2)] * count
        spread = float(sample[sample != 0].square().mean().nan_to_num(1).sqrt())
        noise = channel.noise or spread * _OWN_NOISE
        plane = Plane(noise, max(spread / noise, 1 / _OWN_NOISE), sensed=channel.needs_depth)
        spins = (channel.spin, -channel.spin) if channel.spin else (0,) * count
        return [replace(plane, spin=spin) for spin in spins]

    def joined(self, raw: list[Tensor], further: Tensor | None) -> Tensor:
        """(n, C, h, w) in units of noise; then the share with depth if it `senses`; `further`."""
        extra = raw[-1:] * self.senses + ([] if further is None else [further])
        planes = torch.cat(raw[:-1] + extra, dim=1)
        gains = [1 / plane.noise for plane in self.planes] + [1.0] * len(extra)
        return planes.mul_(constants.like(planes, *gains)[:, None, None])
