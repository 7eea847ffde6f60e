"""`report.html`: one file, with its pictures inside."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment, PackageLoader

from posetorch import __version__
from posetorch.app import console, drawing, insides, plots
from posetorch.app.results import Result, config_text
from posetorch.geometry.poses import LABELLED
from posetorch.io.atomic import write_text
from posetorch.metrics import pose_errors

_WORST_CASES = 12


@dataclass
class Case:
    """One test image, with a line of text for each pose column."""

    row: int
    name: str
    picture: bytes
    lines: list[str]


@dataclass
class Section:
    """A table, with PNG pictures by caption."""

    title: str
    summary: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    figures: dict[str, bytes]
    cases: list[Case] = field(default_factory=list)
    config: str = ""
    links: Sequence[str] = ()


def case(result: Result, row: int) -> Case:
    """The picture and caption of one test row."""
    estimate, truth = result.poses[row], result.test.poses[row]
    image = next(result.test.batches([row])).images[0]
    verdict = "" if estimate.column("found").item() else ": not found"
    lines = [f"score {estimate.column('score').item():.2f}{verdict}"]
    for name, value in truth.columns.items():
        if name in LABELLED and name in estimate.columns:
            guess = estimate.column(name).item()
            lines.append(f"{name} {guess:.2f}, true {value.item():.2f}")
    picture = drawing.with_poses(image, estimate, truth)
    return Case(row, result.test.names[row], picture, lines)


def describe(result: Result) -> Section:
    """The section of one evaluation."""
    errors = pose_errors(result.poses, result.test.poses, result.symmetries)
    found, failed = errors.pop("found"), errors.pop("failed")
    main = "rotation" if "rotation" in errors else next(iter(errors))
    badness = errors[main].nan_to_num(1e6) + 1e3 * failed
    order = badness.argsort(descending=True, stable=True).tolist()
    labels = result.test.poses.columns
    varying = {n: v for n, v in labels.items() if n in LABELLED and v.min() < v.max()}
    figures = {"Error distributions": plots.distributions(errors, found)}
    if varying:
        caption = "Error against pose (a red cross was not found)"
        figures[caption] = plots.against_pose(varying, main, errors[main], found)
    figures |= insides.pictures(result.model, result.test[order[len(order) // 2]])
    if result.test.depth_kind == "neighbors":
        figures |= insides.depth_maps(result.test)
    return Section(
        result.title,
        console.headline(result.metrics),
        console.ERROR_HEADER,
        console.error_rows(result.metrics),
        figures,
        [case(result, row) for row in order[:_WORST_CASES]],
        config_text(result.cfg),
    )


def write_report(path: Path, sections: Sequence[Section], note: str | None) -> None:
    """Write the page."""
    pages = Environment(loader=PackageLoader("posetorch.app", "."), autoescape=True)
    pages.filters["cell"] = console.cell
    pages.filters["png"] = lambda data: base64.b64encode(data).decode()
    page = pages.get_template("report.html")
    write_text(path, page.render(sections=sections, note=note, version=__version__))
