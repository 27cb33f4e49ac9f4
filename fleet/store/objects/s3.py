"""Object storage on S3, or any server that speaks its protocol."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from fleet.model.errors import MissingObjectError, SpecError, StorageError
from fleet.store.objects import s3_downloads, s3_session, s3_uploads, transfers
from fleet.store.objects.listing import PROBE, Leftover, Stat
from fleet.store.objects.s3_requests import Api, ErrorResponse, Request
from fleet.system import files

T = TypeVar("T")


def _checked(kind: type[T]) -> type[T]:
    """Have every public method turn a malformed reply, such as a proxy's own error page, into a `StorageError`."""

    def checked(bucket: "Bucket", method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        try:
            return method(bucket, *arguments, **options)
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            message = f"{bucket.url} did not answer as S3 does ({error!r}); check AWS_ENDPOINT_URL"
            raise StorageError(message, transient=True) from error

    for name, method in list(vars(kind).items()):
        if not name.startswith("_"):
            setattr(kind, name, functools.partialmethod(checked, method))
    return kind


def _stat(item: Any) -> Stat:
    return Stat(item["Size"], item["LastModified"].timestamp(), item["ETag"].strip('"'))


@_checked
class Bucket:
    def __init__(self, url: str, session: Callable[[], s3_session.Session] | None = None) -> None:
        self.url = url
        name, _, prefix = url.removeprefix("s3://").partition("/")
        if not name:
            raise SpecError(f"storage {url} names no bucket; write s3://bucket/prefix")
        self._api, self._prefix = Api(url, name, session), prefix.strip("/")

    def put(self, key: str, data: bytes) -> None:
        s3_uploads.upload(self._api, self._key(key), len(data), lambda size, start: data[start : start + size])

    def put_all(self, objects: Mapping[str, bytes]) -> None:
        transfers.in_parallel(lambda key: self.put(key, objects[key]), objects, threads=32)

    def get(self, key: str) -> bytes:
        return s3_downloads.read(self._api, self._key(key))

    def get_range(self, key: str, start: int, etag: str, buffer: memoryview) -> bool:
        """Fill the buffer from the version with this ETag. Returns False if the object has been replaced."""
        return s3_downloads.read_range(self._api, self._key(key), start, etag, buffer)

    def describe(self, key: str) -> tuple[int, str]:
        """An object's size and ETag."""
        reply = self._api.head(self._key(key))
        return reply["ContentLength"], reply["ETag"].strip('"')

    def describe_folder(self, folder: str) -> dict[str, Stat]:
        return {name: _stat(item) for name, item in self._files(folder)}

    def stat(self, key: str) -> Stat:
        # HEAD rounds times to a second, and some servers' listings do not.
        item = next(self._objects(self._key(key)), None)
        if item is None or item["Key"] != self._key(key):
            raise MissingObjectError(f"{self.url}/{key} does not exist")
        return _stat(item)

    def sha256(self, key: str) -> str:
        return s3_downloads.sha256(self._api, self._key(key))

    def connect(self) -> None:
        """Build the client now, so that threads about to start do not wait for it."""
        self._api.connect()

    def put_file(self, key: str, source: Path) -> None:
        with source.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            s3_uploads.upload(self._api, self._key(key), size, functools.partial(files.read_at, file))

    def get_file(self, key: str, target: Path) -> None:
        with (
            files.naming_errors(target),
            files.replacing(target) as temporary,
            temporary.open("r+b", buffering=0) as file,
        ):
            file.truncate(s3_downloads.download(self._api, self._key(key), functools.partial(files.write_at, file)))

    def read_span(self, key: str, span: range, size: int, write: Callable[[bytes, int], object]) -> bool:
        return s3_downloads.read_span(self._api, self._key(key), span, size, write)

    def copy(self, source: str, target: str) -> None:
        s3_uploads.copy(self._api, self._key(source), self._key(target))

    def copy_from(self, other: "Bucket", source: str, target: str) -> None:
        """Copy an object of another prefix or bucket. A process reaches all buckets at one server."""
        s3_uploads.copy(self._api, other._key(source), self._key(target), other._api)

    def exists(self, key: str) -> bool:
        try:
            self._api.head(self._key(key))
        except MissingObjectError:
            return False
        return True

    def keys(self, folder: str) -> list[str]:
        return sorted(name for name, _ in self._files(folder))

    def keys_after(self, folder: str, after: str, count: int) -> list[str]:
        start = {"StartAfter": self._folder(folder) + after} if after else {}
        found = self._files(folder, MaxKeys=min(count, 1000), **start)
        return sorted(name for name, _ in itertools.islice(found, count))

    def children(self, folder: str) -> list[str]:
        prefix, names = self._folder(folder), []
        for page in self._api.pages("list_objects_v2", Prefix=prefix, Delimiter="/"):
            names += [item["Key"] for item in page.get("Contents", [])]
            names += [item["Prefix"] for item in page.get("CommonPrefixes", [])]
        return sorted({name.removeprefix(prefix).rstrip("/") for name in names if name != prefix})

    def delete(self, key: str) -> None:
        self._api.call("delete_object", Key=self._key(key))

    def delete_folder(self, folder: str) -> None:
        prefix = self._folder(folder)
        keys = [item["Key"] for item in self._objects(prefix)]
        for start in range(0, len(keys), 1000):
            self._delete_all(keys[start : start + 1000])
        for upload in self._multiparts(prefix):
            s3_uploads.abort(self._api, upload["Key"], upload["UploadId"])

    def probes(self) -> list[Leftover]:
        return [
            Leftover("probe", key, item["Size"], item["LastModified"].timestamp(), functools.partial(self.delete, key))
            for item in self._objects(self._key(".probe-"))
            if PROBE.fullmatch(key := item["Key"].removeprefix(self._folder("")))
        ]

    def uploads(self, folder: str) -> list[Leftover]:
        found = []
        for upload in self._multiparts(self._folder(folder)):
            try:
                pages = self._api.pages("list_parts", Key=upload["Key"], UploadId=upload["UploadId"])
                parts = [part for page in pages for part in page.get("Parts", [])]
            except ErrorResponse as response:
                if response.code == "NoSuchUpload":
                    continue
                raise
            # Some servers do not say when an upload began. An upload with no time at all may be new, so it is skipped.
            if times := list(filter(None, [upload.get("Initiated"), *(part["LastModified"] for part in parts)])):
                key, size = upload["Key"].removeprefix(self._folder("")), sum(part["Size"] for part in parts)
                abort = functools.partial(s3_uploads.abort, self._api, upload["Key"], upload["UploadId"])
                found.append(Leftover("upload", key, size, max(times).timestamp(), abort))
        return found

    def check_permissions(self) -> None:
        # Under blobs/, `fleet gc` finds the upload if this process dies.
        api, key = self._api, self._key(f"blobs/.probe-{os.urandom(8).hex()}")
        api.call("list_objects_v2", Prefix=key)
        api.call("list_multipart_uploads", Prefix=key)
        with contextlib.suppress(MissingObjectError):
            api.head(key)
        upload_id = api.call("create_multipart_upload", Key=key)["UploadId"]
        try:
            api.call("list_parts", Key=key, UploadId=upload_id)
        finally:
            s3_uploads.abort(api, key, upload_id)

    def _delete_all(self, keys: list[str]) -> None:
        request = Request(self._api, "delete_objects")

        def once() -> None:
            reply = request.send(Delete={"Objects": [{"Key": key} for key in keys]})
            failures = [each for each in reply.get("Errors", []) if each["Code"] != "NoSuchKey"]
            if len(failures) < len(keys):
                transfers.record_resume_point()
                transfers.record_bytes(len(keys) - len(failures))
            keys[:] = [each["Key"] for each in failures]
            if failures:
                errors = {each["Key"]: request.error_for(200, each["Code"]) for each in failures}
                key = min(errors, key=lambda key: errors[key].transient)
                raise StorageError(f"{errors[key]} (for {key})", errors[key].transient, self.url)

        transfers.retrying(once)

    def _multiparts(self, prefix: str) -> list[Any]:
        pages = list(self._api.pages("list_multipart_uploads", Prefix=prefix))
        if prefix and pages[0]["ResponseMetadata"]["HTTPHeaders"].get("server") == "MinIO":
            pages = list(self._api.pages("list_multipart_uploads"))  # MinIO treats a prefix as one exact key.
        return [upload for page in pages for upload in page.get("Uploads", []) if upload["Key"].startswith(prefix)]

    def _objects(self, prefix: str, **options: object) -> Iterator[Any]:
        for page in self._api.pages("list_objects_v2", Prefix=prefix, **options):
            yield from page.get("Contents", [])

    def _files(self, folder: str, **options: object) -> Iterator[tuple[str, Any]]:
        """Each object under `folder` with its name there, except the markers that some tools store for folders."""
        prefix = self._folder(folder)
        for item in self._objects(prefix, **options):
            if not item["Key"].endswith("/"):
                yield item["Key"].removeprefix(prefix), item

    def _key(self, key: str) -> str:
        return "/".join(filter(None, (self._prefix, key)))

    def _folder(self, folder: str) -> str:
        return f"{self._key(folder)}/".lstrip("/")
