"""File operations that the standard library lacks: atomic and durable writes, locks, and safe paths."""

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from pathlib import Path

from fleet.system.processes import libc

PARTIAL = ".fleet-partial-"
"""The prefix of a temporary file that is still being written."""
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)
"""The only errors which prove that nothing is at a path."""
_FICLONE, _KEEP_SIZE = 0x40049409, 1

_unsynced: set[str] = set()
"""New folders that a crash could still lose. A thread must also sync those that another thread has just made."""


def temporary_beside(target: Path) -> Path:
    return target.with_name(PARTIAL + os.urandom(8).hex())


def make_folders(folder: Path, *, durable: bool = False) -> None:
    """Make a folder and its parents. A new folder survives a crash only once the folder above it is synced."""
    if not durable:
        folder.mkdir(parents=True, exist_ok=True)
        return
    ancestors = [str(folder)]  # These are strings, since pathlib would take longer than the system calls.
    while (above := os.path.dirname(ancestors[-1]) or ".") != ancestors[-1]:
        ancestors.append(above)
    missing = list(itertools.takewhile(lambda path: not os.path.isdir(path), ancestors))
    _unsynced.update(missing)
    if missing:
        folder.mkdir(parents=True, exist_ok=True)
    for path in ancestors:
        if path in missing or path in _unsynced:
            with contextlib.suppress(PermissionError):  # A folder that may be written but not read cannot be synced.
                sync(Path(path).parent)
            _unsynced.discard(path)


