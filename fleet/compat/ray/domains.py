"""Ray's domains of floats, whose bounds may come in either order, or be equal."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

from fleet.tune.search import sample

__all__ = ["loguniform", "qloguniform", "quniform", "uniform"]


def _with_any_bounds(make: Callable[..., sample.Float]) -> Callable[..., sample.Domain]:
    @functools.wraps(make, assigned=("__name__", "__qualname__", "__doc__"))
    def domain(lower: Any, upper: Any, *args: Any, **options: Any) -> sample.Domain:
        if isinstance(lower, numbers.Real) and isinstance(upper, numbers.Real):
            if lower == upper:
                return sample.choice([float(lower)])
            lower, upper = sorted((float(lower), float(upper)))
        return make(lower, upper, *args, **options)

    return domain


uniform = _with_any_bounds(sample.uniform)
quniform = _with_any_bounds(sample.quniform)
loguniform = _with_any_bounds(sample.loguniform)
qloguniform = _with_any_bounds(sample.qloguniform)
