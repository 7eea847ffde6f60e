"""A first look at the training views: where the part is, how large, and its units."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.core.errors import InputError
from posetorch.data.frames import Frames, to_float
from posetorch.data.views import Views
from posetorch.features import filters
from posetorch.features.channels import check_frames, measured
from posetorch.localizer.features.planes import Extractor
from posetorch.localizer.model.placement import Placement

_SURVEYED = 32


@dataclass
class Survey:
    """What some of the views show.

    Attributes:
        radius: Of the part about its pivot, in pixels at scale 1.
        outlined: Whether masks or a plain background give the part's silhouette.
        rendered: Whether the views come from a mesh.
    """

    sample: Frames
    placement: Placement
    radius: float
    outlined: bool
    rendered: bool


def placed(poses: Tensor, frames: Frames) -> Tensor:
    """The frames' rows of `poses` (N, 6), at the image centre if they have no place."""
    rows = poses[list(frames.rows)]
    centre = constants.like(rows, *((side - 1) / 2 for side in frames.size[::-1]), 0, 0, 0, 0)
    return rows.where(rows.isfinite(), centre)


def border(images: Tensor) -> tuple[Tensor, Tensor]:
    """The colour (n, C, 1, 1) of the images' border, and how far that strays (n, 1, 1, 1)."""
    sides = [images[..., 0], images[..., -1], images[..., 0, :], images[..., -1, :]]
    rim = to_float(torch.cat(sides, dim=2))
    color = rim.median(dim=2, keepdim=True).values
    stray = (rim - color).abs().amax(dim=1).quantile(0.8, dim=1)
    return color[..., None], stray[:, None, None, None]


def silhouettes(frames: Frames, kind: str | None) -> Tensor:
    """(n, H, W) bool: the masks, or else what differs from a plain border."""
    if frames.masks is not None:
        return frames.masks
    images = to_float(frames.images)
    color, stray = border(images)
    least = 2.5 * stray + 0.01 * images.amax(dim=(1, 2, 3), keepdim=True)
    differs = (images - color).abs().amax(dim=1, keepdim=True) > least
    if kind == "sensor" and frames.depth is not None:
        known = measured(frames.depth, kind)[1][:, None].to(images)
        differs |= (known > 0) & (border(known)[0] == 0)
    return filters.gaussian_blur(differs.to(images), 1.0)[:, 0] > 0.5  # No specks.


def survey(views: Views, device: torch.device, radius: float | None) -> Survey:
    """Look at some views. A `radius` that the user gave is kept."""
    rows = torch.linspace(0, len(views) - 1, min(len(views), _SURVEYED)).long().tolist()
    batches = list(views.batches(rows, pixels=2**20, device=device))
    pixels, plain = [], []
    for frames in batches:
        images = to_float(frames.images)
        calm = border(images)[1].median() < 0.06 * images.max()
        plain.append(frames.masks is not None or bool(calm))
        masks = silhouettes(frames, views.depth_kind)
        pixels += [mask.nonzero().flip(1).float().cpu() for mask in masks]
    placement, outlined = Placement.of(views), all(plain)

    def poses() -> Tensor:
        inner = placement.inward(views.poses, views.camera).float()
        return torch.cat([placed(inner, frames) for frames in batches])

    if outlined:
        shown = [index for index, on_part in enumerate(pixels) if len(on_part) > 20]
        if not shown:
            raise InputError("the training views show no part: they or their masks are blank")
        middles = torch.stack([torch.add(*pixels[i].aminmax(dim=0)) / 2 for i in shown])

        def reach() -> float:
            pose = poses()
            far = [(pixels[i] - pose[i, :2]).norm(dim=1).max() / pose[i, 5].exp() for i in shown]
            return float(torch.stack(far).quantile(0.95))

        about_origin, at_origin = reach(), placement
        labels = views.poses[[rows[i] for i in shown]]
        placement = replace(placement, pivot=placement.pivot_of(labels, views.camera, middles))
        if not reach() < 0.85 * about_origin:
            placement = at_origin
        radius = radius or reach()
    elif radius is None:
        pose = poses()
        sizes = torch.tensor([f.size[::-1] for f in batches for _ in f.rows])
        room = (pose[:, :2] + 0.5).minimum(sizes - 0.5 - pose[:, :2]).amin(dim=1)
        radius = float((room / pose[:, 5].exp()).median())
    if not 4 <= radius <= 2 * max(batches[0].size):
        raise InputError(
            f"the part's radius comes out as {radius:.3g} pixels; x and y must be the pixel"
            " of its origin, and it must be at least 8 pixels across"
        )
    return Survey(batches[0], placement, radius, outlined, views.rendered)


def make_extractor(blank: Extractor, listed: int, cell: float, seen: Survey) -> Extractor:
    """A `blank` extractor with its planes and units, from the views `seen`.

    The channels after the first `listed` only propose poses.
    """
    sample = seen.sample
    check_frames(sample, blank.channels)
    images = to_float(sample.images)
    depth = None if sample.depth is None else sample.depth.to(images)
    if blank.depth_kind == "sensor" and depth is not None:
        filled, known = measured(depth, "sensor")
        on_part = filled.where(known * silhouettes(sample, "sensor") > 0, torch.nan)
        if on_part.isnan().all():
            raise InputError("depth: nothing on the part was measured in the training views")
        blank = blank.measuring(on_part, cell)
    planes, depth = [], None if depth is None else blank.prepared(depth)
    for index, values in enumerate(blank.raw(images, depth, cell)[:-1]):
        described = blank.describe(blank.channels[index], values, seen.rendered)
        planes += [replace(plane, counted=index < listed) for plane in described]
    return replace(blank, planes=planes)
