"""The commands `predict`, `detect` and `track`: saved models on new images."""

import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

import posetorch as pt
from posetorch.app import console, data, guards, models, overlays, predictions
from posetorch.app.models import Parts
from posetorch.core import limits
from posetorch.core.errors import InputError
from posetorch.core.progress import track as with_progress
from posetorch.data.views import Views
from posetorch.datasets.recordings import read_recording
from posetorch.drawing import draw
from posetorch.geometry.poses import Poses
from posetorch.io.images import read_image

# Gives tables of poses for some views. Each row has its `image_index` and `part`.
Finder = Callable[[Views], Iterator[Poses]]
_SHOWN = 10  # Rows printed.
_MATRIX_BYTES = 2**12


def _predictor(cfg: DictConfig, parts: Parts) -> Finder:
    def find(views: Views) -> Iterator[Poses]:
        for index, name in enumerate(parts.names):
            poses = parts[name].predict(views, camera=cfg.camera).to("cpu")
            yield poses.replace(image_index=range(len(views)), part=index)

    return find


def _detector(cfg: DictConfig, parts: Parts) -> Finder:
    given = {n: v for n, v in data.plain(cfg).items() if n in ("counts", "overlap")}
    together = parts.together(cfg.command)

    def find(views: Views) -> Iterator[Poses]:
        poses = together.detect(views, camera=cfg.camera, **given).to("cpu")
        yield poses[poses.column("image_index").argsort(stable=True)]

    return find


def _follower(cfg: DictConfig, parts: Parts) -> Finder:
    tracker = pt.Tracker(parts.together(cfg.command))

    def find(views: Views) -> Iterator[Poses]:
        for row in range(len(views)):
            poses = tracker.step(views[row], camera=cfg.camera).to("cpu")
            yield poses.replace(image_index=[row] * len(poses))

    return find


_FINDERS = {"predict": _predictor, "detect": _detector, "track": _follower}


def read_transform(path: str) -> Tensor:
    """(4, 4) from a `.npy` file, or from a text file of 16 numbers, row by row."""
    file = limits.readable(path, _MATRIX_BYTES)
    try:
        if file.suffix.lower() == ".npy":
            return torch.from_numpy(read_image(file).astype(float).reshape(4, 4))
        words = re.findall(r"[^\s,;\[\]]+", file.read_text("utf-8-sig"))
        return torch.from_numpy(np.array(words, dtype=float).reshape(4, 4))
    except ValueError as error:
        raise InputError(
            f"camera_to_robot: expected {path} to hold the 16 numbers of a 4 x 4 matrix ({error})"
        ) from error


class _Rows:
    """The command's table, filled a chunk of images at a time."""

    def __init__(self, cfg: DictConfig, parts: Parts) -> None:
        self.table, self.images, self.parts = predictions.Table(), 0, parts
        self.tracking = cfg.command == "track"
        self.naming_parts = cfg.command != "predict" or len(parts.names) > 1
        self.to_robot = None if cfg.camera_to_robot is None else read_transform(cfg.camera_to_robot)

    def _places(self, views: Views, rows: list[int], filmed: bool) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"image": [views.names[row] for row in rows]}
        if filmed or self.tracking:
            columns["frame"] = [self.images + row for row in rows]
        return columns | ({"time": [views.labels["time"][row] for row in rows]} if filmed else {})

    def add(self, views: Views, tables: list[Poses], filmed: bool) -> None:
        """Add what was found in `views`. A tracked frame without an instance gets a row too."""
        for index, poses in enumerate(tables):
            if self.to_robot is not None and poses.matrix is None:
                raise InputError("camera_to_robot: needs metric poses, from a mesh and a camera")
            columns = self._places(views, poses.column("image_index").tolist(), filmed)
            if self.naming_parts:
                columns["part"] = [self.parts.names[i] for i in poses.column("part").tolist()]
            if self.tracking:
                columns["track_id"] = poses.column("track_id").tolist()
            self.table.add(columns | predictions.flat(poses, self.to_robot))
            if self.tracking and not len(poses):
                nothing: dict[str, list[Any]] = {"found": [False], "status": ["no instance"]}
                self.table.add(self._places(views, [index], filmed) | nothing)
        self.images += len(views)


def _drawn(views: Views, tables: list[Poses], parts: Parts, camera: Any) -> Iterator[Tensor]:
    for row in range(len(views)):
        picture: Any = views[row]
        for poses in tables:
            if len(own := poses[poses.column("image_index") == row]):
                picture = draw(
                    picture, own.replace(image_index=None), parts, camera or views.camera
                )
        yield (draw(picture, Poses()) if isinstance(picture, Views) else picture)[0]


def _print(cfg: DictConfig, rows: _Rows) -> None:
    columns = rows.table.columns
    shown = {n: v[:_SHOWN] for n, v in columns.items() if not re.match(r"robot_|R\d|t[xyz]$", n)}
    console.print_table(list(shown), list(zip(*shown.values(), strict=True)))
    found = [row for row, verdict in enumerate(columns["found"]) if verdict]
    if cfg.command == "track":
        frames, ids = ({columns[name][row] for row in found} for name in ("frame", "track_id"))
        outcome = f"Held {len(ids)} instances, in {len(frames)} of {rows.images} frames"
    elif rows.naming_parts:
        outcome = f"Found {len(found)} instances in {rows.images} images"
    else:
        outcome = f"Found the part in {len(found)} of {rows.images} images"
    console.say(f"{outcome}. Wrote {' and '.join(filter(None, (cfg.out, cfg.overlays)))}")


def locate(cfg: DictConfig) -> None:
    """Run `predict`, `detect` or `track`, and write the table and any overlays."""
    if cfg.weights is None or cfg.input is None:
        raise InputError(f"{cfg.command} needs weights=MODEL and input=IMAGE_FOLDER_OR_VIDEO")
    parts = models.saved_parts(cfg, models.pick_device(cfg.device))
    find, rows, out = _FINDERS[cfg.command](cfg, parts), _Rows(cfg, parts), Path(cfg.out)
    recording = read_recording(cfg.input, depth_scale=cfg.data.depth_scale)
    inputs = [*parts.files, *recording.files, Path(cfg.input), Path(cfg.input, "poses.csv")]
    guards.check_file(out, inputs, "a table of poses", predictions.MARK)
    drawn = None if cfg.overlays is None else Path(cfg.overlays).expanduser()
    if drawn is not None:
        overlays.check_overlays(drawn, recording, out)
    with nullcontext() if drawn is None else overlays.writing(drawn, recording) as append:
        for views in with_progress(recording.chunks, recording.count, cfg.command, len):
            tables = list(find(views))
            rows.add(views, tables, recording.names is None)
            for picture in () if append is None else _drawn(views, tables, parts, cfg.camera):
                append(picture)  # type: ignore[misc]
    rows.table.write(out)
    _print(cfg, rows)
