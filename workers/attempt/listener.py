"""A listening Unix socket in the worker's event loop, for the processes of one attempt."""

import contextlib
import socket
from collections.abc import Callable
from pathlib import Path

from workers.attempt.context import AttemptContext


class Listener:
    def __init__(self, ctx: AttemptContext, path: Path, connected: Callable[[socket.socket], None]) -> None:
        self._ctx, self._path, self._connected = ctx, path, connected
        self._socket = self._bind()

    def repair(self) -> None:
        """Bind again if a cleaner of temporary files has removed the socket, since new threads and children need it."""
        with contextlib.suppress(OSError):
            if not self._path.exists() and self._ctx.node.sockets.ensure() == self._path.parent:
                replacement = self._bind()
                self._stop_listening()
                self._socket = replacement

    def close(self) -> None:
        self._stop_listening()
        self._path.unlink(missing_ok=True)

    def _bind(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._path))
        listener.listen(128)
        listener.setblocking(False)
        self._ctx.node.loop.add_reader(listener, self._readable)
        return listener

    def _stop_listening(self) -> None:
        """Connections that have already been made are accepted first."""
        self._accept()
        self._ctx.node.loop.remove_reader(self._socket)
        self._socket.close()

    def _readable(self) -> None:
        with self._ctx.guard():  # The worker may have run out of descriptors.
            self._accept()

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                self._connected(self._socket.accept()[0])
