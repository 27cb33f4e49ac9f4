"""Carrying a framework's best model from one attempt to the next.

Lightning and Transformers remember it by a local path, which another node does not have. So each checkpoint holds a
copy, and a resumed attempt puts that where the framework looks.
"""

from collections.abc import Callable
from pathlib import Path

from fleet.system import clones, files
from fleet.train import functions

FOLDER = "fleet_best"


def copy(source: Path, target: Path) -> None:
    """A file or a folder. Each file appears whole, since ranks on a shared file system may write it together."""
    for original, duplicate in _pairs(source, target):
        duplicate.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(duplicate) as temporary:
            clones.copy(original, temporary)


def put_back(source: Path, target: Path, barrier: Callable[[], object]) -> None:
    """Every rank must call it. Ranks take turns, so that a folder which they share is written only once."""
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
