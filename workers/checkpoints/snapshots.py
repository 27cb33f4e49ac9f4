"""Makes checkpoints for scripts that do not call Fleet, by taking snapshots of the folder that they save into.

Each node watches its own folder. When every folder holds a complete save, node 0 requests a snapshot, and each node
that has written anything stores its files as one part of it.
"""

import asyncio
import json
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from fleet.store.checkpoints import folder_details
from fleet.system import files
from workers.attempt.context import AttemptContext
from workers.attempt.rank_process import RankProcess
from workers.checkpoints import file_kinds, folders, saves, snapshot_parts
from workers.checkpoints.checkpoint_dir import USES_MARKER, CheckpointDir
from workers.checkpoints.folder_watch import FolderWatch
from workers.checkpoints.folders import Entries, Entry, Listing
from workers.checkpoints.snapshot_lists import ListExchange
from workers.checkpoints.snapshot_parts import NodeFiles, SnapshotLayout
from workers.checkpoints.snapshot_peers import FolderStatus, Peers, SnapshotRequest
from workers.checkpoints.snapshot_reuse import StagedCopies
from workers.checkpoints.staged_files import StagedFiles
from workers.errors import NodeError

_POLL_S = 0.1
_SHARDS_WAIT_S = 60.0
_AFTER_FAULT_S = 5.0


@dataclass(frozen=True)
class _KeptCopy:
    """A copy of this node's part of the last snapshot, kept in case a score is reported for it."""

    folder: Path
    size: int
    request: SnapshotRequest
    written: Entries


