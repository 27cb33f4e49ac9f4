"""The options that say what a node offers."""

import math
from typing import Annotated

from typer import Option

from fleet.cli.common import amount, pairs
from fleet.model.errors import SpecError

Cpus = Annotated[float | None, Option(metavar="C", min=0, help="CPUs to offer. Default: those found.")]
Gpus = Annotated[int | None, Option(metavar="G", min=0, help="GPUs to offer. Default: those found.")]
Custom = Annotated[list[str] | None, Option(metavar="K=N", help="A custom resource to offer.")]


def amounts(cpus: float | None, resource: list[str] | None) -> dict[str, float]:
    if cpus is not None and not math.isfinite(cpus):
        raise SpecError(f"--cpus takes a number (got {cpus})")
    custom = {}
    for key, value in pairs("--resource", resource).items():
        if key.lower() in ("cpu", "gpu", "memory"):
            raise SpecError(f"{key} is not a custom resource; use --cpus, --gpus or --memory")
        custom[key] = amount(f"--resource {key}", value)
    return custom
