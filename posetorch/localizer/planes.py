"""From frames to feature planes, in units of the noise that we always allow."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.core.records import Record
from posetorch.features import filters
from posetorch.features.channels import Channel, Depth, Edges, measured
from posetorch.features.wavelets import low_pass, wavelet_features

_LOG_OFFSET = 0.1
_OPPONENT = ((1 / 3, 1 / 3, 1 / 3), (2**-0.5, -(2**-0.5), 0.0), (6**-0.5, 6**-0.5, -2 * 6**-0.5))


@dataclass
class Plane(Record):
    """What is assumed of one plane before any view is seen.

    Attributes:
        noise: The least standard deviation, in the channel's own unit.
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


_BRIGHTNESS = Plane(noise=0.2, clutter=4.0, drift=8.0, lit=True)
_HUE = Plane(noise=0.09, clutter=3.0, drift=1.5)
_EDGE = Plane(noise=0.06, clutter=5.0, outline=True)
_SLOPE = Plane(noise=0.08, clutter=4.0, sensed=True)


def alike(extractor: "Extractor", *traits: str) -> Tensor:
    """(C, C) bool: which planes turn alike, come from one source and share the `traits`."""
    kinds = [(abs(p.spin), p.sensed, *(getattr(p, t) for t in traits)) for p in extractor.planes]
    return torch.tensor([[first == second for second in kinds] for first in kinds])


def _column(extractor: "Extractor", name: str) -> Tensor:
    return torch.tensor([[getattr(p, name)] for p in extractor.planes], dtype=torch.float64)


