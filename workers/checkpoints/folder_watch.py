"""Watches a script's checkpoint folder on one node, and decides whether it is complete and needs a snapshot."""

import asyncio
import contextlib
import os
import time
from dataclasses import replace
from pathlib import Path

from fleet.model import events, limits, notices
from workers.attempt.context import Scope
from workers.attempt.rank_process import RankRun
from workers.checkpoints import file_use, folders, saves
from workers.checkpoints.checkpoint_dir import MARKER, USES_MARKER, CheckpointDir
from workers.checkpoints.folders import Entries, Survey
from workers.checkpoints.rotation import Rotation
from workers.checkpoints.snapshot_parts import Offer
from workers.checkpoints.snapshot_peers import Peers, Status
from workers.checkpoints.uploads import named_shards
from workers.errors import SetupError

_SMALL_BYTES = 256 * limits.MIB
"""A larger folder is not stored again at once for the sake of a few small files."""
_SMALL_CHANGES_EVERY_S = 600.0
_RECORDS_EVERY_S = 60.0
_RESTLESS_EVERY_S = 2.0
_STALLS_UNTIL_FIRST_SAVE = 3
"""A job is warned once it has trained for this many times FLEET_STALL_S and left its folder untouched."""


class FolderWatch:
    def __init__(self, scope: Scope, folder: CheckpointDir, runs: dict[int, RankRun], peers: Peers) -> None:
        """This blocks."""
        self._scope, self._folder, self._runs, self._peers = scope, folder, runs, peers
        self._is_sharer = scope.node_rank in folder.sharers
        is_start = bool(scope.spec.start_from and scope.spec.command and not scope.plan.attempt.resume_from)
        self._reads = file_use.Reads(folder.path, self._look_at_files().entries, any_counts=is_start)
        if is_start and not (self._is_sharer or self._reads.are_visible()):
            hidden = events.RankResumed(*scope.ids, scope.ranks[0], hidden=True)
            scope.node.loop.call_soon_threadsafe(scope.node.uplink.event, hidden)
        self._writes = file_use.Writes(folder.path, runs.values())
        self._initial = self.survey = self._look_at_files()
        self._rotation = Rotation(self._initial)
        self._saved = self._initial.entries
        foreign = [n for n in self._saved if folder.writers.get(n, 0) != scope.node_rank and n not in folder.own]
        self._saves = saves.Saves(self._saved, () if peers.alone or folder.sharers else foreign)
        self._settled = self._saves.parts(self._saved)
        """The last save that was found to be complete."""
        self._rested = self._settled
        """The last complete save that then stayed unchanged for long enough to rule out a crash."""
        self.status = Status(exact=USES_MARKER in self._saved)
        self.marked_ns: int | None = None
        self.error: Exception | None = None
        """Why the ranks' last files cannot be saved."""
        self.looking = asyncio.Lock()
        """Held while `survey` is ahead of `status`."""
        self._makes_markers = self._has_saved = False
        self._saved_at = time.monotonic()
        self._unsaved_since: float | None = None
        self._stepping_since: float | None = None
        self._awaits_first_write = bool(scope.spec.checkpoint_dir and not scope.plan.attempt.resume_from)
        self._complaints: set[str] = set()

    async def look(self) -> None:
        """Bring `status` up to date while the ranks run."""
        async with self.looking:
            if not (self.status.gone or self._scope.closed):
                await self._observe()
                await self._judge()

    async def look_last(self) -> None:
        """Set the final `status`, after the ranks have exited."""
        runs = self._runs.values()
        trusted = all(run.left_by_itself for run in runs)
        async with self.looking:
            if not self._scope.closed:
                await self._observe()
            self._judge_last(trusted=trusted, finished=trusted and not any(r.interrupted or r.failure for r in runs))
        self.close()

    def close(self) -> None:
        self._reads.close()

    def parts(self, survey: Survey) -> Entries:
        return self._saves.parts(survey.entries)

    def written(self, survey: Survey) -> Entries:
        """Return the files of a save that this attempt has written."""
        return {name: entry for name, entry in self.parts(survey).items() if entry != self._initial.entries.get(name)}

    def before_copy(self, survey: Survey) -> set[str]:
        """Return the restored files that the script has not read yet."""
        self._notice_reading()
        return self._reads.before_copy(survey.entries)

    async def was_whole(self, parts: Entries) -> bool:
        """Check a save after copying it. A file that a crash closed looks complete until the failure is known."""
        return parts == self._rested or await self._being_written() is not None

    async def record(self, survey: Survey, marked_ns: int | None) -> None:
        """Record that these files have been handed over for upload."""
        async with self.looking:
            self._saved, self._saved_at, self._has_saved = survey.entries, time.monotonic(), True
            if marked_ns is not None:
                self.remove_marker(marked_ns)
            unsaved = self.status.gone and self.status.unsaved and self.survey.entries != self._saved
            self.status = replace(self.status, unsaved=unsaved, marked=False)
        for name, entry in survey.entries.items():
            if entry.link and folders.leads_outside(name, entry.link) and not saves.is_log(name):
                self.complain("link", f"{name} in {self._folder.label} is saved as a link, without {entry.link}")

    def explain_loss(self) -> None:
        unsaved = self.parts(self.survey)
        if (
            unsaved
            and unsaved != self._saves.parts(self._saved)
            and not (self._scope.closed or self._has_only_set_up())
        ):
            self._scope.note(
                f"the last changes in {self._folder.label} are not saved, since the ranks may have been stopped "
                f"in the middle of a save; create {MARKER} there after each save, or save and exit on SIGTERM",
                warning=True,
            )

    def offer(self, survey: Survey) -> str:
        initial, entries = self._initial, survey.entries
        written = {n: entry for n, entry in entries.items() if entry != initial.entries.get(n) or n in self._folder.own}
        if keys := self._folder.key_files(name for name in written if written[name] != initial.entries.get(name)):
            text = f"files that hold credentials, such as {keys[0]}, are not saved from {self._folder.label}"
            if "keys" not in self._complaints:
                self._complaints.add("keys")
                self._scope.node.loop.call_soon_threadsafe(self._scope.note, text)
            entries = {name: entry for name, entry in entries.items() if name not in keys}
            written = {name: entry for name, entry in written.items() if name not in keys}
        offer = Offer(min(self._runs), written)
        used = {str(above) for name in written for above in Path(name).parents}
        offer.folders = {n: at for n, at in survey.folders.items() if at != initial.folders.get(n) or n in used}
        offer.deleted = [*(initial.entries.keys() - entries.keys()), *(initial.folders.keys() - survey.folders.keys())]
        if self._scope.node_rank == 0:
            offer.restored, offer.folders = {n: e for n, e in entries.items() if n not in written}, survey.folders
            offer.deleted_saves = self._rotation.deleted_saves(survey)
        new = [name for name, entry in written.items() if entry != self._saved.get(name) and entry.link is None]
        with contextlib.suppress(OSError):
            offer.requires = named_shards(self._folder.path, new)
        return offer.encode()

    def remove_marker(self, marked_ns: int) -> None:
        if _changed_ns(self._folder.path / MARKER) == marked_ns:
            (self._folder.path / MARKER).unlink(missing_ok=True)
        self.marked_ns = None

    def complain(self, topic: str, text: str) -> None:
        if topic not in self._complaints:
            self._complaints.add(topic)
            self._scope.trouble(text)

    def _look_at_files(self) -> Survey:
        return Survey() if self._is_sharer else self._folder.survey()

    async def _observe(self) -> None:
        self._notice_reading()
        if self._is_sharer or not (self._folder.is_users or self.survey.entries or _has_entries(self._folder.path)):
            return

        def observe() -> tuple[int | None, Survey]:
            return _changed_ns(self._folder.path / MARKER), self._look_at_files()

        self.marked_ns, self.survey = await self._scope.node.in_thread(observe)
        self._rotation.observe(self.survey)
        self._makes_markers |= self.marked_ns is not None
        self._saves.observe(self.survey.entries, time.monotonic(), self._steps())

    async def _judge(self) -> None:
        tracker, now = self._saves, time.monotonic()
        parts, marked = tracker.parts(self.survey.entries), self._is_marked()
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
                others = (each for node, each in self._peers.all().items() if node != self._scope.node_rank)
                others_wait, steps = any(each.unsaved for each in others), self._steps()
                await self._scope.node.in_thread(lambda: tracker.judge(writing, now, steps, others_wait=others_wait))
                parts = tracker.parts(self.survey.entries)
            ready = writing is not None and tracker.is_settled(now)
            self._rested = parts if ready and tracker.is_at_rest(now) else self._rested
        self._update(ready=ready, unsaved=self._is_due(now), marked=marked)
        if self.marked_ns is not None and not (marked and self.status.ready and self._has_use_for_marker()):
            self.remove_marker(self.marked_ns)
        self._explain_delay(now)
        self._explain_disuse(now)

    def _judge_last(self, *, trusted: bool, finished: bool) -> None:
        """`trusted` means that the ranks exited by themselves. Otherwise a file may be half-written."""
        tracker, entries, marked = self._saves, self.survey.entries, self._is_marked()
        parts, saved = tracker.parts(entries), tracker.parts(self._saved)
        changed = {name: entry for name, entry in entries.items() if entry != self._saved.get(name)}
        if not (finished or marked) and self._interrupted():
            ready = False
        elif finished or marked or self._is_sharer:
            ready = trusted or marked
        elif self._makes_markers:
            ready = parts == saved
        elif trusted and self._writes.are_deliberate(parts):
            ready = True
        elif trusted:
            tracker.judge((), time.monotonic(), 0)
            ready = tracker.is_whole()
        else:
            ready = parts == tracker.parts(self._rested) and all(saves.is_record(n) or n in parts for n in changed)
        if not (finished or marked) and self._has_only_set_up():
            unsaved = False
        elif finished or (parts and parts != saved):
            unsaved = bool(entries) and entries != self._saved
        elif trusted and not all(map(saves.is_log, changed)):
            unsaved = self._could_resume()
        else:  # Only the last lines of a log are new.
            unsaved = bool(changed and self._has_saved) and folders.total_size(entries) <= _SMALL_BYTES
        self._update(ready=ready, unsaved=unsaved, marked=marked, gone=True, finished=finished)

    def _update(self, *, ready: bool, unsaved: bool, marked: bool, gone: bool = False, finished: bool = False) -> None:
        entries, count = self.survey.entries, self.status.saves
        if len(entries) > limits.CHECKPOINT_FILES:
            ready, problem = False, f"{self._folder.label} is not saved: it has over {limits.CHECKPOINT_FILES} files"
            self.complain("count", problem)
            self.error = SetupError(problem) if finished and not self._folder.is_users else None
        elif unsaved and 0 not in self._peers.all():
            ready, problem = False, f"{self._folder.label} is not saved from here until rank 0's worker is upgraded"
            self.complain("version", problem)
            self.error = SetupError(problem) if finished else None
        if ready and (parts := self._saves.parts(entries)) != self._saves.parts(self._settled):
            self._settled, count = parts, count + 1
        involved = bool(self._folder.own) or entries != self._initial.entries or marked
        exact = self.status.exact or self._makes_markers
        self.status = Status(ready, unsaved, involved and not self._is_sharer, count, marked, exact, gone, finished)

    def _is_marked(self) -> bool:
        marked_ns, parts = self.marked_ns, self._saves.parts(self.survey.entries)
        return marked_ns is not None and all(entry.changed_ns <= marked_ns for entry in parts.values())

    def _has_use_for_marker(self) -> bool:
        """Whether to keep the marker. The marked save may be on other nodes, whose status takes a moment to arrive."""
        recent = not self._peers.alone and abs(time.time_ns() - (self.marked_ns or 0)) < 2e9
        unsaved = self.status.unsaved or any(status.unsaved for status in self._peers.all().values())
        return recent or unsaved

    def _is_due(self, now: float) -> bool:
        """Whether the folder has changed enough since the last snapshot to call for another."""
        tracker, entries = self._saves, self.survey.entries
        changed = {n: entry for n, entry in entries.items() if entry != self._saved.get(n) and not saves.is_log(n)}
        parts, waited_s = tracker.parts(entries), now - self._saved_at
        is_large = folders.total_size(entries) > _SMALL_BYTES
        if self._has_only_set_up() and not self._makes_markers:
            return False
        if parts and parts != tracker.parts(self._saved):
            is_slight = folders.total_size(changed) < limits.MIB and not any(map(saves.is_state, changed))
            if self._makes_markers:
                return True
            if is_large and is_slight and changed:
                return waited_s >= _SMALL_CHANGES_EVERY_S
            return tracker.is_at_rest(now) or waited_s >= _RESTLESS_EVERY_S
        if not (changed and self._could_resume()):
            return False
        if self._makes_markers:
            return True
        if (is_large and parts) or changed.keys() <= tracker.held_open:
            return False
        return waited_s >= _RECORDS_EVERY_S or all(tracker.is_quiet(name, now) for name in changed)

    def _has_only_set_up(self) -> bool:
        """Whether a resumed script has written only its settings. Snapshots of that would displace older saves."""
        written = self.written(self.survey)
        has_save = bool(written) and any(map(saves.is_state, saves.state_files(self._initial.entries)))
        return has_save and all(map(saves.is_settings, written))

    def _could_resume(self) -> bool:
        """A list of finished items can be a script's whole state, but it gives `resume_args` nothing to load."""
        return not self._scope.spec.resume_args or bool(self._saves.parts(self.survey.entries))

    async def _being_written(self) -> set[str] | None:
        writing = await self._scope.node.in_thread(self._writes.look)
        return None if writing is None else writing | self._interrupted()

    def _interrupted(self) -> set[str]:
        """Return the files that a SIGTERM may have cut short. A temporary file that is gone was completed."""
        names = self._writes.interrupted()
        if self._is_sharer or not names:
            return set(filter(saves.is_state, names))
        return {name for name in names & self.parts(self.survey).keys() if saves.is_state(name) or name in self._saved}

    def _steps(self) -> int:
        return sum(run.pulse.steps for run in self._runs.values() if run.pulse and run.running)

    def _explain_delay(self, now: float) -> None:
        if self.status.ready or self._makes_markers or self._is_sharer:
            self._unsaved_since = None
            return
        self._unsaved_since = self._unsaved_since or now
        if now - self._unsaved_since > (patience_s := self._scope.node.settings.stall_s):
            self.complain(
                "delay",
                f"changes in {self._folder.label} have gone unsaved for {patience_s:g} s, because "
                f"{self._saves.obstacle or 'its files keep changing'}; create {MARKER} there after each save, or keep "
                "files elsewhere that are no part of a save",
            )

    def _explain_disuse(self, now: float) -> None:
        scope = self._scope
        if not (self._awaits_first_write and scope.node_rank == 0 and self._steps()):
            return
        self._stepping_since = self._stepping_since or now
        if self.status.involved or any(each.involved for each in self._peers.all().values()):
            self._awaits_first_write = False
        elif now - self._stepping_since > _STALLS_UNTIL_FIRST_SAVE * scope.node.settings.stall_s:
            self._awaits_first_write = False
            scope.node.uplink.event(
                events.Troubled(scope.job_id, notices.nothing_saved(str(scope.spec.checkpoint_dir)))
            )

    def _notice_reading(self) -> None:
        if self._reads.show_resume(self.survey.entries):
            self._scope.node.uplink.event(events.RankResumed(*self._scope.ids, self._scope.ranks[0]))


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
