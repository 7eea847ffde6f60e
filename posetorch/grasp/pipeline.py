"""`GraspPipeline`: from a camera frame to a pose that a robot can use."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from posetorch.bilinear.symmetric import Bilinear
from posetorch.bilinear.training import lattice_values
from posetorch.core import constants
from posetorch.core.errors import InputError, choice, interval, whole
from posetorch.data.frames import Frames
from posetorch.data.views import Views
from posetorch.estimator import Estimator, Features
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import Poses, Reason, as_tensor
from posetorch.grasp import locating, picture, robot, training
from posetorch.grasp.geometry import Cylinder, height
from posetorch.grasp.steps import SURE, Finder, Locate
from posetorch.grasp.training import Plan, Taught
from posetorch.render.cad import read_mesh
from posetorch.render.mesh import Mesh

_AT_LIMIT = 0.25  # What is left of the score of a pose that a limit of the search stopped.


class GraspPipeline(Estimator, kind="grasp"):
    """x, y, pitch, yaw and height of a part on a belt, from a whole camera frame.

    Pitch is the part's tilt out of the belt, and yaw its heading.

    Args:
        geometry: A `Cylinder`, or a mesh or its file, with the long axis x and z up.
        scales: The (low, high) apparent sizes that perspective may cause; within 0.75
            to 1.33. By default the training views' size.
        angles: How many of the Hough transform's directions to try.
        reduction: Edges are matched at one pixel in this many; by default such that
            the part is about 50 long.
        distance: "chamfer", or "hausdorff" for eq. 1.
        refine: "overlay" fits the model's picture to the frame. "segment" cuts the part
            out by eq. 14 and identifies its factors.
    """

    batch_pixels = {"cpu": 2**21, "cuda": 2**25}  # noqa: RUF012

    def __init__(
        self,
        geometry: Cylinder | Mesh | str | Path,
        *,
        scales: Sequence[float] | None = None,
        angles: int = 4,
        reduction: int | None = None,
        distance: str = "chamfer",
        refine: str = "overlay",
        min_score: float = SURE,
        seed: int = 0,
    ) -> None:
        super().__init__(min_score=min_score, seed=seed)
        self.geometry = geometry if isinstance(geometry, Cylinder) else read_mesh(geometry)
        self.scales = None if scales is None else interval("scales", scales, 0.75, 1.34)
        self.angles = whole("angles", angles, 1, 45)
        self.reduction = None if reduction is None else whole("reduction", reduction, 1, 64)
        self.distance = choice("distance", distance, ("chamfer", "hausdorff"))
        self.refine = choice("refine", refine, ("overlay", "segment"))
        if scales is not None and refine != "overlay":
            raise InputError("scales: applies to refine='overlay'")

    @classmethod
    def paper(cls, geometry: Cylinder | Mesh | str | Path, **options: Any) -> Self:
        """The published method. `options` change any of its settings."""
        published: dict[str, Any] = {
            "angles": 1,
            "reduction": 2,
            "refine": "segment",
            "min_score": 0.0,
        }
        return cls(geometry, **published | options)

    def _bilinear(self) -> Bilinear:
        return Bilinear.paper(factors=("pitch", "yaw"), seed=self.seed).to(self.device)

    def plan(self, views: Views) -> tuple[Plan, Any]:
        training.check_labels(views)
        inner = self._bilinear().plan(views)
        shapes, radius = [], 0.0
        for frames in self.batches(views, "measuring"):
            alpha = training.cut_out(frames)[1][:, 0]
            shapes.append(torch.stack(picture.principal_angles(alpha)))
            pixels = (alpha > 0.5).any(dim=0).nonzero() + 0.5 - alpha.new_tensor(frames.size) / 2
            radius = max([radius, *pixels.norm(dim=1).sort().values[-1:].tolist()])
        if radius < 8:
            raise InputError("the training views show no part at least 16 pixels long")
        turns = picture.fit_turns(inner.spans, inner.labels, *torch.cat(shapes, dim=1).double())
        step = max(1, round(radius / 52))
        reduction = self.reduction or max(1, round(radius / 26))
        crop = inner.thumbnails.crop
        return Plan(inner.spans, inner.labels, turns, crop, radius, step, reduction), inner

    def reduce(self, frames: Frames, plan: tuple[Plan, Any]) -> Features:
        features = training.read_view(frames, plan[0])
        if self.refine == "segment":
            white, alpha = training.cut_out(frames)
            masks = alpha[:, 0] > 0.5
            cut = replace(frames, images=locating.segment(white, masks), depth=None)
            features |= self._bilinear().reduce(cut, plan[1]) | {"masks": masks}
        return features

    def solve(self, features: Features, views: Views, plan: tuple[Plan, Any]) -> Taught:
        own, inner = plan
        nodes = lattice_values(own.spans, own.labels.unique(dim=0))
        turns = own.turns(torch.cartesian_prod(*nodes)).unflatten(0, (len(nodes[0]), -1))
        pictures = [
            picture.Picture.fit(
                own.spans, own.labels, nodes, step, own.grid(step), features[f"picture{step}"]
            )
            for step in (2 * own.step, own.step)
        ]
        head = None
        if self.refine == "segment":
            (head,) = self._bilinear().solve({"0": features["0"]}, views, inner)
        mount = views.labels.get("mount")
        return Taught(
            picture.Appearance(own.spans, turns, pictures),
            own.labels,
            features["edges"],
            features["lines"],
            own.reduction,
            own.radius,
            own.crop,
            None if mount is None else float(as_tensor("mount", mount[0])),
            features.get("masks"),
            head,
        )

    @property
    def finder(self) -> Finder:
        """The first two steps, whose results can be looked at one by one."""
        return Finder(self.state, self.angles, self.distance, self.scales)

    def _poses(self, poses: Tensor, score: Tensor) -> Poses:
        x, y, pitch, yaw, log_scale = poses.T
        spans = self.state.appearance.spans
        limits = self.state.appearance.limits(self.scales or (1.0, 1.0))
        low, high = constants.like(poses, *limits).T
        held = ((poses[:, 2:] <= low) | (poses[:, 2:] >= high)) & (low < high)
        held[:, 0] &= pitch > 0  # The belt stops a part there too.
        angles, size = held[:, :2].any(dim=1), held[:, 2]
        pitch = pitch.clamp_min(min(spans[0].low, 0))
        return Poses(
            x=x,
            y=y,
            pitch=pitch,
            yaw=spans[1].report(yaw),
            height=height(self.geometry, pitch),
            scale=self.scales and log_scale.exp(),
            score=score.where(~(angles | size), score * _AT_LIMIT),
            reason=(size * Reason.SIZE_LIMIT).masked_fill(angles, Reason.ANGLE_LIMIT),
        )

    def estimate(self, frames: Frames, locate: Locate | None = None) -> Poses:
        steps = self.finder.steps(frames, locate)
        return self._poses(steps.poses, steps.score)

    def predict(
        self,
        images: Any,
        depth: Any = None,
        camera: Any = None,
        *,
        locate: Locate | None = None,
        bgr: bool = False,
    ) -> Poses:
        """As `Estimator.predict`; `grasp` takes a camera.

        `locate` replaces the search over the frame, as the paper allows. It maps frames
        (n, C, H, W) to the part's rough centre (n, 2), or to NaN where there is none.
        """
        views = self.inputs(images, depth, camera, bgr)
        return self.collect(views, lambda frames: self.estimate(frames, locate))

    def inputs(self, images: Any, depth: Any, camera: Any, bgr: bool) -> Views:
        if depth is not None:
            raise InputError("depth: applies to Bilinear and Localizer; this reads gray only")
        return super().inputs(images, depth, camera, bgr)

    def detect(
        self, images: Any, depth: Any = None, camera: Any = None, *, bgr: bool = False
    ) -> Poses:
        """Every part once: a row for each, best first, with its `image_index`."""
        return self.collect_instances(
            self.inputs(images, depth, camera, bgr),
            lambda frames: [self._poses(*self.finder.instances(f)) for f in frames.each()],
        )

    def grasp(
        self, frames: Any, camera: Any, camera_to_robot: Any, belt: Any = (0, 0, 1, 0)
    ) -> robot.Grasps:
        """The grasp point and the part's axis, in the robot's frame and in mm.

        A doubtful detection gives none, whatever `min_score` is.

        Args:
            frames: Images, or the `Poses` that `predict` or `detect` gave for them.
            camera: A `Camera` or its matrix.
            camera_to_robot: (4, 4), or (N, 4, 4) with one for each frame.
            belt: The plane (a, b, c, d) in the robot's frame; by default z = 0.
        """
        lens, taught = Camera.of(camera), self.state
        poses = frames if isinstance(frames, Poses) else self.predict(frames)
        given = as_tensor("camera_to_robot", camera_to_robot, torch.float64).cpu()
        if poses.image_index is not None and given.ndim == 3:
            if len(poses) and poses.image_index.max() >= len(given):
                raise InputError("camera_to_robot: expected one transform for each frame")
            given = given[poses.image_index.cpu()]
        some = taught.labels[:: 1 + len(taught.labels) // 64]
        return robot.grasps(
            poses.judged(max(self.min_score, SURE)),
            self.geometry,
            lens,
            robot.rigid(given, len(poses)),
            belt,
            taught.mount,
            (some, taught.appearance.turn(some)),
        )
