"""Takes one rank's parts of memory snapshots, and bounds how many of them its node holds."""

import asyncio
import contextlib
from dataclasses import replace
from pathlib import Path

from fleet.model import events
from workers.attempt.context import AttemptContext
from workers.checkpoints.staged_files import StagedFiles
from workers.memory_snapshots.parts import HeldPart

_WAIT_S = 10.0
"""How long a save waits for the snapshot before it. Training must not stand still through an outage of Redis."""
_SKIPPED = "the one before it was not yet safe"


class RankSnapshots:
    """A snapshot is written beside the last safe one, so the next must wait until that one has been replaced."""

    def __init__(self, ctx: AttemptContext, rank: int) -> None:
        self._ctx, self._rank = ctx, rank
        self._last_report = 0
        """That of the last part that was held."""
        self._gave_up_on = 0
        self._hurried = False
        self.latest: StagedFiles | None = None
        """The rank's last checkpoint, if that was a snapshot."""

    async def wait_for_room(self) -> None:
        if self._gave_up_on and self._gave_up_on == self._last_report:
            self.latest = None  # It was skipped, and nothing else holds its memory.
            return
        node = self._ctx.node
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_S):
                while not self._has_room():
                    await node.snapshots.changed()
        if not self._has_room():
            self._gave_up_on = self._last_report
            self._ctx.warn_once(
                f"snapshots are skipped for as long as the one before is not safe: in {_WAIT_S:g} s, it has not been "
                "reported by every rank and copied to a peer. If that is how long a copy takes, save less often; "
                "if only rank 0 reports, give complete=True"
            )

    def hurry(self) -> None:
        """The attempt is stopping, so its last snapshot is held whatever came before."""
        self._hurried = True

    def add(self, event: events.PartReported, staged: StagedFiles, *, disjoint: bool) -> None:
        """Hold the part or skip it, and tell the coordinator which."""
        ctx, holdings = self._ctx, self._ctx.node.snapshots
        self.latest = holdings.adopt(staged)
        part = replace(event.part, in_memory=True, parts=ctx.world_size if disjoint else 1)
        if self._has_room():
            holdings.hold(ctx.job_id, event.checkpoint_id, self._rank, HeldPart(self.latest, ctx.token, event.index))
            self._last_report = event.index
        else:
            part.error = _SKIPPED
        ctx.send(
            events.PartHeld(*ctx.ids, self._rank, event.checkpoint_id, event.serial, event.index, event.complete, part)
        )

    async def copy_latest(self, target: Path) -> str | None:
        """Returns any error."""
        if (latest := self.latest) is None:
            return "this rank's last snapshot made way for a save that failed"
        await self._ctx.node.in_thread(lambda: latest.copy_to(target))
        return None

    def _has_room(self) -> bool:
        ctx, last = self._ctx, self._last_report
        return not last or self._hurried or ctx.node.snapshots.is_settled(ctx.job_id, ctx.token, last)
