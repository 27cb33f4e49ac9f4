"""The `profile` command, which shows ranks' usage and fetches traces."""

import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import fleet
from fleet.cli.common import TIMED_OUT, AsJson, JobId, Rank, print_json, print_table
from fleet.model import layout, limits
from fleet.model.errors import FleetError, SpecError
from fleet.system import terminal

_TRACE_WAIT_S = 60.0
_TRIALS_SHOWN = 20


def profile(
    job_id: JobId,
    rank: Rank = None,
    attempt: Annotated[int | None, Option(metavar="N", min=1, help="This attempt's. Default: the latest.")] = None,
    trace: Annotated[int | None, Option(metavar="STEPS", help="Run torch.profiler over the next steps.")] = None,
    traces: Annotated[
        Path | None, Option(metavar="FOLDER", help="Copy the stored traces here; with --trace, the new ones.")
    ] = None,
    timeout: Annotated[float | None, Option(metavar="S", min=0, help="How long --trace waits. Default: 60.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what each rank used and where its time went, or get torch.profiler traces."""
    if trace is None and timeout is not None:
        raise SpecError("--timeout goes with --trace")
    if trace is not None and attempt is not None:
        raise SpecError("--trace traces the running attempt; leave out --attempt")
    job = fleet.get_job(job_id)
    if trace is None and traces is None:
        (print_json if as_json else _print)(job.profile(rank=rank, attempt=attempt))
        return
    try:
        if trace is None:
            assert traces
            paths = job.traces(traces, rank=rank, attempt=attempt)
        else:
            paths = _trace(job, trace, traces, rank, _TRACE_WAIT_S if timeout is None else timeout)
    except OSError as error:
        raise FleetError(f"cannot write {error.filename}: {error.strerror}") from None
    if not paths:
        raise FleetError(f"job {job.id} has no such traces; --trace, or a job's --trace-steps, makes them")
    print(terminal.strict_json(paths) if as_json else "\n".join(paths))


def _trace(job: "fleet.Job", steps: int, folder: Path | None, rank: int | None, timeout_s: float) -> list[str]:
    try:
        paths = job.trace(steps, folder or Path(layout.segment(job.id), "traces"), rank=rank, timeout=timeout_s)
    except TimeoutError as error:
        print(f"fleet: {terminal.plain(str(error))}", file=sys.stderr)
        raise typer.Exit(TIMED_OUT) from None
    if rank is None and len(paths) < _ranks(job.status()):
        print(f"fleet: some ranks have no trace; `fleet profile {terminal.cell(job.id)}` says why", file=sys.stderr)
    return paths


def _ranks(status: dict[str, Any]) -> int:
    """An elastic job may have fewer ranks than it asked for."""
    return int(min(status["workers"], len(status["attempts"][-1]["ranks"])))


def _print(found: dict[str, Any]) -> None:
    name, ranks = terminal.cell(found["id"]), found["ranks"]
    if found["trials"] is not None:
        _print_sweep(name, found["trials"])
        return
    if not ranks:
        print(f"job {name} ({found['state']}) has had no attempt, so it has no profile")
        return
    stale = [rank["time"] for rank in ranks if rank["time"] and not rank["final"]]
    age = f", as sampled {terminal.duration(time.time() - min(stale))} ago" if stale else ""
    print(f"job {name} ({found['state']}), attempt {found['attempt']}{age}")
    _section([_usage(rank) for rank in ranks])
    if any(rank["peak_memory"] is None and rank["peak_rss"] for rank in ranks):
        print("<: it ended before any sample, so this includes pages shared with other processes")
    if replaced := [str(rank["rank"]) for rank in ranks if rank["generation"]]:
        print(f"rank {terminal.abbreviate(replaced)}: replaced in this attempt, so only the newest process is shown")
    _section([_steps(rank) for rank in ranks if rank["steps"] or rank["data_wait_s"]])
    _section([_network(node) for node in found["nodes"] if node["series"]])
    print()
    if not any(rank["steps"] for rank in ranks):
        print("no steps of a torch optimizer were seen")
    for trace in found["traces"]:
        if trace["problem"]:
            print(f"rank {trace['rank']} has no trace: {terminal.cell(trace['problem'])}")
    if stored := sum(not trace["problem"] for trace in found["traces"]):
        print(f"traces: {stored}; `fleet profile {name} --traces FOLDER` fetches them")
    print("\n".join(terminal.cell(finding["message"]) for finding in found["findings"]) or "no findings")


def _print_sweep(name: str, jobs: list[str]) -> None:
    print(f"job {name} is a sweep, and has no ranks. Each trial's job has a profile:")
    for job_id in jobs[:_TRIALS_SHOWN]:
        print(f"  fleet profile {terminal.cell(job_id)}")
    if not 0 < len(jobs) <= _TRIALS_SHOWN:
        print(f"  and {len(jobs) - _TRIALS_SHOWN} more, which --json lists" if jobs else "  none has started yet")


def _section(rows: list[dict[str, object]]) -> None:
    if rows:
        header = [name for name in rows[0] if not name.startswith("GPU") or any(row[name] for row in rows)]
        print()
        print_table(header, ([row[name] for name in header] for row in rows))


def _usage(rank: dict[str, Any]) -> dict[str, object]:
    reserved, gpus, wall_s = rank["reserved"], rank["gpus"], rank["wall_s"]
    memory = _size(rank["peak_memory"]) or (rank["peak_rss"] and f"<{_size(rank['peak_rss'])}")
    return {
        "RANK": rank["rank"],
        "NODE": rank["node"],
        "TIME": wall_s and terminal.short_duration(wall_s),
        "CPUS": None if rank["cpu_s"] is None else f"{rank['cpu_s'] / wall_s:.2f} of {reserved['cpus']:g}",
        "PEAK MEMORY": f"{memory} of {_size(reserved['memory'])}" if memory and reserved["memory"] else memory,
        "DISK READ": _size(rank["disk_read"]),
        "DISK WRITTEN": _size(rank["disk_written"]),
        "GPU BUSY": ",".join("-" if gpu["utilization"] is None else f"{gpu['utilization']:.0%}" for gpu in gpus),
        "GPU MEMORY": ",".join(f"{_size(gpu['peak_memory'])} of {_size(gpu['capacity'])}" for gpu in gpus),
    }


def _steps(rank: dict[str, Any]) -> dict[str, object]:
    step = rank["step"]
    return {
        "RANK": rank["rank"],
        "STEPS": rank["steps"],
        "FIRST AFTER": rank["first_step_s"] and terminal.short_duration(rank["first_step_s"]),
        "STEP": step and terminal.short_duration(step["mean_s"]),
        "DEVIATION": step and terminal.short_duration(step["deviation_s"]),
        "SLOWEST": step and terminal.short_duration(step["max_s"]),
        "OWN": step and terminal.short_duration(step["own_s"]),
        "DATA WAIT": f"{step['data_wait_s'] / step['mean_s']:.0%}"
        if step
        else terminal.short_duration(rank["data_wait_s"]),
    }


def _network(node: dict[str, Any]) -> dict[str, object]:
    return {"WHOLE NODE": node["node"], **{key.upper(): _size(node[key]) for key in ("received", "sent", "loopback")}}


def _size(count: float | None) -> str | None:
    return None if count is None else limits.size(count)
