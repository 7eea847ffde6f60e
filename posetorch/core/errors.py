"""The error that bad input raises, and the checks that arguments share."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real


class InputError(ValueError):
    """Bad input. The message names the file, row or argument, and the cause."""


def whole(name: str, value: object, low: int = 1, high: float = math.inf) -> int:
    """Return `value` if it is a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name}: expected a whole number, got {value!r}")
    number(name, value, low, high)
    return int(value)


def number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` if it is a finite number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputError(f"{name}: expected a number, got {value!r}")
    if not (math.isfinite(value) and low <= float(value) <= high):
        span = f"at least {low:g}" if high == math.inf else f"{low:g} to {high:g}"
        raise InputError(f"{name}: expected {span}, got {value}")
    return float(value)


def positive(name: str, value: object) -> float:
    """Return `value` if it is a finite number above zero."""
    if number(name, value) <= 0:
        raise InputError(f"{name}: expected a number above 0, got {value}")
    return number(name, value)


def interval(
    name: str, value: object, low: float = -math.inf, high: float = math.inf
) -> tuple[float, float]:
    """Return `value` if it is an ordered pair within `low` to `high`."""
    if not isinstance(value, Sequence) or len(value) != 2:
        raise InputError(f"{name}: expected (low, high), got {value!r}")
    first, last = (number(name, end, low, high) for end in value)
    if first > last:
        raise InputError(f"{name}: expected (low, high) in that order, got {value!r}")
    return first, last


def choice(name: str, value: object, options: Collection[str]) -> str:
    """Return `value` if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise InputError(f"{name}: expected one of {', '.join(options)}, got {value!r}")
    return value
