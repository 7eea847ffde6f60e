"""`Localizer`: x, y, roll, pitch and yaw anywhere in an image."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from posetorch.core.errors import InputError, choice, interval, number, positive, whole
from posetorch.core.graphs import Graphs
from posetorch.data.frames import Frames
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
from posetorch.localizer.features.dense import DenseFeatures
from posetorch.localizer.features.planes import Extractor
from posetorch.localizer.features.pyramid import ladder, rung
from posetorch.localizer.features.wavelet import WaveletFeatures
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.model import training
from posetorch.localizer.model.charts import Charts
from posetorch.localizer.model.part import Part
from posetorch.localizer.model.survey import make_extractor, placed, survey
from posetorch.localizer.model.templates import make_templates
from posetorch.localizer.model.training import Plan
from posetorch.localizer.outcome import as_poses
from posetorch.localizer.pipeline import Limits, Pipeline
from posetorch.localizer.search import Search
from posetorch.localizer.tuning import Tuning

_CELLS_PER_RADIUS = 18  # Finer grids cost time and gain no accuracy.
_LEAST_CELL = 1.5  # Pixels: finer samples would only repeat their neighbours.
_WAVELET_CELL = 8  # The paper's.
_RANK = 32
_MIN_VIEWS = 4
_ZOOM_SLACK = 1.06  # With a camera, how far from the taught size is searched by default.
_SCALE_SLACK = (
    1.03  # How far refining may pass the sizes searched, so that their ends are not held.
)


class Localizer(Estimator, kind="localizer"):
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
        starts: Widens the searches in clutter, in proportion to its default of 32.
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
        self._graphs: Graphs | None = None
        if taps is not None:
            check_wavelet(self.cell or _WAVELET_CELL, taps)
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
        kind = views.depth_kind if any(c.needs_depth for c in channels) else None
        seen = survey(views, self.device, self.radius)
        blank: Extractor
        if self.taps:
            blank, listed = WaveletFeatures(channels, kind, 1.0, [], self.taps), len(channels)
            cell = self.cell or _WAVELET_CELL
        else:  # The correlation needs edges, whether or not the likelihood has them.
            lacking = any(c.intensity for c in channels) and Edges not in map(type, channels)
            blank = DenseFeatures([*channels, *[Edges()] * lacking], kind, 1.0, [])
            listed = len(channels if self.channels else blank.channels)
            cell = self.cell or rung(max(seen.radius / _CELLS_PER_RADIUS, _LEAST_CELL))
        cells = [cell * 2**level for level in reversed(range(self.levels))]
        if not seen.radius / 64 <= cell <= cells[0] <= seen.radius:
            raise InputError(f"cell: {cells} pixels do not suit a part of radius {seen.radius:.0f}")
        metric = seen.placement.pixels_per_mm is not None
        poses = seen.placement.inward(views.poses, views.camera).to(self._anchor)
        charts = Charts.over(poses[:, 2:5], self.L is None and self.search != "grid")
        separate = seen.outlined and self.outliers > 0
        return Plan(
            make_extractor(blank, listed, cell, seen),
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
                features.pop("depth", None),
                L=self.L,
                rows=self.covariance == "rows",
                rank=(self.rank or _RANK) if self.covariance == "low_rank" else 0,
                varying=self.varying,
                robust=self.outliers > 0,
            )
            for index, cell in enumerate(plan.cells)
        ]
        extractor, charts, templates, tuning = plan.extractor, plan.charts, None, Tuning()
        if self.search == "correlation":
            angles = plan.poses[:, 2:5]
            templates = make_templates(
                extractor.planes, levels[0], charts, angles, self.rolls, tuning.proposing
            )
        seen = plan.survey
        return Part(extractor, seen.placement, charts, levels, seen.radius, templates, tuning)

    def check_camera(self, camera: Any) -> None:
        if camera is not None and self.state.placement.pixels_per_mm is None:
            raise InputError(
                "camera: this model cannot be metric, because its training views lacked a"
                " camera or x, y and z; render_views(camera=, distance=) gives them"
            )

    def inputs(self, images: Any, depth: Any, camera: Any, bgr: bool) -> Views:
        views = super().inputs(images, depth, camera, bgr)
        check_depth_kind(views, self.state.extractor.depth_kind, isinstance(images, Views))
        return views

    def _lens(self, views: Views, camera: Any) -> Camera | None:
        if self.state.placement.pixels_per_mm is None:
            return None
        return views.camera if camera is None else Camera.of(camera)

    def _scale_range(self, camera: Camera | None) -> tuple[float, float] | None:
        """The apparent sizes to search, or None for the training views' alone."""
        if self.scales is not None or camera is None:
            return self.scales
        zoom = camera.focal / self.state.placement.focal
        return min(zoom, 1) / _ZOOM_SLACK, max(zoom, 1) * _ZOOM_SLACK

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

    def compile(self, **options: Any) -> None:
        """Run each schedule as one compiled graph, and on CUDA as a CUDA graph.

        The first call with each new shape of input compiles, which takes minutes on a
        small CPU. `options` go to `torch.compile`. The paper's grid and simplex stay eager.
        """
        self._graphs = Graphs(options)

    def _forget(self) -> None:
        super()._forget()
        self._pipelines: dict[Any, Pipeline] = {}
        if graphs := getattr(self, "_graphs", None):
            self.compile(**graphs.options)

    def pipeline(self, with_depth: bool) -> Pipeline:
        """The components that search frames with depth, or without."""
        key = (with_depth and self.state.extractor.senses, self.outliers, self.refine)
        if key not in self._pipelines:
            with torch.inference_mode(False):  # So that gradients can pass through them.
                part = self.state if with_depth else self.state.without_depth()
                self._pipelines[key] = Pipeline(part, self.outliers, self.refine)
        return self._pipelines[key]

    def search_of(self, frames: Frames, camera: Camera | None) -> Search:
        """The search that `frames` get."""
        self._check(frames, camera)
        low, high = self._scale_range(camera) or (1.0, 1.0)
        slack = _SCALE_SLACK if low < high else 1.0
        limits = Limits((low / slack, high * slack), self.rolls)
        pipeline = self.pipeline(frames.depth is not None)
        return Search(
            pipeline, frames, camera, limits, ladder(low, high), self.starts, self._graphs
        )

    def estimate(
        self, frames: Frames, camera: Camera | None = None, boxes: Tensor | None = None
    ) -> Poses:
        search = self.search_of(frames, camera)
        if boxes is not None:
            corners, ends = boxes[:, :2], boxes[:, :2] + boxes[:, 2:]
            if not ((corners < boxes.new_tensor(frames.size[::-1])) & (ends > 0)).all():
                raise InputError(f"boxes: one lies wholly outside its image, {frames.source}")
        return self._poses(*search.best(boxes), frames.depth, camera)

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
        return self.collect_instances(views, partial(self._instances, camera=lens))

    def _instances(self, frames: Frames, camera: Camera | None) -> list[Poses]:
        found = self.search_of(frames, camera).instances(self.min_score)
        return [
            self._poses(*instances.hypotheses(self._anchor), frame.depth, camera)
            for frame, instances in zip(frames.each(), found, strict=True)
        ]

    def _poses(
        self, hypotheses: Hypotheses, score: Tensor, depth: Tensor | None, camera: Camera | None
    ) -> Poses:
        poses = as_poses(self.state, hypotheses, score, depth, camera)
        return poses if self._scale_range(camera) else poses.replace(scale=None)

    def log_likelihood(
        self, images: Any, poses: Poses, depth: Any = None, camera: Any = None
    ) -> Tensor:
        """(N,) of each image at its pose, differentiable in the poses and in float images.

        It is what `predict` maximises. Without outliers it is the log of the paper's normal
        density. With them, it is relative to as many cells of the frame's own background.
        """
        views = self.inputs(images, depth, camera, False)
        if not isinstance(poses, Poses) or len(poses) != len(views):
            raise InputError(f"poses: expected Poses with {len(views)} rows")
        lens, values = None if camera is None else Camera.of(camera), []
        with self.computing(nullcontext):
            inner = self.state.placement.inward(poses, lens if poses.z is not None else None).to(
                self.device
            )
            model = self._in_dtype(torch.promote_types(inner.dtype, self.dtype), views)
            for frames in model.batches(views, "scoring"):
                pose = placed(inner.to(model.dtype), frames)[:, None]
                values.append(model.search_of(frames, lens).log_likelihood(pose)[:, 0])
        return torch.cat(values)

    def _in_dtype(self, dtype: torch.dtype, views: Views) -> Self:
        """This model, or a float64 copy if `dtype` or the images are float64."""
        first = next(views.batches(range(1))).images
        if self.dtype == torch.float64 or torch.float64 not in (dtype, first.dtype):
            return self
        return copy.deepcopy(self).double()
