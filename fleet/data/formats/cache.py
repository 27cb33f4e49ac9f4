"""The node's disk cache of downloaded bytes, shared by its processes. It may forget or fail, but is never wrong."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from io import FileIO
from pathlib import Path

from fleet.system import files
from fleet.system.settings import Settings

_DISK_BLOCK = 4096
_DOWNLOAD_WAIT_S = 30.0
_STORE_WAIT_S = 2.0

Data = bytes | memoryview


def cached(key: str, download: Callable[[], Data]) -> Data:
    """Return what `download` returns, which must be the same for every call with this key."""
    entry = _entry(key)
    data: Data | None
    if (data := _load(entry)) is not None:
        return data
    claim = entry.with_suffix(".claim")
    with _locked(claim, _DOWNLOAD_WAIT_S):
        try:
            if (data := _load(entry)) is None:
                data = download()
                with contextlib.suppress(OSError):
                    _store(entry, data, Settings.load())
            return data
        finally:
            with contextlib.suppress(OSError):
                claim.unlink()


def get(key: str) -> bytes | None:
    return _load(_entry(key))


def _entry(key: str) -> Path:
    return Settings.load().home / "data-cache" / hashlib.sha256(key.encode()).hexdigest()


def _load(entry: Path) -> bytes | None:
    try:
        with entry.open("rb", buffering=0) as file:
            checksum, data = file.read(4), file.readall()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(entry)
    # Entries are not synced, so a power cut can leave one with the right name and other bytes.
    return data if checksum == zlib.crc32(data).to_bytes(4) else None


def _store(entry: Path, data: Data, settings: Settings) -> None:
    folder, needed, limit = entry.parent, _on_disk(len(data) + 4), settings.data_cache_bytes
    if needed > limit:
        return
    total_file, partial, checksum = folder / ".used", folder / ".partial", zlib.crc32(data).to_bytes(4)
    with _locked(folder / ".lock", _STORE_WAIT_S) as held:
        if not held:
            return
        partial.unlink(missing_ok=True)
        try:
            used = int(total_file.read_text())
        except (OSError, ValueError):
            total_file.unlink(missing_ok=True)
            used = _evict(folder, limit)
        if used + needed > limit:
            used = _evict(folder, min(limit - needed, limit * 9 // 10))  # With room to spare: counting is slow.
        # Enough of the disk stays free that the cache never makes its node fail a health check.
        if (short := 2 * settings.min_free_disk_bytes + needed - shutil.disk_usage(folder).free) > 0:
            if short > used:
                return
            used = _evict(folder, (used - short) * 9 // 10)
        # Counted before it is written, so a kill leaves the total too high, which the next eviction corrects.
        # It is overwritten in place, since ext4 flushes a file that has been truncated.
        with open(os.open(total_file, os.O_CREAT | os.O_WRONLY, 0o666), "w") as total:
            total.write(f"{used + needed:020}")
        try:
            with FileIO(partial, "w") as file:
                files.reserve(file, range(len(checksum) + len(data)))
                files.write_at(file, checksum, 0)
                files.write_at(file, data, len(checksum))
            partial.replace(entry)
        finally:
            partial.unlink(missing_ok=True)


def _evict(folder: Path, target: int) -> int:
    """Remove the least recently used entries until `target` bytes or fewer remain, and return how many do."""
    entries = []
    for name in os.listdir(folder):
        if not name.startswith("."):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(folder / name)
                entries.append((status.st_mtime_ns, _on_disk(status.st_size), name))
    used = sum(size for _, size, _ in entries)
    for _, size, name in sorted(entries):
        if used <= target:
            break
        (folder / name).unlink(missing_ok=True)
        used -= size
    return used


@contextlib.contextmanager
def _locked(path: Path, wait_s: float) -> Iterator[bool]:
    """Yield whether the lock was taken. The wait is bounded, since the holder may be a frozen process."""
    with contextlib.ExitStack() as stack:
        held, deadline = False, time.monotonic() + wait_s
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file = stack.enter_context(path.open("ab"))
            while not held and time.monotonic() < deadline:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    time.sleep(0.002)
                else:
                    # Closing is not enough: a child forked meanwhile would keep the lock.
                    stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
                    held = True
        yield held


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK
