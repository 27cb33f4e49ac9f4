"""Exchanges the lists of files from which nodes make a snapshot of a script's folder. Long ones go through storage.

That only spares Redis. If storage fails or is silent, the lists go through Redis after all, so a script's saves are
still staged during an outage.
"""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from fleet.model import layout, limits
from fleet.store.checkpoints import part_lists
from fleet.store.objects.storage import Storage, open_storage
from fleet.store.objects.transfers import SMALL_REQUESTS, in_parallel
from workers.attempt.context import AttemptContext
from workers.checkpoints.snapshot_peers import Peers, SnapshotRequest

T = TypeVar("T")

_INLINE_CHARS = 16 * limits.KIB
"""Of all members' lists together."""
_SHORT_CHARS = 512
"""A list of this length is hardly longer than its key."""
_SILENCE_S = 2.0
_STORED = "@"
"""Comes before a key. No JSON begins with it."""


class ListExchange:
    """This node's side of the exchanges for one request."""

    def __init__(self, ctx: AttemptContext, peers: Peers, request: SnapshotRequest) -> None:
        self._ctx, self._peers, self._request = ctx, peers, request
        self._id = layout.checkpoint_id(ctx.job_id, ctx.number, request.number, ctx.plan.attempt.tag) + layout.SNAPSHOT
        self._uses_storage = ctx.plan.attempt.lists_in_storage and len(request.members) > 1
        self._stored: list[str] = []

    async def share(self, stage: str, text: str) -> dict[int, str]:
        """Give each member this node's list, which is JSON or empty, and wait for theirs."""
        request, own = self._request, self._ctx.node_rank
        texts = await self._peers.share(request, stage, await self._message_for(stage, text))
        keys = {node: each.removeprefix(_STORED) for node, each in texts.items() if each.startswith(_STORED)}
        if not keys:
            return texts
        others = [node for node in keys if node != own]
        found = await self._try(lambda root: in_parallel(lambda node: root.get(keys[node]), others, SMALL_REQUESTS))
        answers = await self._peers.share(request, f"{stage}:read", "" if found is None else "yes")
        if found is not None and all(answers.values()):
            return texts | {node: data.decode() for node, data in zip(others, found, strict=True)} | {own: text}
        self._uses_storage = False
        return await self._peers.share(request, f"{stage}:again", text)

    async def discard(self) -> None:
        """Delete this node's lists, if no snapshot has come of them. Otherwise the commit does."""
        if self._stored:
            await self._try(lambda root: in_parallel(root.delete, self._stored))

    async def _message_for(self, stage: str, text: str) -> str:
        request = self._request
        if not self._uses_storage or len(text) <= max(_SHORT_CHARS, _INLINE_CHARS // len(request.members)):
            return text
        name = f"node{self._ctx.node_rank}.{request.serial}.{stage}"
        if key := await self._try(lambda root: part_lists.put_text(root, self._id, name, text)):
            self._stored.append(key)
            return _STORED + key
        self._uses_storage = False
        return text

    async def _try(self, action: Callable[[Storage], T]) -> T | None:
        ctx, began = self._ctx, time.monotonic()

        async def attempt() -> T | None:
            try:
                return await ctx.store(lambda: action(open_storage(ctx.plan.root)))
            except Exception:  # The upload meets the same trouble, and reports it.
                return None

        task = ctx.node.start(attempt())
        try:
            while not task.done() and (left_s := max(began, ctx.progress_at) + _SILENCE_S - time.monotonic()) > 0:
                await asyncio.wait([task], timeout=left_s)
            return task.result() if task.done() else None
        finally:
            task.cancel()
