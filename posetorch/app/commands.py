"""The commands, each a function of the composed config."""

from importlib.resources import files
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from posetorch.app import console, data, guards, models, results
from posetorch.app.console import say
from posetorch.core.errors import InputError
from posetorch.data.views import Views
from posetorch.datasets.folders import read_views
from posetorch.io.atomic import staged_folder
from posetorch.io.images import list_images

# The commands that each option has an effect on. Others have one everywhere.
_APPLIES_TO = {
    "weights": ("predict", "eval"),
    "classes": ("predict", "eval"),
    "input": ("predict",),
    "split": ("eval",),
    "resume": ("eval",),
    "experiment": ("eval",),
    "logger": ("eval", "demo"),
    "trainer": ("fit", "eval"),
    "mesh": ("render",),
    "depth": ("fit", "eval"),
    "model": ("fit", "eval", "predict"),
    "channels": ("fit", "eval"),
    "data": ("fit", "eval", "predict", "render"),
}


def fit(cfg: DictConfig) -> None:
    """Fit on the train rows and save the model."""
    device, model = models.pick_device(cfg.device), models.new_model(cfg)
    train, out = data.Data(cfg, device).train(model), Path(cfg.out)
    guards.check_file(out, train.files, "a saved model", b'"format":"posetorch"')
    from posetorch.app.training import Session

    session = Session(model, cfg, device)
    seconds = session.fit(train)
    if session.leads:
        model.save(out)
        row = [type(model).__name__, len(train), seconds, device.type, str(out)]
        console.print_table(["model", "views", "seconds", "device", "saved as"], [row])


def _input_views(cfg: DictConfig) -> Views:
    source = Path(cfg.input).expanduser()
    if source.suffix.lower() == ".csv" or (source / "poses.csv").is_file():
        return read_views(source, depth_scale=cfg.data.depth_scale)
    if not source.exists():
        raise InputError(f"input: {source}: no such file or folder")
    images = list_images(source) if source.is_dir() else [source]
    if not images:
        raise InputError(f"input: {source} has no images and no poses.csv")
    return Views(images, names=[file.name for file in images])


def predict(cfg: DictConfig) -> None:
    """Write the pose in each input image."""
    if cfg.weights is None or cfg.input is None:
        raise InputError("predict needs weights=MODEL and input=IMAGE_OR_FOLDER")
    if cfg.data.path is not None:
        raise InputError("data.path: applies to fit and eval; predict takes input=")
    model = models.saved_model(cfg).to(models.pick_device(cfg.device))
    views, out = _input_views(cfg), Path(cfg.out)
    inputs = [Path(cfg.weights), Path(cfg.input), Path(cfg.input, "poses.csv")]
    guards.check_file(out, inputs + views.files, "predictions", b",score,found\n")
    poses = model.predict(views, camera=cfg.camera).to("cpu")
    results.write_predictions(out, views.names, poses)
    first = {n: v.tolist() for n, v in poses[:10].replace(matrix=None).columns.items()}
    rows = list(zip(views.names, *first.values(), strict=False))
    console.print_table(["image", *first], rows)
    found = int(poses.column("found").sum())
    say(f"Found the part in {found} of {len(views)} images. Wrote {out}")


def _publish(out: Path, first: results.Result, **more: results.Result) -> None:
    """Write the folder of one evaluation, with `more` in subfolders, and print it."""
    from posetorch.app import report, tracking

    every = [first, *more.values()]
    sections = [report.describe(result) for result in every]
    with staged_folder(out) as draft:
        first.write(draft)
        for name, result in more.items():
            result.write(draft / name)
        report.write_report(draft / "report.html", sections, first.cfg.note)
        report.write_charts(draft / "figures", sections[0])
    tracking.log_run(first.cfg, out, first, sections[0])
    tracking.say_how_to_sync(out)
    for result in every:
        say(f"\n{result.title}\n{console.headline(result.metrics)}")
        console.print_table(console.ERROR_HEADER, console.error_rows(result.metrics))
    say(f"Report: {out / 'report.html'}")


def evaluate(cfg: DictConfig) -> None:
    """Fit a model or load one, score it, and write a report."""
    result = results.run_evaluation(cfg)
    if result.leads:
        _publish(Path(cfg.out), result)


def demo(cfg: DictConfig) -> None:
    """Evaluate the bilinear model on the axle, and the localiser on a small part."""
    second = cfg.copy()
    second.model = OmegaConf.create(
        files("posetorch.conf").joinpath("model/localizer.yaml").read_text()
    )
    second.data.builtin, second.data.options = (
        "part",
        {"name": "b", "train_side": 10, "test_side": 8},
    )
    cfg.data.builtin = "axle"
    _publish(Path(cfg.out), results.run_evaluation(cfg), localizer=results.run_evaluation(second))


def render(cfg: DictConfig) -> None:
    """Write views of a mesh."""
    cfg.data.mesh = cfg.mesh or cfg.data.mesh
    if cfg.data.mesh is None:
        raise InputError("render needs mesh=FILE")
    views = data.Data(cfg, models.pick_device(cfg.device)).rendered()
    views.write(cfg.out)
    say(f"Wrote {len(views)} views to {cfg.out}")


def run(cfg: DictConfig) -> None:
    """Run the command that `cfg` names, or one job of a sweep."""
    for key in models.typed_options():
        commands = _APPLIES_TO.get(key.split(".")[0], (cfg.command,))
        if cfg.command not in commands:
            raise InputError(f"{key}: applies to {' and '.join(commands)}")
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        from posetorch.app.sweeps import run_job

        run_job(cfg)
    elif cfg.resume:
        raise InputError("resume: applies to a sweep (-m)")
    else:
        {"demo": demo, "fit": fit, "predict": predict, "eval": evaluate, "render": render}[
            cfg.command
        ](cfg)
