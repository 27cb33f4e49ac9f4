"""What the dashboard and the server share: opening a port, and the settings of uvicorn."""

import functools
import socket

import uvicorn

from fleet.model.errors import FleetError, SpecError
from fleet.system import network

http_config = functools.partial(uvicorn.Config, log_config=None, access_log=False, server_header=False, ws="none")


def listen(host: str, port: int, *, unless_loopback: str | None, backlog: int | None = None) -> socket.socket:
    """`unless_loopback` is the refusal to give, before anything is bound, if other machines could reach the host."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if unless_loopback and not network.is_loopback(str(address[0])):
            raise SpecError(unless_loopback)
        return socket.create_server(address, family=family, backlog=backlog)
    except (OSError, UnicodeError) as error:
        raise FleetError(f"cannot listen on {host!r}, port {port}: {error}; choose another --host or --port") from None
