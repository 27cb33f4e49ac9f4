"""Object storage in a local or mounted folder. It implements `Storage`."""

import contextlib
import errno
import functools
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from io import FileIO
from pathlib import Path
from typing import Literal, TypeVar

from fleet.model.errors import MissingObjectError, StorageError
from fleet.model.limits import MIB
from fleet.store.objects import transfers
from fleet.store.objects.file_copy import FileCopy
from fleet.store.objects.listing import PROBE, Leftover, Stat
from fleet.store.objects.transfers import record_progress, retrying
from fleet.system import files

T = TypeVar("T")

_FULL = (errno.ENOSPC, errno.EDQUOT)
_TRANSIENT = (
    *_FULL, errno.EIO, errno.ESTALE, errno.ENOTEMPTY, errno.EAGAIN, errno.EBUSY, errno.EMFILE, errno.ENFILE,
    errno.ENOMEM, errno.ETIMEDOUT, errno.ENOTCONN, errno.ECONNABORTED, errno.ECONNRESET, errno.EHOSTDOWN,
    errno.EHOSTUNREACH, errno.ENETUNREACH,
)  # fmt: skip


class Folder:
    def __init__(self, url: str) -> None:
        self.url = url
        self._root = Path(url)

    def put(self, key: str, data: bytes) -> None:
        def write() -> None:
            with files.replacing(self._root / key, durable=True) as temporary:
                temporary.write_bytes(data)

        self._do("write", key, write)

    def put_all(self, objects: Mapping[str, bytes]) -> None:
        contents = {self._root / key: data for key, data in objects.items()}
        self._do("write", next(iter(objects), ""), lambda: files.write_all(contents))

    def get(self, key: str) -> bytes:
        return self._do("read", key, (self._root / key).read_bytes)

    def put_file(self, key: str, source: Path) -> None:
        writing = functools.partial(self._errors, "write", key)
        FileCopy(source, lambda: files.naming_errors(source), self._root / key, writing, durable=True).run()

    def get_file(self, key: str, target: Path) -> None:
        reading = functools.partial(self._errors, "read", key)
        FileCopy(self._root / key, reading, target, lambda: files.naming_errors(target), durable=False).run()

    def read_span(self, key: str, span: range, size: int, write: Callable[[bytes, int], object]) -> bool:
        position = span.start

        def rest() -> bool:
            nonlocal position
            with self._errors("read", key):
                file = FileIO(self._root / key)
            with file:
                while position < span.stop:
                    with self._errors("read", key):
                        if os.fstat(file.fileno()).st_size != size:
                            return False
                        data = files.read_at(file, min(MIB, span.stop - position), position)
                    write(data, position)
                    position += len(data)
                    transfers.record_kept_bytes(len(data))
            return True

        return retrying(rest)

    def copy(self, source: str, target: str) -> None:
        def link() -> bool:
            files.make_folders((self._root / target).parent, durable=True)
            if linked := files.link(self._root / source, self._root / target):
                files.sync((self._root / target).parent)
            return linked

        self._do("read", source, (self._root / source).stat)
        if not self._do("write", target, link):
            reading = functools.partial(self._errors, "read", source)
            writing = functools.partial(self._errors, "write", target)
            FileCopy(self._root / source, reading, self._root / target, writing, durable=True).run()

    def make_folder(self, folder: str) -> None:
        self._do("write", folder, lambda: files.make_folders(self._root / folder, durable=True))

    def exists(self, key: str) -> bool:
        return self._do("read", key, lambda: files.is_file(self._root / key))

    def stat(self, key: str) -> Stat:
        status = self._do("read", key, (self._root / key).stat)
        return Stat(status.st_size, status.st_mtime)

    def sha256(self, key: str) -> str:
        return self._do("read", key, lambda: files.sha256(self._root / key, record_progress))

    def keys(self, folder: str) -> list[str]:
        return sorted(key for key in self._walk(folder) if files.PARTIAL not in key)

    def keys_after(self, folder: str, after: str, count: int) -> list[str]:
        def walk(above: str) -> Iterator[str]:
            for name in self.children(os.path.join(folder, above)):
                if (key := above + name) > after or after.startswith(f"{key}/"):
                    is_folder = self._do("list", folder, (self._root / folder / key).is_dir)
                    yield from walk(f"{key}/") if is_folder else [key]

        return list(itertools.islice(walk(""), count))

    def describe_folder(self, folder: str) -> dict[str, Stat]:
        def describe() -> dict[str, Stat]:
            found = {}
            for key in self.keys(folder):
                with contextlib.suppress(FileNotFoundError):
                    status = (self._root / folder / key).stat()
                    found[key] = Stat(status.st_size, status.st_mtime)
            return found

        return self._do("list", folder, describe)

    def children(self, folder: str) -> list[str]:
        def names() -> list[str]:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return os.listdir(self._root / folder)
            return []

        return sorted(name for name in self._do("list", folder, names) if files.PARTIAL not in name)

    def delete(self, key: str) -> None:
        self._do("delete", key, lambda: (self._root / key).unlink(missing_ok=True))

    def delete_folder(self, folder: str) -> None:
        def remove() -> None:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self._root / folder)

        self._do("delete", folder, remove)

    def probes(self) -> list[Leftover]:
        return self._leftovers("probe", filter(PROBE.fullmatch, self.children("")))

    def uploads(self, folder: str) -> list[Leftover]:
        names = (name for name in self._walk(folder) if name.rpartition("/")[2].startswith(files.PARTIAL))
        return self._leftovers("upload", (f"{folder}/{name}" for name in names))

    def check_permissions(self) -> None:
        self.children("")

    def _walk(self, folder: str) -> list[str]:
        return self._do("list", folder, lambda: list(files.walk(self._root / folder, strict=True)))

    def _leftovers(self, kind: Literal["probe", "upload"], keys: Iterable[str]) -> list[Leftover]:
        found = []
        for key in keys:
            with contextlib.suppress(MissingObjectError):
                status = self._do("read", key, (self._root / key).lstat)
                found.append(Leftover(kind, key, status.st_size, status.st_mtime, functools.partial(self.delete, key)))
        return found

    def _do(self, verb: str, key: str, action: Callable[[], T]) -> T:
        def once() -> T:
            with self._errors(verb, key):
                return action()

        return retrying(once)

    @contextlib.contextmanager
    def _errors(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if verb == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
                raise MissingObjectError(f"{self._root / key} does not exist") from None
            fix = "free some space there" if error.errno in _FULL else "check the folder"
            message = f"cannot {verb} in {self._root}: {error.strerror or error} ({error.filename or key}); {fix}"
            raise StorageError(message, error.errno in _TRANSIENT, self.url) from None
