"""Brings the checkpoint that an attempt resumes from to its node, or as much of it as the node's ranks need.

Most checkpoints are fetched whole before the ranks start. A state that `save_state` has sharded is not, since each node
needs only a small part of it. The node fetches what its ranks are likely to need, and they ask for the rest.

A memory snapshot is read in the same way, from this node's memory and from its peers'.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from fleet.model import layout, limits, rank_files
from fleet.store.checkpoints import restoring
from fleet.store.objects.folder import Folder
from fleet.store.objects.storage import open_storage
from workers.attempt.context import AttemptContext
from workers.errors import NodeError
from workers.memory_snapshots.source import SnapshotSource

_RANKS_FILE = re.compile(r"__(\d+)_\d+\.distcp|rank(\d+)\.pt")
_NEARLY_ALL = 0.8
"""A rank that needs this share of a state holds a replica of it, so its node fetches everything."""
_IN_PLACE_FROM_BYTES = 256 * limits.MIB


class ResumePoint:
    """The methods block."""

    def __init__(self, ctx: AttemptContext, path: str, target: Path) -> None:
        self._ctx, self._path, self._target = ctx, path, target
        self._restore: restoring.Restore | None = None
        self._deferred: list[str] = []
        self.snapshot = SnapshotSource(ctx) if ctx.plan.snapshot else None
        self.metrics: dict[str, Any] = {}

    @property
    def is_partial(self) -> bool:
        return bool(self._deferred)

    def fetch(self, *, whole: bool) -> None:
        """Fetch what the ranks need before they start. `whole` is for ranks that read the folder for themselves."""
        ctx = self._ctx
        self._restore = restore = self._begin()
        if restore is None:
            return
        self.metrics, names = restore.metrics, restore.names_for(ctx.ranks)
        self._deferred, own = ([], []) if whole else self._divide(restore)
        self._fetch_files(sorted(set(names) - set(self._deferred)))
        restore.fetch_spans({name: [(0, restore.sizes[name])] for name in own if restore.is_in_place(name)})
        self._fetch_files([name for name in own if not restore.is_in_place(name)])
        restore.fetch_metadata()

    def fetch_spans(self, wanted: dict[str, list[restoring.Span]]) -> dict[str, str]:
        """A file with no spans is wanted whole, in the checkpoint's folder."""
        assert self._restore
        known = {name: spans for name, spans in wanted.items() if name in self._restore.sizes}
        self._fetch_files([name for name, spans in known.items() if not spans])
        paths = self._restore.fetch_spans({name: spans for name, spans in known.items() if spans})
        return {name: str(paths.get(name, self._target / name)) for name in wanted}

    def fetch_rest(self) -> None:
        self._fetch_files(self._deferred)

    def _begin(self) -> restoring.Restore | None:
        if source := self.snapshot:
            self._target.mkdir(parents=True, exist_ok=True)
            return restoring.Restore(self._path, source, source.manifest(), self._target, None, source.in_place)
        # A storage folder is as fast as the cache, and reading it also verifies the checkpoint.
        cached = None if isinstance(open_storage(self._path), Folder) else self._take_from_cache
        committed = self._ctx.plan.attempt.resume_from is not None
        return restoring.begin(self._path, self._target, committed=committed, cached=cached)

    def _take_from_cache(self, sha256: str, target: Path) -> bool:
        node = self._ctx.node
        return node.cache.get(sha256, target) or node.shared_memory.copy_out(sha256, target, node.settings.cache_bytes)

    def _divide(self, restore: restoring.Restore) -> tuple[list[str], list[str]]:
        """Return the files that can wait, and those of them which hold this node's shards."""
        ctx, sizes = self._ctx, restore.sizes
        writers = {name: int(found[1] or found[2]) for name in sizes if (found := _RANKS_FILE.fullmatch(name))}
        total = sum(sizes[name] for name in writers)
        in_place = any(map(restore.is_in_place, writers)) and total >= _IN_PLACE_FROM_BYTES
        is_state = layout.STATE_INDEX in sizes and all(rank_files.owner(name) is None for name in sizes)
        if not (is_state and (in_place or len(ctx.nodes) > 1)):
            return [], []
        restore.fetch([layout.STATE_INDEX])
        index = json.loads((self._target / layout.STATE_INDEX).read_bytes())
        if index.get("rank_bytes", total) < _NEARLY_ALL * total:
            # Shards follow one another in the order of the ranks, at any world size.
            old, new = index["world_size"], ctx.world_size
            near = {each for rank in ctx.trainers for each in range(rank * old // new, -(-(rank + 1) * old // new))}
            return list(writers), [name for name, rank in writers.items() if rank in near]
        return (list(writers), list(writers)) if in_place else ([], [])

    def _fetch_files(self, names: list[str]) -> None:
        assert self._restore
        node, needed = self._ctx.node, self._restore.missing_bytes(names)
        node.cache.trim(needed)
        if needed > (free := shutil.disk_usage(self._target).free):
            raise NodeError(
                f"its disk has no room for {limits.size(needed)} of the checkpoint, with {limits.size(free)} free in "
                f"{node.folder}"
            )
        self._restore.fetch(names)
