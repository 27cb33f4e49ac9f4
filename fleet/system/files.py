"""Small file operations with the guarantees that the standard library leaves out."""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from pathlib import Path

PARTIAL = ".fleet-partial-"
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)
"""The only errors which prove that nothing is at a path."""

_unsynced: set[Path] = set()
"""New folders that a crash could still lose. A thread that finds one made by another must sync it too."""


def temporary_beside(target: Path) -> Path:
    return target.with_name(PARTIAL + os.urandom(8).hex())


def make_folders(folder: Path, *, durable: bool = False) -> None:
    """With its parents. A new folder survives a crash only once the folder above it is synced."""
    if not durable:
        folder.mkdir(parents=True, exist_ok=True)
        return
    lineage = [folder, *folder.parents]
    missing = list(itertools.takewhile(lambda path: not path.is_dir(), lineage))
    _unsynced.update(missing)
    if missing:
        folder.mkdir(parents=True, exist_ok=True)
    for path in lineage:
        if path in missing or path in _unsynced:
            with contextlib.suppress(PermissionError):  # A folder that may be written but not read cannot be synced.
                sync(path.parent)
            _unsynced.discard(path)


@contextlib.contextmanager
def replacing(target: Path, *, durable: bool = False, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary path that becomes `target` at once, or never."""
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
    """Each file atomically and durably. They go through each stage together, so the disk can share its flushes."""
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
    """Make a folder that only its owner can enter, or close one of this user's that is open to others."""
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    status = folder.stat()
    if status.st_uid == os.geteuid() and status.st_mode & 0o077:
        with contextlib.suppress(PermissionError):  # Some mounted file systems have no modes.
            folder.chmod(0o700)


def link(source: Path, target: Path) -> bool:
    """Make `target` a hard link, replacing it at once. False where no such link can be made."""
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


def read_at(file: FileIO, size: int, offset: int) -> bytes:
    """Exactly `size` bytes. Threads may share the file."""
    data = b""
    with blaming(file.name):
        while len(data) < size:
            if not (more := os.pread(file.fileno(), size - len(data), offset + len(data))):
                raise OSError(errno.ENODATA, "The file became shorter while it was being read")
            data += more
    return data


def write_at(file: FileIO, data: bytes, offset: int) -> None:
    """All of `data`. Threads may share the file."""
    written, view = 0, memoryview(data)
    while written < len(data):
        written += os.pwrite(file.fileno(), view[written:], offset + written)


@contextlib.contextmanager
def blaming(path: Path | str | int) -> Iterator[None]:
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
    """A small text file, as editors save it."""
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
    """Unlike `os.path.isfile`, this raises when it cannot tell."""
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except ValueError:  # No file has a NUL in its name.
        return False
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise_unless_absent(error)
        return False


def raise_unless_absent(error: OSError) -> None:
    if error.errno not in ABSENT:
        raise error


def walk(folder: Path, *, follow_links: bool = False, strict: bool = False) -> Iterator[str]:
    """The relative path of every regular file under `folder`, in a stable order.

    What cannot be read is left out, or if `strict` is an error.
    """
    on_error, regular = (raise_unless_absent, is_file) if strict else (None, os.path.isfile)
    for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=follow_links):
        folders.sort()
        above = "" if parent == str(folder) else f"{os.path.relpath(parent, folder)}/"
        yield from (above + name for name in sorted(names) if regular(f"{parent}/{name}"))


def inside(folder: Path, relative: str) -> Path:
    """`folder / relative`, refusing any name that would land elsewhere."""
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
    """A descriptor that holds the file's lock until it is closed, or None if busy and not `wait`."""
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
