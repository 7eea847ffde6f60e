"""Three built-in parts of the kinds that Pösl et al. photographed."""

import torch
from torch import Tensor

from posetorch.core.errors import choice, whole
from posetorch.data.views import Views
from posetorch.geometry import rotations
from posetorch.render.mesh import Mesh
from posetorch.render.renderer import render
from posetorch.render.shapes import box, peg

BACKGROUND = 0.45
_LIGHTS = ((-0.4, -0.3), (0.45, -0.2), (0.0, 0.45), (0.3, 0.25))  # The last is the test's.
_AMBIENTS = (0.45, 0.55, 0.35, 0.4)


def _textured() -> list[Mesh]:
    block = box((96, 64, 30), 0.5, tiles=20)
    random = torch.Generator().manual_seed(1)
    waves = block.vertices @ torch.randn(3, 3, generator=random) / 9
    speckle = torch.rand(len(waves), 1, generator=random)
    colors = (0.65 + 0.35 * waves.sin()) * (0.3 + 0.7 * speckle)
    painted = Mesh(block.vertices, block.faces, colors, closed=True)
    return [painted, peg(11, 18, (0.95, 0.95, 0.9), 22, -10, -15)]


def _symmetric() -> list[Mesh]:
    red, green = (0.9, 0.3, 0.25), (0.2, 0.648, 0.294)  # Both have the luma 0.474.
    parts = [box((104, 36, 18), (0.9, 0.9, 0.9)), peg(8, 10, (0.15, 0.15, 0.15), 0, 0, -9)]
    for side, color in ((1, red), (-1, green)):
        parts.append(box((28, 46, 30), color).moved((34 * side, 7 * side, -3)))
    return parts


def _faint() -> list[Mesh]:
    gray = (0.52, 0.52, 0.52)
    return [
        box((96, 44, 20), gray).moved((0, 10, 0)),
        box((34, 30, 34), gray).moved((-31, -20, -5)),
        peg(12, 16, (0.6, 0.48, 0.5), 24, 10, -10),
        peg(5, 2, (0.3, 0.3, 0.3), -10, 20, -10),
        peg(5, 2, (0.3, 0.3, 0.3), -31, -22, -22),
    ]


_PARTS = {"a": _textured, "b": _symmetric, "c": _faint}


def part_mesh(name: str) -> Mesh:
    """(a) is textured, (b) is symmetric in gray only, and (c) is mostly background gray."""
    return Mesh.join(_PARTS[choice("part", name, _PARTS)]())


def sequence(
    name: str | Mesh,
    light: int,
    side: int,
    *,
    size: int = 256,
    seed: int = 0,
    background: Tensor | float = BACKGROUND,
    scale: float = 1.0,
    shine: float = 0.0,
    lamp: str = "camera",
    device: torch.device | str = "cpu",
) -> Views:
    """`side` x `side` views of a part within 30 degrees, at random rolls and positions.

    Light 0, 1 and 2 are for training and 3 for testing. The `lamp` is fixed to the "camera", so
    that a roll changes the shading, or to the "table", as when a camera moves around a part.
    """
    random = torch.Generator().manual_seed(4 * seed + light)
    reach = 28.0 if light == 3 else 30.0
    steps = torch.linspace(-reach, reach, whole("side", side, 2))
    pitch, yaw = torch.cartesian_prod(steps, steps).T
    roll, dx, dy = 2 * torch.rand(3, len(pitch), generator=random) - 1
    roll, dx, dy = 180 * roll, 40 * dx, 40 * dy
    slant = 2.2 if name == "c" else 1.0
    zoom = scale * size / 256
    turns = rotations.from_angles(pitch, yaw, roll)
    toward = torch.tensor([slant * _LIGHTS[light][0], slant * _LIGHTS[light][1], -1.0])
    seen = render(
        name if isinstance(name, Mesh) else part_mesh(name),
        turns.to(device),
        torch.stack([dx / scale, dy / scale, torch.full_like(dx, 1000)], dim=1),
        size=size,
        scale=zoom,
        light=toward if choice("lamp", lamp, ("camera", "table")) == "camera" else turns @ toward,
        ambient=_AMBIENTS[light],
        shine=shine,
        background=background,
    )
    images = seen.images.cpu()
    for image in images:  # A camera's noise, of two gray levels either way.
        noise = torch.randint(-2, 3, image.shape, generator=random, dtype=torch.int16)
        image.copy_((image + noise).clamp(0, 255))
    x, y = ((size - 1) / 2 + shift * size / 256 for shift in (dx, dy))
    return Views(
        images,
        depth=seen.depth.cpu(),
        masks=seen.masks.cpu(),
        pitch=pitch,
        yaw=yaw,
        roll=roll,
        x=x,
        y=y,
        light=str(light),
        split="test" if light == 3 else "train",
    )


def part(
    *,
    name: str = "a",
    size: int = 256,
    train_side: int = 16,
    test_side: int = 14,
    lamp: str = "camera",
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> Views:
    """By default the paper's three training sequences of 256 views, and 196 to test."""
    sides = (train_side,) * 3 + (test_side,)
    return Views.cat(
        [
            sequence(name, light, side, size=size, seed=seed, lamp=lamp, device=device)
            for light, side in enumerate(sides)
        ]
    )
