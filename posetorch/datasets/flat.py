"""Generated flat parts, and scenes that show them at exact poses."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional

from posetorch.core.errors import choice
from posetorch.features import filters
from posetorch.geometry import rotations

KINDS = ("stamping", "label", "texture", "board", "gear", "mark")
_FINER = 3  # Parts are drawn this many times larger, and shrunk.
_LENS = 0.6  # Pixels: the blur of a good lens.
_TABLE = 0.8  # The gray of the table that a template is taken on.
_LETTERS = "ABCDEFGJKLPQRSZ2345679"


def _noise(rng: random.Random, shape: Sequence[int], grain: float) -> Tensor:
    """(C, H, W) a smooth random field of deviation 1, whose features are `grain` pixels wide."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    coarse = torch.randn(shape[0], *(int(n / grain) + 3 for n in shape[1:]), generator=generator)
    field = functional.interpolate(coarse[None], tuple(shape[1:]), mode="bicubic")[0]
    return (field - field.mean()) / field.std()


def _shapes(rng: random.Random, draw: ImageDraw.ImageDraw, size: Sequence[int], count: int) -> None:
    """Boxes, discs and lines of any gray."""
    side = math.sqrt(math.prod(size) / count)
    for _ in range(count):
        x, y = (rng.uniform(0, n) for n in size)
        width, height = (side * rng.uniform(0.15, 0.6) for _ in size)
        box, gray = (x - width, y - height, x + width, y + height), rng.randint(20, 235)
        if rng.random() < 0.25:
            draw.line(box, gray, max(1, round(side / 12)))
        else:
            rng.choice([draw.rectangle, draw.ellipse])(box, gray)


def _outline(rng: random.Random, kind: str, width: int, height: int) -> Image.Image:
    """The silhouette of a stamping or a gear."""
    picture = Image.new("L", (width, height))
    draw, side = ImageDraw.Draw(picture), min(width, height)
    if kind == "gear":  # Only its keyway tells one tooth from the next.
        radii = [0.45, 0.45, 0.37, 0.37] * rng.randint(5, 14)
        holes = [(0.0, 0.0, 0.16), (0.17, 0.0, 0.07)]
    else:
        radii = [rng.uniform(0.2, 0.47) for _ in range(rng.randint(9, 16))]
        holes = [(rng.uniform(-0.2, 0.2), rng.uniform(-0.2, 0.2), 0.06) for _ in range(2)]
    turns = np.arange(len(radii)) * math.tau / len(radii)
    corners = (0.5 + np.stack([np.cos(turns), np.sin(turns)]) * radii).T * (width, height)
    draw.polygon(corners.flatten().tolist(), 255)
    for x, y, radius in holes:
        draw.circle(((0.5 + x) * width, (0.5 + y) * height), radius * side, 0)
    return picture


def _printed(rng: random.Random, kind: str, width: int, height: int) -> Image.Image:
    """A label's lines of text, a mark's one letter, or a board's shapes."""
    picture = Image.new("L", (width, height), rng.choice([30, 220]))
    draw = ImageDraw.Draw(picture)
    if kind == "board":
        _shapes(rng, draw, picture.size, rng.randint(8, 30))
        return picture
    if kind == "mark":
        font = ImageFont.load_default(1.05 * min(width, height))
        draw.text((width / 2, height / 2), rng.choice("FGJPQR47"), 125, font, "mm")
        return picture
    lines = 1 if width > 3 * height else rng.randint(2, 3)
    font = ImageFont.load_default(0.8 * height / lines)
    for line in range(lines):
        text = "".join(rng.choices(_LETTERS, k=max(1, int(1.7 * lines * width / height))))
        draw.text((width / 2, (line + 0.5) * height / lines), text, 125, font, "mm")
    return picture


def _tensor(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture)).float()[None] / 255


def part(kind: str, size: tuple[int, int], seed: int = 0, color: bool = False) -> Tensor:
    """(C + 1, H, W) from 0 to 1: a part of that `size` (height, width), then its alpha."""
    rng = random.Random(f"{choice('kind', kind, KINDS)} {seed}")
    height, width = (_FINER * side for side in size)
    alpha = torch.ones(1, *size)
    if kind in ("stamping", "gear"):
        alpha = _tensor(_outline(rng, kind, width, height).reduce(_FINER))
        gray = rng.uniform(0.05, 0.25) + rng.uniform(0, 0.02) * _noise(rng, (1, *size), 6)
    elif kind == "texture":
        grain = max(3, math.sqrt(math.prod(size)) / rng.uniform(4, 16))
        coarse, fine = (_noise(rng, (1, *size), grain / n) for n in (1, 2))
        gray = 0.5 + 0.12 * coarse + 0.06 * fine
    else:
        gray = _tensor(_printed(rng, kind, width, height).reduce(_FINER))
    if color:
        waves = torch.tensor([[rng.uniform(2, 6), rng.uniform(0, 6)] for _ in range(3)])
        gray = gray + 0.15 * (waves[:, :1, None] * gray + waves[:, 1:, None]).sin()
    return filters.gaussian_blur(torch.cat([gray.clamp(0, 1), alpha])[None], _LENS)[0]


