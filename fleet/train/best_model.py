"""Carrying a framework's best model from one attempt to the next.

Lightning and Transformers remember their best model by a local path, which another node does not have. So each
checkpoint holds a copy of that model, and a resumed attempt puts the copy where the framework looks for it.
"""

from collections.abc import Callable
from pathlib import Path

from fleet.system import files
from fleet.train import functions

FOLDER = "fleet_best"


def copy(source: Path, target: Path) -> None:
    """Copy a file or a folder. Each file appears atomically, since ranks on a shared file system may all write it."""
    for original, duplicate in _pairs(source, target):
        duplicate.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(duplicate) as temporary:
            files.clone(original, temporary)


def put_back(source: Path, target: Path, barrier: Callable[[], object]) -> None:
    """Restore the best model. Every rank must call this. Ranks take turns, so a shared folder is written only once."""
    context = functions.get_context()
    if context.get_world_rank() == 0:
        copy(source, target)
    for has_turn in (context.get_local_rank() == 0, True):
        barrier()
        if has_turn and not all(duplicate.is_file() for _, duplicate in _pairs(source, target)):
            copy(source, target)


def _pairs(source: Path, target: Path) -> list[tuple[Path, Path]]:
    if not source.is_dir():
        return [(source, target)]
    return [(source / name, target / name) for name in files.walk(source, follow_links=True)]
