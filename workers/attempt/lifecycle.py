"""Runs this node's part of one attempt: it starts each claimed rank, watches the ranks, and stops them on order."""

import asyncio
import shutil
import time
from collections.abc import Iterable
from dataclasses import replace

from fleet.model import events, layout
from fleet.model.attempts import Order
from fleet.model.errors import StorageError
from fleet.model.failures import NODE_UNFIT, Failure
from fleet.model.jobs import Plan
from fleet.store.objects.storage import open_storage
from fleet.train.link import RETURN_FILE
from workers.attempt import failures, hardware_faults, nested_launchers, startup_hooks
from workers.attempt.context import AttemptContext
from workers.attempt.grace_period import GracePeriod
from workers.attempt.preparation import Preparation, Prepared
from workers.attempt.rank_process import RankProcess
from workers.attempt.workspace import Workspace
from workers.node.context import Node
from workers.telemetry.profile import Profile

_GRACE_S = {"failure": 1.0, "cancel": 5.0}
_CHECK_EVERY_S = 0.5
_CLAIM_AFTER_S = 0.2
_UPLOADING_EVERY_S = 5.0
_LONG_TRANSFER_S = 3.0
_SPARE_AFTER_S = 0.25
"""The job that takes this one's place starts first."""


class NodeAttempt:
    def __init__(self, node: Node, plan: Plan, ended: Iterable["NodeAttempt"] = ()) -> None:
        """`ended` are attempts that are about to be closed. A restart may take over the working folder of one."""
        self._ctx = ctx = AttemptContext(node, plan, self.abort)
        self._workspace = Workspace(ctx)
        for other in ended:
            if other._ctx.job_id == ctx.job_id and not (ctx.is_driver or other._ctx.is_driver):
                self._workspace.inherit(other._workspace)
        self._profile = Profile(ctx)
        self._procs = {rank: RankProcess(ctx, rank, self._profile, self._workspace) for rank in ctx.ranks}
        self._grace = GracePeriod(ctx, self._procs.values(), self._workspace.checkpoint_dir.path)
        self._unclaimed, self._unfinished = set(ctx.ranks), set(ctx.ranks)
        self._replaced: list[RankProcess] = []
        """Processes whose ranks others have taken over, until they have exited and their uploads have ended."""
        self._order = Order()
        self._abandoned = False
        self._grace_timer: asyncio.Task[None] | None = None
        self._preparation = Preparation(ctx, self._workspace, self._procs)
        self._prepared = node.start(self._preparation.run())
        self._background_tasks = [ctx.start(self._watch()), ctx.start(self._report_uploads())]
        self._background_tasks.append(ctx.start(self._report_transfers()))
        self._background_tasks.append(ctx.start(nested_launchers.watch(ctx, self._procs)))

    @property
    def stopping(self) -> bool:
        return self._order.stop is not None or not self._unfinished

    @property
    def saved_at(self) -> float:
        """When a rank was last seen saving after a request to stop, or an upload last made progress."""
        return max(self._grace.saved_at, self._ctx.progress_at)

    @property
    def generation(self) -> int:
        return self._ctx.plan.attempt.generation

    def claim(self, rank: int, generation: int | None = None) -> RankProcess | None:
        """Start a rank, unless it has been claimed already. One event loop runs all claims, so they cannot race."""
        if rank not in self._unclaimed or generation not in (None, self._procs[rank].generation):
            return None
        self._unclaimed.remove(rank)
        self._ctx.start(self._run(self._procs[rank]))
        return self._procs[rank]

    def regroup(self, plan: Plan) -> None:
        """Follow a new plan, in which ranks have been replaced: here, or on other nodes."""
        ctx, snapshots = self._ctx, self._preparation.snapshots
        self._prepared.cancel()
        self._preparation.supersede()
        before, moves = dict(self._procs), plan.attempt.recovery.moves if plan.attempt.recovery else {}
        ctx.adopt(plan)
        for rank, proc in before.items():
            if proc.generation != plan.attempt.generation_of(rank):
                self._retire(proc)
            proc.messages.leave_collectives()
        for rank in set(ctx.ranks) - self._procs.keys():
            self._procs[rank] = successor = RankProcess(ctx, rank, self._profile, self._workspace)
            # If this node was taken for lost meanwhile, the coordinator has dropped what the predecessor sent.
            if (former := before.get(rank)) and moves.get(rank, 0) <= former.generation:
                successor.messages.follow(former.messages)
            self._unclaimed.add(rank)
            self._unfinished.add(rank)
        self._workspace.outputs.left = None
        self._grace = GracePeriod(ctx, self._procs.values(), self._workspace.checkpoint_dir.path)
        self._prepared = ctx.node.start(self._preparation.run())
        if snapshots and snapshots.is_in_use:
            reason = "the program saves into FLEET_CHECKPOINT_DIR, whose files a replacement would not have"
            self._procs[ctx.ranks[0]].messages.recovery.give_up(reason)
        else:
            self._background_tasks = [task for task in self._background_tasks if not task.done()]
            self._background_tasks.append(ctx.start(self._tell_survivors(self._prepared)))

    def apply_order(self, order: Order) -> None:
        before, self._order = self._order, order
        for proc in self._procs.values():
            proc.messages.uploads.apply_order(order)
            if order.stop:
                proc.messages.snapshots.hurry()
                proc.messages.recovery.stop()
            if not proc.ended.is_set():
                proc.messages.send_progress(order.watch)
                for request in order.traces:
                    proc.messages.traces.ask(request)
            if (proc.rank, proc.generation) in order.hung:
                proc.kill_as_hung()
            if order.dump > before.dump:
                self._ctx.node.start(proc.send_stack())
        if order.stop == "pause" and order.report > before.report:
            self._halt(order)
        elif order.stop == "pause" and before.stop is None:
            self._background_tasks.append(self._ctx.start(self._pause()))
        elif order.stop in _GRACE_S and order.stop != before.stop and not self._abandoned:
            self._stop(_GRACE_S[order.stop])

    def abandon(self, why: str) -> None:
        """Stop the attempt because the node is shutting down. The job is not charged for it."""
        self._abandoned = True  # The coordinator's answer must not shorten the ranks' time to save.
        for proc in self._procs.values():
            if proc.running or proc.child is None:
                proc.fail(Failure("node", "NodeLost", f"node {self._ctx.node.name} is gone: {why}"))
        self._stop(None)
        if self._grace_timer:
            self._grace_timer.cancel()
            self._grace_timer = None
        self._start_grace_period(_GRACE_S["cancel"])

    def shorten_grace(self) -> None:
        """Give ranks that are still saving only a few more seconds."""
        self._stop(_GRACE_S["cancel"])

    def abort(self, failure: Failure, rank: int | None = None) -> None:
        """Fail the attempt and stop its ranks on this node. `rank` is the one at fault, if any is."""
        if self._ctx.closed:
            return
        procs = [proc for proc in self._procs.values() if rank in (None, proc.rank)]
        for proc in [proc for proc in procs if not proc.ended.is_set()] or procs[:1]:
            proc.fail(replace(failure))
        self._stop(_GRACE_S["failure"])

    def give_up_unclaimed(self, why: str) -> None:
        for rank in sorted(self._unclaimed):
            message = f"node {self._ctx.node.name} cannot start it: {why}"
            self._procs[rank].fail(Failure("node", "NodeUnhealthy", message))
            self.claim(rank)

    async def settled(self) -> None:
        """Wait until the ranks have exited and their checkpoints are in storage."""
        procs = [*self._procs.values(), *self._replaced]
        for proc in procs:
            await proc.ended.wait()
        for proc in procs:  # The last rank to exit may have added a snapshot to rank 0's uploads.
            await proc.messages.uploads.finished()

    async def close(self) -> None:
        """Kill and remove what is left of the attempt, after the coordinator has withdrawn its order."""
        self._ctx.close()
        self._stop(0)
        for task in self._background_tasks:
            task.cancel()
        await self.settled()
        await asyncio.wait([self._prepared])
        await self._preparation.close()
        await self._ctx.transfers_ended()
        for proc in self._procs.values():
            proc.release_counters()
        node = self._ctx.node
        await node.in_thread(self._workspace.remove)
        if node.info.ailment or any(proc.failure and proc.failure.type == NODE_UNFIT for proc in self._procs.values()):
            node.health_check_due.set()  # This attempt's files may have been filling the disk.
        elif digest := self._workspace.code_to_spare:
            await asyncio.sleep(_SPARE_AFTER_S)
            await node.in_thread(lambda: node.spare_code.make(digest))

    def _retire(self, proc: RankProcess) -> None:
        async def remove() -> None:
            await proc.ended.wait()
            await proc.messages.uploads.finished()
            proc.release_counters()
            await self._ctx.node.in_thread(lambda: shutil.rmtree(proc.folder, ignore_errors=True))
            self._replaced.remove(proc)

        proc.retire()
        self.claim(proc.rank)
        del self._procs[proc.rank]
        self._unfinished.discard(proc.rank)
        self._replaced.append(proc)
        self._ctx.start(remove())

    async def _tell_survivors(self, preparing: "asyncio.Task[Prepared | Failure]") -> None:
        await asyncio.wait([preparing])
        if preparing.cancelled() or preparing is not self._prepared:
            return
        for proc in [proc for proc in self._procs.values() if proc.generation < self.generation]:
            if isinstance(prepared := preparing.result(), Failure):
                proc.messages.recovery.give_up(prepared.headline())
            else:
                proc.messages.recovery.regroup(self._preparation.regroup_order(prepared, proc.rank))

    async def _run(self, proc: RankProcess) -> None:
        ctx, preparing = self._ctx, self._prepared
        slow = ctx.node.loop.call_later(_CLAIM_AFTER_S, self._report_claim, proc)
        try:
            if not (proc.failure or proc.messages.is_replaced):
                await asyncio.wait([preparing])
                for former in list(self._replaced):
                    if former.rank == proc.rank and former.generation < proc.generation:
                        await former.ended.wait()  # It has the rank's GPUs and socket until then.
            if proc.failure or proc.state.is_interrupted or preparing.cancelled():
                proc.advance("ask_to_stop")
            elif isinstance(prepared := preparing.result(), Failure):
                proc.fail(replace(prepared))
            else:
                async with (
                    hardware_faults.watching(ctx, proc, lambda: proc.has_failed or self._order.stop == "failure"),
                    startup_hooks.recording_writes(ctx, proc.rank, prepared.program),
                ):
                    await proc.run(self._preparation.launch(prepared, proc.rank))
                await self._keep_return_value(proc)
        except Exception as error:
            proc.fail(self._classify(error))
        slow.cancel()
        with ctx.guard():
            proc.kill()  # The worker itself may have failed after the process started.
            await proc.messages.traces.settle()
        if is_last := not proc.messages.is_replaced:
            self._unfinished.remove(proc.rank)
            is_last = not self._unfinished
        try:
            if is_last:
                await self._store_results()
        except Exception as error:
            if not ctx.closed:
                ctx.warn(f"the job's outputs could not be kept: {error}")
            proc.fail(self._classify(error))
        proc.finish(left_no_outputs=is_last and not self._workspace.outputs.has_stored)

    def _classify(self, error: Exception) -> Failure:
        """Classify an error. Storage that refuses the results does not justify training again on each node."""
        failure = failures.from_error(error, self._ctx.node.name)
        return replace(failure, local=False) if isinstance(error, StorageError) else failure

    def _report_claim(self, proc: RankProcess) -> None:
        """Report a slow start. A fast rank reports its claim with its pid, which saves the coordinator a commit."""
        if proc.child is None:
            proc.send(events.RankClaimed(*self._ctx.ids, proc.rank))

    async def _keep_return_value(self, proc: RankProcess) -> None:
        ctx, value = self._ctx, proc.folder / RETURN_FILE
        if value.exists() and await ctx.confirm_live():
            key = layout.return_value(ctx.job_id, ctx.number)
            await ctx.store(lambda: open_storage(ctx.plan.home).put_file(key, value))

    async def _store_results(self) -> None:
        """Store the last snapshot and the outputs. The last rank's exit is reported only after this."""
        procs = self._procs.values()
        if snapshots := self._preparation.snapshots:
            await snapshots.finish(lambda: self._abandoned or self._order.stop in _GRACE_S)
        if self._workspace.checkpoint_dir.holds_incomplete_save:
            await self._ctx.node.in_thread(self._workspace.checkpoint_dir.set_aside_incomplete)
        if self._workspace.keeps_outputs and any(proc.child for proc in procs) and await self._ctx.confirm_live():
            reported = {folder: at for proc in procs for folder, at in proc.messages.reported_folders.items()}
            await self._ctx.store(lambda: self._workspace.outputs.keep(reported))

    def _stop(self, grace_s: float | None) -> None:
        self._prepared.cancel()
        self._preparation.cancel()
        for proc in self._procs.values():
            if proc.counters:
                proc.counters.stop_at(0)
            proc.messages.uploads.hurry()
            proc.messages.snapshots.hurry()
            proc.stop(grace_s)
            self.claim(proc.rank)  # A rank whose task has not arrived must still report its exit.

    def _halt(self, order: Order) -> None:
        """Stop or pause a trial on its sweep's decision. Each rank ends after the report that was decided on."""
        self._start_grace_period(self._ctx.node.settings.stop_grace_s)
        for rank in self._ctx.trainers:
            self._procs[rank].halt(order.report, final=order.final)

    async def _pause(self) -> None:
        """Agree with the other nodes on the call to should_checkpoint_and_stop() at which all ranks stop."""
        ctx, grace_s = self._ctx, self._ctx.node.settings.stop_grace_s
        all_counters = [proc.counters for proc in self._procs.values() if proc.counters]
        for counters in all_counters:
            counters.hold()
        self._start_grace_period(grace_s)
        await asyncio.sleep(0.002)  # A rank that missed the hold has updated its count by now.
        started = all(proc.child for proc in self._procs.values())
        checks = max(counters.stop_checks for counters in all_counters) if started else -1
        ctx.peer_messages.post("stop", ctx.node_rank, str(checks))
        counts = [int(text) for text in await ctx.peer_messages.gather("stop", len(ctx.nodes))]
        if min(counts) < 0 or max(counts) == 0:
            self._stop(None)  # The ranks never check for a stop, or have not started, so they get a signal.
        elif self._order.stop == "pause":
            for counters in all_counters:
                counters.stop_at(max(counts) + 1)

    def _start_grace_period(self, grace_s: float) -> None:
        """Start the grace period in which the ranks may save and exit, unless it is running already."""
        if self._grace_timer is None:
            self._grace_timer = self._ctx.start(self._stop_after(grace_s))
            self._background_tasks.append(self._grace_timer)

    async def _stop_after(self, delay_s: float) -> None:
        await self._grace.expire(delay_s)
        if not self._abandoned and any(proc.running for proc in self._procs.values()):
            self._ctx.warn(f"ranks were killed: they did not stop within {delay_s:g} s (FLEET_STOP_GRACE_S)")
        self._stop(0)

    async def _watch(self) -> None:
        checked_at = time.monotonic()
        while not self._ctx.closed:
            await asyncio.sleep(_CHECK_EVERY_S)
            self._profile.tick()
            # Time in which the worker was frozen, or made a rank wait, does not count towards a stall.
            elapsed_s, checked_at = min(time.monotonic() - checked_at, 2 * _CHECK_EVERY_S), time.monotonic()
            held = any(proc.held for proc in self._procs.values()) or not self._ctx.node.writer.online
            for proc in self._procs.values():
                proc.check(elapsed_s, excused=held or self._order.stop is not None)

    async def _report_transfers(self) -> None:
        """Each report rewrites the job's record, so a job's nodes together send only a few a second."""
        ctx, last = self._ctx, None
        while True:
            await asyncio.sleep(max(_LONG_TRANSFER_S, len(ctx.nodes) / 4))
            if (progress := ctx.long_transfers(_LONG_TRANSFER_S)) != last:
                ctx.send(events.Transferring(*ctx.ids, ctx.ranks[0], last := progress))

    async def _report_uploads(self) -> None:
        """Report the uploads of exited ranks. The coordinator waits for as long as these reports arrive."""
        ctx = self._ctx
        while True:
            since = time.monotonic()
            await asyncio.sleep(_UPLOADING_EVERY_S)
            for proc in self._procs.values():
                former = (each for each in self._replaced if each.rank == proc.rank)
                if proc.ended.is_set() and any(each.messages.uploads.pending for each in (proc, *former)):
                    ctx.send(events.Uploading(*ctx.ids, proc.rank, ctx.progress_at >= since))
