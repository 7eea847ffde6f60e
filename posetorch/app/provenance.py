"""What a result was computed from: the code, and the contents of its input files."""

import hashlib
import json
import platform
import shutil
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from torch import Tensor

import posetorch
from posetorch.core import limits
from posetorch.core.records import pack
from posetorch.data.views import Views

_LIBRARIES = ("torch", "numpy", "scipy", "kornia", "trimesh", "pytorch-lightning", "hydra-core")


def _commit() -> str | None:
    """That of the clone which posetorch runs from, with -dirty if it has been edited."""
    clone = Path(posetorch.__file__).parents[1]
    if not ((clone / ".git").exists() and shutil.which("git")):
        return None
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    answer = subprocess.run(describe, cwd=clone, capture_output=True, text=True, check=False)
    return answer.stdout.strip() or None


@cache
def software() -> dict[str, Any]:
    """posetorch's version and commit, and the versions of what it computes with."""
    versions = {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES}
    return {"version": posetorch.__version__, "commit": _commit(), "versions": versions}


def _file_digest(path: str | Path) -> str:
    with limits.readable(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """A hash of anything that a model file could hold, or of views that come from files."""
    if isinstance(value, Views):
        pixels = [_file_digest(file) for file in value.files]
        value = [pixels, value.poses.columns, value.labels, value.camera, value.mesh]
    tensors: dict[str, Tensor] = {}
    state = hashlib.sha256(json.dumps(pack(value, tensors, set(), ""), sort_keys=True).encode())
    for name in sorted(tensors):
        state.update(tensors[name].numpy().tobytes())
    return state.hexdigest()[:16]


def fingerprints(cfg: DictConfig) -> dict[str, str]:
    """A hash of what each file or folder among the options holds now, by its path.

    Views and meshes are read, so that their images, materials and textures count too.
    """
    from posetorch.app.data import read_labelled
    from posetorch.render.cad import read_mesh

    data, geometry = cfg.data, cfg.model.get("geometry")
    prints = {path: _file_digest(path) for path in (cfg.camera, cfg.weights) if path is not None}
    if data.path is not None:
        prints[data.path] = digest(read_labelled(cfg))
    for mesh, units in ((data.mesh, data.units), (geometry, None)):
        if isinstance(mesh, str):
            prints[mesh] = digest(read_mesh(mesh, units))
    return prints
