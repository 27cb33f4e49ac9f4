"""`ray.init`, and the questions that programs ask about their cluster."""

import collections
import os
import warnings
from typing import Any

from fleet.client import api, connection, views
from fleet.model.errors import SpecError

_OF_RAYS_PROCESSES = (
    "_memory", "_node_ip_address", "_plasma_directory", "_redis_max_memory", "_redis_password", "_system_config",
    "_temp_dir", "dashboard_host", "dashboard_port", "logging_config", "logging_format",
)  # fmt: skip
"""These configure processes that Fleet does not have."""
_SIZES = ("num_cpus", "num_gpus", "resources")


def init(address: str | None = None, **options: Any) -> None:
    if address and address not in ("auto", "local") and ("://" not in address or address.startswith("ray://")):
        raise SpecError(
            f"{address} is the address of a Ray cluster; leave it out, and choose a fleet with `fleet login` or "
            "FLEET_REDIS_URL"
        )
    for name in _OF_RAYS_PROCESSES:
        options.pop(name, None)
    if options.pop("include_dashboard", None):
        warnings.warn("include_dashboard starts nothing; run `fleet ui` for the dashboard", stacklevel=2)
    if options.pop("local_mode", None):
        warnings.warn("local_mode has no effect: ranks and trials run in processes of their own", stacklevel=2)
    sizes = [name for name in _SIZES if options.get(name) is not None]
    if sizes and address in (None, "auto") and not connection.current().info().local:
        warnings.warn(f"{' and '.join(sizes)} would size a local fleet, and this one has its own size", stacklevel=2)
        options = {name: value for name, value in options.items() if name not in _SIZES}
    # Ray's "auto" joins the cluster that the program was written for. Here that is whichever fleet is set up.
    api.init(None if address == "auto" else address, **options)


def cluster_resources() -> dict[str, float]:
    return _summed("resources")


def available_resources() -> dict[str, float]:
    used = _summed("used")
    return {name: free for name, amount in _summed("resources").items() if (free := amount - used.get(name, 0)) > 0}


def get_gpu_ids() -> list[str]:
    """The GPUs that this rank or trial can see."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "") if "FLEET_JOB_ID" in os.environ else ""
    return visible.split(",") if visible else []


def _summed(key: str) -> dict[str, float]:
    from fleet.system.polling import wait_until

    backend = connection.current()
    backend.connect()
    if backend.info().local:  # Its node joins just after it has started.
        wait_until(lambda: any(node["state"] == "ready" for node in backend.nodes()), 30)
    totals: dict[str, float] = collections.defaultdict(float)
    for node in map(views.node, backend.nodes()):
        for name, amount in node[key].items() if node["state"] == "ready" else ():
            totals[name] += amount
    return dict(totals)
