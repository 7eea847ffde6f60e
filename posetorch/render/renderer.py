"""Colour, depth and masks of a mesh under a directional light."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import limits
from posetorch.core.cores import share_cores
from posetorch.core.errors import InputError, positive, whole
from posetorch.core.progress import track
from posetorch.data.frames import to_bytes, to_float
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import as_tensor
from posetorch.render.mesh import Mesh
from posetorch.render.raster import pixel_means, rasterize


@dataclass
class Rendering:
    """N pictures of a mesh.

    Attributes:
        images: (N, 3, H, W) uint8.
        depth: (N, H, W) mm along z, and 0 off the mesh.
        masks: (N, H, W) bool, true where the mesh covers half of a pixel or more.
    """

    images: Tensor
    depth: Tensor
    masks: Tensor


def _rows(name: str, value: Any, count: int, *shape: int) -> Tensor:
    """`value` as (count, *shape), given for each view or once for all."""
    tensor = value if isinstance(value, Tensor) else as_tensor(name, value)
    if not tensor.isfinite().all():
        raise InputError(f"{name}: expected finite numbers")
    try:
        return tensor.expand(count, *shape)
    except RuntimeError as error:
        raise InputError(
            f"{name}: expected {(count, *shape)}, got {tuple(tensor.shape)}"
        ) from error


def _shade(
    mesh: Mesh, rotation: Tensor, light: Tensor, ambient: Tensor, shine: float
) -> tuple[Tensor, Tensor | None]:
    """(V, n) each vertex's ambient and Lambertian light, and its Blinn-Phong highlight if any."""
    normals = mesh.normals.to(rotation)

    def cosine(direction: Tensor) -> Tensor:
        along = normals @ (functional.normalize(direction, dim=1)[:, None] @ rotation)[:, 0].T
        if not mesh.closed:  # The side that is seen is the one that is lit.
            along = along.where(normals @ rotation[:, 2].T <= 0, -along)
        return along.relu_()

    diffuse = cosine(light).mul_(1 - ambient).add_(ambient)
    if not shine:
        return diffuse, None
    halfway = functional.normalize(light, dim=1) - light.new_tensor([0, 0, 1])
    return diffuse, shine * cosine(halfway) ** 12


