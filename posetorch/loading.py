"""Opening a saved model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Importing an estimator is what lets a model file name its classes.
import posetorch.bilinear.asymmetric
import posetorch.bilinear.symmetric
import posetorch.grasp.pipeline  # noqa: F401
from posetorch.core.errors import InputError
from posetorch.core.records import unpack
from posetorch.io.weights import read_weights
from posetorch.localizer.parts import PartSet


def load(path: str | Path, classes: Sequence[type] = ()) -> Any:
    """Open a model or a `PartSet` that `save` wrote, on the CPU.

    No code in the file runs. Only posetorch's own classes are instantiated, and
    those in `classes`: your own estimators and channels.
    """
    description, tensors = read_weights(path)

    def model_of(section: Any) -> Any:
        model = unpack(section["estimator"], tensors, classes)
        weights = unpack(section.get("channels", []), tensors, ())
        try:
            for channel, own in zip(model.weighted_channels, weights, strict=True):
                channel.load_state_dict(own)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"its weights do not fit the channels' classes ({error})") from error
        model.remember(unpack(section["state"], tensors, classes))
        return model

    try:
        if "parts" in description:
            return PartSet({section["name"]: model_of(section) for section in description["parts"]})
        return model_of(description)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: not a whole posetorch model ({error!r})") from error
