"""Reading the few things that Fleet needs from users' metrics."""

import math
from collections.abc import Mapping
from typing import Any, Literal

Unscored = Literal["interim", "nan", "missing"]
"""Why a checkpoint has no score. An interim one was saved between two evaluations, only to be resumed from."""

_LARGEST = math.nextafter(math.inf, 0)
_STEP_NAMES = ("step", "global_step")


def lookup(metrics: Mapping[str, Any], name: str) -> Any:
    """The value of that name, in which a slash may lead into a nested mapping. None if there is none."""
    if name in metrics:
        return metrics[name]
    for key, inner in metrics.items():
        nested = isinstance(inner, Mapping) and name.startswith(f"{key}/")
        if nested and (found := lookup(inner, name.removeprefix(f"{key}/"))) is not None:
            return found
    return None


def score(metrics: Mapping[str, Any], name: str | None) -> float | None:
    """The number that ranks a checkpoint, if it can be ranked."""
    value = lookup(metrics, name) if name else None
    if not isinstance(value, int | float) or value != value:
        return None
    return float(max(-_LARGEST, min(_LARGEST, value)))


def why_unscored(metrics: Mapping[str, Any], name: str | None) -> Unscored | None:
    if name is None or score(metrics, name) is not None:
        return None
    if metrics.get("interim") is True:
        return "interim"
    return "nan" if isinstance(lookup(metrics, name), float) else "missing"


def position(metrics: Mapping[str, Any]) -> dict[str, float]:
    """How far training had got, as far as the metrics say: its epoch and its step, the epoch first."""
    found = ((name, score(metrics, name)) for name in ("epoch", *_STEP_NAMES))
    return {name: value for name, value in found if value is not None}


def is_behind(later: Mapping[str, float], earlier: Mapping[str, float]) -> bool:
    """Whether one `position` comes before another, by the counters that both have."""
    shared = [name for name in later if name in earlier]
    return [later[name] for name in shared] < [earlier[name] for name in shared]
