"""Carries many streams of bytes, and messages in JSON, over one socket.

A stream's writer may be only a window ahead of its reader. So the thread that reads the socket never waits for a
stream's reader, and a slow stream holds up no other.
"""

import contextlib
import json
import os
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from fleet.model import limits

CHUNK_BYTES = 64 * limits.KIB
_HEADER = struct.Struct("!BII")
"""A frame's kind, stream and length."""
_MESSAGE, _DATA, _CREDIT, _END, _CLOSE = range(5)


def in_thread(action: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=action, args=arguments, name="tunnel", daemon=True)
    thread.start()
    return thread


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # Another program has left it non-blocking.
            select.select([], [descriptor], [])


class Multiplexer:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._sending = connection, threading.Lock()
        self.streams: dict[int, Stream] = {}
        self.frames = 0
        """How many have passed, either way."""

    def stream(self, number: int) -> "Stream":
        """Each end must make its stream before any of the other end's frames for it arrive."""
        self.streams[number] = made = Stream(self, number)
        return made

    def tell(self, **message: object) -> None:
        self.send(_MESSAGE, 0, json.dumps(message).encode())

    def send(self, kind: int, number: int, body: bytes = b"") -> None:
        with self._sending, contextlib.suppress(OSError):  # `run` sees that the socket has ended.
            self.frames += 1
            self._socket.sendall(_HEADER.pack(kind, number, len(body)) + body)

    def run(self, on_message: Callable[[dict[str, Any]], object]) -> None:
        """Read the socket to its end, and then close every stream."""
        try:
            with contextlib.suppress(OSError), self._socket.makefile("rb") as file:
                while len(header := file.read(_HEADER.size)) == _HEADER.size:
                    kind, number, length = _HEADER.unpack(header)
                    if len(body := file.read(length)) < length:
                        return
                    self.frames += 1
                    if kind == _MESSAGE:
                        on_message(json.loads(body))
                    elif stream := self.streams.get(number):
                        stream.take(kind, body)
        finally:
            for stream in list(self.streams.values()):
                stream.take(_CLOSE)


class Stream:
    """One thread may read it while another writes."""

    def __init__(self, multiplexer: Multiplexer, number: int) -> None:
        self._multiplexer, self._number = multiplexer, number
        self._changed = threading.Condition()
        self._unread: deque[bytes] = deque()
        self._credit, self._owed = limits.TUNNEL_WINDOW_BYTES, 0
        self._has_sent_all = self._has_got_all = self._closed = False

    def take(self, kind: int, body: bytes = b"") -> None:
        with self._changed:
            if kind == _DATA:
                self._unread.append(body)
            elif kind == _CREDIT:
                self._credit += int.from_bytes(body)
            else:
                self._has_got_all, self._closed = True, self._closed or kind == _CLOSE
            self._changed.notify_all()

    def copy_to(self, write: Callable[[bytes], object]) -> None:
        """Pass on all that arrives, until the stream ends. If `write` raises OSError, the stream is closed."""
        try:
            while data := self._read():
                write(data)
        except OSError:
            self.close()

    def copy_from(self, read: Callable[[int], bytes]) -> None:
        """Send all that `read` gives, and then the end. If it raises OSError, the stream is closed."""
        try:
            while data := read(CHUNK_BYTES):
                self._write(data)
        except OSError:
            self.close()
            return
        self._multiplexer.send(_END, self._number)
        with self._changed:
            self._has_sent_all = True
            self._changed.notify_all()

    def join_to(self, connection: socket.socket) -> None:
        """Copy both ways until both have ended, or either side has gone. Then close both."""
        with connection:
            sending = in_thread(self.copy_from, connection.recv)
            self.copy_to(connection.sendall)
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
            with self._changed:
                self._changed.wait_for(lambda: self._has_sent_all or self._closed)
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            sending.join()
        self.close()

    def close(self) -> None:
        """The other end can still read what has been sent."""
        self.take(_CLOSE)
        if self._multiplexer.streams.pop(self._number, None):
            self._multiplexer.send(_CLOSE, self._number)

    def _read(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._unread or self._has_got_all)
            data = self._unread.popleft() if self._unread else b""
        self._owed += len(data)
        if self._owed >= limits.TUNNEL_WINDOW_BYTES // 4:
            self._multiplexer.send(_CREDIT, self._number, self._owed.to_bytes(4))
            self._owed = 0
        return data

    def _write(self, data: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._credit >= len(data) or self._closed)
            if self._closed:
                raise BrokenPipeError
            self._credit -= len(data)
        self._multiplexer.send(_DATA, self._number, data)
