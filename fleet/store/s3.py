"""Object storage on S3, or any server that speaks its protocol."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import boto3
import botocore.exceptions as boto_errors
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config

from fleet.model import limits
from fleet.model.errors import MissingObjectError, SpecError, StorageError
from fleet.store.storage import PROBE, Stat, Stray
from fleet.system import files

# The CRT client ignores a custom endpoint. Parts are streamed from disk, so memory does not grow with size.
_TRANSFER = TransferConfig(
    preferred_transfer_client="classic",
    multipart_threshold=16 * limits.MIB,
    multipart_chunksize=16 * limits.MIB,
)
_COPY = TransferConfig(
    preferred_transfer_client="classic", multipart_threshold=256 * limits.MIB, multipart_chunksize=128 * limits.MIB
)
_CONFIG = Config(
    connect_timeout=3,
    read_timeout=30,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=64,
    # Servers differ over checksum headers; manifests carry our own hashes.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)


@functools.cache
def _client(_pid: int, _environment: tuple[tuple[str, str], ...]) -> Any:
    """Building a client takes 100 ms, so all prefixes share one until the process or its AWS settings change."""
    return boto3.session.Session().client("s3", config=_CONFIG)


class Bucket:
    def __init__(self, url: str) -> None:
        self.url = url
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = prefix.strip("/")
        if not self._bucket:
            raise SpecError(f"storage {url} names no bucket; write s3://bucket/prefix")

    def put(self, key: str, data: bytes) -> None:
        with self._request("write", key) as s3:
            s3.put_object(Bucket=self._bucket, Key=self._key(key), Body=data)

    def put_all(self, objects: Mapping[str, bytes]) -> None:
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(self.put, objects, objects.values()))

    def get(self, key: str) -> bytes:
        with self._request("read", key) as s3:
            return bytes(s3.get_object(Bucket=self._bucket, Key=self._key(key))["Body"].read())

    def get_range(self, key: str, start: int, stop: int, etag: str) -> bytes | None:
        """Those bytes of the version with this ETag, or None if the object has been replaced."""
        with self._request("read", key) as s3:
            try:
                reply = s3.get_object(Bucket=self._bucket, Key=self._key(key), Range=f"bytes={start}-{stop - 1}")
            except boto_errors.ClientError as error:
                if error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") == 416:
                    return None
                raise
            # Servers differ over If-Match, and all of them say which version they sent.
            with contextlib.closing(reply["Body"]) as body:
                return bytes(body.read()) if reply["ETag"].strip('"') == etag else None

    def describe(self, key: str) -> tuple[int, str]:
        """An object's size and ETag."""
        with self._request("read", key) as s3:
            reply = s3.head_object(Bucket=self._bucket, Key=self._key(key))
        return reply["ContentLength"], reply["ETag"].strip('"')

    def describe_folder(self, folder: str) -> dict[str, Stat]:
        prefix = self._folder(folder)
        with self._request("list", folder) as s3:
            return {
                item["Key"].removeprefix(prefix): Stat(
                    item["Size"], item["LastModified"].timestamp(), item["ETag"].strip('"')
                )
                for page in s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
                for item in page.get("Contents", [])
                if not item["Key"].endswith("/")
            }

    def connect(self) -> None:
        """Build the client now, so that threads about to start do not each build one."""
        with self._request("read", ""):
            pass

    def put_file(self, key: str, source: Path) -> None:
        with self._request("write", key) as s3:
            if source.stat().st_size < _TRANSFER.multipart_threshold:
                with source.open("rb") as body:
                    s3.put_object(Bucket=self._bucket, Key=self._key(key), Body=body)
            else:
                s3.upload_file(str(source), self._bucket, self._key(key), Config=_TRANSFER)

    def get_file(self, key: str, target: Path) -> None:
        with self._request("read", key) as s3, files.replacing(target) as temporary:
            s3.download_file(self._bucket, self._key(key), str(temporary), Config=_TRANSFER)

    def copy(self, source: str, target: str) -> None:
        with self._request("read", source) as s3:
            s3.copy({"Bucket": self._bucket, "Key": self._key(source)}, self._bucket, self._key(target), Config=_COPY)

    def exists(self, key: str) -> bool:
        try:
            with self._request("read", key) as s3:
                s3.head_object(Bucket=self._bucket, Key=self._key(key))
        except MissingObjectError:
            return False
        return True

    def keys(self, folder: str) -> list[str]:
        return [name for name in self._list(folder) if name and not name.endswith("/")]

    def keys_after(self, folder: str, after: str, count: int) -> list[str]:
        prefix, names = self._folder(folder), list[str]()
        start = {"StartAfter": prefix + after} if after else {}
        with self._request("list", folder) as s3:
            for page in s3.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=prefix, PaginationConfig={"PageSize": min(count, 1000)}, **start
            ):
                names += [item["Key"] for item in page.get("Contents", []) if not item["Key"].endswith("/")]
                if len(names) >= count:
                    break
        return sorted(name.removeprefix(prefix) for name in names)[:count]

    def children(self, folder: str) -> list[str]:
        return sorted({name.rstrip("/") for name in self._list(folder, Delimiter="/") if name})

    def delete(self, key: str) -> None:
        with self._request("delete", key) as s3:
            s3.delete_object(Bucket=self._bucket, Key=self._key(key))

    def delete_folder(self, folder: str) -> None:
        prefix = self._folder(folder)
        doomed = [{"Key": prefix + name} for name in self._list(folder)]
        with self._request("delete", folder) as s3:
            for start in range(0, len(doomed), 1000):
                reply = s3.delete_objects(Bucket=self._bucket, Delete={"Objects": doomed[start : start + 1000]})
                for failure in reply.get("Errors", []):
                    raise StorageError(f"cannot delete s3://{self._bucket}/{failure['Key']}: {failure['Code']}")
        for which, _ in self._multiparts(folder):
            self._abort(which)

    def probes(self) -> list[Stray]:
        with self._request("list", "") as s3:
            items = s3.list_objects_v2(Bucket=self._bucket, Prefix=self._key(".probe-")).get("Contents", [])
        return [
            Stray("probe", key, item["Size"], item["LastModified"].timestamp(), functools.partial(self.delete, key))
            for item in items
            if PROBE.fullmatch(key := item["Key"].removeprefix(self._folder("")))
        ]

    def uploads(self, folder: str) -> list[Stray]:
        found = []
        for which, began in self._multiparts(folder):
            with self._request("list", folder) as s3, contextlib.suppress(s3.exceptions.NoSuchUpload):
                parts = list(s3.get_paginator("list_parts").paginate(**which).search("Parts || `[]`"))
                # Some servers do not say when an upload began. One with no time at all may have just done so.
                if times := list(filter(None, [began, *(part["LastModified"] for part in parts)])):
                    key, size = which["Key"].removeprefix(self._folder("")), sum(part["Size"] for part in parts)
                    abort = functools.partial(self._abort, which)
                    found.append(Stray("upload", key, size, max(times).timestamp(), abort))
        return found

    def _multiparts(self, folder: str) -> list[tuple[dict[str, str], Any]]:
        """The arguments that name each, and when it began."""
        with self._request("list", folder) as s3:
            pages = s3.get_paginator("list_multipart_uploads").paginate(
                Bucket=self._bucket, Prefix=self._folder(folder)
            )
            return [
                ({"Bucket": self._bucket, "Key": each["Key"], "UploadId": each["UploadId"]}, each.get("Initiated"))
                for page in pages
                for each in page.get("Uploads", [])
            ]

    def _abort(self, which: dict[str, str]) -> None:
        with self._request("delete", which["Key"]) as s3, contextlib.suppress(s3.exceptions.NoSuchUpload):
            s3.abort_multipart_upload(**which)

    def _list(self, folder: str, **options: str) -> list[str]:
        prefix, names = self._folder(folder), []
        with self._request("list", folder) as s3:
            for page in s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix, **options):
                names += [item["Key"] for item in page.get("Contents", [])]
                names += [item["Prefix"] for item in page.get("CommonPrefixes", [])]
        return sorted(name.removeprefix(prefix) for name in names)

    def _key(self, key: str) -> str:
        return "/".join(filter(None, (self._prefix, key)))

    def _folder(self, folder: str) -> str:
        return f"{self._key(folder)}/".lstrip("/")

    @contextlib.contextmanager
    def _request(self, verb: str, key: str) -> Iterator[Any]:
        try:
            settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
            yield _client(os.getpid(), settings)
        except (Boto3Error, boto_errors.BotoCoreError, boto_errors.ClientError, OSError, ValueError) as error:
            raise self._explain(verb, key, error) from None

    def _explain(self, verb: str, key: str, error: BaseException) -> StorageError:
        if isinstance(error, Boto3Error) and error.__context__:
            error = error.__context__
        failed = f"cannot {verb} in {self.url}"
        if isinstance(error, boto_errors.ClientError):
            code = error.response.get("Error", {}).get("Code", "")
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if code == "NoSuchBucket":
                return StorageError(f"{failed}: the bucket does not exist; create it, or correct the address")
            if status == 404 and verb == "read":
                return MissingObjectError(f"{self.url}/{key} does not exist")
            if status in (401, 403):
                return StorageError(
                    f"{failed}: access was denied ({code}); check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY "
                    "and the bucket's policy"
                )
            passing = status >= 500 or status in (408, 429) or code in ("RequestTimeout", "NoSuchUpload")
            return StorageError(f"{failed}: the server answered {status} {code}", transient=passing)
        if isinstance(error, boto_errors.NoCredentialsError | boto_errors.PartialCredentialsError):
            return StorageError(f"{failed}: no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        if isinstance(error, boto_errors.ParamValidationError | boto_errors.ProfileNotFound | ValueError):
            return StorageError(f"{failed}: {' '.join(str(error).split())[:200]}; check the address and AWS_*")
        if isinstance(error, OSError) and error.errno:
            return StorageError(f"{failed}: {error}", transient=not isinstance(error, FileNotFoundError))
        return StorageError(f"{failed}: {error}; check AWS_ENDPOINT_URL and the network", transient=True)
