"""How a checkpoint holds files to which several ranks gave one name and different contents.

The lowest rank's file has the name itself, so that any tool finds a whole checkpoint. A rank whose file differs from
that one has its own under `.fleet-ranks/RANK/`.
"""

from fleet.model import layout

FOLDER = ".fleet-ranks"


def own_path(rank: int, path: str) -> str:
    return f"{FOLDER}/{rank}/{path}"


def owner(path: str) -> int | None:
    """The rank that alone is given the file at `path`, or None if it is for all ranks."""
    parts = path.split("/", 2)
    return int(parts[1]) if len(parts) == 3 and parts[0] == FOLDER and parts[1].isdecimal() else None


def is_common(path: str) -> bool:
    """Fleet's own records describe the whole checkpoint, so every rank must be given the same ones."""
    return path == layout.METADATA_FILE or path.startswith(".fleet-")
