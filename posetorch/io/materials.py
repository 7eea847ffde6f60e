"""The colours and textures in mesh files, as sRGB."""

import io
import re
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image
from trimesh.resolvers import FilePathResolver

from posetorch.core import limits

# As in `map_Kd -s 1 1 1 -clamp on wood.png`.
_MAP_OPTIONS = re.compile(r"^(-[a-z]+(\s+(on|off|[-+.\d]+)(?=\s))+\s+)+")


class Companions(FilePathResolver):
    """Finds the files that a mesh names, and lists as `lost` those that trimesh would skip."""

    def __init__(self, mesh: Path) -> None:
        super().__init__(str(mesh))
        self.lost: list[str] = []

    def get(self, name: str) -> bytes:
        plain = PureWindowsPath(_MAP_OPTIONS.sub("", name.strip())).as_posix()
        try:
            data = super().get(plain if Path(self.parent, plain).exists() else unquote(plain))
            if Path(plain).suffix.lower() not in (".mtl", ".bin"):
                Image.open(io.BytesIO(data))
        except (OSError, ValueError):
            self.lost.append(name.strip())
            raise
        return data


def _to_srgb(linear: np.ndarray) -> np.ndarray:
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def _unit(colors: Any) -> np.ndarray:
    """(..., 3) from 0 to 1, of colours in floats, bytes or 16 bits."""
    rgb = np.asarray(colors)[..., :3]
    if rgb.dtype.kind == "f":
        return (rgb / 255 if rgb.max() > 1.5 else rgb).clip(0, 1)
    return rgb / (65535 if rgb.dtype == np.uint16 else 255)


def picture_of(body: Any) -> Image.Image | None:
    """The texture of a trimesh `body`, if it has one."""
    if body.visual.kind != "texture" or body.visual.uv is None:
        return None
    material = body.visual.material
    image = getattr(material, "baseColorTexture", None) or getattr(material, "image", None)
    # In place of none, trimesh makes up a gray one, which comes from no file.
    return image if image is not None and image.format else None


def pixels_of(picture: Image.Image, source: object) -> np.ndarray:
    """(H, W, 3) uint8."""
    limits.within(picture.width * picture.height, limits.PIXELS, "pixels in a texture", source)
    if picture.mode.startswith("I"):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    return np.array(picture.convert("RGB"))


def tint_of(body: Any, linear: bool) -> np.ndarray:
    """(V, 3) the colour of a `body`, or what multiplies its texture; NaN if there is neither.

    In glTF, which is `linear`, the material and the vertices multiply the texture. Elsewhere
    the first of the texture, the vertices and the material stands alone.
    """
    visual, textured = body.visual, picture_of(body) is not None
    if visual.kind == "vertex":
        vertex = visual.vertex_colors
    else:
        own = getattr(visual, "vertex_attributes", {})
        vertex = body.vertex_attributes.get("color", own.get("color"))
    if vertex is not None and len(vertex) != len(body.vertices):
        vertex = None  # They were split at a texture's seams.
    material = getattr(visual, "material", None)
    if linear:
        given = [c for c in (vertex, getattr(material, "baseColorFactor", None)) if c is not None]
    else:
        plain = getattr(material, "kwargs", {}).get("kd")
        plain = None if plain is None else np.resize(np.array(plain, float), 3)
        given = [c for c in (vertex, plain) if c is not None and not textured][:1]
    tint = np.full(body.vertices.shape, 1.0 if given or textured else np.nan)
    for color in given:
        tint *= _unit(color)
    return _to_srgb(tint) if linear else tint
