"""The command `bop`: jobs that teach the objects of a data set and search its images."""

import json
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from omegaconf import DictConfig

from posetorch.app import cache, console, data, models
from posetorch.app.models import Parts
from posetorch.bop.results import Estimate, write_estimates
from posetorch.bop.splits import models_of
from posetorch.core import limits
from posetorch.core.errors import InputError, choice, whole
from posetorch.core.progress import track
from posetorch.datasets.bop_layout import Frame, Split, camera_of, mesh_file
from posetorch.geometry.camera import Camera
from posetorch.io.atomic import write_text
from posetorch.localizer.estimator import Localizer

_LAUNCHED_JOBS = 8
_DATA_OPTIONS = ("path", "object", "up", "pitch", "yaw", "distance", "count")


def part_name(obj_id: int) -> str:
    """What an object's model is called."""
    return mesh_file("", obj_id).stem


@dataclass
class Benchmark:
    """The `frames` of a `split` that have targets, with only the chosen objects counted."""

    cfg: DictConfig
    split: Split
    frames: list[Frame]

    @classmethod
    def read(cls, cfg: DictConfig) -> "Benchmark":
        """What `cfg` asks to be run."""
        if cfg.data.path is None:
            raise InputError("bop needs data.path=FOLDER, a data set in BOP's layout")
        split = Split.find(cfg.data.path, cfg.split)
        frames = split.frames()
        if any(frame.counts is None for frame in frames):
            raise InputError(f"{split.folder}: has no ground truth, and no targets file beside it")
        if (chosen := data.plain(cfg.data)["object"]) is not None:
            ids = [
                whole("data.object", i, 0) for i in (chosen if type(chosen) is list else [chosen])
            ]
            if absent := set(ids).difference(*(frame.counts or () for frame in frames)):
                raise InputError(f"data.object: {min(absent)} is no target in {split.folder}")
            for frame in frames:
                frame.counts = {i: n for i, n in (frame.counts or {}).items() if i in ids}
        if not any(frame.counts for frame in frames):
            raise InputError(f"{split.folder}: has no targets")
        return cls(cfg, split, [frame for frame in frames if frame.counts])

    @property
    def objects(self) -> list[int]:
        """The ids of the objects to find."""
        return sorted({obj_id for frame in self.frames for obj_id in frame.counts or ()})

    def piece(self, job: int, suffix: str) -> Path:
        """Where a job leaves its estimates (.csv) and how it went (.json)."""
        return Path(self.cfg.out, cache.FOLDER, f"{job}{suffix}")

    def _taught(self, obj_id: int, device: torch.device) -> Localizer:
        """An object's model. The first job to need it teaches it, and the others wait."""
        cfg, first = self.cfg, self.frames[0]
        file = Path(cfg.out, "models", f"{part_name(obj_id)}.safetensors")
        with FileLock(Path(cfg.out, cache.FOLDER, f"{file.stem}.lock")):
            if not file.exists():
                started, (image,) = time.perf_counter(), first.views().batches()
                camera = Camera(camera_of(first.cam_K).matrix, size=image.size[::-1])
                options: dict[str, Any] = data.teaching_options(cfg) | {"up": cfg.data.up or "z"}
                model = models.new_localizer(cfg, "bop").to(device)
                model.teach_mesh(mesh_file(models_of(self.split), obj_id), camera, **options)
                model.save(file)
                console.say(f"Taught {file.stem} in {time.perf_counter() - started:.0f} s.")
        return models.opened(cfg, file).to(device)

    def parts(self, device: torch.device, first: int = 0) -> Parts:
        """Every object's model. Teaching begins at the `first`, so that jobs share it."""
        if self.cfg.weights is not None:
            parts = models.saved_parts(self.cfg, device)
            if lacking := [n for n in map(part_name, self.objects) if n not in parts.names]:
                raise InputError(f"weights: {self.cfg.weights} has no {lacking[0]}")
            return Parts({name: parts[name] for name in map(part_name, self.objects)})
        ids, start = self.objects, first % len(self.objects)
        taught = {obj_id: self._taught(obj_id, device) for obj_id in ids[start:] + ids[:start]}
        return Parts({part_name(obj_id): taught[obj_id] for obj_id in ids})


def plan(cfg: DictConfig, launched: bool) -> int:
    """Refuse bad input before anything is written, and return the number of jobs."""
    for key in models.typed_options():
        if key == "data" or (key.startswith("data.") and key[5:] not in _DATA_OPTIONS):
            raise InputError(f"{key}: bop takes only data.{', data.'.join(_DATA_OPTIONS)}")
        if cfg.weights is not None and key in (f"data.{name}" for name in _DATA_OPTIONS[2:]):
            raise InputError(f"{key}: applies when teaching; weights= is already taught")
    choice("depth", cfg.depth.test, ("sensor", "none"))
    benchmark, device = Benchmark.read(cfg), models.pick_device(cfg.device)
    for obj_id in benchmark.objects:
        limits.readable(mesh_file(models_of(benchmark.split), obj_id))
    if cfg.weights is None:
        if models.new_localizer(cfg, "bop").weighted_channels:
            raise InputError("channels: bop does not train one that has weights; give weights=")
    else:
        benchmark.parts(device).together("bop")
    usual = _LAUNCHED_JOBS if launched else 1
    return whole("bop.jobs", usual if cfg.bop.jobs is None else cfg.bop.jobs)


def _search(benchmark: Benchmark) -> dict[str, Any]:
    cfg, ids, job = benchmark.cfg, benchmark.objects, benchmark.cfg.bop.job
    parts = benchmark.parts(models.pick_device(cfg.device), job * len(ids) // cfg.bop.jobs)
    thresholds = [parts[name].min_score for name in parts.names]
    for name in parts.names:
        parts[name].min_score = 0.0  # A wrong guess costs no recall.
    together, estimates, seconds = parts.together("bop"), [], {}
    frames = benchmark.frames[job :: cfg.bop.jobs]
    for frame in track(frames, len(frames), "searching", lambda _: 1):
        (seen,) = frame.views().batches()
        depth = seen.depth if cfg.depth.test == "sensor" else None
        camera = Camera(camera_of(frame.cam_K).matrix, size=seen.size[::-1])
        counts = {part_name(obj_id): (frame.counts or {}).get(obj_id, 0) for obj_id in ids}
        started = time.perf_counter()
        poses = together.detect(seen.images, depth, camera, counts=counts).to("cpu")
        seconds[frame.scene_id, frame.im_id] = time.perf_counter() - started
        estimates += [
            Estimate(frame.scene_id, frame.im_id, ids[part], float(score), matrix.double())
            for part, score, matrix in zip(
                *map(poses.column, ("part", "score", "matrix")), strict=True
            )
        ]
    write_estimates(benchmark.piece(job, ".csv"), estimates, seconds)
    return {"min_scores": thresholds, "seconds": [[*key, s] for key, s in seconds.items()]}


def run_job(cfg: DictConfig) -> None:
    """Search every `bop.jobs`th image, from number `bop.job`. Bad input is recorded."""
    with warnings.catch_warnings(action="ignore"):  # The plan has given them.
        benchmark = Benchmark.read(cfg)
    try:
        outcome = _search(benchmark)
    except InputError as error:
        outcome = {"error": str(error)}
    write_text(benchmark.piece(cfg.bop.job, ".json"), json.dumps(outcome))
