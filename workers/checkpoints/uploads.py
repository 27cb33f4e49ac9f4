"""Uploads one rank's checkpoints from the staging folder to storage, in the order in which they were reported."""

import asyncio
import json
from collections.abc import Collection
from typing import Literal

from fleet.model import events, layout, limits
from fleet.model.attempts import Order
from fleet.model.checkpoints import File, Part
from fleet.model.errors import StorageError
from fleet.model.metrics import position, score
from fleet.store.checkpoints import part_lists
from fleet.store.objects.folder import Folder
from fleet.store.objects.storage import open_storage
from workers.attempt import failures
from workers.attempt.context import AttemptContext
from workers.checkpoints import part_upload
from workers.checkpoints.late_scores import LateScores
from workers.checkpoints.local_copies import LocalCopies
from workers.checkpoints.placement import Backoff, Placement
from workers.checkpoints.snapshot_reuse import StoredCopies
from workers.checkpoints.staged_files import StagedFiles
from workers.errors import SetupError, printable

Kind = Literal["shared", "complete", "helper", "snapshot"]
Upload = asyncio.Task[str | None]
"""An upload's result is its error message, if it has one."""


class Uploads:
    def __init__(self, ctx: AttemptContext, rank: int) -> None:
        self._ctx, self._rank = ctx, rank
        self.serial = ctx.plan.attempt.ranks[rank].parts
        """How many parts the rank has had, those of any processes that this one has replaced included."""
        self.ordinal = 0
        self._last: Upload | None = None
        self.local_copies = LocalCopies(ctx)
        self.late_scores = LateScores(ctx, rank)
        self._stored_copies = StoredCopies()
        self._placements: set[Placement] = set()
        """Those of the parts that have yet to be stored."""
        self._backoff = Backoff()
        self._hurried = False
        self.last_reported = ""
        """The location in storage of the last checkpoint that the rank's program reported."""
        self.begun = 0
        """How many parts have asked for room."""
        self.pending = 0
        """How many parts have yet to be stored."""

    async def reserve(self, size: int, *, replaces_latest: bool = False) -> None:
        """Wait for room to stage the next checkpoint."""
        node = self._ctx.node
        self.begun += 1
        if not node.staging.admits(self._ctx.job_id, size, self.pending):
            self._wait_briefly(self._backoff)
        await node.staging.take(self._ctx.job_id, size, lambda: self.pending)
        try:
            await self.local_copies.make_room(size, replaces_latest=replaces_latest)
        except BaseException:  # The rank has ended.
            self.release(size)
            raise

    def release(self, size: int) -> None:
        """Give back room that was reserved and not used."""
        self._ctx.node.staging.give_back(self._ctx.job_id, size)

    def apply_order(self, order: Order) -> None:
        for clashes in order.clashes:
            for placement in self._placements:
                placement.hear(clashes)
        if order.stop:
            self.hurry()

    def hurry(self) -> None:
        """From now on, no upload waits long for other ranks' names, since the node's time may be short."""
        self._hurried = True
        self._wait_briefly()

    def describe(
        self,
        staged: StagedFiles | None,
        index: int,
        metrics: str,
        name: str | None,
        kind: Kind,
        snapshot: tuple[int, int] | None = None,
    ) -> events.PartReported:
        """Number the rank's next part. The arguments are those of `add`."""
        ctx = self._ctx
        self.serial += 1
        complete = kind != "shared"
        self.ordinal += not complete
        number = index if kind in ("shared", "complete") else snapshot[0] if snapshot else self.serial
        suffix = {"shared": "", "complete": f".rank{self._rank}", "helper": f".helper{self._rank}"}
        checkpoint_id = layout.checkpoint_id(ctx.job_id, ctx.number, number, ctx.plan.attempt.tag)
        checkpoint_id += suffix.get(kind, layout.SNAPSHOT)
        folder, values = name or f"checkpoint_{number:06d}", json.loads(metrics)
        merit = score(values, ctx.spec.checkpoint_score)
        part = Part(self._rank, self.ordinal, folder, metrics, merit, position=position(values))
        part.parts = snapshot[1] if snapshot else 1
        part.empty = kind == "shared" and staged is not None and not any(staged.folder.iterdir())
        return events.PartReported(*ctx.ids, self._rank, checkpoint_id, self.serial, index, complete, part)

    def add(
        self,
        staged: StagedFiles,
        size: int,
        index: int,
        metrics: str,
        name: str | None,
        kind: Kind,
        *,
        disjoint: bool = False,
        awaited: bool = False,
        snapshot: tuple[int, int] | None = None,
        unchanged: Collection[str] = (),
    ) -> Upload:
        """Report a part to the coordinator and start its upload.

        `snapshot` is a snapshot's number, and how many nodes have a part in it. Its `unchanged` files are as the last
        snapshot had them. The rank does not go on until an `awaited` part is stored.
        """
        ctx = self._ctx
        event = self.describe(staged, index, metrics, name, kind, snapshot)
        checkpoint_id, complete, part, folder = event.checkpoint_id, event.complete, event.part, event.part.folder
        if kind != "snapshot":
            self.last_reported = layout.join(ctx.plan.root, layout.slot(checkpoint_id))
        ctx.send(event)
        # However many ranks and files a checkpoint has, Redis is given only so many names.
        writers = part.parts if complete else ctx.world_size
        inline_limit = limits.INLINE_FILES // (writers if self._rank else 1)
        placement = Placement(ctx, self._rank, index, folder, size, owns_names=complete or disjoint or self._rank == 0)
        if ctx.plan.attempt.lists_in_storage and writers > 1 and not (complete or disjoint):
            placement.announce(checkpoint_id, staged.folder, inline_limit)
        self._placements.add(placement)
        self._backoff.record_part()
        if complete or awaited:  # Neither may wait long for other ranks, nor behind a part that does.
            self._wait_briefly(self._backoff)
        elif self._hurried:
            self._wait_briefly()
        self.pending += 1
        upload = self._upload(self._last, checkpoint_id, placement, staged, size, unchanged, inline_limit)
        self._last = ctx.start(upload)
        self.local_copies.add(checkpoint_id, staged, self._last, is_latest=kind in ("shared", "complete"))
        self.late_scores.add_part(checkpoint_id, part, self._last)
        return self._last

    async def finished(self) -> None:
        if self._last:
            await asyncio.wait([self._last])

    def _wait_briefly(self, backoff: Backoff | None = None) -> None:
        for placement in self._placements:
            placement.wait_briefly(backoff)

    async def _upload(
        self,
        previous: Upload | None,
        checkpoint_id: str,
        placement: Placement,
        staged: StagedFiles,
        size: int,
        unchanged: Collection[str],
        inline_limit: int,
    ) -> str | None:
        ctx = self._ctx
        stored: list[File] = []
        requires: list[str] = []
        error, denied, listed = None, False, False
        try:
            if previous:
                await asyncio.wait([previous])
                del previous
            await placement.decided()
            last_hashes = self._stored_copies.begin() if layout.is_snapshot(checkpoint_id) else {}
            hashes = {name: last_hashes[name] for name in unchanged if name in last_hashes}
            if not ctx.closed:
                stored, requires = await ctx.store(lambda: self._store(checkpoint_id, placement, staged, hashes))
            if ctx.plan.attempt.lists_in_storage and len(stored) + len(requires) > inline_limit:
                files_list = checkpoint_id, self._rank, stored, requires
                await ctx.store(lambda: part_lists.put_files(open_storage(ctx.plan.root), *files_list))
                listed = True
            self.local_copies.record_stored(staged, stored)
        except Exception as failure:
            stored, requires = [], []
            error = printable(str(failure) if isinstance(failure, StorageError | SetupError) else repr(failure))
            denied = isinstance(failure, StorageError) and not (failure.transient or ctx.closed)
            if not ctx.closed:
                ctx.log.error("could not store a checkpoint", rank=self._rank, error=error)
            if isinstance(failure, SetupError) or failures.is_node_trouble(failure):
                # No later checkpoint would fare better here, so the job moves.
                ctx.abort(failures.from_error(failure, ctx.node.name))
        finally:
            await placement.announced()  # Nothing may be written to the slot once the part has been answered for.
            self._placements.remove(placement)
            self.pending -= 1
            self.release(size)
        if listed:
            ctx.send(events.PartListed(*ctx.ids, self._rank, checkpoint_id, len(stored)))
        else:
            ctx.send(events.PartStored(*ctx.ids, self._rank, checkpoint_id, stored, requires, error, denied))
        return error

    def _store(
        self, checkpoint_id: str, placement: Placement, staged: StagedFiles, known_hashes: dict[str, str]
    ) -> tuple[list[File], list[str]]:
        root, slot = open_storage(self._ctx.plan.root), layout.slot(checkpoint_id)
        copies = self._stored_copies if layout.is_snapshot(checkpoint_id) else None
        stored = part_upload.store(root, slot, staged, placement.prefixes(root), copies, known_hashes)
        if copies:
            copies.remember(root, slot, stored.originals)
        if not isinstance(root, Folder):
            self.local_copies.cache(staged, stored.originals)
        return stored.files, [] if copies else part_upload.named_shards(
            staged.path, [each.path for each in stored.files]
        )
