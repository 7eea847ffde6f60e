"""The views that a command's `data` options describe."""

import inspect
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import Tensor

from posetorch import bop
from posetorch.app.cache import cached
from posetorch.app.console import say
from posetorch.app.models import learns
from posetorch.bilinear.asymmetric import AsymmetricBilinear
from posetorch.core.errors import InputError, choice, number, whole
from posetorch.data.views import Views
from posetorch.datasets import axle, belt, parts
from posetorch.datasets.bop import with_cameras
from posetorch.datasets.bop_layout import Split, scenes_in
from posetorch.datasets.cad import render_views
from posetorch.datasets.folders import read_views
from posetorch.datasets.neighbors import depth_from_neighbors
from posetorch.estimator import Estimator
from posetorch.geometry import symmetry
from posetorch.geometry.camera import Camera
from posetorch.grasp.pipeline import GraspPipeline
from posetorch.localizer.estimator import Localizer
from posetorch.render.cad import extent, read_mesh
from posetorch.render.mesh import Mesh

BUILTINS: dict[str, Callable[..., Views]] = {
    "axle": axle.axle,
    "axle_lights": axle.axle_lights,
    "part": parts.part,
    "belt": belt.belt,
}
_SUITED = (
    (AsymmetricBilinear, "axle_lights"),
    (Localizer, "part"),
    (GraspPipeline, "belt"),
    (Estimator, "axle"),
)
_MESH_OPTIONS = {
    "units": None,
    "pitch": [-90, 90],
    "yaw": [-180, 180],
    "distance": None,
    "size": None,
    "count": None,
}
_IMAGE_OPTIONS = ("mask", "box", "origin", "inverted")


def plain(node: DictConfig) -> Any:
    """A config as resolved dicts and lists."""
    return OmegaConf.to_container(node, resolve=True)


