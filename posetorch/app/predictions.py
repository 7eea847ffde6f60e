"""Poses as the rows of a CSV file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from posetorch.geometry.poses import Poses
from posetorch.io.tables import write_table

MARK = b",score,found"  # Near the start of every such file.
_INDICES = ("image_index", "part", "track_id")


def _matrix_columns(matrix: Tensor, prefix: str = "") -> dict[str, list[float]]:
    cells = {f"R{row + 1}{column + 1}": (row, column) for row in range(3) for column in range(3)}
    cells |= {f"t{axis}": (row, 3) for row, axis in enumerate("xyz")}
    return {prefix + name: matrix[:, *cell].tolist() for name, cell in cells.items()}


def flat(poses: Poses, camera_to_robot: Tensor | None = None) -> dict[str, list[Any]]:
    """The pose, score and verdict in columns of plain values. `status` is a localiser's."""
    columns: dict[str, list[Any]] = {}
    for name, values in poses.columns.items():
        if name == "matrix":
            columns |= _matrix_columns(values)
        elif values.ndim == 1 and name not in _INDICES:
            columns[name] = values.tolist()
    if poses.reason is not None and poses.status is not None:
        columns["status"] = poses.status
    if camera_to_robot is not None:
        columns |= _matrix_columns(poses.transformed(camera_to_robot).column("matrix"), "robot_")
    return columns


class Table:
    """Rows that are added a few at a time. A cell that is not given stays empty."""

    def __init__(self) -> None:
        self.columns: dict[str, list[Any]] = {}
        self.count = 0

    def add(self, columns: Mapping[str, Sequence[Any]]) -> None:
        """Append rows, given as columns of equal length."""
        count = len(next(iter(columns.values())))
        for name in columns:
            if name not in self.columns:
                self.columns[name] = [None] * self.count
        for name, cells in self.columns.items():
            cells += columns.get(name, [None] * count)
        self.count += count

    def write(self, path: Path) -> None:
        """Write the CSV file."""
        write_table(path, self.columns)
