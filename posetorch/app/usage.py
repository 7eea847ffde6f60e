"""The commands, the options that each takes, and what `--help` says of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Command:
    """Where a command writes by default, and its help."""

    out: str
    help: str

    @property
    def writes_folder(self) -> bool:
        """Whether `out` is a folder rather than a file."""
        return "." not in self.out


PATH_OPTIONS = frozenset(
    "out weights input overlays mesh camera camera_to_robot root learn.checkpoints"  # noqa: SIM905
    " data.path data.pattern data.mesh data.image data.mask".split()
)
# What may be changed in a model that is already fitted.
SEARCH_OPTIONS = ("model.scales", "model.rolls", "model.min_score")

_LOCATING = ("predict", "detect", "track")
# The commands that each option has an effect on. Others have one everywhere.
APPLIES_TO = {
    "weights": (*_LOCATING, "eval", "bop"),
    "classes": (*_LOCATING, "eval", "bop"),
    "input": _LOCATING,
    "overlays": _LOCATING,
    "camera_to_robot": _LOCATING,
    "camera": (*_LOCATING, "fit", "eval", "render"),
    "counts": ("detect",),
    "overlap": ("detect",),
    "split": ("eval", "bop"),
    "bop": ("bop",),
    "resume": ("eval",),
    "experiment": ("eval",),
    "logger": ("eval", "demo"),
    "trainer": ("fit", "eval"),
    "learn": ("fit", "eval"),
    "mesh": ("render",),
    "depth": ("fit", "eval", "bop"),
    "model": (*_LOCATING, "fit", "eval", "bop"),
    "channels": ("fit", "eval", "bop"),
    "data": ("fit", "eval", "render", "bop"),
    "data.depth_scale": (*_LOCATING, "fit", "eval"),
    "data.exif": (*_LOCATING, "fit", "eval"),
    **dict.fromkeys(("data.image", "data.mask", "data.box", "data.origin"), ("fit",)),
    "data.inverted": ("fit",),
}

OVERVIEW = """\
posetorch: learn a part from its CAD file, one picture or labelled views, and give its pose.

  posetorch demo
  posetorch fit     data.mesh=part.stl camera=camera.json out=part.safetensors
  posetorch predict weights=part.safetensors input=photos out=predictions.csv
  posetorch detect  weights=part.safetensors input=photos out=found.csv overlays=drawn
  posetorch track   weights=part.safetensors input=film.mp4 camera=camera.json
  posetorch eval    data.path=duck out=run
  posetorch bop     data.path=lmo out=run
  posetorch render  mesh=part.ply out=views

Options are Hydra overrides. `posetorch COMMAND --help` lists a command's own, and
`posetorch COMMAND --cfg job` prints every option with its value."""

_VIEWS = """\
  data.units=mm|cm|m|in    The mesh file's unit; by default its format's own.
  data.up=z                The mesh's axis that points up.
  data.pitch=[0,90]        With data.yaw: the sides from which the part is seen, in degrees."""

_MODELS = """\
  model=NAME               bilinear, asymmetric, localizer, grasp; the papers' bilinear_paper,
                           localizer_paper, grasp_paper; the peers kernel_ridge, nearest_view,
                           linemod.
  model.X=VALUE            The constructor's argument X.
  channels=NAME            gray, color, gray_depth, color_depth, color_learned, ...
  learn.epochs=6           How long to train a channel that has weights.
  learn.checkpoints=FOLDER Save each epoch there. The same command then goes on from the last.
  device=auto|cpu|cuda"""

_INPUTS = """\
  weights=FILE             A saved model; several with commas between; or a folder of them.
  input=PATH               An image, a folder of images, a folder with rgb/ and depth/, a
                           folder of views, a BOP scene, or a video.
  out=FILE                 The CSV file to write.
  camera=FILE              Intrinsics, for metric poses. By default the folder's camera.json.
  camera_to_robot=FILE     A 4 x 4 matrix in mm. Adds each pose in the robot's frame.
  overlays=PATH            A new folder or video, for the images with their poses drawn.
  data.depth_scale=0.1     Millimetres per unit of the depth files.
  model.scales=[0.5,2]     With model.rolls and model.min_score: change the saved search.
  device=auto|cpu|cuda"""

COMMANDS = {
    "demo": Command(
        "runs/demo-{now}",
        """\
