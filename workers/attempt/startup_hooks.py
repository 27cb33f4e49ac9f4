"""Enables the hooks of `workers.child.startup` for an attempt's processes."""

import contextlib
import os
import shlex
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from fleet.model import layout, limits
from fleet.system import terminal
from workers.attempt.context import AttemptContext
from workers.attempt.program import Program
from workers.attempt.rendezvous import StoreEndpoint
from workers.child import startup
from workers.child.startup import own_writes, submitted_source
from workers.errors import SetupError

_SHELLS = ("sh", "bash", "dash", "zsh")


def variables(ctx: AttemptContext, job: dict[str, str], endpoint: StoreEndpoint | None) -> dict[str, str]:
    """The job's variables, with those that the hooks need. Forked ranks with a hosted store need none."""
    added = {}
    if endpoint and not endpoint.hosted:
        added[startup.PRIVATE_STORE_VARIABLE] = "1"
    if snapshot := _snapshot_file(ctx):
        added[startup.SNAPSHOT_VARIABLE] = str(snapshot)
    if ctx.spec.resume_drill:
        added[startup.RESUME_PROBE_VARIABLE] = "1"
    if added or startup.COMPAT_VARIABLE in job:
        added["PYTHONPATH"] = os.pathsep.join(filter(None, (startup.SITE_FOLDER, job.get("PYTHONPATH"))))
    return job | added


def as_submitted(ctx: AttemptContext, program: Program, folder: Path) -> Program:
    """Log which of a local job's files have changed, and run its shell script as it was submitted. This blocks."""
    if (file := _snapshot_file(ctx)) is None:
        return program
    snapshot = submitted_source.Snapshot(str(file))
    writes = own_writes.Writes(str(file), "earlier")
    earlier = writes.end_unwatched(snapshot) or []
    changed = {
        path: kind
        for path, (kind, *_) in snapshot.index.items()
        if snapshot.has_changed(path) and not writes.includes(path)
    }
    if program.python is None and ctx.spec.command:
        program = replace(program, command=_shell_command(program.command, folder, snapshot, changed))
    if ctx.node_rank == 0:
        _note(ctx, earlier, folder, "these files changed while earlier jobs ran, and are read as they now are")
        restored = [path for path, kind in changed.items() if kind != submitted_source.OTHER]
        _note(ctx, restored, folder, "the job uses these files as they were submitted, before they changed")
        live = [path for path in changed if path not in restored]
        _note(ctx, live, folder, "these files have changed since the job was submitted, and are read as they now are")
    return program


@contextlib.asynccontextmanager
async def recording_writes(ctx: AttemptContext, rank: int, program: Program) -> AsyncIterator[None]:
    """Record a rank's writes for it, since neither a non-Python command nor a killed process can do so itself."""
    if (file := _snapshot_file(ctx)) is None:
        yield
        return
    writes = own_writes.Writes(str(file), ctx.job_id, str(rank) if rank in ctx.trainers and not ctx.is_driver else "")
    if program.python is None:
        writes.begin_unwatched(time.time_ns())
    try:
        yield
    finally:
        if writes.is_unwatched():
            with contextlib.suppress(FileNotFoundError):  # The job has ended.
                await ctx.node.in_thread(lambda: writes.end_unwatched(submitted_source.Snapshot(str(file))))


def _snapshot_file(ctx: AttemptContext) -> Path | None:
    file = ctx.spec.submitter and Path(layout.source_snapshot(ctx.spec.submitter.environment_file))
    return file if file and file.exists() else None


def _shell_command(
    command: list[str], folder: Path, snapshot: submitted_source.Snapshot, changed: dict[str, str]
) -> list[str]:
    """Replace a changed script's name with its submitted text. The name is still the script's `$0`."""
    position = 0
    if os.path.basename(command[0]) in _SHELLS:
        position = next((at for at, word in enumerate(command) if at and not word.startswith("-")), 0)
    script = folder / command[position]
    path = os.path.join(os.path.realpath(script.parent), script.name)
    if changed.get(path) != submitted_source.OTHER:
        return command
    text = os.fsdecode(snapshot.read(path))
    shell = command[:position] or shlex.split(text.partition("\n")[0].removeprefix("#!"))
    is_shell = any(os.path.basename(word) in _SHELLS for word in shell[:2])
    if not is_shell or "BASH_SOURCE" in text or len(text) > 100 * limits.KIB:
        raise SetupError(
            f"{command[position]} has changed since the job was submitted, and can be run only from its file; submit "
            "the job again with --working-dir, so that it runs in a copy of the folder"
        )
    changed[path] = submitted_source.SOURCE
    return [*shell, "-c", text, *command[position:]]


def _note(ctx: AttemptContext, paths: list[str], folder: Path, text: str) -> None:
    if paths:
        names = [path.removeprefix(f"{os.path.realpath(folder)}/") for path in paths]
        ctx.note(f"{text}: {terminal.abbreviate(names, most=5)}")
