"""The commands that run a fleet's services."""

import importlib
import os
import socket
import sys
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from fleet.cli.common import check_names, pairs
from fleet.cli.node_options import Cpus, Custom, Gpus, amounts
from fleet.model.errors import SpecError
from fleet.system import processes, server_login
from fleet.system.settings import Settings

Http = Annotated[str | None, Option(metavar="[HOST:]PORT", help="Serve /metrics, /healthz and /readyz here.")]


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
    spot_notices: Annotated[
        bool, Option("--spot-notices", help="On an EC2 spot instance: drain and stop when EC2 takes it back.")
    ] = False,
    stretch: Annotated[bool, Option(hidden=True)] = False,
    share: Annotated[str, Option(hidden=True)] = "0/1",
) -> None:
    """Run this machine's worker for the fleet at FLEET_REDIS_URL."""
    name = socket.gethostname() if name is None else name
    if not (0 < len(name) <= 100 and all(c.isascii() and (c.isalnum() or c in "._-") for c in name)):
        raise SpecError(f"a node's name is 1 to 100 letters, digits, dots, dashes and underscores (got {name!r})")
    custom, labels = amounts(cpus, resource), pairs("--label", label)
    if pool != "default":
        check_names(pool=pool)
    settings = _settings(health_check=health_check, run_as=run_as, http=http)
    if spot_notices and not _watch_spot_notices():
        print("fleet: EC2 is taking this instance back, so its worker does not start", file=sys.stderr)
        return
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


def _watch_spot_notices() -> bool:
    """Returns False if the notice has already come, as when a worker that it has stopped is restarted."""
    from fleet.capacity.spot import SpotNotices

    notices = SpotNotices()
    if notices.has_come():
        return False
    notices.watch()
    return True


def _settings(**options: Any) -> Settings:
    """An option that is given wins over its variable."""
    server_login.ignore()
    return replace(Settings.load(), **{name: value for name, value in options.items() if value})


def _size(given: str | None) -> int | None:
    if given is None:
        return None
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return int(TypeAdapter(ByteSize).validate_python(given))
    except ValidationError:
        raise SpecError(f"--memory takes a size such as 64GiB (got {given!r})") from None
