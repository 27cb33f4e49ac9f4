"""Combines several nodes' folders into one snapshot: which node stores each file, and under what name."""

import contextlib
import json
import os
import shutil
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

from fleet.model import limits, rank_files
from fleet.store.checkpoints.folder_details import Details
from fleet.system import files
from workers.checkpoints import file_kinds, file_use, folders
from workers.checkpoints.folders import Entries, Entry

_SIDE_FILE_TRIES = 20


@dataclass
class NodeFiles:
    """The files that one node has for a snapshot."""

    rank: int
    """The node's lowest rank."""
    written: Entries = field(default_factory=dict)
    """The files that this node's ranks have written."""
    restored: Entries = field(default_factory=dict)
    """Restored files that are unchanged. Every node has them, so only node 0 lists them."""
    deleted: list[str] = field(default_factory=list)
    folders: dict[str, int] = field(default_factory=dict)
    requires: list[str] = field(default_factory=list)
    """Shards that the node's new files refer to, and that some node must therefore have."""
    deleted_saves: list[str] = field(default_factory=list)
    """On node 0, the folders of older saves that its ranks have deleted."""

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def parse(cls, text: str) -> Self:
        part = cls(**json.loads(text))
        part.written = {name: Entry(*entry) for name, entry in part.written.items()}
        part.restored = {name: Entry(*entry) for name, entry in part.restored.items()}
        return part


class SnapshotLayout:
    """Assigns the files to nodes. Every node computes this from the same lists, and so gets the same answer."""

    def __init__(self, node_files: dict[int, NodeFiles]) -> None:
        node_files = _without_deleted_saves(node_files)
        writers = Counter(name for part in node_files.values() for name in part.written)
        gone = {name for part in node_files.values() for name in part.deleted} | writers.keys()
        self.duplicated = {name for name, count in writers.items() if count > 1}
        self.details = Details()
        self.stored: dict[int, dict[str, str]] = {}
        """For each node, the name in the snapshot of each file that it stores."""
        self.names: set[str] = set()
        for node_rank, part in sorted(node_files.items()):
            entries = {name: entry for name, entry in part.restored.items() if name not in gone} | part.written
            sources, placed = {}, {}
            for name, entry in entries.items():
                target = rank_files.own_path(part.rank, name) if name in self.names else name
                if target == name or entry.link is None:
                    sources[target] = name
                    # A copy that turns out to equal another node's is dropped, so no other name may depend on it.
                    placed[target] = entry._replace(identity=target) if name in self.duplicated else entry
            targets = folders.describe(placed, self.details)
            self.stored[node_rank] = {sources[target]: self.details.name_in_storage(target) for target in targets}
            if node_rank:
                self.details.writers |= dict.fromkeys(entries.keys() - self.names, node_rank)
            self.names |= entries.keys()
            times = self.details.times
            times |= {name: max(time_ns, times.get(name, 0)) for name, time_ns in part.folders.items()}
        self.details.folders = sorted({name for part in node_files.values() for name in part.folders} - gone)
        self.absent = sorted({name for part in node_files.values() for name in part.requires} - self.names)


def _without_deleted_saves(node_files: dict[int, NodeFiles]) -> dict[int, NodeFiles]:
    """Rank 0 deletes an old save for all ranks, as if they shared a disk. Other nodes' disks still have their parts."""
    if not (lead := node_files.get(0)) or not lead.deleted_saves:
        return node_files
    kept = {0: lead}
    for node_rank in node_files.keys() - {0}:
        part = node_files[node_rank]
        # A node that writes the same state files as node 0 has whole saves of its own, and chooses which to keep.
        twins = filter(file_kinds.is_state, part.written.keys() & lead.written.keys())
        own = {file_kinds.name_pattern(str(above)) for name in twins for above in Path(name).parents}
        deleted = {Path(name) for name in lead.deleted_saves if file_kinds.name_pattern(name) not in own}
        gone = {name for name in (*part.written, *part.folders) if deleted & {Path(name), *Path(name).parents}}
        kept[node_rank] = replace(
            part,
            written={name: entry for name, entry in part.written.items() if name not in gone},
            folders={name: time_ns for name, time_ns in part.folders.items() if name not in gone},
        )
    return kept


def copy(
    folder: Path, staged: Path, names: dict[str, str], fixed: Entries, unread: set[str], linked: dict[str, Path]
) -> bool:
    """Copy the files to `staged`. Returns False if a file in `fixed` changed meanwhile. Others may change.

    Files in `unread` keep their access times. Files in `linked` become hard links to the given paths.
    """
    staged.mkdir()
    for name, target in names.items():
        (staged / target).parent.mkdir(parents=True, exist_ok=True)
        try:
            if name in linked:
                files.link_or_copy(os.path.realpath(linked[name]), staged / target)
            elif name not in fixed and name not in unread:
                _copy_side_file(folder / name, staged / target)
            else:
                (_copy_keeping_access_time if name in unread else files.clone)(folder / name, staged / target)
                if name in fixed and Entry.of((folder / name).stat()) != fixed[name]:
                    return False
        except FileNotFoundError:
            if name in fixed:
                return False
    return True


def _copy_keeping_access_time(source: Path, target: Path) -> None:
    with open(os.open(source, os.O_RDONLY | file_use.NO_ACCESS_TIME), "rb") as original, open(target, "wb") as copied:
        shutil.copyfileobj(original, copied, limits.MIB)


def _copy_side_file(source: Path, target: Path) -> None:
    """Copy a file that may be changing. Retry if it was caught empty or half-written, but not if it only grew."""
    for _ in range(_SIDE_FILE_TRIES):
        before = source.stat()
        files.clone(source, target)
        with contextlib.suppress(FileNotFoundError):
            if 0 < before.st_size <= target.stat().st_size <= source.stat().st_size:
                return
