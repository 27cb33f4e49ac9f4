"""Starts, monitors and stops one rank's process, and reports how it ended."""

import asyncio
import contextlib
import os
import shutil
import signal
import tempfile
import time
from dataclasses import dataclass, replace
from typing import Any

import psutil

from fleet.client import driver_backend
from fleet.model import events
from fleet.model.failures import MEMORY_LIMIT, NODE_UNFIT, Failure
from fleet.system import processes, sigterms, worker_calls
from fleet.system.shared_counters import SharedCounters
from fleet.train.link import SOCKET_VARIABLE
from workers.attempt import failures, hang_detection
from workers.attempt.context import AttemptContext
from workers.attempt.driver_socket import DriverSocket
from workers.attempt.flight_recorder import FlightRecorder
from workers.attempt.listener import Listener
from workers.attempt.memory_limit import MemoryLimit
from workers.attempt.process_reuse import ProcessReuse
from workers.attempt.rank_messages import RankMessages
from workers.attempt.rank_socket import RankSocket, Reply
from workers.attempt.rank_state import Event, RankState
from workers.attempt.workspace import Workspace
from workers.child.forkserver import OFFER
from workers.errors import printable
from workers.node import hardware, process_tree
from workers.node.fork_servers import Child, ForkServer
from workers.telemetry.profile import Profile
from workers.telemetry.rank_logs import LogPipe
from workers.tunnels.entrance import Entrance

_EXIT_DEADLINE_S = 10.0
_STOPPED_FOR_S = 5.0
_OWN_SIGTERM_S = 2.0
"""How long after a rank the worker may get the same SIGTERM, from whatever is ending all of the node's processes."""


@dataclass(frozen=True)
class Launch:
    server: ForkServer
    request: dict[str, Any]
    rank_info: dict[str, Any]
    python: str


@dataclass(frozen=True)
class Interruption:
    """What a rank was doing when the worker sent it SIGTERM."""

    at_ns: int
    optimizer_steps: int
    open_for_writing: set[str]


