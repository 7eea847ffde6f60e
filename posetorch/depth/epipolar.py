"""Displacement in a known direction: one number for each pixel, found by matching.

Each pixel is described by four small integers, packed in one 32-bit word. Trying a shift is
then one look-up and a few integer operations. Choices are made by packing too: with a cost in
the high bits and a candidate in the low ones, the least word holds the best candidate.
"""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from itertools import combinations

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.depth import fields
from posetorch.features import filters

_SEARCHED = 20_000  # Pixels of the level on which every shift is tried,
_REACH, _MOST_REACH = 1 / 4, 64  # up to this share of its longer side, or this many pixels.
_JUMPS, _FINEST_JUMPS = (16, 6, 2), (2, 6)
_CONTRAST = 0.22  # The standard deviation that images are brought to.
_FAINT = 0.01  # Detail of this size counts half.
# What a description holds: the slopes along and across, the detail, and in it the gray; the hue.
_ALONG, _ACROSS, _DETAIL, _GRAY, _HUE = 12, 6, 12, 80, 100
_WORST = 28  # No pixel costs more, so a few that are hidden do not decide; and 9 fit in a byte.
_LENGTH_COST = 3  # For each pixel of a searched shift, so that blank areas stay where they are.
_CODE_BITS, _CODE_STEPS = 20, 16  # Of a shift under its cost; and how many steps make a pixel.
_DAMPING, _RIDGE = 0.8, 0.02  # Central differences fall short of the slope of fine detail.
_VOTE_SPACING, _COLOR_STEPS, _ALIKE = 4, 50, 18  # Colours `_ALIKE` steps apart have little say.
_VOTE_STEPS, _AGREED = 8, 16  # Steps to a pixel; shifts `_AGREED` steps apart lend no support.


def _packed(planes: Iterable[Tensor]) -> Tensor:
    """Up to four `planes`, which are overwritten, as the bytes of int32: -31 to 31, plus 32."""
    word, *others = (plane.clamp_(-31, 31).add_(32.5).int() for plane in planes)
    for other in others:
        word = other.add_(word, alpha=256)
    return word


def _distance(first: Tensor, second: Tensor) -> Tensor:
    """uint8: the sum of the absolute differences between the bytes of two `_packed` words."""
    apart = (first.view(torch.int8) - second.view(torch.int8)).abs_().view(torch.int32)
    return apart.mul_(0x01010101).bitwise_right_shift_(24).byte()


