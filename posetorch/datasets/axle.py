"""The built-in axle, which stands in for the one that Ou et al. photographed."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from posetorch.core.errors import choice, interval, positive
from posetorch.data.views import Views
from posetorch.geometry.poses import as_tensor
from posetorch.grasp.geometry import Cylinder, resting
from posetorch.render.mesh import Mesh
from posetorch.render.renderer import render
from posetorch.render.shapes import lathe

Range = Sequence[float]
GEOMETRY = Cylinder(length=160, radius=18)
SCALE = 1.3  # Pixels per mm in a view of 240 x 240.
LIGHTS = {
    "left": (-0.7, 0.3, -1.0),
    "right": (0.7, 0.3, -1.0),
    "back": (0.0, -0.8, -1.0),
    "corner": (0.55, -0.5, -1.0),
}


def axle_mesh() -> Mesh:
    """A stepped steel shaft along x, which rests on the flange at its -x end."""
    stages = [(-80, 18), (-62, 11), (-30, 15), (22, 12), (52, 8), (80, 0)]
    profile = [(-80, 0)]
    for (start, radius), (end, _) in pairwise(stages):
        profile += [(start, radius), (end, radius)]
    return lathe([*profile, (80, 0)], (0.62, 0.62, 0.62), sides=40)


def axle_at(
    pitch: Any,
    yaw: Any,
    *,
    light: str = "back",
    size: int = 240,
    device: torch.device | str = "cpu",
    **labels: Any,
) -> Views:
    """Gray views of the axle on white, from above, with masks.

    Args:
        pitch, yaw: (N,) the tilt out of the belt and the heading on it, in degrees.
        light: One of `LIGHTS`.
    """
    pitch, yaw = as_tensor("pitch", pitch), as_tensor("yaw", yaw)
    seen = render(
        axle_mesh(),
        resting(pitch, yaw).to(device),
        size=size,
        scale=SCALE * size / 240,
        light=LIGHTS[choice("light", light, LIGHTS)],
        shine=0.25,
    )
    gray = seen.images[:, :1].contiguous().cpu()
    labels |= {"pitch": pitch, "yaw": yaw, "light": light}
    return Views(gray, masks=seen.masks.cpu(), **labels)


def random_poses(
    count: int, seed: int = 0, pitches: Range = (0, 60), yaws: Range = (-85, 85)
) -> list[Tensor]:
    """`count` pitches and yaws, uniform within the paper's ranges."""
    unit = torch.rand(2, count, generator=torch.Generator().manual_seed(seed))
    ranges = zip(unit, (pitches, yaws), strict=True)
    return [low + (high - low) * share for share, (low, high) in ranges]


def axle(
    *,
    size: int = 240,
    yaw_step: float = 10,
    pitch_step: float = 2.5,
    pitches: Range = (0, 60),
    yaws: Range = (-85, 85),
    off_grid: bool = False,
    test_pitches: Range = (-90, 90),
    light: str = "back",
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> Views:
    """By default the paper's 24 x 35 views, split as in its section V.B.

    Args:
        yaw_step, pitch_step: The spacing of the training views. The test views lie
            halfway between them in yaw.
        off_grid: Test on 300 random poses instead.
        test_pitches: Test only within these.
    """
    tilts = steps(interval("pitches", pitches), positive("pitch_step", pitch_step))
    headings = steps(interval("yaws", yaws), positive("yaw_step", yaw_step))
    tilts = tilts[tilts != 2.5]  # The paper skips it.
    train = torch.cartesian_prod(tilts, headings)
    test = torch.cartesian_prod(tilts, headings[1:] - headings.diff() / 2)
    if off_grid:
        test = torch.stack(random_poses(300, seed, pitches, yaws), dim=1)
    low, high = interval("test_pitches", test_pitches)
    test = test[(test[:, 0] >= low) & (test[:, 0] <= high)]
    split = ["train"] * len(train) + ["test"] * len(test)
    pitch, yaw = torch.cat([train, test]).T
    return axle_at(pitch, yaw, light=light, size=size, device=device, split=split)


def steps(ends: Range, step: float) -> Tensor:
    """Values from one end to the other, as near to `step` apart as fits."""
    return torch.linspace(ends[0], ends[1], round((ends[1] - ends[0]) / step) + 1)


def axle_lights(*, size: int = 120, seed: int = 0, device: torch.device | str = "cpu") -> Views:
    """The training views under three lights, and 300 test views under a fourth."""
    *known, new = LIGHTS
    parts = [axle(size=size, light=name, device=device).split("train") for name in known]
    poses = random_poses(300, seed)
    parts.append(axle_at(*poses, light=new, size=size, device=device, split="test"))
    return Views.cat(parts)
