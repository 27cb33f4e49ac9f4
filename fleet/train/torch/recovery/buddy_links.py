"""A rank's TCP connections to its buddy and from its wards.

Gloo could carry these messages, but each would pass through its threads on both ends, which takes five times as long.
"""

import contextlib
import hmac
import os
import pickle
import secrets
import select
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psutil

from fleet.train.rejoining import PeerReplacedError

_SIZE = struct.Struct("q")
_TOKEN_BYTES = 16
_GREETING_S = 30.0


class BuddyLinks:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._sockets: list[socket.socket] = []
        self._to_buddy: socket.socket | None = None
        self._from_wards: dict[int, socket.socket] = {}

    def connect(self, rank: int, buddies: Sequence[int], gather: Callable[[object], list[Any]]) -> None:
        """Every rank must call it. A connection counts only if it begins with the token that a ward has announced."""
        former, self._sockets, self._from_wards = self._sockets, [], {}
        for each in former:
            each.close()
        family, host = _own_address()
        token = secrets.token_bytes(_TOKEN_BYTES)
        with self._kept(socket.create_server((host, 0), family=family, backlog=len(buddies))) as listener:
            everyones = gather((family, listener.getsockname()[:2], token))
            wards = {ward: everyones[ward][2] for ward, buddy in enumerate(buddies) if buddy == rank}
            family, address, _ = everyones[buddies[rank]]
            with _as_lost_peer():
                self._to_buddy = self._kept(socket.socket(family))
                self._to_buddy.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._to_buddy.connect(address)
                self._to_buddy.sendall(token)
                while len(self._from_wards) < len(wards):
                    self._accept(listener, wards)
        for each in (self._to_buddy, *self._from_wards.values()):
            each.setblocking(False)

    def exchange(self, value: object) -> dict[int, Any]:
        """Send a value to the buddy, and return each ward's. Large ones fill the buffers, so both go on at once."""
        assert self._to_buddy
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        moving = {self._to_buddy.fileno(): _send(self._to_buddy, _SIZE.pack(len(data)) + data)}
        arrived: dict[int, Any] = {}
        moving |= {each.fileno(): _receive(each, ward, arrived) for ward, each in self._from_wards.items()}
        ready, poll = list(moving), select.poll()
        with _as_lost_peer():
            while True:
                for number in ready:
                    if event := next(moving[number], 0):
                        poll.register(number, event)
                    else:
                        del moving[number]
                        with contextlib.suppress(KeyError):
                            poll.unregister(number)
                if not moving:
                    break
                if not (ready := [number for number, _ in poll.poll(1000 * self._timeout_s)]):
                    raise TimeoutError
        return {ward: pickle.loads(each) for ward, each in arrived.items()}

    def hang_up(self) -> None:
        """Make any wait on these connections raise, in any thread."""
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket, tokens: dict[int, bytes]) -> None:
        listener.settimeout(self._timeout_s)
        connection, given = self._kept(listener.accept()[0]), b""
        connection.settimeout(_GREETING_S)
        with contextlib.suppress(OSError):
            while len(given) < _TOKEN_BYTES and (more := connection.recv(_TOKEN_BYTES - len(given))):
                given += more
        if wards := [ward for ward, token in tokens.items() if hmac.compare_digest(given, token)]:
            self._from_wards.setdefault(wards[0], connection)
        else:
            connection.close()

    def _kept(self, made: socket.socket) -> socket.socket:
        self._sockets.append(made)
        return made


def _send(connection: socket.socket, data: bytes) -> Iterator[int]:
    """Yields the event to wait for, whenever it cannot go on."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[connection.send(rest, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            yield select.POLLOUT


def _receive(connection: socket.socket, ward: int, arrived: dict[int, Any]) -> Iterator[int]:
    yield from _fill(connection, size := bytearray(_SIZE.size))
    yield from _fill(connection, data := bytearray(_SIZE.unpack(size)[0]))
    arrived[ward] = data


def _fill(connection: socket.socket, room: bytearray) -> Iterator[int]:
    rest = memoryview(room)
    while rest:
        try:
            count = connection.recv_into(rest)
        except BlockingIOError:
            yield select.POLLIN
        else:
            if not count:
                raise ConnectionResetError
            rest = rest[count:]


@contextlib.contextmanager
def _as_lost_peer() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PeerReplacedError(f"Connection closed by peer, or timed out, in Recoverable: {error!r}") from None


def _own_address() -> tuple[socket.AddressFamily, str]:
    """Where gloo listens, and where the other ranks can therefore reach this one."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    found = psutil.net_if_addrs().get(interface, ())
    routed = (each for each in found if each.family in (socket.AF_INET, socket.AF_INET6) and "%" not in each.address)
    if chosen := next(routed, None):
        return chosen.family, chosen.address
    family, *_, address = socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM)[0]
    return family, str(address[0])
