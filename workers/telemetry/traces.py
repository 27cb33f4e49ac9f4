"""Passes requests for traces to a rank, and stores the results. `fleet.train.tracer` is the rank's side."""

import asyncio
import json
from dataclasses import asdict

from fleet.model import layout
from fleet.model.attempts import TraceRequest
from fleet.model.errors import FleetError
from fleet.model.spec import step_range
from fleet.store.objects.storage import open_storage
from fleet.system.shared_counters import SharedCounters
from workers.attempt.context import AttemptContext
from workers.errors import SetupError


class Traces:
    """Every request gets one row in the profile feed: a trace, or why there is none."""

    def __init__(self, ctx: AttemptContext, rank: int) -> None:
        self._ctx, self._rank = ctx, rank
        self._counters: SharedCounters | None = None
        self._seen: set[str] = set()
        self._open: dict[str, TraceRequest] = {}
        self._uploads: list[asyncio.Task[None]] = []
        if ctx.spec.trace_steps:
            first, end = step_range(ctx.spec.trace_steps)
            self.ask(TraceRequest("trace_steps", end - first, first=first))

    def ask(self, request: TraceRequest) -> None:
        mine = request.rank in (None, self._rank) and self._rank in self._ctx.trainers and not self._ctx.is_driver
        if mine and request.id not in self._seen:
            self._seen.add(request.id)
            self._open[request.id] = request
            self._forward(request)

    def close(self) -> None:
        self._counters = None

    def start(self, counters: SharedCounters) -> None:
        self._counters = counters
        for request in list(self._open.values()):
            self._forward(request)

    def handle(self, request: str, first: int = 0, steps: int = 0, problem: str | None = None) -> None:
        if self._open.pop(request, None) is None:
            return
        if problem:
            self._refuse(request, problem)
        else:
            self._uploads.append(self._ctx.node.start(self._store(request, first, steps)))

    async def settle(self) -> None:
        """Answer the open requests after the rank has exited. Rows are accepted only until its exit is reported."""
        while self._open:
            steps = int(self._counters.timings()["steps"]) if self._counters else 0
            why = f"it ended after {steps} steps" if steps else "it ended without a step of a torch optimizer"
            self._refuse(self._open.popitem()[0], why)
        if self._uploads:
            await asyncio.wait(self._uploads)

    def _forward(self, request: TraceRequest) -> None:
        try:
            if self._counters:
                self._counters.ask_for_trace(asdict(request))
        except OSError as error:
            self.handle(request.id, problem=f"its node could not pass on the request: {error}")

    async def _store(self, request: str, first: int, steps: int) -> None:
        assert self._counters
        ctx, file = self._ctx, self._counters.trace_file(request)
        key = layout.trace(ctx.job_id, ctx.number, self._rank, first, first + steps)
        try:
            await ctx.store(lambda: open_storage(ctx.plan.home).put_file(key, file))
        except (FleetError, SetupError, OSError) as error:
            self._refuse(request, f"it could not be stored: {error}")
        else:
            self._answer(request, first=first, steps=steps, key=key, problem=None)
        await ctx.node.in_thread(lambda: file.unlink(missing_ok=True))

    def _refuse(self, request: str, problem: str) -> None:
        self._ctx.note(f"rank {self._rank} has no trace: {problem}", warning=True)
        self._answer(request, first=None, steps=0, key=None, problem=problem)

    def _answer(self, request: str, **fields: object) -> None:
        ctx = self._ctx
        row = {"kind": "trace", "attempt": ctx.number, "rank": self._rank, "request": request, **fields}
        ctx.node.writer.row("profile", ctx.job_id, ctx.token, json.dumps(row).encode())
