"""Checks of the settings that searchers, schedulers and stoppers are given."""

import math
import numbers
import operator
from typing import Any

from fleet.model.errors import SpecError
from fleet.model.metrics import rankable


def number_setting(value: Any) -> float | None:
    """A setting as a finite float, or None if it is no bare number. Unlike a metric, it is used as it was given."""
    return None if isinstance(value, list | tuple) or getattr(value, "ndim", None) else rankable(value)


def check_mode(mode: object) -> None:
    if mode not in (None, "min", "max"):
        raise SpecError(f"mode must be 'min' or 'max', not {mode!r}")


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0 or value < least:
        raise SpecError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return operator.index(math.floor(value))


def check_number(name: str, value: object, most: float = math.inf) -> float:
    number = number_setting(value)
    if number is None or not 0 <= number <= most:
        wanted = "of at least 0" if most == math.inf else f"between 0 and {most}"
        raise SpecError(f"{name} must be a number {wanted}, not {value!r}")
    return number


def check_positive(name: str, value: object, above: float = 0) -> None:
    number = number_setting(value)
    if number is None or number <= above:
        raise SpecError(f"{name} must be a number above {above:g}, not {value!r}")
