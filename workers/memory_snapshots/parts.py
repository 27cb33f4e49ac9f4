"""One rank's part of a memory snapshot, as a node holds it, and the hashes by which its readers check it."""

import functools
import hashlib
import threading
from dataclasses import dataclass

from fleet.model.checkpoints import File
from fleet.store.checkpoints import block_hashes
from fleet.system import files
from workers.checkpoints.staged_files import StagedFiles


@dataclass
class Listing:
    files: list[File]
    """A `key` is the name of the file that has the bytes. It differs from `path` for a link.

    SHA-256 is too slow to run over every snapshot, so a large file's `sha256` is that of its blocks' hashes.
    """
    blocks: dict[str, bytes]
    """By name, for the large files."""

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return {file.key: file.size for file in self.files}


class HeldPart:
    def __init__(self, staged: StagedFiles, token: str = "", report: int = 0, listing: Listing | None = None) -> None:
        """`token` and `report` say where a part that was made on this node comes from. A copy has its `listing`."""
        self.staged, self.token, self.report = staged, token, report
        self._listing, self._lock = listing, threading.Lock()

    def listing(self) -> Listing:
        """The first call hashes the files, and blocks."""
        with self._lock:
            self._listing = self._listing or self._hash()
            return self._listing

    def _hash(self) -> Listing:
        sizes, links = self.staged.scan()
        large = [name for name, size in sizes.items() if size >= block_hashes.SMALLEST_FILE_BYTES]
        blocks = {name: block_hashes.blocks_of(self.staged.path(name)) for name in large}
        digests = {
            name: digest_of(blocks[name]) if name in blocks else files.sha256(self.staged.path(name)) for name in sizes
        }
        sources = {name: name for name in sizes} | links
        return Listing([File(name, sizes[to], digests[to], to) for name, to in sources.items()], blocks)


def digest_of(blocks: bytes) -> str:
    return hashlib.sha256(blocks).hexdigest()
