"""The `flower` command, which serves Celery's monitor for this fleet."""

import importlib.util
import os
import sys
from typing import Annotated

from typer import Option

from fleet.model.errors import SpecError, UnavailableError


def flower(
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Beyond loopback, FLEET_FLOWER_AUTH must be set.")
    ] = "127.0.0.1",
    port: Annotated[int, Option("--port", metavar="PORT", min=1, max=65535, help="The port to listen on.")] = 5555,
) -> None:
    """Run Flower, which shows each rank as a Celery task, and can terminate it."""
    if importlib.util.find_spec("flower") is None:
        raise UnavailableError('Flower is not installed; run `pip install ".[flower]"` in a checkout of Fleet')
    from fleet.client import connection
    from fleet.client.direct.backend import as_direct
    from fleet.server.auth import Access
    from fleet.store.redis.address import Address
    from fleet.system import logs, network, processes, versions

    for name in ("flower", "celery", "kombu"):
        versions.require_module(name)
    login = os.environ.get("FLEET_FLOWER_AUTH", "").strip() or None
    if login and not all(login.partition(":")):
        raise SpecError("FLEET_FLOWER_AUTH should be USER:PASSWORD, with neither empty")
    if not (login or network.is_loopback(host)):
        raise SpecError(
            f"--host {host!r} is not loopback, so Flower needs a login; set FLEET_FLOWER_AUTH=USER:PASSWORD"
        )
    current = as_direct(connection.current())
    if current.redis(start=False) is None:
        raise UnavailableError("no fleet is running here; start one with `fleet up`, or set FLEET_REDIS_URL")
    local = current.local
    info = local.info if local else None

    def check() -> None:
        """Stop Flower when its local fleet stops, since the next one may have another address."""
        if local and not (local.running and local.info == info):
            raise UnavailableError(local.why_stopped())

    from fleet.server import flower as server

    processes.keep_private()
    processes.raise_file_limit()
    logs.configure(service="flower")
    access = Access(login, None, basic=True) if login else Access.for_owner(host)
    server.serve(Address(info.redis_url if info else current.settings.required_redis_url()), host, port, access, check)
    connection.close_all()
    sys.stderr.flush()
    os._exit(0)  # Celery's threads may be waiting for Redis.
