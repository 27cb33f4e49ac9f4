"""Unpacks a large folder again after its job has ended, so that the next job with the same code need not wait for it.

A spare is never a folder that a job has used, and only one job gets it.
"""

import contextlib
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from fleet.model import limits
from fleet.store.jobs import code
from workers.checkpoints import folders
from workers.checkpoints.folders import Listing
from workers.node.cache import Cache

_FEWEST_FILES, _MOST_BYTES, _KEPT = 100, 64 * limits.MIB, 2


def is_worthwhile(unpacked: Listing) -> bool:
    entries = unpacked.entries
    return len(entries) >= _FEWEST_FILES and not unpacked.skipped and folders.total_size(entries) <= _MOST_BYTES


class SpareCode:
    """The methods block, so they run in threads."""

    def __init__(self, folder: Path, cache: Cache) -> None:
        self._folder, self._cache = folder, cache
        self._spares: dict[str, tuple[Path, Listing]] = {}
        """By the archive's digest, the oldest first."""
        self._making = threading.Lock()

    def take(self, digest: str, target: Path, scan: Callable[[], Listing]) -> Listing | None:
        """Move a spare to `target`, and return what `scan` finds there. With None, the caller must unpack."""
        if (spare := self._spares.pop(digest, None)) is None:
            return None
        with contextlib.suppress(OSError):
            spare[0].rename(target)
            if (found := scan()) == spare[1]:  # A cleaner of old files may have been at it.
                return found
            shutil.rmtree(target)
        shutil.rmtree(spare[0], ignore_errors=True)
        return None

    def make(self, digest: str) -> None:
        with self._making:
            if self._cache.lacks_room(_MOST_BYTES):
                self._keep_only(0)
            elif digest not in self._spares:
                self._unpack(digest, self._folder / os.urandom(8).hex())
                self._keep_only(_KEPT)

    def _unpack(self, digest: str, path: Path) -> None:
        archive = path.with_suffix(".zip")
        try:
            if self._cache.get(digest, archive, link=True):
                code.unpack(archive, path)
                self._spares[digest] = path, folders.scan(path)
        except (OSError, ValueError):  # The next job meets the same trouble, and reports it.
            shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            archive.unlink()

    def _keep_only(self, count: int) -> None:
        for digest in list(self._spares)[::-1][count:]:
            if spare := self._spares.pop(digest, None):
                shutil.rmtree(spare[0], ignore_errors=True)
