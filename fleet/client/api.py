"""The functions of the top-level `fleet` package."""

import warnings
from collections.abc import Mapping
from typing import Any

from fleet.client import connection
from fleet.client.backend import Backend
from fleet.client.submission.runtime_env import runtime_fields
from fleet.local.local_fleet import Shape
from fleet.model.errors import SpecError, UnavailableError
from fleet.system.settings import absolute


def init(
    address: str | None = None,
    *,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    resources: Mapping[str, float] | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    log_to_driver: bool = True,
    ignore_reinit_error: bool = False,
    include_dashboard: bool | None = None,
    object_store_memory: int | None = None,
    namespace: str | None = None,
    logging_level: int | str | None = None,
    configure_logging: bool = True,
) -> None:
    """Choose a fleet and connect to it now. Without this, the first submission does so by the settings.

    `address` is a server's or a Redis's URL, "local", or "auto" for a fleet that is already there. The sizes apply
    when this call starts the local fleet. `runtime_env` gives every job its environment, and its "working_dir".
    `object_store_memory`, `namespace` and the two logging arguments have no meaning here.
    """
    if connection.configured():
        if ignore_reinit_error:
            return
        raise RuntimeError(
            "fleet.init() has been called; call fleet.shutdown() first, or pass ignore_reinit_error=True"
        )
    runtime_env = dict(runtime_env or {})
    folder = runtime_env.pop("working_dir", None)
    if include_dashboard:
        raise SpecError("include_dashboard is not supported; run `fleet ui` for the dashboard")
    for name, amount in {"num_cpus": num_cpus or 0, "num_gpus": num_gpus or 0, **(resources or {})}.items():
        if not 0 <= amount < 1e15:
            raise SpecError(f"{name} should be a number, 0 or more (got {amount!r})")
    custom = tuple(f"{name}={amount}" for name, amount in (resources or {}).items())
    defaults = connection.Defaults(
        address=None if address == "auto" else address,
        shape=Shape(1, num_cpus, num_gpus, custom, stretch=num_cpus is None),
        fields=runtime_fields(runtime_env, "runtime_env"),
        working_dir=folder and absolute(folder),
        show_logs=log_to_driver,
    )
    connection.configure(defaults)
    try:
        _connect(connection.current(), address, sized=defaults.shape != Shape(stretch=True))
    except BaseException:
        connection.configure(None)
        raise


def _connect(backend: Backend, address: str | None, *, sized: bool) -> None:
    info = backend.info()
    if sized and not info.local:
        raise SpecError("num_cpus, num_gpus and resources size the local fleet; this one's workers declare their own")
    if sized and not info.stopped:
        warnings.warn("the local fleet is already running, so it keeps its size; `fleet down` stops it", stacklevel=3)
    if not backend.connect(start=address != "auto"):
        raise UnavailableError("there is no fleet to join: set FLEET_REDIS_URL, or run `fleet up`")


def is_initialized() -> bool:
    return connection.configured()


def shutdown() -> None:
    """Disconnect from the fleet. Jobs carry on. A local fleet that started by itself stops once it has no jobs."""
    connection.configure(None)
    connection.close_all()