def _say_once(cfg: DictConfig, message: str) -> None:
    """Print in only one of DDP's ranks. A task with one device is no rank of anything."""
    ranks = {os.environ.get(n, "0") for n in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")}
    if ranks == {"0"} or cfg.trainer.devices == cfg.trainer.num_nodes == 1:
        say(message)


def read_labelled(cfg: DictConfig) -> Views:
    """The views of `data.path`."""
    data = cfg.data
    only_the_meshs = data.mesh is not None and not scenes_in(Path(data.path).expanduser())
    views = read_views(
        data.path,
        pattern=data.pattern,
        depth_scale=data.depth_scale,
        object=data.object,
        up=None if only_the_meshs else data.up,
    )
    if cfg.camera is not None:
        views.camera = Camera.read(cfg.camera)
    return views


def teaching_options(cfg: DictConfig) -> dict[str, Any]:
    """What `Localizer.teach_mesh` takes from the `data` options."""
    data = plain(cfg.data)
    return {key: data[key] for key in _MESH_OPTIONS} | {"up": data["up"] or "-y"}


@dataclass
class Data:
    """Where one command's views come from.

    Attributes:
        cache: A folder in which a sweep's jobs share what they render.
        inputs: The `fingerprints` of the files that this is made from.
    """

    cfg: DictConfig
    device: torch.device
    cache: Path | None = None
    inputs: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        data = self.cfg.data
        own = data.path is not None or data.mesh is not None
        if data.image is not None and (own or data.builtin or self.cfg.camera is not None):
            raise InputError("data.image: one picture teaches alone, with no other data or camera")
        if own and (data.builtin is not None or data.options):
            raise InputError("data: give your own or a built-in part, not both")
        reading = {"pattern": None, "depth_scale": 1, "object": None}
        picture = dict.fromkeys(_IMAGE_OPTIONS) | {"inverted": False}
        for source, defaults in (("path", reading), ("mesh", _MESH_OPTIONS), ("image", picture)):
            for key, default in defaults.items():
                if data[source] is None and data[key] != default:
                    raise InputError(f"data.{key}: applies to data.{source}")

    def choose_builtin(self, model: Estimator) -> None:
        """Without any data, take the built-in part that suits `model`."""
        data = self.cfg.data
        if data.path is None and data.mesh is None and data.builtin is None:
            data.builtin = next(name for kind, name in _SUITED if isinstance(model, kind))
            _say_once(self.cfg, f"No data was given, so this uses the built-in {data.builtin}.")

    def _cached(self, build: Callable[[], Views], *key: Any) -> Views:
        return cached(self.cache, [plain(self.cfg.data), self.inputs, *key], build)

    def labelled(self) -> Views:
        """The views of `data.path`, or of the built-in part."""
        data = self.cfg.data
        if data.path is not None:
            return read_labelled(self.cfg)
        if data.builtin is None:
            raise InputError(
                f"{self.cfg.command} needs data: give data.path, data.mesh or data.image"
            )
        build = BUILTINS[choice("data.builtin", data.builtin, BUILTINS)]
        options = plain(data.options) | {"seed": whole("data.seed", data.seed, 0)}
        for option in options:
            choice("data.options", option, inspect.signature(build).parameters)
        return self._cached(lambda: build(**options, device=self.device))

    def _mesh(self) -> Mesh:
        mesh = read_mesh(self.cfg.data.mesh, self.cfg.data.units)
        sides = "{:.1f} x {:.1f} x {:.1f}".format(*extent(mesh).tolist())
        _say_once(self.cfg, f"The part is {sides} mm.")
        return mesh

    def camera_to_teach_with(self, model: Estimator) -> Camera | None:
        """The camera, if `model` is to choose its own views of `data.mesh`.

        One `data.distance` says where to render from. `data.size` and `model.scales`
        describe orthographic views, so with them the test images' camera is not taken.
        """
        data = self.cfg.data
        if data.mesh is None or isinstance(data.distance, Real) or not isinstance(model, Localizer):
            return None
        if self.cfg.camera is not None:
            return Camera.read(self.cfg.camera)
        if data.path is None or (data.distance is None and (data.size or model.scales)):
            return None
        return next(with_cameras(self.labelled())).camera

    def teach(self, camera: Camera | None, model: Any) -> float:
        """Teach a localiser from `data.image` or `data.mesh`, and return the seconds it took."""
        data, started = plain(self.cfg.data), time.perf_counter()
        if self.cfg.depth.train != "sensor":
            raise InputError("depth: applies to views; choose what a localiser uses by channels=")
        if learns(self.cfg, model):
            raise InputError(
                "learn: a channel is trained on views, so give data.path, or a mesh with one"
                " data.distance; learn.epochs=0 keeps its weights as they are"
            )
        model.to(self.device)
        if data["image"] is not None:
            model.teach_image(data["image"], **{key: data[key] for key in _IMAGE_OPTIONS})
        else:
            model.teach_mesh(self._mesh(), camera, **teaching_options(self.cfg) | {"units": None})
        return time.perf_counter() - started

    def rendered(self, camera: Camera | None = None) -> Views:
        """The views of `data.mesh`; perspective ones if there is a camera."""
        data = self.cfg.data
        if self.cfg.camera is not None:
            camera = Camera.read(self.cfg.camera)
        elif data.distance is None:
            camera = None
        if (camera is None) != (data.distance is None) or isinstance(data.distance, ListConfig):
            raise InputError(
                "camera and one data.distance (in mm) go together to render a mesh; only a"
                " localiser is taught with a camera and a range of distances, or none"
            )
        mesh, options = self._mesh(), teaching_options(self.cfg)
        options.update(units=None, seed=data.seed, camera=camera, device=self.device)
        return self._cached(lambda: render_views(mesh, **options), "mesh", camera)

    def _with_depth(self, views: Views, side: str, model: Estimator) -> Views:
        """`views` with the depth that `depth.train` or `depth.test` asks for."""
        source = self.cfg.depth[side]
        if source == "sensor":
            return views
        channels = getattr(model, "channels", None)
        if source == "none" or (channels and not any(c.needs_depth for c in channels)):
            return views.with_depth(None)
        count = whole(f"depth.{side}", {"depth1": 1, "depth4": 4}.get(str(source).lower(), source))
        key = (side, self.cfg.split, self.cfg.weights is None, count)
        return self._cached(lambda: depth_from_neighbors(views, count, device=self.device), *key)

    def train(self, model: Estimator) -> Views:
        """What `fit` learns from."""
        views = (
            self.labelled().split_or_all("train") if self.cfg.data.mesh is None else self.rendered()
        )
        return self._with_depth(views, "train", model)

    def test(self, model: Estimator) -> Views:
        """What a model that is already fitted is scored on."""
        data = self.cfg.data
        views = self.rendered() if data.path is None and data.mesh else self.labelled()
        return self._with_depth(views.split_or_all(self.cfg.split), "test", model)

    def train_and_test(self, model: Estimator) -> tuple[Views, Views]:
        """The rows to fit on and those to score."""
        data = self.cfg.data
        if data.mesh is not None and data.path is not None:
            test = self.labelled().split_or_all(self.cfg.split)
            train = self.rendered(next(with_cameras(test)).camera)
        else:
            train, test = _divided(
                self.labelled() if data.mesh is None else self.rendered(), self.cfg
            )
        return self._with_depth(train, "train", model), self._with_depth(test, "test", model)

    def bop_models(self, views: Views) -> Path | None:
        """The folder of meshes beside a BOP split."""
        if "obj_id" not in views.labels or self.cfg.data.path is None:
            return None
        return Split.find(self.cfg.data.path).models

    def symmetries(self, views: Views, model: Estimator) -> Tensor | None:
        """Those that `data.symmetry` declares, or that BOP lists, or that the mesh has."""
        declared = self.cfg.data.symmetry
        if declared is None and (models := self.bop_models(views)):
            declared = bop.model_info(models, views)
        up = self.cfg.data.up or views.labels.get("up", ["-y"])[0]
        if declared is None and isinstance(model, Localizer) and model.symmetries is not None:
            declared, up = model.symmetries, model.state.placement.up
        same = symmetry.symmetries(declared, up)
        return same if len(same) > 1 else None


def _divided(views: Views, cfg: DictConfig) -> tuple[Views, Views]:
    """The train and test rows, held out at random if none are marked."""
    if "split" in views.labels:
        return views.split("train"), views.split(cfg.split)
    share = number("data.holdout", cfg.data.holdout, 0, 1)
    seeded = torch.Generator().manual_seed(whole("data.seed", cfg.data.seed, 0))
    held = torch.randperm(len(views), generator=seeded) < max(1, share * len(views))
    _say_once(
        cfg,
        f"There is no split column, so {int(held.sum())} of the {len(views)} views are"
        f" held out at random (data.holdout={share:g}, data.seed={cfg.data.seed}).",
    )
    return views[~held], views[held]
