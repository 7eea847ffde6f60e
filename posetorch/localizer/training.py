"""From training views to the model of a part."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.bases.directions import Basis, Polynomial, tune_kernels
from posetorch.data.frames import Frames, to_float
from posetorch.features import filters
from posetorch.features.channels import check_frames
from posetorch.geometry import perspective
from posetorch.geometry.camera import Camera
from posetorch.localizer import ranging
from posetorch.localizer.charts import Charts
from posetorch.localizer.gaussian import Level, fit_gaussian, regress
from posetorch.localizer.maps import Guesses, build_maps
from posetorch.localizer.matching import backdrop
from posetorch.localizer.planes import Extractor
from posetorch.localizer.sampling import Sample
from posetorch.localizer.survey import Survey, border, placed, silhouettes

_SCALE_STEP = 0.15  # Views at other scales are filtered at the nearest multiple of this.
_MAX_KERNELS = 1024

Cut = Callable[[Tensor], Tensor]


@dataclass
class Plan:
    """What the training views are reduced to.

    Attributes:
        poses: (N, 6) of the pivot; x and y are NaN for the image centre.
        learners: (N, 1 or 2) the charts that each view is read in, or -1.
        camera: The views', if they are metric.
        separate: Whether only the part's own share of each cell is learnt.
        ranged: Whether the part's relief is learnt, for a sensor to range it by.
    """

    extractor: Extractor
    survey: Survey
    charts: Charts
    poses: Tensor
    learners: Tensor
    camera: Camera | None
    cells: list[float]
    separate: bool
    ranged: bool

    def grid(self, cell: float) -> Tensor:
        """(2, M) the cells of a disc around the part, row by row."""
        reach = self.survey.radius / cell + self.survey.outlined
        steps = torch.arange(-int(reach), int(reach) + 1).to(self.poses)
        square = torch.cartesian_prod(steps, steps).flip(1)
        return square[square.norm(dim=1) <= reach].T * cell

    def ring(self, cell: float) -> Tensor:
        """(2, 24) places just clear of the part."""
        turn = torch.arange(24).to(self.poses) * (math.pi / 12)
        return torch.stack([turn.cos(), turn.sin()]) * (self.survey.radius + 1.5 * cell)

    def tilts(self) -> tuple[Tensor, Tensor]:
        """The (pitch, yaw) and the chart of each reading, in the order of `learners`."""
        used = self.learners >= 0
        angles = self.poses[:, None, 2:5].expand(-1, used.shape[1], -1)[used]
        return self.charts.inside(angles, self.learners[used])[:, 1:], self.learners[used]


def _cutter(plan: Plan, pose: Tensor, size: tuple[int, int]) -> tuple[Tensor, Cut]:
    """The corners (n, 2) of a box around the part in each view, and what cuts those out."""
    stretched = 1.0 if plan.camera is None else 1.2
    reach = (plan.survey.radius + 4.5 * plan.cells[0]) * stretched * float(pose[:, 5].max().exp())
    step = plan.cells[0] / 2  # Corners on the samples leave each view its own phase among them.
    # Wavelets are tied to the frame's own grid.
    height, width = (
        size if plan.extractor.taps else (min(n, math.ceil(2 * reach + step)) for n in size)
    )
    room = pose.new_tensor([size[1] - width, size[0] - height])
    corners = (((pose[:, :2] - reach) / step).floor() * step).round().clamp_min(0).minimum(room)
    listed = list(enumerate(corners.long().tolist()))

    def cut(planes: Tensor) -> Tensor:
        return torch.stack([planes[i, ..., y : y + height, x : x + width] for i, (x, y) in listed])

    return corners, cut


def read_features(frames: Frames, plan: Plan) -> dict[str, Tensor]:
    """For each level, (n, charts, C + 1, M): the features on its grid, and the cover."""
    extractor, pose = plan.extractor, placed(plan.poses, frames)
    check_frames(frames, extractor.channels)
    corners, cut = _cutter(plan, pose, frames.size)
    images = to_float(cut(frames.images), pose.dtype)
    depth = None if frames.depth is None else frames.depth.to(pose)
    masks, outline = torch.ones_like(images[:, :1]), None
    if plan.survey.outlined:
        shown = silhouettes(frames, extractor.depth_kind)
        masks = cut(shown)[:, None].to(images)
    if plan.separate:
        # Every other view learns its outline as it would be before a different colour.
        odd = pose.new_tensor([row % 2 for row in frames.rows])
        outline = masks * (0.2 * odd)[:, None, None, None]
    if plan.separate and frames.masks is not None:
        # Clutter goes, but not from the pixels beside the mask, which the part touches.
        backdrop_color = border(frames.images)[0].to(images)
        images = images.where(filters.gaussian_blur(masks, 0.4) > 0.01, backdrop_color)
        depth = None if depth is None else depth * frames.masks
    chart = plan.learners[list(frames.rows)].clamp_min(0)
    pose = pose[:, None].repeat(1, chart.shape[1], 1)
    pose[..., 2:5] = plan.charts.inside(pose[..., 2:5], chart)
    steps, layer = (pose[..., 5] / _SCALE_STEP).round().unique(return_inverse=True)
    warp = None if plan.camera is None else perspective.stretch(plan.camera, pose[..., :2])[0]
    in_frame = Guesses(pose, chart, layer * (not extractor.taps), warp)
    guesses = in_frame.at(pose - functional.pad(corners, (0, 4))[:, None])
    scales = (steps * _SCALE_STEP).exp().tolist()
    ranges = None
    if depth is not None:
        ranges = cut(ranging.along_rays(depth, extractor.depth_kind, plan.camera))
    levels = build_maps(extractor, images, ranges, plan.cells, scales, (0, 0), masks, outline)
    reduced = {}
    for index, (cell, maps) in enumerate(zip(plan.cells, levels, strict=True)):
        sample = Sample(extractor, maps, guesses, plan.grid(cell))
        features, cover = sample.features, sample.further[:, :, -1:]
        if plan.separate:
            ring = Sample(extractor, maps, guesses, plan.ring(cell)).features
            features = features - (1 - cover) * backdrop(extractor, ring)
        reduced[str(index)] = torch.cat([features, cover], dim=2)
    if plan.ranged and depth is not None and plan.camera is not None:
        grid, placement = plan.grid(plan.cells[0]), plan.survey.placement
        behind = ranging.relief(depth * shown, in_frame, grid, placement, plan.camera)
        usual = behind.nanmedian(dim=-1, keepdim=True).values.nan_to_num()
        reduced["relief"] = behind.where(behind.isfinite(), usual)
    return reduced


def _basis(plan: Plan, values: Tensor, cell: float, L: int | None) -> tuple[Basis, float]:
    """Polynomials if `L` is given, or else tuned kernels; and the ridge's penalty."""
    tilts, charts = plan.tilts()
    if L is not None:
        return Polynomial.over(tilts, L), 1e-6
    flat = values.flatten(1)
    spacing = 1.2 * math.degrees(cell / plan.survey.radius)  # The rim moves a cell.
    some = flat[:, :: 1 + flat.shape[1] // 256]
    kernels, penalty = tune_kernels(
        tilts.double(), charts, some, spacing, _MAX_KERNELS, exact=plan.survey.rendered
    )
    return replace(kernels, centres=kernels.centres.to(values)), penalty


def _left_neighbors(grid: Tensor, cell: float) -> Tensor:
    """(M,) the cell to the left of each, or itself where a row starts."""
    step = (grid.diff(dim=1) / cell).round()
    follows = (step[0] == 1) & (step[1] == 0)
    index = torch.arange(grid.shape[1], device=grid.device)
    return index - torch.cat([follows.new_zeros(1), follows]).long()


def fit_level(
    plan: Plan,
    cell: float,
    features: Tensor,
    relief: Tensor | None,
    *,
    L: int | None,
    rows: bool,
    rank: int,
    varying: bool,
    robust: bool,
) -> Level:
    """The model at one `cell` size, from what `read_features` gave for every view."""
    used = plan.learners >= 0
    values = features[used]
    reached = values[:, -1].amax(dim=0) > 0.02  # The paper's region A.
    values, cover = values[:, :-1, reached], values[:, -1:, reached]
    grid, each = plan.grid(cell)[:, reached], plan.extractor.each
    basis, penalty = _basis(plan, values, cell, L)
    design = basis(*plan.tilts())[:, 0]
    covering = slip = depths = None
    if robust:  # Every view is brought to the same brightness, since a match may shift.
        share = cover if plan.separate else torch.ones_like(cover)
        level = values.sum(dim=2, keepdim=True) / share.sum(dim=2, keepdim=True).clamp_min(1e-6)
        level = level * each("lit", values)
        values = values - (level - level.mean(dim=0)) * share
        if plan.separate:
            covering, slip = regress(design, cover, penalty)
            slip = slip * level.mean(dim=0)  # An error of the cover is not one of colour.
    if relief is not None and covering is not None:
        depths, _ = regress(design, relief[used][:, None, reached] * cover, penalty)
    density = fit_gaussian(
        design,
        values,
        penalty=penalty,
        left=_left_neighbors(grid, cell) if rows else None,
        rank=rank,
        varying=varying,
        floor=1.0 if robust else 0.01,
        slip=slip,
        counted=each("counted", values),
    )
    return Level(cell, grid, plan.ring(cell), basis, density, covering, depths)
