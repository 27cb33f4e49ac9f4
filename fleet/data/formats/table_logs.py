"""Refusing Delta Lake, Hudi and Iceberg tables, whose folders keep the Parquet files of deleted and replaced rows."""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fleet.data.formats.files import File, ask, is_remote, threads
from fleet.model.errors import DataError, StorageError

if TYPE_CHECKING:
    from fleet.store.objects.s3 import Bucket

_LOGS = {"_delta_log": ("Delta Lake", ""), ".hoodie": ("Hudi", ""), "metadata": ("Iceberg", ".metadata.json")}
"""For each log's folder, the format and how the name of some file in it ends."""


def refuse_tables(root: str, files: Sequence[File]) -> None:
    """`files` were found under `root`, which may be a table, one of its partitions or a folder of tables."""
    folders = {root, *(os.path.dirname(file.url) for file in files)}
    tops = {re.sub(r"(/[^/]+=[^/]*)+$", "", folder) for folder in folders}
    tops |= {root, *(re.sub(r"(?<!/)/data$", "", top) for top in tops)}  # Iceberg keeps its files in data/.
    logs = [(top, log) for top in sorted(tops) for log in _LOGS]
    with threads(root) as pool:
        for (top, log), names in zip(logs, pool.map(_names, map("/".join, logs)), strict=True):
            kind, ending = _LOGS[log]
            if any(name.endswith(ending) for name in names):
                raise DataError(
                    f"{top} is a table of {kind}, so its files may hold rows that were deleted or replaced; export it "
                    "as plain Parquet, or pass the list of its current files"
                )


def _names(folder: str) -> list[str]:
    """Empty where listing is forbidden, as it may be above the folder that the user named."""
    if is_remote(folder):
        return ask(folder, _keys, scanning=True)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return os.listdir(folder)
    return []


def _keys(bucket: "Bucket", folder: str) -> list[str]:
    try:
        return list(bucket.describe_folder(folder))
    except StorageError as error:
        if error.transient:
            raise
        return []
