"""Staging a rank's checkpoint files in a local folder, from which its worker uploads them."""

import contextlib
import errno
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fleet.model import limits, rank_files
from fleet.store.checkpoints import folder_details
from fleet.train import shared_buffers
from fleet.train.link import Link


@dataclass(frozen=True)
class Draft:
    """A checkpoint that has not been written yet: its approximate size, and a function that writes it."""

    size: int
    write: Callable[[Path], None]
    disjoint: bool = False
    """No other rank writes a file of the same name."""
    source: Path | None = None
    """The folder that it is a copy of."""
    staged: Path | None = None
    """Set if it has been staged already."""


def copy_of(source: Path, *, may_be_empty: bool, link: Link | None = None) -> Draft:
    """A draft that copies `source`, so that the caller may change its files once `report` returns.

    A file that links give several names is copied once. Its other names become links to that copy. With a
    `link`, large files are copied into the worker's shared memory.
    """
    found = dict(itertools.islice(_walk(source, "", ()), limits.CHECKPOINT_FILES + 1))
    if len(found) > limits.CHECKPOINT_FILES:
        raise ValueError(f"{source} has over {limits.CHECKPOINT_FILES} files; is it the right folder?")
    check_file_names(source, found)
    if not (found or may_be_empty):
        raise ValueError(f"the checkpoint at {source} has no files")
    real, firsts, copied = source.resolve(), dict[object, str](), dict[str, str]()
    for name in sorted(found, key=lambda name: (source / name).resolve() != real / name):  # A file's own name is first.
        identity = name if rank_files.is_common(name) else (found[name].st_dev, found[name].st_ino)
        copied[name] = firsts.setdefault(identity, name)

    def write(target: Path) -> None:
        for name, first in copied.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            if name == first:
                _copy(source / name, target / name, link)
            else:
                (target / name).symlink_to(os.path.relpath(target / first, (target / name).parent))

    return Draft(sum(found[name].st_size for name in firsts.values()), write, source=real)


def _copy(source: Path, target: Path, link: Link | None) -> None:
    if not (link and (mapping := shared_buffers.borrow(link, target, source.stat().st_size))):
        shutil.copyfile(source, target)
        return
    with source.open("rb") as file:
        if file.readinto(mapping.memory) != len(mapping.memory) or file.read(1):
            raise ValueError(f"{source} changed while it was being reported; finish writing it first")


def _walk(source: Path, above: str, ancestors: tuple[Path, ...]) -> Iterator[tuple[str, os.stat_result]]:
    """Every regular file, through links too."""
    ancestors = (*ancestors, (source / above).resolve())
    for name in (above + name for name in sorted(os.listdir(source / above))):
        path = source / name
        if path.is_symlink() and not path.exists():
            raise ValueError(f"{path} is a link to {path.readlink()}, which does not exist; remove the link")
        if path.is_file():
            yield name, path.stat()
        elif path.is_dir():
            if any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors):
                raise ValueError(f"{path} is a link to a folder that holds it, so it has no end; remove the link")
            yield from _walk(source, f"{name}/", ancestors)


def stage(link: Link, draft: Draft, *, replaces: bool, snapshot: bool = False) -> Path:
    """Wait for room on the node, then write the draft. The worker frees the room after the upload.

    If the draft `replaces` the rank's latest checkpoint, the worker may first delete its copy of that one.
    """
    link.ask("reserve", size=draft.size, replaces=replaces, snapshot=snapshot)
    staged = link.folder / f"staged-{os.urandom(6).hex()}"
    try:
        staged.mkdir()
        draft.write(staged)
    except BaseException as error:
        discard(link, draft, staged, disk_full=_found_no_room(error, link.folder))
        raise
    return staged


def discard(link: Link, draft: Draft, staged: Path, *, disk_full: bool = False) -> None:
    shutil.rmtree(staged, ignore_errors=True)
    link.tell("release", size=draft.size, disk_full=disk_full, staged=str(staged))


def _found_no_room(error: BaseException, folder: Path) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    with contextlib.suppress(OSError):  # torch's writers wrap the error, or leave it out.
        return not isinstance(error, KeyboardInterrupt | SystemExit) and shutil.disk_usage(folder).free < limits.MIB
    return False


def check_file_names(source: Path, names: Iterable[str]) -> None:
    """Neither a manifest nor a key in S3 can hold a name that is not text."""
    if odd := next((name for name in names if not folder_details.is_text(name)), None):
        raise ValueError(f"the name of {os.fsencode(source / odd)!r} is not in UTF-8; rename the file")


def check_name(name: str | None) -> None:
    if name is not None and not (
        name.isprintable() and 0 < len(name.encode()) < 200 and "/" not in name and name[0] != "."
    ):
        raise ValueError(f"checkpoint_dir_name must be one folder's name, not starting with a dot (got {name!r})")
