"""What a sweep leaves when its jobs are done: tables, figures and a report."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from omegaconf import DictConfig

from posetorch.app import cache, console, exports, plots, pooling, report, sweeps, tracking
from posetorch.app.pooling import Row
from posetorch.app.usage import PATH_OPTIONS
from posetorch.core.errors import InputError
from posetorch.io.tables import write_table

_RATES = ("fail_percent", "found_percent")


@dataclass
class Sweep:
    """A row for each job, with its values of the `swept` options and its `metrics`."""

    cfg: DictConfig
    swept: list[str]
    metrics: list[str]
    rows: list[dict[str, Any]]

    @classmethod
    def read(cls, out: Path) -> "Sweep":
        """The jobs in `out`. The config is the first one's."""
        if not (jobs := sweeps.jobs_in(out)):
            raise InputError(f"{out}: the sweep has no jobs")
        options = [status["options"] for _, status in jobs]
        keys = list(dict.fromkeys(key for given in options for key in given))
        swept = [key for key in keys if len({given.get(key) for given in options}) > 1] or keys
        cfg, metrics, rows = sweeps.config_of(jobs[0][0]), dict[str, Any](), []
        for folder, status in jobs:
            row = {key: status["options"].get(key, "") for key in swept}
            row |= {"status": status["status"], "error": status["error"]}
            if status["status"] == "done":
                figures = json.loads((folder / "metrics.json").read_bytes())
                row, metrics = row | figures, metrics | figures
            for entry in cfg.published:
                if all(status["options"].get(k) == str(v) for k, v in entry.when.items()):
                    row |= {f"published_{k}": v for k, v in entry.figures.items()}
            rows.append(row | {"folder": folder.name})
        return cls(cfg, swept, list(metrics), rows)

    @property
    def settings(self) -> list[str]:
        """The swept options that are neither seeds nor data sets."""
        return [o for o in self.swept if o not in pooling.DATA_SETS and not pooling.is_seed(o)]

    def errors(self, *kinds: str) -> list[str]:
        """The metrics of the errors that say most, such as each one's "mean"."""
        names = [name for name in console.error_names(self.metrics) if name != "rotation"]
        return [f"{name}_{kind}" for kind in kinds for name in names]

    def pooled(self, by: Sequence[str]) -> list[dict[str, Any]]:
        """A row for each combination of the options `by`."""
        return pooling.pooled(self.rows, self.swept, by, self.metrics)

    def readable(self) -> "Sweep":
        """A copy whose paths have lost the folders that they share."""
        rows = [dict(row) for row in self.rows]
        for option in PATH_OPTIONS.intersection(self.swept):
            paths = {r[option]: Path(r[option]).absolute() for r in rows if r[option]}
            shared = os.path.commonpath([path.parent for path in paths.values()])
            for row in (row for row in rows if row[option]):
                row[option] = paths[row[option]].relative_to(shared).as_posix()
        return Sweep(self.cfg, self.swept, self.metrics, rows)

    def spread(self, by: Sequence[str]) -> str:
        """What the intervals of `pooled(by)` are taken over; nothing if there are none."""
        rest = [o for o in self.swept if o not in by and len(pooling.grouped(self.rows, [o])) > 1]
        seeds, sets = (
            len(pooling.grouped(self.rows, options))
            for options in ([*filter(pooling.is_seed, rest)], [*set(rest) & {*pooling.DATA_SETS}])
        )
        start = f"means and {pooling.CONFIDENCE:.0%} confidence intervals over"
        if sets > 1:
            return f"{start} {sets} data sets" + f", each a mean of {seeds} seeds" * (seeds > 1)
        return f"{start} {seeds} seeds" * (seeds > 1)


def _write_rows(path: Path, rows: Sequence[Row]) -> None:
    columns = dict.fromkeys(name for row in rows for name in row)
    write_table(path, {name: [row.get(name) for row in rows] for name in columns})


def _with_interval(row: Row, name: str) -> str:
    ends = [row.get(f"{name}_ci_{end}") for end in ("low", "high")]
    interval = "" if None in ends else " [{}, {}]".format(*map(console.cell, ends))
    return console.cell(row.get(name)) + interval


