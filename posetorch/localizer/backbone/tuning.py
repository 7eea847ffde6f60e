"""The backbone's constants, each with its reason. A model is saved with its own.

Lengths are in the network's patches unless they say otherwise.
"""

import json
from dataclasses import dataclass, field
from importlib.resources import files

from posetorch.core.records import Record
from posetorch.localizer.tuning import Schedule, Stage

_REFINED = Schedule((Stage(0, 2), Stage(-1, keep=12, per_place=12), Stage(-1, 3, keep=12)))


def _fitted() -> dict[str, float]:
    return json.loads(files(__package__).joinpath("confidence.json").read_bytes())


@dataclass(frozen=True)
class Guiding(Record, kind="tuning.guiding"):
    """Of the search with a backbone. `experiments/backbone.py` fits the `weights`.

    Attributes:
        weights: The log odds for a unit of each measure; `unaided` are those without the backbone.
        schedule: What the backbone's poses are refined by.
    """

    patches: int = 1600  # A frame is shrunk to this many, which is 640 x 480 for DINOv2.
    ridge: float = 0.5  # Of the mean variance, added before whitening by a frame's own patches.
    centres: int = 96  # The patches of an overview that are tried as the part's middle.
    size_step: float = 0.2  # In log, between the sizes that are tried.
    # A smaller guess fits within the part, so its mean likeness is weighed by this power of size.
    growth: float = 0.35
    within: float = 0.5  # Radii from the part's middle, where its likeliest patch may be.
    places: int = 6  # That get a close-up, for one instance.
    instances: int = 4  # That are looked for if no count is given; correlation finds the others.
    apart: float = 0.8  # Radii between places.
    margin: float = 1.25  # Radii from a close-up's middle to its side.
    turn: float = 100.0  # Degrees of roll that one close-up serves.
    rolls: tuple[float, ...] = (-25.0, 0.0, 25.0)  # Degrees that a view is tried at within those.
    shift: float = 0.2  # Radii that it is tried at either way.
    sizes: tuple[float, ...] = (-0.36, -0.12, 0.12, 0.36)  # And in log: an overview errs by 0.25.
    views: int = 16  # The best of a close-up, which are then aligned with it.
    neighbors: int = 3  # The views whose patches stand for a pose between them.
    reaches: tuple[float, ...] = (1.5, 1.2, 1.0, 0.8, 0.7)  # Of a patch's match, in each round.
    softness: float = 0.05  # A match whose cosine is lower by this counts 1 / e as much.
    # Against a step in tilt, in roll and in place, where the matches do not decide it.
    damping: tuple[float, float, float] = (0.03, 0.01, 0.01)
    # The share of a step in size that follows the matches' spread: least squares shrinks the part.
    widening: float = 0.8
    spare: int = 1  # Places that are refined beyond the count of instances,
    hopeful: float = 0.75  # if they reach this share of the best one's agreement.
    starts: int = 8  # Poses that are refined at each.
    # Each at these log sizes: patches err by 0.16, and take a part that is half hidden for smaller.
    spread: tuple[float, ...] = (0.0, -0.18, 0.18, 0.36)
    distinct: float = 12.0  # Degrees between them: nearer ones would refine to one pose.
    # A fit of the mesh closes only half of a gap in distance. So each pose is fitted once more,
    # from this much larger in log,
    enlarged: float = 0.01
    tolerated: float = 3.0  # unless its log odds then fall by this.
    serves: tuple[float, float] = (0.4, 0.35)  # Radii aside and log size that a close-up judges.
    checked: int = 2  # Further close-ups for one verdict, besides those of its likely poses.
    schedule: Schedule = _REFINED
    weights: dict[str, float] = field(default_factory=_fitted)
