"""Checkpoints for scripts that know nothing of Fleet: snapshots of FLEET_CHECKPOINT_DIR."""

import asyncio
import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from fleet.model import events, limits
from fleet.system import files
from workers import folders
from workers.rank_run import RankRun
from workers.scope import Scope

MARKER = ".fleet-ready"
"""A script creates this when the folder is whole. We remove it once we have our copy."""

_USES_MARKER = ".fleet-exact"
_LOG = re.compile(r"(\.log|(^|/)log\.txt|tfevents[^/]*)$")
"""These are never quiet and never closed, and any part of one is as good as the whole."""

_QUIET_S = 0.5
_POLL_S = 0.1
_WATCHED_FILES = 100
_LONG_AGO_NS = 946_684_800 * 10**9

Survey = dict[str, tuple[int, int, int]]


class Snapshots:
    def __init__(self, scope: Scope, folder: Path, runs: dict[int, RankRun]) -> None:
        self._scope, self._folder, self._runs = scope, folder, runs
        self._changed_at = time.monotonic()
        self._unsaved_since: float | None = None
        self._open_file: str | None = None
        self._exact = (folder / _USES_MARKER).exists()
        self._taken = 0
        self._complained = self._ranks_gone = False
        self._closing = asyncio.Event()
        # Reading a file moves its access time on, which is how we know that the script resumed.
        restored = [folder / name for name in files.walk(folder) if not (folder / name).is_symlink()]
        largest = sorted(restored, key=os.path.getsize)[-_WATCHED_FILES:]
        self._unread = [os.open(path, os.O_RDONLY) for path in largest]
        """Descriptors, since a file that the script puts in the place of one of them says nothing."""
        for descriptor in self._unread:
            os.utime(descriptor, ns=(_LONG_AGO_NS, os.stat(descriptor).st_mtime_ns))
        self._saved = self._seen = self._survey()
        self._watcher = scope.start(self._watch())

    async def finish(self, *, trust: bool) -> None:
        """The ranks have gone. Unless they ended of their own accord, a file may be half-written."""
        self._closing.set()
        await asyncio.wait([self._watcher])
        self._ranks_gone = True
        try:
            if not self._scope.closed:
                await self._look(quiet=trust)
            if self._seen and self._seen != self._saved and not (self._complained or self._scope.closed):
                self._scope.note(
                    "the last changes in FLEET_CHECKPOINT_DIR are not saved, since the ranks may have been stopped "
                    f"in the middle of a save; create {MARKER} there after each save, or exit on SIGTERM",
                    warning=True,
                )
        finally:
            self._stop_noticing()

    async def _watch(self) -> None:
        delay_s = _POLL_S
        while not self._scope.closed:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), delay_s)
                return
            try:
                await self._look(quiet=None)
            except OSError as error:  # The script is free to change the folder in any way while we look.
                self._scope.log.warning("could not look at FLEET_CHECKPOINT_DIR", error=ascii(error))
                await asyncio.sleep(_QUIET_S)
            delay_s = _POLL_S * (1 + len(self._seen) / 100)  # A large folder takes longer to survey.

    async def _look(self, *, quiet: bool | None) -> None:
        self._notice_reading()
        if not self._seen and not _has_entries(self._folder):
            return
        marked_at = _changed_at(self._folder / MARKER)
        survey = await self._scope.node.in_thread(self._survey)
        if survey != self._seen:
            self._seen, self._changed_at = survey, time.monotonic()
        if quiet is None:
            quiet = time.monotonic() - self._changed_at >= _QUIET_S
        self._exact |= marked_at is not None
        if survey and survey != self._saved:
            self._unsaved_since = self._unsaved_since or time.monotonic()
            if self._scope.node_rank > 0:
                self._complain("files in FLEET_CHECKPOINT_DIR are saved from rank 0's node only, so these are not")
            elif marked_at is not None and all(mark[2] <= marked_at for mark in survey.values()):
                await self._take(survey, lambda: True)
            elif quiet and not self._exact:
                await self._take(survey, self._nobody_is_writing)
            self._explain_delay(survey)
        if marked_at is not None and _changed_at(self._folder / MARKER) == marked_at:
            (self._folder / MARKER).unlink(missing_ok=True)

    async def _take(self, survey: Survey, safe: Callable[[], bool]) -> None:
        if len(survey) > limits.CHECKPOINT_FILES:
            self._complain(f"FLEET_CHECKPOINT_DIR is not saved: it has over {limits.CHECKPOINT_FILES} files")
            return
        node, talk = self._scope.node, self._runs[0].talk
        if not await node.in_thread(safe):
            return
        index, metrics = talk.reports, talk.last_metrics.decode()
        self._taken += 1
        staged = self._scope.folder / f"snapshot{self._taken}"
        await talk.uploads.reserve(size := sum(mark[0] for mark in survey.values()))
        self._notice_reading()
        self._stop_noticing()  # Our own reading must not be taken for the script's.
        try:
            whole = await node.in_thread(lambda: self._copy(survey, staged) and safe())
        except OSError as error:
            if self._ranks_gone:  # There is no later chance, so the attempt must not pass for a success.
                talk.uploads.release(size)
                raise
            self._complain(f"FLEET_CHECKPOINT_DIR could not be copied: {error}")
            whole = False
        if whole:
            self._saved, self._unsaved_since, self._open_file = survey, None, None
            talk.uploads.add(staged, size, index, metrics, None, "snapshot")
        else:
            talk.uploads.release(size)
            await node.in_thread(lambda: shutil.rmtree(staged, ignore_errors=True))

    def _copy(self, survey: Survey, staged: Path) -> bool:
        """Once the ranks have gone the files are linked, which needs no room."""
        copy = files.link_or_copy if self._ranks_gone else shutil.copyfile
        with contextlib.suppress(FileNotFoundError):
            names = [name for name in files.walk(self._folder) if name != MARKER]
            names = [name for name in names if not (self._folder / name).is_symlink()]
            staged.mkdir()
            for name in names:
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                copy(self._folder / name, staged / name)
            (staged / folders.DETAILS_FILE).write_bytes(folders.describe(self._folder, names))
            if self._exact:
                (staged / _USES_MARKER).touch()
            return self._ranks_gone or self._survey() == survey
        return False

    def _survey(self) -> Survey:
        survey = {}
        for name in (*files.walk(self._folder), *folders.links(self._folder)):
            if name != MARKER and not _LOG.search(name):
                with contextlib.suppress(FileNotFoundError):
                    status = (self._folder / name).lstat()
                    survey[name] = status.st_size, status.st_ino, status.st_ctime_ns
        return survey

    def _nobody_is_writing(self) -> bool:
        """A crash closes files too, so a rank that is failing or has just gone counts as writing."""
        for run in self._runs.values():
            if run.child is None or run.left_by_itself:
                continue
            try:
                rank = psutil.Process(run.child.pid)
                if name := self._written_by(rank):
                    self._open_file, self._changed_at = name, time.monotonic()
                # A dying process has no memory left by the time that its files are closed.
                if name or run.failure or not rank.memory_info().rss:
                    return False
            except psutil.Error:
                return False
        return True

    def _written_by(self, rank: psutil.Process) -> str | None:
        inside = os.path.realpath(self._folder) + os.sep
        for process in (rank, *rank.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                for file in process.open_files():
                    writing = getattr(file, "mode", "w") != "r" and not _LOG.search(file.path)
                    if writing and file.path.startswith(inside):
                        return file.path.removeprefix(inside)
        return None

    def _explain_delay(self, survey: Survey) -> None:
        patience_s = self._scope.node.settings.stall_s
        if self._unsaved_since and time.monotonic() - self._unsaved_since > patience_s and not self._exact:
            newest = max(survey, key=lambda name: survey[name][2])
            why = f"{self._open_file} is open for writing" if self._open_file else f"{newest} was still changing"
            self._complain(
                f"changes in FLEET_CHECKPOINT_DIR have gone unsaved for {patience_s:g} s, because {why}; "
                f"create {MARKER} there after each save, or keep that file elsewhere if it is no part of a save"
            )

    def _notice_reading(self) -> None:
        if any(each.st_atime_ns not in (_LONG_AGO_NS, each.st_mtime_ns) for each in map(os.stat, self._unread)):
            self._scope.node.uplink.event(events.RankResumed(*self._scope.ids, self._scope.ranks[0]))
            self._stop_noticing()

    def _stop_noticing(self) -> None:
        while self._unread:
            os.close(self._unread.pop())

    def _complain(self, text: str) -> None:
        if not self._complained:
            self._complained = True
            self._scope.trouble(text)


def _has_entries(folder: Path) -> bool:
    try:
        return bool(os.listdir(folder))
    except OSError:
        return False


def _changed_at(path: Path) -> int | None:
    try:
        return path.stat().st_ctime_ns
    except OSError:
        return None
