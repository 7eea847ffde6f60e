"""Batches of equally sized pictures, decoded ahead of the work on them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from posetorch.core.errors import InputError
from posetorch.data.stacks import Stack
from posetorch.geometry.poses import as_tensor

_Row = list[Tensor | None]
_NEAREST = 8.0  # mm. No sensor measures nearer, and a scene in metres is seldom further.
_FEW = 16  # Frames whose samples the host checks sooner than a GPU starts to.


@dataclass
class Frames:
    """What an estimator works on at a time.

    Attributes:
        images: (n, 1 or 3, H, W), uint8 or float from 0 to 1.
        depth: (n, H, W) float, as the user gave it.
        masks: (n, H, W) bool, true on the object.
        rows: Each frame's row in its `Views`.
        source: The first frame's name, for messages.
    """

    images: Tensor
    depth: Tensor | None
    masks: Tensor | None
    rows: Sequence[int]
    source: str

    def __len__(self) -> int:
        return len(self.rows)

    def each(self) -> Iterator["Frames"]:
        """The frames one at a time."""
        for index, row in enumerate(self.rows):
            depth, masks = (
                part if part is None else part[index : index + 1]
                for part in (self.depth, self.masks)
            )
            yield Frames(self.images[index : index + 1], depth, masks, [row], self.source)

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        return self.images.shape[2], self.images.shape[3]


def parse_boxes(boxes: Any, count: int) -> Tensor:
    """(count, 4) boxes as x, y, width and height."""
    parsed = torch.atleast_2d(as_tensor("boxes", boxes, torch.float32)).cpu()
    if parsed.shape != (count, 4):
        raise InputError(
            f"boxes: expected ({count}, 4) as x, y, width, height, one for each image,"
            f" got {tuple(parsed.shape)}"
        )
    if not (parsed.isfinite().all() and (parsed[:, 2:] > 0).all()):
        raise InputError("boxes: expected finite numbers and a positive width and height")
    return parsed


def to_float(images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Pixels from 0 to 1."""
    if images.dtype != torch.uint8:
        return images.to(dtype)
    return images.to(dtype).div_(255)


def to_bytes(images: Tensor) -> Tensor:
    """Pixels from 0 to 255."""
    if images.dtype == torch.uint8:
        return images
    return (images * 255).round_().clamp_(0, 255).to(torch.uint8)


def read_ahead[T](read: Callable[[int], T], rows: Sequence[int]) -> Iterator[T]:
    """Yield `read(row)` for each row in order, from threads that stay a little ahead."""
    if len(rows) == 1:
        yield read(rows[0])
        return
    threads = min(8, torch.get_num_threads())
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[T]] = deque()
        for row in rows:
            pending.append(pool.submit(read, row))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def batches(
    stacks: tuple[Stack, Stack | None, Stack | None],
    rows: Sequence[int],
    pixels: int,
    device: torch.device | str,
    sensor: bool = False,
) -> Iterator[Frames]:
    """Cut `rows` of the images, depth and masks into batches of about `pixels`.

    The depth of a `sensor` must be in millimetres.
    """
    in_memory = all(s is None or isinstance(s.rows, Tensor) for s in stacks)
    for run, parts in (_slices if in_memory else _decoded)(stacks, rows, pixels):
        images, depth, masks = (p if p is None else p.to(device) for p in parts)
        assert images is not None
        source = stacks[0].name(run[0])
        for name, plane in (("depth", depth), ("mask", masks)):
            if plane is not None and plane.shape[1:] != images.shape[2:]:
                raise InputError(
                    f"{source}: the image is {images.shape[3]} x {images.shape[2]}, but"
                    f" its {name} is {plane.shape[2]} x {plane.shape[1]}"
                )
        if sensor and parts[1] is not None:
            _check_millimetres(parts[1], source)
        if images.shape[1] == 4:
            opaque = to_float(images[:, 3]) > 0.5
            masks = opaque if masks is None and not opaque.all() else masks
            images = images[:, :3]
        yield Frames(images, depth, masks, run, source)


def _check_millimetres(depth: Tensor, source: str) -> None:
    step = max(1, min(depth.shape[1:]) // 32)
    some = depth.detach()[:, ::step, ::step]
    some = (some.cpu() if len(some) < _FEW else some).nan_to_num(0, 0, 0)
    near, far = ((some > 0) & (some < _NEAREST)).sum((1, 2)), (some >= _NEAREST).sum((1, 2))
    signed = ((some < 0) & (some != -1)).any()  # It is of another kind, which the model names.
    if (near > far).any() & ~signed:
        raise InputError(
            f"{source}: most of its depth is under {_NEAREST:g}, so it seems to be in metres."
            " Depth is in millimetres: multiply it, or its depth_scale, by 1000"
        )


def _slices(
    stacks: Sequence[Stack | None], rows: Sequence[int], pixels: int
) -> Iterable[tuple[Sequence[int], _Row]]:
    tensors = [s and s.rows for s in stacks]
    assert isinstance(tensors[0], Tensor)
    step = max(1, pixels // (tensors[0].shape[2] * tensors[0].shape[3]))
    for start in range(0, len(rows), step):
        run = rows[start : start + step]
        cut = [s and s.select(run).rows for s in stacks]
        yield run, [part if isinstance(part, Tensor) else None for part in cut]


def _decoded(
    stacks: Sequence[Stack | None], rows: Sequence[int], pixels: int
) -> Iterable[tuple[Sequence[int], _Row]]:
    def read(row: int) -> _Row:
        return [None if stack is None else stack.read(row) for stack in stacks]

    def form(row: _Row) -> list[tuple[torch.Size, torch.dtype, torch.device]]:
        return [(part.shape, part.dtype, part.device) for part in row if part is not None]

    def joined() -> _Row:
        kinds = zip(*held, strict=True)
        return [None if kind[0] is None else torch.stack(kind) for kind in kinds]

    held: list[_Row] = []
    start = 0
    for row in read_ahead(read, rows):
        area = form(row)[0][0][1:].numel()
        if held and (form(row) != form(held[0]) or (len(held) + 1) * area > pixels):
            yield rows[start : start + len(held)], joined()
            start, held = start + len(held), []
        held.append(row)
    if held:
        yield rows[start:], joined()
