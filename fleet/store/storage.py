"""Object storage: the interface, and its form on a folder."""

import contextlib
import errno
import functools
import itertools
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, TypeVar

from fleet.model.errors import MissingObjectError, SpecError, StorageError
from fleet.system import files

T = TypeVar("T")

PROBE = re.compile(r"\.probe-[0-9a-f]{16}")


class Stat(NamedTuple):
    size: int
    modified: float
    etag: str = ""


class Stray(NamedTuple):
    """What a writer that died has left."""

    kind: Literal["probe", "upload"]
    key: str
    size: int
    modified: float
    delete: Callable[[], None]


class Storage(Protocol):
    """Keys are relative to `url`. A write is atomic, and durable once it returns."""

    url: str

    def put(self, key: str, data: bytes) -> None: ...

    def put_all(self, objects: Mapping[str, bytes]) -> None:
        """Faster than one at a time. If it fails, any of them may have been written."""

    def get(self, key: str) -> bytes: ...

    def put_file(self, key: str, source: Path) -> None: ...

    def get_file(self, key: str, target: Path) -> None: ...

    def copy(self, source: str, target: str) -> None:
        """Without the bytes passing through this process."""

    def exists(self, key: str) -> bool: ...

    def keys(self, folder: str) -> list[str]:
        """Every object under `folder`, relative to it, sorted."""

    def keys_after(self, folder: str, after: str, count: int) -> list[str]:
        """The first `count` of `keys` that sort after `after`, without listing the rest."""

    def describe_folder(self, folder: str) -> dict[str, Stat]:
        """Every object under `folder`, by its name relative to it."""

    def children(self, folder: str) -> list[str]:
        """The names directly under `folder`, sorted. Some servers also list folders that are now empty."""

    def delete(self, key: str) -> None: ...

    def delete_folder(self, folder: str) -> None:
        """Also discards any upload under it that was never finished."""

    def probes(self) -> list[Stray]:
        """The objects of any `check` that has not deleted its own."""

    def uploads(self, folder: str) -> list[Stray]:
        """Those under `folder` that are unfinished."""


@functools.lru_cache(maxsize=64)
def open_storage(url: str) -> Storage:
    if url.startswith("s3://"):
        from fleet.store.s3 import Bucket

        return Bucket(url)
    if "://" in url:
        raise SpecError(f"storage should be a folder or s3://bucket/prefix, not {url}")
    return Folder(url)


def agreed(setting: str | None, published: str | None) -> str | None:
    """The fleet's storage: what its coordinator publishes, which FLEET_STORAGE must not contradict."""
    if setting and published and setting != published:
        raise SpecError(f"FLEET_STORAGE is {setting}, but this fleet keeps its jobs in {published}; unset it")
    return setting or published


def check(storage: Storage) -> None:
    """Fail now, rather than after hours of training, if this store does not keep what it is given."""
    key, data = f".probe-{os.urandom(8).hex()}", os.urandom(256) + b"\r\n\0"
    storage.put(key, data)
    try:
        if storage.get(key) != data:
            raise StorageError(
                f"{storage.url} returned other bytes than were written to it; check any proxy in front of it"
            )
    finally:
        storage.delete(key)


def patiently(action: Callable[[], T], timeout_s: float, on_trouble: Callable[[StorageError], None]) -> T:
    """Repeat `action` while storage fails in a way that may pass. `on_trouble` hears of each failure."""
    deadline, delay = time.monotonic() + timeout_s, 0.1
    while True:
        try:
            return action()
        except StorageError as error:
            if not error.transient or time.monotonic() + delay > deadline:
                raise
            on_trouble(error)
        time.sleep(delay)
        delay = min(delay * 2, 2.0)


class Folder:
    def __init__(self, url: str) -> None:
        self.url = url
        self._root = Path(url)

    def put(self, key: str, data: bytes) -> None:
        with self._errors("write", key), files.replacing(self._root / key, durable=True) as temporary:
            temporary.write_bytes(data)

    def put_all(self, objects: Mapping[str, bytes]) -> None:
        with self._errors("write", next(iter(objects), "")):
            files.write_all({self._root / key: data for key, data in objects.items()})

    def get(self, key: str) -> bytes:
        with self._errors("read", key):
            return (self._root / key).read_bytes()

    def put_file(self, key: str, source: Path) -> None:
        with self._errors("write", key), files.replacing(self._root / key, durable=True) as temporary:
            shutil.copyfile(source, temporary)

    def get_file(self, key: str, target: Path) -> None:
        with self._errors("read", key), files.replacing(target) as temporary:
            shutil.copyfile(self._root / key, temporary)

    def copy(self, source: str, target: str) -> None:
        with self._errors("read", source):
            (self._root / source).stat()
        with self._errors("write", target):
            files.link_or_copy(self._root / source, self._root / target)

    def exists(self, key: str) -> bool:
        return os.path.isfile(self._root / key)

    def keys(self, folder: str) -> list[str]:
        with self._errors("list", folder):
            return sorted(key for key in files.walk(self._root / folder) if files.PARTIAL not in key)

    def keys_after(self, folder: str, after: str, count: int) -> list[str]:
        def walk(above: str) -> Iterator[str]:
            for name in self.children(f"{folder}/{above}"):
                if (key := above + name) > after or after.startswith(f"{key}/"):
                    yield from walk(f"{key}/") if (self._root / folder / key).is_dir() else [key]

        return list(itertools.islice(walk(""), count))

    def describe_folder(self, folder: str) -> dict[str, Stat]:
        found = {}
        for key in self.keys(folder):
            with self._errors("list", folder), contextlib.suppress(FileNotFoundError):
                status = (self._root / folder / key).stat()
                found[key] = Stat(status.st_size, status.st_mtime)
        return found

    def children(self, folder: str) -> list[str]:
        with self._errors("list", folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return sorted(name for name in os.listdir(self._root / folder) if files.PARTIAL not in name)
        return []

    def delete(self, key: str) -> None:
        with self._errors("delete", key):
            (self._root / key).unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> None:
        with self._errors("delete", folder), contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._root / folder)

    def probes(self) -> list[Stray]:
        return self._strays("probe", filter(PROBE.fullmatch, self.children("")))

    def uploads(self, folder: str) -> list[Stray]:
        names = (name for name in files.walk(self._root / folder) if name.rpartition("/")[2].startswith(files.PARTIAL))
        return self._strays("upload", (f"{folder}/{name}" for name in names))

    def _strays(self, kind: Literal["probe", "upload"], keys: Iterable[str]) -> list[Stray]:
        found = []
        for key in keys:
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(self._root / key)
                found.append(Stray(kind, key, status.st_size, status.st_mtime, functools.partial(self.delete, key)))
        return found

    @contextlib.contextmanager
    def _errors(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if verb == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
                raise MissingObjectError(f"{self._root / key} does not exist") from None
            passing = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ENOTEMPTY)
            fix = "free some space there" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "check the folder"
            message = f"cannot {verb} in {self._root}: {error.strerror or error} ({error.filename or key}); {fix}"
            raise StorageError(message, transient=passing) from None
