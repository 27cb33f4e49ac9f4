"""The memory snapshots that a node holds. It keeps, copies, uploads and frees them as its `SnapshotOrder`s say."""

import asyncio
import contextlib
import functools
import gc
import os
import shutil
import time
import weakref
from collections.abc import Awaitable, Callable, Collection, Coroutine
from pathlib import Path
from typing import Any, TypeVar

from fleet.model import events
from fleet.model.errors import FleetError
from fleet.model.memory_snapshots import ShareLocation, SnapshotOrder, SnapshotUpload
from fleet.store.objects.transfers import Transfer, in_parallel
from workers.checkpoints.staged_files import StagedFiles
from workers.errors import printable
from workers.memory_snapshots import committing, copying
from workers.memory_snapshots.client import Client
from workers.memory_snapshots.parts import HeldPart
from workers.memory_snapshots.server import Server
from workers.node.context import Node
from workers.node.shared_memory import Lease, Use

T = TypeVar("T")

_ANSWER_AGAIN_S = 10.0
_COLLECT_EVERY_S = 2.0
_NAMES_WAIT_S, _NAMES_WAIT_WHILE_STOPPING_S = 10.0, 2.0
"""How long an upload waits for the other holders' names. Going without them only costs a copy."""

Work = tuple[str, str, tuple[int, ...], str]
"""A job, a snapshot, some of its ranks, and whether to copy or upload their parts."""


