"""Training views from a CAD file."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posetorch.core import limits
from posetorch.core.errors import InputError, interval, positive, whole
from posetorch.data.views import Views
from posetorch.geometry import perspective, rotations
from posetorch.geometry.camera import Camera
from posetorch.render.cad import extent, read_mesh
from posetorch.render.mesh import Mesh
from posetorch.render.renderer import render

_SPACING = 4.5  # Degrees between views, unless that gives fewer than:
_LEAST_VIEWS = 600
_MOST_PIXELS = 2**30


def spread_views(
    pitch: tuple[float, float], yaw: tuple[float, float], count: int | None
) -> tuple[Tensor, Tensor]:
    """Pitches and yaws that cover their ranges evenly, as a Fibonacci lattice does."""
    low, high = (math.sin(math.radians(end)) for end in pitch)
    area = math.degrees(high - low) * (yaw[1] - yaw[0])
    count = count or max(_LEAST_VIEWS, round(area / _SPACING**2))
    index = torch.arange(whole("count", count, 2, limits.VIEWS), dtype=torch.float64)
    heights = low + (high - low) * index / (count - 1)
    around = (index * (math.sqrt(5) - 1) / 2) % 1
    return heights.asin().rad2deg().float(), (yaw[0] + (yaw[1] - yaw[0]) * around).float()


def varied_light(count: int, seed: int) -> dict[str, Any]:
    """`render`'s light, ambient and background, different in each of `count` views."""
    draw = torch.rand(count, 7, generator=torch.Generator().manual_seed(seed))
    light = torch.cat([2.4 * draw[:, :2] - 1.2, -torch.ones(count, 1)], dim=1)
    background = (0.7 * draw[:, 3:4] + 0.3 * draw[:, 4:])[..., None, None]
    return {"light": light, "ambient": 0.25 + 0.4 * draw[:, 2], "background": background}


def render_views(
    mesh: str | Path | Mesh,
    pitch: Sequence[float] = (-90, 90),
    yaw: Sequence[float] = (-180, 180),
    up: str = "-y",
    units: str | None = None,
    camera: Any = None,
    distance: float | None = None,
    size: int | None = None,
    *,
    count: int | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> Views:
    """Colour, depth and masks of a mesh from many sides, under varied light.

    Args:
        pitch, yaw: The ranges to cover, in degrees.
        up: The mesh's axis that points up at pitch = roll = 0.
        units: The file's: mm, cm, m or in. By default the format's own; see `read_mesh`.
        camera, distance: Given both, the views are perspective, as large as that
            camera sees the part from `distance` mm, and a model of them is metric.
        size: The side of orthographic views, 128 by default. The part fills them.
        count: How many views; by default one every 4.5 degrees, and at least 600.
    """
    if (camera is None) != (distance is None):
        raise InputError("camera and distance go together: give both or neither")
    if camera is not None and size is not None:
        raise InputError("size: applies to orthographic views; a camera sets its own")
    turn = perspective.upright(up)
    ranges = interval("pitch", pitch, -90, 90), interval("yaw", yaw, -360, 360)
    tilt, heading = spread_views(*ranges, count)
    own = read_mesh(mesh, units)
    part = own.moved(rotation=turn)
    # An origin near the middle stays in the centre of every view.
    middle = part.vertices.amin(dim=0) + extent(part) / 2
    middle = middle * (middle.norm() > extent(part).norm() / 10)
    radius = float((part.vertices - middle).norm(dim=1).max())
    rotation = rotations.from_angles(tilt, heading, torch.zeros_like(tilt))
    away = 10 * radius if distance is None else positive("distance", distance)
    translation = torch.tensor([0, 0, away]) - rotation @ middle

    lens, scale = None, None
    columns = {"pitch": tilt, "yaw": heading, "roll": torch.zeros_like(tilt)}
    if camera is None:
        size = whole("size", 128 if size is None else size, 16)
        scale = 0.45 * size / radius
        columns["x"], columns["y"] = ((size - 1) / 2 + scale * translation[:, :2]).T
    else:
        lens, size = perspective.cropped(Camera.of(camera), radius, away)
        if middle.any():
            columns = perspective.apparent(rotation, translation, lens).columns
        else:
            columns |= {"x": lens.matrix[0, 2], "y": lens.matrix[1, 2], "z": translation[:, 2]}
    limits.within(len(tilt) * size**2, _MOST_PIXELS, "pixels", "count and size")
    seen = render(
        part,
        rotation.to(device),
        translation,
        size=size,
        scale=scale,
        camera=lens,
        **varied_light(len(tilt), seed),
    )
    planes = {"depth": seen.depth.cpu(), "masks": seen.masks.cpu()}
    labels: dict[str, Any] = planes | {n: v.float() for n, v in columns.items()}
    return Views(seen.images.cpu(), camera=lens, mesh=own, up=up, rendered="yes", **labels)
