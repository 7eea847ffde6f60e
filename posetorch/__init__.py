"""Appearance-based object pose estimation in PyTorch.

Names are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "InputError": "core.errors",
    "Record": "core.records",
    "Poses": "geometry.poses",
    "Camera": "geometry.camera",
    "Views": "data.views",
    "Frames": "data.frames",
    "evaluate": "metrics",
    "symmetries": "geometry.symmetry",
    "Channel": "features.channels",
    "Mesh": "render.mesh",
    "Estimator": "estimator",
    "Bilinear": "bilinear.symmetric",
    "AsymmetricBilinear": "bilinear.asymmetric",
    "Localizer": "localizer.estimator",
    "PartSet": "localizer.parts",
    "Tracker": "localizer.tracker",
    "read_views": "datasets.folders",
    "render_views": "datasets.cad",
    "read_mesh": "render.cad",
    "render_belt_views": "datasets.belt",
    "GraspPipeline": "grasp.pipeline",
    "Cylinder": "grasp.geometry",
    "depth_from_neighbors": "datasets.neighbors",
    "load": "loading",
    "draw": "drawing",
}
_MODULES = ("bop", "datasets", "functional", "learning", "lightning", "render")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"posetorch.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'posetorch' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"posetorch.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_HOMES, *_MODULES, "__version__"]
