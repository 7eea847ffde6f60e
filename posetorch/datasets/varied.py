"""Parts of five kinds from a seed, so that a benchmark can use ones that nothing was tuned on."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

from posetorch.core.errors import whole
from posetorch.data.views import Views
from posetorch.datasets import parts, scenes
from posetorch.geometry import rotations
from posetorch.render.mesh import Mesh
from posetorch.render.shapes import box, lathe, peg

Draw = Callable[[float, float], float]
Solids = tuple[list[Mesh], str | None]


def _paint(draw: Draw) -> tuple[float, float, float]:
    return draw(0.1, 0.95), draw(0.1, 0.95), draw(0.1, 0.95)


def _chunky(draw: Draw) -> Solids:
    """A block with a second block and two bosses on it."""
    width, height, depth, paint = draw(65, 90), draw(50, 70), draw(30, 50), _paint(draw)
    step = box((draw(20, 35), draw(25, 45), draw(25, 40)), paint)
    return [
        box((width, height, depth), paint),
        step.moved((-width / 3, draw(-15, 15), -depth / 2)),
        peg(draw(8, 13), draw(10, 25), _paint(draw), width / 4, height / 5, -depth / 2),
        peg(draw(4, 7), draw(5, 15), paint, width / 5, -height / 3, -depth / 2),
    ], None


def _flat(draw: Draw) -> Solids:
    """An L-shaped plate with three low studs."""
    width, height, thick, paint = draw(85, 105), draw(30, 45), draw(3, 6), _paint(draw)
    arm = box((draw(22, 35), 30, thick), paint).moved((width / 3, -height / 2, 0))
    studs = [
        peg(draw(4, 8), draw(2, 6), _paint(draw), x * width, draw(0, 16), -thick / 2)
        for x in (-0.35, draw(-0.1, 0.1), 0.3)
    ]
    return [box((width, height, thick), paint).moved((0, 8, 0)), arm, *studs], None


def _thin(draw: Draw) -> Solids:
    """A rod with a head, and a flag at its other end that shows how it is turned."""
    half, radius, head, paint = draw(52, 66), draw(4, 7), draw(9, 13), _paint(draw)
    neck = draw(10, 20) - half
    profile = [(-half, 0), (-half, head), (neck, head), (neck, radius), (half, radius), (half, 0)]
    flag = box((draw(14, 24), 20, draw(4, 8)), paint).moved((half - 14, -10, 0))
    return [lathe(profile, paint, 24), flag, peg(3, draw(14, 22), paint, draw(-10, 15), 0, 0)], None


def _symmetric(draw: Draw) -> Solids:
    """A hub with two to six equal arms."""
    count, reach, paint, tip = int(draw(2, 7)), draw(48, 62), _paint(draw), _paint(draw)
    thick = draw(8, 18)
    bar = box((reach, draw(14, 24), thick), paint).moved((reach / 2, 0, 0))
    arm = Mesh.join([bar, peg(draw(4, 6), draw(6, 16), tip, reach - 10, 0, -thick / 2)])
    turns = rotations.about("z", torch.arange(count) * (360 / count))
    hub = peg(draw(16, 24), draw(20, 34), paint, 0, 0, thick / 2, sides=12 * count)
    return [hub, *(arm.moved(rotation=turn) for turn in turns)], f"z:{count}"


def _faint(draw: Draw) -> Solids:
    """A cylinder with a lug, in about the background's gray."""
    half, radius, gray = draw(40, 52), draw(18, 28), (draw(0.48, 0.6),) * 3
    body = lathe([(-half, 0), (-half, radius), (half, radius), (half, 0)], gray)
    lug = box((draw(16, 26), draw(20, 28), draw(12, 24)), gray)
    return [body, lug.moved((draw(0.35, 0.65) * half, -radius, -radius / 2))], None


KINDS = {"chunky": _chunky, "flat": _flat, "thin": _thin, "symmetric": _symmetric, "faint": _faint}


@dataclass
class VariedPart:
    """A part about 120 mm long, which views show at a pixel to the millimetre.

    Attributes:
        symmetry: As `evaluate` takes it.
        shine: The strength of its highlights.
    """

    name: str
    mesh: Mesh
    symmetry: str | None
    shine: float
    seed: int

    @classmethod
    def of(cls, seed: int) -> "VariedPart":
        """The part of a `seed`. Any five seeds in a row give one of each kind."""
        kind = list(KINDS)[whole("seed", seed, 0) % len(KINDS)]
        draw = random.Random(seed).uniform
        solids, symmetry = KINDS[kind](draw)
        return cls(f"{kind} {seed}", Mesh.join(solids), symmetry, draw(0.15, 0.45), seed)

    def train(self, side: int = 16) -> Views:
        """`side` x `side` views under each of three lights, with exact depth and no wall."""
        return Views.cat([self._sequence(light, side, parts.BACKGROUND) for light in range(3)])

    def test(self, side: int = 8, cluttered: bool = False) -> Views:
        """`side` x `side` views under a fourth light, with a sensor's noise and a wall."""
        behind = scenes.clutter(side**2, (256, 256), self.seed) if cluttered else parts.BACKGROUND
        return scenes.sensed(self._sequence(3, side, behind), seed=self.seed)

    def _sequence(self, light: int, side: int, background: torch.Tensor | float) -> Views:
        return parts.sequence(
            self.mesh, light, side, seed=self.seed, background=background, shine=self.shine
        )
