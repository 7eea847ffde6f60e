"""Generated parts for the score's fit, and the ways in which a real one differs from its file."""

import random
from itertools import pairwise

import torch

import posetorch as pt
from posetorch.data.frames import to_float
from posetorch.datasets import scenes, tabletop
from posetorch.datasets.varied import VariedPart
from posetorch.geometry import rotations
from posetorch.render.shapes import box, lathe, peg

STOCK, OTHERS = range(500, 700), range(700, 1000)  # Seeds; any other is of a painted part.


def generated_mesh(seed):
    """A part of one of seventeen kinds, about 110 mm across."""
    if seed in STOCK:
        return tabletop.stock_part(seed)
    if seed in OTHERS:
        return (_carton, _can, _bottle, _turned, _crank)[seed % 5](
            random.Random(seed).uniform, seed
        )
    return tabletop.figurine(seed) if seed % 7 > 4 else VariedPart.of(5 * seed + seed % 7).mesh


def _labelled(mesh, seed):
    """The `mesh` with a print of discs and bars, which differs on every side."""
    picture, (x, y, z) = to_float(scenes.clutter(1, (256, 256), seed)[0]), mesh.vertices.T
    rows, columns = (128 + 1.6 * x + 0.5 * y).long(), (128 + 40 * y.atan2(z)).long()
    colors = picture[:, rows.clamp(0, 255), columns.clamp(0, 255)].T
    plain = torch.rand(3, generator=torch.Generator().manual_seed(seed))
    return mesh.replace(colors=colors.lerp(plain, 0.5 * (seed // 5 % 2)))


def _finely(profile):
    """A lathe's `profile` in steps that are short enough to print on."""
    ends = [torch.tensor(pair).float() for pair in pairwise(profile)]
    steps = [(a, b, 1 + int((b - a).norm() / 2.5)) for a, b in ends]
    return [a.lerp(b, i / n).tolist() for a, b, n in steps for i in range(n)] + [profile[-1]]


def _carton(draw, seed):
    return _labelled(box((draw(75, 90), draw(50, 70), draw(20, 45)), 0.7, 30), seed)


def _can(draw, seed):
    half, radius = draw(18, 45), draw(28, 42)
    profile = [(-half, 0), (-half, radius), (half, radius), (half, 0)]
    return _labelled(lathe(_finely(profile), 0.7, 64), seed)


def _bottle(draw, seed):
    radius, shoulder, neck = draw(22, 30), draw(10, 25), draw(7, 12)
    profile = [(-50, 0), (-50, radius), (shoulder, radius), (38, neck), (54, neck), (54, 0)]
    solid = lathe(_finely(profile), 0.7, 64)
    flatter = solid.vertices * torch.tensor([1, 1, draw(0.55, 0.75)])
    return _labelled(solid.replace(vertices=flatter), seed)


def _turned(draw, seed):
    """A stepped and tapered body of revolution, with a stud on every other one."""
    ends = [-45, draw(-25, -5), draw(5, 25), 45]
    steps = [(x, draw(10, 32)) for pair in pairwise(ends) for x in pair]
    body = lathe([(-45, 0), *steps, (45, 0)], 0.7, 32)
    return pt.Mesh.join([body, *[peg(draw(5, 8), 36, 0.7, draw(-30, 30), 0, 0)] * (seed // 5 % 2)])


def _crank(draw, _):
    """A thick rod across the end of a thin one."""

    def rod(half, radius):
        return lathe([(-half, 0), (-half, radius), (half, radius), (half, 0)], 0.7, 24)

    across = rotations.about("z", torch.tensor(draw(70, 110)))
    head = rod(draw(20, 32), draw(6, 10)).moved((-45, draw(4, 16), 0), across)
    return pt.Mesh.join([rod(50, draw(2, 4)), head])


def polished(mesh, rotation, seed):
    """The `mesh` in bare metal, which at that `rotation` mirrors a room with a few lamps."""
    generator = torch.Generator().manual_seed(seed)
    waves, phases = 4 * torch.randn(3, 6, generator=generator), torch.rand(6, generator=generator)
    room = (mesh.normals @ rotation.T @ waves + 2 * torch.pi * phases).sin().sum(dim=1)
    return mesh.replace(colors=(0.15 + 0.85 * room.sigmoid())[:, None].expand(-1, 3))


def as_made(mesh, seed):
    """The `mesh` bent by up to about 1% of its size, and with its colours a little off."""
    generator = torch.Generator().manual_seed(seed)
    waves, (phases, tint, more) = torch.randn(2, 3, 3, generator=generator)
    vertices = mesh.vertices + more[0].sigmoid() * (mesh.vertices @ waves / 25 + phases).sin()
    colors = mesh.colors ** (0.25 * more[1]).exp() * (0.06 * tint).exp()
    return mesh.replace(vertices=vertices, colors=colors.clamp(0, 1))
