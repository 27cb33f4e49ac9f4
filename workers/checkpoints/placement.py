"""Decides which of a rank's files go straight to their final keys. `fleet.core.name_clashes` is the other side."""

import asyncio
import math
from collections.abc import Callable
from pathlib import Path

from fleet.model import events, limits
from fleet.model.checkpoints import Clashes
from fleet.store.checkpoints import part_lists
from fleet.store.objects.storage import Storage, open_storage
from fleet.system import files
from workers.attempt.context import AttemptContext

_WAIT_S = 30.0
"""How long after its report an upload waits for the other ranks' names. Going without them only costs a copy."""
_BRIEF_S, _MOST_EXTRA_S = 2.0, 8.0
"""The same for an upload that something is waiting for. Large parts and gangs get some extra time."""
_COPIED_BYTES_PER_S, _COMPARED_RANKS_PER_S = 200 * limits.MIB, 200
_PARTS_WITHOUT_WAIT = 8


class Backoff:
    """Keeps a program from being held up at every report, if its other ranks report only once this one has gone on.

    After a wait in vain, the rank's next few parts do not hold it up. Each further one doubles their number.
    """

    def __init__(self) -> None:
        self._vain_waits = self._parts_left = 0

    @property
    def allows_wait(self) -> bool:
        return not self._parts_left

    def record_part(self) -> None:
        self._parts_left = max(0, self._parts_left - 1)

    def record_wait(self, *, answered: bool) -> None:
        if self.allows_wait:
            self._parts_left = 0 if answered else 1 + _PARTS_WITHOUT_WAIT * 2**self._vain_waits
            self._vain_waits = 0 if answered else self._vain_waits + 1


class Placement:
    """Where the files of one part go. Each key has one writer, so a file that may not own its name is put aside."""

    def __init__(self, ctx: AttemptContext, rank: int, index: int, folder: str, size: int, *, owns_names: bool) -> None:
        self._ctx, self._rank, self._index, self._folder, self._owns_names = ctx, rank, index, folder, owns_names
        self._extra_s = min(_MOST_EXTRA_S, size / _COPIED_BYTES_PER_S + ctx.world_size / _COMPARED_RANKS_PER_S)
        self._reported_at = ctx.node.loop.time()
        self._clashes: Clashes | None = None
        self._decided = asyncio.Event()
        self._naming: asyncio.Task[None] | None = None
        self._backoff: Backoff | None = None
        """Is told how the wait ends, if it holds the rank up."""
        self._timer = ctx.node.loop.call_later(_WAIT_S, self.stop_waiting)
        if owns_names or not ctx.plan.attempt.lists_in_storage:
            self.stop_waiting()

    def announce(self, checkpoint_id: str, staged: Path, inline_limit: int) -> None:
        """Give the coordinator the part's names now, since other ranks should not wait for our earlier uploads."""
        ctx = self._ctx

        def name() -> list[str] | None:
            names = list(files.walk(staged, strict=True))
            return part_lists.offer_names(open_storage(ctx.plan.root), checkpoint_id, self._rank, names, inline_limit)

        async def send() -> None:
            try:
                ctx.send(events.PartNamed(*ctx.ids, self._rank, checkpoint_id, await ctx.store(name)))
            except Exception:  # The upload meets the same trouble, and reports it.
                self.stop_waiting()

        self._naming = ctx.start(send())

    def hear(self, clashes: Clashes) -> None:
        """An answer is of use until the upload begins, even if the wait for it has been given up."""
        if clashes.index == self._index:
            self._clashes = clashes
            self.stop_waiting()

    def wait_briefly(self, backoff: Backoff | None = None) -> None:
        """Wait only for ranks that report at about the same time. Give a `backoff` if the wait holds the rank up."""
        node = self._ctx.node
        until = self._reported_at + _BRIEF_S + (0 if node.stopping else self._extra_s)
        if self._ctx.closed or not node.writer.online or (backoff and not backoff.allows_wait):
            until = -math.inf
        if until <= node.loop.time():
            self.stop_waiting()
        elif not self._decided.is_set():
            self._backoff = self._backoff or backoff
            if until < self._timer.when():
                self._timer.cancel()
                self._timer = node.loop.call_at(until, self.stop_waiting)

    def stop_waiting(self) -> None:
        self._timer.cancel()
        if self._backoff and not self._decided.is_set():
            self._backoff.record_wait(answered=self._clashes is not None)
        self._decided.set()

    async def decided(self) -> None:
        await self._decided.wait()

    async def announced(self) -> None:
        if self._naming:
            await asyncio.wait([self._naming])

    def prefixes(self, root: Storage) -> Callable[[str], str]:
        """Once decided: the folder in the checkpoint's slot to which each file goes. This blocks."""
        if self._owns_names:
            return lambda _: self._folder
        return part_lists.prefixes(root, self._rank, self._clashes)