def template(shown: Tensor, masked: bool = False) -> Tensor:
    """A photo of a `part` on a light table, to teach it by; if `masked`, as RGBA."""
    if masked:
        alpha = (255 * shown[-1:]).round().byte()
        return torch.cat([photographed(shown[:-1], seed=1).expand(3, -1, -1), alpha])
    return photographed(shown[:-1].lerp(torch.tensor(_TABLE), 1 - shown[-1:]), seed=1)


def backdrop(size: tuple[int, int], seed: int = 0, clutter: int = 0) -> Tensor:
    """(1, H, W) a light table, with that many shapes on it."""
    rng = random.Random(seed)
    picture = Image.new("L", size[::-1], rng.randint(170, 240))
    if clutter:
        _shapes(rng, ImageDraw.Draw(picture), picture.size, clutter)
    return filters.gaussian_blur(_tensor(picture)[None], _LENS)[0]


def laid(scene: Tensor, shown: Tensor, x: float, y: float, roll: float, scale: float = 1) -> Tensor:
    """A `scene` (C, H, W) with the centre of a `part` at that pose."""
    reach = scale * math.hypot(*shown.shape[1:]) / 2 + 3
    rows, columns = (slice(max(0, int(at - reach)), max(0, int(at + reach))) for at in (y, x))
    scene = scene.expand(max(len(scene), len(shown) - 1), -1, -1).clone()
    there = scene[:, rows, columns]
    offsets = filters.pixel_grid(there).movedim(0, 2) + torch.tensor(
        [columns.start - x, rows.start - y]
    )
    own = offsets @ rotations.in_plane(torch.tensor(float(roll))) / scale
    grid = 2 * own / torch.tensor(shown.shape[:0:-1])
    premultiplied = torch.cat([shown[:-1] * shown[-1:], shown[-1:]])
    # Linearly, since the bicubic kernel shifts edges by up to a twentieth of a pixel.
    warped = functional.grid_sample(premultiplied[None], grid[None], align_corners=False)
    there.mul_(1 - warped[0, -1:]).add_(warped[0, :-1]).clamp_(0, 1)
    return scene


@dataclass(frozen=True)
class Wear:
    """How an instance differs from the part that was taught.

    Attributes:
        hidden: The share of its box that something covers, from one side.
        bent: How far its points stray, as a share of its size.
        stained: The deviation of smooth marks on it, as a share of its own.
    """

    hidden: float = 0.0
    bent: float = 0.0
    stained: float = 0.0

    def of(self, shown: Tensor, seed: int) -> Tensor:
        """A `part` so worn."""
        rng, size = random.Random(seed), shown.shape[1:]
        side, pixels = math.sqrt(size.numel()), filters.pixel_grid(shown)
        if self.bent:
            moved = pixels + self.bent * side * _noise(rng, (2, *size), side / 3)
            grid = (2 * moved.movedim(0, 2) + 1) / torch.tensor(size[::-1]) - 1
            shown = functional.grid_sample(shown[None], grid[None], "bicubic", "border", False)[0]
        marks = self.stained * shown[0].std() * _noise(rng, (1, *size), side / 8)
        shown = torch.cat([shown[:-1] + marks, shown[-1:]]).clamp(0, 1)
        if not self.hidden:
            return shown
        turn = rng.uniform(0, math.tau)
        along = pixels[0] * math.cos(turn) + pixels[1] * math.sin(turn)
        cover = part(rng.choice(("board", "texture")), (size[0], size[1]), seed + 1)
        cover[0] = cover[0] if rng.random() < 0.5 else rng.random()
        cover = torch.cat([cover[:1].expand(len(shown) - 1, -1, -1), cover[1:]])
        return shown.lerp(cover, (along.quantile(self.hidden) - along).clamp(0, 1))


def photographed(
    scene: Tensor, seed: int = 0, blur: float = 0, contrast: float = 1, noise: float = 0.005
) -> Tensor:
    """(C, H, W) uint8. The `blur` is in pixels; a negative `contrast` swaps dark and light."""
    scene = filters.gaussian_blur(scene[None], blur)[0] if blur else scene
    grain = torch.randn(scene.shape, generator=torch.Generator().manual_seed(seed))
    return (255 * (0.5 + contrast * (scene - 0.5) + noise * grain)).round().clamp(0, 255).byte()
