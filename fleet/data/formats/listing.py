"""Expanding the files, folders and globs that a user gave into a list of files, in a fixed order."""

import contextlib
import fnmatch
import glob
import itertools
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fleet.data.blocks import Paths
from fleet.data.formats import compression
from fleet.data.formats.files import File, is_remote, local_errors, local_file, request
from fleet.data.formats.table_logs import committed_files
from fleet.model.errors import DataError, MissingObjectError
from fleet.system.settings import absolute

if TYPE_CHECKING:
    from fleet.store.objects.s3 import Bucket

Extensions = str | Sequence[str] | None

# A leading underscore alone is not enough: cameras write _DSC0001.JPG.
_NOT_DATA = re.compile(
    r"\..*|~\$.*|.*\.crc|.*_\$folder\$|thumbs\.db|desktop\.ini|__macosx|__pycache__|_temporary|_delta_log|_logs"
    r"|_(success|(common_|spark_)?metadata)(\..*)?|_(started|committed)_.*|dataset_infos?\.json",
    re.IGNORECASE | re.DOTALL,
)
_DEAD_LINK = -1
"""The size given to a link whose target is missing."""
_WILDCARD = re.compile(r"[*?\[]")
_PART = r"part(-[mr])?-\d+[\w-]*(\.c\d{3})?|\d{6}_\d+(_copy_\d+)*|\d{8}_\d{6}_\d{5}_[\w-]+"
_TABLE = rf"(.*\.(csv|tsv|psv|dat|jsonl?|ndjson|parquet|pq|arrow|feather|orc|avro|xlsx?|zip)|{_PART})(\.\w+)?"


@dataclass(frozen=True)
class FileFormat:
    """Which files in a folder belong to a format."""

    name: str
    extensions: tuple[str, ...]
    bare_names: str = rf"({_PART})(\.({'|'.join(compression.EXTENSIONS)}))?"
    """Names that need no extension: those that Spark, Hive and Athena write."""
    similar_names: str = _TABLE
    """Names that look like data, and so are not skipped in silence."""
    compressed: bool = True
    """Whether a name may end in a compressor's extension too."""


