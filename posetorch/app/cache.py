"""Work that the jobs of one launch share through a folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor

from posetorch.app.provenance import digest
from posetorch.core.records import pack, unpack
from posetorch.data.views import Views
from posetorch.io.weights import read_weights, write_weights

FOLDER = ".cache"  # Within `out`, until the launch is concluded.
_FIELDS = ("images", "depth", "masks", "camera", "mesh", "depth_kind", "names")


def cached(folder: Path | None, key: Any, build: Callable[[], Views]) -> Views:
    """`build()`, done once for all the jobs that share `folder` and `key`."""
    if folder is None:
        return build()
    file = folder / f"{digest(key)}.safetensors"
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            views = build()
            arguments = {name: getattr(views, name) for name in _FIELDS}
            arguments |= views.poses.columns | views.labels
            tensors: dict[str, Tensor] = {}
            write_weights(file, pack(arguments, tensors, set(), "views"), tensors)
            return views
    return Views(**unpack(*read_weights(file), ()))
