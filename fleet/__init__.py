"""Distributed PyTorch training on Celery, Redis and S3."""

import importlib
from typing import TYPE_CHECKING, Any

from fleet.model.version import VERSION

__version__ = VERSION

__all__ = [
    "FleetError",
    "Job",
    "Model",
    "add_model",
    "compare",
    "find_jobs",
    "get_job",
    "get_model",
    "init",
    "is_initialized",
    "list_models",
    "remove_model",
    "rerun",
    "shutdown",
    "submit",
    "usage",
]

if TYPE_CHECKING:
    from fleet.client.api import init, is_initialized, shutdown
    from fleet.client.comparison import compare
    from fleet.client.job import Job, get_job
    from fleet.client.models import Model, add_model, get_model, list_models, remove_model
    from fleet.client.search import find_jobs, usage
    from fleet.launch.reruns import rerun
    from fleet.launch.submitting import submit
    from fleet.model.errors import FleetError
else:
    # Each name is imported on first use, since every command and every rank imports this package.
    _HOMES = {
        "FleetError": "model.errors",
        "Job": "client.job",
        "compare": "client.comparison",
        "find_jobs": "client.search",
        "usage": "client.search",
        "get_job": "client.job",
        **dict.fromkeys(("Model", "add_model", "get_model", "list_models", "remove_model"), "client.models"),
        "rerun": "launch.reruns",
        "submit": "launch.submitting",
    }

    def __getattr__(name: str) -> Any:
        if name in ("data", "launch", "train", "tune"):
            return importlib.import_module(f"fleet.{name}")
        if name in __all__:
            return getattr(importlib.import_module(f"fleet.{_HOMES.get(name, 'client.api')}"), name)
        raise AttributeError(f"module 'fleet' has no attribute {name!r}")
