"""Spares a snapshot from copying, hashing and storing again the files that have not changed, such as old saves."""

import contextlib
import shutil
from collections import deque
from pathlib import Path
from typing import NamedTuple

from fleet.model import limits
from fleet.model.checkpoints import File
from fleet.model.errors import StorageError
from fleet.store.objects.folder import Folder
from fleet.store.objects.listing import Stat
from fleet.store.objects.storage import Storage
from fleet.system import files
from workers.checkpoints.folders import Entries

_SMALLEST_BYTES = limits.MIB
"""Below this size, reusing a file takes more requests than storing it, and saves nothing."""


class StagedCopies:
    """Keeps the staged copy of each file that two snapshots in a row have had, since the next will likely have it too.

    Its methods block.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._last: Entries = {}

    def unchanged(self, entries: Entries) -> set[str]:
        """The large files that are as the last snapshot had them."""
        return {
            name for name, entry in entries.items() if entry.size >= _SMALLEST_BYTES and entry == self._last.get(name)
        }

    def copies(self, entries: Entries) -> dict[str, Path]:
        return {name: self._folder / name for name in self.unchanged(entries) if (self._folder / name).is_file()}

    def update(self, entries: Entries, staged: dict[str, Path]) -> set[str]:
        """Record a snapshot of `entries`, whose copies are `staged`. Returns the files that had not changed."""
        unchanged, self._last = self.unchanged(entries) & staged.keys(), entries
        shutil.rmtree(self._folder, ignore_errors=True)
        for name in unchanged:
            with contextlib.suppress(OSError):
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                files.link(staged[name], self._folder / name)
        return unchanged


class _Object(NamedTuple):
    key: str
    sha256: str
    stat: Stat
    """As it was just after the upload."""


class StoredCopies:
    """The large objects of this node's last two snapshots, from which storage can make the next one's.

    In a folder such a copy is a hard link, so damage to one name is damage to all. A snapshot therefore links to the
    one before the last: each file is stored twice at most, and a snapshot shares nothing with its fallback.
    Its methods block.
    """

    def __init__(self) -> None:
        self._snapshots: deque[dict[str, _Object]] = deque([{}, {}, {}], maxlen=3)
        """The one before the last, the last, and the one that is being stored."""

    def begin(self) -> dict[str, str]:
        """Start a snapshot. Returns the last one's hashes, which are none if its upload failed."""
        self._snapshots.append({})
        return {name: stored.sha256 for name, stored in self._snapshots[1].items()}

    def remember(self, root: Storage, slot: str, stored: list[File]) -> None:
        if large := [file for file in stored if file.size >= _SMALLEST_BYTES]:
            with contextlib.suppress(StorageError):
                found = root.describe_folder(slot)
                self._snapshots[2] = {
                    file.path: _Object(f"{slot}/{file.key}", file.sha256, found[file.key])
                    for file in large
                    if file.key in found
                }

    def sources(self, root: Storage, name: str, size: int) -> list[_Object]:
        """The objects that may equal this file, the best first."""
        older, last = self._snapshots[0].get(name), self._snapshots[1].get(name)
        if isinstance(root, Folder):
            # The last one serves once retention has deleted the older one.
            candidates = [older, last] if older and last and older.sha256 == last.sha256 else []
        else:
            candidates = [last] if last else []
        return [each for each in candidates if each.stat.size == size]

    @staticmethod
    def copy(root: Storage, source: _Object, target: str) -> bool:
        """Returns False if the object has been deleted or edited since it was stored."""
        with contextlib.suppress(StorageError):
            if root.stat(source.key) == source.stat:
                root.copy(source.key, target)
                return True
        return False
