"""When a tracker searches the whole frame, which takes as long as following for many frames."""

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.data.frames import Frames, to_float
from posetorch.features import filters
from posetorch.localizer.instances import Instances

_ROWS = 60  # Of a thumbnail: the smallest part that is searched for fills a few of its pixels.
_CHANGE = 0.06  # Of a thumbnail's range: more than a sensor's noise and a flickering lamp.
_MARGIN = 3  # Its pixels around an instance, whose blur and shadow move with it.
_WAITS = (2, 32)  # Frames between searches in a changing scene: at first, and after vain ones.
_NARROWED = 3  # Searches in a row that skip what is still, where an instance may have been missed.
_NOTED = 8  # Frames between looks at the scenery, in which a part uncovers some more of it.
_LONGEST = 256  # Frames between searches in a still scene, in case one missed an instance.


def _thumbnail(frames: Frames) -> Tensor:
    """(C, h, w) on the host."""
    stride = max(1, frames.size[0] // (2 * _ROWS))
    image = to_float(frames.images[..., ::stride, ::stride])
    image = functional.avg_pool2d(image, 2, ceil_mode=True)[0].float().cpu()
    return image / image.mean().clamp_min(1e-6) / 2


def _beside(frames: Frames, found: Instances) -> Tensor:
    """The `_thumbnail`, NaN around the instances that were `found`."""
    image = _thumbnail(frames)
    claimed = filters.resize(found.claimed(0.1)[None, None], (image.shape[1], image.shape[2]))
    return image.masked_fill(_around(claimed[0]) > 0, torch.nan)


def _around(mask: Tensor) -> Tensor:
    return functional.max_pool2d(mask, 2 * _MARGIN + 1, 1, _MARGIN)


class Watch:
    """Compares each frame with the last one that was searched, beside its instances."""

    def __init__(self) -> None:
        self._searched: Tensor | None = None
        self._scenery: Tensor | None = None
        self._idle, self._wait, self._narrowed, self._rested = 0, _WAITS[0], 0, 0

    def _change(self, frames: Frames, found: Instances) -> Tensor:
        """(h, w) from the last frame that was searched; NaN around the instances of either."""
        now = _beside(frames, found)
        if self._searched is None or now.shape != self._searched.shape:
            return torch.ones_like(now[0])
        return (now - self._searched).abs().amax(dim=0)

    def due(self, frames: Frames, found: Instances, urgent: bool, missing: bool) -> bool:
        """Whether to search now. If an instance is `missing`, any change is worth a search."""
        self._idle += 1
        if urgent or self._searched is None or self._idle >= _LONGEST:
            return True
        if self._idle < self._wait and not missing:
            return False
        if (self._change(frames, found) > _CHANGE).any():
            return True
        self._wait = _WAITS[0]
        return False

    def still(self, frames: Frames, found: Instances) -> Tensor | None:
        """(h, w) 1 for what the next search may skip. That leaves a moving part less clutter."""
        change = self._change(frames, found)
        skipped = 1 - _around((change.nan_to_num(1) > _CHANGE)[None].float())[0]
        if not (skipped.any() and (change > _CHANGE).any()) or self._narrowed == _NARROWED:
            self._narrowed = 0
            return None
        self._narrowed += 1
        return skipped

    def rest(self, frames: Frames, found: Instances) -> None:
        """Note a frame whose instances are all `found`, so that the rest of it is scenery."""
        if self._rested % _NOTED == 0:
            now, before = _beside(frames, found), self._scenery
            if before is not None and before.shape == now.shape:
                now = now.where(now.isfinite(), before)
            self._scenery = now
        self._rested += 1

    def scenery(self, frames: Frames, found: Instances) -> Tensor | None:
        """For each of the blocks of what is `found`, how much of it is scenery as it was noted."""
        now = _thumbnail(frames)
        if self._scenery is None or now.shape != self._scenery.shape:
            return None
        same = (now - self._scenery).abs().amax(dim=0) <= _CHANGE
        return found.in_blocks(same.float()).flatten()

    def searched(self, frames: Frames, found: Instances, fruitful: bool) -> None:
        """Note a search, and whether it was `fruitful`."""
        self._searched, self._idle = _beside(frames, found), 0
        self._wait = _WAITS[0] if fruitful else min(4 * self._wait, _WAITS[1])
