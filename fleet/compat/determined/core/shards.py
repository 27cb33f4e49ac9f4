"""Dividing a sharded checkpoint's files among the ranks that hand them over, and merging their metadata."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fleet.compat.determined.core.distributed import DistributedContext
from fleet.system import files

Selector = Callable[[str], bool] | None


def listing(folder: Path | None, selector: Selector) -> list[str]:
    names = files.walk(folder, follow_links=True, strict=True) if folder else ()
    return [name for name in names if selector is None or selector(name)]


def own_files(peers: DistributedContext, folder: Path | None, selector: Selector) -> list[str]:
    """The files that this rank is to hand over. A file that several ranks see goes to the lowest of them."""
    peers.gather(None)  # Every rank has finished writing.
    seen = {name: _identity(folder / name) for name in listing(folder, selector)} if folder else {}
    # A node's ranks compare first, since each may see every file of a checkpoint that has thousands.
    own = peers.broadcast_local(_first_of_each(peers.gather_local(seen)))[peers.local_rank]
    return list(peers.broadcast(_first_of_each(peers.gather({name: seen[name] for name in own})))[peers.rank])


def merge_metadata(ranks: list[Mapping[str, Any]], above: str = "") -> dict[str, Any]:
    merged = {}
    for key in dict.fromkeys(key for metadata in ranks for key in metadata):
        first, *others = values = [metadata[key] for metadata in ranks if key in metadata]
        if all(isinstance(value, Mapping) for value in values):
            merged[key] = merge_metadata(values, f"{above}{key}.")
        elif any(other != first for other in others):
            raise RuntimeError(f"the ranks' metadata for this checkpoint differ in {above}{key}: {values!r:.200}")
        else:
            merged[key] = first
    return merged


def _identity(path: Path) -> tuple[int, ...]:
    """Without the device, whose number for a shared file system differs between nodes."""
    stat = os.stat(path)
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _first_of_each(listings: list[dict[str, tuple[int, ...]]] | None) -> list[list[str]]:
    first: dict[object, int] = {}
    return [
        [name for name, identity in seen.items() if first.setdefault((name, identity), rank) == rank]
        for rank, seen in enumerate(listings or ())
    ]
