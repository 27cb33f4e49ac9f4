"""What storage does not keep of a folder, and scripts resume by: files' times, links and empty folders."""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from fleet.store import documents
from fleet.system import files

DETAILS_FILE = ".fleet-folder.json"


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
