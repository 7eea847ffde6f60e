"""Dense displacement from the phase of Gabor responses, coarse to fine."""

import math
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.core.cores import share_cores
from posetorch.core.errors import InputError
from posetorch.depth import fields
from posetorch.depth.epipolar import shifts_along
from posetorch.features import filters
from posetorch.geometry.poses import as_tensor

_WAVELENGTH, _SIGMA, _REACH = 4.0, 1.0, 2
_COARSEST = 12  # The pyramid's last level is at least this many pixels on each side.
_JUMPS = (4, 16, 8, 2)
_FAINT = 0.002  # A response of this share of the image's brightness counts half.


def _gabor() -> Tensor:
    """(8, 1, 5, 5): the real parts of four zero-mean filters, then the imaginary parts."""
    steps = torch.arange(-_REACH, _REACH + 1, dtype=torch.float64)
    y, x = torch.meshgrid(steps, steps, indexing="ij")
    window = (-(x * x + y * y) / (2 * _SIGMA**2)).flatten().softmax(0).view_as(x)
    turn = torch.arange(4)[:, None, None] * (math.pi / 4)
    phase = (x * turn.cos() + y * turn.sin()) * (2 * math.pi / _WAVELENGTH)
    waves = torch.cat([phase.cos(), phase.sin()])
    kernels = window * (waves - (window * waves).sum(dim=(1, 2), keepdim=True))
    return kernels[:, None]


def _responses(gray: Tensor) -> Tensor:
    return functional.conv2d(fields.padded(gray, _REACH), constants.constant(gray, _gabor))


def sample(images: Tensor, pixels: Tensor) -> Tensor:
    """`images` (N, C, H, W) at `pixels` (N, 2, h, w), repeating the border."""
    return fields.linear(_doubled(images), pixels, images.shape[2:])


def _doubled(planes: Tensor) -> Tensor:
    """Twice the samples each way, by a windowed sinc.

    Linear interpolation of the result keeps the phase of fine detail, which torch's
    bicubic shifts by up to a twentieth of a pixel.
    """
    places = [tap - 2.75 for tap in range(6)]
    taps = [math.sin(math.pi * p) * math.sin(math.pi * p / 3) / p**2 for p in places]
    for axis in (2, 3):
        reach = (0, 0, 3, 3) if axis == 2 else (3, 3, 0, 0)
        shifted = functional.pad(planes, reach, mode="replicate").unfold(axis, 7, 1)
        halves = []
        for order in (range(6), range(6, 0, -1)):
            total = torch.zeros_like(planes)
            for index, tap in zip(order, taps, strict=True):
                total.add_(shifted[..., index], alpha=tap / sum(taps))
            halves.append(total)
        planes = torch.stack(halves, dim=axis + 1).flatten(axis, axis + 1)
    return planes


def _energy(responses: Tensor) -> Tensor:
    return responses.square().sum(dim=1, keepdim=True).add_(_FAINT**2)


def _propagate(unit: Tensor, neighbor: Tensor, d: Tensor) -> Tensor:
    """Let each pixel take a nearby pixel's displacement where its phases agree better."""
    height, width = d.shape[2:]
    home = filters.pixel_grid(d)

    def agree(pixels: Tensor, unit: Tensor) -> Tensor:
        seen = _responses(fields.linear(neighbor, pixels, (height, width)))
        scale = _energy(seen).rsqrt_()
        return fields.window(seen.mul_(unit).sum(dim=1, keepdim=True).mul_(scale).relu_().square_())

    def agreement(trial: Tensor) -> Tensor:
        return filters.by_bands(agree, _REACH + 2, home + trial, unit)

    best = agreement(d)
    for jump in _JUMPS:
        for trial in fields.around(d, jump):
            score = agreement(trial)
            # The margin keeps noise from choosing where there is nothing to see.
            better = (score > best + 0.005).to(d)
            d, best = d.lerp(trial, better), best.lerp_(score, better)
    return d


