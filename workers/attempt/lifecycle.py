"""Runs this node's part of one attempt: it prepares once, starts each claimed rank, and stops the ranks on order."""

import asyncio
import functools
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from fleet.model import events, layout, resources
from fleet.model.errors import DamagedCheckpointError, StorageError
from fleet.model.state import NODE_UNFIT, Failure, Order, Plan
from fleet.store.objects.storage import open_storage
from fleet.train.link import RETURN_FILE
from workers.attempt import environment, failures, nested_launchers, program, startup_hooks
from workers.attempt.context import Scope
from workers.attempt.grace_period import Grace
from workers.attempt.peer_messages import Exchange
from workers.attempt.rank_process import Launch, RankRun
from workers.attempt.rendezvous import Meeting, Rendezvous
from workers.attempt.workspace import Workspace
from workers.checkpoints.snapshots import Snapshots
from workers.environments import runtimes
from workers.errors import SetupError
from workers.node.context import Node
from workers.node.fork_servers import ForkServer
from workers.telemetry.profile import Profile

_GRACE_S = {"failure": 1.0, "cancel": 5.0}
_CHECK_EVERY_S = 0.5
_CLAIM_AFTER_S = 0.2
_UPLOADING_EVERY_S = 5.0


@dataclass(frozen=True)
class Prepared:
    program: program.Program
    environment: dict[str, str]
    warm: ForkServer | None
    meeting: Meeting | None
    python: str


