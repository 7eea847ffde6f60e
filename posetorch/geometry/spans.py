"""The range of values that a pose column's training labels cover."""

from dataclasses import dataclass

import torch
from torch import Tensor

from posetorch.core.records import Record
from posetorch.geometry.poses import ANGLES
from posetorch.geometry.rotations import wrap


@dataclass
class Span(Record, kind="span"):
    """An interval of one pose column, or the whole circle.

    Attributes:
        low, high: The ends, unwrapped: labels 350, 0 and 10 give 350 and 370.
        periodic: Whether the labels leave no real gap in the circle.
        report_from: Results are wrapped into a turn from here; None leaves them.
    """

    name: str
    low: float
    high: float
    periodic: bool = False
    report_from: float | None = None

    @classmethod
    def of(cls, name: str, labels: Tensor) -> "Span":
        """The span of `labels` (N,).

        A gap is real when it is over 120 degrees or 2.5 times the next widest.
        """
        low, high = float(labels.min()), float(labels.max())
        if name not in ANGLES or low == high:
            return cls(name, low, high)
        start = -180.0 if low < 0 or name == "roll" else 0.0
        around = wrap(labels.double(), start).unique()
        gaps = around.diff(append=around[:1] + 360)
        widest, *others = gaps.sort(descending=True).values.tolist()
        if others and widest <= min(120.0, 2.5 * others[0]):
            return cls(name, start, start + 360, True, start)
        if high - low <= 360 - widest + 1e-3:
            return cls(name, low, high, False, start if name == "roll" else None)
        first = float(around.roll(-1)[gaps.argmax()])
        return cls(name, first, first + 360 - widest, False, start)

    def unwrap(self, values: Tensor) -> Tensor:
        """`values` as the equal angles nearest to this span."""
        if self.name not in ANGLES:
            return values
        return wrap(values, (self.low + self.high) / 2 - 180)

    def report(self, values: Tensor) -> Tensor:
        """`values` in the convention of the training labels."""
        return values if self.report_from is None else wrap(values, self.report_from)

    def nodes(self, count: int) -> Tensor:
        """`count` evenly spaced float64 values; the circle's end is not repeated."""
        ends = count + self.periodic
        return torch.linspace(self.low, self.high, ends, dtype=torch.float64)[:count]

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        """How far apart values are, along the chord if the span is periodic."""
        offset = first - second
        if self.periodic:
            offset = 2 * (offset / 2).deg2rad().sin().rad2deg()
        return offset.abs()
