"""Decides which of a rank's files go straight to their final keys. `fleet.core.name_clashes` is the other side."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from fleet.model import events, layout, rank_files
from fleet.model.checkpoints import Clashes
from fleet.model.errors import StorageError
from fleet.store.checkpoints import part_lists
from fleet.store.objects.storage import Storage, open_storage
from fleet.system import files
from workers.attempt.context import AttemptContext

_WAIT_S = 30.0
"""How long after its report an upload waits for the other ranks' names. Going without them only costs a copy."""


class Placement:
    """Where the files of one part go. Each key has one writer, so a file that may not own its name is put aside."""

    def __init__(self, ctx: AttemptContext, rank: int, index: int, folder: str, *, owns_names: bool) -> None:
        self._ctx, self._rank, self._index, self._folder, self._owns_names = ctx, rank, index, folder, owns_names
        self._answer: asyncio.Future[Clashes | None] = ctx.node.loop.create_future()
        self._naming: asyncio.Task[None] | None = None
        self._timer = ctx.node.loop.call_later(_WAIT_S, self.stop_waiting)
        if owns_names or not ctx.plan.attempt.lists_in_storage:
            self.stop_waiting()

    def announce(self, checkpoint_id: str, staged: Path, inline_limit: int) -> None:
        """Give the coordinator the part's names now, since other ranks should not wait for our earlier uploads."""
        ctx = self._ctx

        def name() -> list[str] | None:
            names = list(files.walk(staged, strict=True))
            "".join(names).encode()  # An event can hold only text.
            if len(names) <= inline_limit:
                return names
            part_lists.put_names(open_storage(ctx.plan.root), checkpoint_id, self._rank, names)
            return None

        async def send() -> None:
            try:
                ctx.send(events.PartNamed(*ctx.ids, self._rank, checkpoint_id, await ctx.store(name)))
            except Exception:  # The upload meets the same trouble, and reports it.
                self.stop_waiting()

        self._naming = ctx.start(send())

    def hear(self, clashes: Clashes) -> None:
        if clashes.index == self._index:
            self._settle(clashes)

    def stop_waiting(self) -> None:
        self._settle(None)

    async def decided(self) -> None:
        await asyncio.shield(self._answer)

    async def announced(self) -> None:
        if self._naming:
            await asyncio.wait([self._naming])

    def prefixes(self, root: Storage) -> Callable[[str], str]:
        """Once decided: the folder in the checkpoint's slot to which each file goes. This blocks."""
        if self._owns_names:
            return lambda _: self._folder
        rank, clashes, aside = self._rank, self._answer.result(), f"{layout.PARTS}/{self._rank}"
        if clashes and (folder := clashes.folder) and rank not in clashes.absent:
            with contextlib.suppress(StorageError):
                owners = part_lists.owners(root, clashes)
                return lambda name: folder if rank_files.keeps_name(rank, name, owners) else aside
        return lambda _: aside

    def _settle(self, clashes: Clashes | None) -> None:
        self._timer.cancel()
        if not self._answer.done():
            self._answer.set_result(clashes)
