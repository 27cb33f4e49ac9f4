"""Putting a rank's share of a checkpoint where its worker can take it over."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fleet.model import limits
from fleet.system import files
from fleet.train.link import Link


@dataclass(frozen=True)
class Draft:
    """Files that are yet to be written, about `size` bytes of them."""

    size: int
    write: Callable[[Path], None]
    disjoint: bool = False
    """No other rank writes a file of the same name."""


def copy_of(source: Path, *, may_be_empty: bool) -> Draft:
    """A copy, so that the caller may change its own files as soon as the report returns."""
    names = []
    for name in files.walk(source, follow_links=True, strict=True):
        names.append(name)
        if len(names) > limits.CHECKPOINT_FILES:
            raise ValueError(f"{source} has over {limits.CHECKPOINT_FILES} files; is it the right folder?")
    if not (names or may_be_empty):
        raise ValueError(f"the checkpoint at {source} has no files")

    def write(target: Path) -> None:
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, target / name)

    return Draft(sum((source / name).stat().st_size for name in names), write)


def stage(link: Link, draft: Draft) -> Path:
    """Wait for room on the node, then write the draft. The room is the worker's to free once it has the folder."""
    link.ask("reserve", size=draft.size)
    staged = link.folder / f"staged-{os.urandom(6).hex()}"
    try:
        staged.mkdir()
        draft.write(staged)
    except BaseException as error:
        disk_full = _found_no_room(error, link.folder)
        shutil.rmtree(staged, ignore_errors=True)
        link.tell("release", size=draft.size, disk_full=disk_full)
        raise
    return staged


def _found_no_room(error: BaseException, folder: Path) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    with contextlib.suppress(OSError):  # torch's writers wrap the error, or leave it out.
        return not isinstance(error, KeyboardInterrupt | SystemExit) and shutil.disk_usage(folder).free < limits.MIB
    return False


def check_name(name: str | None) -> None:
    if name is not None and not (
        name.isprintable() and 0 < len(name.encode()) < 200 and "/" not in name and name[0] != "."
    ):
        raise ValueError(f"checkpoint_dir_name must be one folder's name, not starting with a dot (got {name!r})")
