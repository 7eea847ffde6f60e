"""Channels: the kinds of appearance that an estimator can model."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from posetorch.core import constants
from posetorch.core.errors import InputError, choice, positive, whole
from posetorch.core.records import Record
from posetorch.data.frames import Frames
from posetorch.data.views import Views
from posetorch.features.filters import differences, gaussian_blur

# What `Learned` starts from: the logarithms of the colours, as brightness and two hues, all
# with about the same noise.
_OPPONENT = ((0.6, 0.6, 0.6), (0.7, -0.7, 0.0), (0.4, 0.4, -0.8))
_BLACK = 0.1  # Added before the logarithm, to keep the noise of black in bounds.
_FAINT = 0.02  # A difference of those that is just above a camera's noise.


class Channel(Record):
    """Turns images and depth into planes of features. Subclasses define `__call__`.

    One that is also a `torch.nn.Module` may define `forward` instead. Its weights are then part
    of the model that uses it.

    Attributes:
        needs_depth: Whether the planes come from depth.
        intensity: Whether they are proportional to the exposure.
        linear: Whether shrinking the input first gives the same planes.
        spin: For a pair of planes that is a direction, how many times it turns
            when the image turns once.
        noise: The least standard deviation that a localiser assumes of them; by default a
            quarter of their usual size. Stating it lets training change how much they count.
    """

    needs_depth = False
    intensity = False
    linear = False
    spin = 0
    noise: float | None = None

    def __call__(self, images: Tensor, depth: Tensor | None) -> Tensor:
        """Planes (n, c, H, W), NaN where unknown.

        Args:
            images: (n, 1 or 3, H, W) float, from 0 to 1.
            depth: (n, H, W), NaN where it was not measured.
        """
        if isinstance(self, nn.Module):
            return nn.Module.__call__(self, images, depth)
        raise NotImplementedError

    def __repr__(self) -> str:
        listed = ", ".join(f"{k}={v!r}" for k, v in self.arguments().items())
        return f"{type(self).__name__}({listed})"


class Gray(Channel, kind="channel.gray"):
    """Luma, by ITU-R BT.601."""

    intensity = linear = True

    def __call__(self, images: Tensor, depth: Tensor | None = None) -> Tensor:
        if images.shape[1] == 1:
            return images
        red, green, blue = images.split(1, dim=1)
        return (0.299 * red).add(green, alpha=0.587).add(blue, alpha=0.114)


class Color(Channel, kind="channel.color"):
    """Red, green and blue."""

    intensity = linear = True

    def __call__(self, images: Tensor, depth: Tensor | None = None) -> Tensor:
        return images


class Depth(Channel, kind="channel.depth"):
    """Distance along z."""

    needs_depth = linear = True

    def __call__(self, images: Tensor, depth: Tensor | None) -> Tensor:
        assert depth is not None
        return depth[:, None]


class Edges(Channel, kind="channel.edges"):
    """The direction of edges, whichever side is brighter.

    From the structure tensor J, averaged over the colours:
    (Jxx - Jyy, 2 Jxy) / (trace + k^2).

    Args:
        k: The gradient, in full ranges per pixel, at which an edge counts half.
    """

    spin = 2

    def __init__(self, k: float = 0.01) -> None:
        self.k = positive("k", k)

    def __call__(self, images: Tensor, depth: Tensor | None = None) -> Tensor:
        dx, dy = differences(images)
        products = torch.stack([p.sum(dim=1) for p in (dx * dx, dy * dy, dx * dy)], dim=1)
        mixes = constants.like(dx, (1, -1, 0), (0, 0, 2), (1, 1, 0)).expand(len(dx), 3, 3)
        calm = constants.like(dx, (0,), (0,), (images.shape[1] * (2 * self.k) ** 2,))
        direction, strength = (
            calm.baddbmm(mixes, products.flatten(2)).view_as(products).split([2, 1], dim=1)
        )
        return direction / strength


class Learned(Channel, nn.Module, kind="channel.learned"):
    """A small network, for `posetorch.learning.ChannelModule` to train.

    Two hidden layers map each pixel's colour, the strength of its edges and its contrast with
    its surroundings to planes. None of these has a direction, so the planes turn with the image.

    Args:
        planes: How many it gives.
        width: Of each hidden layer.
        seed: Of the first weights.
    """

    noise = 0.04

    def __init__(self, planes: int = 3, width: int = 16, seed: int = 0) -> None:
        nn.Module.__init__(self)
        self.planes, self.width = whole("planes", planes, 1, 64), whole("width", width, 1, 1024)
        self.seed = whole("seed", seed, 0, 2**32)
        random, sizes = torch.Generator().manual_seed(seed), (12, width, width, planes)
        self.weights = nn.ParameterList(
            torch.randn(after, before, generator=random) / before**0.5
            for before, after in pairwise(sizes)
        )
        self.biases = nn.ParameterList(torch.zeros(size, 1) for size in sizes[1:])

    def forward(self, images: Tensor, depth: Tensor | None = None) -> Tensor:
        logs = (images.expand(-1, 3, -1, -1).clamp_min(0) + _BLACK).log()
        mixes = constants.like(logs, *_OPPONENT).expand(len(logs), 3, 3)
        colors = (mixes @ logs.flatten(2)).view_as(logs)
        dx, dy = differences(colors)
        edges = (dx * dx + dy * dy + _FAINT**2).log() / 2 - math.log(_FAINT)
        contrasts = [
            functional.softsign((colors - gaussian_blur(colors, s)) / _FAINT) for s in (1, 3)
        ]
        values = torch.cat([colors, edges, *contrasts], dim=1).flatten(2)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            values = bias.baddbmm(weight.expand(len(values), -1, -1), values)
            values = functional.softsign(values)
        return values.unflatten(2, images.shape[2:])


BY_NAME = {"gray": Gray, "color": Color, "depth": Depth, "edges": Edges, "learned": Learned}


def planes_of(channel: Channel, images: Tensor, depth: Tensor | None) -> Tensor:
    """What `channel` gives, in the images' dtype even if its weights have another."""
    like = next(channel.parameters(), images) if isinstance(channel, nn.Module) else images
    return channel(images.to(like), None if depth is None else depth.to(like)).to(images)


