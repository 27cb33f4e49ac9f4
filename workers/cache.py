"""The node's copies of code, functions and recent checkpoint files, by their hashes."""

import threading
from collections import OrderedDict
from pathlib import Path

from fleet.system import files


class Cache:
    """Files go in and come out as hard links, so an eviction never disturbs a job that is using one."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self._limit = folder, limit_bytes
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._total = 0
        self._lock = threading.Lock()

    def get(self, digest: str, target: Path) -> bool:
        with self._lock:
            if digest not in self._sizes:
                return False
            self._sizes.move_to_end(digest)
            try:
                files.link_or_copy(self._folder / digest, target)
            except FileNotFoundError:
                return False
            return True

    def put(self, digest: str, source: Path) -> None:
        with self._lock:
            self._evict(digest)
            try:
                files.link_or_copy(source, self._folder / digest)
            except OSError:
                return  # A full disk costs us only the copy.
            self._sizes[digest] = source.stat().st_size
            self._total += self._sizes[digest]
            while self._total > self._limit:
                self._evict(next(iter(self._sizes)))

    def drop(self, digests: set[str]) -> None:
        with self._lock:
            for digest in digests:
                self._evict(digest)

    def _evict(self, digest: str) -> None:
        self._total -= self._sizes.pop(digest, 0)
        (self._folder / digest).unlink(missing_ok=True)
