"""Colour, depth and masks of a mesh under a directional light."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import limits
from posetorch.core.errors import InputError, positive, whole
from posetorch.core.progress import track
from posetorch.data.frames import to_bytes, to_float
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import as_tensor
from posetorch.render.mesh import Mesh
from posetorch.render.raster import rasterize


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


def _shade(mesh: Mesh, rotation: Tensor, light: Tensor, ambient: Tensor, shine: float) -> Tensor:
    """(n, V, 3) vertex colours: ambient, Lambertian, and a Blinn-Phong highlight."""
    normals = mesh.normals.to(rotation) @ rotation.mT
    if not mesh.closed:
        normals = normals.where(normals[..., 2:] <= 0, -normals)
    toward = functional.normalize(light, dim=1)
    halfway = functional.normalize(toward - light.new_tensor([0, 0, 1]), dim=1)
    facing, mirror = (normals @ torch.stack([toward, halfway], dim=2)).relu().split(1, 2)
    ambient = ambient[:, None, None]
    diffuse = ambient + (1 - ambient) * facing
    return (mesh.colors.to(rotation) * diffuse + shine * mirror**12).clamp_max(1)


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
    budget = 2**21 if turns.device.type == "cpu" else 2**26
    step = max(1, budget // (height * width * samples**2 + 16 * len(mesh.faces)))
    chunks = [range(count)[start : start + step] for start in range(0, count, step)]
    for chunk in track(chunks, count, "rendering", len):
        rows = slice(chunk.start, chunk.stop)
        turn, shift, toward, share = (part[rows].to(turns) for part in per_view)
        points = mesh.vertices.to(turns) @ turn.mT + shift[:, None]
        colors = _shade(mesh, turn, toward, share, shine)
        sums = _draw(mesh, points, colors, (height, width), zoom, lens, samples)
        color, depth, cover = sums[:, :3], sums[:, 3], sums[:, 4:]
        backdrop = to_float(behind[rows].to(turns.device))
        out.images[rows] = to_bytes(torch.addcmul(color, 1 - cover, backdrop))
        out.masks[rows] = cover[:, 0] >= 0.499
        out.depth[rows] = (depth / cover[:, 0]).where(out.masks[rows], 0)
    return out


def _draw(
    mesh: Mesh,
    points: Tensor,
    colors: Tensor,
    size: tuple[int, int],
    scale: float,
    camera: Camera | None,
    samples: int,
) -> Tensor:
    """(n, 5, H, W): each pixel's mean of colour, depth and 1, all 0 off the mesh."""
    (height, width), z = size, points[..., 2:]
    if camera is None:
        pixels = points[..., :2] * scale + z.new_tensor([width - 1, height - 1]) / 2
        values = torch.cat([-z, colors], dim=2)
    elif (z <= 0).any():
        raise InputError("translation: part of the mesh is behind the camera")
    else:  # In perspective it is values over z that are linear across the screen.
        pixels = camera.project(points)
        values = torch.cat([1 / z, colors / z], dim=2)
    screen = torch.cat([(pixels + 0.5) * samples - 0.5, values], dim=2)
    fine = (height * samples, width * samples)
    row, column, hits = rasterize(screen, mesh.faces.to(z.device), fine, mesh.closed)
    near, color = hits[:, :1], hits[:, 1:]
    color, depth = (color, -near) if camera is None else (color / near, 1 / near)
    pixel = row.div(samples, rounding_mode="trunc") * width
    pixel += column.div(samples, rounding_mode="trunc")
    sums = z.new_zeros(5, len(points) * height * width)
    for plane, part in zip(
        sums, (*color.T, depth[:, 0], torch.ones_like(depth[:, 0])), strict=True
    ):
        plane.scatter_add_(0, pixel, part / samples**2)
    return sums.unflatten(1, (-1, height, width)).transpose(0, 1)
