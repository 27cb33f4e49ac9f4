"""Reading one version of a file, which is local or on S3."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

from fleet.data.formats.cache import Data, cached
from fleet.model.errors import DataError, MissingObjectError, StorageError
from fleet.store.objects.storage import served
from fleet.store.objects.transfers import Transfer
from fleet.system.settings import Settings

if TYPE_CHECKING:
    from fleet.store.objects.s3 import Bucket

T = TypeVar("T")

THREADS = 8
_PROMPT_RETRY_S = 2.0
_SIGNATURES = {
    rb"version https://git-lfs\S+\s+oid ": "a Git LFS pointer, and not the data; run `git lfs pull`",
    rb"(\.\./)*(\.git)?/annex/objects/": "a git-annex pointer, and not the data; run `git annex get`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html[\s>]|head>|\?xml )": "a web page or XML; download the raw file",
    rb"(\d\d\d: [\w ]+|\w+ not found|Invalid username or password\.)\s*\Z": "a server's error; download it again",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive or an Excel workbook; unpack it, or save it as CSV",
    rb"PAR1\x15": "a Parquet file; use read_parquet",
    rb"ARROW1\0|\xff{4}|ORC[\0-\x1f]|Obj\x01|SQLite format 3\0": "in a binary format; convert it to Parquet",
}


@dataclass(frozen=True)
class File:
    url: str
    size: int
    version: str
    """An object's ETag, or a local file's modification time."""

    def read(self, start: int, stop: int, *, scanning: bool = False) -> bytes:
        """Read a byte range. A scan bypasses the cache, because ranks ask for other ranges."""
        return bytes(self.view(start, stop, scanning=scanning))

    def view(
        self, start: int, stop: int, *, scanning: bool = False, on_download: Callable[[Data], object] = lambda _: None
    ) -> Data:
        """As `read`, but a download stays in Arrow's memory, whose pages cost less than those of new bytes.

        `on_download` is given it before it is written to the cache.
        """

        def download() -> memoryview:
            import pyarrow

            data = memoryview(pyarrow.allocate_buffer(stop - start)).cast("B")
            if not request(self.url, lambda bucket, key: bucket.get_range(key, start, self.version, data)):
                raise self.changed_error()
            on_download(data)
            return data

        if start >= (stop := min(stop, self.size)):
            return b""
        if is_remote(self.url):
            return download() if scanning else cached(f"{self.url}\0{self.version}\0{start}-{stop}", download)
        with local_errors(self.url), open(self.url, "rb") as file:
            file.seek(start)
            data = file.read(stop - start)
        self.check_unchanged()
        return data

    def check_unchanged(self) -> None:
        """Fail if a local file is not the one that was scanned. On S3, each download checks the ETag."""
        if not is_remote(self.url) and local_file(self.url) != self:
            raise self.changed_error()

    def changed_error(self) -> DataError:
        copies = "" if is_remote(self.url) else " (copies on other nodes must keep its modification time)"
        return DataError(f"{self.url} has changed since the dataset was created; create the dataset again{copies}")


def read_bytes(url: str) -> bytes:
    """Read the whole of a file that never changes, such as one named after its hash."""
    if is_remote(url):
        return bytes(cached(url, lambda: request(url, lambda bucket, key: bucket.get(key))))
    with local_errors(url):
        return Path(url).read_bytes()


def refuse_non_data(url: str, head: bytes) -> None:
    """Fail if the file's first bytes show one of the things that often stand in the place of data."""
    for signature, description in _SIGNATURES.items():
        if re.match(signature, head):
            raise DataError(f"{url} is {description}")


def is_remote(url: str) -> bool:
    return url.startswith("s3://")


def local_file(path: str) -> File:
    with local_errors(path):
        status = os.stat(path)
    return File(path, status.st_size, str(status.st_mtime_ns))


@contextlib.contextmanager
def local_errors(path: str) -> Iterator[None]:
    """Turn an `OSError` into a `DataError` with advice."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise DataError(
            f"{path} does not exist on {os.uname().nodename}. If it was not deleted: every node needs it at the "
            "same path; otherwise put it on s3://, or call materialize() on the dataset"
        ) from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}; check it and its permissions") from None


def request(url: str, action: Callable[["Bucket", str], T]) -> T:
    """Call `action(bucket, key)` with retries. Only a job waits out an outage; a person at a prompt is told of it."""
    from fleet.store.objects.s3 import Bucket

    name, _, key = url.removeprefix("s3://").partition("/")
    if not name:
        raise DataError(f"{url} names no bucket; write s3://bucket/prefix")
    bucket = cast(Bucket, served(url, f"s3://{name}") or Bucket(f"s3://{name}"))
    transfer = Transfer(_PROMPT_RETRY_S, lambda _: None)
    if "FLEET_JOB_ID" in os.environ:
        timeout_s = Settings.load().storage_timeout_s
        transfer = Transfer(timeout_s, lambda error: warnings.warn(f"{error}; trying again", stacklevel=1))
    try:
        return transfer.run(lambda: action(bucket, key))
    except MissingObjectError:
        raise DataError(f"{url} no longer exists; restore it, or create the dataset again") from None
    except StorageError as error:
        raise DataError(f"{url}: {error}") from None


def thread_pool(url: str) -> ThreadPoolExecutor:
    """A new pool for reading files like `url`. No pool is shared, since a fork would break it."""
    if is_remote(url):
        request(url, lambda bucket, _: bucket.connect())
    return ThreadPoolExecutor(THREADS, thread_name_prefix="fleet-data")


def map_files(action: Callable[[File], T], files: Sequence[File]) -> list[T]:
    """Apply `action` to each file. Files on S3 are handled in threads, which hides the network's latency."""
    url = next((file.url for file in files if is_remote(file.url)), None)
    if url is None or len(files) == 1:
        return [action(file) for file in files]
    with thread_pool(url) as pool:
        return list(pool.map(action, files))
