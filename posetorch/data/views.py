"""`Views`: images of one part, with their poses and labels."""

import copy
import json
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from posetorch.core.errors import InputError, choice, positive
from posetorch.core.progress import track
from posetorch.data import frames, stacks
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import ANGLES, QUANTITIES, Poses, as_tensor

DEPTH_KINDS = ("sensor", "neighbors")
SPLITS = ("train", "val", "test")
_YES = ("yes", "y", "true", "t", "1", "1.0")


class Views:
    """Labelled images. Files are read when their pixels are first needed.

    Args:
        images: Tensors, arrays, Pillow images or paths; see docs/conventions.md.
        depth: (N, H, W) mm along z, or paths.
        masks: (N, H, W), true on the object, or paths. By default the images' alpha.
        camera: A `Camera`, or its 3 x 3 matrix.
        mesh: The part's `Mesh`, in millimetres and in its file's own frame.
        depth_scale: Millimetres per unit of `depth`. Left at 1, depth files take the one in the
            camera's file, if that has one.
        depth_kind: "sensor", or "neighbors" for the signed depth of a moving camera.
        bgr: Whether colour comes in OpenCV's order.
        exif: The frame that the camera, depth and poses are in where a photo has an EXIF turn:
            "stored", as the sensor gave it, or "upright", as a viewer shows it. By default such
            a photo is set upright, or refused if there is a camera or depth.
        names: What to call each image in tables and reports.
        columns: Pose columns, which go to `poses`; any others go to `labels`.
    """

    def __init__(
        self,
        images: Any,
        *,
        depth: Any = None,
        masks: Any = None,
        camera: Any = None,
        mesh: Any = None,
        depth_scale: float = 1.0,
        depth_kind: str = "sensor",
        bgr: bool = False,
        exif: str | None = None,
        names: Sequence[str] | None = None,
        **columns: Any,
    ) -> None:
        self.camera = None if camera is None else Camera.of(camera)
        self._exif = None if exif is None else choice("exif", exif, ("stored", "upright"))
        turn = exif or ("upright" if camera is None and depth is None else "refuse")
        self._images = stacks.image_stack(images, bgr, turn)
        self._depth = self._masks = self.depth_kind = None
        if depth is not None:
            self.depth_kind = choice("depth_kind", depth_kind, DEPTH_KINDS)
            scale = positive("depth_scale", depth_scale)
            stated = self.camera.depth_scale if self.camera and scale == 1 else None
            self._depth = stacks.depth_stack(depth, scale, stated or scale, turn)
        if masks is not None:
            self._masks = stacks.mask_stack(masks, turn)
        self.mesh = mesh
        self._names = names
        count = len(self._images)
        given = {name: value for name, value in columns.items() if value is not None}
        posed = {n: _pose(n, v, count) for n, v in given.items() if n in QUANTITIES}
        self.labels = {n: _label(v, count) for n, v in given.items() if n not in posed}
        others = {"depth": self._depth, "masks": self._masks, "names": names}
        for name, column in (posed | self.labels | others).items():
            if column is not None and len(column) != count:
                raise InputError(f"{name}: {len(column)} rows for {count} images")
        self.poses = Poses(**posed)
        if not self.rendered:
            _question_radians(posed)

    def __len__(self) -> int:
        return len(self._images)

    def _contents(self) -> str:
        extras = {"depth": self._depth, "masks": self._masks, "camera": self.camera}
        has = [*self.poses.columns, *sorted(self.labels), *filter(extras.get, extras)]
        return ", ".join(has)

    def __repr__(self) -> str:
        return f"Views({len(self)} images; {self._contents()})"

    def __getitem__(self, key: Any) -> "Views":
        """The rows that an index, a slice, a list of indices or a bool mask picks."""
        rows: Sequence[int] = range(len(self))
        if isinstance(key, slice):
            rows = rows[key]
        else:
            index = key.cpu().numpy() if isinstance(key, Tensor) else key
            rows = np.arange(len(self))[index].reshape(-1).tolist()
        part = copy.copy(self)
        for cached in ("images", "depth", "masks", "names"):
            vars(part).pop(cached, None)
        part._images = self._images.select(rows)
        part._depth = self._depth and self._depth.select(rows)
        part._masks = self._masks and self._masks.select(rows)
        part._names = [self.names[row] for row in rows]
        part.poses = self.poses[list(rows)]
        part.labels = {n: [v[row] for row in rows] for n, v in self.labels.items()}
        return part

    @staticmethod
    def cat(parts: Sequence["Views"]) -> "Views":
        """The rows of all `parts`, which must agree in their columns, camera and mesh."""
        if len({(part._contents(), part.depth_kind) for part in parts}) != 1:
            raise InputError(f"cannot join views with different columns: {parts}")
        joined = parts[0][:0]
        for name in ("camera", "mesh"):
            given = {getattr(part, name) for part in parts} - {None}
            if len(given) > 1:
                raise InputError(f"cannot join views that differ in their {name}: {given}")
            setattr(joined, name, next(iter(given), None))
        for name in ("_images", "_depth", "_masks"):
            if getattr(parts[0], name) is not None:
                setattr(joined, name, stacks.cat([getattr(p, name) for p in parts]))
        joined.poses = Poses.cat([part.poses for part in parts])
        for name in joined.labels:
            joined.labels[name] = [label for p in parts for label in p.labels[name]]
        return joined

    def split(self, name: str) -> "Views":
        """The rows whose `split` label is `name`."""
        if "split" not in self.labels:
            raise InputError("the views have no split column")
        present = self.labels["split"]
        if name not in present:
            raise InputError(f"no row has split = {name}; the rows have {sorted(set(present))}")
        return self[[row for row, split in enumerate(present) if split == name]]

    def split_or_all(self, name: str) -> "Views":
        """As `split`, but every row if there is no split column."""
        return self.split(name) if "split" in self.labels else self

    def with_depth(self, depth: Any, kind: str = "sensor") -> "Views":
        """A copy with other depth maps, or with none."""
        other = (self if depth is None else self.calibrated())[:]
        checked = Views(
            self._images.rows, depth=depth, depth_kind=kind, camera=self.camera, exif=self._exif
        )
        other._depth, other.depth_kind = checked._depth, checked.depth_kind
        return other

    def calibrated(self) -> "Views":
        """The views, for use with a camera or depth: an EXIF turn is refused without `exif`."""
        other = copy.copy(self)
        other._images = replace(self._images, exif=self._exif or "refuse")
        return other

    def first_depth(self) -> Tensor:
        """(H, W) the first row's depth, on the device that it was given on."""
        assert self._depth is not None
        return self._depth.read(0)

    @cached_property
    def names(self) -> Sequence[str]:
        """What each image is called."""
        return self._names or [self._images.name(row) for row in range(len(self))]

    @property
    def rendered(self) -> bool:
        """Whether the column `rendered` says that every view is a rendering."""
        cells = self.labels.get("rendered") or ["no"]
        return all(str(cell).strip().lower() in _YES for cell in set(cells))

    @property
    def files(self) -> list[Path]:
        """Every file that the views read."""
        held = [s.rows for s in (self._images, self._depth, self._masks) if s]
        listed = [rows for rows in held if isinstance(rows, list)]
        return [row for rows in listed for row in rows if isinstance(row, Path)]

    @cached_property
    def images(self) -> Tensor | list[Tensor]:
        """(N, C, H, W), uint8 or float; a list if the images differ in shape."""
        return _whole(self._images)

    @cached_property
    def depth(self) -> Tensor | list[Tensor] | None:
        """(N, H, W) float, of the kind `depth_kind`."""
        return None if self._depth is None else _whole(self._depth)

    @cached_property
    def masks(self) -> Tensor | list[Tensor] | None:
        """(N, H, W) bool."""
        if self._masks is not None:
            return _whole(self._masks)
        alphas: list[Tensor] = []
        for batch in self.batches():
            if batch.masks is None:
                return None
            alphas += batch.masks
        return stacks.joined(alphas)

    def batches(
        self,
        rows: Sequence[int] | None = None,
        *,
        pixels: int = 2**22,
        device: torch.device | str = "cpu",
        label: str = "reading",
    ) -> Iterator[frames.Frames]:
        """`Frames` of about `pixels` pixels each, in the order of `rows`."""
        rows = range(len(self)) if rows is None else rows
        held = (self._images, self._depth, self._masks)
        batches = frames.batches(held, rows, pixels, device, self.depth_kind == "sensor")
        return track(batches, len(rows), label, len)

    def write(self, folder: str | Path) -> None:
        """Write a new folder that `read_views` reads back."""
        from posetorch.io.atomic import staged_folder
        from posetorch.io.tables import write_table

        files: dict[str, list[Any]] = {}
        with staged_folder(folder) as draft:
            for batch in self.batches(label="writing"):
                for index, row in enumerate(batch.rows):
                    for column, name in _write_frame(draft, batch, index, row).items():
                        if column not in files:
                            files[column] = [""] * len(self)
                        files[column][row] = name
            poses = self.poses.replace(matrix=None).columns
            columns = files | {n: v.tolist() for n, v in poses.items()} | self.labels
            if self.depth_kind == "neighbors":
                columns["depth_kind"] = [self.depth_kind] * len(self)
            write_table(draft / "poses.csv", columns)
            if self.camera is not None:
                (draft / "camera.json").write_text(json.dumps(self.camera.fields()))


