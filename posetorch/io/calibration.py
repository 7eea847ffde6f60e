"""Camera calibration files: JSON, YAML and XML in the usual spellings, or a bare matrix."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import json5
import numpy as np
import yaml

from posetorch.core import limits
from posetorch.core.errors import InputError
from posetorch.io.text import read_text

_MOST_BYTES = 2**22
# Keys are compared in lower case, without punctuation.
_MATRIX = "cameramatrix|camk|k|mtx|intrinsics?|intrinsicmatrix|cammatrix"
_PINHOLE = ("fx", "fy", "cx|ppx", "cy|ppy")
_TERMS = "(dist|distortion)?(coeffs?|coefs?|coefficients)|dist|distortion(params|parameters)?|d|kc"
_NAMED_TERMS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
_MODEL = "(distortion|camera|lens)(model|type)|model(type)?"
_PLAIN_LENSES = "plumbbob|rationalpolynomial|(distortion)?(brownconrady|none)|radtan"
_PLAIN_LENSES += "|radialtangential|(full)?opencv|pinhole|perspective|"
_WIDE_LENSES = "fish|equi|kannala|kb[48]|ftheta|omni|^mei$|spher|ucm"
_LENS_WORDS = r"dist(?!anc)|coef|poly|radial|tangent|kappa|^(k|p|s|kb)\d$|^(xi|taux|tauy)$"
_OTHER_LISTS = "proj|^p$|extr|pose|rot|quat|orient|^q$|trans|vec|err|roi|box|point|colou?r"


@dataclass
class Calibration:
    """A 3 x 3 `matrix`, OpenCV's lens `terms`, (width, height) and mm per unit of depth."""

    matrix: list[list[float]]
    terms: list[float]
    size: list[int] | None = None
    depth_scale: float | None = None


def _from_xml(node: ElementTree.Element) -> Any:
    return {child.tag: _from_xml(child) for child in node} or (node.text or "").split()


def _tree(file: Path) -> Any:
    text = read_text(file)
    if file.suffix.lower() == ".xml":
        return _from_xml(ElementTree.fromstring(text))
    bare = re.sub(r"#.*|[][,;]", " ", text).split()
    if _numbers(bare):
        return {"k": bare}
    if file.suffix.lower() == ".json":
        return json5.loads(text)  # OpenCV allows comments.
    # OpenCV's first line is not standard YAML, and this loader passes over its tags.
    return next(yaml.load_all(re.sub(r"^%YAML.*", "", text), yaml.BaseLoader))


def _numbers(value: Any) -> list[float]:
    """All the numbers of a scalar or an array; none if it is anything else."""
    try:
        return [] if value is None else np.array(value, dtype=float).ravel().tolist()
    except (ValueError, TypeError):
        return []


def _leaves(tree: dict[str, Any], parents: tuple[str, ...] = ()) -> Iterator[tuple[Any, Any]]:
    for key, value in tree.items():
        path = (*parents, *str(key).split("."))
        if isinstance(value, dict) and "data" not in value:
            yield from _leaves(value, path)
        else:
            yield path, value["data"] if isinstance(value, dict) else value


def _plain(text: Any) -> str:
    return re.sub("[^a-z0-9]", "", str(text).lower())


class _Fields:
    """A file's values by their path of keys. What has been taken is no longer `left`."""

    def __init__(self, tree: dict[str, Any]) -> None:
        self.left = dict(_leaves(tree))

    def take_all(self, keys: str) -> dict[tuple[str, ...], Any]:
        paths = [path for path in self.left if re.fullmatch(keys, _plain(path[-1]))]
        return {path: self.left.pop(path) for path in paths}

    def take(self, keys: str) -> list[float]:
        """The numbers under the least nested of `keys`, which must agree among themselves."""
        found = {p: v for p, v in self.take_all(keys).items() if v not in (None, [], "", "null")}
        paths = [path for path in found if len(path) == min(map(len, found))]
        values = [_numbers(found[path]) for path in paths]
        names = " and ".join(map(".".join, paths))
        if not all(values):
            raise InputError(f"expected numbers under {names}")
        if any(value != values[0] for value in values):
            raise InputError(f"{names} differ; keep those of one camera")
        return values[0] if values else []


def _matrix(fields: _Fields) -> list[list[float]]:
    K = fields.take(_MATRIX) or [n for keys in _PINHOLE for n in fields.take(keys)]
    if len(K) == 4:
        return [[K[0], 0, K[2]], [0, K[1], K[3]], [0, 0, 1]]
    if len(K) != 9:
        raise InputError(f"expected a 3 x 3 camera_matrix, or fx, fy, cx and cy; got {K}")
    return [K[:3], K[3:6], K[6:]]


def _terms(fields: _Fields) -> list[float]:
    """The lens terms, if all that the file says about the lens is understood."""
    listed = fields.take(_TERMS)
    named = [(fields.take(name) or [0.0])[0] for name in _NAMED_TERMS]
    if any(listed) and any(named) and [*listed, 0, 0, 0, 0][:8] != named:
        raise InputError("has both a list of lens terms and other terms by name; keep one")
    terms = listed if any(listed) else named if any(named[5:]) else named[:5]
    flags = {p: _plain(v) for p, v in fields.take_all(".*fisheye.*").items()}
    models = {p: _plain(v) for p, v in fields.take_all(_MODEL).items()}
    kinds = [*models.values(), *map(_plain, fields.take_all("type").values())]
    wide = any(re.search(_WIDE_LENSES, kind) for kind in kinds)
    if wide or set(flags.values()) - {"0", "false", "no"}:
        raise InputError("fisheye lenses are not supported; undistort the images")
    for path, model in models.items():
        if any(terms) and not re.fullmatch(_PLAIN_LENSES, model):
            raise InputError(
                f"{'.'.join(path)}: the lens model {model!r} is not known to have OpenCV's"
                " terms; if it has, name it plumb_bob"
            )
    for path, value in fields.left.items():
        key, numbers = _plain(path[-1]), _numbers(value)
        shaped = len(numbers) in (4, 5, 8, 12, 14) and max(map(abs, numbers[2:4])) < 1
        named_so = re.search(_LENS_WORDS, key) or "distortion" in _plain(path[:-1])
        if any(numbers) and (named_so or shaped) and not re.search(_OTHER_LISTS, key):
            raise InputError(
                f"{'.'.join(path)} looks like lens terms, but is not understood. Put OpenCV's"
                " (k1, k2, p1, p2, k3) under distortion_coefficients, or remove the key"
            )
    return terms if any(terms[8:]) else terms[:8]  # OpenCV may list its prism and tilt, as zeros.


def _size(fields: _Fields) -> list[int] | None:
    # A board's width is not the image's.
    fields.left = {p: v for p, v in fields.left.items() if not re.search("board|target", p[0])}
    size = fields.take("imagewidth") + fields.take("imageheight")
    size = size or fields.take("width") + fields.take("height") or fields.take("resolution")
    return [int(side) for side in size] if len(size) == 2 else None


def read_calibration(path: str | Path) -> Calibration:
    """Read one camera. What looks like lens terms and is not understood is refused."""
    file = limits.readable(path, _MOST_BYTES)
    try:
        fields = _Fields(_tree(file))
        matrix, terms, size = _matrix(fields), _terms(fields), _size(fields)
        return Calibration(matrix, terms, size, *fields.take("depthscale")[:1])
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (ValueError, AttributeError, StopIteration, SyntaxError, yaml.YAMLError) as error:
        raise InputError(
            f"{path}: expected a camera_matrix, or fx, fy, cx and cy ({error!r})"
        ) from error
