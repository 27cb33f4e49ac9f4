"""The commands that start and stop a whole fleet."""

import os
import time
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from fleet.cli.common import AsJson, print_json
from fleet.cli.node_options import Cpus, Custom, Gpus, amounts
from fleet.model.errors import SpecError, UnavailableError
from fleet.system.settings import Settings

_WARM_WAIT_S = 300.0


def up(
    nodes: Annotated[int | None, Option(metavar="N", min=1, max=64, help="Workers to start. Default: 1.")] = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    resource: Custom = None,
    slurm: Annotated[bool, Option("--slurm", help="Inside a Slurm allocation: use all of its nodes.")] = False,
    drain_before: Annotated[
        str | None, Option(metavar="TIME", help="With --slurm: stop this long before the time limit. Default: 5m.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Start the local fleet, and keep it running until `fleet down`. Sizes are for each node."""
    from fleet.local.local_fleet import Shape

    amounts(cpus, resource)
    if slurm and (nodes, cpus, gpus) != (None, None, None):
        raise SpecError("with --slurm, the allocation decides the nodes, CPUs and GPUs; ask sbatch or salloc for them")
    if drain_before is not None and not slurm:
        raise SpecError("--drain-before goes with --slurm")
    current = _local_backend()
    local = current.local
    if slurm:
        from fleet.local import slurm_launch
        from fleet.model.fields import seconds

        before_s = None if drain_before is None else seconds("--drain-before", drain_before)
        with slurm_launch.starting(local, resource or [], before_s) as require_no_failure:
            found = _await_nodes(current, require_no_failure)
    else:
        shape = current.shape = Shape(nodes or 1, cpus, gpus, tuple(resource or ()))
        if local.running and shape != Shape() and local.info.shape != shape:
            raise SpecError("the local fleet is already running at another size; `fleet down` stops it")
        current.redis()
        found = _await_nodes(current, lambda: None)
        local.pin.touch()
    if as_json:
        print_json({"redis_url": local.info.redis_url, "storage": local.info.storage, "nodes": found})
    else:
        print(f"the local fleet is up, with {', '.join(node['name'] for node in found)}; `fleet down` stops it")


def _await_nodes(current: Any, require_no_failure: Callable[[], None]) -> list[dict[str, Any]]:
    """Wait until all are warm, for as long as more keep coming."""
    from fleet.client import views

    local = current.local
    info, deadline, most = local.info, time.monotonic() + _WARM_WAIT_S, 0
    allocation = local.allocations.current()
    while True:
        require_no_failure()
        if not local.running:
            raise UnavailableError(local.why_stopped())
        found = [views.node(record) for record in current.nodes() if record["since"] >= info.started_at]
        if (warm := sum(node["state"] == "ready" and node["warm"] for node in found)) >= info.shape.nodes:
            return found
        if warm > most:
            most, deadline = warm, time.monotonic() + _WARM_WAIT_S
        if time.monotonic() > deadline:
            logs = allocation.folder if allocation else local.folder
            raise UnavailableError(f"the local fleet's workers have not joined; see the logs in {logs}")
        time.sleep(0.05)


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
