"""Runs the programs that prepare an environment, such as pip, uv and Apptainer.

Each is a child of the plain fork server, as a rank may be. So it has the jobs' user, it can run in a job's container,
and nothing that it starts outlives it or the worker.
"""

import asyncio
import contextlib
import errno
import os
import re
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from fleet.model import limits
from fleet.system import processes
from workers.attempt.context import AttemptContext
from workers.environments.views import View
from workers.errors import NodeError, SetupError
from workers.node import process_tree

_LOOK_EVERY_S = 1.0
_NOTE_EVERY_S = 30.0
_LEAST_PROGRESS_BYTES = 16 * limits.KIB
"""An idle program still reads and writes a few bytes, to wake its own threads."""
_KEPT_BYTES = 4 * limits.MIB
_LINES_SHOWN = 40
_UNREACHABLE = re.compile(
    r"NewConnectionError|NameResolutionError|ProxyError|SSLError|TimeoutError|error sending request"
    r"|Download error \(\d+\)|Could not resolve host|Multiple errors occurred|Subdir .* not loaded"
)


@dataclass(frozen=True)
class Outcome:
    code: int
    output: bytes
    errors: str

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")


@dataclass(frozen=True)
class Runner:
    ctx: AttemptContext
    variables: Mapping[str, str]
    view: View
    folder: str | Path = "/"
    """By default the root, so that no file in the worker's folder is imported as a module."""

    async def check(self, command: list[str], problem: str, *, doing: str = "", local: bool = True) -> Outcome:
        """Raise with the program's last lines if it fails. Unless `local`, it would fail on any node."""
        done = await self.run(command, doing=doing)
        if done.code:
            raise self.failure(done, problem, local=local)
        return done

    def failure(self, done: Outcome, problem: str, *, local: bool) -> Exception:
        lines = [line for line in (done.errors.strip() or done.text.strip()).splitlines() if line.strip()]
        lines = [line[:1000] for line in self.ctx.redactor.fields(lines)] or [f"exit code {done.code}"]
        last = lines[-_LINES_SHOWN:]
        # uv and micromamba give the cause first, and pip gives it last.
        cause = next((line for line in lines if re.match(r"\s*(error|FATAL|×)\W(?!subprocess-exited)", line)), last[-1])  # noqa: RUF001
        message = "\n".join([f"{problem}: {cause.strip()}", *(last if len(last) > 1 else ())])
        if os.strerror(errno.ENOSPC).lower() in message.lower():
            return NodeError(message)
        return SetupError(message, local=local or done.code < 0 or bool(_UNREACHABLE.search(done.errors)))

    async def run(self, command: list[str], *, doing: str = "", echo: Callable[[str], None] | None = None) -> Outcome:
        """If it is `doing` something long, the job's log says so now and then, and a long silence ends it.

        `echo` is given its standard error, some lines at a time.
        """
        node = self.ctx.node
        request = {"exec": command, "folder": str(self.folder), "environment": dict(self.variables)}
        with tempfile.TemporaryFile(dir=node.folder) as output, tempfile.TemporaryFile(dir=node.folder) as errors:
            descriptors = [output.fileno(), errors.fileno()]
            child = await node.fork_servers.plain().spawn({**request, "view": self.view.described()}, descriptors)
            progress, echoed = _Progress(self.ctx, child.pid, doing), 0
            try:
                while not child.exited.done():
                    await asyncio.wait([child.exited], timeout=_LOOK_EVERY_S)
                    if echo:
                        echoed = _echo(errors, echoed, echo, is_last=child.exited.done())
                    if doing and not child.exited.done():
                        await node.in_thread(progress.check)
            finally:
                if not child.exited.done():  # Whoever comes next must not share a folder with it.
                    processes.kill_group(child.pid)
                    await asyncio.wait([child.exited], timeout=node.settings.stop_grace_s)
            if (code := child.exited.result()) is None:
                raise NodeError("its fork server has stopped")
            return Outcome(code, _tail(output), _tail(errors).decode(errors="replace"))


class _Progress:
    def __init__(self, ctx: AttemptContext, pid: int, doing: str) -> None:
        self._ctx, self._pid, self._doing = ctx, pid, doing
        self._began = self._noted_at = self._moved_at = time.monotonic()
        self._bytes, self._cpu_s = 0, 0.0

    def check(self) -> None:
        ctx, now, moved, cpu_s = self._ctx, time.monotonic(), 0, process_tree.cpu_s(self._pid)
        for process in process_tree.members(self._pid):
            with contextlib.suppress(psutil.Error, AttributeError):  # Only Linux has these counters.
                moved += process.io_counters().write_chars
        if abs(moved - self._bytes) >= _LEAST_PROGRESS_BYTES or abs(cpu_s - self._cpu_s) >= 1:
            self._bytes, self._cpu_s, self._moved_at = moved, cpu_s, now
        if now - self._moved_at > (timeout_s := ctx.node.settings.storage_timeout_s):
            raise SetupError(f"{ctx.node.name} made no progress {self._doing} for {timeout_s:g} s", local=True)
        if now - self._noted_at >= max(_NOTE_EVERY_S, len(ctx.nodes)):
            self._noted_at = now
            ctx.note(
                f"{ctx.node.name} is still {self._doing}: {limits.size(moved)} written in {now - self._began:.0f} s"
            )


def _echo(file: IO[bytes], offset: int, echo: Callable[[str], None], *, is_last: bool) -> int:
    """Returns the offset of what is left. Of a flood, only the end is shown."""
    size = os.fstat(file.fileno()).st_size
    offset = max(offset, size - 64 * limits.KIB)
    data = os.pread(file.fileno(), size - offset, offset)
    data = data if is_last else data[: data.rfind(b"\n") + 1]
    if data.strip():
        echo(data.decode(errors="replace").rstrip())
    return offset + len(data)


def _tail(file: IO[bytes]) -> bytes:
    return os.pread(file.fileno(), _KEPT_BYTES, max(0, os.fstat(file.fileno()).st_size - _KEPT_BYTES))