@dataclass
class Extractor(Record):
    """Turns images and depth into C planes, and one more for where depth is known.

    Attributes:
        taps: The Johnston filter's length, or None for dense Gaussian features.
        depth_unit: For sensor depth, the usual step in mm between dense samples, or
            the part's extent in mm under wavelets.
    """

    channels: list[Channel]
    depth_kind: str | None
    taps: int | None
    depth_unit: float
    planes: list[Plane]

    def __post_init__(self) -> None:
        self._held: dict[Hashable, Tensor] = {}

    @property
    def senses(self) -> bool:
        """Whether the last plane tells where depth was measured."""
        return any(plane.sensed for plane in self.planes)

    def derived(self, like: Tensor, make: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """`make(self, *arguments)` as `constants.constant` keeps it."""
        key = (make, arguments, like.device, like.dtype)
        if (held := self._held.get(key)) is None:
            with torch.inference_mode(False):
                held = self._held[key] = make(self, *arguments).to(like)
        return held

    def each(self, name: str, like: Tensor) -> Tensor:
        """One attribute of every plane, (C, 1)."""
        return self.derived(like, _column, name)

    def is_sensor(self, channel: Channel) -> bool:
        """Whether `channel` is a depth sensor's, whose distance means nothing."""
        return isinstance(channel, Depth) and self.depth_kind == "sensor"

    def describe(
        self, channel: Channel, sample: Tensor, counted: bool, rendered: bool
    ) -> list[Plane]:
        """The `Plane`s of `channel`, given a `sample` (n, c, h, w) of its output."""
        count = sample.shape[1]
        if channel.intensity:
            opponent = count == 3 and not self.taps
            planes = [_BRIGHTNESS, _HUE, _HUE] if opponent else [_BRIGHTNESS] * count
            # A photo is nearer to another photo than to a rendering of the CAD file.
            return planes if rendered else [plane.finer(2) for plane in planes]
        spins = (channel.spin, -channel.spin) if channel.spin else (0,) * count
        if isinstance(channel, Edges):
            plane = replace(_EDGE, counted=counted)
        elif self.is_sensor(channel) and not self.taps:
            plane, spins = (_SLOPE if rendered else _SLOPE.finer(2.5)), (1, -1)
        else:
            spread = float(sample[sample != 0].square().mean().nan_to_num(1).sqrt())
            plane = Plane(spread / 4, 4.0, sensed=channel.needs_depth)
        return [replace(plane, spin=spin) for spin in spins]

    def raw(
        self,
        images: Tensor,
        depth: Tensor | None,
        size: tuple[int, int] | int,
        outline: Tensor | None = None,
    ) -> list[Tensor]:
        """Each channel's planes, and last the share of depth that was measured.

        Args:
            size: That of dense planes, or the cell of wavelets.
            outline: (n, 1, H, W) added to the images for their edges only.
        """
        if isinstance(size, int):
            given = torch.ones_like(images[:, 0]) if depth is None else depth
            planes = [self._wavelets(c, images, given, size) for c in self.channels]
            return [*planes, torch.full_like(planes[0][:, :1], depth is not None)]
        images = filters.resize(images, size)
        # A dim frame, such as 12 bits in a 16-bit file, is brought up to half range.
        peak = images.amax(dim=(1, 2, 3), keepdim=True)
        images = images / (2 * peak).clamp(1 / 256, 1)
        local = share = torch.zeros_like(images[:, :1])
        if depth is not None and self.depth_kind is not None:
            both = torch.stack(measured(depth, self.depth_kind), dim=1)
            total, share = filters.resize(both, size).split(1, dim=1)
            local = total / share.clamp_min(1e-6)
        planes = []
        for channel in self.channels:
            if self.is_sensor(channel):
                planes.append(self._slopes(local, share))
            elif channel.needs_depth:
                holed = local.where(share > 0, torch.nan)[:, 0]
                planes.append(self._dense(channel, images, holed))
            elif isinstance(channel, Edges) and outline is not None:
                outlined = images + filters.resize(outline, size)
                planes.append(self._dense(channel, outlined, None))
            else:
                planes.append(self._dense(channel, images, None))
        return [*planes, share]

    def __call__(
        self,
        images: Tensor,
        depth: Tensor | None,
        size: tuple[int, int] | int,
        outline: Tensor | None = None,
    ) -> Tensor:
        """`raw`, joined and scaled: (n, C, h, w), or C + 1 if it `senses`."""
        *planes, share = self.raw(images, depth, size, outline)
        joined = torch.cat(planes + [share] * self.senses, dim=1)
        gains = [1 / plane.noise for plane in self.planes] + [1.0] * self.senses
        return joined * constants.like(joined, *gains)[:, None, None]

    def _dense(self, channel: Channel, images: Tensor, depth: Tensor | None) -> Tensor:
        if isinstance(channel, Edges):  # Of what the model sees: gray if it is gray.
            seen = [c for c in self.channels if c.intensity]
            images = seen[0](images, None) if len(seen) == 1 else images
        planes = channel(images, depth)
        if not channel.intensity:
            return planes if isinstance(channel, Edges) else planes.nan_to_num()
        logs = (planes.clamp_min(0) + _LOG_OFFSET).log()
        if logs.shape[1] != 3:
            return logs
        return (constants.like(logs, *_OPPONENT) @ logs.flatten(2)).view_as(logs)

    def _slopes(self, depth: Tensor, share: Tensor) -> Tensor:
        """The saturated gradient of depth, which does not change with distance.

        Where measurements end the surface is taken to fall away, as it does before a
        far wall, so that an outline looks the same with a wall and without.
        """
        sums = [part.sum(dim=(2, 3), keepdim=True) for part in (share.square(), share)]
        cover = (share / (0.6 * sums[0] / sums[1]).nan_to_num(1)).clamp_max(1)
        holed = depth.where(share > 1e-3, torch.nan)
        rises = torch.cat(filters.differences(holed), dim=1).nan_to_num(0)
        falls = torch.cat(filters.differences(cover), dim=1)
        slopes = rises / (2 * self.depth_unit) - 8 * falls
        return slopes * (1 + slopes.square().sum(dim=1, keepdim=True)).rsqrt()

    def _wavelets(self, channel: Channel, images: Tensor, depth: Tensor, cell: int) -> Tensor:
        assert self.taps is not None
        if self.is_sensor(channel):
            return wavelet_features(self._relief(depth), cell, self.taps)
        if self.depth_kind == "sensor":
            depth = depth.where(depth > 0, torch.nan)
        planes = channel(images, depth).nan_to_num(0, 0, 0)
        transform = wavelet_features if channel.intensity else low_pass
        return transform(planes, cell, self.taps)

    def _relief(self, depth: Tensor) -> Tensor:
        """Sensor depth as a picture: 1 at the nearest point, 1/4 far behind it."""
        both = torch.stack(measured(depth, "sensor"), dim=1)
        total, share = functional.avg_pool2d(both, 3, 1, 1).split(1, dim=1)
        filled = (total / share.clamp_min(1e-6)).where(share > 0.4, torch.inf)
        behind = filled - filled.amin(dim=(2, 3), keepdim=True).nan_to_num(posinf=0)
        return 1 - 0.75 * (behind / self.depth_unit).clamp_max(1)
