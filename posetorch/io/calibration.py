"""Camera calibration files: BOP's JSON, and OpenCV's and ROS's YAML, JSON and XML."""

import json
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from posetorch.core import limits
from posetorch.core.errors import InputError

_MOST_BYTES = 2**22


def _fields(file: Path) -> dict[str, Any]:
    text = file.read_text(encoding="utf-8-sig")
    if file.suffix.lower() == ".json":
        return json.loads(text)
    if file.suffix.lower() == ".xml":
        nodes = ElementTree.fromstring(text)
        return {n.tag: n.findtext("data", n.text or "").split() for n in nodes}
    # OpenCV's first line and its matrix tag are not standard YAML.
    return next(yaml.safe_load_all(re.sub(r"^%YAML.*|!!opencv-matrix", "", text)))


def read_calibration(path: str | Path) -> tuple[Any, Any, Any]:
    """The camera matrix, the distortion terms, and (width, height) or None."""
    file = limits.readable(path, _MOST_BYTES)
    try:
        fields = {key.lower().replace("_", ""): v for key, v in _fields(file).items()}

        def numbers(*keys: str) -> list[float]:
            value: Any = next((fields[key] for key in keys if key in fields), [])
            value = value["data"] if isinstance(value, dict) else value
            rows = value if isinstance(value, list) else [value]
            return [float(n) for row in rows for n in (row if isinstance(row, list) else [row])]

        K = numbers("cameramatrix", "camk", "k", "mtx")
        if not K:
            fx, fy, cx, cy = (float(fields[key]) for key in ("fx", "fy", "cx", "cy"))
            K = [fx, 0, cx, 0, fy, cy, 0, 0, 1]
        terms = numbers("distortioncoefficients", "distcoeffs", "distortion", "dist", "d")
        size = [int(n) for n in numbers("imagewidth", "width") + numbers("imageheight", "height")]
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        StopIteration,
        SyntaxError,
        yaml.YAMLError,
    ) as error:
        raise InputError(
            f"{path}: expected a camera_matrix, or fx, fy, cx and cy ({error!r})"
        ) from error
    model = fields.get("distortionmodel", "plumb_bob")
    if model not in ("plumb_bob", "rational_polynomial") or fields.get("fisheyemodel") in (
        1,
        ["1"],
    ):
        raise InputError(f"{path}: fisheye lenses are not supported; undistort the images")
    # OpenCV may list its thin-prism and tilt terms, as zeros.
    terms = terms if any(terms[8:]) else terms[:8]
    return [K[:3], K[3:6], K[6:]], terms, size if len(size) == 2 else None
