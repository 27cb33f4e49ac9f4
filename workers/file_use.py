"""What ranks are doing with the files in a folder, seen from outside."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import psutil

from workers import saves
from workers.folders import Entries
from workers.rank_run import RankRun

NO_ACCESS_TIME = getattr(os, "O_NOATIME", 0)
"""Only Linux has it."""

_WATCHED_FILES = 100
_LONG_AGO_NS = 946_684_800 * 10**9


def being_written(folder: Path, runs: Iterable[RankRun]) -> set[str] | None:
    """The files that are open for writing. A crash closes files too, so it is None while a rank is failing."""
    inside, names = os.path.realpath(folder) + os.sep, set()
    for run in runs:
        if run.child is None or run.left_by_itself:
            continue
        try:
            rank = psutil.Process(run.child.pid)
            for process in (rank, *rank.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    paths = [file.path for file in process.open_files() if getattr(file, "mode", "w") != "r"]
                    names |= {path.removeprefix(inside) for path in paths if path.startswith(inside)}
            # A dying process has no memory left by the time that its files are closed.
            if run.failure or not rank.memory_info().rss:
                return None
        except psutil.Error:
            return None
    return names


class Reads:
    """Reading a file moves its access time on, which is how we know that a script has resumed."""

    def __init__(self, folder: Path, restored: Entries) -> None:
        names = [name for name, entry in restored.items() if entry.link is None and not saves.is_log(name)]
        largest = sorted(names, key=lambda name: restored[name].size)[-_WATCHED_FILES:]
        # Descriptors, since a file that the script puts in the place of one of them says nothing.
        self._unread: dict[str, tuple[int, int]] = {}
        for name in largest:
            with contextlib.suppress(PermissionError):  # Another user's file.
                os.utime(folder / name, ns=(_LONG_AGO_NS, restored[name].modified_ns))
                self._unread[name] = os.open(folder / name, os.O_RDONLY), restored[name].modified_ns

    def happened(self) -> bool:
        """True once at most."""
        statuses = [os.stat(descriptor) for descriptor, _ in self._unread.values()]
        if any(each.st_atime_ns not in (_LONG_AGO_NS, each.st_mtime_ns) for each in statuses):
            self.close()
            return True
        return False

    def before_copy(self, entries: Entries) -> set[str]:
        """Our own reading must not be taken for the script's. Returns the files to read with `NO_ACCESS_TIME`."""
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
