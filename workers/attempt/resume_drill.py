"""Carries out a job's `ResumeDrill` on one node: it records the ranks' steps, and kills or stops them on cue.

Each rank waits for an answer at every optimizer step and report. Rank 0's worker follows the job's position, and
withholds its answer until a save is committed. So a kill lands at the same point however fast the job is.
"""

import asyncio
import contextlib
import json
import signal
import time
from collections.abc import Mapping
from typing import Any, Literal

from fleet.model import events, layout
from fleet.model.errors import MissingObjectError, TransferCancelled
from fleet.model.resume_drill import ROW_KIND, Position, ResumeDrill
from fleet.store.objects.storage import open_storage
from fleet.system import processes
from workers.attempt.context import AttemptContext
from workers.attempt.drill_saves import Saves
from workers.attempt.rank_process import RankProcess
from workers.checkpoints.checkpoint_dir import CheckpointDir

Ending = Literal["kill", "stop"]

_POLL_S = 0.1


class Drill:
    def __init__(
        self, ctx: AttemptContext, plan: ResumeDrill, folder: CheckpointDir, procs: Mapping[int, RankProcess]
    ) -> None:
        self._ctx, self._stop, self._procs = ctx, plan.stop, procs
        self._kill = plan.kills[ctx.number - 1] if ctx.number <= len(plan.kills) else None
        self._saves = Saves(ctx, folder, procs[0].messages.uploads) if 0 in procs else None
        self._position = self._saved = Position()
        self._at_reports: dict[str, dict[str, int]] = {}
        """The position at each of this attempt's reports, any of which may become the resume point."""
        self._countdown: int | None = None
        """Set once the kill's save is committed: how many more steps or reports come before the kill."""
        self._is_paced = False
        """Rank 0 has shown a step or a report."""
        self._turn = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Call this before the ranks start."""
        ctx = self._ctx
        for proc in self._procs.values():
            proc.messages.on_drill = self._reach
        self._tasks.append(ctx.start(self._end_ranks_on_cue()))
        if self._saves:
            await self._saves.has_folder_changed()
            self._position = self._saved = await ctx.store(self._resume_position)
            self._record("start", 0, **self._position.model_dump())
            if self._kill and self._kill.after and self._position.has_reached(self._kill.after):
                self._countdown = self._kill.delay
            self._tasks.append(ctx.start(self._act_unpaced(self._saves)))
        else:
            self._tasks.append(ctx.start(self._excuse_waits()))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _reach(self, rank: int, message: dict[str, Any]) -> None:
        """A rank is about to take a `step`, has `stepped`, or has made a `report`. It goes on when this returns."""
        if self._ctx.world_size == 1 and message.get("group_rank"):  # The rank is a launcher. Follow its first child.
            return
        point = message["point"]
        if point == "stepped":
            self._record("step", rank, **message["seen"])
        if rank or not self._saves:
            return
        async with self._turn:
            self._is_paced = True
            if point == "stepped":
                self._position = Position(steps=self._position.steps + 1, saves=self._position.saves)
                self._count_down()
                return
            with contextlib.suppress(TransferCancelled):  # The attempt is over.
                await self._advance(self._saves, is_step=point == "step", has_checkpoint=bool(message.get("saved")))

    async def _advance(self, saves: Saves, *, is_step: bool, has_checkpoint: bool) -> None:
        steps = self._position.steps
        # A script may report in the middle of a save, but it does not train there.
        has_saved = has_checkpoint or ((is_step or not steps) and await saves.has_folder_changed())
        is_new = has_saved and (steps > self._saved.steps or not steps)
        if is_new:
            self._position = self._saved = Position(steps=steps, saves=self._position.saves + 1)
            self._record("save", 0, **self._position.model_dump())
        if not is_step:  # A log has the number of the report before it.
            self._at_reports.setdefault(str(self._procs[0].messages.reports), self._position.model_dump())
        if is_new:
            await self._after_save(saves, is_reported=has_checkpoint)
        elif not (steps or is_step):
            self._count_down()
        if self._countdown == 0:
            await self._end("kill")

    def _count_down(self) -> None:
        if self._countdown:
            self._countdown -= 1

    async def _after_save(self, saves: Saves, *, is_reported: bool) -> None:
        kill, is_last = self._kill, bool(self._stop and self._position.has_reached(self._stop))
        if not (is_last or (kill and kill.after and self._position.has_reached(kill.after))):
            return
        self._ctx.peer_messages.post("holding", 0, "yes")
        is_committed = await saves.wait_for_commit(is_reported=is_reported)
        self._ctx.peer_messages.post("holding", 0)
        if not is_committed:
            self._record("missed", 0, **self._position.model_dump())
            self._ctx.note(f"check-resume goes on to the next save, since save {self._position.saves} is not committed")
        elif is_last:
            await self._end("stop")
        elif kill:
            self._countdown = kill.delay if self._countdown is None else 0

    async def _excuse_waits(self) -> None:
        """While rank 0 is held on another node, this node's ranks wait for it, and that is not a stall."""
        while True:
            is_held = any(self._ctx.peer_messages.latest("holding").values())
            messages = self._procs[min(self._procs)].messages
            messages.held += is_held
            try:
                await asyncio.sleep(_POLL_S)
            finally:
                messages.held -= is_held

    async def _act_unpaced(self, saves: Saves) -> None:
        """A program with no steps and no reports cannot be held, so it is caught as soon as possible after a commit."""
        is_killed = bool(self._kill and self._kill.after is None)
        while not self._is_paced and (is_killed or (self._stop and self._stop.saves)):
            await asyncio.sleep(_POLL_S)
            try:
                commits = await saves.count_snapshots()
            except TransferCancelled:  # The attempt is over.
                return
            if not self._is_paced and self._procs[0].running and commits >= (self._stop.saves if self._stop else 1):
                await self._end("kill" if is_killed else "stop")

    async def _end(self, ending: Ending) -> None:
        """Have every node end its ranks. This never returns, so rank 0 stays where it is."""
        ctx = self._ctx
        if ending == "kill":
            positions = json.dumps({"reports": self._at_reports, "folder": self._saved.model_dump()}).encode()
            await ctx.store(lambda: open_storage(ctx.plan.home).put(self._positions_key(ctx.number), positions))
            ctx.note("check-resume kills every rank with SIGKILL")
        else:
            ctx.note("check-resume stops the job, which has saved enough checkpoints")
        self._record(ending, 0, **self._position.model_dump())
        ctx.peer_messages.post("drill", 0, ending)
        await asyncio.Event().wait()

    async def _end_ranks_on_cue(self) -> None:
        """All ranks are frozen before any is killed, so that none sees a peer fail, or lives to replace it."""
        ctx = self._ctx
        (ending,) = await ctx.peer_messages.gather("drill", 1)
        for proc in self._procs.values():
            if proc.child and proc.running:
                processes.send_signal(-proc.child.pid, signal.SIGSTOP)
        ctx.peer_messages.post("frozen", ctx.node_rank)
        await ctx.peer_messages.gather("frozen", len(ctx.nodes))
        if ending == "stop" and self._saves:
            ctx.send(events.Requested(ctx.job_id, "cancel"))
        for proc in self._procs.values():
            if ending == "stop":
                proc.kill()
            elif proc.child and proc.running:
                processes.kill_group(proc.child.pid)  # The rank's monitor is not told, and sees a crash.

    def _resume_position(self) -> Position:
        """After a fault that was not the drill's, the position is unknown, and the check gives no verdict."""
        if (origin := self._ctx.plan.attempt.resume_from) is None:
            return Position()
        try:
            stored = json.loads(open_storage(self._ctx.plan.home).get(self._positions_key(origin.attempt)))
        except MissingObjectError:
            return Position()
        at_report = None if layout.is_snapshot(origin.id) else stored["reports"].get(str(origin.index))
        return Position(**(at_report or stored["folder"]))

    def _positions_key(self, attempt: int) -> str:
        return layout.job(self._ctx.job_id, f"drill.{attempt}.json")

    def _record(self, event: str, rank: int, **fields: object) -> None:
        ctx = self._ctx
        row = {**fields, "kind": ROW_KIND, "event": event, "attempt": ctx.number, "rank": rank, "time": time.time()}
        ctx.node.writer.row("results", *ctx.ids, json.dumps(row).encode())
