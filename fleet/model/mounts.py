"""A job's mounts, and the folders from which a node's operator allows them."""

import itertools
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass

MOST_MOUNTS = 64
_MODES = ("ro", "rw")


@dataclass(frozen=True, order=True)
class Mount:
    source: str
    """An absolute path on the nodes."""
    target: str
    """Where the job sees it. A relative path is within the working folder."""
    read_only: bool = False

    @classmethod
    def parse(cls, text: str) -> "Mount":
        """Read HOST_PATH:PATH, which :ro or :rw may follow. Raises ValueError for anything else."""
        parts = text.split(":")
        read_only = len(parts) == 3 and parts[-1] in _MODES and parts.pop() == "ro"
        if len(parts) != 2 or not all(parts) or not text.isprintable():
            raise ValueError("should be HOST_PATH:PATH or HOST_PATH:PATH:ro, such as /datasets/imagenet:data:ro")
        source, target = parts
        if target in _MODES:
            raise ValueError(f"{text} has no PATH; write {source}:{source}:{target}")
        if not source.startswith("/"):
            raise ValueError(f"{source} should be an absolute path on the nodes")
        if ".." in f"{source}/{target}".split("/") or target.startswith("~"):
            raise ValueError(f"{text} should have neither .. nor ~ in its paths")
        if _normal(target) in (".", "/"):
            raise ValueError(f"{text} would hide all of the job's files; choose a PATH such as data or /data")
        return cls(_normal(source), _normal(target), read_only)

    def __str__(self) -> str:
        return f"{self.source}:{self.target}" + (":ro" if self.read_only else "")

    @property
    def in_working_folder(self) -> bool:
        return not self.target.startswith("/")

    @property
    def changes_nothing(self) -> bool:
        """Whether a job without an image sees the same anyway."""
        return self.source == self.target and not self.read_only


def parse_mounts(entries: Iterable[str]) -> list[Mount]:
    mounts = list(map(Mount.parse, entries))
    for first, second in itertools.permutations(mounts, 2):
        if is_within(first.target, second.target):
            raise ValueError(f"{second.target} and {first.target} overlap; give each mount a PATH of its own")
    return mounts


def parse_roots(text: str) -> dict[str, bool]:
    """Read an operator's list, such as `/datasets:ro,/scratch`. Returns whether each folder may be written."""
    roots = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        path, _, mode = entry.partition(":")
        if not path.startswith("/") or ".." in path.split("/") or mode not in ("", *_MODES):
            raise ValueError(f"should be absolute paths with commas between, each with :ro or without (got {entry!r})")
        roots[_normal(path)] = mode != "ro"
    return roots


def why_refused(roots: dict[str, bool], source: str, *, read_only: bool) -> str | None:
    """Words that follow a node's name, if it does not allow the mount. The innermost root decides."""
    root = max((root for root in roots if is_within(source, root)), key=len, default=None)
    if root is None:
        return f"does not allow mounts of {source} (see FLEET_ALLOWED_MOUNTS)"
    return None if read_only or roots[root] else f"allows only read-only mounts of {source} (add :ro)"


def is_within(path: str, folder: str) -> bool:
    """Whether the path is the folder, or is below it. Both must be normal."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _normal(path: str) -> str:
    return posixpath.normpath(path).replace("//", "/")
