"""Observes, from outside the ranks, which files in a folder they are writing and which they have read."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

import psutil

from workers.attempt.rank_process import RankProcess
from workers.checkpoints import file_kinds
from workers.checkpoints.folders import Entries
from workers.node import process_tree

NO_ACCESS_TIME = getattr(os, "O_NOATIME", 0)
"""Only Linux has this flag."""

_WATCHED_FILES = 100
_LONG_AGO_NS = 946_684_800 * 10**9


class Writes:
    """Tracks open files. A SIGTERM handler that exits closes a half-written file, which then looks complete."""

    def __init__(self, folder: Path, procs: Collection[RankProcess]) -> None:
        """This blocks."""
        self._procs, self._prefix = procs, os.path.realpath(folder) + os.sep
        self._open_before_signal: set[str] = set()

    def poll(self) -> set[str] | None:
        """Return the files that are open for writing, or None while a rank is failing, since a crash closes files.

        This blocks.
        """
        names = set()
        for proc in self._procs:
            if proc.child is None or proc.exited_cleanly:
                continue
            names |= self._inside(process_tree.open_for_writing(proc.child.pid))
            try:
                # A dying process has no memory left by the time that its files are closed.
                if proc.failure or not psutil.Process(proc.child.pid).memory_info().rss:
                    return None
            except psutil.Error:
                return None
        if not any(map(_was_signalled_by_another, self._procs)):
            self._open_before_signal = names
        return names

    def interrupted(self) -> set[str]:
        """Return the files that were open when a SIGTERM arrived, unless their rank has trained since."""
        names: set[str] = set()
        for proc in self._procs:
            then = proc.interruption
            if _was_signalled_by_another(proc):
                names |= self._open_before_signal
            elif then and proc.counters and proc.counters.optimizer_steps == then.optimizer_steps:
                names |= self._inside(then.open_for_writing)
        return names

    def are_deliberate(self, entries: Entries) -> bool:
        """Whether no signal arrived, or the ranks saved after Fleet's. Otherwise one may have come mid-save."""
        if any(map(_was_signalled_by_another, self._procs)):
            return False
        signalled_ns = max((proc.interruption.at_ns for proc in self._procs if proc.interruption), default=0)
        return signalled_ns <= max((entry.changed_ns for entry in entries.values()), default=0)

    def _inside(self, paths: set[str]) -> set[str]:
        return {path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)}


def _was_signalled_by_another(proc: RankProcess) -> bool:
    return not proc.interruption and proc.has_handled_sigterm


class Reads:
    """Detects that a script has resumed, from the access times of the restored files.

    A script that starts again may read its cached data too. So only the newest file of its state counts at once, and
    another only when the script has also saved it anew.
    """

    def __init__(self, folder: Path, restored: Entries, *, any_counts: bool = False) -> None:
        """`any_counts` is for another job's checkpoint, of which a script may rightly want only one file."""
        names = [name for name, entry in restored.items() if entry.link is None and not file_kinds.is_log(name)]
        newest = file_kinds.newest_state(restored)
        state = file_kinds.state_files(names) or names
        by_age = sorted(state, key=lambda name: (name == newest, restored[name].modified_ns))
        self._restored = restored
        self._decisive = {newest} if newest and not any_counts else set(names)
        self._read: set[str] = set()
        # Files are watched by descriptor, since reading a file that has replaced one of them shows nothing.
        self._unread: dict[str, tuple[int, int]] = {}
        for name in by_age[-_WATCHED_FILES:]:
            with contextlib.suppress(PermissionError):  # Another user's file.
                os.utime(folder / name, ns=(_LONG_AGO_NS, restored[name].modified_ns))
                self._unread[name] = os.open(folder / name, os.O_RDONLY), restored[name].modified_ns

    def are_visible(self) -> bool:
        """Whether the file system keeps access times. This reads a file, so call it before the ranks start."""
        for name, (descriptor, modified_ns) in self._unread.items():
            if self._restored[name].size:
                os.pread(descriptor, 1, 0)
                accessed_ns = os.stat(descriptor).st_atime_ns
                os.utime(descriptor, ns=(_LONG_AGO_NS, modified_ns))
                return accessed_ns not in (_LONG_AGO_NS, modified_ns)
        return False

    def show_resume(self, entries: Entries) -> bool:
        """Return True once, when the script is first seen to have resumed. `entries` are the current files."""
        for name, (descriptor, _) in list(self._unread.items()):
            if (status := os.stat(descriptor)).st_atime_ns not in (_LONG_AGO_NS, status.st_mtime_ns):
                self._read.add(name)
                os.close(self._unread.pop(name)[0])
        saved_anew = (name for name, entry in entries.items() if not entry.has_contents_of(self._restored.get(name)))
        if not self._read:
            return False
        read_patterns = set(map(file_kinds.name_pattern, self._read))
        if self._read.isdisjoint(self._decisive) and read_patterns.isdisjoint(map(file_kinds.name_pattern, saved_anew)):
            return False
        self._read.clear()
        self.close()
        return True

    def before_copy(self, entries: Entries) -> set[str]:
        """Return the files to copy with `NO_ACCESS_TIME`, so that the worker's read is not taken for the script's."""
        identities = set()
        for name, (_, modified_ns) in list(self._unread.items()):
            if NO_ACCESS_TIME and name in entries and entries[name].modified_ns == modified_ns:
                identities.add(entries[name].identity)
            else:
                os.close(self._unread.pop(name)[0])
        return {name for name, entry in entries.items() if entry.identity in identities}

    def close(self) -> None:
        while self._unread:
            os.close(self._unread.popitem()[1][0])
