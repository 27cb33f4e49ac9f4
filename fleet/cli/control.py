"""The commands that wait for a job or steer it: `wait`, `cancel`, `pause` and `resume`."""

import contextlib
import sys
from collections.abc import Callable
from typing import Annotated, Literal

import typer

from fleet.cli.common import TIMED_OUT, JobId, announce_start
from fleet.client.follow import follow
from fleet.client.job import Job, get_job
from fleet.system import terminal

_CONFIRM_S = 10.0


def wait(
    job_id: JobId,
    timeout: Annotated[float | None, typer.Option(metavar="S", min=0, help="Give up after this.")] = None,
) -> None:
    """Wait for a job to end. Exits 0 if it succeeded, 124 on a timeout, and 1 otherwise."""
    announce_start(job := get_job(job_id))
    try:
        code = int(job.wait(timeout) != "succeeded")
    except TimeoutError:
        code = TIMED_OUT
    _print_state(job)
    raise typer.Exit(code)


def cancel(job_id: JobId) -> None:
    """Stop a job for good."""
    _request(job_id, "cancel", lambda state: False)


def pause(job_id: JobId) -> None:
    """Stop a job's ranks and free their resources, until it is resumed."""
    _request(job_id, "pause", lambda state: state == "paused")


def resume(job_id: JobId) -> None:
    """Continue a paused job from its latest checkpoint."""
    _request(job_id, "resume", lambda state: state != "paused")


def _request(job_id: str, action: Literal["cancel", "pause", "resume"], done: Callable[[str], bool]) -> None:
    """Make the request, and wait briefly until the job has ended or is in a state that `done` accepts."""
    announce_start(job := get_job(job_id))
    job._request(action)
    with contextlib.suppress(TimeoutError):
        for update in follow(job._backend, job.id, timeout_s=_CONFIRM_S):
            if done(update.record["state"]):
                break
        _print_state(job)
        return
    print(f"the request to {action} job {job.id} is stored, and has yet to take effect", file=sys.stderr)


def _print_state(job: Job) -> None:
    status = job.status()
    reason = f": {status['reason']}" if status["reason"] and status["state"] in ("failed", "queued") else ""
    print(terminal.plain(f"job {job.id} {status['state']}{reason}"), file=sys.stderr)
