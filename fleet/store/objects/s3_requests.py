"""Single requests to a bucket: their timeouts, their retries, and what their failures mean."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import botocore.exceptions as boto_errors

from fleet.model.errors import FleetError, MissingObjectError, StorageError
from fleet.store.objects import s3_session, transfers
from fleet.store.objects.storage import ROOTS_VARIABLE

CONNECT_S, READ_S = 3.0, 30.0

_TRANSIENT = {
    "InternalError", "ServiceUnavailable", "SlowDown", "RequestTimeout", "OperationAborted",
    "ConditionalRequestConflict", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch",
}  # fmt: skip
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidToken", "InvalidTokenId"}
_UNKNOWN_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch"}
_SIGNED_QUERY = re.compile(r"""\?[^\s"']*X-Amz-[^\s"']*""")
"""Whoever has a presigned URL can use it, so errors leave this part out."""
_NOT_SERVED = (
    "a job that came through a server has no keys, and the server does not serve this place; an admin can add it with "
    "--storage-root, or give the workers keys for jobs as FLEET_SECRET_AWS_ACCESS_KEY_ID and "
    "FLEET_SECRET_AWS_SECRET_ACCESS_KEY"
)
_READ = ("read", "s3:GetObject, and s3:ListBucket to learn that a key is missing")
_COPY = ("write", "s3:GetObject and s3:PutObject")
_OPERATIONS = {
    "get_object": _READ,
    "head_object": _READ,
    "put_object": ("write", "s3:PutObject"),
    "create_multipart_upload": ("write", "s3:PutObject"),
    "upload_part": ("write", "s3:PutObject"),
    "complete_multipart_upload": ("write", "s3:PutObject"),
    "copy_object": _COPY,
    "upload_part_copy": _COPY,
    "list_objects_v2": ("list", "s3:ListBucket"),
    "list_multipart_uploads": ("list", "s3:ListBucketMultipartUploads"),
    "list_parts": ("list", "s3:ListMultipartUploadParts"),
    "delete_object": ("delete", "s3:DeleteObject"),
    "delete_objects": ("delete", "s3:DeleteObject"),
    "abort_multipart_upload": ("delete", "s3:AbortMultipartUpload"),
}
"""The verb for each operation's error messages, and the permission that it needs."""
_NEXT_PAGE = {
    "list_objects_v2": ("ContinuationToken",),
    "list_multipart_uploads": ("KeyMarker", "UploadIdMarker"),
    "list_parts": ("PartNumberMarker",),
}


class ErrorResponse(StorageError):
    """The server answered with an error."""

    def __init__(self, message: str, transient: bool = False, url: str = "", status: int = 0, code: str = "") -> None:
        super().__init__(message, transient, url)
        self.status, self.code = status, code


class Request:
    """One S3 operation, with the state that is kept between its tries."""

    def __init__(self, api: "Api", operation: str, **arguments: Any) -> None:
        self._api, self._operation, self._arguments = api, operation, arguments
        self.connect_s, self.read_s = CONNECT_S, READ_S
        self._timeouts = 0

    def send(self, **arguments: Any) -> Any:
        """Try once. A server that keeps timing out may only be slow, so the timeout grows."""
        session, client = self._api.session(), None
        try:
            client = session.client(self.connect_s, self.read_s * 2 ** min(max(self._timeouts - 1, 0), 2))
            return getattr(client, self._operation)(Bucket=self._api.bucket, **self._arguments, **arguments)
        except boto_errors.ClientError as error:
            answer = error.response
        except FleetError:  # A job's worker has not signed the request.
            raise
        except Exception as error:
            if isinstance(error, s3_session.CredentialsFailure):
                session.renew(client)
            raise self.explain(error) from None
        status, code = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), answer.get("Error", {}).get("Code")
        if code in _EXPIRED or (code in _UNKNOWN_KEYS and _renewable(session, client)):
            session.renew(client)
            raise self._failure(f"the credentials have expired or were withdrawn ({code}); renew them", transient=True)
        raise self.error_for(status, str(code or ""))

    def error_for(self, status: int, code: str) -> StorageError:
        verb, permission = _OPERATIONS[self._operation]
        transient = status >= 500 or status in (408, 429) or code in _TRANSIENT
        if code == "NoSuchBucket":
            problem = "the bucket does not exist; create it, or correct the address"
        elif status == 404 and (verb == "read" or (code == "NoSuchKey" and "CopySource" in self._arguments)):
            key = self._arguments.get("CopySource", self._arguments)["Key"]
            return MissingObjectError(f"s3://{self._api.bucket}/{key} does not exist")
        elif code == "RequestTimeTooSkewed":
            problem, transient = f"this machine's clock is too far from the server's ({code}); set it with NTP", True
        elif code in _UNKNOWN_KEYS:
            problem = f"access was denied ({code}); check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        elif status in (401, 403) or code == "AccessDenied":
            problem = (
                f"access was denied ({code}); check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY "
                f"and that the bucket's policy allows {permission}"
            )
        else:
            problem = f"the server answered {status} {code}"
        return ErrorResponse(f"cannot {verb} in {self._api.url}: {problem}", transient, self._api.url, status, code)

    def explain(self, error: Exception) -> StorageError:
        """The `StorageError` for a failure in which the server gave no response."""
        text = " ".join(_SIGNED_QUERY.sub("", str(error)).split())[:300] or type(error).__name__
        if isinstance(error, s3_session.CredentialsFailure):
            return self._failure(f"cannot get credentials: {text}", transient=True)
        if isinstance(error, boto_errors.NoCredentialsError | boto_errors.PartialCredentialsError):
            if ROOTS_VARIABLE in os.environ:
                return self._failure(_NOT_SERVED, transient=False)
            # A node's credential service may still be starting, but an incomplete pair of keys is permanent.
            transient = isinstance(error, boto_errors.NoCredentialsError)
            return self._failure("no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", transient=transient)
        if isinstance(error, boto_errors.ParamValidationError | boto_errors.ProfileNotFound | ValueError):
            return self._failure(f"{text}; check the address and AWS_*", transient=False)
        if isinstance(error, boto_errors.ReadTimeoutError):
            self._timeouts += 1
        return self._failure(f"{text}; check AWS_ENDPOINT_URL and the network", transient=True)

    def _failure(self, problem: str, *, transient: bool) -> StorageError:
        url = self._api.url
        return StorageError(f"cannot {_OPERATIONS[self._operation][0]} in {url}: {problem}", transient, url)