def _charts(sweep: Sweep) -> dict[str, Figure]:
    """The pooled figures against each setting, and each data set's own."""
    metrics = [*_RATES, *sweep.errors("mean", "median"), "fit_seconds", "seconds_per_image"]
    sets = [option for option in sweep.swept if option in pooling.DATA_SETS]
    varied = [o for o in (*sweep.settings, *sets) if len(pooling.grouped(sweep.rows, [o])) > 1]
    charts = {}
    for option in varied:
        others = [other for other in sweep.settings if other != option]
        spread = sweep.spread([option, *others])
        charts[f"Against {option}" + f": {spread}" * bool(spread)] = plots.against_option(
            sweep.pooled([option, *others]), option, others, metrics, joined=option not in sets
        )
    return charts


def _pooled_section(sweep: Sweep, title: str) -> report.Section:
    rows, failed = sweep.pooled(sweep.settings), sum(r["status"] != "done" for r in sweep.rows)
    names = [*sweep.settings, "jobs", *["failed_jobs"] * bool(failed)]
    figures = [*_RATES, *sweep.errors("mean", "median")]
    spread = sweep.spread(sweep.settings)
    sentences = [
        f"{len(sweep.rows)} jobs, {failed} failed.",
        f"The figures are {spread}." * bool(spread),
        "Errors are over the images in which a pose was found, so read them with the failures.",
    ]
    if snapped := [r for r in sweep.rows if any(n.endswith(console.GRID_FLOOR) for n in r)]:
        sentences.append(
            f"In {len(snapped)} jobs every estimate of an angle is a training view's own, so"
            " its error cannot fall below what the grid's spacing allows; their reports give that."
        )
    return report.Section(
        title,
        " ".join(filter(None, sentences)),
        [*names, *map(console.metric_label, figures)],
        [[*(row[n] for n in names), *(_with_interval(row, n) for n in figures)] for row in rows],
        charts=_charts(sweep),
    )


def _jobs_section(sweep: Sweep) -> report.Section:
    columns = dict.fromkeys(name for row in sweep.rows for name in row)
    published = [name for name in columns if name.startswith("published_")]
    beside = [name for n in published for name in (n.removeprefix("published_"), n)]
    failed = any(row["status"] != "done" for row in sweep.rows)
    figures = list(dict.fromkeys([*_RATES, *(beside or sweep.errors("mean")), *["error"] * failed]))
    return report.Section(
        "Each job",
        "",
        [*sweep.swept, *map(console.metric_label, figures)],
        [[row.get(name) for name in (*sweep.swept, *figures)] for row in sweep.rows],
        links=[f"{r['folder']}/report.html" * (r["status"] == "done") for r in sweep.rows],
    )


def conclude(out: Path) -> None:
    """Write and print the summary of the sweep in `out`. Raise if a job failed."""
    shutil.rmtree(out / cache.FOLDER, ignore_errors=True)
    sweep = Sweep.read(out)
    _write_rows(out / "summary.csv", sweep.rows)
    _write_rows(out / "pooled.csv", sweep.pooled(sweep.settings))
    shown = sweep.readable()
    pooled, jobs = _pooled_section(shown, f"Sweep {out.resolve().name}"), _jobs_section(shown)
    for name, section in (("pooled", pooled), ("summary", jobs)):
        exports.write_tables(out / name, section.header, section.rows)
    report.write_report(out / "report.html", [pooled, jobs], sweep.cfg.note)
    report.write_charts(out / "figures", pooled)
    for section in (jobs, *[pooled] * (len(pooled.rows) < len(jobs.rows))):
        console.print_table([name.replace(" ", "\n") for name in section.header], section.rows)
    console.say(pooled.summary + (f"\n\n{sweep.cfg.note}\n" if sweep.cfg.note else ""))
    tracking.say_how_to_sync(out)
    console.say(f"Report: {out / 'report.html'}")
    if failures := [row for row in sweep.rows if row["status"] != "done"]:
        raise InputError(
            f"{len(failures)} of {len(sweep.rows)} jobs failed, the first with:"
            f" {failures[0]['error']}. resume=true runs them again"
        )
