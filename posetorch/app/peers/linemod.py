"""OpenCV's LINEMOD as a baseline: a template for each training view, and no refinement."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from joblib.externals import loky

from posetorch.app import opencv_linemod
from posetorch.core.errors import InputError
from posetorch.data.frames import Frames, to_bytes
from posetorch.data.views import Views
from posetorch.estimator import Estimator, Features
from posetorch.geometry.poses import ANGLES, Poses

_IDLE_SECONDS = 5  # Then the process ends, so that it holds up no launcher's worker.


@cache
def _process() -> Any:
    return loky.ProcessPoolExecutor(1, timeout=_IDLE_SECONDS)


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in another process, since LINEMOD may crash the one that it is in."""
    try:
        return _process().submit(function, *arguments).result()
    except loky.BrokenProcessPool as error:
        _process.cache_clear()
        raise InputError("OpenCV's LINEMOD crashed on these images") from error


def _arrays(frames: Frames, with_depth: bool) -> list[tuple[Any, ...]]:
    """Each frame's image, depth and mask. Without a mask the whole image is the part."""
    if with_depth and frames.depth is None:
        raise InputError(f"{frames.source}: has no depth, which this model was taught with")
    images = to_bytes(frames.images).expand(-1, 3, -1, -1).cpu().numpy()
    depth = frames.depth.cpu().numpy() if with_depth and frames.depth is not None else None
    masks = np.ones_like(images[:, 0]) if frames.masks is None else frames.masks.cpu().numpy()
    return list(zip(images, [None] * len(images) if depth is None else depth, masks, strict=True))


class LinemodPeer(Estimator):
    """LINEMOD where the views have a sensor's depth, and otherwise LINE-2D.

    The score is OpenCV's similarity, from 0 to 1; under 0.75 it is given as 0.
    """

    def __init__(self, *, min_score: float = 0.75, seed: int = 0) -> None:
        super().__init__(min_score=min_score, seed=seed)
        if find_spec("cv2") is None:
            raise InputError("LINEMOD needs OpenCV: install posetorch[peers]")

    def reduce(self, frames: Frames, plan: Any) -> Features:
        return {"rows": torch.tensor(list(frames.rows))}

    def solve(self, features: Features, views: Views, plan: Any) -> Any:
        with_depth = views.depth_kind == "sensor"
        arrays = [view for frames in views.batches() for view in _arrays(frames, with_depth)]
        kept, file = _apart(opencv_linemod.teach, arrays)
        if not kept:
            raise InputError("LINEMOD finds too few features in every training view")
        rows, left, top = torch.tensor(kept).T
        poses = views.poses[rows].columns
        columns = {name: values for name, values in poses.items() if name in ANGLES}
        columns |= {n: poses[n] - corner for n, corner in (("x", left), ("y", top)) if n in poses}
        templates = torch.frombuffer(bytearray(file), dtype=torch.uint8)
        return {"templates": templates, "poses": columns, "with_depth": with_depth}

    def estimate(self, frames: Frames) -> Poses:
        file = self.state["templates"].cpu().numpy().tobytes()
        matches = _apart(opencv_linemod.match, file, _arrays(frames, self.state["with_depth"]))
        template, left, top, score = self._anchor.new_tensor(matches).T
        poses = Poses(**self.state["poses"])[template.long()].columns
        poses |= {n: poses[n] + corner for n, corner in (("x", left), ("y", top)) if n in poses}
        return Poses(**poses, score=score)
