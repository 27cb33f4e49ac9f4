"""A checkpoint's folder as one rank sees it: with its own files in place of other ranks' files of the same names."""

import os
import shutil
from pathlib import Path

from fleet.model import rank_files
from fleet.system import files


def is_needed(folder: str | Path) -> bool:
    return os.path.isdir(os.path.join(folder, rank_files.FOLDER))


def current_rank() -> int:
    """Outside a job, a checkpoint reads as it does on rank 0."""
    return int(os.environ.get("RANK", 0)) if "FLEET_RANK_SOCKET" in os.environ else 0


def promote(folder: Path, rank: int) -> None:
    """Turn a copy of a checkpoint into the rank's view of it."""
    for name, source in _own_files(folder, rank).items():
        source.replace(folder / name)
    shutil.rmtree(folder / rank_files.FOLDER, ignore_errors=True)


def link(folder: Path, rank: int, target: Path) -> None:
    """Fill `target` with the rank's view of `folder`, without copying anything."""
    names = files.walk(folder, follow_links=True, strict=True)
    common = {name: folder / name for name in names if rank_files.owner(name) is None}
    for name, source in (common | _own_files(folder, rank)).items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if not files.link(source, target / name):
            (target / name).symlink_to(source)


def _own_files(folder: Path, rank: int) -> dict[str, Path]:
    own = folder / rank_files.own_path(rank, "")
    return {name: own / name for name in files.walk(own, strict=True)}
