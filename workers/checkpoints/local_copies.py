"""Keeps a rank's stored checkpoints on its node: the latest for `get_checkpoint`, and in the cache for a restart."""

import asyncio
import contextlib
import shutil
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fleet.model import layout, limits
from fleet.model.checkpoints import File
from fleet.model.errors import MissingObjectError, StorageError
from fleet.store.checkpoints import manifests
from fleet.store.objects.storage import open_storage
from fleet.store.objects.transfers import in_parallel, record_progress
from fleet.system import files
from workers.attempt.context import AttemptContext
from workers.checkpoints.staged_files import StagedFiles

_CACHED_CHECKPOINTS = 2
_LARGE_BYTES = 16 * limits.MIB
"""Copies of earlier checkpoints make way for a part of this size, so that the disk need hold only one."""


@dataclass
class _Staged:
    checkpoint_id: str
    files: StagedFiles
    upload: asyncio.Task[Any]
    stored: list[File] | None = None

    @property
    def folder(self) -> Path:
        return self.files.folder


class LocalCopies:
    """The cache's files are hard links to the staged ones, so the two take the room of one."""

    def __init__(self, ctx: AttemptContext) -> None:
        self._ctx = ctx
        self._latest: _Staged | None = None
        self._cached: deque[set[str]] = deque()

    async def make_room(self, size: int, *, replaces_latest: bool) -> None:
        """Delete what storage has, before a part of this size is staged."""
        node, latest = self._ctx.node, self._latest
        if size >= _LARGE_BYTES:
            cached, self._cached = list(self._cached), deque()
            await node.in_thread(lambda: node.cache.drop(set().union(*cached)))
            if replaces_latest and latest and latest.stored:
                await self._remove(latest)
        if node.cache.lacks_room(size):
            await node.in_thread(lambda: node.cache.trim(size))

    def add(self, checkpoint_id: str, staged: StagedFiles, upload: asyncio.Task[Any], *, is_latest: bool) -> None:
        """Have a staged folder deleted once it is uploaded, and is not the latest."""
        stale: _Staged | None = _Staged(checkpoint_id, staged, upload)
        if is_latest:
            stale, self._latest = self._latest, stale
        if stale:
            self._ctx.node.start(self._remove(stale))

    def record_stored(self, staged: StagedFiles, stored: list[File]) -> None:
        if self._latest and self._latest.files is staged:
            self._latest.stored = stored

    def cache(self, staged: StagedFiles, stored: list[File]) -> None:
        """This blocks."""
        cache, cached = self._ctx.node.cache, self._cached
        for file in stored:
            if file.path not in staged.in_memory:  # A buffer is its own cache, until it is written again.
                cache.put(file.sha256, staged.folder / file.path, link=True)
        cached.append({file.sha256 for file in stored})
        while len(cached) > (1 if sum(file.size for file in stored) >= _LARGE_BYTES else _CACHED_CHECKPOINTS):
            cache.drop(cached.popleft().difference(*cached))

    async def copy_latest(self, target: Path) -> str | None:
        """Fill a folder with the latest part, which may have made way for a save that failed. Returns any error."""
        latest = self._latest
        assert latest
        try:
            if not latest.folder.exists():
                await self._ctx.store(lambda: self._download(latest))
        except (StorageError, OSError) as error:
            return f"this rank's last checkpoint made way for a save that failed, and cannot be fetched again: {error}"
        await self._ctx.node.in_thread(lambda: latest.files.copy_to(target))
        return None

    def close(self) -> None:
        """The rank has exited, so its buffers are needed only until they are uploaded."""
        self._latest = None

    def _download(self, staged: _Staged) -> None:
        root, slot = open_storage(self._ctx.plan.root), layout.slot(staged.checkpoint_id)
        partial = staged.folder.with_suffix(".partial")

        def download(file: File, key: str) -> None:
            root.get_file(f"{slot}/{key}", partial / file.path)

        def download_unless_moved(file: File) -> File | None:
            try:
                download(file, file.key)
            except MissingObjectError:
                return file
            return None

        wanted = staged.stored or []
        if moved := list(filter(None, in_parallel(download_unless_moved, wanted))):
            # The commit has moved them. Of Fleet's own records, it has kept only the lowest rank's.
            committed = manifests.read(root, staged.checkpoint_id)["files"]
            by_hash, by_path = ({each[field]: each for each in committed} for field in ("sha256", "path"))
            wanted = [file for file in wanted if file.sha256 in by_hash]
            found = [(file, entry) for file in moved if (entry := by_hash.get(file.sha256) or by_path.get(file.path))]
            in_parallel(lambda pair: download(pair[0], pair[1]["key"]), found)
        for file in wanted:
            if file.path != layout.METADATA_FILE and files.sha256(partial / file.path, record_progress) != file.sha256:
                raise StorageError(f"{file.path} does not match its hash")
        partial.rename(staged.folder)

    async def _remove(self, staged: _Staged) -> None:
        await asyncio.wait([staged.upload])
        doomed, staged.files = staged.folder, StagedFiles(staged.folder)  # This frees its buffers.
        with contextlib.suppress(OSError):  # The rank must never find half of the folder.
            doomed = doomed.rename(doomed.with_suffix(".deleted"))
        await self._ctx.node.in_thread(lambda: shutil.rmtree(doomed, ignore_errors=True))
