"""`Poses`: a table of poses with one row per image or instance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.core.errors import InputError, choice
from posetorch.geometry import rotations

ANGLES = ("pitch", "yaw", "roll")
LABELLED = (*ANGLES, "x", "y", "z", "height")
QUANTITIES = (*LABELLED, "scale", "matrix")
_COLUMNS = (*QUANTITIES, "score", "found", "image_index")
_DTYPES = {"found": torch.bool, "image_index": torch.int64}


def as_tensor(name: str, value: Any, dtype: torch.dtype | None = None) -> Tensor:
    """`value` as a tensor of `dtype`; by default float32, or the float that it is."""
    if isinstance(value, Tensor):
        keep = dtype is None and value.is_floating_point()
        return value if keep else value.to(dtype or torch.float32)
    try:
        array = np.array(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: expected numbers ({error})") from error
    return torch.from_numpy(array).to(dtype or torch.float32)


class Poses:
    """Columns of equal length N; a quantity that is not known is None.

    Attributes:
        pitch, yaw, roll: (N,) degrees.
        x, y: (N,) the pixel onto which the object's origin projects.
        z, height: (N,) mm from the camera along its axis, and above the belt.
        scale: (N,) apparent size relative to the training views.
        matrix: (N, 4, 4) object-to-camera transforms, in mm.
        score: (N,) from 0 to 1.
        found: (N,) bool. The pose is NaN where it is false.
        image_index: (N,) int64, the image that a detection is in.
    """

    pitch: Tensor | None = None
    yaw: Tensor | None = None
    roll: Tensor | None = None
    x: Tensor | None = None
    y: Tensor | None = None
    z: Tensor | None = None
    height: Tensor | None = None
    scale: Tensor | None = None
    matrix: Tensor | None = None
    score: Tensor | None = None
    found: Tensor | None = None
    image_index: Tensor | None = None

    def __init__(self, **columns: Any) -> None:
        """Take each column as a tensor, array or list; a number serves every row."""
        given = {
            choice("Poses", name, _COLUMNS): as_tensor(name, value, _DTYPES.get(name))
            for name, value in columns.items()
            if value is not None
        }
        count = next((len(value) for value in given.values() if value.ndim), 1)
        for name, value in given.items():
            shape = (count, 4, 4) if name == "matrix" else (count,)
            column = value if value.ndim else value.repeat(count)
            if column.shape != shape:
                raise InputError(f"{name}: expected shape {shape}, got {tuple(value.shape)}")
            setattr(self, name, column)

    @property
    def columns(self) -> dict[str, Tensor]:
        """The columns that are present, by name."""
        present = vars(self)
        return {n: present[n] for n in _COLUMNS if present.get(n) is not None}

    def column(self, name: str, default: float | None = None) -> Tensor:
        """The column `name`; if it is absent, `default` in every row, or an error."""
        columns = self.columns
        if name in columns:
            return columns[name]
        if default is None or not columns:
            raise InputError(f"the poses have no {name}; they have {list(columns)}")
        like = next(iter(columns.values()))
        return like.new_full((len(like),), default, dtype=like.mul(1.0).dtype)

    @property
    def rotation(self) -> Tensor | None:
        """(N, 3, 3) Rz(roll) Rx(pitch) Ry(yaw), with absent angles taken as 0."""
        if not self.columns.keys() & set(ANGLES):
            return None
        angles = torch.stack([self.column(name, 0.0) for name in ANGLES])
        return rotations.from_angles(*angles)

    def __len__(self) -> int:
        return next((len(value) for value in self.columns.values()), 0)

    def __getitem__(self, rows: Any) -> "Poses":
        rows = [rows] if isinstance(rows, int | np.integer) else rows
        return Poses(**{name: value[rows] for name, value in self.columns.items()})

    def __repr__(self) -> str:
        return f"Poses({', '.join(f'{n}={v}' for n, v in self.columns.items())})"

    def replace(self, **columns: Any) -> "Poses":
        """A copy with `columns` set, or removed where they are None."""
        return Poses(**self.columns | columns)

    def to(self, device: torch.device | str) -> "Poses":
        """A copy on `device`."""
        return Poses(**{name: v.to(device) for name, v in self.columns.items()})

    def judged(self, min_score: float) -> "Poses":
        """A copy with `found` set from the score, and NaN poses where it is false."""
        found = self.column("score") >= min_score
        columns = self.columns
        for name in columns.keys() & set(QUANTITIES):
            keep = found[:, None, None] if name == "matrix" else found
            columns[name] = columns[name].where(keep, constants.like(columns[name], torch.nan))
        return Poses(**columns | {"found": found, "score": columns["score"].clone()})

    @staticmethod
    def cat(parts: Sequence["Poses"]) -> "Poses":
        """The rows of all `parts`, in order."""
        if len(parts) == 1:
            return parts[0]
        names = parts[0].columns
        return Poses(**{n: torch.cat([p.column(n) for p in parts]) for n in names})