@contextlib.contextmanager
def replacing(target: Path, *, durable: bool = False, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary path, and atomically rename it to `target` unless the block raises."""
    make_folders(target.parent, durable=durable)
    temporary = temporary_beside(target)
    os.close(os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode))
    try:
        yield temporary
        if durable:
            sync(temporary)
        os.replace(temporary, target)
        if durable:
            sync(target.parent)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def write_all(contents: Mapping[Path, bytes]) -> None:
    """Write each file atomically and durably. All go through each stage together, so the disk can batch flushes."""
    temporaries = {target: temporary_beside(target) for target in contents}
    folders = {target.parent for target in contents}
    try:
        for folder in folders:
            make_folders(folder, durable=True)
        for target, temporary in temporaries.items():
            with open(temporary, "xb") as file:
                file.write(contents[target])
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(sync, temporaries.values()))
            for target, temporary in temporaries.items():
                os.replace(temporary, target)
            list(pool.map(sync, folders))
    except BaseException:
        for temporary in temporaries.values():
            with contextlib.suppress(OSError):
                temporary.unlink()
        raise


def write_private(target: Path, text: str) -> None:
    with replacing(target, mode=0o600) as temporary:
        temporary.write_text(text)


def make_private_folder(folder: Path) -> None:
    """Make a folder that only its owner can enter, or restrict an existing folder that this user owns."""
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    status = folder.stat()
    if status.st_uid == os.geteuid() and status.st_mode & 0o077:
        with contextlib.suppress(PermissionError):  # Some mounted file systems have no modes.
            folder.chmod(0o700)


def link(source: Path, target: Path) -> bool:
    """Atomically make `target` a hard link to `source`. Return False if the file system refuses the link."""
    temporary = temporary_beside(target)
    try:
        os.link(source, temporary)
    except OSError:
        return False
    try:
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)  # A rename does nothing if both names are already one file.
    return True


def link_or_copy(source: str | Path, target: str | Path) -> None:
    make_folders(Path(target).parent)
    if not link(Path(source), Path(target)):
        with replacing(Path(target)) as temporary:
            shutil.copyfile(source, temporary)


def clone(source: str | Path, target: str | Path) -> None:
    """Copy a file. On XFS, Btrfs and ZFS that is as cheap as a link: the two share blocks until either is written."""
    if sys.platform == "linux":
        with open(source, "rb") as original, open(target, "wb") as copy, contextlib.suppress(OSError):
            fcntl.ioctl(copy, _FICLONE, original.fileno())
            return
    shutil.copyfile(source, target)


def read_at(file: FileIO, size: int, offset: int) -> bytes:
    """Read exactly `size` bytes. Threads may share the file."""
    data = b""
    with naming_errors(file.name):
        while len(data) < size:
            if not (more := os.pread(file.fileno(), size - len(data), offset + len(data))):
                raise OSError(errno.ENODATA, "The file became shorter while it was being read")
            data += more
    return data


def write_at(file: FileIO, data: bytes | memoryview, offset: int) -> None:
    """Write all of `data`. Threads may share the file."""
    written, view = 0, memoryview(data)
    while written < len(data):
        written += os.pwrite(file.fileno(), view[written:], offset + written)


def reserve(file: FileIO, span: range) -> None:
    """Allocate a span that is about to be written, which makes the writes cheaper. It is fine for that to fail."""
    if sys.platform == "linux":
        # Not `os.posix_fallocate`, which writes to every block if the file system cannot allocate.
        libc().fallocate(file.fileno(), _KEEP_SIZE, ctypes.c_int64(span.start), ctypes.c_int64(len(span)))


@contextlib.contextmanager
def naming_errors(path: Path | str | int) -> Iterator[None]:
    """Name `path` in an `OSError` that names no file, or only a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or PARTIAL in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def text_encoding(start: bytes, declared: str | None = None) -> str:
    """The codec for a text file that starts with these bytes. A byte-order mark overrules the declared one."""
    found = json.detect_encoding(start)  # It tells UTF-8, UTF-16 and UTF-32 apart in any text, not only in JSON.
    return found if declared is None or found in ("utf-8-sig", "utf-16", "utf-32") else declared


def decode(data: bytes, errors: str = "strict") -> str:
    """Decode a small text file in any of the Unicode encodings that editors save."""
    return data.decode(text_encoding(data), errors)


def sha256(path: Path, on_chunk: Callable[[], object] = lambda: None) -> str:
    """`on_chunk` lets a transfer count the hashing as progress, and cancel it."""
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(256 * 1024):
            digest.update(chunk)
            on_chunk()
    return digest.hexdigest()


def is_file(path: Path | str) -> bool:
    """Unlike `os.path.isfile`, this raises if an error leaves the answer unknown."""
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except ValueError:  # No file has a NUL in its name.
        return False
    except OSError as error:
        if error.errno != errno.ELOOP:
            _raise_unless_absent(error)
        return False


def _raise_unless_absent(error: OSError) -> None:
    if error.errno not in ABSENT:
        raise error


def walk(folder: Path, *, follow_links: bool = False, strict: bool = False) -> Iterator[str]:
    """The relative path of every regular file under `folder`, in a stable order.

    An unreadable file or folder is left out, or raises if `strict` is set.
    """
    on_error, regular = (_raise_unless_absent, is_file) if strict else (None, os.path.isfile)
    for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=follow_links):
        folders.sort()
        above = "" if parent == str(folder) else f"{os.path.relpath(parent, folder)}/"
        yield from (above + name for name in sorted(names) if regular(f"{parent}/{name}"))


def inside(folder: Path, relative: str) -> Path:
    """Return `folder / relative`, refusing a name that would lead outside the folder."""
    check_relative(relative)
    return folder / relative


def check_relative(name: str) -> None:
    parts = set(name.split("/"))
    if name.startswith("/") or ".." in parts or parts <= {"", "."} or "\0" in name:
        raise ValueError(f"{name!r} would land outside its folder")


def socket_folder() -> Path:
    """A new private folder whose path is short enough for a Unix socket's 104-byte address."""
    short = len(tempfile.gettempdir()) < 60
    return Path(tempfile.mkdtemp(prefix="fleet-", dir=None if short else "/tmp"))


def lock(path: Path, *, shared: bool = False, wait: bool = True) -> int | None:
    """Return a descriptor that holds the lock until it is closed, or None if the lock is busy and `wait` is off."""
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        os.close(descriptor)
        return None
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


@contextlib.contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Hold the lock for the block, and yield whether it was taken."""
    descriptor = lock(path, shared=shared, wait=wait)
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            os.close(descriptor)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