posetorch demo: fit and score two models on built-in parts, find several parts in clutter,
track one through a film, and leave a report with pictures.

  out=FOLDER               New or empty.
  device=auto|cpu|cuda""",
    ),
    "fit": Command(
        "model.safetensors",
        f"""\
posetorch fit: learn a part, and save the model.

  posetorch fit data.mesh=part.stl camera=camera.json out=part.safetensors
  posetorch fit data.image=template.png out=part.safetensors
  posetorch fit data.path=duck out=duck.safetensors

  data.mesh=FILE           A CAD file. With camera=FILE the model gives metric poses.
  data.distance=[400,900]  Optional: the distances to search, in mm.
{_VIEWS}
  data.image=FILE          One picture of a flat part.
  data.box=[x,y,w,h]       The part's box in it; or data.mask=FILE.
  data.origin=[x,y]        The pixel whose place is reported; by default the centre.
  data.inverted=true       Also find it with dark and light swapped.
  data.path=FOLDER         Labelled views, listed in its poses.csv.
{_MODELS}""",
    ),
    "predict": Command(
        "predictions.csv",
        f"""\
posetorch predict: write the part's pose in each image, a row for each.

  posetorch predict weights=part.safetensors input=photos out=predictions.csv

{_INPUTS}""",
    ),
    "detect": Command(
        "detections.csv",
        f"""\
posetorch detect: find every instance of one part or of several, and write a row for each.

  posetorch detect weights=parts input=photos out=found.csv overlays=drawn

{_INPUTS}
  counts=3                 The most instances of a part in an image; or '{{nut:3,bolt:1}}'.
  overlap=0.5              How much of an instance may be shared with a better one.""",
    ),
    "track": Command(
        "track.csv",
        f"""\
posetorch track: follow parts through a film, and write a row for each frame and instance.

  posetorch track weights=part.safetensors input=film.mp4 camera=camera.json overlays=drawn.mp4

{_INPUTS}""",
    ),
    "eval": Command(
        "runs/eval-{now}",
        f"""\
posetorch eval: fit a model or load one, score it on labelled views, and write a report.

  posetorch eval data.path=duck out=run
  posetorch eval -m model=bilinear_paper model.K=32,128 seed=0,1,2 out=sweep

  data.path=FOLDER         Labelled views, or a folder of such. Without it, a built-in part.
  data.mesh=FILE           Learn from this CAD file instead of the train rows.
  weights=FILE             Score a saved model.
  split=test|val           The rows to score.
{_MODELS}
  logger=wandb             Record each run with Weights & Biases.
  -m                       Sweep every option that lists values, and pool the results.
  experiment=NAME          A prepared sweep, such as table1.
  resume=true              Run only the jobs of a sweep that have not succeeded.
  hydra/launcher=joblib    Or submitit_slurm: run a sweep's jobs side by side.""",
    ),
    "bop": Command(
        "runs/bop-{now}",
        """\
posetorch bop: teach every object of a BOP data set, run its targets, and write the toolkit's
results file, the recalls and a report.

  posetorch bop data.path=lmo data.pitch=[0,90] model.rolls=[-50,50] out=run

  data.path=FOLDER         The data set, one of its splits, or one scene.
  split=test               Which split of a data set.
  data.object=[1,5]        Only these objects.
  data.distance=[400,900]  Optional: the distances to search, in mm.
  data.pitch=[0,90]        With data.yaw: the sides from which objects are seen; z is up.
  depth=none               Search in colour alone.
  model.X=VALUE            The localiser's argument X.
  weights=FOLDER           The models of an earlier run, instead of teaching.
  hydra/launcher=joblib    Or submitit_slurm: share the work among bop.jobs=8 jobs.
  device=auto|cpu|cuda""",
    ),
    "render": Command(
        "views",
        f"""\
posetorch render: write labelled views of a mesh, with depth and masks.

  posetorch render mesh=part.ply out=views

  camera=FILE              With data.distance=600, in mm: perspective views.
  data.size=128            Without a camera: the side of orthographic views.
  data.count=600           How many views.
{_VIEWS}""",
    ),
}
