"""`Localizer`: x, y, roll, pitch and yaw anywhere in an image."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor

from posetorch.core import records
from posetorch.core.errors import InputError, choice, interval, number, positive, whole
from posetorch.data.frames import Frames
from posetorch.data.views import Views
from posetorch.estimator import Estimator, Features
from posetorch.features.channels import Edges, channels_for, check_depth_kind, check_frames
from posetorch.features.wavelets import check_wavelet
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import ANGLES, Poses, Reason
from posetorch.localizer import checks, detection, following, picture, sizes, teaching
from posetorch.localizer.backbone.bank import make_bank
from posetorch.localizer.backbone.guide import Guide
from posetorch.localizer.backbone.network import backbone_name, network
from posetorch.localizer.features.dense import DenseFeatures
from posetorch.localizer.features.planes import Extractor
from posetorch.localizer.features.pyramid import ladder, rung
from posetorch.localizer.features.wavelet import WaveletFeatures
from posetorch.localizer.model import training
from posetorch.localizer.model.charts import Charts
from posetorch.localizer.model.flat import flat_part
from posetorch.localizer.model.part import Part
from posetorch.localizer.model.pattern import Pattern
from posetorch.localizer.model.survey import make_extractor, placed, survey
from posetorch.localizer.model.templates import Templates, make_templates
from posetorch.localizer.model.training import Plan
from posetorch.localizer.outcome import Outcome
from posetorch.localizer.outlines import outlines
from posetorch.localizer.pipeline import Limits, Pipeline
from posetorch.localizer.search import Search, winners
from posetorch.render.mesh import Mesh

_CELLS_PER_RADIUS = 18  # Finer grids cost time and gain no accuracy.
_LEAST_CELL = 1.5  # Pixels: finer samples would only repeat their neighbours.
_WAVELET_CELL = 8  # The paper's.
_RANK = 32
_MIN_VIEWS = 4
_SCALE_SLACK = 1.05  # How far refining may pass the sizes searched: a faint part errs by 3%.
_ANY_SIZE = (0.02, 50.0)  # The scales that a given pose may have.
_FOR_VIEWS = "taps radius levels L covariance rank varying search backbone".split()  # noqa: SIM905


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
        min_score: The least probability of a pose that is found. The default is above a half,
            so that a tie between two poses is not found.
        starts: Widens the searches in clutter, in proportion to its default of 32.
        backbone: Pretrained features that also propose and judge poses: "dinov2", another
            model's name, or a folder. Nothing is downloaded without it.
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
        backbone: str | PathLike[str] | None = None,
        min_score: float = 0.6,
        seed: int = 0,
    ) -> None:
        super().__init__(min_score=min_score, seed=seed)
        self.channels = self.use_channels(channels)
        self.scales, self.rolls = scales, rolls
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
        self.backbone = backbone_name(backbone)
        self._alignment = checks.AlignmentWatch()
        if taps is not None:
            check_wavelet(self.cell or _WAVELET_CELL, taps)
        for clash, message in (
            (rank and covariance != "low_rank", "rank: applies to covariance='low_rank'"),
            (starts and search == "grid", "starts: applies to search='correlation'"),
            (backbone and not outliers, "backbone: needs search='correlation' and outliers"),
            (taps and search != "grid", "taps: wavelets need search='grid'"),
            (outliers and search == "grid", "outliers: applies to search='correlation'"),
            (outliers and covariance == "rows", "covariance: 'rows' needs outliers=0"),
        ):
            if clash:
                raise InputError(message)

    @property
    def scales(self) -> Any:
        """The (low, high) apparent sizes to search, or None. It may be changed after a fit."""
        return self._scales

    @scales.setter
    def scales(self, scales: Sequence[float] | None) -> None:
        self._scales = None if scales is None else interval("scales", scales, 0.1, 10)

    @property
    def rolls(self) -> Any:
        """The (low, high) rolls to search, or None. It may be changed after a fit."""
        return self._rolls

    @rolls.setter
    def rolls(self, rolls: Sequence[float] | None) -> None:
        self._rolls = None if rolls is None else interval("rolls", rolls, -360, 360)
        if self.is_fitted and (part := self.state).templates is not None:
            with self.computing():
                self.remember(replace(part, templates=self._templates(part, part.taught_angles())))

    @classmethod
    def _constructed(cls, options: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """A model with those of the `options` that the constructor takes, and the others."""
        own = {name: options.pop(name) for name in options.keys() & records.fields(cls)}
        return cls(**own), options

    @classmethod
    def from_mesh(cls, mesh: Any, camera: Any = None, **options: Any) -> Self:
        """A model fitted by `teach_mesh`. `options` are its own, or the constructor's."""
        model, rest = cls._constructed(options)
        return model.teach_mesh(mesh, camera, **rest)

    def teach_mesh(
        self,
        mesh: Any,
        camera: Any = None,
        *,
        distance: float | Sequence[float] | None = None,
        units: str | None = None,
        device: torch.device | str | None = None,
        **views: Any,
    ) -> Self:
        """Learn a part from its CAD file, or a `Mesh`.

        Args:
            camera: The one that `predict` then assumes. Without it, poses are not metric.
            distance: The mm (near, far) to search, or one distance to search around. By default
                depth gives it, or else the part may span a tenth of the frame to all of it.
            device: Where to move the model first.
            views: `pitch`, `yaw`, `up` and what else `render_views` takes.
        """
        for name in views:
            choice("from_mesh", name, ("pitch", "yaw", "up", "count", "size"))
        self.to(device or self.device)
        views |= {"seed": self.seed, "device": self.device}
        rendered, reach = teaching.mesh_views(mesh, camera, distance, units, **views)
        self.remember(replace(teaching.compact(self.fit(rendered).state), reach=reach))
        return self

    @classmethod
    def from_image(cls, image: Any, **options: Any) -> Self:
        """A model fitted by `teach_image`. `options` are its own, or the constructor's."""
        model, rest = cls._constructed(options)
        return model.teach_image(image, **rest)

    def teach_image(
        self,
        image: Any,
        mask: Any = None,
        box: Any = None,
        origin: Any = None,
        *,
        inverted: bool = False,
        bgr: bool = False,
    ) -> Self:
        """Learn a flat part from one picture, for its x, y and roll; and scale, given `scales`.

        Args:
            mask: (H, W) true on the part, or a path. By default the picture's alpha.
            box: The x, y, width and height of the piece of the picture to learn.
            origin: The x and y in the picture of the point to report. By default the centre of
                the `box`, or of the picture.
            inverted: Also find the part with dark and light swapped.
        """
        with self.computing():
            self.remember(self._flat(picture.read(image, mask, box, origin, bgr), inverted))
        return self

    def _flat(self, shown: picture.Picture, inverted: bool = False) -> Part:
        defaults = records.fields(type(self))
        for name in _FOR_VIEWS:
            if getattr(self, name) != defaults[name]:
                raise InputError(f"{name}: applies to several views, not to one picture")
        shown = shown.to(self._anchor)
        part = flat_part(shown, shown.channel(self.channels), self.cell, inverted)
        if self.rolls is not None:
            part.templates = self._templates(part, part.taught_angles())
        return part

    @property
    def mesh(self) -> Mesh | None:
        """The part in mm, in its file's own frame, if it was taught from a mesh."""
        return self.state.shape and self.state.shape.mesh

    @property
    def symmetries(self) -> Tensor | None:
        """(S, 4, 4) the motions that leave the `mesh` looking the same, the identity first."""
        if (shape := self.state.shape) is None:
            return None
        return (shape.to_mesh @ shape.symmetries @ shape.to_mesh.inverse()).cpu()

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

    def plan(self, views: Views) -> Plan | Part:
        if len(views) == 1:
            return self._flat(picture.of_view(views))
        if len(views) < (least := max(self.L or 0, _MIN_VIEWS)):
            raise InputError(f"too few views for the basis: it needs {least}, got {len(views)}")
        if self.backbone:
            network(self.backbone, self.device)  # So that it fails before the work.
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
        extractor = make_extractor(blank, listed, cell, seen)
        if views.mesh is not None and teaching.is_plain(views.mesh):
            extractor = teaching.of_any_color(extractor)
        return Plan(
            extractor,
            seen,
            charts,
            poses,
            charts.learners(poses[:, 2:5])[:, : len(charts.poles)],
            views.camera if metric else None,
            cells,
            separate,
            metric and separate and views.depth_kind == "sensor",
            metric and separate and views.mesh is not None,
        )

    def reduce(self, frames: Frames, plan: Plan | Part) -> Features:
        return {} if isinstance(plan, Part) else training.read_features(frames, plan)

    def solve(self, features: Features, views: Views, plan: Plan | Part) -> Part:
        if isinstance(plan, Part):
            return plan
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
        seen = plan.survey
        part = Part(plan.extractor, seen.placement, plan.charts, levels, seen.radius)
        if views.mesh is not None:
            part = teaching.with_mesh(part, views)
        if self.search == "correlation":
            part.templates = self._templates(part, plan.poses[:, 2:5])
        if self.backbone:
            part.bank = make_bank(network(self.backbone, self.device), views, plan)
        return part

    def _templates(self, part: Part, angles: Tensor) -> Templates:
        same = None if part.shape is None else part.shape.symmetries[:, :3, :3].to(angles)
        given = (part.extractor.planes, part.levels[0], part.charts, angles, self.rolls)
        return make_templates(*given, part.tuning.proposing, same)

    def check_camera(self, camera: Any) -> None:
        if camera is not None and self.state.placement.pixels_per_mm is None:
            raise InputError(
                "camera: this model cannot be metric, because its training views lacked a"
                " camera or x, y and z; render_views(camera=, distance=) gives them"
            )

    def inputs(self, images: Any, depth: Any, camera: Any, bgr: bool) -> Views:
        if camera is None and self.state.reach is not None:  # So that the images must suit it.
            camera = self.state.reach.camera
        views = super().inputs(images, depth, camera, bgr)
        check_depth_kind(views, self.state.extractor.depth_kind, isinstance(images, Views))
        return views

    def camera_for(self, views: Views | None, camera: Any) -> Camera | None:
        """The `camera` given, or that of the `views`, or the one taught for; if it can serve."""
        part: Part = self.state
        if part.placement.pixels_per_mm is None:
            return None
        if camera is not None:
            return Camera.of(camera)
        own = None if views is None else views.camera
        return own or (part.reach.camera if part.reach else None)

    def _scale_range(self, frames: Frames, camera: Camera | None) -> tuple[float, float]:
        if self.scales is not None or camera is None:
            return self.scales or (1.0, 1.0)
        return sizes.scale_range(self.state, camera, frames.size, frames.depth is not None)

    def _forget(self) -> None:
        super()._forget()
        self._outcomes: dict[Any, Outcome] = {}

    def _outcome(self, frames: Frames) -> Outcome:
        """The components that suit what the `frames` have."""
        part: Part = self.state
        # What the user did not ask for by name may be left out: depth, and a mesh's or
        # a picture's colour.
        depth = frames.depth is not None or self.channels is not None
        optional = part.shape is not None or isinstance(part.levels[0], Pattern)
        color = frames.images.shape[1] > 1 or self.channels is not None or not optional
        key = (depth or not part.extractor.senses, color, self.outliers, self.refine)
        if key not in self._outcomes:
            with torch.inference_mode(False):  # So that gradients can pass through them.
                pipeline = Pipeline(part.seen_with(depth, color), self.outliers, self.refine)
                self._outcomes[key] = Outcome(pipeline)
        check_frames(frames, self._outcomes[key].pipeline.part.extractor.channels)
        return self._outcomes[key]

    def search_of(self, frames: Frames, camera: Camera | None, given: bool = False) -> Search:
        """The search that `frames` get. If poses are `given`, they may have any size and roll."""
        outcome, (low, high) = self._outcome(frames), self._scale_range(frames, camera)
        checks.check_size(frames, camera, self.state.radius * low)
        slack = _SCALE_SLACK if low < high or camera else 1.0
        leeway = outcome.tuning.confidence.roll_leeway * bool(camera and outcome.pipeline.fits_mesh)
        limits = Limits((low / slack, high * slack), self.rolls, leeway)
        if given:
            limits = Limits(_ANY_SIZE if slack > 1 else limits.scales, None)
        search = Search(
            outcome, frames, camera, limits, ladder(low, high), self.starts, self._graphs
        )
        if self.backbone and not given:
            search.guide = Guide(self.backbone, self.state)
        return search

    def estimate(
        self, frames: Frames, camera: Camera | None = None, boxes: Tensor | None = None
    ) -> Poses:
        search = self.search_of(frames, camera)
        if boxes is not None:
            corners, ends = boxes[:, :2], boxes[:, :2] + boxes[:, 2:]
            if not ((corners < boxes.new_tensor(frames.size[::-1])) & (ends > 0)).all():
                raise InputError(f"boxes: one lies wholly outside its image, {frames.source}")
        verdict = winners(search.findings(boxes), lambda window: window.frame)
        self._alignment.note(verdict.measures, self.min_score, self.state.tuning.confidence)
        poses = search.outcome.poses(verdict, camera)
        return poses if self.scales or camera else poses.replace(scale=None)

    def blank(self, camera: Camera | None, count: int) -> Poses:
        """On the host, `count` rows without a pose, in the columns of this model's results."""
        shapes: dict[str, Any] = dict.fromkeys(
            (*ANGLES, "x", "y", *["scale"] * bool(self.scales)), ()
        )
        if camera is not None:
            shapes |= {"z": (), "scale": (), "matrix": (4, 4), "covariance": (6, 6)}
        columns = {
            n: torch.full((count, *s), torch.nan, dtype=self.dtype) for n, s in shapes.items()
        }
        score = torch.zeros(count, dtype=self.dtype)
        return Poses(**columns, score=score, reason=[Reason.NO_START] * count)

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
        lens = self.camera_for(views, camera)
        return self.collect(views, partial(self.estimate, camera=lens), boxes)

    def detect(
        self,
        images: Any,
        depth: Any = None,
        camera: Any = None,
        *,
        counts: int | None = None,
        overlap: float | None = None,
        bgr: bool = False,
    ) -> Poses:
        """Every instance once: a row for each, best first, with its `image_index`.

        Args:
            counts: The most instances to report in each image.
            overlap: One is left out if better ones explain this share of it; 0.5 by default.
        """
        views = self.inputs(images, depth, camera, bgr)
        counts = None if counts is None else whole("counts", counts)
        return detection.detect_all([self], views, camera, [counts], overlap).replace(part=None)

    def refine_poses(
        self, images: Any, rough: Poses, depth: Any = None, camera: Any = None, *, bgr: bool = False
    ) -> Poses:
        """The nearest good pose to each `rough` one, with its score.

        Args:
            rough: One for each image, or any number with their `image_index`. With a camera,
                `matrix` is enough. A row that is NaN is not found.
        """
        views = self.inputs(images, depth, camera, bgr)
        return following.refine_all(self, views, rough, self.camera_for(views, camera))

    def outline(self, poses: Poses, camera: Any = None) -> list[Tensor]:
        """For each of the `poses`, pixels (m, 2) on the part's outline; none if it is NaN."""
        with self.computing():
            return outlines(self.state, poses, self.camera_for(None, camera))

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
        taught = self.state.reach and self.camera_for(views, None)
        lens, values = taught if camera is None else Camera.of(camera), []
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
        if self.weighted_channels:  # A copy would take their gradients.
            return self
        first = next(views.batches(range(1))).images
        if self.dtype == torch.float64 or torch.float64 not in (dtype, first.dtype):
            return self
        return copy.deepcopy(self).double()