class Api:
    """Requests to one bucket. Keys here include the storage's prefix. Every failure is a `StorageError`."""

    def __init__(self, url: str, bucket: str, session: Callable[[], s3_session.Session] | None = None) -> None:
        self.url, self.bucket = url, bucket
        self.session = session or s3_session.current
        self.needs_md5 = False
        """Whether the bucket has refused a body without Content-MD5, as one with Object Lock does."""

    def connect(self) -> None:
        try:
            self.session().client(CONNECT_S, READ_S)
        except Exception as error:
            raise Request(self, "get_object").explain(error) from None

    def call(self, operation: str, **arguments: Any) -> Any:
        return transfers.retrying(Request(self, operation, **arguments).send)

    def pages(self, operation: str, **arguments: Any) -> Iterator[Any]:
        markers: dict[str, Any] = {}
        while True:
            yield (page := self.call(operation, **arguments, **markers))
            if not page.get("IsTruncated"):
                return
            before = markers
            markers = {name: page[f"Next{name}"] for name in _NEXT_PAGE[operation] if page.get(f"Next{name}")}
            if not markers or markers == before:
                raise StorageError(f"cannot list in {self.url}: the server cut a listing short, and gave no next page")

    def head(self, key: str) -> Any:
        request = Request(self, "head_object", Key=key)

        def once() -> Any:
            try:
                return request.send()
            except ErrorResponse as response:
                if response.status not in (400, 401, 403):
                    raise
            # The answer to HEAD has no body, so only a GET tells an expired token or a wrong clock from a denial.
            try:
                Request(self, "get_object", Key=key, Range="bytes=0-0").send()["Body"].close()
            except ErrorResponse as response:
                if response.status != 416:
                    raise
            return request.send()

        return transfers.retrying(once)


def _renewable(session: s3_session.Session, client: Any) -> bool:
    """Whether keys that the server rejects are worth a retry: they are temporary, or their source has newer ones."""
    with contextlib.suppress(Exception):
        used = s3_session.keys_of(client)
        session.renew(client)
        return bool(used.token or s3_session.keys_of(session.client(CONNECT_S, READ_S)) != used)
    return True  # No keys can be loaded at the moment, perhaps because their file is being rewritten.
