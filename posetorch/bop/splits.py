"""Scoring a results file against a whole split."""

from collections.abc import Iterable
from pathlib import Path

import torch

from posetorch.bop import scoring
from posetorch.bop.results import read_estimates
from posetorch.core.errors import InputError
from posetorch.datasets.bop import true_matrix
from posetorch.datasets.bop_layout import Frame, Split, parsing


def models_of(split: Split) -> Path:
    """The split's folder of meshes, which it must have."""
    if split.models is None:
        raise InputError(f"{split.folder.parent}: has no models/models_info.json")
    return split.models


def targets_of(frames: Iterable[Frame]) -> list[scoring.Target]:
    """A target for each object that is counted in each of the labelled `frames`."""
    targets = []
    for frame in (frame for frame in frames if frame.instances is not None):
        counted = [instance for instance in frame.instances or () if instance["target"]]
        for obj_id, count in (frame.counts or {}).items():
            with parsing(frame.image.parents[1]):
                poses = [true_matrix(i)[None] for i in counted if i["obj_id"] == obj_id]
            truths = torch.cat([torch.empty(0, 4, 4, dtype=torch.float64), *poses])
            ids = (frame.scene_id, frame.im_id, obj_id)
            targets.append(scoring.Target(*ids, count, truths, frame.views()))
    return targets


def score_results(path: str | Path, dataset: str | Path, split: str = "test") -> dict[str, float]:
    """The recalls of a results file, any method's, over all targets of a data set's split."""
    found = Split.find(dataset, split)
    targets = targets_of(found.frames())
    return scoring.recalls(scoring.judge(read_estimates(path), targets, models_of(found)))
