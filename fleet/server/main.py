"""Starting the dashboard."""

import contextlib
import os

import uvicorn

from fleet.client.direct.backend import DirectBackend
from fleet.local.local_fleet import LocalFleet, LocalFleetInfo, Shape
from fleet.model.errors import SpecError, UnavailableError
from fleet.server import app
from fleet.server.auth import Access
from fleet.server.listening import http_config, listen
from fleet.store.redis.address import Address
from fleet.system import files, logs, network, server_login
from fleet.system.settings import Settings

_SHORTEST_TOKEN = 16
_ADVICE = "`openssl rand -hex 24` makes one"


class _WatchedFleet(LocalFleet):
    """The dashboard watches the local fleet without being its client, so it neither starts it nor keeps it up."""

    def attach(self, start: Shape | None) -> LocalFleetInfo | None:
        if self.running:
            with files.locked(self.folder / "change", shared=True):  # A starting fleet has yet to write its info.
                if self.running:
                    return self.info
        if start:
            raise UnavailableError("the local fleet is not running; `fleet up` starts it")
        return None


def serve(host: str, port: int) -> None:
    if login := server_login.current():
        raise SpecError(f"this fleet's dashboard is at {login.url}; for the local fleet's, run `fleet logout` first")
    settings, token = Settings.load(), _take_token()
    if settings.redis_url:
        Address(settings.redis_url)  # A malformed one is an error now. A Redis that is away is only a banner.
    refusal = f"other machines can reach {host}, so set FLEET_UI_TOKEN first; {_ADVICE}"
    listener = listen(host, port, unless_loopback=None if token else refusal)
    loopback = network.is_loopback(listener.getsockname()[0])
    logs.configure(service="ui")
    access = Access(token, host if loopback else None) if token else Access.for_owner(host)
    backend = DirectBackend(settings)
    backend.local = backend.local and _WatchedFleet(settings)
    pages = app.create(backend, lambda: contextlib.closing(DirectBackend(settings)), access)
    config = http_config(pages, timeout_graceful_shutdown=3)
    print(f"the dashboard is at {access.link(host, listener.getsockname()[1])}", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def _take_token() -> str | None:
    """Take the token out of the environment, which a local fleet that is started from here would inherit."""
    token = os.environ.pop("FLEET_UI_TOKEN", "").strip()
    if token and not (len(token) >= _SHORTEST_TOKEN and token.isascii() and token.isprintable()):
        raise SpecError(f"FLEET_UI_TOKEN should be {_SHORTEST_TOKEN} or more printable ASCII characters; {_ADVICE}")
    return token or None
