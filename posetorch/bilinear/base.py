"""What the symmetric and the asymmetric estimator share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from posetorch.bilinear.crops import Thumbnails, cut
from posetorch.bilinear.lattice import Lattice
from posetorch.bilinear.nuisances import nuisances
from posetorch.core import limits
from posetorch.core.errors import InputError, choice, number, whole
from posetorch.core.records import Record
from posetorch.data.frames import Frames
from posetorch.data.views import Views
from posetorch.estimator import Estimator, Features
from posetorch.features.channels import channels_for, check_depth_kind
from posetorch.features.filters import blur_matrix
from posetorch.features.projection import random_projection
from posetorch.geometry.poses import ANGLES, LABELLED, Poses
from posetorch.geometry.spans import Span

_MISFITS = 2.0  # The tolerance, in misfits of the held-out views nearby.
# Where views are dense their misfits are tiny, so a camera's noise needs room: a share of the
# views' spread, but far less than a large error in the pose would leave.
_SLACK_OF_SPREAD, _SLACK_OF_SEPARATION = 1 / 20, 1 / 4
_OVERSHOOT = 1 / 3  # Of a far move, scores one half: a linear step falls short of the true pose.


@dataclass
class Head(Record, kind="bilinear.head"):
    """A fitted model over one set of channels.

    Attributes:
        encoder: (D, K) blur, projection and whitening in one: z = g encoder + shift.
        shift: (K,).
        tolerance: (Tp, Ty) the squared residual to expect of the part at each node.
        nulls: (2, K) the observations that say nothing of the pose: the average view and a
            blank image. A model that was saved without them scores by `tolerance` alone.
    """

    thumbnails: Thumbnails
    encoder: Tensor
    shift: Tensor
    tolerance: Tensor
    lattice: Lattice
    nulls: Tensor | None = None

    def encode(self, frames: Frames) -> Tensor:
        """The observations z (n, K)."""
        planes = [p.flatten(1) for p in self.thumbnails(frames, self.encoder.dtype)]
        g = planes[0] if len(planes) == 1 else torch.cat(planes, dim=1)
        return torch.addmm(self.shift, g, self.encoder)

    def score(
        self, z: Tensor, nodes: Tensor, residuals: Tensor, overshoot: Tensor | None = None
    ) -> Tensor:
        """From 0 to 1, (n,), for the `Match` of the observations z (n, K).

        The part leaves a misfit within the tolerance, and its pose explains much that the `nulls`
        do not. The odds against it are the product of the misfit's ratios to those two.
        """
        misfit = residuals.square().sum(dim=1)
        odds_against = misfit / self.tolerance[nodes.unbind(dim=1)]
        if self.nulls is not None:
            explained = (z[:, None] - self.nulls).square().sum(dim=2).amin(dim=1) - misfit
            odds_against = odds_against * misfit / explained.clamp_min(1e-9)
            if overshoot is not None:
                odds_against = odds_against + (overshoot / _OVERSHOOT).square().sum(dim=1)
        return 1 / (1 + odds_against)


@dataclass
class Fit:
    """A subclass's solution for observations z (N, K), in the space (z - mean) whiten.

    Attributes:
        misfits: (Tp, Ty) the squared residual of the held-out views near each node.
    """

    lattice: Lattice
    mean: Tensor
    whiten: Tensor
    misfits: Tensor


@dataclass
class Plan:
    """The thumbnails to make, and the unwrapped labels (N, d) along the `spans`."""

    thumbnails: Thumbnails
    spans: list[Span]
    labels: Tensor


def _blank(frames: Frames) -> Frames:
    """`frames` in mid-gray, with no depth measured."""
    images = torch.full_like(frames.images, 0.5, dtype=torch.float32)
    return replace(frames, images=images, depth=torch.zeros_like(images[:, 0]))


class CropEstimator(Estimator):
    """Gives one or two pose columns of a centred crop. See `Bilinear` for the options.

    The state is a list of `Head`s: the full one, and one without depth if the depth
    channel was not asked for by name.
    """

    # A crop costs so little that a small batch's time is mostly overhead.
    batch_pixels = {"cpu": 2**24, "cuda": 2**28}  # noqa: RUF012

    def __init__(
        self,
        *,
        K: int | None,
        size: int,
        blur: float,
        normalize: bool,
        factors: Sequence[str] | None,
        channels: Any,
        min_score: float,
        seed: int,
    ) -> None:
        super().__init__(min_score=min_score, seed=seed)
        self.K = None if K is None else whole("K", K, 2, 8192)
        self.size = whole("size", size, 4, 256)
        self.blur = number("blur", blur, 0, self.size)
        self.normalize = bool(normalize)
        self.channels = self.use_channels(channels)
        self.factors = None
        if factors is not None:
            listed = [factors] if isinstance(factors, str) else factors
            self.factors = tuple(choice("factors", name, LABELLED) for name in listed)
            if not 1 <= len(set(listed)) == len(listed) <= 2:
                raise InputError(f"factors: expected one or two columns, got {factors}")

    def factorize(self, z: Tensor, drifts: Iterable[Tensor], views: Views, plan: Plan) -> Fit:
        """Fit the model to the training observations z (N, K), in float64.

        `drifts`, each (n, K), are changes of z that say nothing about the pose.
        """
        raise NotImplementedError

    def locate(self, head: Head, z: Tensor) -> dict[str, Tensor]:
        """The pose columns and scores of the observations z (n, K)."""
        nodes, steps, residuals, overshoot = head.lattice.fit_directly(z)
        score = head.score(z, nodes, residuals, overshoot)
        return head.lattice.columns(nodes, steps) | {"score": score}

    @property
    def traceable(self) -> bool:
        """Whether `locate` never waits for the device."""
        return True

    def _factor_names(self, poses: Poses) -> Sequence[str]:
        if self.factors is not None:
            return self.factors
        varying = [n for n, v in poses.columns.items() if n in LABELLED and v.std(0, False)]
        if len(varying) > 2:
            varying = [name for name in varying if name in ANGLES] or varying
        if len(varying) > 2 and {"pitch", "yaw"} <= set(varying):
            varying = ["pitch", "yaw"]
        if len(varying) > 2:
            raise InputError(f"factors: name one or two of the columns {varying}")
        return varying or list(poses.columns)[:1]

    def plan(self, views: Views) -> Plan:
        spans, columns = [], []
        for name in self._factor_names(views.poses):
            labels = views.poses.column(name).double()
            span = Span.of(name, labels)
            column = span.unwrap(labels).round(decimals=4)
            if (count := len(column.unique())) < 3:
                raise InputError(
                    f"too few views: {name} needs at least 3 different values, and the"
                    f" {len(views)} training views have {count}"
                )
            spans.append(span)
            columns.append(column)
        channels = channels_for(views, self.channels)
        kind = views.depth_kind if any(c.needs_depth for c in channels) else None
        crop = next(views.batches(range(1))).size
        thumbnails = Thumbnails(self.size, crop, channels, kind, self.normalize)
        return Plan(thumbnails, spans, torch.stack(columns, dim=1).to(self.device))

    def reduce(self, frames: Frames, plan: Plan) -> Features:
        if {"x", "y"} & {s.name for s in plan.spans} and frames.size != plan.thumbnails.crop:
            raise InputError(f"{frames.source}: views labelled in pixels need one size")
        planes = plan.thumbnails(frames, self.dtype)
        return {str(index): plane for index, plane in enumerate(planes)}

    def solve(self, features: Features, views: Views, plan: Plan) -> list[Head]:
        planes = [features[str(index)].double() for index in range(len(features))]
        heads = [self._head(planes, views, plan)]
        if self.channels is None and plan.thumbnails.depth_kind:
            channels = plan.thumbnails.channels[:-1]
            blind = replace(plan.thumbnails, channels=channels, depth_kind=None)
            heads.append(self._head(planes[:-1], views, replace(plan, thumbnails=blind)))
        return heads

    def _encoder(self, planes: list[Tensor]) -> Tensor:
        """(D, K): blur, give each channel the same spread, and project (eq. 2)."""
        sizes = [plane[0].numel() for plane in planes]
        D = sum(sizes)
        limits.within(D * (self.K or 2 * D), 2**27, "weights", "size and K")
        rows = torch.eye(D) if self.K is None else random_projection(self.K, D, self.seed)
        blur = blur_matrix(self.size, self.blur).to(planes[0])
        blocks = []
        for block, plane in zip(rows.to(blur).split(sizes, dim=1), planes, strict=True):
            spread = (blur @ plane @ blur.T).var(dim=0).sum().sqrt()
            pictures = blur.T @ block.reshape(-1, *plane.shape[1:]) @ blur
            blocks.append(pictures.flatten(1) * (1 / spread if spread > 1e-5 else 0))
        encoder = torch.cat(blocks, dim=1).T
        if not encoder.any():
            raise InputError("the training images all look the same: nothing to learn")
        return encoder

    def _head(self, planes: list[Tensor], views: Views, plan: Plan) -> Head:
        encoder = self._encoder(planes)
        z = torch.cat([plane.flatten(1) for plane in planes], dim=1) @ encoder
        changes = nuisances(planes, plan.thumbnails, [span.name for span in plan.spans])
        fit = self.factorize(z, (change @ encoder for change in changes), views, plan)
        z = (z - fit.mean) @ fit.whiten
        spread = z.var(dim=0).sum()
        slack = (_SLACK_OF_SEPARATION * fit.lattice.separation()).minimum(_SLACK_OF_SPREAD * spread)
        tolerance = _MISFITS * fit.misfits + slack + 1e-9
        shift = -fit.mean @ fit.whiten
        head = Head(plan.thumbnails, encoder @ fit.whiten, shift, tolerance, fit.lattice)
        blank = head.encode(_blank(next(views.batches(range(1), device=self.device))))
        return replace(head, nulls=torch.cat([z.mean(dim=0, keepdim=True), blank]))

    def head_for(self, depth: Tensor | None) -> Head:
        """The head that suits frames with that `depth`."""
        return self.state[-1 if depth is None else 0]

    def _columns(self, images: Tensor, depth: Tensor | None) -> dict[str, Tensor]:
        head, crops = self.head_for(depth), Frames(images, depth, None, range(len(images)), "")
        return self.locate(head, head.encode(crops))

    def estimate(self, frames: Frames, boxes: Tensor | None = None) -> Poses:
        head = self.head_for(frames.depth)
        crops = frames if boxes is None else cut(frames, boxes, head.thumbnails)
        head.thumbnails.check(crops)
        graphs, given = self._graphs, (crops.images, crops.depth)
        if graphs is None or not self.traceable:
            poses = Poses(**self._columns(*given))
        else:
            poses = Poses(**graphs(self._columns, *given))
        for axis, name in enumerate("xy"):  # Back into the caller's pixels.
            if (value := getattr(poses, name)) is not None:
                whole_frame = (0, frames.size[1 - axis])
                start, length = whole_frame if boxes is None else boxes.to(value).T[axis::2]
                zoom = length / head.thumbnails.crop[1 - axis]
                setattr(poses, name, (value + 0.5) * zoom - 0.5 + start)
        return poses

    def inputs(self, images: Any, depth: Any, camera: Any, bgr: bool) -> Views:
        views = super().inputs(images, depth, camera, bgr)
        kind = self.state[0].thumbnails.depth_kind
        check_depth_kind(views, kind, declared=isinstance(images, Views))
        return views

    def predict(
        self,
        images: Any,
        depth: Any = None,
        camera: Any = None,
        *,
        boxes: Any = None,
        bgr: bool = False,
    ) -> Poses:
        """As `Estimator.predict`, for crops of the training views' aspect ratio.

        `boxes` (N, 4), as x, y, width and height, cut those crops from larger frames.
        """
        return self.collect(self.inputs(images, depth, camera, bgr), self.estimate, boxes)
