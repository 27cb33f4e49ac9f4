"""Accepts tunnels, and relays each one to a process of its own, which does what the client asked.

That process is a child of the plain fork server, as a rank may be. So it has the jobs' user, and whatever it leaves
behind is killed. No rank waits for it, and no error here reaches an attempt.
"""

import asyncio
import contextlib
import dataclasses
import functools
import json
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import redis
import structlog

from fleet.model import limits
from fleet.model.errors import FleetError
from fleet.model.tunnels import TunnelRequest
from fleet.store.redis import tunnels
from fleet.system import processes
from fleet.system.relay import Relay
from workers.attempt.rank_process import RankProcess
from workers.errors import NodeError, printable
from workers.node import run_as
from workers.node.context import Node
from workers.node.fork_servers import entry_point
from workers.node.secrets import inheritable
from workers.tunnels.entrance import Entrance

log = structlog.get_logger()

T = TypeVar("T")

_EXIT_S = 1.0


class Tunnels:
    def __init__(self, node: Node, ranks: Callable[[], Iterable[RankProcess]]) -> None:
        self._node, self._ranks = node, ranks
        self._open: Counter[str] = Counter()
        """How many each job has."""

    def answer(self, ring: bytes) -> None:
        """Take what was on the node's bell, which is usually no tunnel's name."""
        if ring.startswith(tunnels.RING):
            self._node.start(self._serve(ring.removeprefix(tunnels.RING).decode(errors="replace")))

    @functools.cached_property
    def _redis(self) -> Any:
        return self._node.redis_address.connect(run_as.own_files)

    async def _serve(self, name: str) -> None:
        node, end = self._node, tunnels.End(self._redis, name, "node")
        try:
            request = await node.in_thread(lambda: self._call(end.accept, node.info.incarnation))
            if request is None:
                return
            why = await self._enter(end, request)
        except (FleetError, NodeError, OSError, LookupError, ValueError) as error:
            why = printable(f"on {node.name}: {error}")
            log.warning("a tunnel failed", error=why)
        with contextlib.suppress(redis.RedisError):  # The keys expire.
            await node.in_thread(lambda: end.close(why))

    async def _enter(self, end: tunnels.End, request: TunnelRequest) -> str:
        """Returns why the tunnel has ended."""
        job_id, wanted = request.job_id, (request.job_id, request.rank)
        running = (each for each in self._ranks() if each.running and not each.messages.is_replaced)
        proc = next((each for each in running if each.entrance and (each.plan.job_id, each.rank) == wanted), None)
        if not (proc and proc.entrance and proc.child):
            return "the rank is not running"
        if self._open[job_id] >= limits.TUNNELS:
            return f"the job has {limits.TUNNELS} tunnels open on this node already, which is the limit"
        proc.entrance.ctx.note(f"{request.user} entered rank {request.rank} with `fleet {request.kind}`")
        self._open[job_id] += 1
        try:
            return await self._relay(end, request, proc.entrance, proc.child.exited)
        finally:
            self._open -= Counter([job_id])

    async def _relay(
        self, end: tunnels.End, request: TunnelRequest, entrance: Entrance, rank_exit: "asyncio.Future[Any]"
    ) -> str:
        node = self._node
        setup = json.dumps(
            {"request": dataclasses.asdict(request), **await node.in_thread(entrance.described)}
        ).encode()
        ours, theirs = socket.socketpair()
        order = {"exec": entry_point(sys.executable, "tunnel"), "folder": "/", "environment": inheritable(os.environ)}

        def relay() -> str | None:
            ours.sendall(len(setup).to_bytes(4) + setup)
            send, receive = functools.partial(self._call, end.send), functools.partial(self._call, end.receive)
            return Relay(ours, send, receive).run()

        with ours:
            with theirs:
                child = await node.fork_servers.plain().spawn(order, [theirs.fileno()])
            relaying = node.in_thread(relay)
            await asyncio.wait([relaying, rank_exit], return_when=asyncio.FIRST_COMPLETED)
            with contextlib.suppress(OSError):
                ours.shutdown(socket.SHUT_WR)  # The process kills what it has started, and exits.
            if not (await asyncio.wait([child.exited], timeout=_EXIT_S))[0]:
                processes.kill_group(child.pid)
            why = await relaying
        return "the rank has ended" if rank_exit.done() else why or "its process on the node has ended"

    def _call(self, method: Callable[..., T], *arguments: object) -> T:
        try:
            return method(*arguments)
        except redis.RedisError as error:
            raise self._node.redis_address.unavailable(error) from None
