"""Errors of estimated poses against the true ones."""

from typing import Any

import torch
from torch import Tensor

from posetorch.core.errors import InputError
from posetorch.geometry import rotations, symmetry
from posetorch.geometry.poses import ANGLES, LABELLED, Poses

_ANGULAR = (*ANGLES, "external", "rotation")
MAX_PIXELS, MAX_DEGREES = 10.0, 9.0  # Pösl's limits of a success.
_STEEP = 60.0  # Beyond this pitch, roll and yaw trade off and only their sum counts.


def pose_errors(poses: Poses, truth: Poses, symmetries: Any = None) -> dict[str, Tensor]:
    """Each row's errors, (N,) float64, and the bool columns `found` and `failed`."""
    if len(poses) != len(truth) or not len(truth):
        raise InputError(f"cannot compare {len(poses)} poses with {len(truth)} true ones")
    got, want = (
        {n: v.detach().cpu().double() for n, v in p.columns.items() if n in LABELLED}
        for p in (poses, truth)
    )
    shared = [name for name in got if name in want]
    if not shared:
        raise InputError(
            f"the estimates have {list(got)} and the labels have {list(want)}:"
            " no pose column is in both"
        )
    found = torch.stack([got[name] for name in shared]).isfinite().all(dim=0)
    if poses.found is not None:
        found &= poses.found.cpu()
    errors = {name: (got[name] - want[name]).abs() for name in shared}
    failed = ~found
    estimate, true = Poses(**want | got).rotation, Poses(**want).rotation
    if errors.keys() & set(ANGLES) and estimate is not None and true is not None:
        if symmetries is not None and len(symmetries):
            same = symmetry.nearest(symmetry.symmetries(symmetries), true.mT @ estimate)
            true = true @ same[:, :3, :3]
            want |= dict(zip(ANGLES, rotations.to_angles(true), strict=True))
            got |= dict(zip(ANGLES, rotations.to_angles(estimate), strict=True))
        angles = {n: rotations.wrap(got[n] - want[n]).abs() for n in ANGLES if n in errors}
        if "pitch" in angles and "yaw" in angles:
            angles["external"] = angles["pitch"].hypot(angles["yaw"])
        worst = torch.stack(list(angles.values())).amax(dim=0)
        errors |= angles | {"rotation": rotations.geodesic(estimate, true)}
        steep = Poses(**want).column("pitch", 0.0).abs() > _STEEP
        failed |= errors["rotation"].where(steep, worst) > MAX_DEGREES
    if offsets := [errors.pop(name) for name in ("x", "y") if name in errors]:
        errors["translation"] = torch.stack(offsets).norm(dim=0)
        failed |= errors["translation"] > MAX_PIXELS
    return errors | {"found": found, "failed": failed}


def _statistics(name: str, errors: Tensor) -> dict[str, float]:
    values = errors if len(errors) else errors.new_full((1,), torch.nan)
    return {
        f"{name}_mean": float(values.mean()),
        f"{name}_median": float(values.quantile(0.5)),
        f"{name}_max": float(values.max()),
    }


def evaluate(poses: Poses, truth: Poses, symmetries: Any = None) -> dict[str, float]:
    """The error figures of `metrics.json`; docs/conventions.md defines each.

    Args:
        poses: The estimates.
        truth: The labels, row for row.
        symmetries: (S, 3, 3) rotations, in the object's frame, that leave it unchanged,
            or anything else that `posetorch.symmetries` takes.
    """
    errors = pose_errors(poses, truth, symmetries)
    found, failed = errors.pop("found"), errors.pop("failed")

    def percent(rows: Tensor) -> float:
        return 100 * int(rows.sum()) / len(rows)

    figures = {
        "count": len(found),
        "found_percent": percent(found),
        "fail_percent": percent(failed),
    }
    for name, error in errors.items():
        figures |= _statistics(name, error[found])
        if name in _ANGULAR:
            # The margin keeps a label exactly 5 degrees away from rounding out.
            figures[f"{name}_within_5"] = percent(found & (error <= 5 + 1e-4))
    for name, error in errors.items():
        figures |= _statistics(f"success_{name}", error[~failed])
    return figures
