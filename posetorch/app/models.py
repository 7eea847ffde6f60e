"""The estimator and the device that a command's options describe."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.types import RunMode
from hydra.utils import get_class, instantiate
from omegaconf import DictConfig, OmegaConf

import posetorch as pt
from posetorch.app.peers import PEERS
from posetorch.app.usage import SEARCH_OPTIONS
from posetorch.core.errors import InputError, choice, number, whole
from posetorch.datasets.axle import GEOMETRY
from posetorch.estimator import Estimator
from posetorch.loading import load
from posetorch.localizer.estimator import Localizer


def pick_device(name: Any) -> torch.device:
    """The device that `device=` names."""
    if choice("device", name, ("auto", "cpu", "cuda")) == "cpu":
        return torch.device("cpu")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device: cuda was asked for, but torch sees no GPU")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def typed_options() -> dict[str, str]:
    """This job's overrides, as they were typed."""
    pairs = (word.partition("=") for word in HydraConfig.get().overrides.task)
    return {key.lstrip("+~"): value for key, _, value in pairs}


def in_sweep() -> bool:
    """Whether this is one of several jobs."""
    return HydraConfig.get().mode == RunMode.MULTIRUN


def _geometry(cfg: DictConfig) -> dict[str, Any]:
    """The grasp pipeline's `geometry`, where the config abbreviates it."""
    if "geometry" not in cfg.model:
        return {}
    given = cfg.model.geometry
    if given is None:
        if cfg.data.path is not None or cfg.data.mesh is not None:
            raise InputError(
                "model.geometry: give the part's mesh file, or its size in mm as"
                " model.geometry={length:160,radius:18}"
            )
        given = vars(GEOMETRY)
    sized = isinstance(given, Mapping) and "_target_" not in given
    return {"geometry": {"_target_": "posetorch.Cylinder", **given}} if sized else {}


def new_model(cfg: DictConfig) -> Estimator:
    """The unfitted estimator of `cfg.model`."""
    try:
        model = instantiate(cfg.model, _convert_="all", **_geometry(cfg))
    except InstantiationException as error:
        raise InputError(f"model: {error.__cause__ or error}") from error
    if not isinstance(model, Estimator):
        raise InputError(f"model: {cfg.model._target_} is not a posetorch.Estimator")
    return model


def new_localizer(cfg: DictConfig, user: str) -> Localizer:
    """As `new_model`, for a `user` that only the localiser serves."""
    if not isinstance(model := new_model(cfg), Localizer):
        raise InputError(f"{user}: needs model=localizer, got a {type(model).__name__}")
    return model


def learns(cfg: DictConfig, model: Estimator) -> bool:
    """Whether the command trains channels of `model` by gradient descent."""
    able = cfg.weights is None and any(p.requires_grad for p in model.parameters())
    typed = [key for key in typed_options() if key.startswith("learn.")]
    if typed and not able and not in_sweep():
        raise InputError(f"{typed[0]}: no channel has weights; try channels=color_learned")
    return able and whole("learn.epochs", cfg.learn.epochs, 0) > 0


@dataclass
class Parts:
    """Fitted models by name, of any kind, and the `files` that they came from."""

    models: dict[str, Any]
    files: Sequence[Path] = ()

    @property
    def names(self) -> list[str]:
        """In the order of `Poses.part`."""
        return list(self.models)

    def __getitem__(self, name: str) -> Any:
        return self.models[name]

    def together(self, command: str) -> Any:
        """The models as one `PartSet`."""
        for name, model in self.models.items():
            if not isinstance(model, Localizer):
                raise InputError(
                    f"weights: {command} needs a Localizer, and {name} is a"
                    f" {type(model).__name__}; use predict"
                )
        return pt.PartSet(self.models)


def _weight_files(weights: str) -> list[Path]:
    """The files that `weights=` lists, or that are in the folders which it lists."""
    is_one = os.path.exists(Path(weights).expanduser())  # noqa: PTH110
    files = []
    for name in [weights] if is_one else weights.strip("[]").split(","):
        path = Path(name.strip().strip("'\"")).expanduser()
        inner = sorted(path.glob("[!.]*.safetensors")) if name.strip() else []
        if path.is_dir() and not inner:
            raise InputError(f"weights: the folder {name!r} has no .safetensors file")
        files += inner or [path]
    return files


def opened(cfg: DictConfig, file: Path) -> Any:
    """The model or the `PartSet` in `file`."""
    try:
        classes = [get_class(path) for path in cfg.classes]
    except (ImportError, ValueError) as error:
        raise InputError(f"classes: {error}") from error
    return load(file, [*PEERS, *classes])


def _change_search(cfg: DictConfig, model: Estimator) -> None:
    for key in typed_options().keys() & set(SEARCH_OPTIONS):
        name = key.removeprefix("model.")
        if not hasattr(model, name) or (name != "min_score" and not isinstance(model, Localizer)):
            raise InputError(f"{key}: a fitted {type(model).__name__} cannot change it")
        value = OmegaConf.to_container(cfg.model, resolve=True)[name]  # type: ignore[call-overload, index]
        setattr(model, name, number(name, value, 0, 1) if name == "min_score" else value)


def saved_parts(cfg: DictConfig, device: torch.device) -> Parts:
    """The models in `cfg.weights`, each named after its file. Only their search can change."""
    for key in typed_options().keys() - set(SEARCH_OPTIONS):
        if key.split(".")[0] in ("model", "channels", "seed", "learn"):
            raise InputError(
                f"{key}: applies when fitting; with weights= only {', '.join(SEARCH_OPTIONS)} do"
            )
    parts = Parts({}, _weight_files(cfg.weights))
    for file in parts.files:
        held = opened(cfg, file)
        named = (
            {file.stem: held} if isinstance(held, Estimator) else {n: held[n] for n in held.names}
        )
        for name, model in named.items():
            if name in parts.models:
                raise InputError(f"weights: two parts are called {name}; rename one file")
            parts.models[name] = model.to(device)
            _change_search(cfg, model)
    return parts


def saved_model(cfg: DictConfig, device: torch.device) -> Estimator:
    """The one estimator in `cfg.weights`."""
    model, *others = saved_parts(cfg, device).models.values()
    if others:
        raise InputError(f"weights: {cfg.command} takes one model, got {1 + len(others)}")
    return model
