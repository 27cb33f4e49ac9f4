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
from workers.attempt.context import Scope
from workers.attempt.peer_messages import Exchange
from workers.attempt.rank_process import RankRun
from workers.checkpoints import folders, saves, snapshot_parts
from workers.checkpoints.checkpoint_dir import USES_MARKER, CheckpointDir
from workers.checkpoints.folder_watch import FolderWatch
from workers.checkpoints.folders import Entries, Entry, Survey
from workers.checkpoints.snapshot_parts import Layout, Offer
from workers.checkpoints.snapshot_peers import Call, Peers, Status
from workers.checkpoints.snapshot_reuse import StagedCopies
from workers.errors import NodeError

_POLL_S = 0.1
_SHARDS_WAIT_S = 60.0
_AFTER_FAULT_S = 5.0


@dataclass(frozen=True)
class _Spare:
    """A copy of this node's part of the last snapshot, kept in case a score is reported for it."""

    folder: Path
    size: int
    call: Call
    written: Entries


class Snapshots:
    def __init__(self, scope: Scope, folder: CheckpointDir, runs: dict[int, RankRun], exchange: Exchange) -> None:
        """This blocks, unless the folder is empty."""
        self._scope, self._folder, self._runs = scope, folder, runs
        self._peers = Peers(scope, exchange)
        self._watch = FolderWatch(scope, folder, runs, self._peers)
        self._lead = runs[min(runs)]
        self._scores = self._lead.talk.scores
        self._spare: _Spare | None = None
        self._staged_copies = StagedCopies(scope.folder / "unchanged")
        self._serial = self._taken = 0
        writers = {node for name, node in folder.writers.items() if not saves.is_record(name)}
        nodes = {0, *writers} & set(range(len(scope.nodes))) if writers and not folder.sharers else set()
        self._node_saves = {f"node{each}": Entry(0, time.monotonic_ns()) for each in nodes}
        """Treats each node as one file, whose size is its number of saves, so that nodes are awaited as files are."""
        self._node_companions = saves.Companions(dict(self._node_saves))
        self._shards_awaited_since: float | None = None
        self._taking: asyncio.Task[None] | None = None
        self._done = False

    def start(self) -> None:
        self._peers.tell(self._watch.status)
        self._scope.start(self._poll())

    async def finish(self, is_hurried: Callable[[], bool]) -> None:
        """After the ranks have exited, wait until their last complete save has been handed over for upload."""
        watch, sharers = self._watch, self._folder.sharers
        if self._scope.node_rank == 0 and sharers:
            await self._wait(lambda nodes: all(each in nodes and nodes[each].gone for each in sharers), is_hurried)
        await watch.look_last()
        self._decide()

        def is_over(nodes: dict[int, Status]) -> bool:
            return not (self._taking or self._is_score_due() or (watch.status.unsaved and _has_hope(nodes)))

        await self._wait(is_over, is_hurried)
        self._done = self._peers.alone  # Other nodes may yet need this one for a snapshot.
        if watch.error and all(run.left_by_itself for run in self._runs.values()):
            raise watch.error  # There is no later chance, so the attempt must not pass for a success.
        watch.explain_loss()

    async def close(self) -> None:
        """Wait until nothing more is written to the attempt's folder."""
        self._watch.close()
        if self._taking:
            self._taking.cancel()
            await asyncio.wait([self._taking])

    async def _wait(self, is_over: Callable[[dict[int, Status]], bool], is_hurried: Callable[[], bool]) -> None:
        """Wait for the other nodes. After a fault or a cancel, some may never answer."""
        online_since = patient_at = time.monotonic()
        while not (self._scope.closed or is_over(self._peers.all())):
            now = time.monotonic()
            online_since = online_since if self._scope.node.uplink.online else now
            depends_on_others = self._peers.sharing or not (self._taking or self._peers.alone)
            patient_at = patient_at if is_hurried() and depends_on_others else now
            if now - patient_at > _AFTER_FAULT_S:
                return
            if silent := self._peers.silent_node(online_since):
                self._watch.error = NodeError(
                    f"{self._folder.label} could not be saved, since {silent} does not answer"
                )
                return
            if self._taking:
                await asyncio.wait([self._taking], timeout=_POLL_S)
            else:
                await asyncio.sleep(_POLL_S / 5)
            self._decide()

    async def _poll(self) -> None:
        delay_s = _POLL_S
        while not (self._scope.closed or self._done):
            await asyncio.sleep(delay_s)
            began = time.monotonic()
            await self._watch.look()
            if self._scores.metric:
                self._scores.observe(self._watch.written(self._watch.survey))
            self._decide()
            delay_s = max(_POLL_S, 3 * (time.monotonic() - began))  # A large folder takes longer to survey.

    def _decide(self) -> None:
        """On node 0, request a snapshot if one is due. On other nodes, answer node 0's request."""
        if self._scope.closed or self._done:
            return
        self._peers.tell(self._watch.status)
        if not self._taking:
            call = self._next_call() if self._scope.node_rank == 0 else self._peers.last_call()
            if call and call.serial > self._serial and self._scope.node_rank in call.members:
                self._serial = call.serial
                if self._scope.node_rank == 0:
                    self._peers.call(call)
                self._taking = self._scope.start(self._repeat(call) if call.repeats else self._take(call))

    def _next_call(self) -> Call | None:
        nodes, now = self._peers.all(), time.monotonic()
        statuses = nodes.values()
        if self._spare and self._is_score_due():
            return replace(
                self._spare.call, serial=self._serial + 1, number=self._taken + 1, repeats=True, may_repeat=False
            )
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
        return Call(
            self._serial + 1,
            members,
            [nodes[each].saves for each in members],
            self._taken + 1,
            needs_all_shards=patient,
            may_repeat=not gone and self._scores.awaits_score(self._watch.written(self._watch.survey)),
        )

    def _is_score_due(self) -> bool:
        return bool(self._spare and self._scores.find(self._spare.written, has_steps=self._has_steps()))

    def _has_steps(self) -> bool:
        return bool(self._lead.pulse and self._lead.pulse.optimizer_steps)

    def _awaits_a_node(self, nodes: dict[int, Status], now: float) -> bool:
        """Whether a node that took part in the last save has yet to write this one."""
        for node_rank, status in nodes.items():
            known = self._node_saves.get(name := f"node{node_rank}")
            if status.saves and (known is None or known.size != status.saves):
                self._node_saves[name] = Entry(status.saves, int(now * 1e9))
        return bool(self._node_companions.awaited(dict(self._node_saves), now))

    async def _repeat(self, call: Call) -> None:
        spare, self._spare = self._spare, None
        assert spare
        try:
            await self._lead.talk.uploads.reserve(spare.size)
            self._hand_over(call, spare.folder, spare.size, spare.written)
            await self._peers.share(call, "reported", "")
        finally:
            self._taking = None

    def _hand_over(
        self, call: Call, staged: Path, size: int, written: Entries, unchanged: Collection[str] = ()
    ) -> None:
        talk, metrics = self._lead.talk, self._scores.take(written, has_steps=self._has_steps())
        snapshot = call.number, len(call.members)
        talk.uploads.add(staged, size, talk.reports, metrics, None, "snapshot", snapshot=snapshot, unchanged=unchanged)
        self._taken, self._shards_awaited_since = call.number, None

    async def _replace_spare(self, call: Call, staged: Path, size: int, written: Entries) -> None:
        """Keep hard links to the staged files, which take no extra room until the upload has finished."""
        old, new = self._spare, _Spare(staged.with_suffix(".spare"), size, call, written)

        def swap() -> None:
            if old:
                shutil.rmtree(old.folder, ignore_errors=True)
            if call.may_repeat:
                shutil.copytree(staged, new.folder, copy_function=files.link_or_copy)

        self._spare = None
        if old or call.may_repeat:
            await self._scope.node.in_thread(swap)
        self._spare = new if call.may_repeat else None

    async def _take(self, call: Call) -> None:
        uploads, size = self._lead.talk.uploads, folders.total_size(self._watch.survey.entries)
        staged = self._scope.folder / f"snapshot{call.serial}"
        await uploads.reserve(size)
        handed_over = False
        try:
            async with self._watch.looking:
                survey, status, marked_ns = self._watch.survey, self._watch.status, self._watch.marked_ns
            if (unchanged := await self._stage(call, survey, status, staged)) is not None:
                await self._replace_spare(call, staged, size, written := self._watch.written(survey))
                self._hand_over(call, staged, size, written, unchanged)
                handed_over = True
                await self._watch.record(survey, marked_ns)
                self._peers.tell(self._watch.status)
                # No node may let its ranks' exit end the attempt before the coordinator has heard of every part.
                await self._peers.share(call, "reported", "")
            else:
                await asyncio.sleep(_POLL_S)
        finally:
            if not handed_over:
                uploads.release(size)
                await self._scope.node.in_thread(lambda: shutil.rmtree(staged, ignore_errors=True))
            self._taking = None

    async def _stage(self, call: Call, survey: Survey, status: Status, staged: Path) -> set[str] | None:
        """Copy this node's files to `staged`. Returns the unchanged ones, or None unless every part is whole."""
        node, fixed = self._scope.node, self._watch.parts(survey)
        unread = self._watch.before_copy(survey)
        meant = status.ready and status.saves == call.saves[call.members.index(self._scope.node_rank)]
        offer = await node.in_thread(lambda: self._watch.offer(survey)) if meant else ""
        offers = await self._peers.share(call, "offer", offer)
        if not all(offers.values()):
            return None
        layout = await node.in_thread(lambda: Layout({each: Offer.parse(text) for each, text in offers.items()}))
        if layout.absent and call.needs_all_shards:
            self._shards_awaited_since = self._shards_awaited_since or time.monotonic()
            await asyncio.sleep(saves.QUIET_S)
            return None
        exact = any(each.exact for each in self._peers.all().values())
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
                self._watch.complain("copy", f"{self._folder.label} could not be copied: {error}")
                if self._watch.marked_ns is not None:  # The script may be waiting for its removal.
                    self._watch.remove_marker(self._watch.marked_ns)
                await asyncio.sleep(saves.QUIET_S)
        answers = await self._peers.share(call, "copied", json.dumps(digests))
        copies = {node_rank: json.loads(text) for node_rank, text in answers.items()}
        if digests is None or None in copies.values():
            return None
        for name, digest in digests.items():
            target, lowest = layout.stored[self._scope.node_rank][name], min(n for n in copies if name in copies[n])
            if lowest != self._scope.node_rank and copies[lowest][name] == digest:
                (staged / target).unlink()
        targets = layout.stored[self._scope.node_rank]
        paths = {name: staged / target for name, target in targets.items()}
        unchanged = await node.in_thread(lambda: self._staged_copies.update(fixed, paths))
        return {targets[name] for name in unchanged}

    def _copy(
        self, layout: Layout, fixed: Entries, unread: set[str], staged: Path, status: Status
    ) -> dict[str, str] | None:
        """Stage the files. Returns the hashes of those that other nodes have too, or None if a file changed."""
        names = layout.stored[self._scope.node_rank]
        # Once the ranks have exited, the files are hard-linked, which needs no room.
        link = status.gone and not self._folder.is_users
        linked = {name: self._folder.path / name for name in names} if link else self._staged_copies.copies(fixed)
        if not snapshot_parts.copy(self._folder.path, staged, names, {} if status.gone else fixed, unread, linked):
            return None
        if self._scope.node_rank == 0:
            (staged / folder_details.FILE).write_bytes(layout.details.encode())
            if status.exact and not (staged / USES_MARKER).exists():
                (staged / USES_MARKER).touch()
        contested = [name for name in names if name in layout.contested and (staged / names[name]).exists()]
        return {name: files.sha256(staged / names[name]) for name in contested}


def _has_hope(nodes: dict[int, Status]) -> bool:
    return not any(status.gone and not status.ready for status in nodes.values())
