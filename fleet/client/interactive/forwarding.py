"""Makes a port on a rank's node reachable on this machine's loopback."""

import contextlib
import errno
import itertools
import socket
import time
from collections.abc import Callable
from typing import NoReturn

from fleet.client.display import console
from fleet.client.interactive.tunnel import Tunnel
from fleet.client.job import Job
from fleet.model import limits
from fleet.model.errors import FleetError, SpecError
from fleet.system import network, processes
from fleet.system.multiplexer import Multiplexer, in_thread

_CROWDED_S = 0.05


def forward(job: Job, rank: int, port: int, local_port: int | None, on_ready: Callable[[int], None]) -> NoReturn:
    """Goes on until the tunnel ends. The local port is by default the same one if that is free, or else any."""
    processes.raise_file_limit()
    with contextlib.closing(Tunnel(job, rank)) as tunnel:
        is_here = tunnel.open(job._backend.open_forward, port)["network"] == network.namespace_id()
        if is_here and local_port == port:
            raise SpecError(f"the rank is on this machine, so port {port} would be forwarded to itself")
        choices = [local_port] if local_port is not None else [0] if is_here else [port, 0]
        with _listen(choices) as listener:
            in_thread(_accept, listener, tunnel.multiplexer)
            on_ready(listener.getsockname()[1])
            try:
                while True:
                    console.say(tunnel.next_message()["problem"])
            finally:
                with contextlib.suppress(OSError):
                    listener.shutdown(socket.SHUT_RDWR)


def _listen(ports: list[int]) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", ports[0]), backlog=limits.FORWARDED_CONNECTIONS)
    except OSError as error:
        if ports[1:]:
            return _listen(ports[1:])
        raise FleetError(f"cannot listen on port {ports[0]}: {error}; choose another --local-port") from None


def _accept(listener: socket.socket, multiplexer: Multiplexer) -> None:
    for number in itertools.count():
        while len(multiplexer.streams) >= limits.FORWARDED_CONNECTIONS:
            time.sleep(_CROWDED_S)
        try:
            connection, _ = listener.accept()
        except OSError as error:
            if error.errno in (errno.EBADF, errno.EINVAL):  # It has been closed.
                return
            time.sleep(_CROWDED_S)
            continue
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream = multiplexer.stream(number)
        multiplexer.tell(connect=number)
        in_thread(stream.join_to, connection)
