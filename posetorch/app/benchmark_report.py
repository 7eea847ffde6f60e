"""What `bop` leaves when its jobs are done: the results file, the recalls and a report."""

import json
import shutil
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from omegaconf import DictConfig

from posetorch.app import cache, console, drawing, exports, plots, report, results
from posetorch.app.benchmark import Benchmark, part_name
from posetorch.bop import scoring
from posetorch.bop.results import Estimate, read_estimates, write_estimates
from posetorch.bop.scoring import Outcome
from posetorch.bop.splits import models_of, targets_of
from posetorch.core.errors import InputError
from posetorch.geometry.poses import Poses
from posetorch.io.atomic import write_text
from posetorch.io.tables import write_table

_WRONG = 20.0  # Pixels of MSPD, in an image 640 wide, from which a pose counts as wrong.
_AXES = {
    "mssd": ("MSSD (diameters)", scoring.SHARES),
    "mspd": ("MSPD (px at a width of 640)", scoring.PIXELS),
    "vsd": ("VSD (share of the visible surface)", scoring.SHARES),
}


def _verdicts(outcome: Outcome, min_scores: Mapping[int, float]) -> list[tuple[bool, bool]]:
    """For each estimate, whether it scores enough to be found and whether it is right."""
    right = scoring.matches(outcome.errors["mspd"], torch.tensor([_WRONG]))[:, 0].tolist()
    found = [e.score >= min_scores[e.obj_id] for e in outcome.estimates]
    return list(zip(found, right, strict=True))


def _figures(outcomes: Sequence[Outcome], min_scores: Mapping[int, float]) -> dict[str, Any]:
    recalls = scoring.recalls(outcomes)
    found = [right for o in outcomes for is_found, right in _verdicts(o, min_scores) if is_found]
    return recalls | {
        "found_percent": 100 * len(found) / recalls["targets"],
        "wrong_percent": 100 * found.count(False) / len(found) if found else None,
    }


def _worst_cases(outcomes: Sequence[Outcome], min_scores: Mapping[int, float]) -> list[report.Case]:
    """Wrong poses that were found, the surest first; then the misses."""
    faults = [
        (not found, -estimate.score, row, rank)
        for row, outcome in enumerate(outcomes)
        for rank, (estimate, (found, right)) in enumerate(
            zip(outcome.estimates, _verdicts(outcome, min_scores), strict=True)
        )
        if not (found and right)
    ]
    cases = []
    for missed, _, row, rank in sorted(faults)[: report.WORST_CASES]:
        target, estimate = outcomes[row].target, outcomes[row].estimates[rank]
        poses = Poses(matrix=estimate.matrix[None]), Poses(matrix=target.truths)
        picture = drawing.with_poses(target.view.images[0], *poses, camera=target.view.camera)
        pixels = min(outcomes[row].errors["mspd"][rank].tolist(), default=None)
        lines = [
            f"{part_name(target.obj_id)}, MSPD {console.cell(pixels)} px",
            f"score {estimate.score:.2f}: {'not found' if missed else 'found, but wrong'}",
        ]
        cases.append(report.Case(row, target.view.names[0], picture, lines))
    return cases


def _gathered(benchmark: Benchmark) -> tuple[list[Estimate], dict[Any, float], dict[int, float]]:
    """All jobs' estimates, each image's seconds, and each object's `min_score`."""
    estimates, seconds = [], dict[Any, float]()
    for job in range(benchmark.cfg.bop.jobs):
        outcome = json.loads(benchmark.piece(job, ".json").read_bytes())
        if "error" in outcome:
            raise InputError(outcome["error"])
        estimates += read_estimates(benchmark.piece(job, ".csv"))
        seconds |= {(scene, image): spent for scene, image, spent in outcome["seconds"]}
    estimates.sort(key=lambda e: (e.scene_id, e.im_id, e.obj_id, -e.score))
    return estimates, seconds, dict(zip(benchmark.objects, outcome["min_scores"], strict=True))


def _add_scores(
    section: report.Section, out: Path, outcomes: Sequence[Outcome], min_scores: dict[int, float]
) -> dict[str, Any]:
    """Fill the `section`, write the table of objects, and return the figures of all."""
    every = _figures(outcomes, min_scores)
    scored = sorted({o.target.obj_id for o in outcomes if len(o.target.truths)})
    rows = {
        part_name(i): _figures([o for o in outcomes if o.target.obj_id == i], min_scores)
        for i in scored
    } | {"all": every}
    section.header = ["object", *every]
    section.rows = [[name, *(row[key] for key in every)] for name, row in rows.items()]
    write_table(
        out / "objects.csv", dict(zip(section.header, zip(*section.rows, strict=True), strict=True))
    )
    exports.write_tables(out / "objects", section.header, section.rows)
    curves = scoring.curves(outcomes)
    shown = {label: (steps, curves[n]) for n, (label, steps) in _AXES.items() if n in curves}
    section.charts = {"Recall: at each threshold": plots.recalls(shown)}
    section.cases = _worst_cases(outcomes, min_scores)
    section.summary += (
        " Recalls are of the best guesses, whatever they score. Found means at the models'"
        f" min_score, and wrong is the share of those that are over {_WRONG:g} px off."
    )
    report.write_charts(out / "figures", section)
    console.print_table([name.replace("_", "\n") for name in section.header], section.rows)
    return every


def conclude(cfg: DictConfig) -> None:
    """Join the jobs' estimates, and score them if the split has ground truth."""
    with warnings.catch_warnings(action="ignore"):  # The plan has given them.
        benchmark, out = Benchmark.read(cfg), Path(cfg.out)
    try:
        estimates, seconds, min_scores = _gathered(benchmark)
    except InputError:
        shutil.rmtree(out / cache.FOLDER)
        (out / "multirun.yaml").unlink()  # So that, if nothing was taught, `out` can serve again.
        raise
    split, metrics = benchmark.split, {"images": len(seconds)}
    write_estimates(out / split.results_name, estimates, seconds)
    write_text(out / "config.yaml", results.config_text(cfg))
    shutil.rmtree(out / cache.FOLDER)
    timing = {"seconds_per_image": fmean(seconds.values())}
    summary = f"{len(seconds)} images, {timing['seconds_per_image']:.2f} s each."
    title = f"BOP: {split.folder.parent.name}, {split.folder.name}"
    section = report.Section(title, summary, [], [], config=results.config_text(cfg))
    if targets := targets_of(benchmark.frames):
        outcomes = scoring.judge(estimates, targets, models_of(split))
        metrics |= _add_scores(section, out, outcomes, min_scores)
    else:
        section.summary += " The split has no ground truth, so only BOP's server can score it."
    write_text(out / "metrics.json", json.dumps(metrics | timing, indent=2) + "\n")
    report.write_report(out / "report.html", [section], cfg.note)
    console.say(section.summary)
    console.say(f"Results: {out / split.results_name}\nReport: {out / 'report.html'}")
