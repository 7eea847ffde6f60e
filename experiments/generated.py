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

# Seeds; any other is of a painted part.
STOCK, OTHERS, MACHINED = range(500, 700), range(700, 1000), range(1000, 1200)


def generated_mesh(seed):
    """A part of one of twenty-one kinds, about 110 mm across."""
    if seed in MACHINED:
        return (_fitting, _sink, _housing, _flange)[seed % 4](random.Random(seed).uniform)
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


def _fitting(draw):
    """A hexagon between a grooved tube and a cone."""
    bore, radius, cone = draw(5, 10), draw(16, 26), draw(20, 45)
    ends = torch.linspace(-draw(25, 45), 0, int(draw(4, 9))).tolist()
    grooves = [(x, radius - 4 * (i % 2)) for i, pair in enumerate(pairwise(ends)) for x in pair]
    profile = [(ends[0], bore), *grooves, (12, radius), (12 + cone, bore + 3), (12 + cone, bore)]
    nut = [(0, radius - 5), (0, 1.5 * radius), (12, 1.5 * radius), (12, radius - 5)]
    return pt.Mesh.join([lathe([*profile, profile[0]], 0.7, 32), lathe([*nut, nut[0]], 0.7, 6)])


def _sink(draw):
    """A plate with fins."""
    wide, high = draw(45, 65), draw(12, 30)
    places = torch.linspace(-38, draw(10, 38), int(draw(3, 7))).tolist()
    fins = [box((4, wide, high), 0.7).moved((x, 0, -high / 2)) for x in places]
    return pt.Mesh.join([box((85, wide, 8), 0.7), *fins])


def _housing(draw):
    """An open box with bosses and a socket."""
    long, wide, high = draw(70, 85), draw(40, 60), draw(18, 35)
    walls = [box((long, 4, high), 0.7).moved((0, side * wide / 2, -high / 2)) for side in (-1, 1)]
    walls += [box((4, wide, high), 0.7).moved((side * long / 2, 0, -high / 2)) for side in (-1, 1)]
    bosses = [peg(draw(4, 8), draw(10, 35), 0.7, draw(-28, 28), draw(-14, 14), 0) for _ in range(3)]
    socket = box((draw(15, 40), draw(12, 30), draw(14, 30)), 0.7).moved((draw(-20, 20), 0, 7))
    return pt.Mesh.join([box((long, wide, 4), 0.7), *walls, *bosses, socket])


def _flange(draw):
    """A stepped disc with a bore and a ring of studs."""
    bore, hub, high, count = draw(6, 12), draw(18, 26), draw(15, 40), int(draw(3, 7))
    profile = [(0, bore), (0, 46), (8, 46), (8, hub), (high, hub), (high, bore), (0, bore)]
    disc = lathe(profile, 0.7, 36).moved(rotation=rotations.about("y", torch.tensor(90.0)))
    stud = peg(draw(4, 6), draw(5, 14), 0.7, 36, 0, -8, sides=6)
    turns = rotations.about("z", torch.arange(count) * (360 / count))
    return pt.Mesh.join([disc, *(stud.moved(rotation=turn) for turn in turns)])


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
