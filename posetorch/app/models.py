"""The estimator and the device that a command's options describe."""

from collections.abc import Mapping
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.utils import get_class, instantiate
from omegaconf import DictConfig

from posetorch.app.peers import PEERS
from posetorch.core.errors import InputError, choice, number
from posetorch.datasets.axle import GEOMETRY
from posetorch.estimator import Estimator
from posetorch.loading import load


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


def saved_model(cfg: DictConfig) -> Estimator:
    """The estimator in `cfg.weights`. Of its options only `min_score` can change."""
    typed = typed_options()
    for key in typed.keys() - {"model.min_score"}:
        if key.split(".")[0] in ("model", "channels", "seed"):
            raise InputError(f"{key}: applies when fitting; weights= is already fitted")
    try:
        classes = [get_class(path) for path in cfg.classes]
    except (ImportError, ValueError) as error:
        raise InputError(f"classes: {error}") from error
    model = load(cfg.weights, [*PEERS, *classes])
    if "model.min_score" in typed:
        model.min_score = number("min_score", cfg.model.min_score, 0, 1)
    return model