class AttemptRun:
    def __init__(self, node: Node, plan: Plan, ended: Iterable["AttemptRun"] = ()) -> None:
        """`ended` are attempts that are about to be closed. A restart may take over the working folder of one."""
        self._scope = scope = Scope(node, plan, self.abort)
        self._exchange = Exchange(scope)
        self._rendezvous = Rendezvous(scope, self._exchange)
        self._workspace = Workspace(scope)
        for other in ended:
            if other._scope.job_id == scope.job_id and not (scope.is_driver or other._scope.is_driver):
                self._workspace.inherit(other._workspace)
        self._profile = Profile(scope)
        self._runs = {rank: RankRun(scope, rank, self._exchange, self._profile) for rank in scope.ranks}
        self._grace = Grace(scope, self._runs.values(), self._exchange, self._workspace.checkpoint_dir.path)
        self._unfinished = set(scope.ranks)
        self._order = Order()
        self._abandoned = False
        self._countdown: asyncio.Task[None] | None = None
        self._snapshots: Snapshots | None = None
        self._prepared = node.start(self._prepare_or_blame())
        self._helpers = [scope.start(self._watch()), scope.start(self._tell_of_uploads())]
        self._helpers.append(scope.start(nested_launchers.watch(scope, self._runs)))

    @property
    def stopping(self) -> bool:
        return self._order.stop is not None or not self._unfinished

    @property
    def saved_at(self) -> float:
        """When a rank was last seen saving after a request to stop, or an upload last made progress."""
        return max(self._grace.saved_at, self._scope.moved_at)

    def claim(self, rank: int) -> RankRun | None:
        """Start a rank, unless it has been claimed already. One event loop runs all claims, so they cannot race."""
        run = self._runs.get(rank)
        if run is None or run.claimed:
            return None
        run.claimed = True
        self._scope.start(self._run(run))
        return run

    def obey(self, order: Order) -> None:
        before, self._order = self._order, order
        for run in self._runs.values():
            if not run.ended.is_set():
                run.talk.tell_progress(order.watch)
                for request in order.traces:
                    run.talk.traces.ask(request)
            if order.dump > before.dump:
                self._scope.node.start(run.send_stack())
        if order.stop == "pause" and order.report > before.report:
            self._halt(order)
        elif order.stop == "pause" and before.stop is None:
            self._helpers.append(self._scope.start(self._pause()))
        elif order.stop in _GRACE_S and order.stop != before.stop and not self._abandoned:
            self._stop(_GRACE_S[order.stop])

    def abandon(self, why: str) -> None:
        """Stop the attempt because the node is shutting down. The job is not charged for it."""
        self._abandoned = True  # The coordinator's answer must not shorten the ranks' time to save.
        for run in self._runs.values():
            if run.running or run.child is None:
                run.fail(Failure("node", "NodeLost", f"node {self._scope.node.name} is gone: {why}"))
        self._stop(None)
        if self._countdown:
            self._countdown.cancel()
            self._countdown = None
        self._allow(_GRACE_S["cancel"])

    def hurry(self) -> None:
        """Give ranks that are still saving only a few more seconds."""
        self._stop(_GRACE_S["cancel"])

    def abort(self, failure: Failure, rank: int | None = None) -> None:
        """Fail the attempt and stop its ranks on this node. `rank` is the one at fault, if any is."""
        if self._scope.closed:
            return
        runs = [run for run in self._runs.values() if rank in (None, run.rank)]
        for run in [run for run in runs if not run.ended.is_set()] or runs[:1]:
            run.fail(replace(failure))
        self._stop(_GRACE_S["failure"])

    def give_up_unclaimed(self, why: str) -> None:
        for run in self._runs.values():
            if not run.claimed:
                run.fail(Failure("node", "NodeUnhealthy", f"node {self._scope.node.name} cannot start it: {why}"))
                self.claim(run.rank)

    async def settled(self) -> None:
        """Wait until the ranks have exited and their checkpoints are in storage."""
        for run in self._runs.values():
            await run.ended.wait()
        for run in self._runs.values():  # The last rank to exit may have added a snapshot to rank 0's uploads.
            await run.talk.uploads.finished()

    async def close(self) -> None:
        """Kill and remove what is left of the attempt, after the coordinator has withdrawn its order."""
        self._scope.close()
        self._stop(0)
        self._exchange.close()
        for helper in self._helpers:
            helper.cancel()
        await self.settled()
        await asyncio.wait([self._prepared])
        self._rendezvous.close()
        if self._snapshots:
            await self._snapshots.close()
        await self._scope.transfers_ended()
        node = self._scope.node
        await node.in_thread(self._workspace.remove)
        if node.info.ailment or any(run.failure and run.failure.type == NODE_UNFIT for run in self._runs.values()):
            node.health_check_due.set()  # This attempt's files may have been filling the disk.

    async def _prepare_or_blame(self) -> Prepared | Failure:
        try:
            return await self._prepare()
        except DamagedCheckpointError as error:
            if self._scope.plan.attempt.resume_from:
                return Failure("checkpoint", type(error).__name__, str(error))
            in_folder = "://" not in (self._workspace.origin or "")
            return Failure("setup", type(error).__name__, str(error), local=in_folder)
        except Exception as error:
            node = self._scope.node
            if isinstance(error, FileNotFoundError) and str(error.filename).startswith(f"{node.folder}/"):
                return failures.unfit(node.name, error)  # No rank has started, so the job did not remove the file.
            return failures.from_error(error, node.name)

    async def _prepare(self) -> Prepared:
        scope, workspace = self._scope, self._workspace
        await scope.store(workspace.prepare)
        await workspace.checkpoint_dir.put_in_place(self._exchange)
        runtime = await runtimes.prepare(scope, environment.for_job(scope))
        variables = {**runtime.environment, "FLEET_CHECKPOINT_DIR": str(workspace.checkpoint_dir.path)}
        if scope.spec.trial:
            variables["TUNE_ORIG_WORKING_DIR"] = scope.spec.working_dir or str(workspace.source)
        variables |= {name: program.expand(variables[name], variables) for name in scope.spec.env}
        resuming = await self._resume_arguments(variables)
        resolve = functools.partial(
            program.resolve, scope, runtime, workspace.source, variables, workspace.function, resuming
        )
        # A command can name a path on a dead mount, which must not block the whole worker.
        resolved = await scope.node.in_thread(resolve) if scope.spec.command else resolve()
        warm = None
        if resolved.python:
            resolved = program.with_python_path(resolved, variables, workspace.source)
            why = program.must_be_fresh(scope, resolved, variables, runtime)
            if why is None and (warm := await runtimes.server(scope, runtime)):
                why = warm.unsafe or program.shadowed(resolved, warm)
                if why and resolved.bare:
                    resolved = program.Program(resolved.bare)
            if why:
                warm = None
                who = "trials" if scope.is_driver else "ranks"
                scope.note(f"{who} on {scope.node.name} start in fresh interpreters, which is slower: {why}")
        elif scope.spec.preload and not scope.is_driver:
            scope.note("preload has no effect: the command is not a plain use of the job's Python", warning=True)
        if scope.spec.submitter:
            resolved = await scope.node.in_thread(lambda: startup_hooks.as_submitted(scope, resolved, workspace.source))
        if scope.is_driver:
            variables = startup_hooks.variables(scope, variables, None)
            return Prepared(resolved, {**variables, **environment.for_driver(scope)}, warm, None, runtime.python)
        if scope.node.info.gpus and not any(rank.gpus for rank in scope.plan.attempt.ranks) and scope.number == 1:
            scope.note(f"the GPUs on {scope.node.name} are hidden from this job, which asked for none")
        # Start before the rendezvous, so that every node knows the status of node 0's folder after it.
        if scope.trainers:
            watch = functools.partial(Snapshots, scope, workspace.checkpoint_dir, self._runs, self._exchange)
            self._snapshots = (
                await scope.node.in_thread(watch) if workspace.origin or scope.spec.checkpoint_dir else watch()
            )
            self._snapshots.start()
        meeting = await self._rendezvous.arrange(warm)
        variables = startup_hooks.variables(scope, variables, meeting)
        return Prepared(resolved, variables, warm, meeting, runtime.python)

    async def _resume_arguments(self, variables: dict[str, str]) -> list[str]:
        """Return `resume_args`, unless the snapshot predates the script's first save and holds only settings."""
        scope, folder = self._scope, self._workspace.checkpoint_dir
        words = [program.expand(word, variables) for word in scope.spec.resume_args] if self._workspace.origin else []
        if not words:
            return []
        words, absent = await scope.node.in_thread(functools.partial(folder.resume_args, words))
        if not absent and folder.lacks_save and scope.plan.attempt.resume_from:
            absent = "save, only settings and logs"
        if not absent:
            return words
        if scope.plan.attempt.resume_from is None:
            raise SetupError(f"resume_args names {absent}, which {self._workspace.origin} does not have")
        if scope.node_rank == 0:
            scope.trouble(f"attempt {scope.number} starts without resume_args, since its checkpoint has no {absent}")
        return []

    def _launch(self, prepared: Prepared, rank: int) -> Launch:
        scope, workspace, variables = self._scope, self._workspace, prepared.environment
        if prepared.meeting:
            variables = environment.for_rank(scope, rank, prepared.meeting, variables)
        request: dict[str, object] = {"folder": str(workspace.folder), "environment": variables}
        helper = rank not in scope.trainers
        chosen = (
            program.for_helper(scope, prepared.python, prepared.program, workspace.source)
            if helper
            else prepared.program
        )
        if prepared.warm:
            request |= {"python": chosen.python, "threads": environment.threads(variables)}
        else:
            request["exec"] = chosen.command
        visible = environment.visible_gpus(scope, rank)
        cards = [(other.node, card) for other in scope.plan.attempt.ranks for card in other.gpus]
        greeting = {
            "world_rank": rank,
            "world_size": scope.world_size,
            "local_rank": scope.ranks.index(rank),
            "local_world_size": len(scope.trainers) or 1,
            "node_rank": scope.node_rank,
            "name": scope.spec.name or scope.job_id,
            "job_id": scope.job_id,
            "attempt": scope.number,
            "gpus": [visible.index(position) for position in scope.plan.attempt.ranks[rank].gpus],
            "shared_gpus": len(cards) != len(set(cards)),
            "checkpoint": str(workspace.restored) if workspace.origin else None,
            "resuming": scope.plan.attempt.resume_from is not None,
            "nodes": [other.node for other in scope.plan.attempt.trainers],
            "node_cpus": scope.node.info.resources.get(resources.CPU, 0) / resources.UNIT,
            "older_peers": len(scope.nodes) > 1 and not scope.plan.attempt.tag,
            "trial": self._trial_greeting(),
        }
        return Launch(prepared.warm or scope.node.launcher.plain(), request, greeting)

    def _trial_greeting(self) -> dict[str, object] | None:
        plan, trial = self._scope.plan, self._scope.spec.trial
        if trial is None:
            return None
        # A checkpoint from outside the sweep gives a trial its weights, but not its count of iterations.
        reached = self._workspace.origin_metrics if plan.attempt.resume_from or trial.borrowed else {}
        return {
            **trial.model_dump(),
            "reached": {name: reached.get(name) for name in ("training_iteration", "time_total_s")},
            "bundles": [resources.to_amounts(rank.resources) for rank in plan.attempt.ranks],
            "folder": str(self._workspace.folder),
        }

    async def _run(self, run: RankRun) -> None:
        scope = self._scope
        slow = scope.node.loop.call_later(_CLAIM_AFTER_S, self._tell_claimed, run)
        try:
            if not run.failure:
                await asyncio.wait([self._prepared])
            if run.failure or run.interrupted or self._prepared.cancelled():
                run.interrupted = True
            elif isinstance(prepared := self._prepared.result(), Failure):
                run.fail(replace(prepared))
            else:
                async with startup_hooks.recording_writes(scope, run.rank, prepared.program):
                    await run.run(self._launch(prepared, run.rank))
                await self._keep_return_value(run)
        except Exception as error:
            run.fail(self._blame(error))
        slow.cancel()
        with scope.guard():
            run.kill()  # The worker itself may have failed after the process started.
            await run.talk.traces.settle()
        self._unfinished.remove(run.rank)
        try:
            if not self._unfinished:
                await self._wind_up()
        except Exception as error:
            if not scope.closed:
                scope.trouble(f"the job's outputs could not be kept: {error}")
            run.fail(self._blame(error))
        run.finish()

    def _blame(self, error: Exception) -> Failure:
        """Classify an error. Storage that refuses the results does not justify training again on each node."""
        failure = failures.from_error(error, self._scope.node.name)
        return replace(failure, local=False) if isinstance(error, StorageError) else failure

    def _tell_claimed(self, run: RankRun) -> None:
        """Report a slow start. A fast rank reports its claim with its pid, which saves the coordinator a commit."""
        if run.child is None:
            self._scope.node.uplink.event(events.RankClaimed(*self._scope.ids, run.rank))

    async def _keep_return_value(self, run: RankRun) -> None:
        scope, value = self._scope, run.folder / RETURN_FILE
        if value.exists() and await scope.confirm_live():
            key = layout.return_value(scope.job_id, scope.number)
            await scope.store(lambda: open_storage(scope.plan.home).put_file(key, value))

    async def _wind_up(self) -> None:
        """Store the last snapshot and the outputs. The last rank's exit is reported only after this."""
        runs = self._runs.values()
        if self._snapshots:
            await self._snapshots.finish(lambda: self._abandoned or self._order.stop in _GRACE_S)
        if self._workspace.keeps_outputs and any(run.child for run in runs) and await self._scope.confirm_live():
            reported = {folder: at for run in runs for folder, at in run.talk.reported_folders.items()}
            await self._scope.store(lambda: self._workspace.outputs.keep(reported))

    def _stop(self, grace_s: float | None) -> None:
        self._prepared.cancel()
        for run in self._runs.values():
            if run.pulse:
                run.pulse.stop_at(0)
            run.stop(grace_s)
            self.claim(run.rank)  # A rank whose task has not arrived must still report its exit.

    def _halt(self, order: Order) -> None:
        """Stop or pause a trial on its sweep's decision. Each rank ends after the report that was decided on."""
        self._allow(self._scope.node.settings.stop_grace_s)
        for rank in self._scope.trainers:
            self._runs[rank].halt(order.report, final=order.final)

    async def _pause(self) -> None:
        """Agree with the other nodes on the call to should_checkpoint_and_stop() at which all ranks stop."""
        scope, grace_s = self._scope, self._scope.node.settings.stop_grace_s
        pulses = [run.pulse for run in self._runs.values() if run.pulse]
        for pulse in pulses:
            pulse.hold()
        self._allow(grace_s)
        await asyncio.sleep(0.002)  # A rank that missed the hold has updated its count by now.
        started = all(run.child for run in self._runs.values())
        self._exchange.post("stop", scope.node_rank, str(max(pulse.calls for pulse in pulses) if started else -1))
        counts = [int(text) for text in await self._exchange.gather("stop", len(scope.nodes))]
        if min(counts) < 0 or max(counts) == 0:
            self._stop(None)  # The ranks never check for a stop, or have not started, so they get a signal.
        elif self._order.stop == "pause":
            for pulse in pulses:
                pulse.stop_at(max(counts) + 1)

    def _allow(self, grace_s: float) -> None:
        """Start the grace period in which the ranks may save and exit, unless it is running already."""
        if self._countdown is None:
            self._countdown = self._scope.start(self._stop_after(grace_s))
            self._helpers.append(self._countdown)

    async def _stop_after(self, delay_s: float) -> None:
        await self._grace.expire(delay_s)
        if not self._abandoned and any(run.running for run in self._runs.values()):
            self._scope.trouble(f"ranks were killed: they did not stop within {delay_s:g} s (FLEET_STOP_GRACE_S)")
        self._stop(0)

    async def _watch(self) -> None:
        checked_at = time.monotonic()
        while self._unfinished:
            await asyncio.sleep(_CHECK_EVERY_S)
            self._profile.tick()
            # Time in which the worker was frozen, or made a rank wait, does not count towards a stall.
            elapsed_s, checked_at = min(time.monotonic() - checked_at, 2 * _CHECK_EVERY_S), time.monotonic()
            held = any(run.held for run in self._runs.values()) or not self._scope.node.uplink.online
            for run in self._runs.values():
                run.check(elapsed_s, excused=held or self._order.stop is not None)

    async def _tell_of_uploads(self) -> None:
        """Report the uploads of exited ranks. The coordinator waits for as long as these reports arrive."""
        scope = self._scope
        while True:
            since = time.monotonic()
            await asyncio.sleep(_UPLOADING_EVERY_S)
            for run in self._runs.values():
                if run.ended.is_set() and run.talk.uploads.pending:
                    scope.node.uplink.event(events.Uploading(*scope.ids, run.rank, scope.moved_at >= since))
