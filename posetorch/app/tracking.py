"""Logging a run to Weights & Biases, which happens only with `logger=wandb`."""

import io
import os
import shlex
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from PIL import Image

from posetorch.app import console, data, predictions, provenance
from posetorch.app.report import Section
from posetorch.app.results import Result

_TIMEOUT = 30.0
_FIRST_ADDRESS = "https://api.wandb.ai"  # Logins stored under it still serve the hosted W&B.


def _can_log_in(settings: Any) -> bool:
    """Whether W&B has a key, so that going online will not prompt for one."""
    import wandb
    from requests.utils import get_netrc_auth

    hosted = settings.base_url == wandb.Settings().base_url
    servers = [settings.base_url, *[_FIRST_ADDRESS] * hosted]
    return bool(settings.api_key or any(map(get_netrc_auth, servers)))


def choose_mode() -> str:
    """The mode in the user's own W&B settings, unless going online would need a login."""
    import wandb

    settings = wandb.setup().settings
    return "offline" if settings.mode == "online" and not _can_log_in(settings) else settings.mode


def _start(cfg: DictConfig, folder: Path, mode: Any) -> Any:
    import wandb

    try:
        return wandb.init(
            project=cfg.logger.project,
            entity=cfg.logger.entity,
            group=cfg.logger.group or Path(cfg.out).resolve().name,
            tags=list(cfg.logger.tags),
            name=folder.resolve().name,
            job_type=cfg.command,
            config=data.plain(cfg) | provenance.software(),
            dir=folder,
            mode=mode,
            settings=wandb.Settings(silent=True, console="off", init_timeout=_TIMEOUT),
        )
    except wandb.Error as error:
        if mode == "offline":
            raise
        console.say(f"W&B could not be reached ({error}), so the run is kept offline.")
        return _start(cfg, folder, "offline")


def _contents(result: Result, section: Section) -> dict[str, Any]:
    import wandb

    def image(png: bytes) -> Any:
        return wandb.Image(Image.open(io.BytesIO(png)))

    pictures = {case.row: image(case.picture) for case in section.cases}
    columns: dict[str, Any] = {
        "image": result.test.names,
        "picture": [pictures.get(row) for row in range(len(result.test))],
    }
    for prefix, poses in (("", result.poses), ("true_", result.test.poses)):
        columns |= {prefix + name: cells for name, cells in predictions.flat(poses).items()}
    rows: list[Any] = [list(row) for row in zip(*columns.values(), strict=True)]
    rows.sort(key=lambda row: row[1] is None)  # The pictured worst cases come first.
    plots = {f"plots/{caption}": image(png) for caption, png in section.figures.items()}
    most, tables = wandb.Table.MAX_ARTIFACT_ROWS, {}
    for index, start in enumerate(range(0, len(rows), most), 1):
        name = "predictions" if index == 1 else f"predictions_{index}"
        tables[name] = wandb.Table(columns=list(columns), data=rows[start : start + most])
    return result.metrics | plots | tables


def _log(cfg: DictConfig, folder: Path, result: Result | None, section: Section | None) -> None:
    if (mode := choose_mode()) == "disabled":
        return
    run, exit_code = _start(cfg, folder, mode), 1
    try:
        if result is not None and section is not None:
            for epoch in result.history:
                run.log({f"learn/{name}": value for name, value in epoch.items()})
            run.log(_contents(result, section))
            weights = cfg.weights or folder / "model.safetensors"
            run.log_artifact(str(weights), f"model-{run.id}", "model")
            exit_code = 0
    finally:
        run.finish(exit_code=exit_code)


def log_run(cfg: DictConfig, folder: Path, result: Result | None, section: Section | None) -> None:
    """Record the evaluation in `folder` as one W&B run; without a result, as failed.

    The results are on disk by now, so an error of W&B's is printed and stops nothing.
    """
    if cfg.logger.name != "wandb":
        return
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        _log(cfg, folder, result, section)
    except Exception as error:
        console.say(f"W&B failed to record {folder}, whose results are kept: {error!r}")


def say_how_to_sync(out: Path) -> None:
    """Print the one command that uploads the offline runs of an evaluation or a sweep."""
    for runs in ("wandb/offline-run-*", "*/wandb/offline-run-*"):
        if any(out.glob(runs)):
            command = f"wandb sync {shlex.quote(str(out.absolute()))}/{runs}"
            console.say(f"W&B recorded offline. To upload: {command}")
