"""Lends one rank shared memory: to write its next checkpoint's large files in, or to read its resume point from."""

from collections import defaultdict
from pathlib import Path

from fleet.model import limits
from workers.attempt.context import AttemptContext
from workers.attempt.rank_socket import WithFile
from workers.checkpoints.staged_files import StagedFiles
from workers.node.shared_memory import Lease, Use


class RankBuffers:
    def __init__(self, ctx: AttemptContext, rank: int) -> None:
        self._ctx, self._rank, self._folder = ctx, rank, ctx.rank_folder(rank)
        self._writing: dict[str, dict[str, Lease]] = defaultdict(dict)
        """By staged folder and name."""
        self._reading: dict[int, Lease] = {}

    async def lend(self, path: Path, size: int) -> WithFile | None:
        """None tells the rank to write the file to disk."""
        ctx, memory = self._ctx, self._ctx.node.shared_memory
        folder, *names = path.relative_to(self._folder).parts
        staged, name = str(self._folder / folder), "/".join(names)
        use = Use(ctx.job_id, self._rank, len(self._writing[staged]))
        if use.position >= limits.FILES_IN_MEMORY or not memory.is_supported:
            return None
        lease = memory.reuse(use, size, ctx.token) or await ctx.node.in_thread(
            lambda: memory.take(use, size, ctx.token)
        )
        if lease is None:
            ctx.warn_once(
                "shared memory is short, so checkpoints and snapshots are kept on the node's disk, which makes saves "
                "slower (FLEET_SHARED_MEMORY_MIB)"
            )
            return None
        self._writing[staged][name] = lease
        return WithFile({"id": lease.buffer.id, "known": memory.ids_for(ctx.job_id, self._rank)}, lease.buffer.file)

    def collect(self, staged: str) -> StagedFiles:
        """Take back what the rank has written, or has given up on."""
        return StagedFiles(Path(staged), self._writing.pop(staged, {}))

    def share(self, lease: Lease) -> WithFile:
        self._reading[lease.buffer.id] = lease
        return WithFile(True, lease.buffer.file)

    def end_reading(self) -> None:
        """A rank that begins to save has finished loading."""
        self._reading.clear()

    def close(self) -> None:
        self._reading.clear()
        self._writing.clear()
