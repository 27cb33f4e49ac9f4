"""Decides whether a rank's process is kept for its sweep's next trial, and whether a rank may have a kept one."""

import json
import socket
import sys
import time
from dataclasses import replace
from io import FileIO

from fleet.store.feeds import segments
from workers.attempt.context import AttemptContext
from workers.attempt.rank_socket import Reply, WithFile
from workers.child import startup
from workers.errors import printable
from workers.node.fork_servers import Child
from workers.node.kept_processes import Fit, Kept

_COUNTERS = ("cpu_s", "disk_read", "disk_written", "peak_rss")


class ProcessReuse:
    def __init__(self, ctx: AttemptContext, python: str, variables: dict[str, str]) -> None:
        self._ctx, self._variables = ctx, variables
        self._fit = None if self._obstacle() else self._describe(python)
        self._kept: Kept | None = None

    async def resume(self, folder: str, descriptors: list[int]) -> Child | None:
        """Give the rank a kept process, or else have the node end those that it keeps."""
        if self._ctx.is_driver:  # It reserves nothing.
            return None
        return await self._ctx.node.kept_processes.resume(self._fit, folder, self._variables, descriptors)

    def consider(self, child: Child, offer: bytes, reply: Reply, *, is_sound: bool) -> None:
        """Answer a process whose trial has ended. If it is kept, `child` counts as having exited with 0."""
        ctx, said = self._ctx, json.loads(offer)
        usage = {name: float(said["usage"][name]) for name in _COUNTERS if name in said["usage"]}
        if not is_sound or ctx.closed or ctx.node.stopping:
            reply(None)
        elif said["obstacle"] or self._fit is None:
            self._explain(self._obstacle() or str(said["obstacle"]))
            reply(None)
        else:
            ours, theirs = socket.socketpair()
            with FileIO(theirs.detach()) as file:
                reply(WithFile(None, file))
            self._kept = Kept(self._fit, child.pass_on(usage), ours, self._variables)

    async def keep(self) -> None:
        """Call once the rank's socket and pipes are closed."""
        if self._kept:
            await self._ctx.node.kept_processes.add(self._kept)

    def _obstacle(self) -> str:
        ctx, spec = self._ctx, self._ctx.spec
        obstacles = (
            (not (spec.trial and spec.function) or ctx.is_driver, "it is no trial of a function or a class"),
            (len(ctx.plan.attempt.ranks) > 1, "it has several bundles"),
            (spec.memory_limit, "memory_limit is enforced for each process"),
            (ctx.view.binds, "each trial makes its own mounts"),
            (spec.startup_hook, "each trial runs the startup_hook"),
            (startup.PROJECT_VARIABLE in self._variables, "each trial installs the project"),
            (sys.platform != "linux", "that takes Linux"),
        )
        return next((reason for holds, reason in obstacles if holds), "")

    def _describe(self, python: str) -> Fit:
        ctx, rank = self._ctx, self._ctx.plan.attempt.ranks[0]
        assert ctx.spec.trial
        common = ctx.spec.model_copy(update={"trial": None, "start_from": None, "priority": 0})
        cards = [ctx.node.info.gpus[position] for position in rank.gpus]
        return Fit(ctx.spec.trial.sweep, common, python, replace(ctx.view, scratch=""), rank.resources, cards)

    def _explain(self, obstacle: str) -> None:
        """Tell the trial's log and, once for each node, its sweep's."""
        ctx, warned = self._ctx, self._ctx.node.kept_processes.warned_sweeps
        text = printable(
            ctx.redactor.fields(f"reuse_actors: the process of {ctx.job_id} is not reused, since {obstacle}")
        )
        ctx.note(text)
        if ctx.spec.trial and ctx.spec.trial.sweep not in warned:
            warned.append(ctx.spec.trial.sweep)
            row = json.dumps(segments.note_row(time.time(), text, True)).encode()
            ctx.node.writer.row("log", ctx.spec.trial.sweep, ctx.token, row)
