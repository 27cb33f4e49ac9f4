"""What a folder holds, with what storage does not keep and scripts resume by: times, links and empty folders."""

import contextlib
import json
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from fleet.store import documents
from fleet.system import files

DETAILS_FILE = ".fleet-folder.json"


@dataclass
class Survey:
    marks: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Each regular file's size and time."""
    plain: bool = True
    """There is nothing but those and folders."""


def survey(folder: Path) -> Survey:
    """Without Python's bytecode, which is nobody's output."""
    found, ahead = Survey(), [""]
    for above in ahead:
        try:
            with os.scandir(f"{folder}/{above}") as listing:
                entries = [(entry.name, entry.stat(follow_symlinks=False)) for entry in listing]
        except OSError:
            entries, found.plain = [], False
        for name, status in entries:
            if stat.S_ISREG(status.st_mode):
                found.marks[above + name] = status.st_size, status.st_mtime_ns
            elif not stat.S_ISDIR(status.st_mode):
                found.plain = False
            elif name != "__pycache__":
                ahead.append(f"{above}{name}/")
    return found


def links(folder: Path) -> dict[str, str]:
    """Each link and its target. One into the folder is made relative, since the folder will be elsewhere."""
    found = {}
    for parent, folders, names in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *names)):
            with contextlib.suppress(OSError):
                target = path.readlink()
                inside = target.is_relative_to(folder)
                found[path.relative_to(folder).as_posix()] = os.path.relpath(target, parent) if inside else str(target)
    return found


def describe(folder: Path, names: Iterable[str]) -> bytes:
    """With the times of those files, and of every folder."""
    folders = [os.path.relpath(parent, folder) for parent, _, _ in os.walk(folder)][1:]
    times = {name: (folder / name).stat().st_mtime_ns for name in (*names, *folders)}
    return json.dumps({"version": 1, "folders": folders, "links": links(folder), "times": times}).encode()


def apply(folder: Path, description: bytes) -> None:
    details = documents.parse(description, "the description of a saved folder")
    for name in details["folders"]:
        with contextlib.suppress(FileExistsError, NotADirectoryError):
            files.inside(folder, name).mkdir(parents=True, exist_ok=True)
    for name, target in details["links"].items():
        with contextlib.suppress(OSError):  # A later attempt has put a folder in its place.
            files.inside(folder, name).unlink(missing_ok=True)
            files.inside(folder, name).symlink_to(target)
    for name, time_ns in details["times"].items():
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.utime(files.inside(folder, name), ns=(time_ns, time_ns))
