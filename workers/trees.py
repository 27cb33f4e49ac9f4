"""Code that is unpacked once on a node, for all the trials there to import from."""

import shutil
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path

_IDLE_KEPT = 4


class Trees:
    """Its methods block, and run in threads."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._users: Counter[str] = Counter()
        self._idle: list[str] = []
        self._lock = threading.Lock()

    def path(self, digest: str) -> Path:
        return self._folder / digest

    def acquire(self, digest: str, unpack: Callable[[Path], None]) -> None:
        with self._lock:
            if digest in self._idle:
                self._idle.remove(digest)
            elif not self._users[digest]:
                shutil.rmtree(self.path(digest), ignore_errors=True)  # What an earlier try left.
                unpack(self.path(digest))
            self._users[digest] += 1

    def release(self, digest: str) -> None:
        with self._lock:
            self._users -= Counter([digest])
            if not self._users[digest]:
                self._idle.append(digest)
            if len(self._idle) > _IDLE_KEPT:
                shutil.rmtree(self.path(self._idle.pop(0)), ignore_errors=True)
