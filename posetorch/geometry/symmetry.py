"""The transforms that leave a part looking the same."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from posetorch.core.errors import InputError
from posetorch.geometry import perspective
from posetorch.geometry.poses import as_tensor

_CONTINUOUS = 720  # Steps that stand for a body of revolution.
_NAMED = re.compile(r"([xyz]):([1-9]\d{0,2}|inf)")


def _around(axis: Any, point: Any, count: int) -> Tensor:
    """(count, 4, 4) even turns about the line through `point` along `axis`."""
    x, y, z = torch.nn.functional.normalize(as_tensor("axis", axis, torch.float64), dim=0).tolist()
    cross = torch.tensor([[0, -z, y], [z, 0, -x], [-y, x, 0]], dtype=torch.float64)
    angles = torch.arange(count, dtype=torch.float64) * (2 * torch.pi / count)
    turns, fixed = (
        (angles[:, None, None] * cross).matrix_exp(),
        as_tensor("offset", point, torch.float64),
    )
    return perspective.transform(turns, fixed - turns @ fixed)


def _given(matrices: Any) -> Tensor:
    given = as_tensor("symmetries", matrices, torch.float64).cpu()
    identity = torch.eye(4, dtype=torch.float64)[None]
    if not given.numel():
        return identity
    if given.shape[-2:] == (3, 3):
        given = perspective.transform(given, given.new_zeros(given.shape[:-1]))
    turns = given[..., :3, :3] if given.shape[-2:] == (4, 4) else None
    if turns is None or not torch.allclose(turns.mT @ turns, identity[0, :3, :3], atol=0.02):
        raise InputError(
            f"symmetries: expected rotations (S, 3, 3) or (S, 4, 4), got {tuple(given.shape)}"
        )
    return torch.cat([identity, given.reshape(-1, 4, 4)])


def nearest(listed: Tensor, turns: Tensor) -> Tensor:
    """(..., 4, 4) of those `listed` (S, 4, 4), the nearest to each of the `turns` (..., 3, 3)."""
    return listed[(turns.flatten(-2) @ listed[:, :3, :3].flatten(1).T).nan_to_num().argmax(dim=-1)]


def symmetries(declared: Any, up: str = "-y") -> Tensor:
    """(S, 4, 4) float64 transforms, the identity first.

    Args:
        declared: Rotations or transforms; or text such as "z:4" (fourfold about z),
            "z:inf" or "z:inf x:2"; or an object's entry in BOP's `models_info.json`.
        up: Give them in the upright frame of a mesh whose `up` axis this is.
    """
    if isinstance(declared, str):
        named = [_NAMED.fullmatch(word) for word in declared.split()]
        if not all(named):
            raise InputError(f"symmetries: expected text like z:4 or z:inf, got {declared!r}")
        groups = [
            _around(
                [a == m[1] for a in "xyz"], [0] * 3, _CONTINUOUS if m[2] == "inf" else int(m[2])
            )
            for m in filter(None, named)
        ]
    elif isinstance(declared, Mapping):
        discrete = as_tensor("symmetries", declared.get("symmetries_discrete", []), torch.float64)
        continuous = declared.get("symmetries_continuous", [])
        groups = [_around(c["axis"], c["offset"], _CONTINUOUS) for c in continuous]
        groups.append(_given(discrete.reshape(-1, 4, 4)))
    else:
        groups = [_given([] if declared is None else declared)]
    every = _given([])
    for group in groups:
        if len(every) * len(group) > 10**5:
            raise InputError("symmetries: at most one axis can be continuous")
        every = (every[:, None] @ group).flatten(0, 1)
    turn = perspective.transform(perspective.upright(up), torch.zeros(3)).double()
    return turn @ every @ turn.T
