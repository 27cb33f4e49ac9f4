"""Files that a bucket has from the last snapshot are copied there, so that old saves are not uploaded again."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from fleet.model import limits
from fleet.model.errors import StorageError
from fleet.model.state import File
from fleet.store.storage import Stat, Storage

_SMALLEST_BYTES = limits.MIB
"""Below this, a copy takes more requests than an upload and saves nothing."""


class LastSnapshot:
    """This node's part of it. Its methods block."""

    def __init__(self) -> None:
        self._objects: dict[str, tuple[str, str, Stat]] = {}
        """By each file's name: its key, its hash, and how its object looked once it was stored."""

    def remember(self, root: Storage, slot: str, stored: list[File]) -> None:
        self._objects = {}
        if large := [file for file in stored if file.size >= _SMALLEST_BYTES]:
            with contextlib.suppress(StorageError):
                found = root.describe_folder(slot)
                self._objects = {
                    file.path: (f"{slot}/{file.key}", file.sha256, found[file.key])
                    for file in large
                    if file.key in found
                }

    def copy(self, root: Storage, name: str, path: Path, sha256: Callable[[], str], target: str) -> bool:
        """Says whether it could. The object may have been deleted or edited since, and is then of no use."""
        if name not in self._objects:
            return False
        key, known_sha256, as_stored = self._objects[name]
        with contextlib.suppress(StorageError):
            if path.stat().st_size == as_stored.size and sha256() == known_sha256 and root.stat(key) == as_stored:
                root.copy(key, target)
                return True
        return False
