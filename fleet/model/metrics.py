"""Finds a user's metric by name and reads its number, for all code that ranks, compares, tabulates or plots one."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

T = TypeVar("T")

Unscored = Literal["interim", "nan", "missing"]
"""Why a checkpoint has no score. An interim one was saved between two evaluations, only to be resumed from."""

_LARGEST = math.nextafter(math.inf, 0)
_STEP_NAMES = ("step", "global_step")


def flatten(values: Mapping[Any, Any], prefix: str = "", separator: str = "/") -> dict[str, Any]:
    """Nested dicts as one, keyed "a/b". A key that is written as "a/b" wins over a nested one of that name."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            for name, leaf in flatten(value, f"{prefix}{key}{separator}", separator).items():
                flat.setdefault(name, leaf)
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def as_number(value: Any) -> float | None:
    """The one number that a value holds: bare, or as the only element of a tensor, an array or a list. Else None."""
    if type(value) in (float, int):
        return value  # type: ignore[no-any-return]
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        if math.prod(value.shape) != 1:
            return None
        value = value.tolist()
    while isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if isinstance(value, int | float):
        return value
    try:
        return float(value) if hasattr(value, "__float__") else None
    except (TypeError, ValueError):
        return None


def by_name(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Metrics as they are compared and shown: flattened, and each that holds one number as that number."""
    flat = flatten(metrics, prefix)
    return {name: value if (number := as_number(value)) is None else number for name, value in flat.items()}


def lookup(metrics: Mapping[str, Any], name: str) -> Any:
    """The value of that name, in which a slash may lead into a nested dict. None if there is none."""
    return metrics.get(name) if name in metrics or "/" not in name else flatten(metrics).get(name)


def rankable(value: Any) -> float | None:
    """`as_number` as a finite float, or None for NaN and for whatever is not one number."""
    number = as_number(value)
    if number is None or number != number:
        return None
    # An infinity keeps its rank, but as the largest float, so that differences of scores are never NaN.
    return float(max(-_LARGEST, min(_LARGEST, number)))


def score(metrics: Mapping[str, Any], name: str | None, mode: str | None = None) -> float | None:
    """What ranks a result or a checkpoint, if it can be ranked. With the mode "min" it is negated: higher is better."""
    value = rankable(lookup(metrics, name)) if name else None
    return -value if value is not None and mode == "min" else value


def best(items: Iterable[T], score_of: Callable[[T], float | None]) -> T | None:
    """The first item with the highest score. An item without a score is never chosen."""
    scored = [(value, item) for item in items if (value := score_of(item)) is not None]
    return max(scored, key=lambda pair: pair[0])[1] if scored else None


def has_reached(metrics: Mapping[str, Any], thresholds: Mapping[str, float]) -> bool:
    """Whether any metric is at its threshold or past it."""
    return any(
        (number := as_number(lookup(metrics, name))) is not None and number >= threshold
        for name, threshold in thresholds.items()
    )


AWAITS_SCORE = "unranked"
"""A value of the metric `interim`, for a checkpoint whose validation may follow it."""


def why_unscored(metrics: Mapping[str, Any], name: str | None) -> Unscored | None:
    if name is None or score(metrics, name) is not None:
        return None
    if metrics.get("interim") is True:
        return "interim"
    return "missing" if as_number(lookup(metrics, name)) is None else "nan"


def position(metrics: Mapping[str, Any]) -> dict[str, float]:
    """How far training had got, as far as the metrics say: its epoch and its step, the epoch first."""
    found = ((name, score(metrics, name)) for name in ("epoch", *_STEP_NAMES))
    return {name: value for name, value in found if value is not None}


def is_behind(later: Mapping[str, float], earlier: Mapping[str, float]) -> bool:
    """Whether one `position` comes before another, by the counters that both have."""
    shared = [name for name in later if name in earlier]
    return [later[name] for name in shared] < [earlier[name] for name in shared]
