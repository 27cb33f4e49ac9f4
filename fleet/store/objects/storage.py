"""The interface to object storage, opening it by URL, and checking that it works."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from fleet.model.errors import SpecError, StorageError
from fleet.store.objects.folder import Folder
from fleet.store.objects.listing import Leftover, Stat
from fleet.system import server_login

ROOTS_VARIABLE = "FLEET_STORAGE_ROOTS"
"""In a job that came through a server: the storage that it reaches through its worker, as a JSON list."""


class Storage(Protocol):
    """Keys are relative to `url`. A write is atomic, and durable once it returns.

    Storage's failures are `StorageError`s, which are retried as `transfers` describes. A failure of the local file
    given to `put_file` or `get_file` is a plain `OSError`, and is not retried.
    """

    url: str

    def put(self, key: str, data: bytes) -> None: ...

    def put_all(self, objects: Mapping[str, bytes]) -> None:
        """Write several objects, faster than one at a time. After a failure, any of them may have been written."""

    def get(self, key: str) -> bytes: ...

    def put_file(self, key: str, source: Path) -> None: ...

    def get_file(self, key: str, target: Path) -> None: ...

    def read_span(self, key: str, span: range, size: int, write: Callable[[bytes, int], object]) -> bool:
        """Give `write` the span's bytes, in order, with their offsets. False if the object is not of this size."""

    def copy(self, source: str, target: str) -> None:
        """Copy an object within the storage, without downloading it."""

    def exists(self, key: str) -> bool: ...

    def stat(self, key: str) -> Stat:
        """The same values that `describe_folder` gives, so that their times can be compared."""

    def sha256(self, key: str) -> str:
        """Reads the whole object, in constant memory."""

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

    def probes(self) -> list[Leftover]:
        """The temporary objects that `check` has written and not deleted."""

    def uploads(self, folder: str) -> list[Leftover]:
        """The unfinished uploads under `folder`."""

    def check_permissions(self) -> None:
        """Check the permissions that Fleet needs beyond writing, reading and deleting an object."""


def open_storage(url: str) -> Storage:
    """A client of a server goes through it for what it serves, except for a folder that this machine has too."""
    return served(url, url) or _open_directly(url)


def served(location: str, url: str) -> Storage | None:
    """The storage at `url`, if this process reaches `location` through a server, or through its job's worker."""
    if (login := server_login.current()) is None:
        if ROOTS_VARIABLE not in os.environ or not location.startswith("s3://"):
            return None
        from fleet.store.objects import confined

        return confined.open_bucket(location, url)
    if os.path.isdir(location):
        return None
    from fleet.store.objects.roots import containing
    from fleet.store.objects.served import Served
    from fleet.system import server_requests

    server = server_requests.connect(login)
    return Served(server, url) if containing(server.session["roots"], location) else None


@functools.lru_cache(maxsize=64)
def _open_directly(url: str) -> Storage:
    if url.startswith("s3://"):
        from fleet.store.objects.s3 import Bucket

        return Bucket(url)
    if "://" in url:
        raise SpecError(f"storage should be a folder or s3://bucket/prefix, not {url}")
    return Folder(url)


def resolve_url(setting: str | None, published: str | None) -> str | None:
    """The URL of the fleet's storage. FLEET_STORAGE must not contradict the URL that the coordinator publishes."""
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


def check_at_start(storage: Storage) -> None:
    """The full check, for a service, which needs every permission. It takes nine requests, and `check` three."""
    check(storage)
    storage.check_permissions()