class Snapshots:
    def __init__(self, ctx: AttemptContext, folder: CheckpointDir, procs: dict[int, RankProcess]) -> None:
        """This blocks, unless the folder is empty."""
        self._ctx, self._folder, self._procs = ctx, folder, procs
        self._peers = Peers(ctx)
        self._watch = FolderWatch(ctx, folder, procs, self._peers)
        self._lead = procs[min(procs)]
        self._scores = self._lead.messages.scores
        self._kept_copy: _KeptCopy | None = None
        self._staged_copies = StagedCopies(ctx.folder / "unchanged")
        self._serial = self._taken = 0
        writers = {node for name, node in folder.writers.items() if not file_kinds.is_log_or_metrics(name)}
        nodes = {0, *writers} & set(range(len(ctx.nodes))) if writers and not folder.shared_with else set()
        self._node_saves = {f"node{each}": Entry(0, time.monotonic_ns()) for each in nodes}
        """Treats each node as one file, whose size is its number of saves, so that nodes are awaited as files are."""
        self._node_groups = saves.SaveGroups(dict(self._node_saves))
        self._shards_awaited_since: float | None = None
        self._taking: asyncio.Task[None] | None = None
        self._done = False

    def start(self) -> None:
        self._peers.publish(self._watch.status)
        self._ctx.start(self._poll())

    @property
    def is_in_use(self) -> bool:
        """Whether this node's ranks have changed the folder."""
        return self._watch.status.involved

    def stop(self) -> None:
        """Publish and request nothing more."""
        self._done = True

    async def finish(self, is_urgent: Callable[[], bool]) -> None:
        """After the ranks have exited, wait until their last complete save has been handed over for upload."""
        watch, shared_with = self._watch, self._folder.shared_with
        if self._ctx.node_rank == 0 and shared_with:
            await self._wait(lambda nodes: all(each in nodes and nodes[each].gone for each in shared_with), is_urgent)
        await watch.poll_last()
        self._decide()

        def is_over(nodes: dict[int, FolderStatus]) -> bool:
            return not (self._taking or self._is_score_due() or (watch.status.unsaved and _can_complete(nodes)))

        await self._wait(is_over, is_urgent)
        self._done = self._peers.alone  # Other nodes may yet need this one for a snapshot.
        if watch.error and all(proc.exited_cleanly for proc in self._procs.values()):
            raise watch.error  # There is no later chance, so the attempt must not pass for a success.
        watch.warn_of_unsaved_changes()

    async def close(self) -> None:
        """Wait until nothing more is written to the attempt's folder."""
        self._watch.close()
        if self._taking:
            self._taking.cancel()
            await asyncio.wait([self._taking])

    async def _wait(self, is_over: Callable[[dict[int, FolderStatus]], bool], is_urgent: Callable[[], bool]) -> None:
        """Wait for the other nodes. After a fault or a cancel, some may never answer."""
        online_since = patient_at = time.monotonic()
        while not (self._ctx.closed or is_over(self._peers.all())):
            now = time.monotonic()
            online_since = online_since if self._ctx.node.writer.online else now
            depends_on_others = self._peers.sharing or not (self._taking or self._peers.alone)
            patient_at = patient_at if is_urgent() and depends_on_others else now
            if now - patient_at > _AFTER_FAULT_S:
                return
            if silent := self._peers.silent_node(online_since):
                label = self._folder.label
                self._watch.error = NodeError(f"{label} could not be saved, since {silent} does not answer")
                return
            if self._taking:
                await asyncio.wait([self._taking], timeout=_POLL_S)
            else:
                await asyncio.sleep(_POLL_S / 5)
            self._decide()

    async def _poll(self) -> None:
        delay_s = _POLL_S
        while not (self._ctx.closed or self._done):
            await asyncio.sleep(delay_s)
            began = time.monotonic()
            await self._watch.poll()
            if self._scores.metric:
                self._scores.observe(self._watch.written(self._watch.listing))
            self._decide()
            delay_s = max(_POLL_S, 3 * (time.monotonic() - began))  # A large folder takes longer to scan.

    def _decide(self) -> None:
        """On node 0, request a snapshot if one is due. On other nodes, answer node 0's request."""
        if self._ctx.closed or self._done:
            return
        self._peers.publish(self._watch.status)
        if not self._taking:
            request = self._next_request() if self._ctx.node_rank == 0 else self._peers.last_request()
            if request and request.serial > self._serial and self._ctx.node_rank in request.members:
                self._serial = request.serial
                if self._ctx.node_rank == 0:
                    self._peers.send_request(request)
                self._taking = self._ctx.start(self._repeat(request) if request.repeats else self._take(request))

    def _next_request(self) -> SnapshotRequest | None:
        nodes, now = self._peers.all(), time.monotonic()
        statuses = nodes.values()
        serial, number = self._serial + 1, self._taken + 1
        if self._kept_copy and self._is_score_due():
            return replace(self._kept_copy.request, serial=serial, number=number, repeats=True, may_repeat=False)
        if not (all(each.ready for each in statuses) and any(each.unsaved for each in statuses)):
            return None
        finished, gone = all(each.finished for each in statuses), all(each.gone for each in statuses)
        if any(each.exact for each in statuses) and not (gone or any(each.marked for each in statuses)):
            return None
        if not finished and self._awaits_a_node(nodes, now):
            if gone:  # The missing node's save will never come.
                self._watch.status = replace(self._watch.status, ready=False)
            return None
        members = sorted(node_rank for node_rank, each in nodes.items() if each.involved or node_rank == 0)
        patient = not gone and now - (self._shards_awaited_since or now) < _SHARDS_WAIT_S
        may_repeat = not gone and self._scores.awaits_score(self._watch.written(self._watch.listing))
        counts = [nodes[each].saves for each in members]
        return SnapshotRequest(serial, members, counts, number, needs_all_shards=patient, may_repeat=may_repeat)

    def _is_score_due(self) -> bool:
        return bool(self._kept_copy and self._scores.find(self._kept_copy.written, has_steps=self._has_steps()))

    def _has_steps(self) -> bool:
        return bool(self._lead.counters and self._lead.counters.optimizer_steps)

    def _awaits_a_node(self, nodes: dict[int, FolderStatus], now: float) -> bool:
        """Whether a node that took part in the last save has yet to write this one."""
        for node_rank, status in nodes.items():
            known = self._node_saves.get(name := f"node{node_rank}")
            if status.saves and (known is None or known.size != status.saves):
                self._node_saves[name] = Entry(status.saves, int(now * 1e9))
        return bool(self._node_groups.awaited(dict(self._node_saves), now))

    async def _repeat(self, request: SnapshotRequest) -> None:
        kept, self._kept_copy = self._kept_copy, None
        assert kept
        try:
            await self._lead.messages.uploads.reserve(kept.size)
            self._upload(request, kept.folder, kept.size, kept.written)
            await self._peers.share(request, "reported", "")
        finally:
            self._taking = None

    def _upload(
        self, request: SnapshotRequest, staged: Path, size: int, written: Entries, unchanged: Collection[str] = ()
    ) -> None:
        messages, metrics = self._lead.messages, self._scores.take(written, has_steps=self._has_steps())
        snapshot = request.number, len(request.members)
        messages.uploads.add(
            StagedFiles(staged),
            size,
            messages.reports,
            metrics,
            None,
            "snapshot",
            snapshot=snapshot,
            unchanged=unchanged,
        )
        self._taken, self._shards_awaited_since = request.number, None

    async def _replace_kept_copy(self, request: SnapshotRequest, staged: Path, size: int, written: Entries) -> None:
        """Keep hard links to the staged files, which take no extra room until the upload has finished."""
        old, new = self._kept_copy, _KeptCopy(staged.with_suffix(".spare"), size, request, written)

        def swap() -> None:
            if old:
                shutil.rmtree(old.folder, ignore_errors=True)
            if request.may_repeat:
                shutil.copytree(staged, new.folder, copy_function=files.link_or_copy)

        self._kept_copy = None
        if old or request.may_repeat:
            await self._ctx.node.in_thread(swap)
        self._kept_copy = new if request.may_repeat else None

    async def _take(self, request: SnapshotRequest) -> None:
        uploads, size = self._lead.messages.uploads, folders.total_size(self._watch.listing.entries)
        staged = self._ctx.folder / f"snapshot{request.serial}"
        await uploads.reserve(size)
        uploading, lists = False, ListExchange(self._ctx, self._peers, request)
        try:
            async with self._watch.polling:
                listing, status, marked_ns = self._watch.listing, self._watch.status, self._watch.marked_ns
            if (unchanged := await self._stage(request, lists, listing, status, staged)) is not None:
                await self._replace_kept_copy(request, staged, size, written := self._watch.written(listing))
                self._upload(request, staged, size, written, unchanged)
                uploading = True
                await self._watch.record(listing, marked_ns)
                self._peers.publish(self._watch.status)
                # No node may let its ranks' exit end the attempt before the coordinator has heard of every part.
                await self._peers.share(request, "reported", "")
            else:
                await lists.discard()
                await asyncio.sleep(_POLL_S)
        finally:
            if not uploading:
                uploads.release(size)
                await self._ctx.node.in_thread(lambda: shutil.rmtree(staged, ignore_errors=True))
            self._taking = None

    async def _stage(
        self, request: SnapshotRequest, lists: ListExchange, listing: Listing, status: FolderStatus, staged: Path
    ) -> set[str] | None:
        """Copy this node's files to `staged`. Returns the unchanged ones, or None unless every part is whole."""
        node, fixed = self._ctx.node, self._watch.parts(listing)
        unread = self._watch.before_copy(listing)
        meant = status.ready and status.saves == request.saves[request.members.index(self._ctx.node_rank)]
        part = await node.in_thread(lambda: self._watch.list_node_files(listing)) if meant else ""
        node_files = await lists.share("offer", part)
        if not all(node_files.values()):
            return None
        layout = await node.in_thread(
            lambda: SnapshotLayout({each: NodeFiles.parse(text) for each, text in node_files.items()})
        )
        if layout.absent and request.needs_all_shards:
            self._shards_awaited_since = self._shards_awaited_since or time.monotonic()
            await asyncio.sleep(saves.QUIET_S)
            return None
        exact = any(each.exact for each in self._peers.all().values())
        layout.details.first_save = not (exact or status.finished) and self._watch.is_first_save(listing, layout.names)
        try:
            copying = node.in_thread(lambda: self._copy(layout, fixed, unread, staged, replace(status, exact=exact)))
            try:
                digests = await asyncio.shield(copying)
            finally:
                await asyncio.wait([copying])
            if not (status.gone or status.marked or await self._watch.was_whole(fixed)):
                digests = None
        except OSError as error:
            digests = None
            if status.gone:
                self._watch.error, self._watch.status = error, replace(self._watch.status, ready=False)
            else:
                self._watch.warn_once("copy", f"{self._folder.label} could not be copied: {error}")
                if self._watch.marked_ns is not None:  # The script may be waiting for its removal.
                    self._watch.remove_marker(self._watch.marked_ns)
                await asyncio.sleep(saves.QUIET_S)
        answers = await lists.share("copied", json.dumps(digests))
        copies = {node_rank: json.loads(text) for node_rank, text in answers.items()}
        if digests is None or None in copies.values():
            return None
        targets = layout.stored[self._ctx.node_rank]
        for name, digest in digests.items():
            lowest = min(node_rank for node_rank in copies if name in copies[node_rank])
            if lowest != self._ctx.node_rank and copies[lowest][name] == digest:
                (staged / targets[name]).unlink()
        paths = {name: staged / target for name, target in targets.items()}
        unchanged = await node.in_thread(lambda: self._staged_copies.update(fixed, paths))
        return {targets[name] for name in unchanged}

    def _copy(
        self, layout: SnapshotLayout, fixed: Entries, unread: set[str], staged: Path, status: FolderStatus
    ) -> dict[str, str] | None:
        """Stage the files. Returns the hashes of those that other nodes have too, or None if a file changed."""
        names = layout.stored[self._ctx.node_rank]
        # Once the ranks have exited, the files are hard-linked, which needs no room.
        link = status.gone and not self._folder.is_user_folder
        linked = {name: self._folder.path / name for name in names} if link else self._staged_copies.copies(fixed)
        if not snapshot_parts.copy(self._folder.path, staged, names, {} if status.gone else fixed, unread, linked):
            return None
        if self._ctx.node_rank == 0:
            (staged / folder_details.FILE).write_bytes(layout.details.encode())
            if status.exact and not (staged / USES_MARKER).exists():
                (staged / USES_MARKER).touch()
        duplicated = [name for name in names if name in layout.duplicated and (staged / names[name]).exists()]
        return {name: files.sha256(staged / names[name]) for name in duplicated}


def _can_complete(nodes: dict[int, FolderStatus]) -> bool:
    return not any(status.gone and not status.ready for status in nodes.values())
