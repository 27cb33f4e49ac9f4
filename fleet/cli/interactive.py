"""The commands that go into a running job: `exec`, `shell` and `forward`."""

import contextlib
import inspect
import signal
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fleet.cli import launch
from fleet.cli.common import JobId
from fleet.client.display import console
from fleet.client.follow import follow
from fleet.client.interactive import commands, forwarding
from fleet.client.job import Job, get_job
from fleet.model import limits, tunnels
from fleet.model.errors import FleetError, SpecError

Rank = Annotated[int, Option(metavar="R", min=0, help="The rank to enter. Default: 0.", show_default=False)]

_ENDING_S = 10.0
_OF_RUN = (
    "cpus_per_worker", "gpus_per_worker", "memory_per_worker", "resource", "label", "priority", "pool", "project",
    "time_limit_s", "input", "if_unplaceable", "name", "tag", "env", "secret", "python", "pip", "uv", "conda", "image",
    "mount", "memory_limit", "working_dir", "sets",
)  # fmt: skip


def exec(job_id: JobId, command: Annotated[list[str], Argument(metavar="-- COMMAND...")], rank: Rank = 0) -> None:
    """Run a command beside a running rank, with its folder, variables and GPUs. Exits as the command does."""
    with _ending_on_signals():
        raise typer.Exit(commands.execute(get_job(job_id), rank, command))


def shell(
    job_id: Annotated[
        str | None, Argument(metavar="ID", help="Default: a new job, which the options describe.")
    ] = None,
    rank: Rank = 0,
    idle: Annotated[
        str | None, Option(metavar="TIME", help="End the new job once it has been idle this long. Default: 30m.")
    ] = None,
    **run_options: Any,
) -> None:
    """Open a shell beside a running rank. With no job, reserve resources for a shell until you leave it."""
    if job_id and (idle or any(value not in (None, [], ()) for value in run_options.values())):
        raise SpecError("with a job's ID, `fleet shell` takes only --rank; its other options describe a new job")
    if rank and not job_id:
        raise SpecError("--rank goes with a job's ID")
    with _ending_on_signals():
        with contextlib.nullcontext(get_job(job_id)) if job_id else _reserved(idle or "30m", run_options) as job:
            code = commands.shell(job, rank)
        raise typer.Exit(code)


def forward(
    job_id: JobId,
    port: Annotated[int, Argument(metavar="PORT", min=1, max=65_535, help="A port on the rank's node's loopback.")],
    rank: Rank = 0,
    local_port: Annotated[
        int | None, Option(metavar="PORT", min=0, max=65_535, help="Default: the same if it is free, or else any.")
    ] = None,
) -> None:
    """Reach a port of a running job from this machine, until Ctrl-C. Prints the local address."""
    with _ending_on_signals():
        forwarding.forward(
            get_job(job_id), rank, port, local_port, lambda local: print(f"http://127.0.0.1:{local}", flush=True)
        )


@contextlib.contextmanager
def _reserved(idle: str, run_options: dict[str, Any]) -> Iterator[Job]:
    """A new job, once it runs. If the tunnel breaks, the job is kept until it is idle, so that its user can return."""
    from fleet.model.fields import seconds

    if (idle_s := seconds("--idle", idle)) < limits.SHORTEST_IDLE_S:
        raise SpecError(f"--idle should be at least {limits.SHORTEST_IDLE_S}s")
    own = {"target": ["python", *tunnels.RESERVATION, f"{idle_s:g}"], "preemptible": False}
    job = launch.read_request({**run_options, **own, "name": run_options["name"] or "shell"}).submit()
    console.say(f"job {job.id} ends when you leave this shell, or once it has been idle for {idle}")
    try:
        _wait_until_running(job)
        yield job
    except FleetError:
        with contextlib.suppress(TimeoutError):
            if job.wait(_ENDING_S) == "succeeded":
                raise FleetError(f"job {job.id} has ended, since it was idle for {idle}") from None
        raise
    except KeyboardInterrupt:
        job.cancel()
        raise
    job.cancel()
    job.wait()


def _wait_until_running(job: Job) -> None:
    said = ""
    for update in follow(job._backend, job.id):
        record = update.record
        if record["state"] == "running" and record["attempts"][-1]["ranks"][0]["pid"]:
            return
        if record["state"] == "queued" and record["reason"] not in ("", said):
            console.say(said := record["reason"])
    raise FleetError(f"job {job.id} {record['state']}: {record['reason']}".removesuffix(": "))


@contextlib.contextmanager
def _ending_on_signals() -> Iterator[None]:
    """So the tunnel is closed, and the terminal is put back as it was."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    except KeyboardInterrupt:
        raise typer.Exit(130) from None


def _with_run_options() -> inspect.Signature:
    *own, _ = inspect.signature(shell).parameters.values()
    of_run = inspect.signature(launch.run).parameters
    return inspect.Signature([*own, *(of_run[name] for name in _OF_RUN)])


shell.__signature__ = _with_run_options()  # type: ignore[attr-defined]
shell.__annotations__ |= {name: launch.run.__annotations__[name] for name in _OF_RUN}
