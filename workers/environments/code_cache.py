"""Unpacks a sweep's code once per node, for all of its trials to import from."""

import shutil
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from workers.checkpoints import folders

_IDLE_KEPT = 4


class CodeCache:
    """Counts the users of each unpacked archive. The methods block, so they run in threads."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._users: Counter[str] = Counter()
        self._idle: list[str] = []
        self._unpacked: dict[str, tuple[str, folders.Entries]] = {}
        """The last sweep that found each folder as it was unpacked, and the files that it had then."""
        self._lock = threading.Lock()
        self._unpacking: weakref.WeakValueDictionary[str, threading.Semaphore] = weakref.WeakValueDictionary()
        """One lock per archive, so that a stuck download delays no other job."""

    def path(self, digest: str) -> Path:
        return self._folder / digest

    def acquire(self, digest: str, unpack: Callable[[Path], None], sweep: str = "") -> None:
        """A trial may write beside its modules. Once no trial uses such a folder, another sweep gets it afresh."""
        with self._lock:
            turn = self._unpacking.setdefault(digest, threading.Semaphore())
        with turn:
            with self._lock:
                whole = digest in self._idle or self._users[digest] > 0
                if digest in self._idle:
                    self._idle.remove(digest)
                whole = whole and self.path(digest).is_dir()
                if whole and (self._users[digest] or self._unpacked[digest][0] == sweep):
                    self._users[digest] += 1
                    return
            try:
                if not whole or (entries := folders.scan(self.path(digest)).entries) != self._unpacked[digest][1]:
                    shutil.rmtree(self.path(digest), ignore_errors=True)
                    unpack(self.path(digest))
                    entries = folders.scan(self.path(digest)).entries
            except BaseException:
                shutil.rmtree(self.path(digest), ignore_errors=True)
                raise
            with self._lock:
                self._unpacked[digest] = sweep, entries
                self._users[digest] += 1
                if digest in self._idle:
                    self._idle.remove(digest)

    def release(self, digest: str) -> None:
        with self._lock:
            self._users -= Counter([digest])
            if not self._users[digest]:
                self._idle.append(digest)
            if len(self._idle) > _IDLE_KEPT:
                self._unpacked.pop(oldest := self._idle.pop(0), None)
                shutil.rmtree(self.path(oldest), ignore_errors=True)
