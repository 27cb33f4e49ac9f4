"""The routes to storage. Every role may read within the roots, and a user may write the few files that clients do."""

from collections.abc import Callable, Iterator
from typing import IO, Annotated
from urllib.parse import parse_qs

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from fleet.client.direct import guard, guarded_files
from fleet.client.direct.backend import DirectBackend
from fleet.model import limits
from fleet.model.errors import MissingObjectError, StorageError
from fleet.server.api import bodies, calls
from fleet.store.objects.listing import Stat
from fleet.store.objects.roots import Roots
from fleet.store.objects.storage import Storage, open_storage

Location = Annotated[str, Query(description="A file's whole path or s3:// address.")]
Offset = Annotated[int | None, Query(ge=0, le=2**62)]

_PIECE_BYTES = 8 * limits.MIB
_BINARY = "application/octet-stream"


class Listings:
    def __init__(self, roots: Callable[[], Roots]) -> None:
        self._roots = roots

    def exists(self, location: str) -> bool:
        storage, key = self.locate(location)
        return bool(key) and storage.exists(key)

    def stat(self, location: str) -> Stat:
        storage, key = self.locate_file(location)
        return storage.stat(key)

    def keys(self, location: str) -> list[str]:
        storage, folder = self.locate(location)
        return storage.keys(folder)

    def keys_after(self, location: str, after: str, count: int) -> list[str]:
        storage, folder = self.locate(location)
        found = storage.keys_after(folder, after, count)
        self._roots().require(*(f"{location.removesuffix('/')}/{key}" for key in found))  # This listing follows links.
        return found

    def describe_folder(self, location: str) -> dict[str, Stat]:
        storage, folder = self.locate(location)
        return storage.describe_folder(folder)

    def children(self, location: str) -> list[str]:
        storage, folder = self.locate(location)
        return storage.children(folder)

    def locate(self, location: str) -> tuple[Storage, str]:
        root, key = self._roots().split(location)
        return open_storage(root), key

    def locate_file(self, location: str) -> tuple[Storage, str]:
        storage, key = self.locate(location)
        if not key:
            raise MissingObjectError(f"{location} is a folder")
        return storage, key


def add(app: FastAPI, backend: DirectBackend, guarded: guard.Guard, roots: Callable[[], Roots]) -> None:
    listings = Listings(roots)
    for name in ("exists", "stat", "keys", "keys_after", "describe_folder", "children"):
        calls.add(app, f"files/{name}", getattr(Listings, name), getattr(listings, name))

    @app.get("/v1/files", response_class=StreamingResponse)
    def read_file(request: Request, location: Location, start: Offset = None, stop: Offset = None) -> Response:
        """A file's bytes, or those from `start` up to `stop`. X-Fleet-Size is the whole file's size. Needs: viewer."""
        storage, key = listings.locate_file(_location(request))
        size = storage.stat(key).size
        span = range(size)[start:stop]
        if len(span) == size <= _PIECE_BYTES:  # In one request, since a small file may be replaced at any time.
            data = storage.get(key)
            return Response(data, media_type=_BINARY, headers={"X-Fleet-Size": str(len(data))})
        headers = {"X-Fleet-Size": str(size), "Content-Length": str(len(span))}
        return StreamingResponse(_pieces(storage, key, span, size), media_type=_BINARY, headers=headers)

    @app.put("/v1/files", status_code=204)
    async def write_file(request: Request, location: Location) -> None:
        """Store a blob or a pack under its SHA-256, or your own checkpoint's metadata. Needs: user."""
        guard.caller().require("user", "store files")
        async with bodies.received(request) as body:
            await run_in_threadpool(write, _location(request), body)

    def write(location: str, body: IO[bytes]) -> None:
        guarded_files.write(backend, guarded, roots(), location, body.read())


def _pieces(storage: Storage, key: str, span: range, size: int) -> Iterator[memoryview]:
    """After an error the answer ends short, and the client asks for the rest."""
    for start in range(span.start, span.stop, _PIECE_BYTES):
        yield _read(storage, key, range(start, min(start + _PIECE_BYTES, span.stop)), size)


def _read(storage: Storage, key: str, span: range, size: int) -> memoryview:
    piece = bytearray()
    if not storage.read_span(key, span, size, lambda data, _: piece.extend(data)):
        raise StorageError(f"{key} was replaced while it was being read")
    return memoryview(piece)


def _location(request: Request) -> str:
    """The web framework would replace the bytes of a file's name that are not UTF-8."""
    query: str = request.scope["query_string"].decode("latin-1")
    return parse_qs(query, errors="surrogateescape").get("location", [""])[-1]
