"""The `ui` command, which serves the dashboard."""

from importlib.util import find_spec
from typing import Annotated

from typer import Option

from fleet.model.errors import FleetError
from fleet.system import processes, versions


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
