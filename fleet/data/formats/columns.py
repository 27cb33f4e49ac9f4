"""What the formats' blocks have in common."""

import hashlib
import re
from collections.abc import Collection, Sequence
from urllib.parse import unquote

import pyarrow as pa

from fleet.data.formats.files import File
from fleet.model.errors import DataError

PATH = "path"
_PARTITION = re.compile(r"([^=]+)=(.*)")

Constants = tuple[tuple[str, pa.Scalar], ...]
"""Columns that have one value in all of a file's rows."""


def pick(names: Sequence[str] | None, available: Sequence[str], where: str) -> list[str]:
    if names is None:
        return list(available)
    if unknown := set(names).difference(available):
        raise DataError(f"{where} has no column {min(unknown)!r}; its columns are {list(available)}")
    return list(names)


def check_unique(names: Sequence[str], where: str, fix: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise DataError(f"{where}: two columns are named {name!r}; {fix}")
        seen.add(name)


def check_path_is_free(names: Collection[str], where: str) -> None:
    if PATH in names:
        raise DataError(f"{where} already has a column {PATH!r}; rename it, or leave out include_paths")


def partitions(found: Sequence[tuple[File, str]], stored: Collection[str]) -> dict[str, Constants]:
    """By URL, the columns that each file's `key=value` folders give it, other than those stored in the files."""
    folders = {file.url: _partition_folders(file.url, root) for file, root in found}
    columns = {}
    for name in dict.fromkeys(name for own in folders.values() for name in own):
        texts = [None if own.get(name) == "__HIVE_DEFAULT_PARTITION__" else own.get(name) for own in folders.values()]
        whole = all(text is None or re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in texts)
        if name not in stored:
            columns[name] = pa.array(texts, pa.string()).cast(pa.int64() if whole else pa.string())
    return {url: tuple((name, values[at]) for name, values in columns.items()) for at, url in enumerate(folders)}


def _partition_folders(url: str, root: str) -> dict[str, str]:
    """Those under `root`, and those that end it. One further up says nothing about the data."""
    folders, first = url.split("/")[:-1], len(root.split("/"))
    while first and _PARTITION.fullmatch(folders[first - 1]):
        first -= 1
    return {unquote(match[1]): unquote(match[2]) for match in map(_PARTITION.fullmatch, folders[first:]) if match}


def fingerprint(*facts: object) -> str:
    """The facts must have a repr that is the same in every process."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
