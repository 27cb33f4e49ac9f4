"""Keeps a finished trial's process for its sweep's next trial. `workers.child.reuse` is the other end.

Between two trials, a process has no reservation. So it is kept only until this node starts a rank that cannot use it,
and that rank waits for it to exit: whatever the scheduler has given to the rank is then really free.
"""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import redis

from fleet.model.resources import Resources
from fleet.model.spec import JobSpec
from fleet.store.redis import keys
from fleet.system import processes
from workers.child.forkserver import send_order
from workers.environments.views import View
from workers.errors import NodeError
from workers.node.fork_servers import Child
from workers.node.nvml import GpuLostError

if TYPE_CHECKING:
    from workers.node.context import Node

_IDLE_S = 60.0
_CHECK_EVERY_S = 0.25
_CLEANUP_S = 5.0
"""How long a process that is no longer wanted has for `Trainable.cleanup` and its exit handlers."""
_ANSWER_S = 1.0
_NVML_S = 15.0


@dataclass(frozen=True)
class Fit:
    """Two trials may share a process only if these are equal."""

    sweep: str
    spec: JobSpec
    """Without what differs between a sweep's trials."""
    python: str
    view: View
    resources: Resources
    cards: list[str]


@dataclass(eq=False)
class Kept:
    fit: Fit
    child: Child
    channel: socket.socket
    """The process waits on this for its next trial, and ends if it is closed."""
    variables: dict[str, str]
    """Those that its last trial was given."""


class KeptProcesses:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._idle: dict[Kept, asyncio.Task[None]] = {}
        """Each has a task that ends it if no trial comes."""
        self._ending: set[asyncio.Task[bool]] = set()
        self.warned_sweeps: deque[str] = deque(maxlen=64)
        """Sweeps whose logs already say why this node did not keep a process."""

    async def add(self, kept: Kept) -> None:
        """Call this before the trial's GPUs are released, so that the process is not taken for a leftover on them."""
        await self._count(self._node.gpus.acquire, kept)
        kept.channel.setblocking(False)
        self._idle[kept] = self._node.start(self._expire(kept))

    async def resume(
        self, fit: Fit | None, folder: str, variables: dict[str, str], descriptors: list[int]
    ) -> Child | None:
        """Run a trial in a kept process. If none fits, end them all, and return None once they have gone."""
        while kept := next((each for each in self._idle if each.fit == fit), None):
            self._idle.pop(kept).cancel()
            if await self._hand_over(kept, folder, variables, descriptors):
                kept.channel.close()
                await self._count(self._node.gpus.release, kept)
                return kept.child
            self._end(kept)
        for kept in list(self._idle):
            self._idle.pop(kept).cancel()
            self._end(kept)
        for task in list(self._ending):
            if not await asyncio.shield(task):
                raise NodeError("SIGKILL has not ended a process that it had kept for a sweep")
        return None

    async def _hand_over(self, kept: Kept, folder: str, variables: dict[str, str], descriptors: list[int]) -> bool:
        """Returns False only if the process has certainly not begun the trial."""
        names = {name for name, _ in variables.items() ^ kept.variables.items()}
        order = {"folder": folder, "variables": {name: variables.get(name) for name in names}}
        try:
            send_order(kept.channel, order, descriptors)
            async with asyncio.timeout(_ANSWER_S):
                return bool(await self._node.loop.sock_recv(kept.channel, 1))
        except TimeoutError:  # It has the order. If it is frozen, it is found out as any rank is.
            return True
        except OSError:
            return False

    async def _expire(self, kept: Kept) -> None:
        """End the process when its sweep ends or is paused. Only the sweep's driver's node would hear of that."""
        node = self._node
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_IDLE_S):
                while not (kept.child.exited.done() or node.stopping):
                    await asyncio.sleep(_CHECK_EVERY_S)
                    with contextlib.suppress(redis.RedisError, OSError):
                        if not await node.redis.sismember(keys.ACTIVE, kept.fit.sweep):
                            break
        if self._idle.pop(kept, None):  # A client of Redis may swallow a cancellation.
            self._end(kept)

    def _end(self, kept: Kept) -> None:
        kept.channel.close()
        self._ending.add(task := self._node.start(self._await_exit(kept)))
        task.add_done_callback(self._ending.remove)

    async def _await_exit(self, kept: Kept) -> bool:
        """Returns False if the process cannot be killed."""
        node, child = self._node, kept.child
        if not (await asyncio.wait([child.exited], timeout=_CLEANUP_S))[0]:
            processes.kill_group(child.pid)
            await asyncio.wait([child.exited], timeout=2 * node.settings.stop_grace_s)
        if not (has_exited := child.exited.done()):
            node.give_up_on(child)
        await self._count(node.gpus.release, kept)
        node.announce_health()
        return has_exited

    async def _count(self, action: Callable[[list[str]], None], kept: Kept) -> None:
        """An idle process counts as a rank on its GPUs. The health check reports any trouble with them."""
        if cards := kept.fit.cards:
            with contextlib.suppress(GpuLostError, TimeoutError):
                await asyncio.wait_for(asyncio.shield(self._node.in_thread(lambda: action(cards))), _NVML_S)
