"""Checkpoints for scripts that know nothing of Fleet: snapshots of the folder that they save into.

Each node watches its own folder. When every folder holds a whole save, node 0 calls for a snapshot, and each node that
has written anything stores its files as one part of it.
"""

import asyncio
import contextlib
import json
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fleet.model import events, limits
from fleet.store import folder_details
from fleet.system import files
from workers import file_use, folders, saves, snapshot_parts
from workers.checkpoint_dir import MARKER, USES_MARKER, CheckpointDir
from workers.errors import NodeError, SetupError
from workers.exchange import Exchange
from workers.folders import Entries, Entry, Survey
from workers.rank_run import RankRun
from workers.scope import Scope
from workers.snapshot_parts import Layout, Offer
from workers.snapshot_peers import Call, Peers, Status
from workers.uploads import named_shards

_POLL_S = 0.1
_SMALL_BYTES = 256 * limits.MIB
"""A larger folder is not stored again at once for the sake of a few small files."""
_SMALL_CHANGES_EVERY_S = 60.0
_RESTLESS_EVERY_S = 2.0
_SHARDS_WAIT_S = 60.0
_AFTER_FAULT_S = 5.0
_CLOCK_TICK_NS = 20_000_000


class Snapshots:
    def __init__(self, scope: Scope, folder: CheckpointDir, runs: dict[int, RankRun], exchange: Exchange) -> None:
        """It blocks, and runs in a thread."""
        self._scope, self._folder, self._runs = scope, folder, runs
        self._peers = Peers(scope, exchange)
        self._is_sharer = scope.node_rank in folder.sharers
        self._reads = file_use.Reads(folder.path, self._look_at_files().entries)
        self._initial = self._survey = self._look_at_files()
        self._saved = self._initial.entries
        foreign = [n for n in self._saved if folder.writers.get(n, 0) != scope.node_rank and n not in folder.own]
        self._saves = saves.Saves(self._saved, () if self._peers.alone or folder.sharers else foreign)
        self._settled = self._saves.parts(self._saved)
        """The last save that was found whole."""
        self._rested = self._settled
        """The last that was also left alone for long enough to show that no crash had closed its files."""
        self._status = Status(exact=USES_MARKER in self._saved)
        self._marked_ns: int | None = None
        self._makes_markers = self._done = False
        self._stopped_ns: int | None = None
        self._saved_at = time.monotonic()
        self._unsaved_since: float | None = None
        self._serial = self._taken = 0
        writers = {node for name, node in folder.writers.items() if not saves.is_record(name)}
        nodes = {0, *writers} & set(range(len(scope.nodes))) if writers and not folder.sharers else set()
        self._node_saves = {f"node{each}": Entry(0, time.monotonic_ns()) for each in nodes}
        self._node_companions = saves.Companions(dict(self._node_saves))
        self._shards_awaited_since: float | None = None
        self._complaints: set[str] = set()
        self._error: Exception | None = None
        self._looking = asyncio.Lock()
        self._wake = asyncio.Event()
        self._taking: asyncio.Task[None] | None = None
        self._watcher: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._peers.tell(self._status)
        self._watcher = self._scope.start(self._watch())

    def note_stop(self) -> None:
        """The ranks are being told to stop, so what they write from here on is a save that they mean to finish."""
        self._stopped_ns = self._stopped_ns or time.time_ns() - _CLOCK_TICK_NS

    async def finish(self, is_hurried: Callable[[], bool]) -> None:
        """The ranks have gone. Returns once their last whole save is on its way to storage."""
        runs, sharers = self._runs.values(), self._folder.sharers
        trusted = all(run.left_by_itself for run in runs)
        finished = trusted and not any(run.interrupted or run.failure for run in runs)
        if self._scope.node_rank == 0 and sharers:
            await self._wait(lambda nodes: all(each in nodes and nodes[each].gone for each in sharers), is_hurried)
        async with self._looking:
            if not self._scope.closed:
                await self._observe()
            self._judge_last(trusted=trusted, finished=finished)
        self._reads.close()
        self._decide()
        await self._wait(lambda nodes: not self._taking and not (self._status.unsaved and _has_hope(nodes)), is_hurried)
        self._done = self._peers.alone
        self._wake.set()
        if self._error and trusted:  # There is no later chance, so the attempt must not pass for a success.
            raise self._error
        unsaved = self._saves.parts(self._survey.entries)
        if unsaved and unsaved != self._saves.parts(self._saved) and not self._scope.closed:
            self._scope.note(
                f"the last changes in {self._folder.label} are not saved, since the ranks may have been stopped "
                f"in the middle of a save; create {MARKER} there after each save, or exit on SIGTERM",
                warning=True,
            )

    async def close(self) -> None:
        """Wait until nothing more is written to the attempt's folder."""
        self._reads.close()
        if self._taking:
            self._taking.cancel()
            await asyncio.wait([self._taking])

    async def _wait(self, is_over: Callable[[dict[int, Status]], bool], is_hurried: Callable[[], bool]) -> None:
        """For other nodes. After a fault or a cancel, some may never answer."""
        online_since = patient_at = time.monotonic()
        while not (self._scope.closed or is_over(self._peers.all())):
            now = time.monotonic()
            online_since = online_since if self._scope.node.uplink.online else now
            patient_at = patient_at if is_hurried() and not self._peers.alone else now
            if now - patient_at > _AFTER_FAULT_S:
                return
            if silent := self._peers.silent_node(online_since):
                self._error = NodeError(f"{self._folder.label} could not be saved, since {silent} does not answer")
                return
            if self._taking:
                await asyncio.wait([self._taking], timeout=_POLL_S)
            else:
                await asyncio.sleep(_POLL_S / 5)
            self._decide()

    async def _watch(self) -> None:
        delay_s = _POLL_S
        while not (self._scope.closed or self._done):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), delay_s)
            self._wake.clear()
            began = time.monotonic()
            async with self._looking:
                if not (self._status.gone or self._scope.closed):
                    await self._observe()
                    await self._judge()
            self._decide()
            delay_s = max(_POLL_S, 3 * (time.monotonic() - began))  # A large folder takes longer to survey.

    def _look_at_files(self) -> Survey:
        return Survey() if self._is_sharer else self._folder.survey()

    async def _observe(self) -> None:
        self._notice_reading()
        if self._is_sharer or not (self._folder.is_users or self._survey.entries or _has_entries(self._folder.path)):
            return

        def observe() -> tuple[int | None, Survey]:
            return _changed_ns(self._folder.path / MARKER), self._look_at_files()

        self._marked_ns, self._survey = await self._scope.node.in_thread(observe)
        self._makes_markers |= self._marked_ns is not None
        self._saves.observe(self._survey.entries, time.monotonic(), self._steps())

    async def _judge(self) -> None:
        """Work out this node's status while its ranks run."""
        tracker, now = self._saves, time.monotonic()
        parts, marked = tracker.parts(self._survey.entries), self._is_marked()
        if self._is_sharer:
            writing = await self._being_written()
            ready = writing is not None and not any(map(saves.is_state, writing))
        elif self._makes_markers:
            ready = marked or parts == tracker.parts(self._saved)
        else:
            newly_settled = tracker.is_settled(now) and parts != (
                self._rested if tracker.is_at_rest(now) else self._settled
            )
            asked = newly_settled or tracker.is_worth_judging(now, time.time_ns())
            if (writing := await self._being_written() if asked else set()) is not None and asked:
                await self._scope.node.in_thread(lambda: tracker.judge(writing, now, self._steps()))
                parts = tracker.parts(self._survey.entries)
            ready = writing is not None and tracker.is_settled(now)
            self._rested = parts if ready and tracker.is_at_rest(now) else self._rested
        self._update(ready=ready, unsaved=self._is_due(now), marked=marked)
        if self._marked_ns is not None and not (marked and self._status.ready and self._has_use_for_marker()):
            self._remove_marker(self._marked_ns)
        self._explain_delay(now)

    def _judge_last(self, *, trusted: bool, finished: bool) -> None:
        """Unless the ranks ended of their own accord, a file may be half-written."""
        tracker, entries, marked = self._saves, self._survey.entries, self._is_marked()
        parts, saved = tracker.parts(entries), tracker.parts(self._saved)
        changed = {name: entry for name, entry in entries.items() if entry != self._saved.get(name)}
        if finished or marked or self._is_sharer:
            ready = trusted or marked
        elif self._makes_markers:
            ready = parts == saved
        elif trusted and (self._stopped_ns or 0) <= max((each.changed_ns for each in parts.values()), default=0):
            ready = True
        elif trusted:
            tracker.judge((), time.monotonic(), 0)
            ready = tracker.is_whole()
        else:
            ready = parts == tracker.parts(self._rested) and all(saves.is_record(n) or n in parts for n in changed)
        if finished or (parts and parts != saved):
            unsaved = bool(entries) and entries != self._saved
        elif trusted and not all(map(saves.is_log, changed)):
            unsaved = self._could_resume()
        else:  # The last lines of a log.
            unsaved = bool(changed and self._taken) and _size(entries) <= _SMALL_BYTES
        self._update(ready=ready, unsaved=unsaved, marked=marked, gone=True, finished=finished)

    def _update(self, *, ready: bool, unsaved: bool, marked: bool, gone: bool = False, finished: bool = False) -> None:
        entries, count = self._survey.entries, self._status.saves
        if len(entries) > limits.CHECKPOINT_FILES:
            ready, problem = False, f"{self._folder.label} is not saved: it has over {limits.CHECKPOINT_FILES} files"
            self._complain("count", problem)
            self._error = SetupError(problem) if finished and not self._folder.is_users else None
        elif unsaved and 0 not in self._peers.all():
            ready, problem = False, f"{self._folder.label} is not saved from here until rank 0's worker is upgraded"
            self._complain("version", problem)
            self._error = SetupError(problem) if finished else None
        if ready and (parts := self._saves.parts(entries)) != self._saves.parts(self._settled):
            self._settled, count = parts, count + 1
        involved = bool(self._folder.own) or entries != self._initial.entries or marked
        exact = self._status.exact or self._makes_markers
        self._status = Status(ready, unsaved, involved and not self._is_sharer, count, marked, exact, gone, finished)

    def _is_marked(self) -> bool:
        marked_ns, parts = self._marked_ns, self._saves.parts(self._survey.entries)
        return marked_ns is not None and all(entry.changed_ns <= marked_ns for entry in parts.values())

    def _has_use_for_marker(self) -> bool:
        """The save that it marks may be on other nodes, whose word takes a moment to come."""
        recent = not self._peers.alone and abs(time.time_ns() - (self._marked_ns or 0)) < 2e9
        unsaved = self._status.unsaved or any(status.unsaved for status in self._peers.all().values())
        return recent or unsaved or self._taking is not None

    def _is_due(self, now: float) -> bool:
        """Whether the folder has changed enough since the last snapshot to call for another."""
        tracker, entries = self._saves, self._survey.entries
        changed = {n: entry for n, entry in entries.items() if entry != self._saved.get(n) and not saves.is_log(n)}
        parts, overdue = tracker.parts(entries), now - self._saved_at >= _SMALL_CHANGES_EVERY_S
        new_save = bool(parts) and parts != tracker.parts(self._saved)
        if not (new_save or (changed and self._could_resume())):
            return False
        if overdue or self._makes_markers:
            return True
        if not tracker.is_at_rest(now) and now - self._saved_at < _RESTLESS_EVERY_S:
            return False
        if _size(entries) > max(_SMALL_BYTES, 100 * _size(changed)):
            return False
        return new_save or all(tracker.is_quiet(name, now) and name not in tracker.held_open for name in changed)

    def _could_resume(self) -> bool:
        """A list of finished items may be all of a script's state, but is nothing for a resume flag to load."""
        return not self._scope.spec.resume_args or bool(self._saves.parts(self._survey.entries))

    def _decide(self) -> None:
        """Node 0 calls for a snapshot if one is due, and the others answer."""
        if self._scope.closed or self._done:
            return
        self._peers.tell(self._status)
        if not self._taking:
            call = self._next_call() if self._scope.node_rank == 0 else self._peers.last_call()
            if call and call.serial > self._serial and self._scope.node_rank in call.members:
                self._serial = call.serial
                if self._scope.node_rank == 0:
                    self._peers.call(call)
                self._taking = self._scope.start(self._take(call))

    def _next_call(self) -> Call | None:
        nodes, now = self._peers.all(), time.monotonic()
        statuses = nodes.values()
        if not (all(each.ready for each in statuses) and any(each.unsaved for each in statuses)):
            return None
        finished, gone = all(each.finished for each in statuses), all(each.gone for each in statuses)
        if any(each.exact for each in statuses) and not (gone or any(each.marked for each in statuses)):
            return None
        if not finished and self._awaits_a_node(nodes, now):
            if gone:  # It will never come.
                self._status = replace(self._status, ready=False)
            return None
        members = sorted(node_rank for node_rank, each in nodes.items() if each.involved or node_rank == 0)
        patient = not gone and now - (self._shards_awaited_since or now) < _SHARDS_WAIT_S
        return Call(
            self._serial + 1,
            members,
            [nodes[each].saves for each in members],
            self._taken + 1,
            needs_all_shards=patient,
        )

    def _awaits_a_node(self, nodes: dict[int, Status], now: float) -> bool:
        """Nodes that saved together are waited for, in the same way as files that were."""
        for node_rank, status in nodes.items():
            known = self._node_saves.get(name := f"node{node_rank}")
            if status.saves and (known is None or known.size != status.saves):
                self._node_saves[name] = Entry(status.saves, int(now * 1e9))
        return bool(self._node_companions.awaited(dict(self._node_saves), now))

    async def _take(self, call: Call) -> None:
        talk, size = self._runs[min(self._runs)].talk, _size(self._survey.entries)
        uploads = talk.uploads
        staged = self._scope.folder / f"snapshot{call.serial}"
        await uploads.reserve(size)
        handed_over = False
        try:
            async with self._looking:
                survey, status, marked_ns = self._survey, self._status, self._marked_ns
            if await self._stage(call, survey, status, staged):
                metrics, snapshot = talk.last_metrics.decode(), (call.number, len(call.members))
                uploads.add(staged, size, talk.reports, metrics, None, "snapshot", snapshot=snapshot)
                handed_over = True
                await self._record(call, survey, marked_ns)
                # No node may let its ranks' exit end the attempt before the coordinator has heard of every part.
                await self._peers.share(call, "reported", "")
            else:
                await asyncio.sleep(_POLL_S)
        finally:
            if not handed_over:
                uploads.release(size)
                await self._scope.node.in_thread(lambda: shutil.rmtree(staged, ignore_errors=True))
            self._taking = None

    async def _record(self, call: Call, survey: Survey, marked_ns: int | None) -> None:
        async with self._looking:
            self._saved, self._saved_at, self._taken = survey.entries, time.monotonic(), call.number
            self._unsaved_since = self._shards_awaited_since = None
            if marked_ns is not None:
                self._remove_marker(marked_ns)
            unsaved = self._status.gone and self._status.unsaved and self._survey.entries != self._saved
            self._status = replace(self._status, unsaved=unsaved, marked=False)
            self._peers.tell(self._status)
        for name, entry in survey.entries.items():
            if entry.link and folders.leads_outside(name, entry.link) and not saves.is_log(name):
                self._complain("link", f"{name} in {self._folder.label} is saved as a link, without {entry.link}")

    async def _stage(self, call: Call, survey: Survey, status: Status, staged: Path) -> bool:
        """Copy this node's files to `staged`. Says whether every member has a whole part."""
        node, fixed = self._scope.node, self._saves.parts(survey.entries)
        self._notice_reading()
        unread = self._reads.before_copy(survey.entries)
        meant = status.ready and status.saves == call.saves[call.members.index(self._scope.node_rank)]
        offer = await node.in_thread(lambda: self._offer(survey)) if meant else ""
        offers = await self._peers.share(call, "offer", offer)
        if not all(offers.values()):
            return False
        layout = await node.in_thread(lambda: Layout({each: Offer.parse(text) for each, text in offers.items()}))
        if layout.absent and call.needs_all_shards:
            self._shards_awaited_since = self._shards_awaited_since or time.monotonic()
            await asyncio.sleep(saves.QUIET_S)
            return False
        exact = any(each.exact for each in self._peers.all().values())
        try:
            copying = node.in_thread(lambda: self._copy(layout, fixed, unread, staged, replace(status, exact=exact)))
            try:
                digests = await asyncio.shield(copying)
            finally:
                await asyncio.wait([copying])
            # What a rank closed as it crashed looks whole until its failure is known.
            if not (status.gone or status.marked or fixed == self._rested or await self._being_written() is not None):
                digests = None
        except OSError as error:
            digests = None
            if status.gone:
                self._error, self._status = error, replace(self._status, ready=False)
            else:
                self._complain("copy", f"{self._folder.label} could not be copied: {error}")
                if self._marked_ns is not None:  # The script may be waiting for it to go.
                    self._remove_marker(self._marked_ns)
                await asyncio.sleep(saves.QUIET_S)
        answers = await self._peers.share(call, "copied", json.dumps(digests))
        copies = {node_rank: json.loads(text) for node_rank, text in answers.items()}
        if digests is None or None in copies.values():
            return False
        for name, digest in digests.items():
            target, lowest = layout.stored[self._scope.node_rank][name], min(n for n in copies if name in copies[n])
            if lowest != self._scope.node_rank and copies[lowest][name] == digest:
                (staged / target).unlink()
        return True

    def _offer(self, survey: Survey) -> str:
        initial, entries = self._initial, survey.entries
        written = {n: entry for n, entry in entries.items() if entry != initial.entries.get(n) or n in self._folder.own}
        offer = Offer(min(self._runs), written)
        offer.folders = {name: at for name, at in survey.folders.items() if at != initial.folders.get(name)}
        offer.deleted = [*(initial.entries.keys() - entries.keys()), *(initial.folders.keys() - survey.folders.keys())]
        if self._scope.node_rank == 0:
            offer.restored, offer.folders = {n: e for n, e in entries.items() if n not in written}, survey.folders
        new = [name for name, entry in written.items() if entry != self._saved.get(name) and entry.link is None]
        with contextlib.suppress(OSError):
            offer.requires = named_shards(self._folder.path, new)
        return offer.encode()

    def _copy(
        self, layout: Layout, fixed: Entries, unread: set[str], staged: Path, status: Status
    ) -> dict[str, str] | None:
        """Returns the hashes of the files that other nodes have too, or None if a file changed meanwhile."""
        names = layout.stored[self._scope.node_rank]
        # Once the ranks have gone the files are linked, which needs no room.
        link = status.gone and not self._folder.is_users
        if not snapshot_parts.copy(self._folder.path, staged, names, fixed, unread, link=link):
            if status.gone:
                raise OSError(f"{self._folder.label} changed after the ranks had ended")
            return None
        if self._scope.node_rank == 0:
            (staged / folder_details.FILE).write_bytes(layout.details.encode())
            if status.exact and not (staged / USES_MARKER).exists():
                (staged / USES_MARKER).touch()
        contested = [name for name in names if name in layout.contested and (staged / names[name]).exists()]
        return {name: files.sha256(staged / names[name]) for name in contested}

    async def _being_written(self) -> set[str] | None:
        runs = list(self._runs.values())
        return await self._scope.node.in_thread(lambda: file_use.being_written(self._folder.path, runs))

    def _steps(self) -> int:
        return sum(run.pulse.steps for run in self._runs.values() if run.pulse and run.running)

    def _remove_marker(self, marked_ns: int) -> None:
        if _changed_ns(self._folder.path / MARKER) == marked_ns:
            (self._folder.path / MARKER).unlink(missing_ok=True)
        self._marked_ns = None

    def _explain_delay(self, now: float) -> None:
        if self._status.ready or self._makes_markers or self._is_sharer:
            self._unsaved_since = None
            return
        self._unsaved_since = self._unsaved_since or now
        if now - self._unsaved_since > (patience_s := self._scope.node.settings.stall_s):
            self._complain(
                "delay",
                f"changes in {self._folder.label} have gone unsaved for {patience_s:g} s, because "
                f"{self._saves.obstacle or 'its files keep changing'}; create {MARKER} there after each save, or keep "
                "files elsewhere that are no part of a save",
            )

    def _notice_reading(self) -> None:
        if self._reads.happened():
            self._scope.node.uplink.event(events.RankResumed(*self._scope.ids, self._scope.ranks[0]))

    def _complain(self, topic: str, text: str) -> None:
        if topic not in self._complaints:
            self._complaints.add(topic)
            self._scope.trouble(text)


def _has_hope(nodes: dict[int, Status]) -> bool:
    return not any(status.gone and not status.ready for status in nodes.values())


def _size(entries: Entries) -> int:
    return sum({entry.identity: entry.size for entry in entries.values()}.values())


def _has_entries(folder: Path) -> bool:
    try:
        return bool(os.listdir(folder))
    except OSError:
        return False


def _changed_ns(path: Path) -> int | None:
    try:
        return path.stat().st_ctime_ns
    except OSError:
        return None