def render(
    mesh: Mesh,
    rotation: Any,
    translation: Any = (0.0, 0.0, 1000.0),
    *,
    size: int | tuple[int, int] = 256,
    scale: float | None = None,
    camera: Any = None,
    light: Any = (-0.3, -0.5, -1.0),
    ambient: Any = 0.3,
    shine: float = 0.0,
    background: Any = 1.0,
    samples: int = 2,
) -> Rendering:
    """Draw `mesh` at N poses, on the device that `rotation` is on.

    Args:
        rotation: (N, 3, 3) from the mesh's frame to the camera's.
        translation: (N, 3) or (3,) the mesh's origin in the camera's frame, in mm.
        size: Height and width, or one side of a square.
        scale: Pixels per mm of an orthographic view about the image centre; 1 if
            neither this nor `camera` is given.
        camera: A `Camera` or its matrix, for a perspective view.
        light: (N, 3) or (3,) the direction towards the light, in the camera's frame.
        ambient: (N,) or one share of the light that comes from all sides.
        shine: The strength of highlights.
        background: A gray level from 0 to 1, or anything that broadcasts to the images.
        samples: Antialiasing takes this many samples squared in each pixel.
    """
    if camera is not None and scale is not None:
        raise InputError("scale: applies to orthographic views; a camera sets its own")
    sides = (size, size) if isinstance(size, int) else size
    height, width = (whole("size", side) for side in sides)
    limits.within(height * width, limits.PIXELS, "pixels", "size")
    samples = whole("samples", samples, 1, 8)
    lens = None if camera is None else Camera.of(camera)
    zoom = positive("scale", 1.0 if scale is None else scale)
    turns = as_tensor("rotation", rotation, torch.float32)
    count = len(turns) if turns.ndim == 3 else 1
    per_view = (
        _rows("rotation", turns, count, 3, 3),
        _rows("translation", translation, count, 3),
        _rows("light", light, count, 3),
        _rows("ambient", ambient, count),
    )
    behind = _rows("background", background, count, 3, height, width)
    out = Rendering(
        turns.new_empty(count, 3, height, width, dtype=torch.uint8),
        turns.new_empty(count, height, width),
        turns.new_empty(count, height, width, dtype=torch.bool),
    )
    share_cores()
    budget = 2**20 if turns.device.type == "cpu" else 2**26
    step = max(1, budget // (height * width * samples**2 + 4 * len(mesh.faces)))
    chunks = [range(count)[start : start + step] for start in range(0, count, step)]
    for chunk in track(chunks, count, "rendering", len):
        rows = slice(chunk.start, chunk.stop)
        turn, shift, toward, share = (part[rows].to(turns) for part in per_view)
        points = (mesh.vertices.to(turns) @ turn.permute(1, 2, 0)).add_(shift.T[:, None])
        lighting = _shade(mesh, turn, toward, share, shine)
        sums = _draw(mesh, points, *lighting, (height, width), zoom, lens, samples)
        color, depth, cover = sums[:, :3], sums[:, 3], sums[:, 4:]
        backdrop = to_float(behind[rows].to(turns.device))
        out.images[rows] = to_bytes(torch.addcmul(color, 1 - cover, backdrop))
        out.masks[rows] = cover[:, 0] >= 0.499
        out.depth[rows] = (depth / cover[:, 0]).where(out.masks[rows], 0)
    return out


def _draw(
    mesh: Mesh,
    points: Tensor,
    diffuse: Tensor,
    highlight: Tensor | None,
    size: tuple[int, int],
    scale: float,
    camera: Camera | None,
    samples: int,
) -> Tensor:
    """(n, 5, H, W): each pixel's mean of colour, depth and 1, all 0 off the mesh.

    `points` are (3, V, n) in the camera's frame, and the light is (V, n).
    """
    (height, width), z, texture = size, points[2], mesh.texture
    values = (mesh.colors if texture is None else texture.tint).to(z).T[..., None] * diffuse
    if texture is None:
        values = (values if highlight is None else values + highlight).clamp_max_(1)
    else:  # The highlight is not coloured by the picture, so it goes apart.
        places = torch.cat([texture.uv, texture.index[:, None]], dim=1).to(z).T[..., None]
        shines = [] if highlight is None else [highlight[None]]
        values = torch.cat([values, places.expand(-1, *z.shape), *shines])
    if camera is None:
        pixels = points[:2] * scale + z.new_tensor([width - 1, height - 1])[:, None, None] / 2
        near = -z
    elif z.min() <= 0:
        raise InputError("translation: part of the mesh is behind the camera")
    else:  # In perspective it is values over z that are linear across the screen.
        pixels, near = camera.project(points.movedim(0, 2)).movedim(2, 0), 1 / z
        values *= near
    screen = z.new_empty(3 + len(values), *z.shape)
    screen[:2], screen[2], screen[3:] = (pixels + 0.5) * samples - 0.5, near, values
    fine = (height * samples, width * samples)
    faces = mesh.faces.to(z.device)
    row, column, hits = rasterize(screen.permute(2, 1, 0), faces, fine, mesh.closed)
    near, values = hits.T[0], hits.T[1:]
    color, depth = (values, -near) if camera is None else (values / near, 1 / near)
    if texture is not None:
        per_mm = scale * torch.ones_like(z[0]) if camera is None else camera.focal / z.mean(dim=0)
        color = _textured(mesh, color, row // fine[0], samples * per_mm)
    planes = (*color, depth, torch.ones_like(depth))
    return pixel_means(row, column, planes, (z.shape[1], *size), samples)


def _textured(mesh: Mesh, values: Tensor, view: Tensor, per_mm: Tensor) -> Tensor:
    """(3, M) colours, from the lit tint, uv, picture index and any highlight in `values`.

    In each view (M,), a picture is halved until a texel is between a half and a whole of the
    distance between samples, of which there are `per_mm` (n,).
    """
    assert mesh.texture is not None
    texels = mesh.texel_density.to(per_mm)[:, None] / per_mm
    levels = texels.clamp_min(1).log2().long()
    index = values[5].round().long()
    level = levels.flatten().index_select(0, view.add(index.clamp_min(0), alpha=len(per_mm)))
    color = values[:3] * mesh.texture.at(values[3:5], index, level)
    return (color + values[6] if len(values) > 6 else color).clamp_max_(1)
