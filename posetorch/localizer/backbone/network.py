"""The pretrained network: opening it through `transformers`, and its features of patches."""

import inspect
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from posetorch.core import constants
from posetorch.core.errors import InputError

_SHORT_NAMES = {"dinov2": "facebook/dinov2-small"}
_DEPTH = 5 / 6  # Of a transformer's layers. The last ones know what a thing is, not where on it.
_STRIDE = 16  # Pixels between the features that are taken from a convolutional network.
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's.
_PATCHES = {True: 2**11, False: 2**15}  # In one pass, on a CPU and elsewhere.
_PROBE = 3  # Patches along the side of the picture whose features tell networks apart.
_HELD = 4  # Networks that stay in memory, each on one device.


def backbone_name(backbone: object) -> str | None:
    """The argument `backbone` as a model file keeps it."""
    if backbone is None:
        return None
    if not isinstance(backbone, str | os.PathLike) or not (name := os.fspath(backbone)):
        raise InputError(
            f"backbone: expected 'dinov2', a model's name or a folder, got {backbone!r}"
        )
    return name


def _pretrained(name: str) -> Any:
    """From a folder or the cache if it is there, so that the hub is asked only once."""
    try:
        from transformers import AutoModel
    except ImportError as error:
        raise InputError(
            "backbone: needs the package transformers; pip install 'posetorch[backbone]'"
        ) from error
    options: dict[str, Any] = {
        "use_safetensors": True,
        "trust_remote_code": False,
        "dtype": torch.float32,
    }
    folder = Path(name).expanduser()
    source = str(folder) if folder.is_dir() else _SHORT_NAMES.get(name, name)
    try:
        return AutoModel.from_pretrained(source, local_files_only=True, **options)
    except Exception as error:  # The hub, the configuration and the weights each fail their way.
        if folder.is_dir():
            raise InputError(
                f"backbone: {name} is not a folder that save_pretrained wrote ({error})"
            ) from error
    try:
        return AutoModel.from_pretrained(source, **options)
    except Exception as error:
        raise InputError(
            f"backbone: {source} is not a folder or in the cache, and could not be downloaded."
            " Check the name and the network, or copy the model's config.json and"
            f" model.safetensors to a folder and give that as backbone ({error})"
        ) from error


class Network:
    """A vision transformer or a convolutional network, frozen, in float32.

    Attributes:
        patch: The pixels between its features.
        fingerprint: (D,) its mean feature of a fixed picture, on the host.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        model = _pretrained(name).eval().requires_grad_(False)
        arguments, config = inspect.signature(model.forward).parameters, model.config
        self._layered = isinstance(getattr(config, "patch_size", None), int)
        self.patch: int = config.patch_size if self._layered else _STRIDE
        self._options = {"output_hidden_states": not self._layered}
        if "interpolate_pos_encoding" in arguments:
            self._options["interpolate_pos_encoding"] = True
        count = getattr(config, "num_hidden_layers", 0) if self._layered else 0
        for layers in [m for m in model.modules() if isinstance(m, nn.ModuleList)]:
            if len(layers) == count:
                del layers[round(_DEPTH * count) :]
        self._model, side = model, _PROBE * self.patch
        probe = torch.arange(3.0 * side * side).sqrt().sin().view(1, 3, side, side) / 2 + 0.5
        try:
            self.fingerprint = self(probe).mean(dim=(0, 2, 3))
        except Exception as error:
            raise InputError(
                f"backbone: {name} is a {type(model).__name__}, which gives no grid of features"
                f" for an image of any size, as DINOv2 does ({error!r})"
            ) from error
        model.to(device)

    def __call__(self, images: Tensor) -> Tensor:
        """(n, D, h, w) of `images` (n, 1 or 3, h patches, w patches) from 0 to 1."""
        size = images.shape[2] // self.patch, images.shape[3] // self.patch
        pixels = images.float()
        mean, deviation = (constants.like(pixels, *v)[:, None, None] for v in (_MEAN, _DEVIATION))
        runs = pixels.split(max(1, _PATCHES[images.is_cpu] // (size[0] * size[1])))
        return torch.cat([self._grid((run - mean) / deviation, size) for run in runs]).to(images)

    def _grid(self, pixels: Tensor, size: tuple[int, int]) -> Tensor:
        output = self._model(pixel_values=pixels, **self._options)
        if self._layered:  # The class token and any registers come first.
            return output.last_hidden_state[:, -size[0] * size[1] :].mT.unflatten(2, size)
        return [state for state in output.hidden_states if state.shape[2:] == size][-1]


@lru_cache(maxsize=_HELD)
def network(name: str, device: torch.device) -> Network:
    """The one that all parts with this backbone share on a `device`."""
    with torch.inference_mode(False), torch.no_grad():
        return Network(name, device)
