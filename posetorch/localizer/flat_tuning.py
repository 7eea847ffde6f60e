"""The constants and the schedules of a flat part's search, which follow from its shape."""

import json
import math
from dataclasses import replace
from importlib.resources import files

from posetorch.localizer.model.pattern import Pattern
from posetorch.localizer.model.templates import Templates
from posetorch.localizer.propose.sliding import Slider
from posetorch.localizer.tuning import Confidence, Proposing, Ranking, Schedule, Stage, Tuning

WEIGHTS = files("posetorch.localizer").joinpath("flat_confidence.json")  # By experiments/flat.py.
_RIM_STEP = 1.2  # Coarse cells that the rim moves from one template to the next.
_ALIKE = 0.75  # A turned template that correlates this well may outscore the right one.
_MANY, _MOST_RIVALS = 3, 32  # More rivals differ only in a detail, as a gear's teeth do.
_LONG = 31  # Coarse cells along a part that is about five times as long as it is wide.
_PEAKS = 5  # Peaks of the correlation that are ranked, for each place that is refined.
_PLACES = 4096  # Those that meet every template: all of a small frame's.
_SPARE = (0.4, 0.45)  # Ending so misses 1 more of 660 instances that lie among look-alikes.

# Where the part fits its own mirror image best, in three ways.
MIRRORED = Schedule(
    (Stage(0, 4, keep=8, per_place=8, rotations=12), Stage(1, 5, keep=3, per_place=3, boost=1.0)),
    places=_PLACES,
    whitened=True,
)


def proposing(coarsest: Pattern, radius: float) -> Proposing:
    """Of the correlation of the edges' directions."""
    assert coarsest.looks is not None
    quarter = math.ceil(math.pi / 2 * radius / coarsest.cell / _RIM_STEP)  # Rolls in 90 degrees.
    beside = 3 * len(coarsest.looks) - 1  # Every look at this roll and the two next to it.
    return Proposing(
        sharpening=0.0,  # Gradients are all detail.
        saturations=(0.4, 0.4, 0.4),  # All but the faintest edges count alike.
        support=0.0,  # The evidence is of the same edges.
        turn=90 / quarter / 4,
        neighbors=(beside, beside),
        local_reach=2,  # A nearly symmetric part may not turn about its middle.
    )


def _ranking(proposing: Proposing, cell: float) -> Ranking:
    return Ranking(
        area_weight=0.0,  # The detail is the fit times the root of the area.
        size_weight=0.0,
        enough_detail=100.0,
        roll_slack=2 * proposing.turn + 0.5,  # The nearest template may be that far beyond.
        place=0.3,  # Long parts lie side by side.
        plain=(2.0, 0.0),  # Never: another place may always fit better.
        claimed=0.1,  # Gradients reach beyond what the part covers.
        block=max(2, math.ceil(1.5 * cell)),  # One sample of each cell then fills the blocks.
        hopeful=0.05,  # A round is cheap.
    )


def _rivals(templates: Templates, proposing: Proposing) -> int:
    """How many other rolls may outscore the right one, as they do for a nearly symmetric part."""
    first = (templates.kernels.movedim(0, -1) @ templates.mixes[:, 0])[None]
    likeness = (Slider(templates.kernels)(first).flatten(0, 2) @ templates.mixes).amax(dim=0)
    by_roll = likeness.view(round(90 / proposing.turn), -1).amax(dim=1)
    alike = by_roll[2:-1] > _ALIKE
    runs = int((alike[1:] & ~alike[:-1]).sum() + alike[:1].sum())
    return min(max(runs, int(alike.sum()) // 2), _MOST_RIVALS)


def _ending(keep: int | None, sharp: bool, long: bool) -> tuple[Stage, ...]:
    """Given a `sharp` third level, poses end there, but they are judged on the second.

    A `long` part slides slowly along itself, so it takes more steps.
    """
    fine = Stage(1, 3 - sharp + 4 * long, keep=keep, boost=1.0)
    return (fine, Stage(2, 2, boost=1.0), Stage(1, 1, boost=0.0)) if sharp else (fine,)


def _search(places: int, rivals: int, ending: tuple[Stage, ...]) -> Schedule:
    """Peaks are ranked, the best `places` are refined at a few rolls, and rivals are told apart."""
    each, more = 1 + min(rivals, 1 + rivals // 4), int(rivals > _MANY)
    stages = [
        Stage(0, keep=places, per_place=1, peaks=_PEAKS * places),
        Stage(0, 2 + more, keep=each * places, per_place=each, rotations=2 + rivals, around=places),
        *[Stage(1, 1 + more, keep=places, per_place=1, boost=1.0)] * bool(rivals),
    ]
    return Schedule((*stages, *ending), places=_PLACES, whitened=True)


def tuning(proposing: Proposing, templates: Templates, sharp: bool, cell: float) -> Tuning:
    """For a part whose fine level has that `cell`, and which may have a `sharp` one."""
    rivals, long = _rivals(templates, proposing), templates.kernels.shape[-1] > _LONG
    one, each = (_ending(keep, sharp, long) for keep in (1, None))
    quick = Stage(0, 2 + (rivals > _MANY), keep=2 + rivals // 2, rotations=3 + rivals)
    return Tuning(
        proposing=proposing,
        ranking=_ranking(proposing, cell),
        confidence=Confidence(appearance=json.loads(WEIGHTS.read_bytes()), mesh={}),
        quick_flat=Schedule((quick, *one), places=256, whitened=True),
        close=Schedule(one),
        thorough=_search(16, rivals, one),
        scaled=_search(24, rivals, one),
        boxed=_search(6, rivals, one),
        instances=replace(_search(5, rivals, each), area=_PLACES, spare=_SPARE),
        given=Schedule((Stage(0, 6), Stage(1, 2), *one)),
        followed=Schedule((Stage(0, 3), *one)),
    )
