"""Reading objects from S3. A reply that breaks off is continued from its last byte."""

import contextlib
import hashlib
import io
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from fleet.model.errors import StorageError
from fleet.model.limits import KIB
from fleet.store.objects import s3_uploads, transfers
from fleet.store.objects.s3_requests import Api, ErrorResponse, Request

T = TypeVar("T")

_CHUNK_BYTES = 256 * KIB

Writer = Callable[[bytes, int], object]
"""Receives bytes, and their offset in the object."""


class _Replaced(Exception):
    """The object is no longer the version with which the download began."""


def read(api: Api, key: str) -> bytes:
    return _feed(api, key, io.BytesIO, io.BytesIO.write).getvalue()


def sha256(api: Api, key: str) -> str:
    return _feed(api, key, hashlib.sha256, lambda digest, chunk: digest.update(chunk)).hexdigest()


def read_range(api: Api, key: str, start: int, etag: str, buffer: memoryview) -> bool:
    """Fill the buffer. False if the object has been replaced."""

    def write(chunk: bytes, offset: int) -> None:
        buffer[offset - start : offset - start + len(chunk)] = chunk

    try:
        _stream(api, key, range(start, start + len(buffer)), etag, write, None)
    except _Replaced:
        return False
    return True


def read_span(api: Api, key: str, span: range, size: int, write: Writer) -> bool:
    """False if the object is not of this size, or is replaced meanwhile."""
    try:
        reply = api.call("get_object", Key=key, Range=f"bytes={span.start}-{span.stop - 1}")
    except ErrorResponse as response:
        if response.status != 416:
            raise
        return False
    transfers.mark_started()
    with contextlib.closing(reply["Body"]), contextlib.suppress(_Replaced):
        if reply.get("ContentRange", "").endswith(f"/{size}"):
            _stream(api, key, span, _etag(reply), write, reply)
            return True
    return False


def download(api: Api, key: str, write: Writer) -> int:
    """Returns the size. Should the object be replaced meanwhile, all of the new one is written over the old."""

    def whole() -> int:
        try:
            first = api.call("get_object", Key=key, Range=f"bytes=0-{s3_uploads.PART_BYTES - 1}")
        except ErrorResponse as response:
            if response.status != 416:
                raise
            first = api.call("get_object", Key=key)  # An empty object has no range.
        transfers.mark_started()
        head, etag = first["ContentLength"], _etag(first)
        size = int(first["ContentRange"].rpartition("/")[2]) if first.get("ContentRange") else head
        rest = [range(head + part.start, head + part.stop) for part in s3_uploads.split(size - head, head or 1)]

        def fetch(span: range) -> None:
            _stream(api, key, span, etag, write, None if span.start else first)

        with _same_version(api, key), contextlib.closing(first["Body"]):
            transfers.in_parallel(fetch, [range(head), *rest], s3_uploads.THREADS)
        return int(size)

    return transfers.retrying(whole)


def _feed(api: Api, key: str, new: Callable[[], T], add: Callable[[T, bytes], object]) -> T:
    """Add all of an object's bytes to a `new` buffer or digest. If the object is replaced meanwhile, start again."""

    def whole() -> T:
        sink, reply = new(), api.call("get_object", Key=key)
        with _same_version(api, key):
            _stream(api, key, range(reply["ContentLength"]), _etag(reply), lambda chunk, _: add(sink, chunk), reply)
        return sink

    return transfers.retrying(whole)


def _stream(api: Api, key: str, span: range, etag: str, write: Writer, opened: Any) -> None:
    """Pass a span of the object to `write`. `opened` is a reply for exactly this span, if the caller has one."""
    request, position = Request(api, "get_object", Key=key), span.start

    def reopen() -> Any:
        try:
            return request.send(Range=f"bytes={position}-{span.stop - 1}")
        except ErrorResponse as response:
            if response.status == 416:
                raise _Replaced from None
            raise

    def once() -> None:
        nonlocal opened, position
        if position == span.stop and not opened:
            return
        reply, opened = opened or reopen(), None
        with contextlib.closing(reply["Body"]) as body:
            # Not every server supports If-Match, but all of them say which version they sent.
            if _etag(reply) != etag:
                raise _Replaced
            if reply.get("ContentLength") != span.stop - position:
                raise StorageError(
                    f"cannot read in {api.url}: the server ignored a byte range; check any proxy in front of it"
                )
            while True:
                try:
                    chunk = body.read(_CHUNK_BYTES)
                except Exception as error:
                    raise request.explain(error) from None
                if not chunk:
                    return
                write(chunk, position)
                position += len(chunk)
                transfers.record_resume_point()
                transfers.record_bytes(len(chunk))

    transfers.retrying(once)


def _etag(reply: Any) -> str:
    return str(reply.get("ETag", "")).strip('"')


@contextlib.contextmanager
def _same_version(api: Api, key: str) -> Iterator[None]:
    try:
        yield
    except _Replaced:
        raise StorageError(f"s3://{api.bucket}/{key} was replaced while it was being read", transient=True) from None