def find(paths: Paths, file_format: FileFormat, extensions: Extensions) -> list[tuple[File, str]]:
    """Return each file, with the folder in which the search for it began."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    try:
        texts = [os.fspath(path) for path in given]
    except TypeError:
        raise DataError(f"paths should be a path or a list of paths, not {paths!r:.100}") from None
    if not texts or not all(texts):
        raise DataError("a path is empty or none was given; name a file, a folder or a glob")
    if isinstance(extensions, str):
        extensions = [extensions]
    return [found for text in texts for found in _find(absolute(text), file_format, extensions)]


def _find(url: str, file_format: FileFormat, extensions: Sequence[str] | None) -> list[tuple[File, str]]:
    if not (is_remote(url) or os.path.isabs(url)):
        raise DataError(f"cannot read {url}: a path should be local, or s3://bucket/prefix")
    root, pattern, files = _search_s3(url) if is_remote(url) else _search_local(url)
    if [file.url for file in files] == [url] and not pattern:
        return [(files[0], root)]
    endings = [each.lower().lstrip("*.") for each in (file_format.extensions if extensions is None else extensions)]
    compressions = ["", *(f".{each}" for each in compression.EXTENSIONS)] if file_format.compressed else [""]
    suffixes = tuple(f".{ending}{each}" for ending in endings for each in compressions)

    def wanted(name: str) -> bool:
        if name.lower().endswith(suffixes):
            return True
        named_by_glob = pattern and re.search(r"\.\w+$", pattern[-1]) and fnmatch.fnmatchcase(name, pattern[-1])
        return extensions is None and bool(named_by_glob or re.fullmatch(file_format.bare_names, name.lower()))

    kept: list[File] = []
    skipped: list[str] = []
    urls = {file.url for file in files}
    for file in sorted(files, key=lambda file: file.url):
        parts = file.url.removeprefix(root).split("/")
        if any(_NOT_DATA.fullmatch(part) for part in parts if part not in pattern):
            continue
        if file.size == _DEAD_LINK and (wanted(parts[-1]) or "." not in parts[-1]):
            raise DataError(f"{file.url} is a link to {os.readlink(file.url)}, which is missing; repair or remove it")
        stem, extension = os.path.splitext(file.url)
        unpacked_too = extension.lower() in compressions[1:] and stem in urls and wanted(os.path.basename(stem))
        if wanted(parts[-1]) and not unpacked_too:
            kept.append(file)
        else:
            skipped.append(file.url)
    advice = "name them outright or pass file_extensions=[...]"
    if not kept:
        others = f"; to read others, such as {skipped[0]}, {advice}" if skipped else "; check the path"
        raise DataError(f"found no {file_format.name} files ({', '.join('.' + e for e in endings)}) in {url}{others}")
    if not (kept := committed_files(root, kept, parquet="parquet" in file_format.extensions)):
        raise DataError(f"Spark has committed none of the files in {url}; wait for its first batch")
    similar = [name for name in skipped if re.fullmatch(file_format.similar_names, os.path.basename(name), re.I)]
    if similar and extensions is None:
        message = f"skipped {len(similar)} file(s) that are not named as {file_format.name} or are there unpacked too"
        warnings.warn(f"{message}, such as {similar[0]}; to read them, {advice}", stacklevel=2)
    return [(file, root) for file in kept]


def _search_local(path: str) -> tuple[str, list[str], list[File]]:
    """Return the folder in which the search begins, the parts of the glob below it, and the files that match."""
    if os.path.isfile(path):
        return os.path.dirname(path), [], [local_file(path)]
    if os.path.isdir(path):
        return path, [], list(_walk(path, ()))
    root = path
    while not os.path.exists(root):
        root = os.path.dirname(root)
    if root == path:
        raise DataError(f"{path} is a pipe or a device, which cannot be read twice; save its contents to a file")
    pattern = os.path.relpath(path, root)
    if not _WILDCARD.search(pattern):
        raise DataError(f"{path} does not exist; check the path")
    files: set[File] = set()
    for name in glob.glob(pattern, root_dir=root, recursive=True):
        match = os.path.normpath(os.path.join(root, name))
        files.update(_walk(match, ()) if os.path.isdir(match) else [local_file(match)])
    return root, pattern.split("/"), list(files)


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[File]:
    """Links are followed, as datasets are often assembled from them, but not in circles."""
    real = os.path.realpath(folder)
    if real in above:
        return
    with local_errors(folder):
        entries = [entry for entry in os.scandir(folder) if not _NOT_DATA.fullmatch(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, (*above, real))
        elif entry.is_file():
            yield local_file(entry.path)
        elif not os.path.exists(entry.path):
            yield File(entry.path, _DEAD_LINK, "")


def _search_s3(url: str) -> tuple[str, list[str], list[File]]:
    if details := request(url, _describe):
        return url.rpartition("/")[0], [], [File(url, *details)]
    parts = url.split("/")
    fixed = 3 + len(list(itertools.takewhile(lambda part: not _WILDCARD.search(part), parts[3:])))
    # The longest prefix that exists is literal, whatever characters it holds.
    for length in range(len(parts), fixed - 1, -1):
        root, pattern = "/".join(parts[:length]), parts[length:]
        if objects := request(root, lambda bucket, key: bucket.describe_folder(key)):
            names = [name for name in objects if _matches(name.split("/"), pattern)]
            return root, pattern, [File(f"{root}/{name}", objects[name].size, objects[name].etag) for name in names]
    return url, [], []


def _describe(bucket: "Bucket", key: str) -> tuple[int, str] | None:
    with contextlib.suppress(MissingObjectError):
        # Some servers answer for a folder as if it were an empty object.
        if key and ((details := bucket.describe(key))[0] or not bucket.children(key)):
            return details
    return None


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Whether the pattern matches this path or a folder above it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts)))
    return bool(parts) and fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
