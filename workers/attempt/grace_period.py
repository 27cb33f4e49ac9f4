"""Times the grace period in which ranks save and exit. A save that is making progress is never cut off."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Collection
from pathlib import Path

from fleet.model import limits
from workers.attempt.context import AttemptContext
from workers.attempt.rank_process import RankProcess
from workers.checkpoints import file_kinds, folders
from workers.node import hardware, process_tree

_LONGEST_TICK_S = 0.5
_LAST_CHECKPOINTS = 3
"""A rank that starts more checkpoints than this after a request to stop is ignoring the request."""
_LEAST_BYTES_PER_S = 64 * limits.KIB
"""Outside the folders that are meant for checkpoints, slower writing is taken for a log."""
_TIMES_MEMORY = 4
_CARD_BYTES = 256 * limits.GIB
_TOPIC = "saving"


class GracePeriod:
    """Counts the time in which the ranks train, and the time since they last wrote to a checkpoint.

    Time in which the worker makes them wait does not count. Ranks wait for each other in a save, so progress on any
    node counts for all.
    """

    def __init__(self, ctx: AttemptContext, procs: Collection[RankProcess], checkpoint_folder: Path) -> None:
        self._ctx, self._procs = ctx, procs
        self.saved_at = -math.inf
        """When a rank, on any node, was last seen to be saving."""
        self._begun_when_told: dict[int, int] = {}
        self._writes = Writes(checkpoint_folder, [proc.folder for proc in procs])
        self._pending_check: asyncio.Future[bool] | None = None

    async def expire(self, grace_s: float) -> None:
        """Return when the ranks have used up `grace_s` seconds."""
        ctx, tick_s = self._ctx, min(_LONGEST_TICK_S, grace_s / 4)
        trained_s = silent_s = held_s = 0.0
        checked_at, posted_at = time.monotonic(), -math.inf
        while trained_s + silent_s < grace_s:
            beats, heard = self._beats(), self._heard()
            await asyncio.sleep(tick_s)
            stopping = not self._is_ignored()
            saving = await self._is_writing(tick_s) and stopping
            cut_off = not (ctx.node.writer.online or ctx.node.stopping)  # Ranks agree on their stop through Redis.
            held = stopping and (cut_off or any(proc.held for proc in self._procs if proc.running))
            moved, now = ctx.progress_at >= checked_at, time.monotonic()
            elapsed_s, checked_at = min(now - checked_at, 2 * tick_s), now  # The worker may have been frozen.
            held_s = held_s + elapsed_s if held and not moved else 0.0
            # The wait may never end, as when a rank waits for a sweep that has no driver.
            held = held and held_s < ctx.node.settings.storage_timeout_s
            if not held:
                silent_s += elapsed_s
            if self._beats() != beats:
                trained_s, silent_s = trained_s + silent_s, 0.0
            if saving or self._heard() != heard:
                silent_s, self.saved_at = 0.0, now
            if (saving or held) and len(ctx.nodes) > 1 and now - posted_at >= grace_s / 4:
                posted_at = now
                ctx.peer_messages.post(_TOPIC, ctx.node_rank, str(now))

    async def _is_writing(self, wait_s: float) -> bool:
        """Whether a save is advancing. A dead mount can block the check for ever, so only one runs at a time."""
        if self._pending_check is None:
            ranks = self._ctx.plan.attempt.ranks
            cards = {proc.child.pid: len(ranks[proc.rank].gpus) for proc in self._procs if proc.child and proc.running}
            if not cards:
                return False
            self._pending_check = self._ctx.node.in_thread(lambda: self._writes.advanced(cards))
        check = self._pending_check
        if not (await asyncio.wait([check], timeout=wait_s))[0]:
            return False
        self._pending_check = None
        return check.result()

    def _beats(self) -> int:
        return sum(proc.counters.activity + proc.messages.reports for proc in self._procs if proc.counters)

    def _heard(self) -> dict[int, str]:
        posts = self._ctx.peer_messages.latest(_TOPIC) if len(self._ctx.nodes) > 1 else {}
        return {sender: text for sender, text in posts.items() if sender != self._ctx.node_rank}

    def _is_ignored(self) -> bool:
        for proc in self._procs:
            if proc.state.is_interrupted or (proc.counters and proc.counters.stopped):
                begun = proc.messages.uploads.begun
                if begun - self._begun_when_told.setdefault(proc.rank, begun) > _LAST_CHECKPOINTS:
                    return True
        return False


class Writes:
    """Detects growing files: those in the checkpoint and staging folders, and any others that ranks have open."""

    def __init__(self, checkpoint_folder: Path, rank_folders: list[Path]) -> None:
        self._checkpoint_folder, self._rank_folders = checkpoint_folder, rank_folders
        self._sizes: tuple[dict[str, int], dict[str, int]] | None = None
        self._at = time.monotonic()
        self._written = self._flushed = self._unflushed = self._max_bytes = 0

    def advanced(self, ranks: dict[int, int]) -> bool:
        """Whether a save has advanced since the last call. `ranks` maps pids to GPU counts. This blocks."""
        listed, (opened, memory) = self._list(), _inspect(ranks)
        unflushed = limits.KIB * hardware.read_total(Path("/proc/meminfo"), "Dirty:", "Writeback:")
        before, self._sizes = self._sizes or (listed, opened), (listed, opened)
        here, anywhere = _growth(before[0], listed), _growth(before[1], opened)
        fast = anywhere >= _LEAST_BYTES_PER_S * (time.monotonic() - self._at)
        self._written += max(here, anywhere)
        # An fsync makes no file grow, but the kernel has less and less left to write.
        flushed = min(self._unflushed - unflushed, self._written - self._flushed) if opened else 0
        syncing = flushed >= limits.MIB
        self._flushed += flushed if syncing else 0
        self._unflushed, self._at = unflushed, time.monotonic()
        # No checkpoint is many times larger than the memory that it comes from, so endless writing is not one.
        self._max_bytes = max(self._max_bytes, limits.GIB, _TIMES_MEMORY * (memory + _CARD_BYTES * sum(ranks.values())))
        return self._written <= self._max_bytes and bool(here or fast or syncing)

    def _list(self) -> dict[str, int]:
        """A rank stages each checkpoint in a folder inside its own."""
        sizes = {path: size for path, size in _sizes_under(self._checkpoint_folder).items() if not _is_log(path)}
        for folder in self._rank_folders:
            sizes |= {path: size for path, size in _sizes_under(folder).items() if os.path.dirname(path) != str(folder)}
        return sizes


def _sizes_under(folder: Path) -> dict[str, int]:
    return {f"{folder}/{name}": entry.size for name, entry in folders.scan(folder).entries.items()}


def _growth(before: dict[str, int], now: dict[str, int]) -> int:
    return sum(max(0, size - before.get(path, 0)) for path, size in now.items())


def _inspect(ranks: dict[int, int]) -> tuple[dict[str, int], int]:
    """Return the sizes of the files that these process trees are writing, and the trees' total memory."""
    sizes: dict[str, int] = {}
    for path in set[str]().union(*map(process_tree.open_for_writing, ranks)):
        with contextlib.suppress(OSError):
            if not _is_log(path):
                sizes[path] = os.stat(path).st_size
    return sizes, sum(map(process_tree.resident_bytes, ranks))


def _is_log(path: str) -> bool:
    return file_kinds.is_log(path) or path.endswith((".jsonl", ".csv"))
