"""What the commands print."""

import math
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNITS = {"translation": "px", "height": "mm", "z": "mm"}
ERROR_HEADER = ("error", "mean", "median", "max", "within 5°")


def say(message: str) -> None:
    """Print one line now."""
    print(message, flush=True)


def cell(value: object) -> str:
    """A value as a table shows it."""
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:.{3 if abs(value) < 99 else 6}g}"
    return "-" if value is None else str(value)


def with_unit(error: str) -> str:
    """An error's name and its unit."""
    return f"{error} ({_UNITS.get(error, '°')})"


def error_names(metrics: Mapping[str, object]) -> list[str]:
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
    return (
        f"{metrics['count']} images: {metrics['found_percent']:.1f}% found,"
        f" {metrics['fail_percent']:.1f}% failed;"
        f" {1000 * metrics['seconds_per_image']:.2f} ms an image{fit}{recall}"
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table at its full width. Cells are text, never markup."""
    table = Table(box=box.SIMPLE_HEAD)
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left")
    for row in rows:
        table.add_row(*(Text(cell(value)) for value in row))
    Console(width=400).print(table)