def _standardized(image: Tensor) -> tuple[Tensor, ...]:
    """Red, green and blue (N, 1, H, W) about 0, with one contrast whatever the gain and gamma.

    A blank image stays blank, and a gray one gives its plane three times.
    """
    deviation, mean = torch.std_mean(image[..., ::5, ::5], (1, 2, 3), correction=0, keepdim=True)
    gain = _CONTRAST / deviation.maximum(mean.abs() / 5).clamp_min(1e-12)
    planes = (image * gain).sub_(mean * gain).split(1, dim=1)
    return planes[0], planes[(len(planes) - 1) // 2], planes[min(2, len(planes) - 1)]


def _pyramid(red: Tensor, green: Tensor, blue: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Gray and hue, from the level that is searched to the full size."""
    levels = [((red + green).add_(blue).mul_(1 / 3), red - blue)]
    while levels[-1][0][0].numel() > _SEARCHED:
        levels.append((_halved(levels[-1][0]), _halved(levels[-1][1])))
    return levels[::-1]


def _halved(planes: Tensor) -> Tensor:
    planes = fields.padded(planes, 1)
    rows = (planes[:, :, :-2:2] + planes[:, :, 2::2]).add_(planes[:, :, 1:-1:2], alpha=2)
    return (rows[..., :-2:2] + rows[..., 2::2]).add_(rows[..., 1:-1:2], alpha=2).mul_(1 / 16)


def _doubled(planes: Tensor) -> Tensor:
    """Pixel i at 2 i, and a cubic between: linear interpolation alone shifts fine detail."""
    for axis, reach in ((3, (1, 2, 0, 0)), (2, (0, 0, 1, 2))):
        wide = functional.pad(planes, reach, "replicate")
        a, b, c, d = (wide.narrow(axis, start, planes.shape[axis]) for start in range(4))
        between = (b + c).mul_(9 / 16).sub_(a + d, alpha=1 / 16)
        planes = torch.stack([planes, between], dim=axis + 1).flatten(axis, axis + 1)
    return planes


def _described(gray: Tensor, hue: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel's word, and the image's detail with its local contrast divided out."""
    cos, sin = direction.split(1, dim=1)
    dx, dy = filters.differences(gray)
    detail = gray.sub(fields.box_sums(gray, 5), alpha=1 / 25)
    energy = (dx * dx).addcmul_(dy, dy).addcmul_(detail, detail, value=2)
    scale = fields.window(energy).add_(_FAINT**2).rsqrt_()
    detail *= scale
    planes = (
        (dx * (_ALONG * cos)).addcmul_(dy, _ALONG * sin).mul_(scale),
        (dy * (_ACROSS * cos)).addcmul_(dx, -_ACROSS * sin).mul_(scale),
        (gray * _GRAY).add_(detail, alpha=_DETAIL),
        hue * _HUE,
    )
    return _packed(planes), detail


class _Matcher:
    """The costs of shifts between two images' words (N, 1, H, W)."""

    def __init__(self, ours: Tensor, theirs: Tensor, direction: Tensor) -> None:
        self.ours, self.theirs, self.direction = ours, theirs.flatten(), direction
        self.home = torch.arange(ours.numel(), dtype=torch.int32, device=ours.device).view_as(ours)
        self.first, self.last = self.home[..., :1, :1], self.home[..., -1:, -1:]

    def offsets(self, shift: Tensor) -> Tensor:
        """int32: how far along the flattened image each `shift` leads."""
        x, y = ((shift * part).round_().int() for part in self.direction.split(1, dim=1))
        return x.add_(y, alpha=self.ours.shape[3])

    def keys(self, offsets: Tensor, codes: Tensor, side: int) -> Tensor:
        """int32: the cost of `offsets` over windows of that `side`, above their `codes`."""
        places = (offsets + self.home).clamp_min_(self.first).clamp_max_(self.last)
        seen = self.theirs.index_select(0, places.flatten()).view_as(places)
        costs = _distance(seen, self.ours).clamp_max_(_WORST)
        costs = fields.box_sums(costs if side == 3 else costs.short(), side).int()
        return torch.add(codes, costs, alpha=2**_CODE_BITS, out=costs)

    def searched(self, like: Tensor) -> Tensor:
        """The best of all whole shifts at each pixel; of equals, about the shortest."""
        reach = min(int(_REACH * max(like.shape[2:])), _MOST_REACH)
        shifts = torch.arange(-reach, reach + 1).to(like)[None, :, None, None]
        codes = _coded(shifts).add_(shifts.abs().int(), alpha=_LENGTH_COST << _CODE_BITS)
        return _decoded(self.keys(self.offsets(shifts), codes, 5).amin(dim=1, keepdim=True), like)

    def propagated(self, shift: Tensor, jumps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Each pixel takes a shift from `jumps` away where it costs less: shifts and costs."""
        best = None
        for jump in jumps:
            codes, offsets = _coded(shift), self.offsets(shift)
            if best is None:
                best = self.keys(offsets, codes, 3)
            for trial in zip(fields.around(offsets, jump), fields.around(codes, jump), strict=True):
                best = self.keys(*trial, side=3).clamp_max_(best)
            shift = _decoded(best, shift)
        assert best is not None
        return shift, (best >> _CODE_BITS).to(shift).mul_(1 / (9 * _WORST))


def _coded(shift: Tensor) -> Tensor:
    return (shift * _CODE_STEPS).add_(2 ** (_CODE_BITS - 1) + 0.5).int()


def _decoded(keys: Tensor, like: Tensor) -> Tensor:
    codes = (keys & (2**_CODE_BITS - 1)).to(like)
    return codes.sub_(2 ** (_CODE_BITS - 1)).mul_(1 / _CODE_STEPS)


def _voted(shift: Tensor, colors: Sequence[Tensor], cost: Tensor) -> Tensor:
    """Move each pixel to the weighted mode of `shift` among nearby pixels of its colour.

    This takes back what the windows spread across the edges of objects.
    """
    color = _packed(plane * _COLOR_STEPS for plane in colors)
    trust = (1 - cost).square_().mul_(15).add_(1).short()  # Small, so that sums fit in int16.
    codes = (shift * _VOTE_STEPS).round_().short()
    for axis in (3, 2):
        five = partial(_five, axis=axis)
        weights = [
            sure * _ALIKE if k == 2 else _likeness(other, color).mul_(sure)
            for k, (other, sure) in enumerate(zip(five(color), five(trust), strict=True))
        ]
        options, support = five(codes), [weight * _AGREED for weight in weights]
        for i, j in combinations(range(5), 2):
            close = (_AGREED - (options[i] - options[j]).abs_()).clamp_min_(0)
            support[i].addcmul_(close, weights[j])
            support[j].addcmul_(close, weights[i])
        pairs = zip(five(codes.int() & 0xFFFF), support, strict=True)
        keys = (option.add(votes.int(), alpha=2**16) for option, votes in pairs)
        codes = reduce(torch.maximum, keys).short()
    move = codes.to(shift).mul_(1 / _VOTE_STEPS).sub_(shift)
    return shift + functional.hardshrink(move, 0.75)


def _likeness(first: Tensor, second: Tensor) -> Tensor:
    """int16, from 1 to `_ALIKE`, of two words of colour."""
    return (_ALIKE - _distance(first, second).clamp_max_(_ALIKE - 1)).short()


def _five(planes: Tensor, axis: int) -> list[Tensor]:
    """The values of five evenly spaced pixels along an `axis`, with each pixel the middle one."""
    reach = (2 * _VOTE_SPACING,) * 2
    wide = functional.pad(planes, (*reach, 0, 0) if axis == 3 else (0, 0, *reach), "replicate")
    return [wide.narrow(axis, k * _VOTE_SPACING, planes.shape[axis]) for k in range(5)]


def _refined(shift: Tensor, ours: Tensor, seen: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """A Lucas-Kanade step from our detail to that `seen` at `shift`, and its conditioning."""
    (dx, dy), (cos, sin) = filters.differences(ours + seen), (direction / 4).split(1, dim=1)
    slope = dx.mul_(cos).addcmul_(dy, sin)
    squares, pull = (fields.box_sums(slope * other, 5) for other in (slope, ours - seen))
    step = pull.div_(squares + _RIDGE).mul_(_DAMPING).clamp_(-1, 1)
    return fields.median(step.add_(shift)), squares


def shifts_along(image: Tensor, neighbor: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """As `displacement`, for unit vectors `direction` (N or 1, 2, 1, 1)."""
    colors = _standardized(image)
    levels = list(zip(_pyramid(*colors), _pyramid(*_standardized(neighbor)), strict=True))
    for number, level in enumerate(levels):
        (words, ours), (other_words, theirs) = (_described(*side, direction) for side in level)
        matcher, home = _Matcher(words, other_words, direction), filters.pixel_grid(ours)
        if not number:
            shift = fields.median(matcher.searched(ours))
        else:
            halves = (home / 2).expand(len(ours), -1, -1, -1)
            shift = fields.linear(2 * shift, halves, shift.shape[2:])
        if finest := number == len(levels) - 1:
            shift, cost = matcher.propagated(shift, _FINEST_JUMPS)
            shift, theirs = fields.smoothed(_voted(shift, colors, cost))[0], _doubled(theirs)
        elif number:
            shift = matcher.propagated(shift, _JUMPS)[0]
        pixels = torch.addcmul(home, shift, direction)
        seen = fields.linear(theirs, pixels * 2 if finest else pixels, theirs.shape[2:])
        shift, conditioning = _refined(shift, ours, seen, direction)
    shift, smoothness = fields.smoothed(shift)
    misfit = fields.box_sums((ours - seen).square_(), 5)
    agreed = (1 - misfit.div_(fields.box_sums(ours * ours, 5).add_(0.05))).relu_()
    # Beside an edge, a window may have matched the other side of it, and well.
    beside = reduce(torch.minimum, fields.around(smoothness, _VOTE_SPACING)).sqrt_()
    factors = (smoothness, beside, conditioning.div_(0.3).clamp_max_(1), fields.inside(pixels))
    return shift * direction, reduce(Tensor.mul_, factors, agreed)[:, 0]
