"""`Bank`: the network's features of the training views' patches, and where each is on the part."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.bases.regression import spread_out
from posetorch.core import constants
from posetorch.core.progress import track
from posetorch.core.records import Record
from posetorch.data.frames import Frames, to_float
from posetorch.data.views import Views
from posetorch.features.channels import measured
from posetorch.geometry import rotations
from posetorch.localizer.backbone.looks import Lattice, nodes
from posetorch.localizer.backbone.network import Network
from posetorch.localizer.backbone.tuning import Guiding
from posetorch.localizer.model.survey import placed, silhouettes
from posetorch.localizer.model.training import Plan

# The part's radius in patches: about what an overview shows, and what tells its sides apart.
_FAR, _NEAR = 3.5, 6.0
_SPACING = 0.26  # No training view's `view_keys` are further from a kept one's: about 15 degrees.
_MOST_VIEWS = 256
_ROLL_WEIGHT = 0.25  # A turn in the image changes the features less than a tilt does.
_TURNS, _LEAST_TURNED = 2, 24  # Far views for each near one, and in all, each at its own roll.
_GOLDEN = 180 * (3 - math.sqrt(5))  # Degrees: its multiples spread evenly over the circle.
_COVERED = 0.3  # The share of a patch from which it is the part's.
_LEVELS = 127  # Each way, of a feature that is kept in a byte.
_RUN = 16  # Views that are cut out at a time.


@dataclass
class Patches(Record, kind="localizer.patches"):
    """Up to J patches in each of V views.

    Attributes:
        radius: The part's, in patches.
        angles: (V, 3) roll, pitch and yaw.
        points: (V, J, 3) from the pivot, in radii, in each view's axes. Without depth, z is 0.
        shares: (V, J) each one's of its view; 0 for those that only fill the shape.
        codes: (V, J, D) int8, the features in `unit`s (D,) from their `mean` (D,).
    """

    radius: float
    angles: Tensor
    points: Tensor
    shares: Tensor
    codes: Tensor
    mean: Tensor
    unit: Tensor

    def features(self) -> Tensor:
        """(V, J, D)."""
        return self.mean.addcmul(self.codes.to(self.unit), self.unit)


@dataclass
class Bank(Record, kind="localizer.bank"):
    """What a backbone learnt of one part.

    Attributes:
        fingerprint: The network's.
        far: Small views at all rolls, to find the part in an overview.
        near: Large upright ones, to tell its pose in a close-up.
    """

    fingerprint: list[float]
    far: Patches
    near: Patches
    tuning: Guiding = field(default_factory=Guiding)


def view_keys(rotation: Tensor) -> Tensor:
    """(..., 9) that are near each other for `rotation`s (..., 3, 3) that look alike."""
    weights = constants.like(rotation, (_ROLL_WEIGHT,), (_ROLL_WEIGHT,), (1,))
    return (rotation * weights).flatten(-2)


def make_bank(network: Network, views: Views, plan: Plan) -> Bank:
    """The bank of enough of the `views` to cover their tilts."""
    upright = plan.poses[:, 2:5] * constants.like(plan.poses, 0, 1, 1)
    keys = view_keys(rotations.composed(upright, "zxy"))
    rows = sorted(spread_out(keys, _MOST_VIEWS, _SPACING).tolist())
    frames = [one for run in views.batches(rows, device=plan.poses.device) for one in run.each()]
    count = max(_TURNS * len(frames), _LEAST_TURNED)
    turned = [(frames[i * len(frames) // count], i * _GOLDEN % 360 - 180) for i in range(count)]
    given = (network, plan, views.depth_kind)
    far, near = _patches(*given, turned, _FAR), _patches(*given, [(f, 0.0) for f in frames], _NEAR)
    return Bank(network.fingerprint.tolist(), far, near)


def _planes(frame: Frames, pose: Tensor, plan: Plan, kind: str | None) -> Tensor:
    """(1, C + 2, H, W) the image, the part's mask, and on it the radii beyond the pivot."""
    image, placement = to_float(frame.images, pose.dtype), plan.survey.placement
    mask = silhouettes(frame, kind) if plan.survey.outlined else torch.ones_like(image[:, 0])
    beyond = torch.zeros_like(image[:, 0])
    if plan.ranged and plan.camera and frame.depth is not None and placement.pixels_per_mm:
        depth, known = measured(frame.depth.to(pose), "sensor")
        beyond = (depth - placement.point(pose, plan.camera)[2]) * known * mask
        beyond = (beyond * (placement.pixels_per_mm / plan.survey.radius)).clamp(-1, 1)
    return torch.cat([image, torch.stack([mask.to(image), beyond], dim=1)], dim=1)


def _patches(
    network: Network, plan: Plan, kind: str | None, shown: list[tuple[Frames, float]], radius: float
) -> Patches:
    """Of training frames, each `shown` at a roll, with the part of that `radius`."""
    size = (math.floor(2 * radius + 1),) * 2
    poses = torch.cat([placed(plan.poses, frame) for frame, _ in shown])

    def cut(index: int) -> Tensor:
        (frame, roll), (x, y, own, _, _, log_scale) = shown[index], poses[index].tolist()
        lattice = Lattice(x, y, own - roll, plan.survey.radius * math.exp(log_scale) / radius, size)
        return lattice.cut(_planes(frame, poses[index], plan, kind), network.patch)

    seen, runs = [], [range(len(shown))[i : i + _RUN] for i in range(0, len(shown), _RUN)]
    for run in track(runs, len(shown), "backbone", len):
        images, geometry = torch.cat([cut(index) for index in run]).tensor_split([-2], dim=1)
        pooled = functional.avg_pool2d(geometry, network.patch)
        seen.append(torch.cat([pooled, network(images)], dim=1).flatten(2).mT)
    table, places = torch.cat(seen), constants.constant(poses, nodes, size) / radius
    covered = table[..., 0] * (places.norm(dim=1) <= 1)
    # A wire covers no patch well, so its best ones serve.
    kept = (covered >= _COVERED * covered.amax(dim=1, keepdim=True)) & (covered > 0)
    chosen = covered.topk(int(kept.sum(dim=1).max()), dim=1).indices
    table, kept = table.take_along_dim(chosen[..., None], dim=1), kept.gather(1, chosen)
    beyond = table[..., 1:2] / table[..., :1].clamp_min(_COVERED)
    features = table[..., 2:]
    mean = features.mean(dim=(0, 1))
    unit = (features - mean).abs().amax(dim=(0, 1)).clamp_min(1e-9) / _LEVELS
    rolls = constants.uploaded([[roll] for _, roll in shown], poses)
    return Patches(
        radius,
        torch.cat([rolls, poses[:, 3:5]], dim=1),
        torch.cat([places[chosen], beyond], dim=2),
        functional.normalize(kept.to(poses), p=1, dim=1),
        ((features - mean) / unit).round().to(torch.int8),
        mean,
        unit,
    )
