"""The constants of the search, each with its reason. A model is saved with its own.

Variances are in units of each plane's noise, and lengths in cells unless they say otherwise.
"""

import json
import math
from dataclasses import dataclass, field, replace
from importlib.resources import files

from posetorch.core.records import Record


@dataclass(frozen=True)
class Proposing(Record, kind="tuning.proposing"):
    """Of the correlation with templates, and of the paper's grid."""

    nearby: float = 1.5  # The blur that a plane is compared with, to leave its detail.
    sharpening: float = 0.6  # The share of that blur taken off; all of it, for brightness.
    # Where brightness, directions and hues stop counting more, so that no one edge decides.
    saturations: tuple[float, float, float] = (1.5, 3.0, 5.0)
    calm_energy: float = 0.02  # Keeps a blank place from being scaled up to a match.
    ridge: float = 0.5  # Of the mean variance, added before whitening by a frame's own responses.
    # The first basis images that are slid over a frame: enough to find the place on a plain
    # one; and, whitened, to propose poses in clutter.
    kernels: tuple[int, int] = (8, 160)
    support: float = 1.4  # The correlation's weight in the ranking, fitted like the others.
    turn: float = 2.5  # Degrees: a quarter of the step between the templates' rolls.
    # A template is a peak in rotation if it beats this many nearest ones; and if whitened, where
    # the starts should be more unlike.
    neighbors: tuple[int, int] = (4, 12)
    local_reach: int = 3  # Places each way around a hypothesis: a third of the part's radius.
    restart_tilt: float = 12.0  # Degrees: just past the basin of a wrong tilt.
    sharing: float = 0.5  # Each of n parts gets n to minus this of the hypotheses: 4 get half.
    grid_angle: float = 12.0  # Degrees between nodes: the rim moves about a cell and a half.


@dataclass(frozen=True)
class Refining(Record, kind="tuning.refining"):
    """Of the likelihood and its solvers."""

    # An edge plane shows what is behind the part until this many times its alpha is 1.
    outline_hiding: float = 2.5
    outline_variance: float = 0.7  # Edges hold across lights and backgrounds, so they count more.
    exposure: float = 4.0  # The backdrop's variance, over the ring's mean deviation squared.
    outline_exposure: float = 2.0  # The same for edges.
    least_depth: float = 0.02  # A cell with a smaller share of measured depth has none.
    nudge: float = 0.05  # The step of a finite difference: above rounding, within a sample.
    tilt_nudge: float = 0.1  # The same in degrees of tilt, where a longer one biases the result.
    settled: float = 0.2  # A search has settled when its last step moves the rim less than this.
    # With outliers the variance along each factor is raised to this power, since a new light
    # may lie far beyond those of the views.
    light: float = 4.0


@dataclass(frozen=True)
class Fitting(Record, kind="tuning.fitting"):
    """Of refining against the mesh. A step is the spacing of the samples across an edge."""

    # Each round's step, in radii. The first reaches a quarter of a radius either way.
    rounds: tuple[float, ...] = (0.03, 0.025, 0.018, 0.012, 0.008)
    judged: float = 0.018  # The step of the measures: a mesh may be this far off the real part.
    least_step: float = 0.5  # Pixels: finer samples gain nothing under blur, and reach less far.
    noise: float = 0.03  # A step in colour that is no edge, as a share of the mean brightness.
    stray: float = 1.0  # An edge counts from this share of the mean strength along its line.
    region: float = 0.5  # The log odds of a sample whose colour is on the right side.
    rare: float = 0.002  # Colours with a smaller share of the samples say little.
    capture: float = 3.0  # Steps: the deviation of an edge from where the pose has it.
    width: float = 1.4  # Steps: that of one blurred edge.
    crease_width: float = 1.0  # The same within the outline, where edges lie closer.
    # An edge's residual is an outlier from a step away; in rounds coarser than this, from further.
    converged: float = 0.012
    anchor: float = 0.5  # The share of the turn so far that the prior draws back.
    swell: float = 0.2  # Pixels: the deviation by which shading and blur move a whole outline.
    # The shading just inside a real outline holds a pose that is too far. So the best one is fitted
    # again from this share of its distance, and replaced unless that loses these log odds.
    nearer: float = 0.95
    preferred: float = 0.5
    hiding: float = 0.25  # Radii: something this much nearer hides an edge.
    few: float = 16.0  # Points: a measure from fewer is drawn towards 0.
    tight: float = 0.7  # Steps: an edge this far from the last round's pose has missed.
    least_share: float = 0.01  # Of the points: fewer misses than this say no more.
    depth_noise: float = 0.001  # Of the distance.
    depth_slack: float = 1.5  # Steps that a round adds to it, for the pose's own error.
    depth_weight: float = 1.0  # Of a surface point, beside an edge point.
    shading_weight: float = 0.3  # Likewise of a tone. With more, a lamp's error tilts a thin part.
    agreeing: float = 1.5  # Deviations within which depth bears a pose out.
    contradiction: float = 0.3  # Depth this far off the apparent size, in log, is another thing's.
    # Errors along an outline are not independent, so the covariance is this many times wider;
    # and no mesh is drawn truer than this many pixels.
    correlated: float = 1.2
    bias: float = 0.05
    loose: float = 6.0  # What no point fixes may be off by this many of the `prior`'s steps.
    # The deviations of one round's step: in degrees; in radii aside and away; and that of all
    # the offset between depth and colour.
    prior: tuple[float, float, float, float] = (2.5, 0.05, 0.15, 0.02)


