"""One version of a file, in a folder or on S3, and its bytes."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from fleet.data.formats.cache import cached
from fleet.model.errors import DataError, MissingObjectError, StorageError
from fleet.store.objects.transfers import Transfer
from fleet.system.settings import Settings

if TYPE_CHECKING:
    from fleet.store.objects.s3 import Bucket

T = TypeVar("T")

THREADS = 8
_QUICK_S = 2.0
_IMPOSTORS = {
    rb"version https://git-lfs\S+\s+oid ": "a Git LFS pointer, and not the data; run `git lfs pull`",
    rb"(\.\./)*(\.git)?/annex/objects/": "a git-annex pointer, and not the data; run `git annex get`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html[\s>]|head>|\?xml )": "a web page or XML; download the raw file",
    rb"(\d\d\d: [\w ]+|\w+ not found|Invalid username or password\.)\s*\Z": "a server's error; download it again",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive or an Excel workbook; unpack it, or save it as CSV",
    rb"PAR1\x15": "a Parquet file; use read_parquet",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed; end its name with .gz, .bz2, .xz or .zst to match",
    rb"ARROW1\0|\xff{4}|ORC[\0-\x1f]|Obj\x01|SQLite format 3\0": "in a binary format; convert it to Parquet",
}


@dataclass(frozen=True)
class File:
    url: str
    size: int
    version: str
    """An object's ETag, or a local file's modification time."""

    @property
    def remote(self) -> bool:
        return is_remote(self.url)

    def read(self, start: int, stop: int, *, scanning: bool = False) -> bytes:
        """A scan fails quickly and leaves the cache alone, since ranks ask for other ranges."""
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        if not self.remote:
            return self._read_local(start, stop)
        if scanning:
            return self._download(start, stop, scanning)
        return cached(f"{self.url}\0{self.version}\0{start}-{stop}", lambda: self._download(start, stop, scanning))

    def check(self) -> None:
        """Fail if a local file is not the one that was scanned. Objects are checked by each download."""
        if not self.remote and local_file(self.url) != self:
            raise self._changed()

    def _read_local(self, start: int, stop: int) -> bytes:
        try:
            with open(self.url, "rb") as file:
                file.seek(start)
                data = file.read(stop - start)
        except OSError as error:
            raise unreadable(self.url, error) from None
        self.check()
        return data

    def _download(self, start: int, stop: int, scanning: bool) -> bytes:
        data = ask(self.url, lambda bucket, key: bucket.get_range(key, start, stop, self.version), scanning=scanning)
        if data is None:
            raise self._changed()
        return data

    def _changed(self) -> DataError:
        copies = "" if self.remote else " (copies on other nodes must keep its modification time)"
        return DataError(f"{self.url} has changed since the dataset was created; create the dataset again{copies}")


def read_bytes(url: str) -> bytes:
    """The whole of an object that never changes, such as one named after its hash."""
    if is_remote(url):
        return cached(url, lambda: ask(url, lambda bucket, key: bucket.get(key), scanning=False))
    try:
        return Path(url).read_bytes()
    except OSError as error:
        raise unreadable(url, error) from None


def impostor(start: bytes) -> str | None:
    """What a file with this start is, if it is one of the things that often stand in the place of data."""
    return next((what for pattern, what in _IMPOSTORS.items() if re.match(pattern, start)), None)


def is_remote(url: str) -> bool:
    return url.startswith("s3://")


def local_file(path: str) -> File:
    try:
        status = os.stat(path)
    except OSError as error:
        raise unreadable(path, error) from None
    return File(path, status.st_size, str(status.st_mtime_ns))


def unreadable(path: str, error: OSError) -> DataError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return DataError(
            f"{path} does not exist on {os.uname().nodename}. If it was not deleted: every node needs it at the "
            "same path; otherwise put it on s3://, or call materialize() on the dataset"
        )
    return DataError(f"cannot read {path}: {error.strerror or error}; check it and its permissions")


def ask(url: str, request: Callable[["Bucket", str], T], *, scanning: bool) -> T:
    """Make a request about `url`. Only a job waits out an outage; a person at a prompt wants to hear of it."""
    patient = not scanning and "FLEET_JOB_ID" in os.environ
    bucket, key = _locate(url)

    def on_trouble(error: StorageError) -> None:
        if patient:
            warnings.warn(f"{error}; trying again", stacklevel=1)

    try:
        timeout_s = Settings.load().storage_timeout_s if patient else _QUICK_S
        return Transfer(timeout_s, on_trouble).run(lambda: request(bucket, key))
    except MissingObjectError:
        raise DataError(f"{url} no longer exists; restore it, or create the dataset again") from None
    except StorageError as error:
        raise DataError(f"{url}: {error}") from None


def threads(url: str) -> ThreadPoolExecutor:
    """Threads for one caller's work on files like `url`. No pool is shared, since a fork would break it."""
    if is_remote(url):
        ask(url, lambda bucket, _: bucket.connect(), scanning=True)
    return ThreadPoolExecutor(THREADS, thread_name_prefix="fleet-data")


def for_each(action: Callable[[File], T], files: Sequence[File]) -> list[T]:
    """In order, and side by side where that hides the network's latency."""
    url = next((file.url for file in files if file.remote), None)
    if url is None or len(files) == 1:
        return [action(file) for file in files]
    with threads(url) as pool:
        return list(pool.map(action, files))


def _locate(url: str) -> tuple["Bucket", str]:
    from fleet.store.objects.s3 import Bucket

    name, _, key = url.removeprefix("s3://").partition("/")
    if not name:
        raise DataError(f"{url} names no bucket; write s3://bucket/prefix")
    return Bucket(f"s3://{name}"), key
