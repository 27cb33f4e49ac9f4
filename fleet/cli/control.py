"""`wait`, `cancel`, `pause`, `resume` and `recover`."""

import contextlib
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import fleet
from fleet.cli.common import JobId, announce_start
from fleet.model.errors import FleetError
from fleet.system import terminal

_CONFIRM_S = 10.0
_TIMED_OUT = 124


def wait(
    job_id: JobId,
    timeout: Annotated[float | None, typer.Option(metavar="S", min=0, help="Give up after this.")] = None,
) -> None:
    """Wait for a job to end. Exits 0 if it succeeded, 124 on a timeout, and 1 otherwise."""
    announce_start(job := fleet.get_job(job_id))
    try:
        code = int(job.wait(timeout) != "succeeded")
    except TimeoutError:
        code = _TIMED_OUT
    _print_state(job)
    raise typer.Exit(code)


def cancel(job_id: JobId) -> None:
    """Stop a job for good."""
    announce_start(job := fleet.get_job(job_id))
    job.cancel()
    _confirm(job, "cancel", lambda state: False)


def pause(job_id: JobId) -> None:
    """Stop a job's ranks and free their resources, until it is resumed."""
    announce_start(job := fleet.get_job(job_id))
    job.pause()
    _confirm(job, "pause", lambda state: state == "paused")


def resume(job_id: JobId) -> None:
    """Continue a paused job from its latest checkpoint."""
    announce_start(job := fleet.get_job(job_id))
    job.resume()
    _confirm(job, "resume", lambda state: state != "paused")


def recover(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")] = False,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="The fleet that owns the storage is gone for good; replace it.")
    ] = False,
) -> None:
    """After the loss of Redis, list finished jobs again and resume unfinished ones, from storage."""
    from fleet.admin import takeover
    from fleet.client import connection
    from fleet.client.direct.backend import as_direct
    from fleet.store import policies
    from fleet.store.jobs import recovery
    from fleet.store.objects.storage import open_storage

    current, finished, failed = as_direct(connection.current()), 0, False
    if current.local:
        current.local.take_over = take_over and not dry_run
    with current.using(start=not (take_over and dry_run)) as redis:
        storage = open_storage(current.local.next_storage) if redis is None and current.local else current.storage()
        if redis is not None:
            takeover.secure(current, redis, storage, take_over=take_over, dry_run=dry_run)
        if not dry_run:
            policies.restore(redis, storage)
        for record in recovery.missing(redis, storage):
            try:
                if not dry_run:
                    recovery.restore(redis, storage, record)
            except (FleetError, ValueError) as error:
                print(terminal.plain(f"could not recover {record['id']}: {error}"), file=sys.stderr)
                failed = True
                continue
            if record["finished_at"] is None:
                print(terminal.plain(f"{'would take up' if dry_run else 'took up'} {record['id']} ({record['state']})"))
            else:
                finished += 1
    print(f"finished jobs {'to list' if dry_run else 'listed'} again, from {storage.url}: {finished}")
    raise typer.Exit(failed)


def _confirm(job: "fleet.Job", action: str, done: Callable[[str], bool]) -> None:
    from fleet.client.follow import follow

    with contextlib.suppress(TimeoutError):
        for update in follow(job._backend, job.id, timeout_s=_CONFIRM_S):
            if done(update.record["state"]):
                break
        _print_state(job)
        return
    print(f"the request to {action} job {job.id} is stored, and has yet to take effect", file=sys.stderr)


def _print_state(job: "fleet.Job") -> None:
    status = job.status()
    reason = f": {status['reason']}" if status["reason"] and status["state"] in ("failed", "queued") else ""
    print(terminal.plain(f"job {job.id} {status['state']}{reason}"), file=sys.stderr)
