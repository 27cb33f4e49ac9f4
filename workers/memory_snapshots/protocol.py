"""How one node reads another's memory snapshots over TCP. Nothing can be written this way.

Each message is a line of JSON. The server opens with a challenge, the client names a job and answers with a challenge
of its own, and the server answers that. Both sides so prove that they know the job's key, and neither sends it. Each
`Request` is then answered with a `size` and that many bytes, or with an `error`.
"""

import hmac
import json
import os
import socket
from dataclasses import dataclass
from typing import Any, Literal

_LONGEST_LINE = 1 << 14


@dataclass(frozen=True)
class Request:
    what: Literal["list", "blocks", "bytes"]
    snapshot_id: str
    rank: int
    name: str = ""
    start: int = 0
    stop: int = 0


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self._reader = connection, connection.makefile("rb")

    def send(self, **message: object) -> None:
        self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        line = self._reader.readline(_LONGEST_LINE)
        try:
            message = dict(json.loads(line))
        except (ValueError, TypeError, RecursionError):
            raise ConnectionError("it does not speak Fleet's protocol" if line else "it has hung up") from None
        if "error" in message:
            raise ConnectionError(message["error"])
        return message

    def read(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) < size:
            raise ConnectionError("it has hung up")
        return data

    def close(self) -> None:
        self._reader.close()
        self.socket.close()


def challenge() -> str:
    return os.urandom(16).hex()


def proof(key: str, side: Literal["client", "server"], asked: object) -> str:
    return hmac.new(key.encode(), f"{side} {asked!a}".encode(), "sha256").hexdigest()


def is_proof(given: object, key: str, side: Literal["client", "server"], asked: object) -> bool:
    return hmac.compare_digest(str(given).encode(errors="replace"), proof(key, side, asked).encode())
