"""Holds one rank, with its descendants, to the job's `memory_limit`: by a cgroup if it can, or else by watching."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import Any

from fleet.model.failures import Failure
from workers.attempt import failures
from workers.attempt.context import AttemptContext
from workers.node import cgroups, memory_use
from workers.node.fork_servers import Child, ForkServer

_EVERY_S = 0.1
_GLANCE_SHARE, _MEASURE_SHARE = 0.01, 0.05
"""The shares of a core, for each rank, to spend on the quick upper bound and on exact measurements."""
_REMOVE_WITHIN_S = 5.0


class MemoryLimit:
    def __init__(self, ctx: AttemptContext, rank: int, limit_bytes: int, end: Callable[[Failure], None]) -> None:
        self._ctx, self._rank, self._limit_bytes, self._end = ctx, rank, limit_bytes, end
        self._cgroup: cgroups.RankCgroup | None = None
        self._held: int | None = None
        """The process waits until this end of a pipe is closed."""
        self._watcher: asyncio.Task[None] | None = None
        self._started_at = time.time()

    async def spawn(self, server: ForkServer, request: dict[str, Any], descriptors: list[int]) -> Child:
        """Start the process. If it is to have a cgroup it waits for `enforce`, so that no page or child is left out."""
        if cgroups.delegated() is None:
            return await server.spawn(request, descriptors)
        waiting, self._held = os.pipe()
        try:
            return await server.spawn({**request, "held": True}, [*descriptors, waiting])
        finally:
            os.close(waiting)

    async def enforce(self, child: Child, *, is_forked: bool) -> None:
        ctx = self._ctx
        if parent := cgroups.delegated():
            name = f"{ctx.job_id}.rank{self._rank}.{child.pid}"
            self._cgroup = cgroup = cgroups.RankCgroup(parent, name, self._limit_bytes)
            try:
                return await ctx.node.in_thread(lambda: cgroup.create_with(child.pid))
            except OSError as error:
                if not isinstance(error, ProcessLookupError):
                    ctx.warn_once(f"memory_limit is enforced by watching, since a cgroup could not be made: {error}")
            finally:
                self._release()
        self._watcher = ctx.start(self._watch(child.pid, is_forked))
        return None

    def check_exit(self) -> None:
        """Fail the rank, which has exited, if the kernel killed it at its limit."""
        if self._cgroup and (used := self._cgroup.bytes_when_killed()) is not None:
            self._end(failures.over_memory_limit(self._limit_bytes, used, by_kernel=True))

    def close(self) -> None:
        self._release()
        if self._watcher:
            self._watcher.cancel()
        if self._cgroup:
            self._ctx.node.start(_remove(self._cgroup))

    def _release(self) -> None:
        if self._held is not None:
            os.close(self._held)
            self._held = None

    async def _watch(self, pid: int, is_forked: bool) -> None:
        used, measure_at = 0, 0.0
        measured: dict[int, int] = {}
        """The resident sizes at the last exact measurement."""

        def look() -> float:
            """Return how long to wait."""
            nonlocal used, measure_at, measured
            began, sizes = time.thread_time(), memory_use.resident(pid)
            wait_s = max(_EVERY_S, (time.thread_time() - began) / _GLANCE_SHARE)
            # A write to a page that is shared with a child takes memory too, but shows in no resident size.
            grown = sum(max(0, size - measured.get(member, 0)) for member, size in sizes.items())
            is_due = used + grown > self._limit_bytes or time.monotonic() >= measure_at
            if is_due and sum(sizes.values()) > self._limit_bytes:
                used, measured = self._measure(pid, is_forked), sizes
                spent_s = time.thread_time() - began
                measure_at, wait_s = time.monotonic() + spent_s / _MEASURE_SHARE, max(wait_s, spent_s)
            return wait_s

        wait_s = _EVERY_S
        while used <= self._limit_bytes:
            await asyncio.sleep(wait_s)
            wait_s = await self._ctx.node.in_thread(look)
        self._end(failures.over_memory_limit(self._limit_bytes, used, by_kernel=False))

    def _measure(self, pid: int, is_forked: bool) -> int:
        """The processes are read one after another while they run, so only two readings that agree end a rank."""
        used = memory_use.charged(pid, self._started_at, is_forked=is_forked)
        if used <= self._limit_bytes:
            return used
        return min(used, memory_use.charged(pid, self._started_at, is_forked=is_forked))


async def _remove(cgroup: cgroups.RankCgroup) -> None:
    delay_s = 0.01
    while not cgroup.remove():
        await asyncio.sleep(delay_s := min(2 * delay_s, _REMOVE_WITHIN_S))