@dataclass(frozen=True)
class Synthesis(Record, kind="tuning.synthesis"):
    """Of rendering the mesh and comparing pixels. Lengths are in the crop's pixels."""

    hopeful: float = -2.0  # The log odds from which a place is rendered.
    behind: float = 2.5  # Its poses within these log odds of the best take part,
    starts: int = 3  # at most this many,
    distinct: float = 6.0  # if they are this many degrees apart.
    radius: float = 48.0  # A larger part's crop is shrunk.
    margin: float = 10.0  # Beyond the part: its blur, and some backdrop.
    reach: float = 3.0  # The sigma over which the backdrop is smooth.
    noise: float = 0.02  # A backdrop that strays less than this, as a share of white, is plain.
    smoothing: float = 0.8  # The sigma that hides the sampling of both pictures.
    sharp: float = 0.2  # The variance of a good lens's blur, which the fit starts from;
    blurs: tuple[float, float] = (0.3, 12.0)  # and the least and the greatest.
    samples: tuple[int, int] = (4, 3)  # Along a pixel's side, for a picture and for its slopes;
    rough_samples: tuple[int, int] = (2, 2)  # and until some pose has explained the pixels.
    nudge: float = 5.0  # Degrees of a finite difference: far over the samples' noise.
    tilting: float = 10.0  # The deviation of one step's tilt, in degrees.
    damping: float = 1e-6  # A share of the curvature's diagonal.
    tail: float = 4.0  # The squared deviations from which a pixel is doubted.
    steps: int = 8  # At most; they end once no pose leaves under
    settled: float = 0.95  # this share of what it left before.
    # A rendering counts if it leaves less than this share of the contrast unexplained. Beyond
    # that, real frames gain nothing by it.
    explained: float = 0.02
    least: float = 3e-4  # The share that the samples' noise alone may leave.
    rivals: float = 2.0  # A pose that will leave this many times the best one's share is dropped.
    # At first it may leave this much more, or this many times the best;
    hope: tuple[float, float] = (0.2, 60.0)
    fading: float = 1 / 3  # and after each step, this share of that.
    ahead: float = 4.0  # So is one that this many more steps like its last would not make count.
    rivalry: float = 6.0  # The log odds against a pose for each factor e that it leaves more.
    outlying: float = 1.5  # Those against a place for a unit of `Fit.outlying`,
    harmless: float = 0.003  # which is drawn towards 0 as if this share more were left everywhere.
    forgiven: float = 1.5  # A real part loses about this many, which is no cause to search on.
    # Hardly a wrong pose leaves under this share, so each factor e less gains these log odds.
    flawless: tuple[float, float] = (0.002, 1.5)


