"""Kills the largest rank when memory is nearly exhausted, before the kernel kills the whole worker.

Kubernetes 1.28 and later set `memory.oom.group` on a container, so that when it runs out of memory all of its processes
are killed. One job would then end every other job on the node, and the node would get the blame.
"""

import asyncio
from collections.abc import Callable, Iterable
from pathlib import Path

from fleet.model import limits
from fleet.model.failures import Failure
from workers.attempt.rank_process import RankProcess
from workers.node import process_tree
from workers.node.hardware import CGROUPS, read_total, read_words

_EVERY_S = 0.1
_SETTLE_S = 5.0
_HEADROOM_SHARE, _MAX_HEADROOM_BYTES = 0.05, 2 * limits.GIB
_UNRECLAIMABLE = ("anon", "shmem")


class MemoryGuard:
    def __init__(self, procs: Callable[[], Iterable[RankProcess]], cgroup: Path = CGROUPS) -> None:
        """A container sees its own cgroup at the root."""
        self._procs, self._cgroup = procs, cgroup

    @property
    def needed(self) -> bool:
        return read_words(self._cgroup / "memory.oom.group") == ["1"]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_S)
            if limit := self._limit_if_near():
                await self._kill_largest(limit)

    def _limit_if_near(self) -> int | None:
        limit = "".join(read_words(self._cgroup / "memory.max"))
        if not limit.isdecimal():
            return None
        used = read_total(self._cgroup / "memory.stat", *_UNRECLAIMABLE)
        return int(limit) if int(limit) - used < min(_HEADROOM_SHARE * int(limit), _MAX_HEADROOM_BYTES) else None

    async def _kill_largest(self, limit: int) -> None:
        children = {proc.child.pid: (proc, proc.child) for proc in self._procs() if proc.child and proc.running}
        if not children:
            return
        used, pid = max((process_tree.resident_bytes(pid), pid) for pid in children)
        proc, child = children[pid]
        message = (
            f"killed as the largest rank, with {limits.size(used)}, when its node had all but used its "
            f"{limits.size(limit)} of memory (try a smaller batch, fewer ranks a node, or fewer DataLoader workers)"
        )
        proc.fail(Failure("process", "OutOfMemory", message))
        proc.kill()
        await asyncio.wait([child.exited], timeout=_SETTLE_S)
        await asyncio.sleep(10 * _EVERY_S)  # The rank's descendants and peers take a moment longer to free memory.
