"""Moves bytes between a socket and one end of a tunnel. The client and the worker each run one relay."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from fleet.model import limits
from fleet.model.errors import UnavailableError
from fleet.model.tunnels import Received
from fleet.system.multiplexer import in_thread

T = TypeVar("T")

_WAIT_S = 2.0
"""Each call also shows the other end that this one is alive."""
_FULL_S, _RETRY_S = 0.02, 0.25


class Relay:
    def __init__(
        self, connection: socket.socket, send: Callable[[int, bytes], bool], receive: Callable[[int, float], Received]
    ) -> None:
        """`send` and `receive` are as `Backend` has them. Both take an offset, so either can be repeated."""
        self._socket, self._send, self._receive = connection, send, receive
        self._stopped = threading.Event()

    def run(self) -> str | None:
        """Returns why the tunnel has ended, or None once the socket has ended and all of its bytes are sent."""
        outcomes: queue.SimpleQueue[str | Exception | None] = queue.SimpleQueue()

        def report(direction: Callable[[], str | None]) -> None:
            try:
                outcomes.put(direction())
            except Exception as error:
                outcomes.put(error)

        in_thread(report, self._outward), in_thread(report, self._inward)
        outcome = outcomes.get()
        self._stopped.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _outward(self) -> None:
        offset = 0
        with contextlib.suppress(ConnectionError):
            while data := self._socket.recv(limits.TUNNEL_CHUNK_BYTES):
                while not self._patiently(self._send, offset, data):
                    if self._stopped.wait(_FULL_S):
                        return
                offset += len(data)

    def _inward(self) -> str | None:
        offset, ended = 0, None
        while not (ended or self._stopped.is_set()):
            data, ended = self._patiently(self._receive, offset, _WAIT_S)
            offset += len(data)
            with contextlib.suppress(ConnectionError):  # The socket's last bytes may have yet to be sent.
                self._socket.sendall(data)
        return ended

    def _patiently(self, call: Callable[..., T], *arguments: object) -> T:
        began = time.monotonic()
        while True:
            try:
                return call(*arguments)
            except UnavailableError:
                if time.monotonic() - began > limits.TUNNEL_SILENT_S or self._stopped.wait(_RETRY_S):
                    raise
