"""Model files: safetensors, with a JSON description and a format version inside."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from posetorch.core import limits
from posetorch.core.errors import InputError
from posetorch.core.quantizing import quantized, widened
from posetorch.io.atomic import staged
from posetorch.io.migration import migrated, with_todays_default

FORMAT_VERSION = 2
_READABLE = ("1", "2")
_LARGE = 2**16  # Values.
_CODES, _STEPS = ".codes", ".steps"  # No tensor of a model has a dot in its name.


def _checksum(description: str, tensors: Mapping[str, Tensor]) -> str:
    value = zlib.crc32(description.encode())
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def _narrowed(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """A large float32 `tensor` in bytes or as float16, if that loses nothing."""
    if tensor.dtype != torch.float32 or tensor.numel() < _LARGE:
        return {name: tensor}
    codes, steps = quantized(tensor)
    if len(tensor) > 2 and torch.equal(widened(codes, steps), tensor):
        return {name + _CODES: codes, name + _STEPS: steps}
    return {name: half if torch.equal((half := tensor.half()).float(), tensor) else tensor}


def _decoded(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo the bytes of `_narrowed`. A model widens float16 itself."""
    for name in [name.removesuffix(_CODES) for name in stored if name.endswith(_CODES)]:
        stored[name] = widened(stored.pop(name + _CODES), stored.pop(name + _STEPS))
    return stored


def write_weights(path: str | Path, description: Any, tensors: Mapping[str, Tensor]) -> None:
    """Write a JSON-able `description` and its `tensors`, atomically."""
    text = json.dumps(description)
    plain: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        plain |= _narrowed(name, tensor.detach().cpu().clone(memory_format=torch.contiguous_format))
    size = sum(tensor.nbytes for tensor in plain.values())
    limits.within(size + len(text), limits.MODEL_BYTES, "bytes", path)
    metadata = {
        "format": "posetorch",
        "format_version": str(FORMAT_VERSION),
        "model": text,
        "crc32": _checksum(text, plain),
    }
    with staged(path) as draft:
        draft.write_bytes(safetensors.torch.save(plain, metadata))


def read_weights(path: str | Path) -> tuple[Any, dict[str, Tensor]]:
    """Read what `write_weights` wrote, in this release or an earlier one, onto the CPU."""
    file = limits.readable(path, limits.MODEL_BYTES)
    try:
        with safetensors.safe_open(file, framework="pt") as stored:
            metadata, names = stored.metadata() or {}, stored.keys()
            tensors = {name: stored.get_tensor(name).clone() for name in names}
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"{path}: the model file is truncated or is not safetensors ({error})"
        ) from error
    if metadata.get("format") != "posetorch":
        raise InputError(f"{path}: a safetensors file, but not a posetorch model")
    if (version := metadata.get("format_version")) not in _READABLE:
        raise InputError(
            f"{path}: format version {version}, and this release reads up to"
            f" {FORMAT_VERSION}; upgrade posetorch"
        )
    text = metadata.get("model", "null")
    if metadata.get("crc32") != _checksum(text, tensors):
        raise InputError(f"{path}: the model file is damaged (wrong checksum)")
    return with_todays_default(migrated(json.loads(text))), _decoded(tensors)
