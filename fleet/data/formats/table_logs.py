"""Folders with a transaction log, in which some data files are uncommitted, deleted or replaced."""

import glob
import json
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import unquote

from fleet.data.formats.files import File, is_remote, local_file, request, thread_pool
from fleet.model.errors import DataError, StorageError

if TYPE_CHECKING:
    from fleet.store.objects.s3 import Bucket

_SPARK_LOG = "_spark_metadata"
_TABLE_LOGS = {"_delta_log": ("Delta Lake", ""), ".hoodie": ("Hudi", ""), "metadata": ("Iceberg", ".metadata.json")}
"""For each log's folder, the table format, and how the name of some file in that folder ends."""


def committed_files(root: str, files: Sequence[File], *, parquet: bool) -> list[File]:
    """Leave out what Spark's streaming writer has not committed, and refuse a table whose log Fleet does not read.

    `files` were found under `root`, which may be a table, one of its partitions or a folder of tables.
    """
    folders = {os.path.dirname(file.url) for file in files if parquet or "/part-" in file.url}
    tables = {re.sub(r"(/[^/]+=[^/]*)+$", "", folder) for folder in folders}
    if parquet:
        tables |= {root, *(re.sub(r"(?<!/)/data$", "", table) for table in tables)}  # Iceberg keeps files in data/.
    logs = [(table, log) for table in sorted(tables) for log in [_SPARK_LOG, *(_TABLE_LOGS if parquet else ())]]
    with thread_pool(root) as pool:
        for (table, log), entries in zip(logs, pool.map(_list, map("/".join, logs)), strict=True):
            if log != _SPARK_LOG and any(entry.url.endswith(_TABLE_LOGS[log][1]) for entry in entries):
                raise DataError(
                    f"{table} is a table of {_TABLE_LOGS[log][0]}, so its files may hold rows that were deleted or "
                    "replaced; export it as plain Parquet, or pass the list of its current files"
                )
            if log == _SPARK_LOG and entries:
                names = _committed_by_spark(entries)
                files = [f for f in files if not f.url.startswith(f"{table}/") or os.path.basename(f.url) in names]
    return list(files)


def _committed_by_spark(entries: list[File]) -> set[str]:
    """The files' names. The log has an entry for each batch, and a compact one also lists all earlier batches."""
    batches = {int(match[1]): each for each in entries if (match := re.search(r"/(\d+)(\.compact)?$", each.url))}
    first = max((number for number, each in batches.items() if each.url.endswith(".compact")), default=0)
    names: set[str] = set()
    for number in range(first, max(batches, default=-1) + 1):
        try:
            records = map(json.loads, batches[number].read(0, batches[number].size, scanning=True).splitlines()[1:])
            names.update(unquote(os.path.basename(each["path"])) for each in records if each["action"] == "add")
        except (KeyError, TypeError, ValueError):
            raise DataError(
                f"{os.path.dirname(entries[0].url)}: Spark's record of batch {number} is missing or damaged, so the "
                "committed files are unknown; copy the folder again, or pass the list of its files"
            ) from None
    return names


def _list(folder: str) -> list[File]:
    """The folder's files, or none if listing is forbidden, as it may be above the folder that the user named."""

    def list_objects(bucket: "Bucket", key: str) -> list[File]:
        try:
            objects = bucket.describe_folder(key)
        except StorageError as error:
            if error.transient:
                raise
            return []
        return [File(f"{folder}/{name}", each.size, each.etag) for name, each in objects.items()]

    if is_remote(folder):
        return request(folder, list_objects)
    return [local_file(path) for path in glob.glob(f"{glob.escape(folder)}/*") if os.path.exists(path)]