@dataclass(frozen=True)
class Ranking(Record, kind="tuning.ranking"):
    """Of the evidence for a hypothesis, and the score that it gives."""

    swatches: int = 24  # The frame's colours that its background density is made of.
    bandwidth: float = 2.5  # The variance about each swatch.
    unsampled: float = 0.1  # The share of colours that are like no swatch.
    calm_variance: float = 4.0  # Of edges and depth where nothing is.
    calm_share: float = 0.55  # Of a frame, between a plain one's 0.9 and a cluttered one's 0.5.
    outliers: float = 0.3  # The share that scores a model which itself allows none.
    outline_weight: float = 3.0  # A cell counts in full from an alpha of one over this.
    strain: float = 3.0  # The weight on a shift of the whole part's colour.
    tint: float = 0.3  # The share of its own hue that a part may lose or gain without strain.
    faint: float = 0.1  # Evidence per cell, under which a part could be seen anywhere.
    detail_blur: float = 1.0  # Detail is what this blur takes away.
    color_detail: float = 0.5  # Of an edge plane's weight: colours depend on the light.
    hiss: float = 0.02  # The energy of a cell without detail.
    distinct: float = 10.3  # The peak-to-sidelobe ratio that makes score = fit; chance reaches 9.
    distinct_per_cell: float = 0.3  # The most that a small grid can give, per cell of its side.
    detail_power: float = 4.0  # How fast the score falls with that ratio.
    flawless: tuple[float, float] = (0.9, 0.95)  # Between these fits, detail stops being asked for.
    # The ranking's weights, beside the peak-to-sidelobe ratio's 1. They start from those of a
    # softmax over each frame's hypotheses on LM-O; the fit's is doubled, for hidden parts.
    fit_weight: float = 3.0
    area_weight: float = 3.0
    size_weight: float = 1.0
    shift_weight: float = 4.0
    usual_shift: float = 3.0  # Of a part's brightness: nearly twice as bright, or half.
    enough_detail: float = 15.0  # Beyond this ratio both rivals are the part, and the fit decides.
    box_slack: float = 0.1  # A silhouette may be about this share of a box off it.
    box_weight: float = 5.0  # A box that is off by the slack costs as much as missing the detail.
    roll_slack: float = 4.0  # Degrees beyond `rolls`: about the error of a rough pose.
    # Hypotheses within these radii, degrees and log scale would refine to one pose.
    duplicate: tuple[float, float, float] = (0.1, 8.0, 0.1)
    place: float = 0.6  # Radii within which hypotheses are of one place.
    overlap: float = 0.5  # An instance is new if less than this share of it is another's.
    jitter: float = 0.5  # Ranking scores of one pose differ by this as its refinement goes on.
    contradiction: float = 0.3  # Depth this far off the apparent size, in log, is another thing's.
    certain: float = 0.9  # A pose that fits this well is not searched for elsewhere.
    # Only other angles are tried for one that scores this, where its ring deviates less than that.
    plain: tuple[float, float] = (0.8, 2.0)
    claimed: float = 0.45  # Of a cell: a frame's detail is erased where instances cover this much.
    block: int = 2  # Pixels along the side of what an instance explains whole or not at all.
    hopeful: float = 0.4  # `detect` looks again after an instance that scores this.


def _fitted(name: str) -> dict[str, float]:
    return json.loads(files("posetorch.localizer").joinpath("confidence.json").read_bytes())[name]


@dataclass(frozen=True)
class Confidence(Record, kind="tuning.confidence"):
    """Of the probability that a pose is right. `experiments/confidence.py` fits the weights.

    Attributes:
        appearance, mesh: The log odds for a unit of each measure, without a mesh and with one.
        outline: The same for a tracked pose that only the mesh has judged.
    """

    appearance: dict[str, float] = field(default_factory=lambda: _fitted("appearance"))
    mesh: dict[str, float] = field(default_factory=lambda: _fitted("mesh"))
    outline: dict[str, float] = field(default_factory=lambda: _fitted("outline"))
    # Another pose is a rival within this many radii, if a point lies this many diameters apart,
    rival: tuple[float, float] = (0.4, 0.2)
    least_rival: float = 5.0  # and at least this many pixels.
    # Log odds against angles that the user did not ask for. A painted part's are higher, since
    # another side would hardly show the same colours.
    untaught: float = 4.0
    past_views: float = 0.7  # Those against a partial fit beyond the outermost view.
    at_limit: float = 0.25  # The share of poses held at a limit of the search that are right.
    tilt_slack: float = 5.0  # Degrees that the mesh may take a pose beyond the tilts taught.
    # Degrees beyond `rolls` that it may follow the part, lest a worse pose within them be found.
    roll_leeway: float = 20.0
    disagreeing: float = 0.35  # From this share of depth that is not the part's, it is the cause.
    sure: float = 0.9  # A frame with this score is searched no further.
    misaligned: float = 5.0  # Pixels between depth and colour, from which the user is told.
    correlated: float = 30.0  # Neighbouring cells err together, which widens the covariance.


