"""Writing objects of any size to S3, from bytes, a file or another object. Each part is retried by itself."""

import contextlib
import functools
import io
import math
import os
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from fleet.model.errors import MissingObjectError, StorageError
from fleet.model.limits import KIB, MIB
from fleet.store.objects import s3_requests, transfers
from fleet.store.objects.s3_requests import Api, ErrorResponse, Request
from fleet.store.objects.s3_session import content_md5

PART_BYTES = 16 * MIB
COPY_PART_BYTES = 128 * MIB
THREADS = 10
_MOST_PARTS = 10_000
_POLL_S = 5.0
# The lowest rates, in bytes a second, at which a server is expected to copy objects and to join parts.
_COPY_RATE, _JOIN_RATE = MIB, 32 * MIB

Reader = Callable[[int, int], bytes]
"""Takes a size and an offset, and returns exactly that many bytes or raises `OSError`."""


def upload(api: Api, key: str, size: int, read: Reader) -> None:
    def send_part(upload_args: dict[str, Any], part: range) -> str:
        request = Request(api, "upload_part", **upload_args)
        request.connect_s = s3_requests.READ_S
        return str(_send(api, request, read, part)["ETag"])

    if size <= PART_BYTES:
        _send(api, Request(api, "put_object", Key=key), read, range(size))
    else:
        _in_parts(api, key, split(size, PART_BYTES), send_part)


def copy(api: Api, source: str, target: str, source_api: Api | None = None) -> None:
    source_api = source_api or api
    size, origin = source_api.head(source)["ContentLength"], {"Bucket": source_api.bucket, "Key": source}

    def copy_part(upload_args: dict[str, Any], part: range) -> str:
        span = f"bytes={part.start}-{part.stop - 1}"
        request = Request(api, "upload_part_copy", CopySource=origin, CopySourceRange=span, **upload_args)
        return str(_await_server(api, request, target, len(part) / _COPY_RATE)["CopyPartResult"]["ETag"])

    if size <= 2 * COPY_PART_BYTES:
        _await_server(api, Request(api, "copy_object", CopySource=origin, Key=target), target, size / _COPY_RATE)
    else:
        _in_parts(api, target, split(size, COPY_PART_BYTES), copy_part)


def abort(api: Api, key: str, upload_id: str) -> None:
    try:
        api.call("abort_multipart_upload", Key=key, UploadId=upload_id)
    except ErrorResponse as response:
        if response.code != "NoSuchUpload":
            raise


def split(size: int, smallest: int) -> list[range]:
    step = max(smallest, math.ceil(size / _MOST_PARTS))
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def _in_parts(api: Api, key: str, parts: list[range], send: Callable[[dict[str, Any], range], str]) -> None:
    def whole() -> None:
        # The mark tells this upload's object from an older one. ETags cannot, since servers compute them differently.
        mark = os.urandom(8).hex()
        upload_id = api.call("create_multipart_upload", Key=key, Metadata={"fleet-upload": mark})["UploadId"]
        upload_args = {"Key": key, "UploadId": upload_id}
        transfers.mark_started()

        def send_numbered(number: int) -> dict[str, Any]:
            return {"PartNumber": number, "ETag": send({**upload_args, "PartNumber": number}, parts[number - 1])}

        try:
            sent = transfers.in_parallel(send_numbered, range(1, len(parts) + 1), THREADS)
            request = Request(api, "complete_multipart_upload", MultipartUpload={"Parts": sent}, **upload_args)
            _complete(api, request, key, mark, parts[-1].stop)
        except BaseException as error:
            with contextlib.suppress(StorageError):  # `fleet gc` finds what is left.
                transfers.outside_transfer(lambda: abort(api, key, upload_id))
            if isinstance(error, ErrorResponse) and error.code in ("NoSuchUpload", "InvalidPart"):
                raise StorageError(f"{error}; it has lost an unfinished upload", True, api.url) from None
            raise

    transfers.retrying(whole)


def _complete(api: Api, request: Request, key: str, mark: str, size: int) -> None:
    def is_ours(head: Any) -> bool:
        return mark in head.get("Metadata", {}).values()

    try:
        _await_server(api, request, key, size / _JOIN_RATE, is_ours)
    except ErrorResponse:
        # If an earlier try worked and only its reply was lost, the server no longer knows the upload.
        with contextlib.suppress(MissingObjectError):
            if is_ours(api.head(key)):
                return
        raise


def _await_server(
    api: Api, request: Request, key: str, expected_s: float, is_done: Callable[[Any], bool] = lambda _: False
) -> Any:
    """Send a request that keeps the server busy for long. While it answers HEADs for `key`, that counts as progress."""
    request.read_s *= 2 ** round(math.log2(1 + expected_s / request.read_s))  # Each timeout needs its own client.

    def once() -> Any:
        reply = transfers.in_background(request.send)
        while not wait([reply], _POLL_S).done:
            transfers.raise_if_cancelled()
            try:
                if is_done(head := Request(api, "head_object", Key=key).send()):
                    return head
            except MissingObjectError:
                pass
            except StorageError:
                continue
            transfers.record_bytes(1)
        return reply.result()

    return transfers.retrying(once)


def _send(api: Api, request: Request, read: Reader, span: range) -> Any:
    """MD5 costs more than all the rest of sending, so a large body has it only where the bucket insists."""

    def attempt(with_md5: bool) -> Any:
        body = _Body(read, span)
        headers = {"ContentMD5": content_md5(iter(functools.partial(body.read, MIB), b""))} if with_md5 else {}
        body.seek(0)
        try:
            return request.send(Body=body, **headers)
        except StorageError:
            if body.failure:
                raise body.failure from None
            if body.sent:
                request.connect_s = s3_requests.READ_S  # The link may be too slow for the short timeout on writes.
            raise

    def once() -> Any:
        if api.needs_md5 or len(span) <= 256 * KIB:
            return attempt(with_md5=True)
        try:
            return attempt(with_md5=False)
        except ErrorResponse as response:
            if response.status != 400 or response.transient:  # Servers share no code for a missing MD5.
                raise
        reply = attempt(with_md5=True)
        api.needs_md5 = True
        return reply

    return transfers.retrying(once)


class _Body(io.RawIOBase):
    """A span of the source, read as the socket takes it, so that memory does not grow with a part's size."""

    def __init__(self, read: Reader, span: range) -> None:
        self._read, self._span, self._position = read, span, 0
        self.sending = self.sent = False
        self.failure: Exception | None = None
        """An error from reading the source, which botocore would report as a network error."""

    def __len__(self) -> int:
        return len(self._span)

    def __bool__(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        left = len(self._span) - self._position
        size = left if size < 0 else min(size, left)
        try:
            if self.sending and size:
                self.sent = True
                transfers.record_bytes(size)
            data = self._read(size, self._span.start + self._position)
        except (OSError, StorageError) as error:
            self.failure = error
            raise
        self._position += size
        return data

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, len(self._span))[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
