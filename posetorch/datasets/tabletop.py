"""RGB-D frames of parts on a table, with what makes real ones hard."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.data.frames import to_bytes, to_float
from posetorch.datasets import scenes
from posetorch.features import filters
from posetorch.geometry import perspective, rotations
from posetorch.geometry.camera import Camera
from posetorch.render.mesh import Mesh
from posetorch.render.renderer import render
from posetorch.render.shapes import box, lathe, peg

CAMERA = Camera([[400, 0, 159.5], [0, 400, 119.5], [0, 0, 1]], size=(320, 240))
_TABLE_SLOPE = 1.0  # The steepest, as a tangent.
_SHADOW_PIXELS = 6


def figurine(seed: int) -> Mesh:
    """A smooth part about 110 mm long: five ellipsoids in one colour, and a spot in another."""
    draw = random.Random(seed).uniform
    turn = torch.linspace(0, torch.pi, 13)
    ball = lathe(
        [*zip((-turn.cos()).tolist(), turn.sin().clamp_min(0).tolist(), strict=True)], 0.7, 20
    )
    paint, spot = ([draw(0.1, 0.95) for _ in range(3)] for _ in range(2))
    lobes = []
    for index in range(6):
        sides = torch.tensor([draw(18, 38), draw(10, 24), draw(8, 20)]) * (1 - index / 12)
        lobe = Mesh(ball.vertices * sides, ball.faces, paint if index < 5 else spot, closed=True)
        turned = rotations.from_vector(torch.tensor([draw(-120, 120) for _ in range(3)]))
        lobes.append(lobe.moved([draw(-24, 24) * bool(index) for _ in range(3)], turned))
    return Mesh.join(lobes)


def stock_part(seed: int) -> Mesh:
    """A plain part about 110 mm across: a bolt, a tube, a nut, a block, or a plate with a boss."""
    draw, gray = random.Random(seed).uniform, (0.7,) * 3
    bore, half, thin = draw(0.5, 0.8), draw(15, 24), draw(3, 6)
    head = [(-54, 0), (-54, 2 * thin), (-42, 2 * thin), (-42, thin), (54, thin), (54, 0)]

    def ring(length: float, radius: float, sides: int) -> Mesh:
        ends = [(-length, bore * radius), (-length, radius), (length, radius)]
        return lathe([*ends, (length, bore * radius), ends[0]], gray, sides)

    plate = box((90, draw(45, 70), thin), gray)
    return [
        lathe(head, gray, 24),
        ring(50, half, 32),
        ring(half, 48, 6),
        box((85, draw(45, 65), 2 * half), gray),
        Mesh.join([plate, peg(draw(8, 14), draw(5, 12), gray, draw(0, 25), 0, -thin / 2)]),
    ][seed % 5]


def repainted(mesh: Mesh, seed: int, printed: bool = False) -> Mesh:
    """The same shape in one random colour, or `printed` all over with many."""
    generator = torch.Generator().manual_seed(seed)
    colors = torch.rand(len(mesh.vertices) if printed else 1, 3, generator=generator)
    return Mesh(mesh.vertices, mesh.faces, colors.expand_as(mesh.vertices), mesh.closed)


def mirrored(mesh: Mesh) -> Mesh:
    """The part of the other hand."""
    vertices = mesh.vertices * torch.tensor([-1, 1, 1])
    return mesh.replace(vertices=vertices, faces=mesh.faces.flip(1))


def random_transforms(
    count: int, distance: tuple[float, float], seed: int, camera: Camera = CAMERA
) -> Tensor:
    """(count, 4, 4) at any rotation, within the middle three fifths of the camera's frame."""
    assert camera.size is not None
    generator = torch.Generator().manual_seed(seed)
    height, yaw, roll, away, *place = torch.rand(6, count, generator=generator)
    pixels = (0.2 + 0.6 * torch.stack(place, dim=1)) * torch.tensor(camera.size)
    z = distance[0] * (distance[1] / distance[0]) ** away
    rotation = rotations.from_angles((2 * height - 1).asin().rad2deg(), 360 * yaw, 360 * roll)
    return perspective.transform(rotation, camera.rays(pixels) * z[:, None])


@dataclass
class Conditions:
    """How a frame is taken.

    Attributes:
        clutter: From 0 for a plain table to 1.
        blur: The sigma of the defocus, in pixels.
        noise: Of colour, as a share of white; and of depth, in mm.
        holes: The share of depth that is missing, in patches.
    """

    clutter: float = 1.0
    shine: float = 0.2
    shadow: float = 0.3
    blur: float = 0.0
    noise: tuple[float, float] = (0.008, 1.0)
    holes: float = 0.0
    camera: Camera = CAMERA


def photograph(
    meshes: Sequence[Mesh], transforms: Tensor, conditions: Conditions, seed: int
) -> tuple[Tensor, Tensor]:
    """An image (3, H, W) uint8 and depth (H, W) of `meshes` at `transforms` (m, 4, 4).

    The table lies just behind the first of them.
    """
    camera, generator = conditions.camera, torch.Generator().manual_seed(seed)
    assert camera.size is not None
    size, draw = (camera.size[1], camera.size[0]), torch.rand(9, generator=generator)
    image = (
        draw[:3, None, None]
        .lerp(draw[0], 0.6)
        .lerp(to_float(scenes.clutter(1, size, seed)[0]), conditions.clutter)
    )
    normal = functional.pad(_TABLE_SLOPE * (2 * draw[3:5] - 1), (0, 1), value=1.0)
    first = meshes[0].vertices @ transforms[0, :3, :3].T + transforms[0, :3, 3]
    rays = camera.rays(filters.pixel_grid(image).movedim(0, -1))
    depth = (first @ normal).max() / (rays @ normal).clamp_min(0.3)
    light = functional.pad(2.4 * draw[5:7] - 1.2, (0, 1), value=-1.0)
    shift = (-_SHADOW_PIXELS * light[:2]).round().long().tolist()
    for index in transforms[:, 2, 3].argsort(descending=True).tolist():
        pose = (transforms[index, :3, :3], transforms[index, :3, 3])
        options: dict[str, Any] = {
            "size": size,
            "camera": camera,
            "light": light,
            "ambient": 0.25 + 0.4 * draw[7],
        }
        mask = render(meshes[index], *pose, **options, samples=1).masks[None].float()
        shadow = filters.gaussian_blur(mask.roll(shift, (3, 2)), 3.0)[0]
        image = image * (1 - conditions.shadow * shadow)
        seen = render(meshes[index], *pose, **options, shine=conditions.shine, background=image)
        image, depth = to_float(seen.images[0]), seen.depth[0].where(seen.masks[0], depth)
    if conditions.blur:
        image = filters.gaussian_blur(image[None], conditions.blur)[0]
    image = image + conditions.noise[0] * torch.randn(image.shape, generator=generator)
    depth = (depth + conditions.noise[1] * torch.randn(size, generator=generator)).round()
    patches = filters.resize(torch.rand(1, 1, 30, 40, generator=generator), size)[0, 0]
    return to_bytes(image), depth * (patches >= patches.quantile(conditions.holes))
