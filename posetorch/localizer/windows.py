"""Cutting frames into the windows that are searched: around boxes, and within the memory."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from posetorch.localizer.features.dense import SAMPLES_PER_CELL
from posetorch.localizer.features.pyramid import rung
from posetorch.localizer.model.part import Part

WINDOW_BYTES = 2**30  # The most that one window may take; it is the same on every device.
_COPIES = 3  # Of a window's planes or responses that are alive at once, with their padding.
_WORKSPACE = 6  # Copies of one layer's planes while it is computed.
_MARGIN_CELLS = 4.5  # Coarse cells beyond the part that its ring and the blurs reach.
_POSE_MARGIN = 1.2  # Radii: a part between two rungs, or off the axis, is drawn larger.
_BOX_MARGIN = 0.6  # Of a box's side, each way: the backdrop, and a fair sample of the clutter.
_BOX_REACH = 0.25  # Of a box's side: how far the pivot may be from its middle.
_BOX_FILL = (0.7, 2.6)  # The part's diameter over a box's side: from a loose box to an end view.

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Form:
    """What windows must share to be searched as one batch.

    Attributes:
        size: Their height and width.
        scales: The rungs of the ladder that they are searched at.
        reach: As `Scene` has it.
    """

    size: tuple[int, int]
    scales: tuple[float, ...]
    reach: float = 0.0

    def bytes(self, part: Part) -> int:
        """About the most memory that one such window's pyramid and responses take."""
        finest, coarsest = part.levels[-1].cell, part.levels[0].cell
        areas = [math.prod(self.size) / scale**2 for scale in self.scales]
        planes = (len(part.extractor.planes) + 1) * (SAMPLES_PER_CELL / finest) ** 2
        responses = 0 if part.templates is None else len(part.templates.kernels) / coarsest**2
        values = _COPIES * sum(areas) * (planes + responses) + _WORKSPACE * areas[0] * planes
        return int(values * part.levels[0].grid.element_size())


@dataclass(frozen=True)
class Window:
    """A piece of one frame.

    Attributes:
        frame: Its row in the batch.
        corner: The x and y of its first pixel there.
        box: The left, top, right and bottom of a box around the part, in the frame's pixels.
        start: The six numbers of a pose to refine, likewise, with true angles.
        index: Which of several starts that is.
    """

    frame: int
    corner: tuple[int, int]
    form: Form
    box: Box | None = None
    start: tuple[float, ...] | None = None
    index: int | None = None


def around_box(part: Part, whole: Window, box: Sequence[float]) -> Window:
    """The piece of a `whole` frame, and the scales, that a `box` (x, y, width, height) needs.

    Its form comes from a ladder of sides, so that similar boxes share a batch.
    """
    x, y, width, height = box
    side, form = rung(max(width, height)), whole.form
    fill = side / (2 * part.radius)
    scales = tuple(s for s in form.scales if _BOX_FILL[0] < s / fill < _BOX_FILL[1])
    scales = scales or (min(form.scales, key=lambda scale: abs(scale - fill)),)
    across = math.ceil(side + 2 * max(_BOX_MARGIN * side, part.radius * scales[0]))
    corner, size = _square(form.size, x + width / 2, y + height / 2, across)
    reach = _BOX_REACH * side + part.levels[0].cell * scales[-1]
    return Window(whole.frame, corner, Form(size, scales, reach), (x, y, x + width, y + height))


def around_pose(
    part: Part, frame: int, size: tuple[int, int], index: int, start: Sequence[float]
) -> Window:
    """The piece of a `frame` of that `size`, and the one scale, that refining a `start` needs."""
    scale = rung(math.exp(start[5]))
    across = math.ceil(
        2 * scale * (part.radius * _POSE_MARGIN + _MARGIN_CELLS * part.levels[0].cell)
    )
    corner, own = _square(size, start[0], start[1], across)
    return Window(frame, corner, Form(own, (scale,)), start=tuple(start), index=index)


def _square(
    size: tuple[int, int], x: float, y: float, across: int
) -> tuple[tuple[int, int], tuple[int, int]]:
    """The corner and the size of a square about a pixel, moved and cut to lie within `size`."""
    rows, columns = (min(across, limit) for limit in size)
    left = min(max(0, round(x - columns / 2)), size[1] - columns)
    top = min(max(0, round(y - rows / 2)), size[0] - rows)
    return (left, top), (rows, columns)


def within_memory(part: Part, window: Window) -> list[Window]:
    """The `window` as pieces of at most `WINDOW_BYTES`, one of which has the whole part."""
    form = window.form
    if (excess := form.bytes(part) / WINDOW_BYTES) <= 1:
        return [window]
    overlap = math.ceil(2 * form.scales[-1] * (part.radius + _MARGIN_CELLS * part.levels[0].cell))
    side = int(math.sqrt(math.prod(form.size) / excess))
    if side < 3 * overlap and len(form.scales) > 1:  # Tiles would be mostly overlap.
        middle = len(form.scales) // 2
        halves = (replace(form, scales=s) for s in (form.scales[:middle], form.scales[middle:]))
        return [
            piece for half in halves for piece in within_memory(part, replace(window, form=half))
        ]
    starts, sides = [], []
    for length in form.size:
        count = max(1, math.ceil((length - overlap) / max(side - overlap, overlap)))
        sides.append(min(length, math.ceil((length - overlap) / count) + overlap))
        starts.append([round(i * (length - sides[-1]) / max(count - 1, 1)) for i in range(count)])
    tile, (x, y) = replace(form, size=(sides[0], sides[1])), window.corner
    return [
        replace(window, corner=(x + left, y + top), form=tile) for top, left in product(*starts)
    ]


def batched(part: Part, windows: Sequence[Window], budget: int) -> Iterator[list[Window]]:
    """The `windows` in batches of one form, each within `budget` bytes if one window is."""
    groups = defaultdict(list)
    for window in windows:
        groups[window.form].append(window)
    for form, group in groups.items():
        most = max(1, budget // form.bytes(part))
        yield from (group[start : start + most] for start in range(0, len(group), most))
