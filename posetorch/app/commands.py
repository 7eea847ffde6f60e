"""The commands, each a function of the composed config."""

from pathlib import Path

from omegaconf import DictConfig

from posetorch.app import console, data, guards, models, results
from posetorch.app.console import say
from posetorch.app.usage import APPLIES_TO
from posetorch.core.errors import InputError
from posetorch.io.atomic import staged_folder


def fit(cfg: DictConfig) -> None:
    """Learn from the train rows, a mesh or a picture, and save the model."""
    device, out = models.pick_device(cfg.device), Path(cfg.out)
    source, pictured = data.Data(cfg, device), cfg.data.image is not None
    model = models.new_localizer(cfg, "data.image") if pictured else models.new_model(cfg)
    camera = source.camera_to_teach_with(model)
    train = None if pictured or camera else source.train(model)
    guards.check_file(out, train.files if train else [], "a saved model", b'"format":"posetorch"')
    if train is None:
        if cfg.trainer.devices != 1 or cfg.trainer.num_nodes != 1:
            raise InputError(
                "trainer: teaching from a picture, or at any distance, uses one device"
            )
        seconds, leads = source.teach(camera, model), True
    else:
        from posetorch.app.training import Session

        session = Session(model, cfg, device)
        seconds, leads = session.fit(train), session.leads
    if leads:
        model.save(out)
        taught = cfg.data.image or cfg.data.mesh or f"{len(train or ())} views"
        row = [type(model).__name__, taught, seconds, device.type, str(out)]
        console.print_table(["model", "from", "seconds", "device", "saved as"], [row])


def evaluate(cfg: DictConfig) -> None:
    """Fit a model or load one, score it, and write a report."""
    result, out = results.run_evaluation(cfg), Path(cfg.out)
    if not result.leads:
        return
    from posetorch.app import report, tracking

    section = report.describe(result)
    with staged_folder(out) as draft:
        result.write(draft)
        report.write_report(draft / "report.html", [section], cfg.note)
        report.write_charts(draft / "figures", section)
    tracking.log_run(cfg, out, result, section)
    report.announce(out, [section])
    tracking.say_how_to_sync(out)


def render(cfg: DictConfig) -> None:
    """Write views of a mesh."""
    cfg.data.mesh = cfg.mesh or cfg.data.mesh
    if cfg.data.mesh is None:
        raise InputError("render needs mesh=FILE")
    views = data.Data(cfg, models.pick_device(cfg.device)).rendered()
    views.write(cfg.out)
    say(f"Wrote {len(views)} views to {cfg.out}")


def check_options(cfg: DictConfig) -> None:
    """Raise if an option was typed that the command would ignore."""
    for key in models.typed_options():
        commands = APPLIES_TO.get(key) or APPLIES_TO.get(key.split(".")[0], (cfg.command,))
        if cfg.command not in commands:
            raise InputError(f"{key}: applies to {', '.join(commands)}")


def run(cfg: DictConfig) -> None:
    """Run the command that `cfg` names, or one job of a sweep or of `bop`."""
    check_options(cfg)
    if cfg.command == "bop":
        from posetorch.app.benchmark import run_job as command
    elif models.in_sweep():
        from posetorch.app.sweeps import run_job as command
    elif cfg.resume:
        raise InputError("resume: applies to a sweep (-m)")
    elif cfg.command == "demo":
        from posetorch.app.demo import demo as command
    elif cfg.command in ("predict", "detect", "track"):
        from posetorch.app.locating import locate as command
    else:
        command = {"fit": fit, "eval": evaluate, "render": render}[cfg.command]
    command(cfg)
