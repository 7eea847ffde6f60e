"""`Localizer`: x, y, roll, pitch and yaw anywhere in an image."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from posetorch.core.errors import InputError, choice, interval, number, positive, whole
from posetorch.data.frames import Frames, to_float
from posetorch.data.views import Views
from posetorch.estimator import Estimator, Features
from posetorch.features.channels import (
    Edges,
    channels_for,
    check_depth_kind,
    check_frames,
    parse_channels,
)
from posetorch.features.wavelets import check_wavelet
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import Poses
from posetorch.localizer import finding, ranging, training
from posetorch.localizer.charts import Charts
from posetorch.localizer.maps import Guesses, build_maps
from posetorch.localizer.outcome import as_poses
from posetorch.localizer.part import Part
from posetorch.localizer.search import Search
from posetorch.localizer.survey import make_extractor, placed, survey
from posetorch.localizer.templates import make_templates
from posetorch.localizer.training import Plan

_CELLS_PER_RADIUS = 18
_LAYER_RATIO = 1.2  # Between the scales at which features are computed.
_STARTS = 32
_MIN_VIEWS = 4


class Localizer(Estimator):
    """Finds a part anywhere in an image, by the likelihood of features on a grid.

    Args:
        channels: From "gray", "color", "depth", "edges" and your own `Channel`s; by
            default all that the views have.
        scales: The (low, high) apparent sizes to search, relative to the training views.
        rolls: The (low, high) rolls to search, in degrees.
        radius: Of the part, in pixels. By default it is measured from the masks or a
            plain background, or else reaches the images' border.
        taps: 8 or 12 for Johnston wavelets; None for oversampled Gaussian features.
        cell: The finest grid's spacing in pixels; by default 8 for wavelets, or else
            an 18th of the radius.
        levels: How many grids, each twice as fine as the one before.
        L: How many polynomials make the mean; None for kernels, which suit any range.
        covariance: "low_rank", "rows" (each cell depends on its left one) or
            "independent".
        rank: The number of factors of a low-rank covariance; 32 by default.
        varying: Let the variances depend on the pose.
        outliers: The share of cells that may show something else. 0 leaves out the
            whole background model.
        search: "correlation", or "grid" for the likelihood at every node.
        refine: "lm" (Levenberg-Marquardt) or "simplex".
        starts: How many guesses a search in clutter refines at a time; 32 by default.
    """

    batch_pixels = {"cpu": 2**21, "cuda": 2**25}  # noqa: RUF012

    def __init__(
        self,
        *,
        channels: Any = None,
        scales: Sequence[float] | None = None,
        rolls: Sequence[float] | None = None,
        radius: float | None = None,
        taps: int | None = None,
        cell: float | None = None,
        levels: int = 2,
        L: int | None = None,
        covariance: str = "low_rank",
        rank: int | None = None,
        varying: bool = False,
        outliers: float = 0.3,
        search: str = "correlation",
        refine: str = "lm",
        starts: int | None = None,
        min_score: float = 0.55,
        seed: int = 0,
    ) -> None:
        super().__init__(min_score=min_score, seed=seed)
        self.channels = parse_channels(channels)
        self.scales = None if scales is None else interval("scales", scales, 0.1, 10)
        self.rolls = None if rolls is None else interval("rolls", rolls, -360, 360)
        self.radius = None if radius is None else positive("radius", radius)
        self.taps = taps
        self.cell = None if cell is None else number("cell", cell, 1)
        self.levels = whole("levels", levels, 1, 4)
        self.L = None if L is None else whole("L", L, 1, 300)
        kinds = ("low_rank", "rows", "independent")
        self.covariance = choice("covariance", covariance, kinds)
        self.rank = None if rank is None else whole("rank", rank)
        self.varying = bool(varying)
        self.outliers = number("outliers", outliers, 0, 0.9)
        self.search = choice("search", search, ("correlation", "grid"))
        self.refine = choice("refine", refine, ("lm", "simplex"))
        self.starts = None if starts is None else whole("starts", starts, 1, 1024)
        if taps is not None:
            check_wavelet(self.cell or 8, taps)
        for clash, message in (
            (rank and covariance != "low_rank", "rank: applies to covariance='low_rank'"),
            (starts and search == "grid", "starts: applies to search='correlation'"),
            (taps and search != "grid", "taps: wavelets need search='grid'"),
            (outliers and search == "grid", "outliers: applies to search='correlation'"),
            (outliers and covariance == "rows", "covariance: 'rows' needs outliers=0"),
        ):
            if clash:
                raise InputError(message)

    @classmethod
    def paper(cls, **options: Any) -> Self:
        """The published method. `options` change any of its settings."""
        published: dict[str, Any] = {
            "taps": 8,
            "cell": 8,
            "levels": 1,
            "L": 21,
            "covariance": "rows",
            "outliers": 0.0,
            "search": "grid",
            "refine": "simplex",
            "min_score": 0.0,
        }
        return cls(**published | options)

    def plan(self, views: Views) -> Plan:
        if len(views) < (least := max(self.L or 0, _MIN_VIEWS)):
            raise InputError(f"too few views for the basis: it needs {least}, got {len(views)}")
        channels = channels_for(views, self.channels)
        if self.channels is None and not self.taps:
            channels.append(Edges())
        kind = views.depth_kind if any(c.needs_depth for c in channels) else None
        seen = survey(views, self.device, self.radius)
        cell = self.cell or (8 if self.taps else max(seen.radius / _CELLS_PER_RADIUS, 1.5))
        cells = [cell * 2**level for level in reversed(range(self.levels))]
        if not seen.radius / 64 <= cell <= cells[0] <= seen.radius:
            raise InputError(f"cell: {cells} pixels do not suit a part of radius {seen.radius:.0f}")
        metric = seen.placement.density is not None
        poses = seen.placement.inward(views.poses, views.camera).to(self._anchor)
        charts = Charts.over(poses[:, 2:5], self.L is None and self.search != "grid")
        separate = seen.outlined and self.outliers > 0
        return Plan(
            make_extractor(channels, kind, self.taps, cell, seen),
            seen,
            charts,
            poses,
            charts.learners(poses[:, 2:5])[:, : len(charts.poles)],
            views.camera if metric else None,
            cells,
            separate,
            metric and separate and views.depth_kind == "sensor",
        )

    def reduce(self, frames: Frames, plan: Plan) -> Features:
        return training.read_features(frames, plan)

    def solve(self, features: Features, views: Views, plan: Plan) -> Part:
        levels = [
            training.fit_level(
                plan,
                cell,
                features.pop(str(index)),
                features.pop("relief", None),
                L=self.L,
                rows=self.covariance == "rows",
                rank=(self.rank or 32) if self.covariance == "low_rank" else 0,
                varying=self.varying,
                robust=self.outliers > 0,
            )
            for index, cell in enumerate(plan.cells)
        ]
        extractor, charts, templates = plan.extractor, plan.charts, None
        if self.search == "correlation":
            angles = plan.poses[:, 2:5]
            templates = make_templates(extractor, levels[0], charts, angles, self.rolls)
        seen = plan.survey
        return Part(extractor, seen.placement, charts, levels, templates, seen.radius)

    def check_camera(self, camera: Any) -> None:
        if camera is not None and self.state.placement.density is None:
            raise InputError(
                "camera: this model cannot be metric, because its training views lacked a"
                " camera or x, y and z; render_views(camera=, distance=) gives them"
            )

    def inputs(self, images: Any, depth: Any, camera: Any, bgr: bool) -> Views:
        views = super().inputs(images, depth, camera, bgr)
        check_depth_kind(views, self.state.extractor.depth_kind, isinstance(images, Views))
        return views

    def _lens(self, views: Views, camera: Any) -> Camera | None:
        if self.state.placement.density is None:
            return None
        return views.camera if camera is None else Camera.of(camera)

    def _scale_range(self, camera: Camera | None) -> tuple[float, float] | None:
        """The apparent sizes to search, or None for the training views' alone."""
        if self.scales is not None or camera is None:
            return self.scales
        zoom = float(camera.matrix[:2, :2].det().sqrt()) / self.state.placement.focal
        return min(zoom, 1) / 1.06, max(zoom, 1) * 1.06

    def _check(self, frames: Frames, camera: Camera | None) -> None:
        part: Part = self.state
        optional = self.channels is None  # Then depth may be left out.
        check_frames(
            frames, [c for c in part.extractor.channels if not (optional and c.needs_depth)]
        )
        height, width = frames.size
        across = 2 * part.radius * (self._scale_range(camera) or (1,))[0]
        if min(height, width) < across / 2:
            raise InputError(
                f"{frames.source}: {width} x {height} is under half the size of the part,"
                f" which is {across:.0f} pixels across; images are never resized"
            )
        if camera is not None and camera.size not in (None, (width, height)):
            raise InputError(
                f"{frames.source}: {width} x {height} is not the camera's size, {camera.size}"
            )

    def searcher(self, frames: Frames, camera: Camera | None, box: Tensor | None = None) -> Search:
        """Compute the features of `frames`, or of the area around one frame's `box`."""
        part: Part = self.state.without_depth if frames.depth is None else self.state
        sizes = self._scale_range(camera)
        low, high = sizes or (1.0, 1.0)
        count = max(1, math.ceil(math.log(high / low) / math.log(_LAYER_RATIO)))
        scales = [low * (high / low) ** ((i + 0.5) / count) for i in range(count)]
        images, depth, corner = frames.images, frames.depth, (0, 0)
        if box is not None:
            x, y, width, height = box.tolist()
            fill = max(width, height) / (2 * part.radius)
            scales = [s for s in scales if 0.7 * fill < s < 2.6 * fill] or [
                min(scales, key=lambda s: abs(s - fill))
            ]
            margin = max(0.6 * max(width, height), part.radius * scales[0])
            corner = (max(0, int(x - margin)), max(0, int(y - margin)))
            rows = slice(corner[1], int(y + height + margin))
            columns = slice(corner[0], int(x + width + margin))
            images = images[..., rows, columns]
            depth = None if depth is None else depth[..., rows, columns]
        if depth is not None:
            depth = ranging.along_rays(
                depth.to(self.dtype), part.extractor.depth_kind, camera, corner
            )
        maps = build_maps(
            part.extractor,
            to_float(images, self.dtype),
            depth,
            [level.cell for level in part.levels],
            scales,
            corner,
        )
        bounds = sizes and (low / 1.03, high * 1.03) if low < high else None
        box = None if box is None else box.to(self._anchor)
        simplex = self.refine == "simplex"
        return Search(part, maps, self.outliers, simplex, scales, bounds, self.rolls, camera, box)

    def estimate(
        self, frames: Frames, camera: Camera | None = None, boxes: Tensor | None = None
    ) -> Poses:
        self._check(frames, camera)
        if boxes is None:
            jobs = [(frames, None)]
        else:
            inside = (boxes[:, :2] < boxes.new_tensor(frames.size[::-1])) & (
                boxes[:, :2] + boxes[:, 2:] > 0
            )
            if not inside.all():
                raise InputError(f"boxes: one lies wholly outside its image, {frames.source}")
            jobs = list(zip(frames.each(), boxes, strict=True))
        parts = []
        for some, box in jobs:
            search = self.searcher(some, camera, box)
            best = finding.best_instance(search, self.starts or _STARTS)
            parts.append(self._poses(search, *best, some))
        return Poses.cat(parts)

    def predict(
        self,
        images: Any,
        depth: Any = None,
        camera: Any = None,
        *,
        boxes: Any = None,
        bgr: bool = False,
    ) -> Poses:
        """As `Estimator.predict`. With a camera, the poses have `z` and `matrix`.

        `boxes` (N, 4), as x, y, width and height, each lie around the whole part.
        """
        views = self.inputs(images, depth, camera, bgr)
        return self.collect(views, partial(self.estimate, camera=self._lens(views, camera)), boxes)

    def detect(
        self, images: Any, depth: Any = None, camera: Any = None, *, bgr: bool = False
    ) -> Poses:
        """Every instance once: a row for each, best first, with its `image_index`."""
        views = self.inputs(images, depth, camera, bgr)
        if self.state.templates is None:
            raise InputError("detect: needs search='correlation'; a grid finds one part")
        lens = self._lens(views, camera)
        return self.collect_instances(views, lambda frame: self._instances(frame, lens))

    def _instances(self, frame: Frames, camera: Camera | None) -> Poses:
        self._check(frame, camera)
        search = self.searcher(frame, camera)
        found = finding.every_instance(search, self.starts or _STARTS, self.min_score)
        return Poses.cat([self._poses(search, *instance, frame) for instance in found])

    def _poses(self, search: Search, guesses: Guesses, score: Tensor, frames: Frames) -> Poses:
        poses = as_poses(search, guesses, score, frames.depth)
        return poses if self._scale_range(search.camera) else poses.replace(scale=None)

    def log_likelihood(self, images: Any, poses: Poses, depth: Any = None) -> Tensor:
        """(N,) of each image at its pose, differentiable in the poses and in float images.

        With outliers it is the log of the ratio to the background's likelihood; without,
        the log of the paper's normal density.
        """
        views = self.inputs(images, depth, None, False)
        if not isinstance(poses, Poses) or len(poses) != len(views):
            raise InputError(f"poses: expected Poses with {len(views)} rows")
        inner = self.state.placement.inward(poses).to(self.device)
        model = self._in_dtype(torch.promote_types(inner.dtype, self.dtype), views)
        part, values = model.state, []
        for frames in model.batches(views, "scoring"):
            model._check(frames, None)
            pose = placed(inner.to(model.dtype), frames)[:, None]
            search = model.searcher(frames, None)
            match = search.match(-1, part.guesses(pose))
            values.append(search.log_likelihood(-1, match)[:, 0])
        return torch.cat(values)

    def _in_dtype(self, dtype: torch.dtype, views: Views) -> Self:
        """This model, or a float64 copy if `dtype` or the images are float64."""
        first = next(views.batches(range(1))).images
        if self.dtype == torch.float64 or torch.float64 not in (dtype, first.dtype):
            return self
        return copy.deepcopy(self).double()
