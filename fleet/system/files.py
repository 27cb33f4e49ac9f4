"""Small file operations with the guarantees that the standard library leaves out."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PARTIAL = ".fleet-partial-"


@contextlib.contextmanager
def replacing(target: Path, *, durable: bool = False, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary path that becomes `target` at once, or never."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(PARTIAL + os.urandom(8).hex())
    os.close(os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode))
    try:
        yield temporary
        if durable:
            _sync(temporary)
        os.replace(temporary, target)
        if durable:
            _sync(target.parent)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def write_all(contents: Mapping[Path, bytes]) -> None:
    """Each file atomically and durably. They go through each stage together, so the disk can share its flushes."""
    temporaries = {target: target.with_name(PARTIAL + os.urandom(8).hex()) for target in contents}
    folders = {target.parent for target in contents}
    try:
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        for target, temporary in temporaries.items():
            with open(temporary, "xb") as file:
                file.write(contents[target])
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(_sync, temporaries.values()))
            for target, temporary in temporaries.items():
                os.replace(temporary, target)
            list(pool.map(_sync, folders))
    except BaseException:
        for temporary in temporaries.values():
            with contextlib.suppress(OSError):
                temporary.unlink()
        raise


def write_private(target: Path, text: str) -> None:
    with replacing(target, mode=0o600) as temporary:
        temporary.write_text(text)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def decode(data: bytes, errors: str = "strict") -> str:
    """A small text file as editors save it: UTF-8, or UTF-16 with its mark."""
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def walk(folder: Path, *, follow_links: bool = False) -> Iterator[str]:
    """The relative path of every regular file under `folder`, in a stable order."""
    for parent, folders, names in os.walk(folder, followlinks=follow_links):
        folders.sort()
        above = "" if parent == str(folder) else f"{os.path.relpath(parent, folder)}/"
        yield from (above + name for name in sorted(names) if os.path.isfile(f"{parent}/{name}"))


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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
