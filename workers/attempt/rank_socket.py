"""The Unix socket on which a rank and its child processes send the worker messages, one per line."""

import contextlib
import itertools
import json
import socket
from collections.abc import Callable
from pathlib import Path

from workers.attempt.context import AttemptContext

Reply = Callable[[object], None]

_BURST_LINES = 4
_READ_PAUSE_S = 0.002
"""The pause between reads in a burst of reports. Waking the worker for each would be the rank's main cost."""


class RankSocket:
    def __init__(self, ctx: AttemptContext, path: Path, handle: Callable[[bytes, Reply], None]) -> None:
        self._ctx, self._node, self._path, self._handle = ctx, ctx.node, path, handle
        self._peers: dict[socket.socket, bytes] = {}
        """The connections, oldest first, each with the incomplete line that has been read from it."""
        self._unread: set[socket.socket] = set()
        self.held = False
        self._listener = self._bind()

    def repair(self) -> None:
        """Bind again if a cleaner of temporary files has removed the socket, since a rank's new threads need it."""
        with contextlib.suppress(OSError):
            if not self._path.exists() and self._node.sockets.ensure() == self._path.parent:
                listener = self._bind()
                self._accept()
                self._node.loop.remove_reader(self._listener)
                self._listener.close()
                self._listener = listener

    def close(self) -> None:
        """Handle every message that was sent before the rank exited, and then close the socket."""
        self._accept()
        for peer in list(self._peers):
            self._take_all(peer)
            self._drop(peer)
        self._node.loop.remove_reader(self._listener)
        self._listener.close()
        self._path.unlink(missing_ok=True)

    def _bind(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._path))
        listener.listen(128)
        listener.setblocking(False)
        self._node.loop.add_reader(listener, self._connected)
        return listener

    def _connected(self) -> None:
        with self._ctx.guard():  # The worker may have run out of descriptors.
            self._accept()

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                peer, _ = self._listener.accept()
                peer.setblocking(False)
                self._peers[peer] = b""
                self._unread.add(peer)
                self._listen(peer)

    def _listen(self, peer: socket.socket) -> None:
        self.held = False
        if peer in self._peers:
            self._node.loop.add_reader(peer, self._readable, peer)

    def _readable(self, peer: socket.socket) -> None:
        if self._node.writer.full:
            # The socket then fills and the rank's next report blocks, which bounds unconsumed reports.
            self.held = True
            self._node.loop.remove_reader(peer)
            self._node.writer.when_room(lambda: self._listen(peer))
        elif (data := self._take(peer)).count(b"\nR") + data.count(b"\nL") >= _BURST_LINES and len(data) < 1 << 16:
            self._node.loop.remove_reader(peer)
            self._node.loop.call_later(_READ_PAUSE_S, self._listen, peer)

    def _take_all(self, peer: socket.socket, reads: int = 64) -> None:
        for _ in range(reads):
            if not self._take(peer):
                break

    def _take(self, peer: socket.socket) -> bytes:
        if peer in self._unread:
            # A rank whose message was interrupted goes on over a new connection, and its reports must stay in order.
            self._unread.remove(peer)
            for older in list(itertools.takewhile(lambda other: other is not peer, self._peers)):
                self._take_all(older, reads=4)
        try:
            data = peer.recv(1 << 18)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""
        if not data:
            self._drop(peer)
            return b""

        def reply(answer: object) -> None:
            self._node.start(self._send(peer, json.dumps(answer).encode() + b"\n"))

        *lines, self._peers[peer] = (self._peers[peer] + data).split(b"\n")
        for line in lines:
            self._handle(line, reply)
        return data

    async def _send(self, peer: socket.socket, data: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):  # The rank has closed this connection.
            await self._node.loop.sock_sendall(peer, data)

    def _drop(self, peer: socket.socket) -> None:
        if self._peers.pop(peer, None) is not None:
            self._unread.discard(peer)
            self._node.loop.remove_reader(peer)
            self._node.loop.remove_writer(peer)
            peer.close()