class Holdings:
    def __init__(self, node: Node, supervise: Callable[[str, Coroutine[Any, Any, None]], None]) -> None:
        self._node, self._supervise = node, supervise
        self._orders: dict[str, SnapshotOrder] = {}
        self._parts: dict[tuple[str, str, int], HeldPart] = {}
        """By job, snapshot and rank. Whoever else refers to a part keeps its files from being freed."""
        self._work: dict[Work, asyncio.Task[None]] = {}
        """It stays here for as long as it is ordered, so that it is done once."""
        self._uploads: set[Transfer] = set()
        self._server: Server | None = None
        self._changed = asyncio.Event()
        self._files: weakref.WeakSet[StagedFiles] = weakref.WeakSet()
        self._collected_at = 0.0

    @property
    def holds_any(self) -> bool:
        return bool(self._parts)

    def find(self, job_id: str, snapshot_id: str, rank: int) -> HeldPart | None:
        """Any thread may call this."""
        return self._parts.get((job_id, snapshot_id, rank))

    def adopt(self, staged: StagedFiles) -> StagedFiles:
        """Take a part's files out of their attempt's folder. They are deleted when nothing refers to the result."""
        adopted = self._new_files()
        staged.folder.rename(adopted.folder)
        adopted.in_memory = staged.in_memory
        return adopted

    def hold(self, job_id: str, snapshot_id: str, rank: int, part: HeldPart) -> None:
        self._listen()
        self._parts[job_id, snapshot_id, rank] = part
        self._node.start(self._prepare(part))

    def is_settled(self, job_id: str, token: str, report: int) -> bool:
        """Whether that report's snapshot has been dropped or copied, so that what it replaces has been freed."""
        order = self._orders.get(job_id)
        return order is not None and order.token == token and order.settled >= report

    async def changed(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def apply_orders(self, orders: dict[str, SnapshotOrder], live_tokens: Collection[str]) -> None:
        self._free_strays()
        if not (orders or self._orders or self._parts):
            return
        self._orders = orders
        self._parts = {key: part for key, part in self._parts.items() if self._is_wanted(*key[:2], part, live_tokens)}
        wanted: dict[Work, Callable[[], Coroutine[Any, Any, None]]] = {}
        for job_id, order in orders.items():
            for share in order.copies:
                copy = functools.partial(self._copy, job_id, order, share)
                wanted[job_id, share.snapshot_id, share.ranks, "copy"] = copy
            if upload := order.upload:
                wanted[job_id, upload.snapshot_id, upload.ranks, "upload"] = functools.partial(
                    self._upload, job_id, upload
                )
        for work in self._work.keys() - wanted.keys():
            self._work.pop(work).cancel()
        for work in wanted.keys() - self._work.keys():
            self._work[work] = self._node.start(wanted[work]())
        self._changed.set()

    async def hand_over(self, silence_s: float, is_forced: Callable[[], bool]) -> None:
        """For a worker that is stopping: wait until what it holds has been committed, for as long as that moves."""
        moved_at = time.monotonic()
        while self.holds_any and not is_forced() and time.monotonic() - moved_at < silence_s:
            await asyncio.sleep(0.02)
            moved_at = max([moved_at, *(upload.progress_at for upload in self._uploads)])

    def _free_strays(self) -> None:
        """A copy that fails or is called off stays in its error's reference cycle, and an idle node collects none."""
        if len(self._files) > len(self._parts) and time.monotonic() - self._collected_at > _COLLECT_EVERY_S:
            gc.collect()
            self._collected_at = time.monotonic()

    def _is_wanted(self, job_id: str, snapshot_id: str, part: HeldPart, live_tokens: Collection[str]) -> bool:
        if (order := self._orders.get(job_id)) and snapshot_id in order.keep:
            return True
        return part.token in live_tokens and not self.is_settled(job_id, part.token, part.report)

    def _listen(self) -> None:
        """The coordinator hears of the port before it hears of any part that is behind it."""
        if self._server is None:
            self._server = Server(self._node, self._key_of, self.find)
            self._supervise("the snapshot server", self._server.run())
            self._node.announce(snapshot_port=self._server.port)

    def _key_of(self, job_id: str) -> str | None:
        return order.key if (order := self._orders.get(job_id)) else None

    def _new_files(self) -> StagedFiles:
        node, staged = self._node, StagedFiles(self._node.folder / "snapshots" / os.urandom(8).hex())
        staged.folder.mkdir(parents=True)
        self._files.add(staged)
        weakref.finalize(staged, node.loop.call_soon_threadsafe, _remove, node, staged.folder).atexit = False
        return staged

    async def _prepare(self, part: HeldPart) -> None:
        """Hash a new part, and find the memory for the next, which is written while this one is still held."""
        with contextlib.suppress(OSError, ValueError):  # Whoever reads the part meets the same trouble.
            await self._node.in_thread(part.listing)
        for buffer in [lease.buffer for lease in part.staged.in_memory.values()]:
            await self._node.in_thread(functools.partial(self._node.shared_memory.prepare_spare, buffer))

    async def _copy(self, job_id: str, order: SnapshotOrder, share: ShareLocation) -> None:
        node = self._node
        client = Client(job_id, order.key, node.settings.node_timeout_s)

        def take(rank: int, position: int, size: int) -> Lease | None:
            return node.shared_memory.take(Use(job_id, rank, position, is_copy=True), size, order.token)

        def copy_part(rank: int) -> HeldPart:
            return copying.copy_part(client, share, rank, self._new_files(), functools.partial(take, rank))

        def copy() -> list[HeldPart]:
            with contextlib.closing(client):
                return in_parallel(copy_part, share.ranks)

        async def hold_copies() -> None:
            self._listen()
            parts = await self._in_thread(Transfer(node.settings.node_timeout_s), copy)
            self._parts |= {
                (job_id, share.snapshot_id, rank): part for rank, part in zip(share.ranks, parts, strict=True)
            }

        error = await _error_of(hold_copies())
        await self._answer(events.SnapshotCopied(job_id, share.snapshot_id, node.name, [*share.ranks], error))

    async def _upload(self, job_id: str, order: SnapshotUpload) -> None:
        node, counts = self._node, list[int]()

        async def upload() -> None:
            parts = [part for rank in order.ranks if (part := self.find(job_id, order.snapshot_id, rank))]
            if len(parts) < len(order.ranks):
                raise FleetError("it no longer has its parts")
            self._uploads.add(transfer := Transfer(node.settings.storage_timeout_s))
            try:
                placed = await self._compare_names(job_id, order, parts, transfer)
                counts.extend(await self._in_thread(transfer, lambda: committing.upload(placed, parts)))
            finally:
                self._uploads.remove(transfer)

        error = await _error_of(upload())
        await self._answer(events.SnapshotUploaded(job_id, order.snapshot_id, node.name, [*order.ranks], counts, error))

    async def _compare_names(
        self, job_id: str, order: SnapshotUpload, parts: list[HeldPart], transfer: Transfer
    ) -> SnapshotUpload:
        """Announce the parts' names. Return the order with the coordinator's answer, if that comes in time."""
        if order.clashes or not order.compared_parts:
            return order
        names = await self._in_thread(transfer, lambda: committing.offer_names(order, parts))
        self._node.writer.event(events.SnapshotNamed(job_id, order.snapshot_id, names))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_NAMES_WAIT_WHILE_STOPPING_S if self._node.stopping else _NAMES_WAIT_S):
                # This task is cancelled once the job's order has another upload, or none.
                while any(order.ranks) and not (order := self._orders[job_id].upload or order).clashes:
                    await self.changed()
        return order

    async def _answer(self, event: events.Event) -> None:
        """Repeat it until the order changes. After a failover, the coordinator may have asked for the same again."""
        while True:
            self._node.writer.event(event)
            await asyncio.sleep(_ANSWER_AGAIN_S)

    async def _in_thread(self, transfer: Transfer, action: Callable[[], T]) -> T:
        try:
            return await self._node.in_thread(lambda: transfer.run(action))
        except asyncio.CancelledError:
            transfer.cancel()
            raise


async def _error_of(work: Awaitable[None]) -> str | None:
    """The coordinator waits for an answer, so it gets one whatever has gone wrong."""
    try:
        await work
    except Exception as error:
        return printable(str(error) if isinstance(error, FleetError | OSError) else repr(error))[:1000]
    return None


def _remove(node: Node, folder: Path) -> None:
    node.in_thread(lambda: shutil.rmtree(folder, ignore_errors=True))
