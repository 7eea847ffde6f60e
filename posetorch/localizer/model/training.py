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
from posetorch.features.pyramid import homogeneous
from posetorch.geometry import perspective
from posetorch.geometry.camera import Camera
from posetorch.localizer import ranging
from posetorch.localizer.features import sampling
from posetorch.localizer.features.planes import Extractor, column
from posetorch.localizer.features.pyramid import build_pyramid, rung
from posetorch.localizer.features.wavelet import WaveletFeatures
from posetorch.localizer.model.charts import Charts
from posetorch.localizer.model.gaussian import fit_gaussian, regress
from posetorch.localizer.model.level import Level, backdrop
from posetorch.localizer.model.survey import Survey, border, placed, silhouettes
from posetorch.localizer.scene import along_rays, lens_atlas

_MAX_KERNELS = 1024
_MESHED_KERNELS = 448  # Where the mesh refines the pose, views may be 10 degrees apart.
_DEPTH_IN_FACTORS = 0.6  # Else its errors of interpolation take the factors that light needs.

Cut = Callable[[Tensor], Tensor]


@dataclass
class Plan:
    """What the training views are reduced to.

    Attributes:
        poses: (N, 6) of the pivot; x and y are NaN for the image centre.
        learners: (N, 1 or 2) the charts that each view is read in, or -1.
        camera: The views', if they are metric.
        separate: Whether only the part's own share of each cell is learnt.
        ranged: Whether the part's depth is learnt, for a sensor to range it by.
        meshed: Whether poses will be refined against the mesh.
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
    meshed: bool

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
    whole = isinstance(plan.extractor, WaveletFeatures)
    height, width = size if whole else (min(n, math.ceil(2 * reach + step)) for n in size)
    room = pose.new_tensor([size[1] - width, size[0] - height])
    corners = (((pose[:, :2] - reach) / step).floor() * step).round().clamp_min(0).minimum(room)
    listed = list(enumerate(corners.long().tolist()))

    def cut(planes: Tensor) -> Tensor:
        return torch.stack([planes[i, ..., y : y + height, x : x + width] for i, (x, y) in listed])

    return corners, cut


def read_features(frames: Frames, plan: Plan) -> dict[str, Tensor]:
    """For each level, (n, charts, C + 1, M): the features on its grid, and the alpha."""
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
    warp = None if plan.camera is None else perspective.stretch(plan.camera, pose[..., :2])[0]
    scales = tuple(sorted({rung(scale) for scale in pose[:, 0, 5].exp().tolist()}))
    ranges = None
    if depth is not None:
        lens = lens_atlas(plan.camera, frames.size, [(0, 0)], pose)
        ranges = cut(along_rays(depth, extractor.depth_kind, lens))
    pyramid = build_pyramid(extractor, images, ranges, plan.cells, scales, masks, outline)
    in_cut = pose - functional.pad(corners, (0, 4))[:, None]
    planes, layer, reduced = extractor.planes, pyramid.nearest(pose[..., 5]), {}
    for index, (cell, atlas) in enumerate(zip(plan.cells, pyramid.levels, strict=True)):
        grid = plan.grid(cell)
        points = homogeneous(torch.cat([grid, plan.ring(cell)], dim=1))
        _, values, further = sampling.sample(planes, atlas, in_cut, warp, points, layer)
        features, ring = values.tensor_split([grid.shape[1]], dim=-1)
        alpha = further[:, :, -1:, : grid.shape[1]]
        if plan.separate:
            features = features - (1 - alpha) * backdrop(planes, ring)
        reduced[str(index)] = torch.cat([features, alpha], dim=2)
    if plan.ranged and depth is not None and plan.camera is not None:
        grid, placement = plan.grid(plan.cells[0]), plan.survey.placement
        behind = ranging.relative_depth(depth * shown, pose, grid, placement, plan.camera)
        usual = behind.nanmedian(dim=-1, keepdim=True).values.nan_to_num()
        reduced["depth"] = behind.where(behind.isfinite(), usual)
    return reduced


def _basis(plan: Plan, values: Tensor, cell: float, L: int | None) -> tuple[Basis, float]:
    """Polynomials if `L` is given, or else tuned kernels; and the ridge's penalty."""
    tilts, charts = plan.tilts()
    if L is not None:
        return Polynomial.over(tilts, L), 1e-6
    flat = values.flatten(1)
    spacing = 1.2 * math.degrees(cell / plan.survey.radius)  # The rim moves a cell.
    some = flat[:, :: 1 + flat.shape[1] // 256]
    most = _MESHED_KERNELS if plan.meshed else _MAX_KERNELS
    kernels, penalty = tune_kernels(
        tilts.double(), charts, some, spacing, most, exact=plan.survey.rendered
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
    behind: Tensor | None,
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
    values, alpha = values[:, :-1, reached], values[:, -1:, reached]
    grid, planes = plan.grid(cell)[:, reached], plan.extractor.planes
    basis, penalty = _basis(plan, values, cell, L)
    design = basis(*plan.tilts())
    covering = slip = depths = None
    if robust:  # Every view is brought to the same brightness, since a match may shift.
        share = alpha if plan.separate else torch.ones_like(alpha)
        level = values.sum(dim=2, keepdim=True) / share.sum(dim=2, keepdim=True).clamp_min(1e-6)
        level = level * column(planes, "lit", values)
        values = values - (level - level.mean(dim=0)) * share
        if plan.separate:
            covering, slip = regress(design, alpha, penalty)
            slip = slip * level.mean(dim=0)  # An error of the alpha is not one of colour.
    if behind is not None and covering is not None:
        depths, _ = regress(design, behind[used][:, None, reached] * alpha, penalty)
    density = fit_gaussian(
        design,
        values,
        penalty=penalty,
        left=_left_neighbors(grid, cell) if rows else None,
        rank=rank,
        varying=varying,
        floor=1.0 if robust else 0.01,
        slip=slip,
        counted=column(planes, "counted", values)
        * _DEPTH_IN_FACTORS ** column(planes, "sensed", values),
    )
    return Level(cell, grid, plan.ring(cell), basis, density, covering, depths)
