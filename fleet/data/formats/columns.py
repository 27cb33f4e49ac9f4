"""Checking column names, and the columns that come from a file's path."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from urllib.parse import unquote

import pyarrow as pa

from fleet.data.formats.files import File
from fleet.model.errors import DataError

PATH = "path"
_PARTITION = re.compile(r"([^=]+)=(.*)")


def select(names: Sequence[str] | None, available: Sequence[str], url: str) -> list[str]:
    """The requested names, which must all be available, or else all available names."""
    if unknown := set(names or ()).difference(available):
        raise DataError(f"{url} has no column {min(unknown)!r}; its columns are {list(available)}")
    return list(available if names is None else names)


def check_unique(names: Iterable[str], where: str, advice: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{where}: two columns are named {repeated[0]!r}; {advice}")


def check_path_is_free(names: Collection[str], url: str) -> None:
    if PATH in names:
        raise DataError(f"{url} already has a column {PATH!r}; rename it, or leave out include_paths")


def partition_values(roots: Mapping[File, str], stored: Collection[str]) -> dict[File, dict[str, pa.Scalar]]:
    """The columns that each file gets from its `key=value` folders, other than the `stored` ones.

    Arrow's own partitioning would read `zip=01` as 1.
    """
    folders = [_partition_folders(file.url, root) for file, root in roots.items()]
    columns = {}
    for name in dict.fromkeys(name for own in folders for name in own if name not in stored):
        texts = [None if own.get(name) == "__HIVE_DEFAULT_PARTITION__" else own.get(name) for own in folders]
        integers = all(text is None or re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in texts)
        columns[name] = pa.array(texts, pa.string()).cast(pa.int64() if integers else pa.string())
    return {file: {name: values[at] for name, values in columns.items()} for at, file in enumerate(roots)}


def _partition_folders(url: str, root: str) -> dict[str, str]:
    """The `key=value` folders under `root` or at its end. One that is further up says nothing about the data."""
    folders, first = url.split("/")[:-1], len(root.split("/"))
    while first and _PARTITION.fullmatch(folders[first - 1]):
        first -= 1
    return {unquote(match[1]): unquote(match[2]) for match in map(_PARTITION.fullmatch, folders[first:]) if match}