class RankProcess:
    def __init__(self, ctx: AttemptContext, rank: int, profile: Profile, workspace: Workspace) -> None:
        self._ctx, self.rank, self._profile, self._checkpoint_dir = ctx, rank, profile, workspace.checkpoint_dir
        self.plan = ctx.plan
        self.generation, self.folder = ctx.plan.attempt.generation_of(rank), ctx.rank_folder(rank)
        self.messages = RankMessages(ctx, rank, workspace.resume_point, self._raised, self._exiting)
        self.counters: SharedCounters | None = None
        self.child: Child | None = None
        self.entrance: Entrance | None = None
        self.state = RankState.PENDING
        self.ended = asyncio.Event()
        """Set once the rank's exit has been reported to the coordinator."""
        self.exit_code: int | None = None
        self.failure: Failure | None = None
        self.interruption: Interruption | None = None
        self._exception: Failure | None = None
        """The user's uncaught exception, even if it followed a request to stop and so is not a `failure`."""
        self._is_hung = False
        self._halted_at = 0
        self._announced_code: int | None = None
        self._timers: list[asyncio.TimerHandle] = []
        self._hang_detector = hang_detection.HangDetector(
            ctx.node.settings.stall_s,
            ctx.spec.hang_timeout_s,
            lambda: process_tree.cpu_s(self.child.pid) if self.child else 0.0,
        )
        self._stopped_s = 0.0
        self.recorder: FlightRecorder | None = None
        self._outputs: list[LogPipe] = []
        self._socket: RankSocket | None = None
        self._listeners: list[Listener] = []
        self._reuse: ProcessReuse | None = None
        self._early_offer: tuple[bytes, Reply] | None = None

    @property
    def running(self) -> bool:
        return self.child is not None and not self.child.exited.done()

    @property
    def has_failed(self) -> bool:
        return self.failure is not None or self._is_hung

    @property
    def exited_cleanly(self) -> bool:
        """Whether the rank finished, or exited cleanly on request."""
        blameless = self.failure is None or self.failure.kind == "node" or self.failure.type == "SIGTERM"
        return self.exit_code is not None and self.exit_code >= 0 and blameless and self._exception is None

    @property
    def has_handled_sigterm(self) -> bool:
        return os.path.exists(self.folder / sigterms.HANDLED_FILE)

    @property
    def _passed_halt(self) -> bool:
        """Whether a rank of a halted trial had no report left to stop at, and entered a collective without rank 0."""
        return self.rank > 0 and self._halted_at > 0 and not 0 < self.messages.reports < self._halted_at

    async def run(self, launch: Launch) -> None:
        """Start the process, and return when it has exited and all its messages have been handled."""
        ctx, node = self._ctx, self._ctx.node
        self.folder.mkdir(parents=True)
        self.counters = SharedCounters(self.folder, create=True)
        self.messages.traces.start(self.counters)
        self.messages.rank_info = {**launch.rank_info, "folder": str(self.folder)}
        address = node.sockets.ensure() / f"{ctx.token}.{self.rank}"
        variables = {**launch.request["environment"], SOCKET_VARIABLE: str(address)}
        variables |= {sigterms.FOLDER_VARIABLE: str(self.folder), sigterms.OUTERMOST_VARIABLE: ""}
        if self.plan.attempt.ranks[self.rank].gpus:
            self.recorder = await node.in_thread(lambda: FlightRecorder(self.folder, self.rank, variables))
            variables = self.recorder.variables | variables
        oom_kills = hardware.oom_kills()
        with contextlib.ExitStack() as stack:
            stack.callback(self.messages.close)
            handle = self._handle_for_trial if ctx.spec.trial else self.messages.handle
            self._socket = stack.enter_context(contextlib.closing(RankSocket(ctx, address, handle)))
            self._listeners = [self._socket.listener]
            if ctx.is_driver or not ctx.spec.submitter:  # On the local fleet, a rank can connect as its user does.
                address = address.with_name(f"{address.name}d")
                self._listeners.append(stack.enter_context(contextlib.closing(DriverSocket(ctx, address))).listener)
                variables[worker_calls.SOCKET_VARIABLE] = str(address)
            if not ctx.is_driver:
                variables[driver_backend.FOLDER_VARIABLE] = launch.request["folder"]
                self.entrance = Entrance(ctx, self.rank, launch.python, launch.request, variables)
            request = {**launch.request, "environment": variables}
            self._outputs = [
                stack.enter_context(contextlib.closing(LogPipe(ctx, self.rank, name))) for name in ("stderr", "stdout")
            ][::-1]
            limit = None
            if ctx.spec.memory_limit and not ctx.is_driver:  # A sweep's limit is for its trials.
                limit = MemoryLimit(ctx, self.rank, ctx.spec.memory_limit, self._end_with)
                stack.callback(limit.close)
            self._reuse = ProcessReuse(ctx, launch.python, variables)
            self.child = await self._spawn(launch.server, request, limit)
            self.advance("start")
            self.send(events.RankClaimed(*ctx.ids, self.rank, self.child.pid))
            ctx.log.info("rank started", rank=self.rank, pid=self.child.pid)
            self._profile.add(self.rank, self.child, self.counters)
            if self.state.is_interrupted or self.failure:
                self.kill()
            if self._early_offer:
                self._handle_for_trial(*self._early_offer)
            if limit:
                await limit.enforce(self.child, is_forked="exec" not in request)
            code = await self.child.exited
            if limit:
                limit.check_exit()
        self._profile.end(self.rank)
        await self._reuse.keep()
        for timer in self._timers:
            timer.cancel()
        await self._excuse_if_node_is_stopping(code)
        self._record_exit(code, self.counters, oom_kills)

    async def _spawn(self, server: ForkServer, request: dict[str, Any], limit: MemoryLimit | None) -> Child:
        descriptors = [output.write_end for output in self._outputs]
        assert self._reuse
        try:
            if kept := await self._reuse.resume(request["folder"], descriptors):
                return kept
            return await (limit.spawn(server, request, descriptors) if limit else server.spawn(request, descriptors))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _handle_for_trial(self, line: bytes, reply: Reply) -> None:
        if line[:1] != OFFER:
            self.messages.handle(line, reply)
        elif not self.child:  # The process was quicker than the news of its start.
            self._early_offer = line, reply
        else:
            assert self._reuse
            is_harmed = self.has_failed or self._exception or self.state.signals or self.has_handled_sigterm
            with self._ctx.guard():
                self._reuse.consider(self.child, line[1:], reply, is_sound=self.running and not is_harmed)

    def _end_with(self, failure: Failure) -> None:
        self.fail(failure)
        self.kill()

    async def _excuse_if_node_is_stopping(self, code: int | None) -> None:
        """Slurm and a shutdown signal one process after another, so a rank can end before its node begins to drain."""
        node = self._ctx.node
        got_sigterm = code in (-signal.SIGTERM, 128 + signal.SIGTERM) or self.has_handled_sigterm
        if self.state.signals or not (got_sigterm or code):
            return
        deadline = time.monotonic() + _OWN_SIGTERM_S
        while got_sigterm and not node.stopping and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        if node.stopping:  # This is not `self.failure`, which must still say whether the rank's last save is whole.
            failure = Failure("node", "NodeLost", f"node {node.name} is gone: its worker was stopped", node=node.name)
            self.send(events.RankFailed(*self._ctx.ids, self.rank, failure))

    def send(self, event: events.RankEvent) -> None:
        """Tell the coordinator something about this process, unless another has taken its place."""
        if not self.messages.is_replaced:
            self._ctx.send(event)

    def retire(self) -> None:
        """Another process has this one's rank now. What it has handed over is still uploaded."""
        self.messages.is_replaced = True
        self.advance("ask_to_stop")
        self.kill()

    def advance(self, event: Event) -> None:
        self.state = self.state.after(event)

    def _record_exit(self, code: int | None, counters: SharedCounters, oom_kills_before: int) -> None:
        ctx, signals = self._ctx, self.state.signals
        follows_signal = code is not None and bool(signals) and (code >= 0 or -code in signals)
        self.exit_code = self._announced_code if follows_signal and self._announced_code is not None else code
        if counters.stopped:
            self.advance("ask_to_stop")
        self.advance("exit")
        if self.exit_code != 0:
            if not (follows_signal and self.state is RankState.STOPPED) and not self._passed_halt:
                out_of_memory = hardware.oom_kills() > oom_kills_before
                self.fail(failures.from_exit(self.exit_code, self._outputs[1].tail, out_of_memory=out_of_memory))
        elif self.state is RankState.STOPPED:
            pass
        elif self.rank not in ctx.trainers:
            self.fail(Failure("process", "HelperExited", "a function that it ran for rank 0 ended its process"))
        elif not (self.failure or ctx.is_driver) and self.has_handled_sigterm:
            message = "it got a SIGTERM that Fleet did not send, so its exit code of 0 does not mean that it finished"
            if ctx.node.stopping:  # The signal went to the worker's whole service.
                self.advance("ask_to_stop")
            else:
                self.fail(Failure("process", "SIGTERM", message, exit_code=0))

    def finish(self, *, left_no_outputs: bool) -> None:
        """Report the rank's exit to the coordinator."""
        ctx = self._ctx
        self.advance("exit")  # The rank may never have had a process.
        ctx.log.info("rank exited", rank=self.rank, code=self.exit_code)
        cut_short = self.state is RankState.STOPPED or self.failure is not None
        self.send(
            events.RankExited(*ctx.ids, self.rank, self.messages.reports, self.exit_code, cut_short, left_no_outputs)
        )
        self.ended.set()

    def release_counters(self) -> None:
        """Their file would otherwise stay open until the next full garbage collection."""
        self.counters = None
        self.messages.traces.close()

    def fail(self, failure: Failure) -> None:
        if self.failure is None:
            if failure.type == MEMORY_LIMIT:
                pass  # Neither a disk nor a snapshot can be to blame.
            elif failure.kind == "process" and self.messages.disk_full:
                problem = f"its disk had no room for a checkpoint of rank {self.rank}, in {self._ctx.node.folder}"
                failure = failures.unfit(self._ctx.node.name, problem)
            elif failure.kind == "process" and (failure.exit_code or 0) > 0 and (full := self._full_disk()):
                problem = f"its disk at {full} is full, and rank {self.rank} failed with {failure.headline()}"
                failure = failures.unfit(self._ctx.node.name, problem)
            elif failure.kind == "process" and not (self.counters and self.counters.optimizer_steps):
                failure = self._checkpoint_dir.blame_snapshot(failure)
            self.failure = failure
            self._ctx.redactor.failure(failure)
            failure.message, failure.traceback = printable(failure.message), printable(failure.traceback)
            failure.node = self._ctx.node.name
            if failure.type == NODE_UNFIT:
                self._ctx.node.health_check_due.set()
            if self._ctx.is_driver:
                failure.kind = "node" if failure.kind == "node" else "setup"
            elif failure.kind != "node":
                failure.rank = self.rank
            if failure.kind == "process" and not self.messages.is_replaced:
                self.messages.recovery.note_failure()
            self.send(events.RankFailed(*self._ctx.ids, self.rank, failure))

    def _full_disk(self) -> str | None:
        """Return a full disk's path. Libraries report one in many ways, so any error then counts as the node's."""
        node = self._ctx.node
        for folder in (str(node.folder), tempfile.gettempdir()):
            with contextlib.suppress(OSError):
                if shutil.disk_usage(folder).free < node.settings.min_free_disk_bytes:
                    return folder
        return None

    def stop(self, grace_s: float | None) -> None:
        """Send SIGTERM to the rank alone, so that it can use its DataLoader workers to save. Kill them all later.

        If `grace_s` is None, the caller decides when to kill.
        """
        if self.child is None:
            self.advance("ask_to_stop")
        elif self.running:
            if self._announced_code is None and not self.state.signals:
                self.advance("terminate")
                if self.counters and not self.has_handled_sigterm:
                    paths = processes.files_open_for_writing(self.child.pid)
                    self.interruption = Interruption(time.time_ns(), self.counters.optimizer_steps, paths)
                processes.send_signal(self.child.pid, signal.SIGTERM)
            if grace_s is not None:
                self.kill_after(grace_s)

    def halt(self, report: int, *, final: bool) -> None:
        """Have a trial's rank end once it has made this report."""
        self.advance("ask_to_stop")
        self._halted_at = report
        if not self.messages.answer_halt(final=final):
            self.messages.when_passed(report, lambda: self.stop(None))

    def kill_after(self, delay_s: float) -> None:
        self._timers.append(self._ctx.node.loop.call_later(delay_s, self.kill))

    def kill(self) -> None:
        if self.child and self.running:
            self.advance("kill" if self._announced_code is None else "kill_at_exit")
            processes.kill_group(self.child.pid)
            node = self._ctx.node  # A rank with much pinned memory can take tens of seconds to go.
            self._timers.append(node.loop.call_later(2 * node.settings.stop_grace_s, node.give_up_on, self.child))

    def kill_as_hung(self) -> None:
        """The coordinator has recorded the failure itself, and waits for the exit before it replaces the rank."""
        if not self._is_hung:
            self._is_hung = True
            self.kill()

    def terminate(self) -> None:
        self.fail(Failure("process", "Terminated", "its Celery task was terminated, from Flower or by a revoke"))
        self.stop(0)

    def check(self, elapsed_s: float, *, excused: bool) -> None:
        """Look for a stopped or stalled process. Called at a steady rate."""
        if not (self.child and self.running and self.counters and self._socket) or self.state.signals:
            return
        for listener in self._listeners:
            listener.repair()
        self._stopped_s = self._stopped_s + elapsed_s if _is_stopped(self.messages.session_pid or self.child.pid) else 0
        if self._stopped_s >= _STOPPED_FOR_S:
            self._end_with(Failure("process", "Stopped", f"the process has been stopped for {_STOPPED_FOR_S:g} s"))
        elif not self._ctx.is_driver and self.rank in self._ctx.trainers:
            reads = sum(output.reads for output in self._outputs)
            steps = max(self.counters.steps, self.messages.rows)
            visible = self.messages.session_pid is not None or steps >= 2
            beats = self.counters.activity + self.messages.rows
            if self.messages.recovery.is_under_way:
                self._hang_detector.restart()
            change = self._hang_detector.sample(0 if excused else elapsed_s, beats, reads, steps if visible else None)
            if change == "revived":
                self._ctx.send(events.RankRevived(*self._ctx.ids, self.rank))
            elif change:
                silent_s = self._hang_detector.silent_s
                self._ctx.send(events.RankStalled(*self._ctx.ids, self.rank, silent_s, change == "hung"))

    @property
    def held(self) -> bool:
        """Whether the worker is making the rank wait."""
        return bool(self.messages.held or (self._socket and self._socket.held) or any(o.held for o in self._outputs))

    async def send_stack(self) -> None:
        if self.child and self.running and self.counters:
            stack = await hang_detection.take_stack(
                self.messages.session_pid or self.child.pid, self.counters, self._hang_detector.silent_s
            )
            if self.recorder and (waiting := await self._ctx.node.in_thread(self.recorder.ask)) is not None:
                stack = replace(stack, waiting=stack.waiting or waiting)
            self.send(events.RankInspected(*self._ctx.ids, self.rank, stack))

    def _raised(self, failure: Failure, shown: str) -> None:
        self._exception = failure
        if self._passed_halt:
            return
        self._outputs[1].write(stream="traceback", lines=(shown or failure.traceback).splitlines())
        if not self.state.signals:
            failure.exit_code = 1
            self.fail(failure)
            self.kill_after(_EXIT_DEADLINE_S)  # A thread may keep it alive, and a recovery waits for its exit.

    def _exiting(self, code: int) -> None:
        """The user's code has returned. Only destructors are left, and they must not delay the job."""
        self._announced_code = code
        self.kill_after(_EXIT_DEADLINE_S)


def _is_stopped(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    except psutil.Error:
        return False
