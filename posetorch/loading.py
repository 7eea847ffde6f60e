"""Opening a saved model."""

from collections.abc import Sequence
from pathlib import Path

# Importing an estimator is what lets a model file name its classes.
import posetorch.bilinear.asymmetric
import posetorch.bilinear.symmetric
import posetorch.grasp.pipeline
import posetorch.localizer.estimator  # noqa: F401
from posetorch.core.errors import InputError
from posetorch.core.records import unpack
from posetorch.estimator import Estimator
from posetorch.io.weights import read_weights


def load(path: str | Path, classes: Sequence[type] = ()) -> Estimator:
    """Open a model that `save` wrote, on the CPU.

    No code in the file runs. Only posetorch's own classes are instantiated, and
    those in `classes`: your own estimators and channels.
    """
    description, tensors = read_weights(path)
    try:
        model = unpack(description["estimator"], tensors, classes)
        model.remember(unpack(description["state"], tensors, classes))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: not a whole posetorch model ({error!r})") from error
    return model
