"""Keeping the best hypotheses, without duplicates and without crowding at one place."""

import math

import torch
from torch import Tensor

from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.model.part import Part


def ranks(ranking: Tensor) -> Tensor:
    """(n, k) each hypothesis's place in its frame's order, from 0 for the highest `ranking`."""
    return ranking.argsort(dim=1, descending=True, stable=True).argsort(dim=1)


def best(
    part: Part, hypotheses: Hypotheses, ranking: Tensor, keep: int, per_place: int | None
) -> Tensor:
    """The columns (n, keep) of the highest `ranking` (n, k), best first.

    Given `per_place`, a hypothesis comes after the others if a better one is the same pose,
    or if that many better ones are at its place. They still fill the shape.
    """
    keep = min(keep, hypotheses.width)
    if per_place is None:
        return ranking.topk(keep, dim=1).indices
    tuning, pose = part.tuning.ranking, hypotheses.pose
    order = ranks(ranking)
    beaten = order[:, :, None] > order[:, None]
    away = torch.cdist(pose[..., :2], pose[..., :2], compute_mode="donot_use_mm_for_euclid_dist")
    away = away * (-pose[..., 5:]).exp()
    if per_place == 1:
        passed = (beaten & (away < tuning.place * part.radius)).any(dim=2)
    else:
        radii, degrees, log_scale = tuning.duplicate
        turns = part.charts.rotation(pose[..., 2:5], hypotheses.chart).flatten(2)
        same = (turns @ turns.mT > 1 + 2 * math.cos(math.radians(degrees))) & beaten
        same &= (away < radii * part.radius) & (
            (pose[..., 5:] - pose[:, None, :, 5]).abs() < log_scale
        )
        duplicate = same.any(dim=2)
        rivals = beaten & (away < tuning.place * part.radius) & ~duplicate[:, None]
        passed = duplicate | (rivals.sum(dim=2) >= per_place)
    return order.add(passed, alpha=hypotheses.width).topk(keep, dim=1, largest=False).indices
