"""Caches code archives, pickled functions and recent checkpoint files on the node, keyed by their hashes."""

import contextlib
import os
import shutil
import threading
from collections import OrderedDict
from pathlib import Path

from fleet.system import files

_FREE_SHARE = 0.05


class Cache:
    """An LRU cache whose methods block. A job always gets a copy, since it may write to its files."""

    def __init__(self, folder: Path, limit_bytes: int, min_free_bytes: int) -> None:
        """The cache evicts files well before the disk's free space falls to `min_free_bytes`."""
        self._folder, self._limit, self._min_free = folder, limit_bytes, min_free_bytes
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._total = 0
        self._lock = threading.Lock()

    def get(self, digest: str, target: Path, *, link: bool = False) -> bool:
        """Make `target` a copy, if the cache has the file. A `link` must be removed before the job's code runs."""
        with self._lock:
            if digest not in self._sizes:
                return False
            self._sizes.move_to_end(digest)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        try:
            (os.link if link else files.clone)(self._folder / digest, target)
        except OSError:  # The file has just been evicted, or the disk has no room for two copies.
            target.unlink(missing_ok=True)
            self.drop({digest})
            return False
        return True

    def put(self, digest: str, source: Path, *, link: bool = False) -> None:
        """Add a file. `link` avoids a copy, and is safe only if no job is ever given `source`."""
        temporary = self._folder / f"new-{os.urandom(8).hex()}"
        try:
            if (size := source.stat().st_size) > self._limit:
                return
            self._folder.mkdir(parents=True, exist_ok=True)
            (os.link if link else files.clone)(source, temporary)
            with self._lock:
                self._evict(digest)
                temporary.rename(self._folder / digest)
                self._sizes[digest] = size
                self._total += size
        except OSError:  # On a full disk the file is simply not cached.
            with contextlib.suppress(OSError):
                temporary.unlink()
        self.trim()

    def lacks_room(self, wanted_bytes: int = 0) -> bool:
        """Whether files must be evicted to leave room for `wanted_bytes` more on the disk."""
        if not self._sizes:
            return False
        try:
            disk = shutil.disk_usage(self._folder)
        except OSError:
            return False
        return disk.free - wanted_bytes < max(2 * self._min_free, min(_FREE_SHARE * disk.total, self._limit))

    def trim(self, wanted_bytes: int = 0) -> None:
        """Evict the least recently used files until the cache is within its limit and the disk has room."""
        with self._lock:
            while self._total > self._limit or self.lacks_room(wanted_bytes):
                self._evict(next(iter(self._sizes)))

    def clear(self) -> bool:
        """Remove every file. Returns whether there was any."""
        with self._lock:
            digests = set(self._sizes)
        self.drop(digests)
        return bool(digests)

    def drop(self, digests: set[str]) -> None:
        with self._lock:
            for digest in digests:
                self._evict(digest)

    def _evict(self, digest: str) -> None:
        self._total -= self._sizes.pop(digest, 0)
        with contextlib.suppress(OSError):
            (self._folder / digest).unlink()
