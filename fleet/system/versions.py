"""The versions of Python and of the libraries that Fleet runs on, and the error for any other.

The ranges are those of pyproject.toml, and a test keeps the two equal. They are repeated here because reading and
parsing a package's metadata would slow every start.
"""

import importlib
import re
import sys

from fleet.model.errors import FleetError

Range = tuple[str, str | None]
"""The lowest supported version, and the first that is too new."""

PYTHON: Range = ("3.11", "3.16")
REQUIRED: dict[str, Range] = {
    "boto3": ("1.43.80", None),
    "celery": ("5.7", "5.8"),
    "cloudpickle": ("3.0", None),
    "kombu": ("5.7", "5.8"),
    "numpy": ("1.26", None),
    "nvidia-ml-py": ("12.535", None),
    "packaging": ("23", None),
    "pathspec": ("0.12", None),
    "prometheus-client": ("0.20", None),
    "psutil": ("6.0", None),
    "pyarrow": ("17", None),
    "pydantic": ("2.10", "3"),
    "pyyaml": ("6.0", None),
    "redis": ("6.4", "9"),
    "rich": ("13.7", None),
    "structlog": ("24.1", None),
    "threadpoolctl": ("3.5", None),
    "torch": ("2.7", "2.17"),
    "typer": ("0.16", None),
    "urllib3": ("2", None),
    "xxhash": ("3.4.1", None),
}
OPTIONAL: dict[str, Range] = {
    "accelerate": ("1.0", None),
    "fastapi": ("0.115", None),
    "flower": ("2.2", "2.3"),
    "lightning": ("2.4", "2.7"),
    "optuna": ("4", None),
    "pillow": ("10", None),
    "pytorch-lightning": ("2.4", "2.7"),
    "scikit-learn": ("1.4", None),
    "tensorboard": ("2.16.2", None),
    "transformers": ("4.47", "6"),
    "uvicorn": ("0.30", None),
}
FOR_SWEEPS: dict[str, Range] = {
    "bayesian-optimization": ("3.4", None),
    "ConfigSpace": ("1.2.2", None),
    "hpbandster": ("0.7.4", None),
    "hyperopt": ("0.3", None),
    "mlflow-skinny": ("3.19", None),
    "wandb": ("0.32", None),
}
"""Searchers' and loggers' libraries. Only the lowest version of each is tested, by `make test-compat`."""
_RANGES = {"python": PYTHON, **REQUIRED, **OPTIONAL, **FOR_SWEEPS}


class UnsupportedVersionError(FleetError):
    """Python or a library is outside the range that Fleet supports."""


def release(version: str) -> tuple[int, ...]:
    """Three numbers. A pre-release or a vendor's build counts as its release: `2.11.0a0+abc` is (2, 11, 0)."""
    numbers = re.split(r"[^\d.]", version, maxsplit=1)[0].split(".")
    return (*(int(number) for number in numbers if number), 0, 0, 0)[:3]


def supports(name: str, version: str) -> bool:
    lowest, too_new = _RANGES[name]
    return release(lowest) <= release(version) and (too_new is None or release(version) < release(too_new))


def require(name: str, version: str) -> None:
    """`name` is a distribution's, or "python"."""
    if supports(name, version):
        return
    lowest, too_new = _RANGES[name]
    wanted = f"{name}>={lowest}" if too_new is None else f"{name}>={lowest},<{too_new}"
    remedy = "use a Python in that range" if name == "python" else f"run `pip install '{wanted}'`"
    raise UnsupportedVersionError(f"Fleet supports {wanted}, but {sys.executable} has {name} {version}; {remedy}")


def require_module(name: str) -> None:
    """Check a library that is about to be used. Its module must have the same name as its distribution."""
    require(name, importlib.import_module(name).__version__)


def require_installed() -> None:
    """Check Python and every required library, without importing them. A service calls this as it starts."""
    from importlib import metadata

    require("python", "{}.{}.{}".format(*sys.version_info))
    for name in REQUIRED:
        try:
            require(name, metadata.version(name))
        except metadata.PackageNotFoundError:
            continue  # A coordinator needs no torch, and a missing library is named when it is imported.
