"""The shared memory into which ranks write large checkpoint files. The worker owns it, so it outlives them.

Getting new memory costs several times as much as copying into it, so a buffer is used again for the next file of the
same size. A buffer's size never changes, since a rank may have pinned its pages.
"""

import contextlib
import ctypes
import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from fleet.model import limits
from fleet.system import files, processes
from workers.node import hardware

_IDLE_S = 60.0
"""How long an ended attempt's buffers wait for its job to restart."""
_FREE_SHARE = 0.15
"""This much of the node's memory is left for what its ranks may yet need."""
_ZEROS = 4 * limits.MIB
_CLOSE_ON_EXEC = 1


class Use(NamedTuple):
    """What a buffer is for. It is used again only for the same thing, which lets a rank keep its mapping."""

    job_id: str
    rank: int
    position: int
    """Among the large files of the rank's part."""
    is_copy: bool = False
    """It is for a rank on another node."""


@dataclass(eq=False)
class Buffer:
    id: int
    use: Use
    size: int
    file: FileIO
    token: str
    """The attempt that has last used it."""
    sha256: str = ""
    """Of its contents, once they are in storage."""
    idle_since: float | None = None


class Lease:
    """Keeps a buffer from being written again or freed, for as long as anything refers to this."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.path = Path(f"/proc/self/fd/{buffer.file.fileno()}")


class SharedMemory:
    """Any thread may call it."""

    def __init__(self, limit_bytes: int | None) -> None:
        total = hardware.find_memory()
        self._limit, self._keep_free = total // 2 if limit_bytes is None else limit_bytes, int(_FREE_SHARE * total)
        self._buffers: list[Buffer] = []
        self._returned: deque[Buffer] = deque()
        """Filled by finalizers, which may run at any moment and so cannot take the lock."""
        self._ids = itertools.count(1)
        self._untouched = 0
        """The bytes that are being allocated, which the system may still show as available."""
        self._lock = threading.Lock()

    @property
    def is_supported(self) -> bool:
        return hasattr(processes.libc(), "memfd_create")

    @property
    def used_bytes(self) -> int:
        return sum(buffer.size for buffer in self._buffers)

    def ids_for(self, job_id: str, rank: int) -> list[int]:
        return [buffer.id for buffer in self._buffers if buffer.use[:2] == (job_id, rank)]

    def reuse(self, use: Use, size: int, token: str) -> Lease | None:
        with self._lock:
            alike = [buffer for buffer in self._idle() if (buffer.use, buffer.size) == (use, size)]
            return self._lease(alike[0], token) if alike else None

    def take(self, use: Use, size: int, token: str) -> Lease | None:
        """A buffer whose pages have been touched, or None if memory is short. This blocks."""
        if (lease := self.reuse(use, size, token)) or not self.is_supported:
            return lease
        self._free(lambda buffer: buffer.use == use)
        if not self._has_room(size):
            self._free(lambda _: True)
        return self._allocate(use, size, token)

    def prepare_spare(self, like: Buffer) -> None:
        """Allocate the buffer that the next save will need while this one is still in use. This blocks."""
        if sum((buffer.use, buffer.size) == (like.use, like.size) for buffer in self._buffers) < 2:
            self._allocate(like.use, like.size, like.token)

    def copy_out(self, sha256: str, target: Path, most_bytes: int) -> bool:
        """Write the file with this hash, if a buffer had it just now. The caller must check the copy. This blocks."""
        with self._lock:
            found = [buffer for buffer in self._buffers if buffer.sha256 == sha256 and buffer.size <= most_bytes]
            if not found:
                return False
            source = FileIO(os.dup(found[0].file.fileno()))
        with source:
            target.parent.mkdir(parents=True, exist_ok=True)
            files.clone(f"/proc/self/fd/{source.fileno()}", target)
        return True

    def trim(self, live_tokens: Container[str], *, for_job: str | None = None) -> None:
        """Free the idle buffers that will hardly be used again, or all of them if memory is short. This blocks.

        `for_job` is a job that is starting here, for which other jobs' leftovers make way at once.
        """
        stale_at, is_short = time.monotonic() - _IDLE_S, hardware.free_memory() < self._keep_free
        first_idle: dict[Use, Buffer] = {}

        def is_unwanted(buffer: Buffer) -> bool:
            is_stale = (buffer.idle_since or 0) < stale_at or for_job not in (None, buffer.use.job_id)
            is_surplus = first_idle.setdefault(buffer.use, buffer) is not buffer
            return is_short or (is_stale and (is_surplus or buffer.token not in live_tokens))

        self._free(is_unwanted)

    def _allocate(self, use: Use, size: int, token: str) -> Lease | None:
        with self._lock:
            if not self._has_room(size):
                return None
            try:
                buffer = Buffer(next(self._ids), use, size, _new_file(), token)
            except OSError:
                return None
            self._buffers.append(buffer)
            self._untouched += size
        try:
            zeros = bytes(_ZEROS)
            for offset in range(0, size, _ZEROS):
                files.write_at(buffer.file, zeros[: size - offset], offset)
        except OSError:
            with self._lock:
                self._buffers.remove(buffer)
            buffer.file.close()
            return None
        finally:
            with self._lock:
                self._untouched -= size
        return self._lease(buffer, token)

    def _has_room(self, size: int) -> bool:
        return (
            self.used_bytes + size <= self._limit and hardware.free_memory() - self._untouched - size >= self._keep_free
        )

    def _lease(self, buffer: Buffer, token: str) -> Lease:
        buffer.token, buffer.sha256, buffer.idle_since = token, "", None
        lease = Lease(buffer)
        weakref.finalize(lease, self._returned.append, buffer)
        return lease

    def _idle(self) -> list[Buffer]:
        while self._returned:
            self._returned.popleft().idle_since = time.monotonic()
        return [buffer for buffer in self._buffers if buffer.idle_since is not None]

    def _free(self, is_unwanted: Callable[[Buffer], bool]) -> None:
        with self._lock:
            doomed = list(filter(is_unwanted, self._idle()))
            self._buffers = [buffer for buffer in self._buffers if buffer not in doomed]
        for buffer in doomed:
            with buffer.file, contextlib.suppress(OSError):
                buffer.file.truncate(0)  # A rank's mapping would keep the pages.


def _new_file() -> FileIO:
    """Not `os.memfd_create`, which Conda's builds of Python lack."""
    if (descriptor := processes.libc().memfd_create(b"fleet-checkpoint", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return FileIO(descriptor, "r+")
