"""The charts in reports."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from posetorch.app.console import metric_label, with_unit
from posetorch.app.pooling import Row, grouped

# Labels are text and never mathematics, and a PDF's fonts are of the kind that journals take.
literal = rc_context({"text.parse_math": False, "font.size": 9, "pdf.fonttype": 42})

# In inches. Placing charts by their labels' lengths takes half the time of a layout engine.
_CHART = (2.2, 1.8)
_LEFT, _TOP, _BELOW = 0.8, 0.2, 0.55
_CHARACTER, _LINE = 0.075, 0.19
_PAGE = 12.0
_MARKERS = "os^Dv"  # The next one for each round of the ten colours.


def panels(
    count: int, width: float = _CHART[0], below: float = _BELOW, legend: float = 0.0
) -> tuple[Figure, list[Axes]]:
    """A figure with `count` charts in rows, `below` inches under each and `legend` above all."""
    columns = min(count, max(1, int(_PAGE / (width + _LEFT))))
    rows, height = math.ceil(count / columns), _CHART[1]
    size = (columns * (width + _LEFT) + _TOP, rows * (_TOP + height + below) + legend)
    figure = Figure(figsize=size)
    figure.subplots_adjust(
        *(_LEFT / size[0], below / size[1], 1 - _TOP / size[0], 1 - (_TOP + legend) / size[1]),
        wspace=_LEFT / width,
        hspace=(below + _TOP) / height,
    )
    charts = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for chart in charts:
        chart.spines[["top", "right"]].set_visible(False)
    return figure, charts


@literal
def encoded(figure: Figure, kind: str = "png") -> bytes:
    """The figure as a "png" or "pdf" file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=100)
    return buffer.getvalue()


@literal
def distributions(errors: Mapping[str, Tensor], found: Tensor) -> Figure:
    """For each error, the share of all images that are found and within it."""
    figure, charts = panels(len(errors))
    for chart, (name, error) in zip(charts, errors.items(), strict=True):
        ordered = [0.0, *error[found].sort().values.tolist()]
        chart.step(ordered, np.arange(len(ordered)) * 100 / len(found), where="post")
        chart.set(xlabel=f"error in {with_unit(name)}", ylabel="images within (%)", ylim=(0, 102))
    return figure


@literal
def against_pose(truth: Mapping[str, Tensor], name: str, error: Tensor, found: Tensor) -> Figure:
    """One error over each labelled column. Images not found are marked on the axis."""
    figure, charts = panels(len(truth))
    for chart, (column, values) in zip(charts, truth.items(), strict=True):
        chart.plot(values[found], error[found], ".", markersize=4, alpha=0.6)
        chart.plot(values[~found], values[~found] * 0, "x", color="tab:red")
        chart.set(xlabel=f"true {with_unit(column)}", ylabel=f"error in {with_unit(name)}")
    return figure


@literal
def recalls(curves: Mapping[str, tuple[Tensor, Tensor]]) -> Figure:
    """Recall over the thresholds, for each measure by its axis' label."""
    figure, charts = panels(len(curves))
    for chart, (label, (thresholds, recall)) in zip(charts, curves.items(), strict=True):
        chart.plot(thresholds, 100 * recall, "o-", markersize=4)
        chart.set(xlabel=label, ylabel="recall (%)", ylim=(-3, 103))
    return figure


@literal
def learning(columns: Mapping[str, Sequence[float]]) -> Figure:
    """Each figure of a training over its column `epoch`."""
    names = [name for name in columns if name != "epoch"]
    figure, charts = panels(len(names))
    for chart, name in zip(charts, names, strict=True):
        chart.plot(columns["epoch"], columns[name], "o-", markersize=4)
        chart.set(xlabel="epoch", ylabel=textwrap.fill(metric_label(name), 24))
        chart.locator_params("x", integer=True)
    return figure


@literal
def against_option(
    rows: Sequence[Row], option: str, others: Sequence[str], metrics: Sequence[str], joined: bool
) -> Figure:
    """Pooled metrics and their intervals over `option`, for each setting of the `others`."""
    values = list(dict.fromkeys(row[option] for row in rows))
    lines = {
        ", ".join(f"{key.removeprefix('model.')}={v}" for key, v in zip(others, s, strict=True)): r
        for s, r in grouped(rows, others).items()
    }
    width, longest = max(_CHART[0], _LINE * len(values)), _CHARACTER * max(map(len, values))
    upright = longest + _CHARACTER > width / len(values)  # Side by side they would collide.
    entry = _CHARACTER * max(map(len, lines)) + _LEFT
    across = max(1, int((_PAGE - width) / entry))
    legend = _LINE * (math.ceil(len(lines) / across) + 1) * bool(others)
    figure, charts = panels(len(metrics), width, _BELOW + longest * upright, legend)
    for chart, metric in zip(charts, metrics, strict=True):
        for index, (label, members) in enumerate(lines.items()):
            names = (metric, f"{metric}_ci_low", f"{metric}_ci_high")
            x = np.array([values.index(row[option]) for row in members])
            mean, low, high = np.array([[r.get(n) for r in members] for n in names], dtype=float)
            aside = (index - (len(lines) - 1) / 2) / (4 * len(lines))  # So that no bar is hidden.
            style = _MARKERS[index // 10 % len(_MARKERS)] + "-" * joined
            (line,) = chart.plot((x + aside)[x.argsort()], mean[x.argsort()], style, ms=4)
            line.set_label(label)
            chart.vlines(x + aside, low, high, color=line.get_color(), linewidth=1)
        chart.set_xticks(range(len(values)), values, rotation=90 * upright)
        chart.set(xlabel=option, ylabel=textwrap.fill(metric_label(metric), 24))
        chart.set_xlim(-0.5, len(values) - 0.5)
        chart.set_ylim(*((-3, 103) if metric == "found_percent" else (0, None)))
    if others:
        handles = charts[0].get_lines()
        figure.legend(handles, list(lines), loc="upper center", ncols=across, frameon=False)
    return figure
