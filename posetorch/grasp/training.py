"""From centred views to what the grasp pipeline keeps of them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.bases.process import Process
from posetorch.bilinear.base import Head
from posetorch.core.errors import InputError
from posetorch.core.records import Record
from posetorch.data.frames import Frames, to_float
from posetorch.data.views import Views
from posetorch.features import filters
from posetorch.features.channels import Gray
from posetorch.features.pyramid import homogeneous
from posetorch.geometry.spans import Span
from posetorch.grasp import locating, picture


@dataclass
class Plan:
    """What every training view is reduced with.

    Attributes:
        labels: (N, 2) pitch and yaw, unwrapped.
        turns: The direction that the part lies in, over those.
        step: Pixels between the fine picture's samples.
        reduction: Pixels between the edge templates'.
    """

    spans: list[Span]
    labels: Tensor
    turns: Process
    crop: tuple[int, int]
    radius: float
    step: int
    reduction: int

    def grid(self, step: int) -> Tensor:
        """(2, M) a square of samples around the part, row by row."""
        reach = math.ceil(self.radius / step) + 4
        steps = torch.arange(-reach, reach + 1, device=self.labels.device) * float(step)
        return torch.cartesian_prod(steps, steps).flip(1).T


@dataclass
class Taught(Record, kind="grasp.taught"):
    """A fitted `GraspPipeline`'s state.

    Attributes:
        labels: (T, 2) the pitch and yaw of each template.
        edges: (T, h, w) bool, at one pixel in `reduction`.
        lines: (T,) the direction in degrees that each template's edges run in most.
        masks: (T, H, W) bool for eq. 14, if `head` is the bilinear model that follows it.
        mount: The camera's tilt from straight above, if the views say.
    """

    appearance: picture.Appearance
    labels: Tensor
    edges: Tensor
    lines: Tensor
    reduction: int
    radius: float
    crop: tuple[int, int]
    mount: float | None
    masks: Tensor | None
    head: Head | None


def check_labels(views: Views) -> None:
    """Raise unless the views are labelled with the part's tilt and heading."""
    pitch, roll = views.poses.column("pitch"), views.poses.roll
    tilted = "mount" in views.labels or (pitch.min() >= 0 and roll is None)
    if not tilted or "up" in views.labels:
        raise InputError(
            "the views are labelled with camera angles (they have a roll, an up axis or a"
            " negative pitch), which would give a wrong height. GraspPipeline needs pitch as"
            " the part's tilt out of the belt; render_belt_views makes such views"
        )
    for name in "xy":
        if name in views.poses.columns and views.poses.column(name).std(0, False) > 0.5:
            raise InputError(f"{name}: varies, but GraspPipeline is taught from centred views")


def cut_out(frames: Frames) -> tuple[Tensor, Tensor]:
    """The part on white (n, 1, H, W), and the share of each pixel that it covers."""
    gray = Gray()(to_float(frames.images))
    if frames.masks is None:
        white = gray[..., ::8, ::8].flatten(1).quantile(0.9, dim=1)[:, None, None, None]
        corners = gray[..., :: frames.size[0] - 1, :: frames.size[1] - 1]
        if (corners < 0.9 * white).any() or (white < 0.8).any():
            raise InputError(f"{frames.source}: a training view must be on white, or have a mask")
        return gray / white, _matte(gray / white)
    mask = frames.masks[:, None].to(gray)
    share = filters.gaussian_blur(mask, 0.4)
    outside = gray.where(share < 0.01, torch.nan).flatten(1)[:, ::7].nanmedian(dim=1).values
    behind = outside.nan_to_num(1)[:, None, None, None]
    gray = gray.where(share >= 0.01, behind)
    # On white, the picture tells a part of a pixel, which a mask cannot.
    alpha = _matte(gray / behind).where((share < 0.99) & (behind > 0.9), mask)
    return gray + (1 - alpha) * (1 - behind), alpha


def _matte(gray: Tensor) -> Tensor:
    """The share of each pixel that a part on white covers."""
    dark = (0.98 - gray).relu()
    # A pixel at the outline is as covered as it is dark, beside the darkest next to it.
    darkest = functional.max_pool2d(dark, 3, 1, 1)
    touched = functional.max_pool2d((dark > 0).to(gray), 5, 1, 2)
    inner = -functional.max_pool2d(-touched, 7, 1, 3)
    return (dark / darkest.clamp_min(1e-3)).maximum(inner)


def reduced(gray: Tensor, reduction: int) -> Tensor:
    """The mean of each block of `reduction` pixels squared."""
    return functional.avg_pool2d(gray, reduction)


def read_view(frames: Frames, plan: Plan) -> dict[str, Tensor]:
    """The edge templates, and each level's picture (n, 2, M)."""
    if frames.size != plan.crop:
        raise InputError(f"{frames.source}: the training views must all be of one size")
    white, alpha = cut_out(frames)
    # On black, the outline is an edge however pale the part is.
    gray = white - (1 - alpha)
    edges = locating.edge_map(reduced(gray + 0.3 * alpha, plan.reduction), 0.12)
    features = {"edges": edges > 0, "lines": locating.line_angles(edges, 1)[:, 0]}
    turns = functional.normalize(plan.turns(plan.labels[list(frames.rows)]), dim=1)
    centre = gray.new_tensor([(side - 1) / 2 for side in plan.crop[::-1]])
    placed = picture.placed(centre.expand_as(turns), turns.to(gray))
    levels = picture.pyramid(torch.cat([gray, alpha], dim=1), plan.step)
    for level, step in zip(levels, (2 * plan.step, plan.step), strict=True):
        features[f"picture{step}"] = level.read(placed, homogeneous(plan.grid(step)))
    return features
