"""Proposals from the best pose so far."""

from posetorch.core import constants
from posetorch.localizer.hypotheses import Hypotheses


def restarts(leader: Hypotheses, degrees: float) -> Hypotheses:
    """The `leader` (n, 1) with its tilt mirrored or moved, since the tilt is what misleads."""
    tilts = ((-1, 0, 0), (1, degrees, 0), (1, -degrees, 0), (1, 0, degrees), (1, 0, -degrees))
    signs = constants.like(leader.pose, *((1, 1, 1, sign, sign, 1) for sign, _, _ in tilts))
    moves = constants.like(leader.pose, *((0, 0, 0, pitch, yaw, 0) for _, pitch, yaw in tilts))
    return Hypotheses(
        moves.addcmul(leader.pose, signs), *(field.expand(-1, len(tilts)) for field in leader[1:])
    )
