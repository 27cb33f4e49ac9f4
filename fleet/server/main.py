"""Starting the dashboard."""

import contextlib
import os
import socket

import uvicorn

from fleet.model.errors import FleetError, SpecError
from fleet.server import app
from fleet.server.auth import Access
from fleet.server.passive_backend import PassiveBackend
from fleet.store.redis.address import Address
from fleet.system import logs, network
from fleet.system.settings import Settings

_SHORTEST_TOKEN = 16
_ADVICE = "`openssl rand -hex 24` makes one"


def serve(host: str, port: int) -> None:
    settings, token = Settings.load(), _take_token()
    if settings.redis_url:
        Address(settings.redis_url)  # A malformed one is an error now. A Redis that is away is only a banner.
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        loopback = network.is_loopback(str(address[0]))
        if not (loopback or token):
            raise SpecError(f"other machines can reach {host}, so set FLEET_UI_TOKEN first; {_ADVICE}")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise FleetError(f"cannot listen on {host!r}, port {port}: {error}; choose another --host or --port") from None
    logs.configure(service="ui")
    access = Access(token, host if loopback else None) if token else Access.for_owner(host)
    backend = PassiveBackend(settings)
    config = uvicorn.Config(
        app.create(backend, backend.starting, access),
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=3,
    )
    print(f"the dashboard is at {access.link(host, listener.getsockname()[1])}", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def _take_token() -> str | None:
    """Take the token out of the environment, which a local fleet that is started from here would inherit."""
    token = os.environ.pop("FLEET_UI_TOKEN", "").strip()
    if token and not (len(token) >= _SHORTEST_TOKEN and token.isascii() and token.isprintable()):
        raise SpecError(f"FLEET_UI_TOKEN should be {_SHORTEST_TOKEN} or more printable ASCII characters; {_ADVICE}")
    return token or None
