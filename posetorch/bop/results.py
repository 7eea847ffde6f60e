"""The toolkit's results file: scene_id,im_id,obj_id,score,R,t,time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posetorch.core.errors import InputError
from posetorch.geometry.perspective import transform
from posetorch.io.tables import read_table, write_table

_IDS = ("scene_id", "im_id", "obj_id")


@dataclass
class Estimate:
    """One row of the file. `matrix` is (4, 4) float64, from the mesh to the camera."""

    scene_id: int
    im_id: int
    obj_id: int
    score: float
    matrix: Tensor


def write_estimates(
    path: str | Path, estimates: Sequence[Estimate], seconds: Mapping[tuple[int, int], float]
) -> None:
    """Write the file. Each row gets the `seconds` of its (scene_id, im_id)."""

    def spaced(numbers: Tensor) -> str:
        return " ".join(f"{value:.8f}" for value in numbers.flatten().tolist())

    columns: dict[str, Any] = {n: [getattr(e, n) for e in estimates] for n in (*_IDS, "score")}
    columns["R"] = [spaced(e.matrix[:3, :3]) for e in estimates]
    columns["t"] = [spaced(e.matrix[:3, 3]) for e in estimates]
    write_table(path, columns | {"time": [seconds[e.scene_id, e.im_id] for e in estimates]})


def read_estimates(path: str | Path) -> list[Estimate]:
    """Read a results file, ours or another method's."""
    table = read_table(path, "scene_id")
    if missing := [name for name in (*_IDS, "score", "r", "t") if name not in table.columns]:
        raise InputError(f"{path}: a BOP results file needs the column {missing[0]}")

    def numbers(row: int, column: str, *shape: int) -> Tensor:
        try:
            values = [float(word) for word in table.columns[column][row].split()]
            return torch.tensor(values, dtype=torch.float64).view(shape)
        except (ValueError, RuntimeError) as error:
            count = torch.Size(shape).numel()
            raise InputError(f"{table.where(row, column)}: expected {count} numbers") from error

    scenes, images, objects = ([int(n) for n in table.numbers(name)] for name in _IDS)
    matrices = [transform(numbers(r, "r", 3, 3), numbers(r, "t", 3)) for r in range(len(scenes))]
    return list(map(Estimate, scenes, images, objects, table.numbers("score"), matrices))
