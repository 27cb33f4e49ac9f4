"""What `import ray` gives under `python -m fleet.compat`. `paths` lists its modules, and `absent` what it lacks."""

import importlib
from typing import Any

from fleet.compat.ray.absent import ABSENT as _ABSENT  # noqa: F401
from fleet.compat.ray.paths import MODULES as _MODULES  # noqa: F401

__version__ = "2.61.0"
"""The release of Ray whose interface this follows. Libraries choose their code paths by it."""

_HOMES = {
    **dict.fromkeys(("init", "available_resources", "cluster_resources", "get_gpu_ids"), "fleet.compat.ray.cluster"),
    **dict.fromkeys(("is_initialized", "shutdown"), "fleet.client.api"),
    **dict.fromkeys(("ObjectRef", "get", "put"), "fleet.data.values"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(_HOMES[name]), name)