def parse_channels(channels: Any) -> list[Channel] | None:
    """An estimator's `channels` argument: names and `Channel`s, or None."""
    if channels is None:
        return None
    listed = [channels] if isinstance(channels, str | Channel) else channels
    if not isinstance(listed, Sequence) or not listed:
        raise InputError(f"channels: expected a list of channels, got {channels!r}")
    parsed = [
        c if isinstance(c, Channel) else BY_NAME[choice("channels", c, BY_NAME)]() for c in listed
    ]
    if len(set(map(Channel.__repr__, parsed))) < len(parsed):
        raise InputError(f"channels: one is listed twice in {channels!r}")
    return parsed


def channels_for(views: Views, chosen: Sequence[Channel] | None) -> list[Channel]:
    """The `chosen` channels if the views have them, or else all that they have."""
    sample = range(0, len(views), max(1, len(views) // 8))
    colored = any(
        bool((frames.images != frames.images[:, :1]).any()) for frames in views.batches(sample)
    )
    if chosen is None:
        return [Color() if colored else Gray(), *[Depth()] * bool(views.depth_kind)]
    if not views.depth_kind and any(channel.needs_depth for channel in chosen):
        raise InputError("channels: depth is listed, but the views have no depth")
    if not colored and any(isinstance(channel, Color) for channel in chosen):
        raise InputError("channels: color is listed, but the views are gray")
    return list(chosen)


def check_frames(frames: Frames, channels: Sequence[Channel]) -> None:
    """Raise unless `frames` have what the `channels` are made from."""
    if frames.depth is None and any(channel.needs_depth for channel in channels):
        raise InputError("depth: the model has a depth channel, but no depth was given")
    if frames.images.shape[1] == 1 and any(isinstance(c, Color) for c in channels):
        raise InputError(
            f"{frames.source}: a gray image, but the model has a color channel;"
            " fit it with channels=['gray'] for such images"
        )


def check_depth_kind(views: Views, kind: str | None, declared: bool) -> None:
    """Raise if the views' depth is not of the `kind` that the model learnt.

    Bare arrays declare no kind, so they are told apart by their sign.
    """
    if kind is None or views.depth_kind is None:
        return
    given = views.depth_kind
    if not declared:
        lowest, highest = torch.stack(views.first_depth().nan_to_num(0, 0, 0).aminmax()).tolist()
        # Sensors mark holes with 0, and some with -1.
        signed = lowest < 0 and (lowest != -1 or kind == "neighbors")
        given = "neighbors" if signed else "sensor" if highest > 0 else kind
    if given != kind:
        names = {"sensor": "sensor depth", "neighbors": "depth from neighbouring views"}
        raise InputError(f"depth: got {names[given]}, but the model learnt {names[kind]}")


def measured(depth: Tensor, kind: str | None) -> tuple[Tensor, Tensor]:
    """The `depth` with 0 in its holes, and a mask of the rest in the same dtype."""
    filled = depth.nan_to_num(0, 0, 0)
    if kind == "neighbors":
        return filled, torch.ones_like(filled)
    filled = filled.clamp_min(0)
    return filled, filled.detach().sign()
