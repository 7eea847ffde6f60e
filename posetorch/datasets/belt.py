"""Views and frames of a part on a conveyor belt."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core.errors import InputError, interval, number, positive
from posetorch.data.frames import to_bytes, to_float
from posetorch.data.views import Views
from posetorch.datasets import axle
from posetorch.geometry import perspective
from posetorch.geometry.camera import Camera
from posetorch.geometry.rotations import about
from posetorch.grasp.geometry import Cylinder, height, laid_down, resting
from posetorch.render.cad import read_mesh
from posetorch.render.mesh import Mesh
from posetorch.render.renderer import render
from posetorch.render.shapes import lathe

FRAME = (576, 704)


def mounted(tilt: float) -> Tensor:
    """(3, 3) from the belt's frame to a camera that leans `tilt` degrees from above."""
    return about("x", torch.tensor(-number("mount", tilt, -75, 75)))


def render_belt_views(
    geometry: Cylinder | Mesh | str | Path,
    pitch: Sequence[float] = (0, 60),
    yaw: Sequence[float] = (-180, 180),
    *,
    mount: float = 0.0,
    scale: float | None = None,
    camera: Any = None,
    distance: float | None = None,
    light: Sequence[float] = axle.LIGHTS["back"],
    shine: float = 0.25,
    device: torch.device | str = "cpu",
) -> Views:
    """Centred views on white, labelled with the part's tilt and heading on a belt.

    Args:
        geometry: As for `GraspPipeline`.
        pitch, yaw: The ranges, covered in steps of about 4 and 10 degrees.
        mount: How far the camera leans from straight above, in degrees, so that the
            top of its image is further away.
        scale: Pixels per mm of an orthographic camera.
        camera, distance: Or a perspective one, `distance` mm from the part.
        light: The direction towards the light, in the camera's frame.
    """
    if (camera is None) != (distance is None) or (camera is None) == (scale is None):
        raise InputError("give either scale, or both camera and distance")
    part = laid_down(geometry if isinstance(geometry, Cylinder) else read_mesh(geometry))
    headings = axle.steps(interval("yaw", yaw, -360, 360), 10)
    headings = headings[: -1 if headings[-1] - headings[0] >= 360 else None]
    tilts = axle.steps(interval("pitch", pitch, -45, 90), 4)
    tilt, heading = torch.cartesian_prod(tilts, headings).T
    radius = float(part.vertices.norm(dim=1).max())
    if distance is None:
        lens, away = None, 10 * radius
        size = math.ceil(2.2 * radius * positive("scale", scale)) + 8
    else:
        away = positive("distance", distance)
        lens, size = perspective.cropped(Camera.of(camera), radius, away)
    turns = (mounted(mount) @ resting(tilt, heading)).to(device)
    seen = render(
        part, turns, (0, 0, away), size=size, scale=scale, camera=lens, light=light, shine=shine
    )
    return Views(seen.images.cpu(), masks=seen.masks.cpu(), pitch=tilt, yaw=heading, mount=mount)


def empty_belts(count: int, washers: int = 4, seed: int = 0) -> Tensor:
    """(count, 1, 576, 704) floats: a dark, textured belt between rails, with washers."""
    random = torch.Generator().manual_seed(seed)
    grain = torch.rand(count, 1, FRAME[0] // 3, FRAME[1] // 6, generator=random)
    frames = 0.09 + 0.07 * functional.interpolate(grain, FRAME, mode="bilinear")
    for rail in (slice(14, 40), slice(-40, -14)):
        frames[:, :, rail] = 0.5 + frames[:, :, rail] / 4
    y, x = (torch.arange(side) for side in FRAME)
    for frame, spots in zip(frames, torch.rand(count, washers, 4, generator=random), strict=True):
        for u, v, big, pale in spots.tolist():
            away = (x - u * FRAME[1]).hypot(y[:, None] - 60 - v * (FRAME[0] - 120))
            ring = (4.5 + 2 * big - (away - 11 - 6 * big).abs()).clamp(0, 1)
            frame.lerp_(torch.tensor(0.45 + 0.3 * pale), ring)
    return frames


def exposed(frames: Tensor, seed: int = 0) -> Tensor:
    """Float `frames` as a camera's bytes: noisy, and the exposure off by up to a quarter."""
    random = torch.Generator().manual_seed(seed)
    gain = 0.75 + 0.5 * torch.rand(len(frames), 1, 1, 1, generator=random)
    return to_bytes(frames * gain + 0.008 * torch.randn(frames.shape, generator=random))


def stepped_shaft(seed: int) -> Mesh:
    """A shaft 180 mm long, in three to five steps from 12 to 28 mm thick, dark or pale."""
    random = torch.Generator().manual_seed(seed)
    count = int(torch.randint(3, 6, (), generator=random))
    lengths, radii = torch.rand(2, count, generator=random)
    ends = [-90, *(180 * (lengths + 0.4).cumsum(0) / (lengths + 0.4).sum() - 90).tolist()]
    radii = 6 + 8 * (radii - radii.min()) / (radii.max() - radii.min())
    steps = [(x, r) for k, r in enumerate(radii.tolist()) for x in ends[k : k + 2]]
    return lathe([(-90, 0), *steps, (90, 0)], 0.35 + 0.4 * float(lengths[0]))


def with_axle(
    frames: Tensor, pitch: Tensor, yaw: Tensor, x: Tensor, y: Tensor, part: Mesh | None = None
) -> Tensor:
    """Float `frames` with the built-in axle, or another `part`, laid on each, seen from above."""
    shift = torch.stack([x - (FRAME[1] - 1) / 2, y - (FRAME[0] - 1) / 2], dim=1) / axle.SCALE
    seen = render(
        axle.axle_mesh() if part is None else laid_down(part),
        resting(pitch, yaw),
        functional.pad(shift, (0, 1), value=1000.0),
        size=FRAME,
        scale=axle.SCALE,
        light=axle.LIGHTS["back"],
        shine=0.25,
        background=frames,
    )
    return to_float(seen.images[:, :1])


def belt_frames(count: int, seed: int = 0, part: Mesh | None = None) -> Views:
    """Frames with the axle, or a `part`, anywhere on the belt, at poses off the training grid."""
    pitch, yaw = axle.random_poses(count, seed)
    place = torch.rand(2, count, generator=torch.Generator().manual_seed(seed + 1))
    x, y = (120 + share * (side - 241) for share, side in zip(place, FRAME[::-1], strict=True))
    frames = exposed(with_axle(empty_belts(count, seed=seed), pitch, yaw, x, y, part), seed)
    return Views(
        frames, pitch=pitch, yaw=yaw, x=x, y=y, height=height(part or axle.GEOMETRY, pitch)
    )


def belt(*, frames: int = 100, seed: int = 0, device: torch.device | str = "cpu") -> Views:
    """The paper's 432 training views of the axle, on white, and belt `frames` to test on."""
    taught, test = axle.axle(device=device).split("train"), belt_frames(frames, seed)
    middle = (taught.images[0].shape[-1] - 1) / 2
    pitch = taught.poses.column("pitch")
    centred = taught.poses.replace(x=middle, y=middle, height=height(axle.GEOMETRY, pitch))
    return Views.cat(
        [
            Views(taught.images, split="train", **dict[str, Any](centred.columns)),
            Views(test.images, split="test", **dict[str, Any](test.poses.columns)),
        ]
    )
