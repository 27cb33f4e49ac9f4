"""The commands that start and stop a fleet's processes."""

import importlib
import math
import os
import socket
import sys
import time
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from fleet.cli.common import AsJson, amount, check_names, pairs, print_json
from fleet.model.errors import SpecError, UnavailableError
from fleet.system import processes, server_login
from fleet.system.settings import Settings

Cpus = Annotated[float | None, Option(metavar="C", min=0, help="CPUs to offer. Default: those found.")]
Gpus = Annotated[int | None, Option(metavar="G", min=0, help="GPUs to offer. Default: those found.")]
Custom = Annotated[list[str] | None, Option(metavar="K=N", help="A custom resource to offer.")]
Http = Annotated[str | None, Option(metavar="[HOST:]PORT", help="Serve /metrics, /healthz and /readyz here.")]

_WARM_WAIT_S = 300.0


def up(
    nodes: Annotated[int | None, Option(metavar="N", min=1, max=64, help="Workers to start. Default: 1.")] = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    resource: Custom = None,
    as_json: AsJson = False,
) -> None:
    """Start the local fleet, and keep it running until `fleet down`. Sizes are for each node."""
    from fleet.client import views
    from fleet.local.local_fleet import Shape

    _amounts(cpus, resource)
    current = _local_backend()
    local = current.local
    shape = current.shape = Shape(nodes or 1, cpus, gpus, tuple(resource or ()))
    if local.running and shape != Shape() and local.info.shape != shape:
        raise SpecError("the local fleet is already running at another size; `fleet down` stops it")
    current.redis()
    info, deadline = local.info, time.monotonic() + _WARM_WAIT_S
    while True:
        if not local.running:
            raise UnavailableError(local.why_stopped())
        found = [views.node(record) for record in current.nodes() if record["since"] >= info.started_at]
        if sum(node["state"] == "ready" and node["warm"] for node in found) >= info.shape.nodes:
            break
        if time.monotonic() > deadline:
            raise UnavailableError(f"the local fleet's workers have not joined; see the logs in {local.folder}")
        time.sleep(0.05)
    local.pin.touch()
    if as_json:
        print_json({"redis_url": info.redis_url, "storage": info.storage, "nodes": found})
    else:
        print(f"the local fleet is up, with {', '.join(node['name'] for node in found)}; `fleet down` stops it")


def down() -> None:
    """Stop the local fleet. Unfinished jobs go on when it next starts."""
    current = _local_backend()
    if not current.local.stop():
        print("the local fleet is not running")
        return
    waiting = [record["id"] for record in current.jobs() if record["state"] in ("queued", "running")]
    print("the local fleet has stopped")
    if waiting:
        print(f"unfinished jobs go on when it next starts, unless cancelled: {', '.join(waiting)}")


def coordinator(http: Http = None) -> None:
    """Run a coordinator for the fleet at FLEET_REDIS_URL. Of several, one leads and the rest stand by."""
    from fleet.coordinator.main import serve

    processes.keep_private()
    processes.raise_file_limit()
    serve(_settings(http=http))
    sys.stderr.flush()
    os._exit(0)  # An orderly exit would wait for threads that are blocked on storage or Redis.


def worker(
    name: Annotated[str | None, Option(help="Unique in the fleet. Default: the host's name.")] = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="Memory to offer, such as 64GiB.")] = None,
    resource: Custom = None,
    label: Annotated[list[str] | None, Option(metavar="K=V", help="A label that jobs can select.")] = None,
    pool: Annotated[str, Option(metavar="NAME", help="Take only the jobs that name this pool.")] = "default",
    health_check: Annotated[
        str | None, Option(metavar="COMMAND", help="Run now and then; while it fails, the node gets no work.")
    ] = None,
    run_as: Annotated[str | None, Option(metavar="USER", help="Run jobs' processes as this user.")] = None,
    http: Http = None,
    stretch: Annotated[bool, Option(hidden=True)] = False,
    share: Annotated[str, Option(hidden=True)] = "0/1",
) -> None:
    """Run this machine's worker for the fleet at FLEET_REDIS_URL."""
    name = socket.gethostname() if name is None else name
    if not (0 < len(name) <= 100 and all(c.isascii() and (c.isalnum() or c in "._-") for c in name)):
        raise SpecError(f"a node's name is 1 to 100 letters, digits, dots, dashes and underscores (got {name!r})")
    custom, labels = _amounts(cpus, resource), pairs("--label", label)
    if pool != "default":
        check_names(pool=pool)
    settings = _settings(health_check=health_check, run_as=run_as, http=http)
    sys.path.insert(0, processes.INSTALL_ROOT)  # Import Fleet's `workers`, even if PYTHONPATH has another.
    importlib.import_module("workers")
    del sys.path[0]
    from workers.main import NodeResources, serve

    part, parts = map(int, share.split("/"))
    offered = NodeResources.detect(
        cpus=cpus,
        gpus=gpus,
        memory=_size(memory),
        custom=custom,
        labels=labels,
        pool=pool,
        stretch=stretch,
        share=(part, parts),
    )
    serve(settings, name, offered)


def _settings(**options: Any) -> Settings:
    """An option that is given wins over its variable."""
    server_login.ignore()
    return replace(Settings.load(), **{name: value for name, value in options.items() if value})


def _local_backend() -> Any:
    """FLEET_REDIS_URL may be set to the local fleet's own address, for a Celery application."""
    from fleet.client import connection
    from fleet.client.direct.backend import as_direct
    from fleet.local.local_fleet import LocalFleet

    settings = Settings.load()
    if (info := LocalFleet(settings).info) and info.redis_url == settings.redis_url:
        del os.environ["FLEET_REDIS_URL"]
    current = as_direct(connection.current())
    if current.local is None:
        raise SpecError("this command is for the local fleet, but FLEET_REDIS_URL names another; unset it first")
    return current


def _amounts(cpus: float | None, resource: list[str] | None) -> dict[str, float]:
    if cpus is not None and not math.isfinite(cpus):
        raise SpecError(f"--cpus takes a number (got {cpus})")
    custom = {}
    for key, value in pairs("--resource", resource).items():
        if key.lower() in ("cpu", "gpu", "memory"):
            raise SpecError(f"{key} is not a custom resource; use --cpus, --gpus or --memory")
        custom[key] = amount(f"--resource {key}", value)
    return custom


def _size(given: str | None) -> int | None:
    if given is None:
        return None
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return int(TypeAdapter(ByteSize).validate_python(given))
    except ValidationError:
        raise SpecError(f"--memory takes a size such as 64GiB (got {given!r})") from None
