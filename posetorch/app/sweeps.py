"""Sweeps: each job leaves a folder with its status, so that it can be resumed."""

import json
import re
import shutil
import traceback
from pathlib import Path
from typing import Any

from filelock import FileLock
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from posetorch.app import cache, console, data, models, provenance, report, results, tracking
from posetorch.core.errors import InputError
from posetorch.io.atomic import staged_folder, write_text

_BOOKKEEPING = ("command", "out", "resume", "experiment", "logger", "note", "published")


def _job_name(cfg: DictConfig, options: dict[str, str]) -> str:
    """A folder name that is the same whenever the job's settings are."""
    settings = {k: v for k, v in data.plain(cfg).items() if k not in _BOOKKEEPING}
    words = [f"{k.split('.')[-1]}={Path(v).name}" for k, v in options.items()]
    readable = re.sub(r"[^A-Za-z0-9_=.-]+", "_", "_".join(words))[:80]
    return f"{readable}_{provenance.digest(settings)[:8]}"


def _status(folder: Path) -> dict[str, Any]:
    file = folder / "status.json"
    return json.loads(file.read_bytes()) if file.exists() else {}


def jobs_in(out: Path) -> list[tuple[Path, dict[str, Any]]]:
    """Each job's folder and status, in the order of their launch."""
    folders = [f.parent for f in out.glob("*/status.json") if f.parent.name[0] != "."]
    return sorted(((f, _status(f)) for f in folders), key=lambda j: (j[1]["job"], j[0]))


def config_of(folder: Path) -> DictConfig:
    """The config that a job ran with. It was resolved then, so its text stays text."""
    text = (folder / "config.yaml").read_text("utf-8")
    return DictConfig(_literal(OmegaConf.to_container(OmegaConf.create(text))))


def _literal(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    return value.replace("${", r"\${") if isinstance(value, str) else value


def check_unchanged(out: Path) -> None:
    """Raise if a finished job of the sweep in `out` would not get the same files again."""
    checked = []
    for folder, status in jobs_in(out):
        before = status.get("inputs", {})
        if status["status"] != "done" or before in checked:
            continue
        now = provenance.fingerprints(config_of(folder))
        if changed := [path for path in now if now[path] != before.get(path)]:
            raise InputError(
                f"resume: {changed[0]} has changed since the jobs in {out} ran, so their"
                " results would not compare with new ones; choose a new out"
            )
        checked.append(before)


def run_job(cfg: DictConfig) -> None:
    """Run one job, unless it has succeeded before. A failure is recorded, not raised."""
    typed = models.typed_options().items()
    options = {k: v.strip("'") for k, v in typed if k.split(".")[0] not in _BOOKKEEPING}
    folder, shared = Path(cfg.out, _job_name(cfg, options)), Path(cfg.out, cache.FOLDER)
    with FileLock(shared / f"{folder.name}.lock"):
        if _status(folder).get("status") == "done":
            console.say(f"{folder.name}: done before")
            return
        status = {"job": HydraConfig.get().job.num, "options": options}
        _attempt(cfg, folder, shared, status)


def _attempt(cfg: DictConfig, folder: Path, shared: Path, status: dict[str, Any]) -> None:
    def record(**outcome: Any) -> str:
        return json.dumps(status | outcome, indent=2) + "\n"

    def record_failure(error: str, details: str = "") -> None:
        write_text(folder / "config.yaml", results.config_text(cfg))
        text = record(status="failed", error=error, traceback=details)
        write_text(folder / "status.json", text)

    record_failure("the job was stopped before it finished")  # In case it is.
    try:
        if cfg.trainer.devices != 1 or cfg.trainer.num_nodes != 1:
            raise InputError("trainer: a sweep's jobs use one device; use a launcher")
        inputs = provenance.fingerprints(cfg)
        result = results.run_evaluation(cfg, cache=shared, inputs=inputs)
        section = report.describe(result)
        shutil.rmtree(folder)
        with staged_folder(folder) as draft:
            result.write(draft)
            report.write_report(draft / "report.html", [section], cfg.note)
            write_text(draft / "status.json", record(status="done", error="", inputs=inputs))
    except Exception as error:
        cause = str(error) if isinstance(error, InputError) else repr(error)
        record_failure(cause, traceback.format_exc())
        console.say(f"{folder.name}: failed: {cause}")
        tracking.log_run(cfg, folder, None, None)
    else:
        console.say(f"{folder.name}: {console.headline(result.metrics)}")
        tracking.log_run(cfg, folder, result, section)
