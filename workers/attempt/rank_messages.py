"""Handles the messages that a rank sends to its worker. `fleet.train.link` is the rank's side."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any

import pydantic_core

from fleet.model import codec, events, layout
from fleet.model.errors import DamagedCheckpointError
from fleet.model.failures import Failure
from fleet.model.metrics import rankable
from fleet.model.recovery import LOST_PART
from fleet.store.checkpoints.restoring import Span
from fleet.train.trial_progress import METRIC_VARIABLE
from workers.attempt import failures
from workers.attempt.context import AttemptContext
from workers.attempt.rank_recovery import RankRecovery
from workers.attempt.rank_socket import Reply
from workers.checkpoints.rank_buffers import RankBuffers
from workers.checkpoints.resume_point import ResumePoint
from workers.checkpoints.snapshot_scores import Scores
from workers.checkpoints.uploads import Kind, Uploads
from workers.memory_snapshots.rank_snapshots import RankSnapshots
from workers.telemetry.traces import Traces


class RankMessages:
    def __init__(
        self,
        ctx: AttemptContext,
        rank: int,
        resume_point: ResumePoint | None,
        on_failure: Callable[[Failure, str], None],
        on_exit: Callable[[int], None],
    ) -> None:
        self._ctx, self._rank, self._resume_point = ctx, rank, resume_point
        self._on_failure, self._on_exit = on_failure, on_exit
        self._row = b'{"attempt":%d,"rank":%d,' % (ctx.number, rank)
        self._waits: set[asyncio.Task[Any]] = set()
        self._told = 0
        self._watch = 0
        self._collectives = 0
        self._collective_waits: set[asyncio.Task[Any]] = set()
        self.predecessors_reports = ctx.plan.attempt.ranks[rank].reports
        """A replacement makes its predecessor's last reports again. This many are known to be recorded."""
        self.is_replaced = False
        self.recovery = RankRecovery(ctx, rank)
        self._reserved: list[int] = []
        self._trial = ctx.spec.trial if rank == 0 else None
        self._verdict: asyncio.Future[object] | None = None
        self._awaited: tuple[int, Callable[[], None]] | None = None
        self.uploads = Uploads(ctx, rank)
        self.snapshots = RankSnapshots(ctx, rank)
        self._buffers = RankBuffers(ctx, rank)
        self.traces = Traces(ctx, rank)
        self.rank_info: dict[str, Any] = {}
        self.reported_folders: dict[str, int] = {}
        """When each folder was reported as a checkpoint. Its files are not stored again as outputs."""
        self.reports = 0
        self.rows = 0
        self.disk_full = False
        """The rank's last checkpoint could not be staged, because the node's disk was full."""
        metric = ctx.spec.checkpoint_score or ctx.spec.env.get(METRIC_VARIABLE)
        is_script = ctx.spec.command or ctx.spec.checkpoint_dir
        self.scores = Scores(metric if is_script and rank == 0 and not ctx.is_driver else None)
        self.on_drill: Callable[[int, dict[str, Any]], Awaitable[None]] | None = None
        self.session_pid: int | None = None
        self.held = 0
        """How many of the rank's requests wait for storage or its sweep. Such a wait is not a stall."""

    def handle(self, line: bytes, reply: Reply) -> None:
        try:
            if not self.is_replaced:
                self._handle(line, reply)
        except Exception as error:
            if failures.is_node_trouble(error):
                self._ctx.abort(failures.unfit(self._ctx.node.name, error))
            else:
                why = f"{type(error).__name__}: {error}"[:500]
                message = f"rank {self._rank} sent its worker a message that cannot be understood ({why})"
                self._ctx.abort(Failure("process", "BadMessage", message), self._rank)

    def _handle(self, line: bytes, reply: Reply) -> None:
        # Plain reports and logs are the hot path: they are checked, numbered and passed on as they are.
        if line[:1] in b"RL":
            self._record(self._ctx.redactor.metrics(_checked(line[1:])), report=line[:1] == b"R")
            self.send_progress()
            return
        message = json.loads(line)
        match message.pop("op"):
            case "hello":
                self.session_pid = int(message["owner"]) or self.session_pid
                greeting = {**self.rank_info, "snapshot_metric": self.scores.metric, "buffers": True}
                greeting["snapshots"] = self._ctx.plan.attempt.keeps_snapshots
                if greeting["partial"] and not message.get("fetches"):  # The job's interpreter has an older Fleet.
                    self._answer(lambda _: reply(greeting), self._holding(self._fetch(None)))
                else:
                    reply(greeting)
            case "fetch":
                self._answer(reply, self._holding(self._fetch(message["spans"])))
            case "reserve":
                self.disk_full = False
                self._answer(reply, self._holding(self._reserve(**message)))
            case "buffer":
                self._answer(reply, self._holding(self._buffers.lend(Path(message["path"]), int(message["size"]))))
            case "open":
                source = self._resume_point and self._resume_point.snapshot
                lease = source.lease(message["path"].removeprefix(layout.IN_MEMORY)) if source else None
                reply(lease and self._buffers.share(lease))
            case "copy_latest":
                keeper = self.snapshots if message["snapshot"] else self.uploads.local_copies
                self._answer(reply, self._holding(self._copy_latest(keeper.copy_latest(Path(message["target"])))))
            case "release":
                self._reserved.remove(message["size"])
                self.uploads.release(message["size"])
                self._buffers.collect(message.get("staged", ""))
                self.disk_full = message.get("disk_full", False)
            case "checkpoint":
                self._checkpoint(reply, **message)
            case "last_checkpoint":
                reply(self.uploads.last_reported)
            case "reported_folder":
                self.reported_folders[str(message["path"])] = int(message["at_ns"])
            case "scoring":
                self.scores.announce(**message)
            case "stepped":
                self.scores.add_step(**message)
            case "resumed":
                self._ctx.send(events.RankResumed(*self._ctx.ids, self._rank))
            case "delete_checkpoint":
                self._ctx.send(events.DeletionAsked(*self._ctx.ids, self._rank, str(message["folder"])))
            case "validated":
                metrics = self._ctx.redactor.metrics(_checked(message["metrics"].encode())).decode()
                storing = self.uploads.late_scores.record(int(message["step"]), rankable(message["score"]), metrics)
                self._answer(reply, self._holding(storing))
            case "collective":
                self._collective(reply, **message)
            case "call":
                self._gather(reply, f"call:{message['number']}", 1)
            case "answer":
                self._ctx.peer_messages.post(f"answer:{message['number']}", self._rank, message["text"])
            case "torch" if self._ctx.spec.function and not self._ctx.spec.function.torch:
                self._ctx.node.fork_servers.torch_users.add(self._ctx.spec.function.blob)
            case "hold":
                self._verdict = self._ctx.node.loop.create_future()
            case "verdict":
                self._answer(reply, self._holding(self._await_verdict()))
            case "post":
                self._ctx.peer_messages.post(message["topic"], self._rank, message["text"])
            case "read":
                self._answer(reply, self._ctx.peer_messages.gather(message["topic"], 1, readers=0))
            case "drill" if self.on_drill:
                self._answer(reply, self._holding(self.on_drill(self._rank, message)))
            case "drill":  # A job that a drill's rank has submitted inherits its variables.
                reply(None)
            case "trace":
                self.traces.handle(**message)
            case "counts":
                reply({"reports": self.reports, "rows": self.rows, "ordinal": self.uploads.ordinal})
            case "offer_recovery":
                self.recovery.offer(**message)
            case "next_order":
                self._answer(reply, self.recovery.next_order(**message))
            case "expect_order":
                self._answer(reply, self.recovery.expect_order(**message))
            case "catch_up":
                self._catch_up(**message)
            case "lost_checkpoint":
                self._record(_checked(message.pop("metrics").encode()), report=True, lost=message)
            case "skip_rows":
                self.rows += int(message["count"])
            case "recovered":
                self.recovery.record_recovered(**message)
            case "give_up":
                self.recovery.give_up(**message)
            case "fail":
                shown = message.pop("shown")
                self._on_failure(codec.from_document(Failure, message), shown)
            case "exit":
                self._on_exit(int(message["code"]))

    def send_progress(self, watch: int | None = None) -> None:
        """Tell the coordinator of a rank's first report, and of later ones only while a checkpoint waits for them."""
        self._watch = self._watch if watch is None else watch
        if self._ctx.world_size > 1 and self.reports > self._told and (not self._told or self._told < self._watch):
            self._told = self.reports
            self._ctx.send(events.RankPassed(*self._ctx.ids, self._rank, self.reports))

    def follow(self, former: "RankMessages") -> None:
        """Take over from a predecessor on this node, of which the coordinator may not have heard everything."""
        self.predecessors_reports = max(self.predecessors_reports, former.reports, former.predecessors_reports)
        self.uploads.serial = max(self.uploads.serial, former.uploads.serial)
        self.reported_folders = dict(former.reported_folders)

    def leave_collectives(self) -> None:
        """Ranks have been replaced, so a `barrier` that has begun can never end."""
        self._collectives = 0
        for wait in self._collective_waits:
            wait.cancel()

    def answer_halt(self, *, final: bool) -> bool:
        """Tell a rank that is waiting for its sweep's decision to end. Returns whether it was waiting."""
        if self._verdict is None or self._verdict.done():
            return False
        self._verdict.set_result({"halt": "stop" if final else "park"})
        return True

    def when_passed(self, report: int, action: Callable[[], None]) -> None:
        if self.reports >= report:
            action()
        else:
            self._awaited = report, action

    def close(self) -> None:
        for wait in self._waits:
            wait.cancel()
        while self._reserved:
            self.uploads.release(self._reserved.pop())
        self._buffers.close()
        self.snapshots.latest = None
        self.uploads.local_copies.close()

    def _collective(self, reply: Reply, text: str, generation: int = 0) -> None:
        """The answer is None if ranks are replaced first."""
        ctx = self._ctx
        if generation < ctx.plan.attempt.generation:
            reply(None)
            return

        def finished(wait: "asyncio.Task[object]") -> None:
            self._collective_waits.discard(wait)
            if wait.cancelled():
                reply(None)

        self._collectives += 1
        ctx.peer_messages.post(f"round:{self._collectives}", self._rank, text)
        self._collective_waits.add(wait := self._gather(reply, f"round:{self._collectives}", ctx.world_size))
        wait.add_done_callback(finished)

    def _catch_up(self, counts: dict[str, int], recent: list[dict[str, Any]]) -> None:
        """Go on from the predecessor's numbers. Its `recent` rows may have been lost with its node."""
        for row in recent:
            is_report = row["kind"] == "report"
            self.reports, self.rows = row["reports"] - is_report, row["serial"] - 1
            if row["reports"] >= self.predecessors_reports:
                metrics = self._ctx.redactor.metrics(_checked(row["metrics"].encode()))
                self._record(metrics, report=is_report, lost=row["checkpoint"])
        self.reports, self.rows, self.uploads.ordinal = counts["reports"], counts["rows"], counts["ordinal"]

    def _report_lost_part(self, metrics: bytes, *, complete: bool, snapshot: bool) -> None:
        """Tell the coordinator that the predecessor's part of the latest report will never come."""
        kind: Kind = "complete" if complete else "shared"
        event = self.uploads.describe(None, self.reports, metrics.decode(), None, kind)
        if self.reports > self.predecessors_reports:
            part = replace(event.part, files=[], error=f"rank {self._rank} {LOST_PART}", in_memory=snapshot)
            self._ctx.send(replace(event, part=part))

    def _record(
        self, metrics: bytes, *, report: bool, checkpoint: bool = False, lost: dict[str, bool] | None = None
    ) -> None:
        """`lost` describes a checkpoint that the predecessor made with this report."""
        self.reports += report
        self.rows += 1
        if lost:
            metrics = self._ctx.redactor.metrics(metrics)
            self._report_lost_part(metrics, **lost)
        if report:
            if self.reports <= self.predecessors_reports:
                return
            self.scores.add_report(metrics)
        kind = b'"report","checkpoint":true' if checkpoint else b'"report"' if report else b'"log"'
        row = b'%b"kind":%b,"index":%d,"serial":%d,"time":%.6f,"metrics":%b}' % (
            self._row, kind, self.reports, self.rows, time.time(), metrics,
        )  # fmt: skip
        self._ctx.node.writer.row("results", self._ctx.job_id, self._ctx.token, row)
        if report and self._trial:
            self._send_to_sweep(self._trial.sweep, metrics)
        if self._awaited and self.reports >= self._awaited[0]:
            action, self._awaited = self._awaited[1], None
            action()

    def _send_to_sweep(self, sweep_id: str, metrics: bytes) -> None:
        ctx, waiting = self._ctx, self._verdict is not None
        head = {"kind": "result", "job": ctx.job_id, "attempt": ctx.number, "index": self.reports}
        if generation := ctx.plan.attempt.generation_of(0):
            head["generation"] = generation
        opening = json.dumps({**head, "token": ctx.token} if waiting else head).encode()[:-1]
        ctx.node.writer.row("results", sweep_id, ctx.token, b'%b,"metrics":%b}' % (opening, metrics), now=waiting)

    async def _await_verdict(self) -> object:
        """Wait for the sweep's decision. "Continue" arrives as a peer message, and "halt" in the node's orders."""
        assert self._verdict
        readers = 0 if self._ctx.world_size > 1 else 1  # A replacement of this rank would ask again.
        posted = self._ctx.node.start(self._ctx.peer_messages.gather(f"verdict:{self.reports}", 1, readers))
        try:
            either: list[asyncio.Future[Any]] = [posted, self._verdict]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            return self._verdict.result() if self._verdict.done() else json.loads(posted.result()[0])
        finally:
            posted.cancel()
            self._verdict = None

    def _checkpoint(
        self,
        reply: Reply,
        *,
        staged: str,
        size: int,
        metrics: str,
        name: str | None,
        complete: bool,
        report: bool,
        row: bool,
        wait: bool,
        disjoint: bool,
        snapshot: bool = False,
    ) -> None:
        metrics = self._ctx.redactor.metrics(_checked(metrics.encode())).decode()
        if row:
            self._record(metrics.encode(), report=report, checkpoint=report and not snapshot)
        # A helper's checkpoint belongs to no result, so it cannot line up with other ranks' and stands alone.
        kind: Kind = "helper" if not report else "complete" if complete else "shared"
        self._reserved.remove(size)
        files, self._told = self._buffers.collect(staged), self.reports
        if report and self.reports <= self.predecessors_reports:  # The predecessor has handed this part over.
            self.uploads.release(size)
            self.uploads.ordinal += not complete
            if wait:
                reply(None)
            return
        if snapshot:
            self.uploads.release(size)
            event = self.uploads.describe(files, self.reports, metrics, name, kind)
            self.snapshots.add(event, files, disjoint=disjoint)
            return
        self.snapshots.latest = None if report else self.snapshots.latest
        upload = self.uploads.add(files, size, self.reports, metrics, name, kind, disjoint=disjoint, awaited=wait)
        if wait:
            self._answer(reply, self._holding(asyncio.shield(upload)))

    async def _fetch(self, spans: dict[str, list[Span]] | None) -> dict[str, str] | str:
        """Fetch parts of the resume point, or else all that is left of it. Returns their paths, or an error."""
        ctx, point = self._ctx, self._resume_point
        assert point
        try:
            return await ctx.store(lambda: point.fetch_rest() if spans is None else point.fetch_spans(spans)) or {}
        except DamagedCheckpointError as error:
            # Once the attempt has saved, retention may have deleted its resume point, which is no reason to go back.
            if ctx.plan.attempt.resume_from and not self.uploads.begun:
                ctx.abort(Failure("checkpoint", type(error).__name__, str(error)))
            advice = "; a resume point may go once the job has saved, so read it before then"
            return str(error) + (advice if self.uploads.begun else "")

    async def _copy_latest(self, copying: Awaitable[str | None]) -> str | None:
        try:
            return await copying
        except OSError as error:
            return f"cannot copy this rank's last checkpoint: {error}"

    async def _reserve(self, size: int, replaces: bool = False, snapshot: bool = False) -> None:
        self._buffers.end_reading()
        if snapshot:
            await self.snapshots.wait_for_room()
        await self.uploads.reserve(size, replaces_latest=replaces)
        self._reserved.append(size)

    async def _holding(self, work: Awaitable[object]) -> object:
        self.held += 1
        try:
            return await work
        finally:
            self.held -= 1

    def _gather(self, reply: Reply, topic: str, senders: int) -> "asyncio.Task[object]":
        return self._answer(reply, self._ctx.peer_messages.gather(topic, senders, readers=len(self._ctx.trainers)))

    def _answer(self, reply: Reply, work: Coroutine[Any, Any, object]) -> "asyncio.Task[object]":
        def finished(task: "asyncio.Task[object]") -> None:
            self._waits.discard(task)
            if not task.cancelled() and not task.exception():
                reply(task.result())

        task = self._ctx.start(work)
        self._waits.add(task)
        task.add_done_callback(finished)
        return task


def _checked(metrics: bytes) -> bytes:
    """Validate a row. Readers parse rows in bulk, so one that is not a one-line JSON object would spoil a feed."""
    try:
        values = pydantic_core.from_json(metrics, cache_strings=False)
    except ValueError:  # pydantic's parser is much faster than Python's, but refuses lone surrogates and deep nesting.
        values = json.loads(metrics.decode())
    if type(values) is not dict or b"\n" in metrics:
        raise ValueError("metrics must be a JSON object on one line")
    return metrics
