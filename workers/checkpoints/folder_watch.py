"""Watches a script's checkpoint folder on one node, and decides whether it is complete and needs a snapshot."""

import asyncio
import contextlib
import os
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from fleet.model import events, limits, notices
from workers.attempt.context import AttemptContext
from workers.attempt.rank_process import RankProcess
from workers.checkpoints import file_kinds, file_use, folders, saves
from workers.checkpoints.checkpoint_dir import MARKER, USES_MARKER, CheckpointDir
from workers.checkpoints.folders import Entries, Listing
from workers.checkpoints.part_upload import named_shards
from workers.checkpoints.rotation import Rotation
from workers.checkpoints.snapshot_parts import NodeFiles
from workers.checkpoints.snapshot_peers import FolderStatus, Peers
from workers.errors import SetupError

_SMALL_BYTES = 256 * limits.MIB
"""A larger folder is not stored again at once for the sake of a few small files."""
_SMALL_CHANGES_EVERY_S = 600.0
_RECORDS_EVERY_S = 60.0
_BUSY_EVERY_S = 2.0
_STALLS_UNTIL_FIRST_SAVE = 3
"""A job is warned once it has trained for this many times FLEET_STALL_S and left its folder untouched."""


class FolderWatch:
    def __init__(self, ctx: AttemptContext, folder: CheckpointDir, procs: dict[int, RankProcess], peers: Peers) -> None:
        """Scan the folder as the ranks will find it. This blocks the calling thread until the scan is done."""
        self._ctx, self._folder, self._procs, self._peers = ctx, folder, procs, peers
        self._shares_folder = ctx.node_rank in folder.shared_with
        is_start = bool(ctx.spec.start_from and ctx.spec.command and not ctx.plan.attempt.resume_from)
        self._reads = file_use.Reads(folder.path, self._scan_folder().entries, any_counts=is_start)
        if is_start and not (self._shares_folder or self._reads.are_visible()):
            ctx.send(events.RankResumed(*ctx.ids, ctx.ranks[0], hidden=True))
        self._writes = file_use.Writes(folder.path, procs.values())
        self._initial = self.listing = self._scan_folder()
        self._rotation = Rotation(self._initial)
        self._saved = self._initial.entries
        foreign = [n for n in self._saved if folder.writers.get(n, 0) != ctx.node_rank and n not in folder.own]
        self._saves = saves.SaveDetector(self._saved, () if peers.alone or folder.shared_with else foreign)
        self._last_save = self._saves.parts(self._saved)
        """The last save that was found to be complete."""
        self._last_idle_save = self._last_save
        """The last complete save that then stayed unchanged for long enough to rule out a crash."""
        self.status = FolderStatus(exact=USES_MARKER in self._saved)
        self.marked_ns: int | None = None
        self.error: Exception | None = None
        """Why the ranks' last files cannot be saved."""
        self.polling = asyncio.Lock()
        """Held while `listing` is ahead of `status`."""
        self._makes_markers = self._has_saved = False
        self._saved_at = time.monotonic()
        self._unsaved_since: float | None = None
        self._running_since: float | None = None
        self._awaits_first_write = bool(ctx.spec.checkpoint_dir and not ctx.plan.attempt.resume_from)
        self._first_save = saves.FirstSave()
        self._warned: set[str] = set()

    async def poll(self) -> None:
        """Bring `status` up to date while the ranks run."""
        async with self.polling:
            if not (self.status.gone or self._ctx.closed):
                await self._observe()
                await self._update_status()

    async def poll_last(self) -> None:
        """Set the final `status`, after the ranks have exited."""
        procs = self._procs.values()
        trusted = all(proc.exited_cleanly for proc in procs)
        async with self.polling:
            if not self._ctx.closed:
                await self._observe()
            finished = trusted and not any(proc.state.is_interrupted or proc.failure for proc in procs)
            self._update_final_status(trusted=trusted, finished=finished)
        self.close()

    def close(self) -> None:
        self._reads.close()

    def parts(self, listing: Listing) -> Entries:
        return self._saves.parts(listing.entries)

    def written(self, listing: Listing) -> Entries:
        """Return the files of a save that this attempt has written."""
        return folders.changed(self.parts(listing), self._initial.entries)

    def is_first_save(self, listing: Listing, names: Collection[str]) -> bool:
        """Whether a snapshot of these names holds the job's first save, which the script may still be writing."""
        if file_kinds.state_files(self._initial.entries) or not file_kinds.state_files(names):
            return False
        return self._first_save.includes(self.parts(listing), self._steps(), time.monotonic())

    def before_copy(self, listing: Listing) -> set[str]:
        """Return the restored files that the script has not read yet."""
        self._report_resume()
        return self._reads.before_copy(listing.entries)

    async def was_whole(self, parts: Entries) -> bool:
        """Check a save after copying it. A file that a crash closed looks complete until the failure is known."""
        return parts == self._last_idle_save or await self._being_written() is not None

    async def record(self, listing: Listing, marked_ns: int | None) -> None:
        """Record that these files have been handed over for upload."""
        async with self.polling:
            self._saved, self._saved_at, self._has_saved = listing.entries, time.monotonic(), True
            if marked_ns is not None:
                self.remove_marker(marked_ns)
            unsaved = self.status.gone and self.status.unsaved and self.listing.entries != self._saved
            self.status = replace(self.status, unsaved=unsaved, marked=False)
        for name, entry in listing.entries.items():
            if file_kinds.is_outside_link(name, entry):
                self.warn_once("link", f"{name} in {self._folder.label} is saved as a link, without {entry.link}")

    def warn_of_unsaved_changes(self) -> None:
        if self._has_new_save() and not (self._ctx.closed or self._wrote_only_settings()):
            self._ctx.note(
                f"the last changes in {self._folder.label} are not saved, since the ranks may have been stopped "
                f"in the middle of a save; create {MARKER} there after each save, or save and exit on SIGTERM",
                warning=True,
            )

    def list_node_files(self, listing: Listing) -> str:
        initial, entries = self._initial, listing.entries
        written = {n: entry for n, entry in entries.items() if entry != initial.entries.get(n) or n in self._folder.own}
        if keys := self._folder.key_files(folders.changed(entries, initial.entries)):
            if "keys" not in self._warned:
                self._warned.add("keys")
                label = self._folder.label
                self._ctx.note(f"files that hold credentials, such as {keys[0]}, are not saved from {label}")
            entries = {name: entry for name, entry in entries.items() if name not in keys}
            written = {name: entry for name, entry in written.items() if name not in keys}
        part = NodeFiles(min(self._procs), written)
        used = {str(above) for name in written for above in Path(name).parents}
        part.folders = {n: at for n, at in listing.folders.items() if at != initial.folders.get(n) or n in used}
        part.deleted = [*(initial.entries.keys() - entries.keys()), *(initial.folders.keys() - listing.folders.keys())]
        if self._ctx.node_rank == 0:
            part.restored, part.folders = {n: e for n, e in entries.items() if n not in written}, listing.folders
            part.deleted_saves = self._rotation.deleted_saves(listing)
        new = [name for name, entry in folders.changed(written, self._saved).items() if entry.link is None]
        with contextlib.suppress(OSError):
            part.requires = named_shards(self._folder.path.joinpath, new)
        return part.encode()

    def remove_marker(self, marked_ns: int) -> None:
        if _changed_ns(self._folder.path / MARKER) == marked_ns:
            (self._folder.path / MARKER).unlink(missing_ok=True)
        self.marked_ns = None

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._ctx.warn(text)

    def _scan_folder(self) -> Listing:
        return Listing() if self._shares_folder else self._folder.scan()

    async def _observe(self) -> None:
        self._report_resume()
        path = self._folder.path
        if self._shares_folder or not (self._folder.is_user_folder or self.listing.entries or _has_entries(path)):
            return
        self.marked_ns, self.listing = await self._ctx.node.in_thread(
            lambda: (_changed_ns(path / MARKER), self._folder.scan())
        )
        self._rotation.observe(self.listing)
        self._makes_markers |= self.marked_ns is not None
        self._saves.observe(self.listing.entries, time.monotonic(), self._steps())

    async def _update_status(self) -> None:
        tracker, now = self._saves, time.monotonic()
        parts, marked = tracker.parts(self.listing.entries), self._is_marked()
        if self._shares_folder:
            writing = await self._being_written()
            ready = writing is not None and not any(map(file_kinds.is_state, writing))
        elif self._makes_markers:
            ready = marked or parts == tracker.parts(self._saved)
        else:
            known = self._last_idle_save if tracker.is_idle(now) else self._last_save
            must_check = (tracker.is_settled(now) and parts != known) or tracker.should_check(now, time.time_ns())
            writing = await self._being_written() if must_check else set()
            if must_check and writing is not None:
                others = (each for node, each in self._peers.all().items() if node != self._ctx.node_rank)
                others_wait, steps = any(each.unsaved for each in others), self._steps()
                await self._ctx.node.in_thread(lambda: tracker.check(writing, now, steps, others_wait=others_wait))
                parts = tracker.parts(self.listing.entries)
            ready = writing is not None and tracker.is_settled(now)
            self._last_idle_save = parts if ready and tracker.is_idle(now) else self._last_idle_save
        self._update(ready=ready, unsaved=self._is_due(now), marked=marked)
        if self.marked_ns is not None and not (marked and self.status.ready and self._has_use_for_marker()):
            self.remove_marker(self.marked_ns)
        self._warn_if_delayed(now)
        self._warn_if_unused(now)

    def _update_final_status(self, *, trusted: bool, finished: bool) -> None:
        """`trusted` means that the ranks exited by themselves. Otherwise a file may be half-written."""
        tracker, entries, marked = self._saves, self.listing.entries, self._is_marked()
        parts, changed = tracker.parts(entries), folders.changed(entries, self._saved)
        if not (finished or marked) and self._interrupted():
            ready = False
        elif finished or marked or self._shares_folder:
            ready = trusted or marked
        elif self._makes_markers:
            ready = parts == tracker.parts(self._saved)
        elif trusted and self._writes.are_deliberate(parts):
            ready = True
        elif trusted:
            tracker.check((), time.monotonic(), 0)
            ready = tracker.is_whole()
        else:
            ready = parts == tracker.parts(self._last_idle_save)
            ready = ready and all(file_kinds.is_log_or_metrics(name) or name in parts for name in changed)
        if not (finished or marked) and self._wrote_only_settings():
            unsaved = False
        elif finished or self._has_new_save():
            unsaved = bool(entries) and entries != self._saved
        elif trusted and not all(map(file_kinds.is_log, changed)):
            unsaved = self._could_resume()
        else:  # Only the last lines of a log are new.
            unsaved = bool(changed and self._has_saved) and folders.total_size(entries) <= _SMALL_BYTES
        self._update(ready=ready, unsaved=unsaved, marked=marked, gone=True, finished=finished)

    def _update(self, *, ready: bool, unsaved: bool, marked: bool, gone: bool = False, finished: bool = False) -> None:
        entries, count = self.listing.entries, self.status.saves
        if len(entries) > limits.CHECKPOINT_FILES:
            ready, problem = False, f"{self._folder.label} is not saved: it has over {limits.CHECKPOINT_FILES} files"
            self.warn_once("count", problem)
            self.error = SetupError(problem) if finished and not self._folder.is_user_folder else None
        elif unsaved and 0 not in self._peers.all():
            ready, problem = False, f"{self._folder.label} is not saved from here until rank 0's worker is upgraded"
            self.warn_once("version", problem)
            self.error = SetupError(problem) if finished else None
        if ready and (parts := self._saves.parts(entries)) != self._saves.parts(self._last_save):
            self._last_save, count = parts, count + 1
        involved = bool(self._folder.own) or entries != self._initial.entries or marked
        exact = self.status.exact or self._makes_markers
        self.status = FolderStatus(
            ready, unsaved, involved and not self._shares_folder, count, marked, exact, gone, finished
        )

    def _is_marked(self) -> bool:
        marked_ns, parts = self.marked_ns, self._saves.parts(self.listing.entries)
        return marked_ns is not None and all(entry.changed_ns <= marked_ns for entry in parts.values())

    def _has_use_for_marker(self) -> bool:
        """Whether to keep the marker. The marked save may be on other nodes, whose status takes a moment to arrive."""
        recent = not self._peers.alone and abs(time.time_ns() - (self.marked_ns or 0)) < 2e9
        unsaved = self.status.unsaved or any(status.unsaved for status in self._peers.all().values())
        return recent or unsaved

    def _is_due(self, now: float) -> bool:
        """Whether the folder has changed enough since the last snapshot to call for another."""
        tracker, entries = self._saves, self.listing.entries
        changed = {n: entry for n, entry in entries.items() if entry != self._saved.get(n) and not file_kinds.is_log(n)}
        has_new_save, waited_s = self._has_new_save(), now - self._saved_at
        if not (has_new_save or (changed and self._could_resume())):
            return False
        if self._makes_markers:
            return True
        if self._wrote_only_settings():
            return False
        is_large = folders.total_size(entries) > _SMALL_BYTES
        if has_new_save:
            is_slight = folders.total_size(changed) < limits.MIB and not any(map(file_kinds.is_state, changed))
            if is_large and is_slight and changed:
                return waited_s >= _SMALL_CHANGES_EVERY_S
            return tracker.is_idle(now) or waited_s >= _BUSY_EVERY_S
        if (is_large and tracker.parts(entries)) or changed.keys() <= tracker.held_open:
            return False
        return waited_s >= _RECORDS_EVERY_S or all(tracker.is_quiet(name, now) for name in changed)

    def _has_new_save(self) -> bool:
        parts = self.parts(self.listing)
        return bool(parts) and parts != self._saves.parts(self._saved)

    def _wrote_only_settings(self) -> bool:
        """Whether a resumed script has written only its settings. Snapshots of that would displace older saves."""
        written = self.written(self.listing)
        has_save = bool(written) and any(map(file_kinds.is_state, file_kinds.state_files(self._initial.entries)))
        return has_save and all(map(file_kinds.is_settings, written))

    def _could_resume(self) -> bool:
        """A list of finished items can be a script's whole state, but it gives `resume_args` nothing to load."""
        return not self._ctx.spec.resume_args or bool(self._saves.parts(self.listing.entries))

    async def _being_written(self) -> set[str] | None:
        writing = await self._ctx.node.in_thread(self._writes.poll)
        return None if writing is None else writing | self._interrupted()

    def _interrupted(self) -> set[str]:
        """Return the files that a SIGTERM may have cut short. A temporary file that is gone was completed."""
        names = self._writes.interrupted()
        if self._shares_folder or not names:
            return set(filter(file_kinds.is_state, names))
        present = names & self.parts(self.listing).keys()
        return {name for name in present if file_kinds.is_state(name) or name in self._saved}

    def _steps(self) -> int:
        return sum(proc.counters.steps for proc in self._procs.values() if proc.counters and proc.running)

    def _warn_if_delayed(self, now: float) -> None:
        if self.status.ready or self._makes_markers or self._shares_folder:
            self._unsaved_since = None
            return
        self._unsaved_since = self._unsaved_since or now
        if now - self._unsaved_since > (patience_s := self._ctx.node.settings.stall_s):
            self.warn_once(
                "delay",
                f"changes in {self._folder.label} have gone unsaved for {patience_s:g} s, because "
                f"{self._saves.obstacle or 'its files keep changing'}; create {MARKER} there after each save, or keep "
                "files elsewhere that are no part of a save",
            )

    def _warn_if_unused(self, now: float) -> None:
        ctx = self._ctx
        if not (self._awaits_first_write and ctx.node_rank == 0 and any(p.running for p in self._procs.values())):
            return
        self._running_since = self._running_since or now
        if self.status.involved or any(each.involved for each in self._peers.all().values()):
            self._awaits_first_write = False
        elif now - self._running_since > _STALLS_UNTIL_FIRST_SAVE * ctx.node.settings.stall_s:
            self._awaits_first_write = False
            ctx.send(events.Troubled(ctx.job_id, notices.nothing_saved(str(ctx.spec.checkpoint_dir))))

    def _report_resume(self) -> None:
        if self._reads.show_resume(self.listing.entries):
            self._ctx.send(events.RankResumed(*self._ctx.ids, self._ctx.ranks[0]))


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