def _pose(name: str, value: Any, count: int) -> Tensor:
    column = as_tensor(name, value).detach().cpu()
    if bad := (~column.isfinite()).nonzero()[:1].tolist():
        raise InputError(f"{name}: the value at {bad[0]} is not a finite number")
    return column if column.ndim else column.repeat(count)


def _question_radians(posed: dict[str, Tensor]) -> None:
    if not (columns := [posed[name].flatten() for name in ANGLES if name in posed]):
        return
    angles = torch.cat(columns).unique()
    fractional = ((4 * angles - (4 * angles).round()).abs() > 1e-4).sum()
    if fractional > len(angles) / 2 and angles.abs().max() <= 2 * math.pi + 0.01:
        warnings.warn(
            "every angle is within 2 pi of 0. Are they radians? They are read as degrees",
            stacklevel=3,
        )


def _label(value: Any, count: int) -> list[Any]:
    if isinstance(value, np.ndarray | Tensor):
        value = value.tolist()
    return [value] * count if isinstance(value, str | int | float) else list(value)


def _whole(stack: stacks.Stack) -> Tensor | list[Tensor]:
    if isinstance(stack.rows, Tensor):
        return stack.rows
    return stacks.joined(list(frames.read_ahead(stack.read, range(len(stack)))))


def _write_frame(folder: Path, batch: frames.Frames, index: int, row: int) -> dict[str, str]:
    """Write one frame's files, and return their names by column."""
    from posetorch.io.images import write_image

    names = {"image": f"images/{row:06d}.png"}
    pixels = batch.images[index].detach().movedim(0, -1).squeeze(-1).numpy()
    if pixels.dtype != np.uint8:
        pixels = (pixels.clip(0, 1).astype(np.float32) * 65535).round().astype(np.uint16)
    write_image(folder / names["image"], pixels)
    if batch.masks is not None:
        names["mask"] = f"masks/{row:06d}.png"
        write_image(folder / names["mask"], batch.masks[index].byte().numpy() * 255)
    if batch.depth is not None:
        names["depth"] = f"depth/{row:06d}.npy"
        (folder / "depth").mkdir(exist_ok=True)
        np.save(folder / names["depth"], batch.depth[index].numpy())
    return names
