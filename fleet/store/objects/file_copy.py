"""Copying a file into or out of a storage folder, in chunks, so that it shows progress and can resume."""

import contextlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from io import FileIO
from pathlib import Path

from fleet.model.limits import MIB
from fleet.store.objects import transfers
from fleet.system import files

CHUNK_BYTES = 4 * MIB
SYNC_BYTES = 256 * MIB

ErrorContext = Callable[[], AbstractContextManager[object]]
"""Entered around each use of the source or the target, so that an `OSError` is attributed to the right file."""


class FileCopy:
    """The target appears whole or not at all. If `durable`, a retry resumes only from the bytes that were synced."""

    def __init__(
        self, source: Path, reading: ErrorContext, target: Path, writing: ErrorContext, *, durable: bool
    ) -> None:
        self._source, self._reading, self._target, self._writing = source, reading, target, writing
        self._durable, self._temporary = durable, files.temporary_beside(target)
        self._resume_at = self._furthest = 0
        self._version: tuple[int, int, int] | None = None

    def run(self) -> None:
        try:
            transfers.retrying(self._attempt)
        except BaseException:
            with contextlib.suppress(OSError):
                self._temporary.unlink()
            raise

    def _attempt(self) -> None:
        with self._reading():
            source = FileIO(self._source)
        with source:
            with self._reading():
                status = os.fstat(source.fileno())
            with self._writing():
                files.make_folders(self._target.parent, durable=self._durable)
                target = FileIO(os.open(self._temporary, os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW, 0o666), "w")
            try:
                version = (status.st_ino, status.st_size, status.st_mtime_ns)
                with self._writing():
                    present = os.fstat(target.fileno()).st_size
                    if version != self._version or present < self._resume_at:
                        self._version, self._resume_at = version, 0
                    if present > self._resume_at:
                        target.truncate(self._resume_at)
                self._fill(source, target, status.st_size)
            finally:
                with self._writing():
                    target.close()
        with self._writing():
            os.replace(self._temporary, self._target)
            if self._durable:
                files.sync(self._target.parent)

    def _fill(self, source: FileIO, target: FileIO, size: int) -> None:
        position = self._resume_at
        while position < size:
            count = self._copy_chunk(source, target, position, min(CHUNK_BYTES, size - position))
            position += count
            transfers.record_bytes(count)
            if not self._durable:
                self._set_resume_point(position)
            elif position - self._resume_at >= SYNC_BYTES:  # One flush at the end could be silent for minutes.
                with self._writing():
                    os.fsync(target.fileno())
                self._set_resume_point(position)
            if position < size:
                transfers.mark_started()
        if self._durable:
            with self._writing():
                os.fsync(target.fileno())

    def _set_resume_point(self, position: int) -> None:
        self._resume_at = position
        if position > self._furthest:
            self._furthest = position
            transfers.record_resume_point()

    def _copy_chunk(self, source: FileIO, target: FileIO, position: int, count: int) -> int:
        # sendfile is fastest, but its errors do not say which file failed, and some systems lack it for files.
        with contextlib.suppress(OSError):
            target.seek(position)
            if sent := os.sendfile(target.fileno(), source.fileno(), position, count):
                return sent
        with self._reading():
            data = files.read_at(source, count, position)
        with self._writing():
            files.write_at(target, data, position)
        return count
