"""What a writer that died can leave in storage: probes, and uploads that were never finished."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fleet.store.storage import Folder, Storage
from fleet.system import files

_PROBE = re.compile(r"\.probe-[0-9a-f]{16}")


@dataclass(frozen=True)
class Stray:
    kind: Literal["probe", "upload"]
    key: str
    size: int
    modified: float
    delete: Callable[[], None]


def probes(storage: Storage) -> list[Stray]:
    if isinstance(storage, Folder):
        return _files(storage, "probe", [name for name in storage.children("") if _PROBE.fullmatch(name)])
    bucket: Any = storage
    with bucket._request("list", "") as s3:
        items = s3.list_objects_v2(Bucket=bucket._bucket, Prefix=bucket._key(".probe-")).get("Contents", [])
    return [
        Stray("probe", key, item["Size"], item["LastModified"].timestamp(), functools.partial(storage.delete, key))
        for item in items
        if _PROBE.fullmatch(key := item["Key"].removeprefix(bucket._folder("")))
    ]


def uploads(storage: Storage, folder: str) -> list[Stray]:
    """Those under `folder`: in a bucket, multipart uploads; on a disk, files that never got their names."""
    if isinstance(storage, Folder):
        names = files.walk(Path(storage.url, folder))
        partial = [name for name in names if name.rpartition("/")[2].startswith(files.PARTIAL)]
        return _files(storage, "upload", [f"{folder}/{name}" for name in partial])
    bucket: Any = storage
    found = []
    with bucket._request("list", folder) as s3:
        listing = s3.get_paginator("list_multipart_uploads")
        for upload in listing.paginate(Bucket=bucket._bucket, Prefix=bucket._folder(folder)).search("Uploads || `[]`"):
            which = {"Bucket": bucket._bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
            with contextlib.suppress(s3.exceptions.NoSuchUpload):
                parts = list(s3.get_paginator("list_parts").paginate(**which).search("Parts || `[]`"))
                # Some servers do not say when an upload began. One with no time at all may have just done so.
                if times := list(filter(None, [upload.get("Initiated"), *(part["LastModified"] for part in parts)])):
                    key, size = upload["Key"].removeprefix(bucket._folder("")), sum(part["Size"] for part in parts)
                    found.append(
                        Stray("upload", key, size, max(times).timestamp(), functools.partial(_abort, bucket, which))
                    )
    return found


def _abort(bucket: Any, which: dict[str, str]) -> None:
    with bucket._request("delete", which["Key"]) as s3, contextlib.suppress(s3.exceptions.NoSuchUpload):
        s3.abort_multipart_upload(**which)


def _files(storage: Storage, kind: Literal["probe", "upload"], keys: list[str]) -> list[Stray]:
    found = []
    for key in keys:
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(Path(storage.url, key))
            found.append(Stray(kind, key, status.st_size, status.st_mtime, functools.partial(storage.delete, key)))
    return found
