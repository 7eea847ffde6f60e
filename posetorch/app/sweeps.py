"""Sweeps: each job leaves a folder with its status, and the summary is read from them."""

import json
import re
import shutil
import traceback
from pathlib import Path
from typing import Any

from filelock import FileLock
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from posetorch.app import cache, console, data, models, plots, provenance, report, results, tracking
from posetorch.core.errors import InputError
from posetorch.io.atomic import staged_folder, write_text
from posetorch.io.tables import write_table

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


def _read_jobs(out: Path) -> tuple[list[str], list[dict[str, Any]], Any]:
    """The swept options, a row for each job, and the first job's config."""
    jobs = jobs_in(out)
    if not jobs:
        raise InputError(f"{out}: the sweep has no jobs")
    options = [status["options"] for _, status in jobs]
    keys = dict.fromkeys(key for given in options for key in given)
    swept = [key for key in keys if len({given.get(key) for given in options}) > 1]
    cfg = OmegaConf.to_container(OmegaConf.load(jobs[0][0] / "config.yaml"))
    assert isinstance(cfg, dict)
    rows = []
    for folder, status in jobs:
        row = {key: status["options"].get(key, "") for key in swept or keys}
        row |= {"status": status["status"], "error": status["error"]}
        if status["status"] == "done":
            row |= json.loads((folder / "metrics.json").read_bytes())
        for entry in cfg["published"]:
            if all(status["options"].get(k) == str(v) for k, v in entry["when"].items()):
                row |= {f"published_{k}": v for k, v in entry["figures"].items()}
        rows.append(row | {"folder": folder.name})
    return swept or list(keys), rows, cfg


def conclude(out: Path) -> None:
    """Write and print the summary of the sweep in `out`. Raise if a job failed."""
    shutil.rmtree(out / cache.FOLDER, ignore_errors=True)
    swept, rows, cfg = _read_jobs(out)
    columns = dict.fromkeys(name for row in rows for name in row)
    write_table(out / "summary.csv", {n: [row.get(n) for row in rows] for n in columns})

    errors = [name for name in console.error_names(columns) if name != "rotation"]
    means = [f"{name}_mean" for name in errors]
    published = [n for n in columns if n.startswith("published_")]
    beside = [name for n in published for name in (n.removeprefix("published_"), n)]
    rates = ["found_percent", "fail_percent"]
    failures = [row for row in rows if row["status"] != "done"]
    shown = [*swept, *rates, *(beside or means), *["error"] * bool(failures)]
    header = list(dict.fromkeys(shown))
    table = [[row.get(name) for name in header] for row in rows]

    charted = [*rates, *means, *(f"{name}_median" for name in errors)]
    charted += ["fit_seconds", "seconds_per_image"]
    varied = [key for key in swept if key.split(".")[-1] != "seed"] or swept
    figures = {
        f"Against {key} (bars span the seeds)": plots.against_option(
            rows, key, [other for other in varied if other != key], charted
        )
        for key in varied
    }
    links = [f"{r['folder']}/report.html" * (r["status"] == "done") for r in rows]
    summary = f"{len(rows)} jobs, {len(failures)} failed. Errors are over found poses."
    title = f"Sweep {out.resolve().name}"
    section = report.Section(title, summary, header, table, figures, links=links)
    report.write_report(out / "report.html", [section], cfg["note"])
    console.print_table([name.replace("_", "\n") for name in header], table)
    console.say(f"{cfg['note']}\n" if cfg["note"] else "")
    tracking.say_how_to_sync(out)
    console.say(f"Report: {out / 'report.html'}")
    if failures:
        raise InputError(
            f"{len(failures)} of {len(rows)} jobs failed, the first with:"
            f" {failures[0]['error']}. resume=true runs them again"
        )
