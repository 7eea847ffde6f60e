"""Views from a `poses.csv`, or from poses in file names."""

import os
import re
import unicodedata
from pathlib import Path
from typing import Any

from posetorch.core.errors import InputError
from posetorch.data.views import SPLITS, Views
from posetorch.datasets import bop
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import LABELLED
from posetorch.io.tables import Table, read_table

_SPLIT_NAMES = {"training": "train", "validation": "val", "valid": "val", "testing": "test"}
_NUMBER = r"[+-]?\d+(?:[.,]\d+)?"


def read_views(
    path: str | Path,
    *,
    pattern: str | None = None,
    depth_scale: float = 1.0,
    object: int | None = None,
    up: str | None = None,
    exif: str | None = None,
) -> Views:
    """Read labelled images. Their pixels are decoded when they are needed.

    Args:
        path: A folder with a `poses.csv`, or a CSV file or a BOP split; with `pattern`,
            any folder.
        pattern: File names with each column in braces, such as "obj1__{yaw}.png".
        depth_scale: Millimetres per unit of the depth files. Left at 1, it is the one in
            `camera.json`, if that has one.
        object: For a BOP split, the object's id.
        up: For a BOP split, the model's axis that points up; see `render_views`.
        exif: "stored" or "upright", for turned photos with a camera or depth; see `Views`.
    """
    source = Path(path).expanduser()
    if not source.exists():
        raise InputError(f"{path}: no such file or folder")
    folder = source if source.is_dir() else source.parent
    has_table = pattern is not None or source.is_file() or (folder / "poses.csv").exists()
    if not has_table and bop.scenes_in(source):
        if depth_scale != 1:
            raise InputError("depth_scale: a BOP split states its own")
        if exif is not None:
            raise InputError("exif: does not apply to a BOP split")
        return bop.read_bop(source, object, up or "-y")
    if object is not None or up is not None:
        raise InputError(f"object and up apply to a BOP split, and {path} is not one")
    if pattern is not None:
        table = _from_names(source, pattern)
    elif not has_table:
        raise InputError(f"{path}: has no poses.csv; add one, or give a pattern for the file names")
    else:
        table = read_table(source / "poses.csv" if source.is_dir() else source, "image")
    columns = table.columns
    poses = {name: table.numbers(name) for name in columns if name in LABELLED}
    if not poses:
        raise InputError(
            f"{table.path}: no pose column; expected one of {', '.join(LABELLED)},"
            f" got {', '.join(columns)}"
        )
    if not table.rows:
        raise InputError(f"{table.path}: the table has no rows")
    files: dict[str, Any] = {
        name: _files(table, name, folder)
        for name in ("image", "depth", "mask")
        if name == "image" or any(columns.get(name, ()))
    }
    if depth_scale != 1 and "depth" not in files:
        raise InputError(f"depth_scale: {table.path} has no depth column to scale")
    camera = folder / "camera.json"
    views = Views(
        files["image"],
        depth=files.get("depth"),
        masks=files.get("mask"),
        camera=Camera.read(camera) if camera.exists() else None,
        depth_scale=depth_scale,
        depth_kind=columns.get("depth_kind", [""])[0] or "sensor",
        exif=exif,
        names=columns["image"],
        **dict[str, Any](poses),
    )
    used = {*poses, "image", "depth", "mask", "depth_kind"}
    views.labels = {name: cells for name, cells in columns.items() if name not in used}
    if "split" in columns:
        views.labels["split"] = _splits(table)
    return views


def _files(table: Table, column: str, folder: Path) -> list[Path]:
    files = []
    for index, cell in enumerate(table.columns[column]):
        name = cell.replace("\\", "/")
        # macOS stores accents decomposed, while tables hold them composed.
        forms = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
        file = next(filter(os.path.isfile, (folder / form for form in forms)), None)
        if file is None:
            cause = f"no such file: {folder / name}" if cell else "the cell is empty"
            raise InputError(f"{table.where(index, column)}: {cause}")
        files.append(file)
    return files


def _splits(table: Table) -> list[str]:
    cells = [cell.lower() for cell in table.columns["split"]]
    splits = [_SPLIT_NAMES.get(cell, cell) for cell in cells]
    for index, split in enumerate(splits):
        if split not in SPLITS:
            raise InputError(
                f"{table.where(index, 'split')}: expected train, val or test, got {split!r}"
            )
    return splits


def _from_names(folder: Path, pattern: str) -> Table:
    """A table of the files under `folder` that match `pattern`."""
    literals, fields = (re.split(r"\{(\w*)\}", pattern)[start::2] for start in (0, 1))
    named = [field for field in fields if field]
    if len({"image", *named}) <= len(named):
        raise InputError(f"pattern: a column is named twice in {pattern!r}")
    groups = [
        f"({_NUMBER})" if field in LABELLED else "([^/]+?)" if field else "[^/]*?"
        for field in fields
    ]
    pieces = zip(literals, [*groups, ""], strict=True)
    regex = re.compile("".join(re.escape(text) + group for text, group in pieces), re.I)
    files = folder.glob("/".join("*" * (pattern.count("/") + 1)))
    names = [f.relative_to(folder).as_posix() for f in files if f.name[0] != "."]
    matches = [match for match in map(regex.fullmatch, names) if match]
    if not matches:
        raise InputError(f"{folder}: no file matches the pattern {pattern!r}")
    matches.sort(key=lambda match: (len(match[0]), match[0]))
    columns = {
        name: [match[group] for match in matches] for group, name in enumerate(["image", *named])
    }
    return Table(folder / pattern, columns, list(range(1, len(matches) + 1)))
