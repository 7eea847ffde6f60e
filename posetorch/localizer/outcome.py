"""From a search's verdicts, on the host, to the caller's poses with their scores."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core.trees import fetched
from posetorch.geometry import perspective, rotations, symmetry
from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import Poses, Reason
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.model.charts import MARGIN
from posetorch.localizer.model.shape import DRAWN_FACES, Shape
from posetorch.localizer.model.surface import simplified
from posetorch.localizer.pipeline import Limits, Pipeline, Verdict
from posetorch.localizer.rank import confidence
from posetorch.localizer.refine.sight import Rigid
from posetorch.localizer.teaching import is_plain
from posetorch.render.mesh import Mesh

_HELD = 1e-3  # Degrees, or log scale: a pose this near to a limit was stopped by it.
_NEAR_LIMIT = 0.05  # Log scale: a mesh that fits badly this near to the limit may lie beyond.
_PROBES = 24  # Points of the surface by which two poses are compared.
_LOOSE = (1e3, 1e3, 100.0, 100.0, 100.0, 1.0)  # Deviations of a pose's numbers that nothing fixes.
_RANGED = 0.003  # That of the log scale, where a sensor measured the distance.


class Outcome:
    """What the host needs of a part to do that."""

    def __init__(self, pipeline: Pipeline) -> None:
        part, charts, self.pipeline = pipeline.part, pipeline.part.charts, pipeline
        self.tuning, self.judge, shape = part.tuning, pipeline.judges[-1], part.shape
        geometry: Any = shape and (
            shape.symmetries,
            shape.surface[:: len(shape.surface) // _PROBES, :3],
        )
        held = (charts.poles, part.placement.pivot, part.levels[-1].grid, geometry)
        poles, pivot, self.grid, self.geometry = fetched(held)
        self.charts = replace(charts, poles=poles)
        self.placement = replace(part.placement, pivot=pivot)

    @property
    def shape(self) -> Shape:
        """That of a part with a mesh."""
        assert self.pipeline.part.shape is not None
        return self.pipeline.part.shape

    @cached_property
    def mesh(self) -> Mesh:
        """The part as it is rendered: about its pivot, upright, and `painted` if colours vary."""
        back = self.shape.to_mesh.cpu().float().inverse()
        mesh = simplified(self.shape.mesh, DRAWN_FACES).moved(back[:3, 3], back[:3, :3])
        return mesh.replace(painted=not is_plain(mesh))

    def rivals(self, verdict: Verdict) -> Tensor | None:
        """(n, k, k) true for poses at one place that lie apart, whatever the symmetries."""
        if verdict.rigid is None or self.geometry is None or verdict.hypotheses.width == 1:
            return None
        (symmetries, points), (rotation, point) = self.geometry, verdict.rigid
        pose, tuning = verdict.hypotheses.pose, self.tuning.confidence
        nearest = symmetry.nearest(symmetries, rotation[:, None].mT @ rotation[:, :, None])
        # One image tells distance badly, so each pose is moved along its ray to the same.
        away = point.norm(dim=2, keepdim=True)
        ours = perspective.transform(
            rotation, point / away * away.nanmedian(dim=1, keepdim=True).values
        )[..., :3, :]
        points = functional.pad(points, (0, 1), value=1.0).T
        gaps = ((ours[:, :, None] - ours[:, None] @ nearest) @ points).norm(dim=3).amax(dim=3)
        radius, (near, apart) = self.pipeline.part.radius * pose[..., 5:].exp(), tuning.rival
        together = torch.cdist(pose[..., :2], pose[..., :2]) < near * radius
        least = (tuning.least_rival / radius).clamp_min(2 * apart) * points[:3].norm(dim=0).max()
        return together & (gaps > least)

    def nearest(self, verdict: Verdict, earlier: Tensor, camera: Camera | None) -> Verdict:
        """Of the poses that are equal to a `verdict`'s, the nearest to `earlier` ones (n, 6)."""
        if verdict.rigid is None or camera is None or len(self.geometry[0]) == 1:
            return verdict
        (rotation, point), symmetries = verdict.rigid, self.geometry[0]
        between = rotation.mT @ self.placement.rigid(earlier, camera)[0][:, None]
        if ((motions := symmetry.nearest(symmetries, between)) == symmetries[0]).all():
            return verdict
        moved = rotation @ motions[..., :3, :]
        rigid = Rigid(moved[..., :3], point + moved[..., 3])
        return verdict._replace(rigid=rigid, true=self.placement.apparent(*rigid, camera))

    def odds(self, verdict: Verdict) -> Tensor:
        """(n, k) in log: those that the mesh or a backbone gave, or else the appearance's."""
        if "odds" in verdict.measures:
            return verdict.measures["odds"]
        return confidence.log_odds(self.judge, verdict.measures, self.tuning.confidence.appearance)

    def scored(self, verdict: Verdict, limits: Limits, camera: Camera | None) -> Verdict:
        """The `verdict` with `true`, and the measures `score` and `reason`."""
        measures, tuning, pose = verdict.measures, self.tuning, self.charts.true(verdict.hypotheses)
        low, high = map(math.log, limits.scales)
        room = (pose[..., 5] - low).minimum(high - pose[..., 5]) + (low == high)
        if verdict.rigid is None:
            beyond = self.charts.beyond(pose[..., 2:5], self.pipeline.tilts)
            # An untaught tilt ends just past the last view taught, where it fits only in part.
            past = (beyond > -MARGIN) & (measures["fit"] < tuning.ranking.certain)
            score = (self.odds(verdict) - tuning.confidence.past_views * past).sigmoid()
            tilt_held, size_held = beyond > -_HELD, room < _HELD
            score = score.where(~(tilt_held | size_held), score * tuning.confidence.at_limit)
            causes = {Reason.ANGLE_LIMIT: past | tilt_held, Reason.SIZE_LIMIT: size_held}
            if camera is not None and "further" in measures:
                gain = self._gain(pose, measures, camera)
                causes[Reason.DEPTH] = ~(gain.log().abs() < tuning.ranking.contradiction)
                score = score * ~causes[Reason.DEPTH]
        else:
            rivalry = tuning.confidence.mesh.get("rivalry", 1.0)
            score = confidence.probability(measures["odds"], self.rivals(verdict), rivalry)
            untaught, off = measures["untaught"] > 0, torch.zeros_like(score)
            if "depth_known" in measures:
                off = measures["depth_through"] + measures["depth_hidden"]
            causes = {
                Reason.DEPTH: off > tuning.confidence.disagreeing,
                Reason.SIZE_LIMIT: room < _NEAR_LIMIT,
                Reason.AMBIGUOUS: measures["odds"].sigmoid() > 1.5 * score,
                Reason.ANGLE_LIMIT: untaught,
            }
            score = score.where(~untaught, score * tuning.confidence.at_limit)
        reason = torch.zeros_like(score, dtype=torch.int64)
        for cause, holds in causes.items():  # The last that holds is named.
            reason = reason.masked_fill(holds, cause)
        score = score.nan_to_num() * (verdict.ranking > -torch.inf)
        return verdict._replace(measures=measures | {"score": score, "reason": reason}, true=pose)

    def _gain(self, pose: Tensor, measures: dict[str, Tensor], camera: Camera) -> Tensor:
        """The distance that depth gives, over that of the apparent size."""
        return 1 + measures["further"].nan_to_num() / self.placement.point(pose, camera).norm(dim=2)

    def poses(self, verdict: Verdict, camera: Camera | None) -> Poses:
        """A row for each hypothesis of a `scored` verdict in its frames' pixels, frame by frame."""
        pose, measures = verdict.true, verdict.measures
        assert pose is not None
        if camera is None:
            poses = self.placement.outward(pose.flatten(0, 1))
        else:
            rigid = verdict.rigid or Rigid(*self.placement.rigid(pose, camera))
            if "further" in measures:
                gain = self._gain(pose, measures, camera)
                rigid = rigid._replace(point=rigid.point * gain[..., None])
            rotation, point = (field.flatten(0, 1) for field in rigid)
            poses = self.placement.outward_metric(pose.flatten(0, 1), rotation, point, camera)
            arm = (poses.column("matrix")[:, :3, 3] - point).double()
            spread = self._covariance(verdict, camera).flatten(0, 1)
            poses = poses.replace(covariance=_about(arm, spread).to(pose))
        return poses.replace(
            roll=rotations.wrap(poses.column("roll")),
            yaw=self.charts.yaws.report(poses.column("yaw")),
            score=measures["score"].flatten(),
            reason=measures["reason"].flatten(),
        )

    def _covariance(self, verdict: Verdict, camera: Camera) -> Tensor:
        """(n, k, 6, 6) float64, of a `Rigid.moved` step."""
        assert verdict.information is not None
        information, shape = verdict.information.double().nan_to_num(), self.pipeline.part.shape
        if verdict.rigid is not None and shape is not None:
            tuning, point = self.tuning.fitting, verdict.rigid.point.double()
            spread = torch.linalg.inv_ex(information).inverse * tuning.correlated
            aside = tuning.bias * point[..., 2:] / camera.focal
            degrees = (aside / shape.radius).rad2deg()
            floor = torch.cat([degrees.expand_as(point), aside.expand_as(point)], dim=2).square()
            return spread + floor.diag_embed()
        prior = torch.tensor(_LOOSE).double().expand_as(information[..., 0]).clone()
        if "further" in verdict.measures:
            prior[..., 5].masked_fill_(verdict.measures["further"].isfinite(), _RANGED)
        information = information / self.tuning.confidence.correlated + (prior**-2).diag_embed()
        slopes = self._slopes(verdict.hypotheses, camera)
        return slopes @ torch.linalg.inv_ex(information).inverse @ slopes.mT

    def _slopes(self, hypotheses: Hypotheses, camera: Camera, nudge: float = 1e-5) -> Tensor:
        """(n, k, 6, 6) from a change in a hypothesis's numbers to a `Rigid.moved` step."""
        poses = hypotheses.pose.double()[:, :, None] + nudge * torch.eye(7)[:, 1:]
        chart = hypotheses.chart.repeat_interleave(7, dim=1)
        true = self.charts.true(Hypotheses.of(poses.flatten(1, 2), chart)).view_as(poses)
        rotation, point = self.placement.rigid(true, camera)
        turns = (rotation[:, :, 1:] @ rotation[:, :, :1].mT)[..., [2, 0, 1], [1, 2, 0]].rad2deg()
        return torch.cat([turns, point[:, :, 1:] - point[:, :, :1]], dim=3).mT / nudge


def _about(arm: Tensor, spread: Tensor) -> Tensor:
    """The covariance (N, 6, 6) of a turn and a shift, for the point that is `arm` (N, 3) away."""
    carry = torch.eye(6).to(arm).repeat(len(arm), 1, 1)
    carry[:, 3:, :3] = torch.linalg.cross(torch.eye(3).to(arm)[None], arm[:, None]).mT.deg2rad()
    moved = carry @ spread @ carry.mT
    return (moved + moved.mT) / 2