def _frequencies(responses: Tensor) -> Tensor:
    """(N, 8, H, W) the slope of each filter's phase in x, and then in y."""
    real, imaginary = responses.chunk(2, dim=1)
    power = real.square() + imaginary.square() + _FAINT**2 / 100
    slopes = []
    for change in filters.differences(responses):
        by_real, by_imaginary = change.chunk(2, dim=1)
        sine = (real * by_imaginary - imaginary * by_real) / (2 * power)
        slopes.append(sine.clamp_(-1, 1).asin_())
    return torch.cat(slopes, dim=1)


def _step(
    neighbor: Tensor, along: Tensor | None, pixels: Tensor, responses: Tensor, *slopes: Tensor
) -> Tensor:
    """Weighted least squares on the phase differences to the doubled `neighbor` at `pixels`.

    Returns:
        (N, 4, H, W): the change in displacement, then the conditioning of its equations
        and the phases' coherence, both from 0 to 1.
    """
    seen = _responses(fields.linear(neighbor, pixels, [side // 2 for side in neighbor.shape[2:]]))
    (a, b), (c, e) = responses.chunk(2, dim=1), seen.chunk(2, dim=1)
    scale = (_energy(responses) * _energy(seen)).rsqrt_()
    cosine, sine = (a * c).addcmul_(b, e), (b * c).addcmul_(a, e, value=-1)
    weight, shift = cosine.hypot(sine).mul_(scale), torch.atan2(sine, cosine)
    pulls = [weight * slope for slope in slopes]
    pairs = [(pulls[0], slopes[0]), (pulls[0], shift)]
    if along is None:
        pairs += [(pulls[1], slopes[1]), (pulls[1], shift), (pulls[0], slopes[1])]
    terms = [(left * right).sum(dim=1) for left, right in pairs]
    sums = fields.window(torch.stack([cosine.sum(dim=1) * scale[:, 0], *terms], dim=1))
    ridge = 0.02
    if along is not None:
        coherence, xx, x = sums.split(1, dim=1)
        return torch.cat([x / (xx + ridge) * along, (xx / 0.3).clamp_max(1), coherence], dim=1)
    coherence, xx, x, yy, y, xy = sums.split(1, dim=1)
    weakest = (xx + yy) / 2 - ((xx - yy) / 2).hypot(xy)
    xx, yy = xx + ridge, yy + ridge
    change = torch.cat([yy * x - xy * y, xx * y - xy * x], dim=1) / (xx * yy - xy * xy)
    return torch.cat([change, (weakest / 0.3).clamp(0, 1), coherence], dim=1)


def _vote(d: Tensor, image: Tensor, trust: Tensor, spacing: int) -> Tensor:
    """Move each pixel to the weighted mode of `d` among nearby pixels of its colour.

    This takes back what the 5 x 5 windows spread across the edges of objects.
    """
    for axis in (3, 2):

        def around(planes: Tensor, axis: int = axis) -> list[Tensor]:
            wide = fields.padded(planes, 2 * spacing).narrow(
                5 - axis, 2 * spacing, planes.shape[5 - axis]
            )
            return [wide.narrow(axis, k * spacing, planes.shape[axis]) for k in range(5)]

        weights = [
            (other - image).abs_().mean(dim=1, keepdim=True).div_(-0.15).exp_() * sure
            for other, sure in zip(around(image), around(trust), strict=True)
        ]
        options = around(d)
        support = [weight.clone() for weight in weights]
        totals = [option * weight for option, weight in zip(options, weights, strict=True)]
        for i, j in combinations(range(5), 2):
            close = (1 - (options[i] - options[j]).abs_().sum(dim=1, keepdim=True) / 2).relu_()
            for one, other in ((i, j), (j, i)):
                share = close * weights[other]
                support[one] += share
                totals[one].addcmul_(options[other], share)
        most, total = support[0], totals[0]
        for count, sums in zip(support[1:], totals[1:], strict=True):
            most, total = most.maximum(count), sums.where(count > most, total)
        mode = total / most
        d = mode.where((mode - d).abs().sum(dim=1, keepdim=True) > 0.75, d)
    return d


def _exposed(image: Tensor) -> Tensor:
    """`image` with a mean of one half."""
    return image / (2 * image.abs().mean(dim=(1, 2, 3), keepdim=True)).clamp_min(1e-12)


def _pyramid(image: Tensor) -> list[Tensor]:
    levels = [_exposed(image).mean(dim=1, keepdim=True)]
    while min(levels[-1].shape[2:]) >= 2 * _COARSEST:
        levels.append(filters.gaussian_blur(levels[-1], 0.8, stride=2))
    return levels[::-1]


def _direction(along: Any, image: Tensor) -> Tensor:
    direction = torch.atleast_2d(as_tensor("along", along)).to(image)
    length = direction.norm(dim=-1, keepdim=True)
    if direction.shape not in ((1, 2), (len(image), 2)) or not (length > 0).all():
        raise InputError(f"along: expected a direction (x, y), or (N, 2), got {along}")
    return (direction / length)[..., None, None]


@torch.no_grad()
def displacement(
    image: Tensor, neighbor: Tensor, along: Any = None, *, precise: bool = False
) -> tuple[Tensor, Tensor]:
    """Where each pixel of `image` is in `neighbor`. It needs no search range.

    Args:
        image, neighbor: (N, C, H, W) float. Their gain and gamma may differ.
        along: The direction (x, y) of all motion, if it is known; or one for each pair.
        precise: With `along`, compare phases, as is always done without it. That takes seven
            times as long, and is closer on curved surfaces with little texture.

    Returns:
        d (N, 2, H, W), x then y, with neighbor[p + d] = image[p], and its reliability
        (N, H, W) from 0 to 1.
    """
    floats = image.is_floating_point() and neighbor.is_floating_point()
    if image.ndim != 4 or image.shape != neighbor.shape or not floats:
        raise InputError(
            f"expected two float batches (N, C, H, W) of one shape, got {image.dtype}"
            f" {tuple(image.shape)} and {neighbor.dtype} {tuple(neighbor.shape)}"
        )
    if not (image.sum() + neighbor.sum()).isfinite():
        raise InputError("the images have NaN or infinite pixels")
    direction = None if along is None else _direction(along, image)
    share_cores()
    if direction is not None and not precise:
        return shifts_along(image, neighbor.to(image), direction)
    d = None
    for ours, theirs in zip(_pyramid(image), _pyramid(neighbor.to(image)), strict=True):
        home = filters.pixel_grid(ours)
        # Both images pass through the same interpolation, so that equal ones match.
        responses = _responses(sample(ours, home.expand(len(ours), -1, -1, -1)))
        if d is None:
            d = torch.zeros_like(ours).repeat(1, 2, 1, 1)
        else:
            d = 2 * fields.linear(d, (home / 2).expand(len(d), -1, -1, -1), d.shape[2:])
            d = _propagate(responses * _energy(responses).rsqrt(), theirs, d)
        step = partial(_step, _doubled(theirs), direction)
        slopes = list(filters.by_bands(_frequencies, 1, responses).chunk(2, dim=1))
        if direction is not None:
            slopes = [slopes[0] * direction[:, :1] + slopes[1] * direction[:, 1:]]
        for _ in range(2 if min(ours.shape[2:]) >= 2 * _COARSEST else 5):
            stepped = filters.by_bands(step, _REACH + 2, home + d, responses, *slopes)
            change, conditioning, coherence = stepped.split([2, 1, 1], dim=1)
            d = d + change
            if direction is None:
                d = fields.median(d)
            else:
                d = fields.median((d * direction).sum(dim=1, keepdim=True)) * direction
    assert d is not None
    d, smoothness = fields.smoothed(d)
    exposed, trust = _exposed(image), coherence.clamp_min(0.01).square()
    for spacing in (5, 2):
        d = filters.by_bands(partial(_vote, spacing=spacing), 2 * spacing, d, exposed, trust)
    agreed = (2 * coherence - 1).clamp(0, 1)
    return d, (agreed * conditioning * fields.inside(home + d) * smoothness)[:, 0]
