"""What a reported value is worth. Searchers, schedulers, stoppers and results all rank by these rules."""

import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any

from fleet.model.errors import SpecError

_LARGEST = math.nextafter(math.inf, 0)


def rankable(value: Any) -> float | None:
    """`value` as a finite float, or None for NaN, None, text and whatever else is not one number."""
    if isinstance(value, str | bytes | bytearray) or not hasattr(value, "__float__") or getattr(value, "ndim", None):
        return None
    try:
        number = float(value)
    except OverflowError:
        number = math.inf if value > 0 else -math.inf
    except (TypeError, ValueError):
        return None
    # An infinity keeps its rank, but as the largest float, so that differences of scores are never NaN.
    return None if math.isnan(number) else max(-_LARGEST, min(_LARGEST, number))


def score(result: Mapping[str, Any] | None, metric: str | None, mode: str | None) -> float | None:
    """The metric with its sign set so that higher is better, or None if it cannot be ranked."""
    value = rankable(result.get(metric)) if result and metric is not None else None
    return -value if value is not None and mode == "min" else value


def check_mode(mode: object) -> None:
    if mode not in (None, "min", "max"):
        raise SpecError(f"mode must be 'min' or 'max', not {mode!r}")


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0 or value < least:
        raise SpecError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return operator.index(math.floor(value))
