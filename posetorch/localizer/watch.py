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
_LONGEST = 256  # Frames between searches in a still scene, in case one missed an instance.


def _thumbnail(frames: Frames, found: Instances) -> Tensor:
    """(C, h, w) on the host, NaN around the instances that were `found`."""
    stride = max(1, frames.size[0] // (2 * _ROWS))
    image = to_float(frames.images[..., ::stride, ::stride])
    image = functional.avg_pool2d(image, 2, ceil_mode=True)[0].float().cpu()
    claimed = filters.resize(found.claimed(0.1)[None, None], (image.shape[1], image.shape[2]))
    near = _around(claimed[0]) > 0
    return (image / image.mean().clamp_min(1e-6) / 2).masked_fill(near, torch.nan)


def _around(mask: Tensor) -> Tensor:
    return functional.max_pool2d(mask, 2 * _MARGIN + 1, 1, _MARGIN)


class Watch:
    """Compares each frame with the last one that was searched, beside its instances."""

    def __init__(self) -> None:
        self._searched: Tensor | None = None
        self._idle, self._wait, self._narrowed = 0, _WAITS[0], 0

    def _change(self, frames: Frames, found: Instances) -> Tensor:
        """(h, w) from the last frame that was searched; NaN around the instances of either."""
        now = _thumbnail(frames, found)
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

    def searched(self, frames: Frames, found: Instances, fruitful: bool) -> None:
        """Note a search, and whether it was `fruitful`."""
        self._searched, self._idle = _thumbnail(frames, found), 0
        self._wait = _WAITS[0] if fruitful else min(4 * self._wait, _WAITS[1])
