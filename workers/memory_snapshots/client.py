"""Reads parts of memory snapshots from the nodes that hold them. The methods block, and any thread may call them."""

import json
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from fleet.model.checkpoints import File
from fleet.model.errors import DamagedCheckpointError
from fleet.model.limits import MIB
from fleet.model.memory_snapshots import Holder
from fleet.store.objects import transfers
from fleet.system import files
from workers.memory_snapshots import protocol
from workers.memory_snapshots.protocol import Channel, Request

_CONNECT_S = 3.0
_SILENCE_S = 60.0
"""A holder may have to hash a part before it answers."""
_RETRY_S = 0.05


class Client:
    def __init__(self, job_id: str, key: str, patience_s: float) -> None:
        """A read fails when all of its holders have failed for `patience_s`, with no byte arriving."""
        self._job_id, self._key, self._patience_s = job_id, key, patience_s
        self._idle: dict[Holder, list[Channel]] = defaultdict(list)
        self._failed_at: dict[Holder, float] = {}

    def list(self, holders: Sequence[Holder], snapshot_id: str, rank: int) -> list[File]:
        listed = [File(**each) for each in json.loads(self._get(holders, Request("list", snapshot_id, rank)))]
        for file in listed:
            files.check_relative(file.path)
            files.check_relative(file.key)
        return listed

    def blocks(self, holders: Sequence[Holder], snapshot_id: str, rank: int, name: str) -> bytes:
        return self._get(holders, Request("blocks", snapshot_id, rank, name))

    def read(self, holders: Sequence[Holder], request: Request, write: Callable[[bytes, int], object]) -> None:
        """Give `write` the bytes in order, with their offsets. If a holder fails, the next goes on from there."""
        position, problems, failing_since = request.start, dict[str, str](), None
        while failing_since is None or time.monotonic() - failing_since < self._patience_s:
            for holder in sorted(holders, key=lambda holder: self._failed_at.get(holder, 0.0)):
                transfers.raise_if_cancelled()
                began_at = position if request.what == "bytes" else request.start
                position, problem = self._read_from(holder, replace(request, start=began_at), write)
                if problem is None:
                    return
                problems[holder.node], self._failed_at[holder] = problem, time.monotonic()
                moved = request.what == "bytes" and position > began_at
                failing_since = time.monotonic() if moved or failing_since is None else failing_since
            time.sleep(_RETRY_S)
        causes = "; ".join(f"from node {node}: {problem}" for node, problem in problems.items())
        raise DamagedCheckpointError(f"a snapshot cannot be read {causes}")

    def close(self) -> None:
        for channels in list(self._idle.values()):
            while channels:
                channels.pop().close()

    def _get(self, holders: Sequence[Holder], request: Request) -> bytes:
        answer = bytearray()

        def write(data: bytes, offset: int) -> None:
            answer[offset:] = data

        self.read(holders, request, write)
        return bytes(answer)

    def _read_from(
        self, holder: Holder, request: Request, write: Callable[[bytes, int], object]
    ) -> tuple[int, str | None]:
        """Return how far it has got, and any problem with the holder. What `write` raises is not one."""
        position, channel, is_writing = request.start, None, False
        try:
            channel = self._connect(holder)
            channel.send(**asdict(request))
            stop = position + int(channel.receive()["size"])
            while position < stop:
                data, is_writing = channel.read(min(MIB, stop - position)), True
                write(data, position)
                position, is_writing = position + len(data), False
                transfers.record_bytes(len(data))
        except BaseException as error:
            if channel:
                channel.close()
            if is_writing or not isinstance(error, OSError):
                raise
            return position, error.strerror or str(error)
        self._idle[holder].append(channel)
        return position, None

    def _connect(self, holder: Holder) -> Channel:
        try:
            return self._idle[holder].pop()
        except IndexError:
            channel = Channel(socket.create_connection((holder.address, holder.port), _CONNECT_S))
        try:
            answer = protocol.proof(self._key, "client", channel.receive().get("challenge"))
            channel.send(job=self._job_id, proof=answer, challenge=(asked := protocol.challenge()))
            if not protocol.is_proof(channel.receive().get("proof"), self._key, "server", asked):
                raise ConnectionError("it does not know the job's key")
        except BaseException:
            channel.close()
            raise
        channel.socket.settimeout(_SILENCE_S)
        return channel