@dataclass(frozen=True)
class Stage(Record, kind="tuning.stage"):
    """Propose, refine, rank, and keep the best.

    Attributes:
        level: 0 for the coarsest, or -1 for the finest.
        steps: Of refinement, each one evaluation of the likelihood.
        keep: How many hypotheses go on; None for all, unranked.
        per_place: The most of those at one place. Given this, duplicates go last too.
        evidence: Whether to rank by more than the likelihood.
        tails: Whether cells may be outliers. Without that, a plain frame converges from further.
        boost: Lengthens the steps, which fall short where residuals are large.
        carried: How much more its detail weighs, here and in later stages' rankings.
        nodes: Whether the paper's grid proposes its best node.
        peaks: How many places the correlation proposes, each with its best template.
        rotations: How many templates it proposes, each at its best place.
        around: Those are near each of this many leaders; 0 means the frame's best places.
        restarts: Whether the leader is proposed again with its tilt moved and mirrored.
    """

    level: int
    steps: int = 0
    keep: int | None = None
    per_place: int | None = None
    evidence: bool = True
    tails: bool = True
    boost: float = 1.3
    carried: float = 0.0
    nodes: bool = False
    peaks: int = 0
    rotations: int = 0
    around: int = 0
    restarts: bool = False


@dataclass(frozen=True)
class Schedule(Record, kind="tuning.schedule"):
    """The stages of one search.

    Attributes:
        places: How many of a frame's places meet every template.
        whitened: Whether what is common in the frame counts for little in the correlation.
        leaders: Given a mesh, at how many places the best pose is also tried turned over.
        rounds: Given a mesh, how many of the last `Fitting.rounds` it is fitted in; 0 for all.
        area: The places that it suits. `detect` widens it for frames that have more.
        spare: A round of `detect` is the last if this share of it goes to guesses under this fit,
            away from all instances. It has then got past any look-alikes, to the clutter.
    """

    stages: tuple[Stage, ...]
    places: int = 0
    whitened: bool = False
    leaders: int = 1
    rounds: int = 0
    area: int | None = None
    spare: tuple[float, float] | None = None

    def widened(self, times: float) -> "Schedule":
        """The same, with `times` as many hypotheses in all but its result; and no more places."""

        def more(count: int) -> int:
            return math.ceil(count * times)

        *early, last = self.stages
        stages = [
            replace(
                s,
                keep=s.keep and more(s.keep),
                peaks=more(s.peaks),
                around=more(s.around),
                rotations=s.rotations if s.around else more(s.rotations),
            )
            for s in early
        ]
        return replace(self, stages=(*stages, last), places=min(self.places, more(self.places)))


