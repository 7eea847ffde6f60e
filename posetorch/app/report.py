"""`report.html`: one file, with its pictures inside."""

import base64
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from torch import Tensor

from posetorch.app import console, drawing, insides, plots, provenance
from posetorch.app.results import Result, config_text
from posetorch.datasets.bop import with_cameras
from posetorch.geometry.poses import LABELLED
from posetorch.io.atomic import staged, write_text
from posetorch.metrics import pose_errors

WORST_CASES = 12


@dataclass
class Case:
    """One test image, with a line of text for each pose column."""

    row: int
    name: str
    picture: bytes
    lines: list[str]


@dataclass
class Section:
    """A table, with charts and PNG pictures by caption, and perhaps an MP4 `film`."""

    title: str
    summary: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    charts: dict[str, Figure] = field(default_factory=dict)
    pictures: dict[str, bytes] = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)
    config: str = ""
    links: Sequence[str] = ()
    film: bytes = b""

    @cached_property
    def figures(self) -> dict[str, bytes]:
        """The charts and the pictures, all as PNG."""
        return {name: plots.encoded(chart) for name, chart in self.charts.items()} | self.pictures


def _case(result: Result, row: int, failed: bool) -> Case:
    estimate, truth = result.poses[row], result.test.poses[row]
    (view,) = with_cameras(result.test[row])
    image = next(view.batches()).images[0]
    verdict = ": found, but wrong" * failed
    if not estimate.column("found").item():
        verdict = f", not found: {(estimate.status or [])[0]}"
    lines = [f"score {estimate.column('score').item():.2f}{verdict}"]
    for name, value in truth.columns.items():
        if name in LABELLED and name in estimate.columns:
            guess = estimate.column(name).item()
            given = "" if math.isnan(guess) else f" {guess:.2f},"
            lines.append(f"{console.with_unit(name)}{given} true {value.item():.2f}")
    picture = drawing.with_poses(image, estimate, truth, result.model, view.camera)
    return Case(row, result.test.names[row], picture, lines)


def worst_first(error: Tensor, found: Tensor, failed: Tensor) -> list[int]:
    """The rows: wrong poses that were found, then misses, then the rest, each by its error."""
    kinds = (2 * (found & failed) + ~found).tolist()
    sizes = error.nan_to_num().tolist()
    return sorted(range(len(kinds)), key=lambda row: (-kinds[row], -sizes[row]))


def describe(result: Result) -> Section:
    """The section of one evaluation."""
    errors = pose_errors(result.poses, result.test.poses, result.symmetries)
    found, failed = errors.pop("found"), errors.pop("failed")
    main = "rotation" if "rotation" in errors else next(iter(errors))
    order = worst_first(errors[main], found, failed)
    labels = result.test.poses.columns
    varying = {n: v for n, v in labels.items() if n in LABELLED and v.min() < v.max()}
    charts = {"Error distributions": plots.distributions(errors, found)}
    if varying:
        caption = "Error against pose: a red cross was not found"
        charts[caption] = plots.against_pose(varying, main, errors[main], found)
    if result.history:
        charts["Learning: on the views held out of each epoch's fit"] = plots.learning(
            result.learning
        )
    pictures = insides.pictures(result.model, result.test[order[len(order) // 2]])
    if result.test.depth_kind == "neighbors":
        pictures |= insides.depth_maps(result.test)
    return Section(
        result.title,
        console.headline(result.metrics),
        console.ERROR_HEADER,
        console.error_rows(result.metrics),
        charts,
        pictures,
        [_case(result, row, bool(failed[row])) for row in order[:WORST_CASES]],
        config_text(result.cfg),
    )


def announce(out: Path, sections: Sequence[Section]) -> None:
    """Print each section's table, and where the report is."""
    for section in sections:
        console.say(f"\n{section.title}\n{section.summary}")
        console.print_table(section.header, section.rows)
    console.say(f"Report: {out / 'report.html'}")


def write_charts(folder: Path, section: Section) -> None:
    """Write each chart as a PDF file, named after the start of its caption."""
    for caption, chart in section.charts.items():
        name = re.sub(r"\W+", "_", caption.split(":")[0])
        with staged(folder / f"{name[0].lower()}{name[1:]}.pdf") as draft:
            draft.write_bytes(plots.encoded(chart, "pdf"))


def write_report(path: Path, sections: Sequence[Section], note: str | None) -> None:
    """Write the page."""
    pages = Environment(loader=PackageLoader("posetorch.app", "."), autoescape=True)
    pages.filters["cell"] = console.cell
    pages.filters["base64"] = lambda data: base64.b64encode(data).decode()
    page = pages.get_template("report.html")
    write_text(path, page.render(sections=sections, note=note, **provenance.software()))
