"""Uploads one rank's checkpoints from the staging folder to storage, in the order in which they were reported."""

import asyncio
import contextlib
import json
import os
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Literal

from fleet.model import events, layout, limits
from fleet.model.attempts import Order
from fleet.model.checkpoints import File, Part
from fleet.model.errors import StorageError
from fleet.model.metrics import position, score
from fleet.store.checkpoints import block_hashes, part_lists
from fleet.store.objects import transfers
from fleet.store.objects.folder import Folder
from fleet.store.objects.storage import open_storage
from fleet.store.objects.transfers import SMALL_REQUESTS, in_parallel
from fleet.system import files
from workers.attempt import failures
from workers.attempt.context import AttemptContext
from workers.checkpoints.local_copies import LocalCopies
from workers.checkpoints.placement import Placement
from workers.checkpoints.snapshot_reuse import StoredCopies
from workers.errors import SetupError, printable

_SMALL_BYTES = 16 * limits.MIB
_LARGE_FILES_AT_ONCE = 8
"""A large file is sent in parts, by threads of its own."""

Kind = Literal["shared", "complete", "helper", "snapshot"]
Upload = asyncio.Task[str | None]
"""An upload's result is its error message, if it has one."""


class Uploads:
    def __init__(self, ctx: AttemptContext, rank: int) -> None:
        self._ctx, self._rank = ctx, rank
        self._serial = 0
        self._ordinal = 0
        self._last: Upload | None = None
        self.local_copies = LocalCopies(ctx)
        self._stored_copies = StoredCopies()
        self._placements: set[Placement] = set()
        """Those of the parts that have yet to be stored."""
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
            self._stop_waiting()  # Otherwise this rank's report would be waiting for other ranks.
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
        """From now on, no upload waits for other ranks' names, since the node's time may be short."""
        self._hurried = True
        self._stop_waiting()

    def add(
        self,
        staged: Path,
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
        self._serial += 1
        complete = kind != "shared"
        self._ordinal += not complete
        number = index if kind in ("shared", "complete") else snapshot[0] if snapshot else self._serial
        suffix = {"shared": "", "complete": f".rank{self._rank}", "helper": f".helper{self._rank}"}
        checkpoint_id = layout.checkpoint_id(ctx.job_id, ctx.number, number, ctx.plan.attempt.tag)
        checkpoint_id += suffix.get(kind, layout.SNAPSHOT)
        if kind != "snapshot":
            self.last_reported = layout.join(ctx.plan.root, layout.slot(checkpoint_id))
        folder = name or f"checkpoint_{number:06d}"
        values = json.loads(metrics)
        merit = score(values, ctx.spec.checkpoint_score)
        part = Part(self._rank, self._ordinal, folder, metrics, merit, position=position(values))
        part.parts = snapshot[1] if snapshot else 1
        part.empty = kind == "shared" and not any(staged.iterdir())
        ctx.send(events.PartReported(*ctx.ids, self._rank, checkpoint_id, self._serial, index, complete, part))
        # However many ranks and files a checkpoint has, Redis is given only so many names.
        writers = part.parts if complete else ctx.world_size
        inline_limit = limits.INLINE_FILES // (writers if self._rank else 1)
        placement = Placement(ctx, self._rank, index, folder, owns_names=complete or disjoint or self._rank == 0)
        if ctx.plan.attempt.lists_in_storage and writers > 1 and not (complete or disjoint):
            placement.announce(checkpoint_id, staged, inline_limit)
        self._placements.add(placement)
        if complete or awaited or self._hurried:  # Nothing that is independent of other ranks may queue behind them.
            self._stop_waiting()
        self.pending += 1
        upload = self._upload(self._last, checkpoint_id, placement, staged, size, unchanged, inline_limit)
        self._last = ctx.start(upload)
        self.local_copies.add(checkpoint_id, staged, self._last, is_latest=kind in ("shared", "complete"))
        return self._last

    async def finished(self) -> None:
        if self._last:
            await asyncio.wait([self._last])

    def _stop_waiting(self) -> None:
        for placement in self._placements:
            placement.stop_waiting()

    async def _upload(
        self,
        previous: Upload | None,
        checkpoint_id: str,
        placement: Placement,
        staged: Path,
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
        self, checkpoint_id: str, placement: Placement, staged: Path, known_hashes: dict[str, str]
    ) -> tuple[list[File], list[str]]:
        root, slot = open_storage(self._ctx.plan.root), layout.slot(checkpoint_id)
        names = list(files.walk(staged, strict=True))
        "".join(names).encode()  # A name that is not text could not be written in a manifest.
        real, known, prefix = staged.resolve(), set(names), placement.prefixes(root)
        links = {name: os.path.relpath((real / name).resolve(), real) for name in names if (real / name).is_symlink()}
        links = {name: target for name, target in links.items() if target in known}
        sizes = {name: (staged / name).stat().st_size for name in names if name not in links}
        is_snapshot, copies = layout.is_snapshot(checkpoint_id), self._stored_copies
        blocks: dict[str, bytes] = {}
        transfers.expect("storing", sum(sizes.values()))
        mostly_small = sum(size > _SMALL_BYTES for size in sizes.values()) <= _LARGE_FILES_AT_ONCE

        def sha256(name: str) -> str:
            return known_hashes.get(name) or hashing[name].result()

        def hash_file(name: str) -> str:
            if sizes[name] < block_hashes.SMALLEST_FILE_BYTES:
                return files.sha256(staged / name, self._ctx.record_progress)
            digest, blocks[digest] = block_hashes.of_file(staged / name, self._ctx.record_progress)
            return digest

        def put(name: str) -> None:
            key = f"{slot}/{prefix(name)}/{name}"
            sources = copies.sources(root, name, sizes[name]) if is_snapshot else []
            if not any(source.sha256 == sha256(name) and copies.copy(root, source, key) for source in sources):
                root.put_file(key, staged / name)

        with ThreadPoolExecutor(2) as hashers:
            # Hashing a large file can outlast its upload, so it counts as progress, and ends with the attempt.
            unknown = [name for name in sizes if name not in known_hashes]
            hashing = {name: hashers.submit(hash_file, name) for name in unknown}
            in_parallel(put, sizes, SMALL_REQUESTS if mostly_small else _LARGE_FILES_AT_ONCE)
            by_name = {name: File(name, size, sha256(name), f"{prefix(name)}/{name}") for name, size in sizes.items()}
        in_parallel(lambda digest: root.put(block_hashes.key(slot, digest), blocks[digest]), list(blocks))
        if is_snapshot:
            copies.remember(root, slot, list(by_name.values()))
        if not isinstance(root, Folder):
            self.local_copies.cache(staged, list(by_name.values()))
        stored = [*by_name.values(), *(replace(by_name[target], path=name) for name, target in links.items())]
        return stored, [] if is_snapshot else named_shards(staged, names)


def named_shards(folder: Path, names: list[str]) -> list[str]:
    """Return the shards that this part's indexes and file names refer to, and that the part itself lacks."""
    required: set[str] = set()
    for name in names:
        parent, slash, base = name.rpartition("/")
        siblings: set[str] = set()
        if base == ".metadata":  # torch.distributed.checkpoint's index is a pickle, so it is never loaded.
            siblings = {m.decode() for m in re.findall(rb"__\d+_\d+\.distcp", (folder / name).read_bytes())}
        elif base.endswith(".index.json"):  # This is Hugging Face's index.
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                siblings = {str(shard) for shard in json.loads((folder / name).read_bytes())["weight_map"].values()}
        elif match := re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\..*)", base):
            # Numbering starts at 0 or at 1, so only the shards that both have can be insisted on.
            last = min(int(match[4]), limits.CHECKPOINT_FILES)
            siblings = {f"{match[1]}{number:05d}{match[3]}" for number in range(1, last)}
        required.update(parent + slash + sibling for sibling in siblings)
    return sorted(required.difference(names))
