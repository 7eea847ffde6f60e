"""What the commands print."""

import math
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNITS = {"translation": "px", "x": "px", "y": "px", "height": "mm", "z": "mm"}
_LABELS = {
    "fail_percent": "failed (%)",
    "found_percent": "found (%)",
    "fit_seconds": "fit (s)",
    "seconds_per_image": "an image (s)",
    "loss": "loss (nats)",
}
GRID_FLOOR = "_grid_floor"  # Ends the name of the least mean error that a grid allows.
ERROR_HEADER = ("error", "mean", "median", "max", "within 5°")


def say(message: str) -> None:
    """Print one line now."""
    print(message, flush=True)


def cell(value: object) -> str:
    """A value as a table shows it."""
    if isinstance(value, float):
        return "-" if math.isnan(value) else format(value, ".3g" if abs(value) < 100 else ".0f")
    return "-" if value is None else str(value)


def with_unit(error: str) -> str:
    """An error's name and its unit."""
    return f"{error} ({_UNITS.get(error, '°')})"


def metric_label(metric: str) -> str:
    """A metric's name in words, with its unit."""
    if metric.startswith("published_"):
        return f"published {metric_label(metric.removeprefix('published_'))}"
    error, _, kind = metric.removeprefix("success_").rpartition("_")
    if kind not in ("mean", "median", "max"):
        return _LABELS.get(metric, metric)
    over = " of successes" * metric.startswith("success_")
    return f"{kind} error{over} in {with_unit(error)}"


def error_names(metrics: Iterable[str]) -> list[str]:
    """The errors that `metrics` has figures for."""
    medians = [n for n in metrics if n.endswith("_median")]
    return [n.removesuffix("_median") for n in medians if not n.startswith("success_")]


def error_rows(metrics: Mapping[str, float]) -> list[list[str]]:
    """A row under `ERROR_HEADER` for each error."""
    return [
        [
            with_unit(name),
            *(cell(metrics[f"{name}_{kind}"]) for kind in ("mean", "median", "max")),
            f"{metrics[key]:.1f}%" if (key := f"{name}_within_5") in metrics else "-",
        ]
        for name in error_names(metrics)
    ]


def headline(metrics: Mapping[str, float]) -> str:
    """The rates and times in one sentence."""
    fit = f"; fitted in {metrics['fit_seconds']:.2f} s" if metrics["fit_seconds"] else ""
    known = "average_recall" in metrics
    recall = f"; average recall {metrics['average_recall']:.3f}" if known else ""
    floors = ", ".join(
        f"{cell(floor)}° in {name.removesuffix(GRID_FLOOR)}"
        for name, floor in metrics.items()
        if name.endswith(GRID_FLOOR)
    )
    if floors:
        floors = (
            ". The angles given are training views' own, so the grid's spacing alone makes a"
            f" mean error of {floors}"
        )
    return (
        f"{metrics['count']} images: {metrics['found_percent']:.1f}% found,"
        f" {metrics['fail_percent']:.1f}% failed;"
        f" {1000 * metrics['seconds_per_image']:.2f} ms an image{fit}{recall}{floors}"
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table at its full width. Cells are text, never markup."""
    table = Table(box=box.SIMPLE_HEAD)
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left")
    for row in rows:
        table.add_row(*(Text(cell(value)) for value in row))
    Console(width=400).print(table)
