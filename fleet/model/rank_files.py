"""How a checkpoint holds files to which several ranks gave one name and different contents.

The lowest rank's file has the name itself, so that any tool finds a whole checkpoint. A rank whose file differs from
that one has its own under `.fleet-ranks/RANK/`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fleet.model import layout
from fleet.model.checkpoints import Contents, File, Part

FOLDER = ".fleet-ranks"
_ABSENT_NAMED = 8


def own_path(rank: int, path: str) -> str:
    return f"{FOLDER}/{rank}/{path}"


def owner(path: str) -> int | None:
    """The rank that alone is given the file at `path`, or None if it is for all ranks."""
    parts = path.split("/", 2)
    return int(parts[1]) if len(parts) == 3 and parts[0] == FOLDER and parts[1].isdecimal() else None


def is_common(path: str) -> bool:
    """Fleet's own records describe the whole checkpoint, so every rank must be given the same ones."""
    return path == layout.METADATA_FILE or path.startswith(".fleet-")


def union(parts: Sequence[Part]) -> tuple[list[File], Contents]:
    """The files of these parts, which are in order of rank, and a summary of their names."""
    files: dict[str, File] = {}
    for part in parts:
        for file in part.files or []:
            own = own_path(part.rank, file.path)
            files.pop(own, None)  # A lower rank has copied it from an earlier checkpoint.
            if files.setdefault(file.path, file).sha256 != file.sha256 and not is_common(file.path):
                files[own] = replace(file, path=own)
    absent = sorted({name for part in parts for name in part.requires} - files.keys())
    return list(files.values()), Contents(tuple(absent[:_ABSENT_NAMED]), len(absent), any_owned(files))


def any_owned(paths: Iterable[str]) -> bool:
    return any(owner(path) is not None for path in paths)


def lowest_owners(names: Mapping[int, Sequence[str]]) -> dict[str, int] | None:
    """The lowest rank for each name that several ranks have. None if one rank's file is another's folder."""
    lowest: dict[str, int] = {}
    shared: dict[str, int] = {}
    for rank in sorted(names):
        for name in names[rank]:
            if lowest.setdefault(name, rank) != rank:
                shared[name] = lowest[name]
    folders = {name.rpartition("/")[0] for name in lowest}
    while folders := folders - {""}:
        if not folders.isdisjoint(lowest):
            return None
        folders = {name.rpartition("/")[0] for name in folders}
    return shared


def keeps_name(rank: int, path: str, owners: Mapping[str, int]) -> bool:
    """Whether this rank's file is sure to be the one at `path`. The commit itself writes under `FOLDER`."""
    return owners.get(path, rank) == rank and path.partition("/")[0] != FOLDER
