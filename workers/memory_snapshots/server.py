"""Serves the memory snapshots that this node holds to the other nodes of their jobs."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Callable
from dataclasses import asdict

from fleet.model import codec
from fleet.system import network
from workers.memory_snapshots import protocol
from workers.memory_snapshots.parts import HeldPart
from workers.memory_snapshots.protocol import Channel, Request
from workers.node.context import Node

_HANDSHAKE_S, _IDLE_S = 5.0, 60.0
_STRANGERS = 256
"""How many connections may be waiting to prove themselves. Each has a thread."""


class Server:
    def __init__(
        self, node: Node, key_of: Callable[[str], str | None], find: Callable[[str, str, int], HeldPart | None]
    ) -> None:
        """`key_of` takes a job's id. `find` takes that, a snapshot's id and a rank."""
        self._node, self._key_of, self._find = node, key_of, find
        self._strangers: set[socket.socket] = set()
        self._listener = network.bound_socket(node.info.address)
        self._listener.listen(4096)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]

    async def run(self) -> None:
        while True:
            try:
                connection, _ = await self._node.loop.sock_accept(self._listener)
            except OSError:  # Such as a lack of descriptors, which passes.
                await asyncio.sleep(0.1)
                continue
            if len(self._strangers) >= _STRANGERS:
                connection.close()
                continue
            self._strangers.add(connection)
            self._node.in_thread(lambda connection=connection: self._serve(connection))  # type: ignore[misc]

    def _serve(self, connection: socket.socket) -> None:
        try:
            with (
                contextlib.suppress(OSError, ValueError),
                connection,
                contextlib.closing(Channel(connection)) as channel,
            ):
                job_id = self._admit(channel)
                self._strangers.discard(connection)
                connection.settimeout(_IDLE_S)
                while job_id is not None:
                    self._answer(channel, job_id, codec.from_document(Request, channel.receive()))
        finally:
            self._strangers.discard(connection)

    def _admit(self, channel: Channel) -> str | None:
        channel.socket.settimeout(_HANDSHAKE_S)
        channel.send(challenge=(asked := protocol.challenge()))
        greeting = channel.receive()
        key = self._key_of(job_id := str(greeting.get("job")))
        if key is None or not protocol.is_proof(greeting.get("proof"), key, "client", asked):
            channel.send(error="it has no snapshot for that job and key")
            return None
        channel.send(proof=protocol.proof(key, "server", greeting.get("challenge")))
        return job_id

    def _answer(self, channel: Channel, job_id: str, request: Request) -> None:
        part = self._find(job_id, request.snapshot_id, request.rank)
        listing = part.listing() if part else None
        if not (part and listing):
            channel.send(error=f"it does not have rank {request.rank}'s part")
        elif request.what != "bytes":
            is_list = request.what == "list"
            data = (
                json.dumps([*map(asdict, listing.files)]).encode() if is_list else listing.blocks.get(request.name, b"")
            )
            channel.send(size=len(data))
            channel.socket.sendall(data)
        elif not 0 <= request.start <= request.stop <= listing.sizes.get(request.name, -1):
            channel.send(error="that part has no such bytes")
        else:
            with part.staged.path(request.name).open("rb") as file:
                channel.send(size=(size := request.stop - request.start))
                if size and channel.socket.sendfile(file, request.start, size) < size:
                    raise ConnectionError("the file has become shorter")
