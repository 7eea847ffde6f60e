"""A sweep's figures, pooled over its seeds and data sets."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

Row = Mapping[str, Any]
CONFIDENCE = 0.95
# The options that choose a data set; `set` and `root` are those of experiment=real.
DATA_SETS = ("data", "data.path", "data.mesh", "data.object", "data.options.name", "set", "root")


def is_seed(option: str) -> bool:
    """Whether `option` is the model's seed or the data's."""
    return option.split(".")[-1] == "seed"


def grouped(rows: Iterable[Row], options: Sequence[str]) -> dict[tuple[Any, ...], list[Row]]:
    """The rows that share the values of `options`, in the order of first appearance."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[option] for option in options)].append(row)
    return groups


def _samples(sets: Iterable[Sequence[Row]], metric: str) -> list[float]:
    """The independent values: each data set's mean over its seeds, or one set's seeds."""
    known = [[row[metric] for row in rows if row.get(metric) is not None] for rows in sets]
    return known[0] if len(known) == 1 else [fmean(values) for values in known if values]


def _interval(samples: Sequence[float], metric: str) -> dict[str, float | None]:
    """The mean, and Student's interval for it within the values that `metric` can take."""
    mean, low, high = fmean(samples) if samples else None, None, None
    if mean is not None and (count := len(samples)) > 1:
        half = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * stdev(samples) / math.sqrt(count)
        most = 100.0 if metric.endswith(("_percent", "_within_5")) else math.inf
        low, high = max(mean - half, 0.0), min(mean + half, 1.0 if "recall" in metric else most)
    return {metric: mean, f"{metric}_ci_low": low, f"{metric}_ci_high": high}


def pooled(
    rows: Sequence[Row], swept: Sequence[str], by: Sequence[str], metrics: Sequence[str]
) -> list[dict[str, Any]]:
    """A row for each combination of the options `by`, pooled over the other `swept` ones."""
    table = []
    for values, jobs in grouped(rows, by).items():
        done = [job for job in jobs if job["status"] == "done"]
        sets = grouped(done, [option for option in swept if option in DATA_SETS]).values()
        row = dict(zip(by, values, strict=True))
        row |= {"jobs": len(jobs), "failed_jobs": len(jobs) - len(done), "data_sets": len(sets)}
        for metric in metrics:
            row |= _interval(_samples(sets, metric), metric)
        table.append(row)
    return table
