"""Resource amounts, held as whole ten-thousandths so that reserving and releasing never drifts."""

import math
from collections.abc import Mapping

from fleet.model import limits

Resources = dict[str, int]

UNIT = 10_000
CPU = "CPU"
GPU = "GPU"
MEMORY = "memory"
BUILT_IN = (CPU, GPU, MEMORY)


def to_units(amounts: Mapping[str, float]) -> Resources:
    """Rounds down, so that three thirds fit in one, but never to nothing."""
    return {name: max(1, math.floor(value * UNIT + 1e-6)) for name, value in amounts.items() if value > 0}


def to_amounts(resources: Mapping[str, int]) -> dict[str, float]:
    return {name: value // UNIT if value % UNIT == 0 else value / UNIT for name, value in resources.items()}


def add(left: Mapping[str, int], right: Mapping[str, int], times: int = 1) -> Resources:
    total = dict(left)
    for name, value in right.items():
        total[name] = total.get(name, 0) + value * times
    return {name: value for name, value in total.items() if value}


def describe(resources: Mapping[str, int]) -> str:
    parts = [
        f"{limits.size(value) if name == MEMORY else format(value, 'g')} {name}"
        for name, value in to_amounts(resources).items()
    ]
    return ", ".join(parts) or "no resources"
