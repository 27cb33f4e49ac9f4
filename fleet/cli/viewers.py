"""The commands that show a fleet in a browser: `ui`, `flower` and `tensorboard`. Each needs an optional package."""

import os
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fleet
from fleet.cli.common import JobId, announce_start
from fleet.client import connection
from fleet.client.direct.backend import as_direct
from fleet.model.errors import FleetError, SpecError, UnavailableError
from fleet.system import processes, terminal, versions


def ui(
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs FLEET_UI_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8265,
) -> None:
    """Serve the dashboard: jobs, their curves and logs, sweeps, the queue and the nodes."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise FleetError('the dashboard needs FastAPI and uvicorn; in a checkout of Fleet, run `pip install ".[ui]"`')
    versions.require_module("fastapi")
    versions.require_module("uvicorn")
    from fleet.server.main import serve

    processes.keep_private()
    processes.raise_file_limit()
    serve(host, port)


def flower(
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Beyond loopback, FLEET_FLOWER_AUTH must be set.")
    ] = "127.0.0.1",
    port: Annotated[int, Option("--port", metavar="PORT", min=1, max=65535, help="The port to listen on.")] = 5555,
) -> None:
    """Run Flower, which shows each rank as a Celery task, and can terminate it."""
    if find_spec("flower") is None:
        raise UnavailableError('Flower is not installed; run `pip install ".[flower]"` in a checkout of Fleet')
    from fleet.server.auth import Access
    from fleet.store.redis.address import Address
    from fleet.system import logs, network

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


def tensorboard(
    job: JobId,
    folder: Annotated[Path, Argument(metavar="[FOLDER]", help="TensorBoard's --logdir.")] = Path("tensorboard"),
    follow: Annotated[bool, Option("--follow", "-f", help="Keep adding to the files until the job ends.")] = False,
) -> None:
    """Write a job's metrics, or each trial's of a sweep, as TensorBoard's event files. Prints their folder."""
    if not (find_spec("tensorboard") and find_spec("tensorboard.compat")):
        raise FleetError('this needs TensorBoard; in a checkout of Fleet, run `pip install ".[tensorboard]"`')
    versions.require_module("tensorboard")
    from fleet.client import tensorboard_export

    record = (handle := fleet.get_job(job))._record()
    if follow:
        announce_start(handle)
    runs = None
    for written, count in tensorboard_export.export(handle._backend, record, folder, following=follow):
        if runs is None:
            print(terminal.plain(str(written)), flush=True)
            print(f"to see it: tensorboard --logdir {terminal.plain(shlex.quote(str(folder)))}", file=sys.stderr)
        runs = count
    if not runs:
        print(f"job {terminal.plain(record['id'])} has reported no metrics", file=sys.stderr)
