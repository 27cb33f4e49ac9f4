"""The Unix socket on which a rank and its child processes send the worker messages, one per line."""

import contextlib
import itertools
import json
import socket
from collections.abc import Callable
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from workers.attempt.context import AttemptContext
from workers.attempt.listener import Listener

Reply = Callable[[object], None]


class WithFile(NamedTuple):
    """An answer with which the rank gets a descriptor of an open file."""

    answer: object
    file: FileIO


_BURST_LINES = 4
_READ_PAUSE_S = 0.002
"""The pause between reads in a burst of reports. Waking the worker for each would be the rank's main cost."""


class RankSocket:
    def __init__(self, ctx: AttemptContext, path: Path, handle: Callable[[bytes, Reply], None]) -> None:
        self._node, self._handle = ctx.node, handle
        self._peers: dict[socket.socket, bytes] = {}
        """The connections, oldest first, each with the incomplete line that has been read from it."""
        self._unread: set[socket.socket] = set()
        self.held = False
        self.listener = Listener(ctx, path, self._connected)

    def close(self) -> None:
        """Close the socket, and handle every message that was sent before the rank exited."""
        self.listener.close()
        for peer in list(self._peers):
            self._take_all(peer)
            self._drop(peer)

    def _connected(self, peer: socket.socket) -> None:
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
            if isinstance(answer, WithFile):
                self._send_with_file(peer, answer)
            else:
                self._node.start(self._send(peer, json.dumps(answer).encode() + b"\n"))

        *lines, self._peers[peer] = (self._peers[peer] + data).split(b"\n")
        for line in lines:
            self._handle(line, reply)
        return data

    def _send_with_file(self, peer: socket.socket, reply: WithFile) -> None:
        data = json.dumps(reply.answer).encode() + b"\n"
        try:
            sent = socket.send_fds(peer, [data], [reply.file.fileno()])
        except OSError:  # A rank that went on without the file would leave its buffer unwritten.
            self._drop(peer)
        else:
            self._node.start(self._send(peer, data[sent:]))

    async def _send(self, peer: socket.socket, data: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):  # The rank has closed this connection.
            await self._node.loop.sock_sendall(peer, data)

    def _drop(self, peer: socket.socket) -> None:
        if self._peers.pop(peer, None) is not None:
            self._unread.discard(peer)
            self._node.loop.remove_reader(peer)
            self._node.loop.remove_writer(peer)
            peer.close()
