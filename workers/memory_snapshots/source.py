"""Presents a memory snapshot as a committed checkpoint in storage, so that a `Restore` can read it.

Each part comes from this node's memory if it is here, and otherwise from a node that holds it. The methods block.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from io import FileIO
from pathlib import Path

from fleet.model import layout, limits, rank_files
from fleet.model.checkpoints import File, Part
from fleet.model.errors import DamagedCheckpointError, MissingObjectError
from fleet.store.checkpoints import block_hashes
from fleet.store.documents import Document
from fleet.store.objects import transfers
from fleet.system import files
from workers.attempt.context import AttemptContext
from workers.memory_snapshots.client import Client
from workers.memory_snapshots.parts import HeldPart
from workers.memory_snapshots.protocol import Request
from workers.node.shared_memory import Lease

_FOLDER = "snapshot"


class SnapshotSource:
    def __init__(self, ctx: AttemptContext) -> None:
        assert ctx.plan.snapshot
        self._ctx, self._location = ctx, ctx.plan.snapshot
        self._id = self._location.shares[0].snapshot_id
        step = -1 if ctx.node_rank % 2 else 1  # Every node reads rank 0's index, so both of its holders should serve.
        self._holders = {rank: share.holders[::step] for share in self._location.shares for rank in share.ranks}
        self._client = Client(ctx.job_id, self._location.key, ctx.node.settings.node_timeout_s)
        self._files: dict[str, tuple[int, File]] = {}
        """The rank and the file behind each key: the file's own, and that of its blocks' hashes."""

    def manifest(self) -> Document:
        ranks, slot, parts = sorted(self._holders), layout.slot(self._id), []
        for rank, listed in zip(ranks, transfers.in_parallel(self._list, ranks, transfers.SMALL_REQUESTS), strict=True):
            parts.append(Part(rank, 0, "", "", files=[replace(file, key=f"{rank}/{file.key}") for file in listed]))
            for file in listed:
                self._files[f"{slot}/{rank}/{file.key}"] = rank, file
                self._files[block_hashes.key(slot, file.sha256)] = rank, file
                if file.path == layout.METADATA_FILE:
                    self._files.setdefault(f"{slot}/{_FOLDER}/{file.path}", (rank, file))
        merged = [*map(asdict, rank_files.union(parts)[0])]
        return {"id": self._id, "folder": _FOLDER, "files": merged, "metrics": json.loads(self._location.metrics)}

    def lease(self, key: str) -> Lease | None:
        """The buffer that holds the file, if it is in this node's memory. This does not block."""
        rank, file = self._lookup(key)
        return part.staged.in_memory.get(file.key) if (part := self._held(rank)) else None

    def in_place(self, key: str) -> str | None:
        return layout.IN_MEMORY + key if self.lease(key) else None

    def get(self, key: str) -> bytes:
        rank, file = self._lookup(key)
        if part := self._held(rank):
            return part.listing().blocks[file.key]
        return self._client.blocks(self._holders[rank], self._id, rank, file.key)

    def get_file(self, key: str, target: Path) -> None:
        size = self._lookup(key)[1].size
        with files.naming_errors(target), files.replacing(target) as temporary, FileIO(temporary, "w") as copy:
            self.read_span(key, range(size), size, lambda data, offset: files.write_at(copy, data, offset))

    def read_span(self, key: str, span: range, size: int, write: Callable[[bytes, int], object]) -> bool:
        rank, file = self._lookup(key)
        if (part := self._held(rank)) is None:
            self._client.read(
                self._holders[rank], Request("bytes", self._id, rank, file.key, span.start, span.stop), write
            )
            return True
        with _own_errors(), FileIO(part.staged.path(file.key)) as source:
            for offset in range(span.start, span.stop, limits.MIB):
                write(data := files.read_at(source, min(limits.MIB, span.stop - offset), offset), offset)
                transfers.record_bytes(len(data))
        return True

    def close(self) -> None:
        self._client.close()

    def _list(self, rank: int) -> list[File]:
        if part := self._held(rank):
            with _own_errors():
                return part.listing().files
        return self._client.list(self._holders[rank], self._id, rank)

    def _held(self, rank: int) -> HeldPart | None:
        return self._ctx.node.snapshots.find(self._ctx.job_id, self._id, rank)

    def _lookup(self, key: str) -> tuple[int, File]:
        if key not in self._files:
            raise MissingObjectError(f"the snapshot has no {key}")
        return self._files[key]


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    """A file that has gone from this node's folder spoils the snapshot, and says nothing of the node or the job."""
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedCheckpointError(f"a snapshot has lost {error.filename}") from None
