"""Object storage through a Fleet server, for a client that has no keys. It implements `Storage`."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar
from urllib.parse import urlencode

from fleet.model.errors import NotAllowedError, StorageError, UnavailableError
from fleet.model.limits import MIB
from fleet.store.objects import transfers
from fleet.store.objects.listing import Stat
from fleet.system import files
from fleet.system.server_requests import Server

T = TypeVar("T")

_SILENCE_S = 120.0


class Served:
    def __init__(self, server: Server, url: str) -> None:
        self._server, self.url = server, url

    def put(self, key: str, data: bytes) -> None:
        self._do(lambda: self._server.request("PUT", self._route(key), lambda: data))

    def put_all(self, objects: Mapping[str, bytes]) -> None:
        transfers.in_parallel(lambda key: self.put(key, objects[key]), objects)

    def put_file(self, key: str, source: Path) -> None:
        self.put(key, source.read_bytes())

    def get(self, key: str) -> bytes:
        return self._do(lambda: self._server.request("GET", self._route(key), silence_s=_SILENCE_S).data)

    def get_file(self, key: str, target: Path) -> None:
        size = self.stat(key).size
        with files.naming_errors(target), files.replacing(target) as temporary, open(temporary, "wb") as file:
            self._read_whole(key, size, file.write)

    def read_span(self, key: str, span: range, size: int, write: Callable[[bytes, int], object]) -> bool:
        position = span.start

        def rest() -> bool:
            """After a failure, it goes on from where it was."""
            nonlocal position
            if position >= span.stop:
                return True
            route = self._route(key, start=position, stop=span.stop)
            response = self._server.request("GET", route, stream=True, silence_s=_SILENCE_S)
            with contextlib.closing(response), self._server.reaching():
                if int(response.headers["X-Fleet-Size"]) != size:
                    return False
                for data in response.stream(MIB):
                    write(data, position)
                    position += len(data)
                    transfers.record_kept_bytes(len(data))
            return True

        return self._do(rest)

    def get_range(self, key: str, start: int, etag: str, buffer: memoryview) -> bool:
        """As `Bucket`'s, and so are the next two. Datasets use them."""

        def write(data: bytes, offset: int) -> None:
            buffer[offset - start : offset - start + len(data)] = data

        size, found = self.describe(key)
        is_read = found == etag and self.read_span(key, range(start, start + len(buffer)), size, write)
        return is_read and self.describe(key)[1] == etag

    def describe(self, key: str) -> tuple[int, str]:
        size, _, etag = self.stat(key)
        return size, etag

    def connect(self) -> None:
        """The session is open already."""

    def sha256(self, key: str) -> str:
        digest, size = hashlib.sha256(), self.stat(key).size
        self._read_whole(key, size, digest.update)
        return digest.hexdigest()

    def exists(self, key: str) -> bool:
        return bool(self._ask("exists", key))

    def stat(self, key: str) -> Stat:
        return Stat(**self._ask("stat", key))

    def keys(self, folder: str) -> list[str]:
        return list(self._ask("keys", folder))

    def keys_after(self, folder: str, after: str, count: int) -> list[str]:
        return list(self._ask("keys_after", folder, after=after, count=count))

    def describe_folder(self, folder: str) -> dict[str, Stat]:
        return {name: Stat(**each) for name, each in self._ask("describe_folder", folder).items()}

    def children(self, folder: str) -> list[str]:
        return list(self._ask("children", folder))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NotAllowedError(f"{self.url} is reached through a server, which deletes only for `fleet gc` and `rm`")

    copy = delete = delete_folder = probes = uploads = check_permissions = _refuse

    def _read_whole(self, key: str, size: int, take: Callable[[bytes], object]) -> None:
        if not self.read_span(key, range(size), size, lambda data, _: take(data)):
            raise StorageError(f"{self.url}/{key} was replaced while it was being read", True, self.url)

    def _ask(self, question: str, key: str, **more: object) -> Any:
        arguments = json.dumps({"location": self._location(key), **more}).encode()
        return self._do(lambda: self._server.call(f"files/{question}", arguments))

    def _location(self, key: str) -> str:
        return f"{self.url}/{key}" if key else self.url

    def _route(self, key: str, **more: int) -> str:
        return f"files?{urlencode({'location': self._location(key), **more}, errors='surrogateescape')}"

    def _do(self, action: Callable[[], T]) -> T:
        def once() -> T:
            try:
                return action()
            except UnavailableError as error:
                raise StorageError(str(error), True, self.url) from None

        return transfers.retrying(once)
