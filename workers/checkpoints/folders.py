"""Lists a folder's files, with the sizes, times and links that show when they change."""

import contextlib
import os
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from fleet.store.checkpoints.folder_details import Details

_REBUILT = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


class Entry(NamedTuple):
    """A regular file or, with a `link`, a symbolic link."""

    size: int
    modified_ns: int
    changed_ns: int = 0
    identity: str = ""
    """The file's device and inode."""
    link: str | None = None

    @classmethod
    def of(cls, status: os.stat_result, link: str | None = None) -> Self:
        size = status.st_size if link is None else 0
        return cls(size, status.st_mtime_ns, status.st_ctime_ns, f"{status.st_dev}:{status.st_ino}", link)

    def has_contents_of(self, other: "Entry | None") -> bool:
        """A new name or a change of mode alters `changed_ns`, and nothing that a reader would see."""
        return other is not None and self._replace(changed_ns=0) == other._replace(changed_ns=0)


Entries = dict[str, Entry]


@dataclass
class Listing:
    entries: Entries = field(default_factory=dict)
    folders: dict[str, int] = field(default_factory=dict)
    """The modification time of each subfolder."""
    skipped: list[str] = field(default_factory=list)
    plain: bool = True
    """The folder holds only regular files and folders."""


def scan(folder: Path, skip: Callable[[str], bool] = lambda name: False) -> Listing:
    """List a folder recursively, leaving out Python's bytecode and the subfolders that `skip` selects."""
    found, ahead = Listing(), [""]
    for above in ahead:
        try:
            names = sorted(os.listdir(f"{folder}/{above}"))
        except OSError:
            names, found.plain = [], False
        for name in (above + name for name in names if name != "__pycache__"):
            with contextlib.suppress(OSError):  # The file has just been removed.
                status = os.lstat(f"{folder}/{name}")
                if stat.S_ISREG(status.st_mode):
                    found.entries[name] = Entry.of(status)
                elif not stat.S_ISDIR(status.st_mode):
                    found.plain = False
                    if stat.S_ISLNK(status.st_mode):
                        found.entries[name] = Entry.of(status, _target(folder, name))
                elif skip(name):
                    found.skipped.append(name)
                else:
                    found.folders[name] = status.st_mtime_ns
                    ahead.append(f"{name}/")
    return found


def follow(link: Path) -> Entry | None:
    """Return the regular file that a link leads to, if there is one."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((status := link.stat()).st_mode):
            return Entry.of(status)
    return None


def changed(entries: Entries, before: Entries) -> Entries:
    """Return the entries that are new or different."""
    return {name: entry for name, entry in entries.items() if entry != before.get(name)}


def total_size(entries: Entries) -> int:
    """A file with several names counts once."""
    return sum({entry.identity: entry.size for entry in entries.values()}.values())


def is_rebuilt(folder: Path) -> bool:
    """Whether the folder is an environment or a cache, which its tool would create again."""
    return folder.name in (".cache", "node_modules") or any(os.path.exists(f"{folder}/{sign}") for sign in _REBUILT)


def leads_outside(name: str, target: str) -> bool:
    return os.path.normpath(os.path.join(os.path.dirname(name), target)).split("/")[0] in ("", "..")


def describe(entries: Mapping[str, Entry], details: Details) -> list[str]:
    """Add the entries' times and links to `details`. Returns one name to store for each distinct file."""
    stored: dict[str, str] = {}
    for name, entry in entries.items():
        details.times[name] = entry.modified_ns
        if entry.link is not None:
            details.links[name] = entry.link
        elif (first := stored.setdefault(entry.identity, name)) != name:
            details.add_hard_link(name, first)
    return list(stored.values())


def _target(folder: Path, name: str) -> str:
    """Read a link. A target inside the folder is made relative, since the folder will be restored elsewhere."""
    target = (folder / name).readlink()
    for root in (folder, folder.resolve()):
        if target.is_relative_to(root):
            return os.path.relpath(target, (root / name).parent)
    return str(target)