_QUICK = (
    Stage(0, 3, keep=1, evidence=False, tails=False, rotations=6),
    Stage(-1, 2, keep=1, boost=1.1),
)
_QUICK_FLAT = (replace(_QUICK[0], keep=2), _QUICK[1])
_CLOSE = (
    Stage(0, 3, keep=2, evidence=False, tails=False, rotations=8, around=1, restarts=True),
    Stage(-1, 4, keep=1),
)
_THOROUGH = (  # First where the part is, then at what angles.
    Stage(0, keep=8, per_place=1, peaks=128),
    Stage(0, keep=20, per_place=6, rotations=16, around=8),
    Stage(0, 3, keep=5, per_place=3, carried=0.5),
    Stage(0, 3, rotations=24, around=1, restarts=True),
    Stage(-1, keep=8, per_place=8),
    Stage(-1, 4, keep=1, boost=1.6),
)
_SCALED = (
    *_THOROUGH[:2],
    Stage(0, 4),
    Stage(0, keep=4, per_place=2, carried=0.5),
    Stage(0, 4, rotations=10, around=1, restarts=True),
    Stage(-1, keep=4, per_place=4),
    Stage(-1, 3),
    Stage(-1, keep=2),
    Stage(-1, 3, keep=1),
)
_BOXED = (
    Stage(0, keep=48, per_place=48, rotations=192),
    Stage(0, 4),
    Stage(0, keep=16, per_place=16),
    Stage(0, 4, restarts=True),
    Stage(-1, keep=8, per_place=8),
    Stage(-1, 3),
    Stage(-1, keep=2),
    Stage(-1, 3, keep=1),
)
_INSTANCES = (
    Stage(0, keep=12, per_place=1, peaks=192),
    Stage(0, keep=64, per_place=6, rotations=16, around=12),
    Stage(0, 5),
    Stage(-1, keep=16, per_place=2),
    Stage(-1, 3, keep=8, per_place=1),
    Stage(-1, 3, keep=8),
)
# Given a mesh, refining against it takes the place of the last steps, and decides among more.
_MESHED = (
    Stage(0, keep=10, per_place=1, peaks=128),
    Stage(0, keep=24, per_place=6, rotations=16, around=10),
    Stage(0, 4),
    Stage(0, keep=8, per_place=3, carried=0.5),
    Stage(0, 4, rotations=8, around=2, restarts=True),
    Stage(-1, keep=8, per_place=4),
    Stage(-1, 3),
)
_MESHED_BOXED = (*_BOXED[:5], _MESHED[-1])
_MESHED_INSTANCES = (*_INSTANCES[:4], _MESHED[-1])
_SPUN = (Stage(-1, keep=4, per_place=4), Stage(-1, 3))
_GIVEN = (Stage(0, 6), Stage(-1, 4))
_FOLLOWED = (Stage(0, 2), Stage(-1, 2))
_GRID = (Stage(0, 8, nodes=True), Stage(-1, 8, keep=1))


@dataclass(frozen=True)
class Tuning(Record, kind="tuning"):
    """All the constants, and the schedules.

    Attributes:
        quick: What every frame gets first.
        quick_flat: The same without depth, where a mirrored tilt may look alike until the end.
        close: For a frame whose place is clear, but not its angles.
        thorough: For the other frames that `quick` leaves in doubt.
        scaled: The same where the size is unknown too, which takes more steps.
        boxed: For a frame with a box.
        instances: One round of `detect`.
        grid: The paper's search.
        meshed, meshed_boxed, meshed_instances: For `scaled`, `boxed` and `instances`, given a mesh.
        given: For a rough pose.
        spun: Chooses among the turns of a part that is nearly a body of revolution.
        followed, meshed_followed: For the pose that a tracker expects; and given a mesh without
            `Shape.looks`.
        outlined: The same by the mesh alone.
    """

    proposing: Proposing = field(default_factory=Proposing)
    refining: Refining = field(default_factory=Refining)
    fitting: Fitting = field(default_factory=Fitting)
    synthesis: Synthesis = field(default_factory=Synthesis)
    ranking: Ranking = field(default_factory=Ranking)
    confidence: Confidence = field(default_factory=Confidence)
    quick: Schedule = Schedule(_QUICK, places=16)
    quick_flat: Schedule = Schedule(_QUICK_FLAT, places=16)
    close: Schedule = Schedule(_CLOSE)
    thorough: Schedule = Schedule(_THOROUGH, places=4096, whitened=True)
    scaled: Schedule = Schedule(_SCALED, places=4096, whitened=True)
    boxed: Schedule = Schedule(_BOXED, places=512, whitened=True)
    instances: Schedule = Schedule(_INSTANCES, places=4096, whitened=True)
    grid: Schedule = Schedule(_GRID)
    meshed: Schedule = Schedule(_MESHED, places=4096, whitened=True)
    meshed_boxed: Schedule = Schedule(_MESHED_BOXED, places=512, whitened=True)
    meshed_instances: Schedule = Schedule(_MESHED_INSTANCES, places=4096, whitened=True, leaders=6)
    given: Schedule = Schedule(_GIVEN, leaders=0)
    spun: Schedule = Schedule(_SPUN)
    followed: Schedule = Schedule(_FOLLOWED)
    meshed_followed: Schedule = Schedule(_FOLLOWED[1:], leaders=0, rounds=2)
    outlined: Schedule = Schedule((), leaders=0, rounds=2)
