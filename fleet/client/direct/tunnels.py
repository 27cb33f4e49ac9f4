"""The `Backend` calls about tunnels."""

import abc
import contextlib
import json
import shlex
from collections.abc import Iterator
from typing import Any

from fleet.client.direct.redis_connection import RedisConnection
from fleet.model import limits
from fleet.model.errors import FleetError, SpecError
from fleet.model.records import JobRecord
from fleet.model.tunnels import Received, TunnelRequest
from fleet.store.redis import keys, tunnels


class DirectTunnels(RedisConnection, abc.ABC):
    @abc.abstractmethod
    def get(self, job_id: str) -> JobRecord: ...

    def open_exec(self, job_id: str, tunnel: str, rank: int, command: str) -> None:
        try:
            if "\0" in command or not shlex.split(command):
                raise ValueError("it is empty, or holds a NUL")
        except ValueError as error:
            raise SpecError(f"the command cannot be run: {error}") from None
        self._open_tunnel(tunnel, TunnelRequest(job_id, rank, self.user(), "exec", command=command))

    def open_shell(
        self, job_id: str, tunnel: str, rank: int, terminal: str | None = None, rows: int = 0, columns: int = 0
    ) -> None:
        request = TunnelRequest(job_id, rank, self.user(), "shell", terminal=terminal, size=(rows, columns))
        self._open_tunnel(tunnel, request)

    def open_forward(self, job_id: str, tunnel: str, rank: int, port: int) -> None:
        if not 0 < port < 65_536:
            raise SpecError(f"a port is a number from 1 to 65535 (got {port})")
        self._open_tunnel(tunnel, TunnelRequest(job_id, rank, self.user(), "forward", port=port))

    def write_tunnel(self, job_id: str, tunnel: str, offset: int, data: bytes) -> bool:
        if not 0 < len(data) <= limits.TUNNEL_CHUNK_BYTES:
            raise SpecError(f"a tunnel takes 1 B to {limits.size(limits.TUNNEL_CHUNK_BYTES)} at a time")
        with self._end(job_id, tunnel) as end:
            return end.send(offset, data)

    def read_tunnel(self, job_id: str, tunnel: str, offset: int, wait_s: float) -> Received:
        with self._end(job_id, tunnel) as end:
            return end.receive(offset, wait_s)

    def close_tunnel(self, job_id: str, tunnel: str) -> None:
        with self._end(job_id, tunnel) as end:
            end.close("its client has closed it")

    @contextlib.contextmanager
    def _end(self, job_id: str, tunnel: str) -> Iterator[tunnels.End]:
        with self._running() as redis:
            yield tunnels.End(redis, tunnels.name_of(job_id, tunnel), "client")

    @contextlib.contextmanager
    def _running(self) -> Iterator[Any]:
        with self.using(start=False) as redis:
            if redis is None:
                raise FleetError("the local fleet is not running")
            yield redis

    def _open_tunnel(self, tunnel: str, request: TunnelRequest) -> None:
        from fleet.model import features

        node = _node_of(self.get(request.job_id), request.rank)
        with self._running() as redis:
            if (found := redis.hget(keys.NODES, node)) is None:
                raise FleetError(f"node {node}, which ran rank {request.rank}, is gone")
        info = json.loads(found)["info"]
        if features.TUNNELS not in info.get("features", ()):
            raise FleetError(f"cannot enter job {request.job_id}: the worker of node {node} needs an upgrade for that")
        with self._end(request.job_id, tunnel) as end:
            end.open(request, node, info["incarnation"])


def _node_of(job: JobRecord, rank: int) -> str:
    if (job["spec"] or {}).get("sweep"):
        raise FleetError(f"job {job['id']} is a sweep; enter one of its trials, which `fleet trials` lists")
    if not job["attempts"] or job["attempts"][-1]["ended_at"] is not None:
        raise FleetError(f"job {job['id']} is not running ({job['state']})")
    ranks = job["attempts"][-1]["ranks"]
    if not 0 <= rank < len(ranks):
        raise SpecError(f"job {job['id']} has no rank {rank}; its last is {len(ranks) - 1}")
    if ranks[rank]["state"] == "exited":
        raise FleetError(f"rank {rank} of job {job['id']} has exited")
    return ranks[rank]["node"]
