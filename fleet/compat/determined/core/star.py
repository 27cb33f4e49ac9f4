"""Connections from a group's ranks to its first, for Python values.

A Core API program may have no process group, or make its own later, so these do not go through torch. Nor do they go
through Redis, since a program may exchange values at every step.
"""

import contextlib
import hmac
import os
import pickle
import resource
import socket
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

Invitation = tuple[str, int, bytes]
"""Where the first rank listens, and the secret that shows a caller to be of its group."""

_SECRET_BYTES, _RANK_BYTES = 32, 4
_GREETING_S = 10.0
"""How long a caller has to send the secret, so that a stranger cannot hold up the group."""


class Star:
    def __init__(self, rank: int, size: int, host: str, share: Callable[[Invitation | None], Invitation]) -> None:
        """`share` is given the invitation on the first rank, and returns it on every rank."""
        self._rank = rank
        self._peers = _host(size, host, share) if rank == 0 else {0: _join(rank, share(None))}

    def gather(self, value: Any) -> list[Any] | None:
        """Returns on no rank until all have called it."""
        gathered = self._collect(value)
        self.broadcast(None)
        return gathered

    def allgather(self, value: Any) -> list[Any]:
        return list(self.broadcast(self._collect(value)))

    def broadcast(self, value: Any) -> Any:
        if self._rank:
            return self._receive(0)
        data = pickle.dumps(value)
        for peer in self._peers.values():
            peer.send_bytes(data)
        return value

    def has_broadcast(self) -> bool:
        """Whether `broadcast` would return at once. The first rank does not call this."""
        return self._peers[0].poll()

    def close(self) -> None:
        for peer in self._peers.values():
            peer.close()

    def _collect(self, value: Any) -> list[Any] | None:
        if self._rank == 0:
            return [value, *map(self._receive, sorted(self._peers))]
        self._peers[0].send_bytes(pickle.dumps(value))
        return None

    def _receive(self, rank: int) -> Any:
        try:
            return pickle.loads(self._peers[rank].recv_bytes())
        except EOFError:
            raise ConnectionError(f"rank {rank} of the group has ended, and this rank was waiting for it") from None


def _host(size: int, host: str, share: Callable[[Invitation | None], Invitation]) -> dict[int, Connection]:
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(allowed + size, most), most))
    secret, peers = os.urandom(_SECRET_BYTES), dict[int, Connection]()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family, backlog=size) as listener:
        listener.settimeout(None)
        share((host, listener.getsockname()[1], secret))
        while len(peers) < size - 1:
            with listener.accept()[0] as caller, contextlib.suppress(OSError):
                caller.settimeout(_GREETING_S)
                greeting = caller.recv(_SECRET_BYTES + _RANK_BYTES, socket.MSG_WAITALL)
                if hmac.compare_digest(greeting[:_SECRET_BYTES], secret):
                    peers[int.from_bytes(greeting[_SECRET_BYTES:])] = _connection(caller)
    return peers


def _join(rank: int, invitation: Invitation) -> Connection:
    host, port, secret = invitation
    with socket.create_connection((host, port), timeout=None) as connected:
        connected.sendall(secret + rank.to_bytes(_RANK_BYTES))
        return _connection(connected)


def _connection(connected: socket.socket) -> Connection:
    connected.settimeout(None)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(connected.detach())
