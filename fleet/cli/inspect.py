"""The commands that show jobs and nodes, and change nothing: `status`, `logs`, `download` and others."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

import fleet
from fleet.cli.common import (
    AsJson,
    JobId,
    Rank,
    age,
    announce_start,
    clock,
    print_json,
    print_json_list,
    print_listing,
    print_table,
)
from fleet.client import connection, metric_rows, views
from fleet.client.log_lines import LogView
from fleet.model import layout, limits, model_names
from fleet.model.errors import FleetError, JobNotFoundError, SpecError
from fleet.model.metrics import by_name
from fleet.profiling import analysis
from fleet.system import terminal

_REPLACEMENTS_SHOWN = 10


def status(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job: its state and why, its attempts and replaced ranks, and what went wrong."""
    handle = fleet.get_job(job_id)
    job = handle.status()
    if as_json:
        print_json(job)
        return
    facts = {
        "job": f"{job['id']} ({job['name']})",
        "state": job["state"] + (f": {job['reason']}" if job["reason"] else ""),
        "submitted": f"{clock(job['submitted_at'])}, {age(job)}",
        "workers": views.size(job),
        "queue": f"priority {job['priority']}, project {job['project']}, pool {job['pool']}",
        "storage": job["path"],
    }
    origin = {"owner": job["owner"], "tags": views.tags(job), "git": job["git"] and views.commit(job["git"])}
    facts |= {label: value for label, value in {**origin, "rerun of": job["rerun_of"]}.items() if value}
    if image := (job["spec"] or {}).get("image"):
        facts["image"] = f"{image}, pinned to {job['image_digest']}" if job["image_digest"] else image
    if job["snapshot"]:
        facts["snapshot"] = "attempt {attempt}, report {report}, in memory".format(**job["snapshot"])
    if job["trial"]:
        facts |= {"sweep": job["trial"]["sweep"], "config": json.dumps(job["trial"]["config"], ensure_ascii=False)}
    for label, value in facts.items():
        print(f"{label:<10} {terminal.cell(value)}")
    for warning in job["warnings"]:
        print(f"{'warning':<10} {terminal.cell(warning)}")
    if job["sweep"]:
        from fleet.client.display.trial_table import Columns

        table = handle._table(handle._record())
        print(f"{'trials':<10} {table.headline()}\n")
        _print_trials(Columns().rows(table), job_id, len(table.trials))
    if job["attempts"]:
        print()
        header = ("ATTEMPT", "STATE", "TIME", "RANKS", "NODES", "RESUMED FROM", "CAUSE")
        print_table(header, map(_attempt_row, job["attempts"]))
        _print_replacements(job["attempts"])
        for rank, stack in (job["attempts"][-1]["stall"] or {}).get("stacks", {}).items():
            print(terminal.plain(f"\nstack of rank {rank}:\n{stack}"))
    if job["error"] and job["error"]["traceback"]:
        print(f"\n{terminal.plain(job['error']['traceback'])}")


def nodes(as_json: AsJson = False) -> None:
    """List the nodes, and how much of each is reserved."""
    backend = connection.current()
    found = [views.node(record) for record in backend.nodes()]
    hint = "`fleet up` starts the local fleet" if backend.info().local else "`fleet worker` adds one"
    header = ("NAME", "STATE", "POOL", "ADDRESS", "RESERVED", "LABELS", "REASON")
    print_listing(found, header, map(_node_row, found), f"no nodes; {hint}", as_json)


def logs(
    job_id: JobId,
    rank: Rank = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    tail: Annotated[int | None, typer.Option("--tail", "-n", metavar="N", min=0, help="Only the last N lines.")] = None,
    grep: Annotated[str | None, typer.Option(metavar="TEXT", help="Only lines with this text, as it is.")] = None,
    timestamps: Annotated[bool, typer.Option("--timestamps", help="Begin each line with its time.")] = False,
) -> None:
    """Print a job's log, each line tagged with its rank. Progress bars that are under way go to standard error."""
    job = fleet.get_job(job_id)
    if rank is not None:
        analysis.check_rank(job._record(), rank)
    if follow:
        announce_start(job)
    for line in job.logs(rank, follow, tail=tail, grep=grep, timestamps=timestamps):
        print(line, flush=follow)
    sys.stdout.flush()
    for line in LogView(rank, grep or "", timestamps).lines(job._backend.partial_lines(job.id, rank)):
        print(line, file=sys.stderr)


def metrics(job_id: JobId, rank: Rank = None, as_json: AsJson = False) -> None:
    """Show what a job's ranks reported and logged."""
    job = fleet.get_job(job_id)
    if rank is not None:
        analysis.check_rank(job._record(), rank)
    with metric_rows.spooled(metric_rows.only_rank(job._rows("results"), rank)) as read_rows:
        if as_json:
            print_json_list(read_rows())
        else:
            _print_metrics(read_rows)


def trials(
    job_id: JobId,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with every parameter and metric.")] = False,
) -> None:
    """List a sweep's trials, each with its config and its last result."""
    from fleet.client.display import trial_table

    if as_json and as_csv:
        raise SpecError("choose one of --json and --csv")
    job = fleet.get_job(job_id)
    table = job._table(job._record())
    if as_json:
        print_json_list(trial.view() for trial in table.trials.values())
    elif as_csv:
        trial_table.write_csv(table.trials.values(), sys.stdout)
    else:
        _print_trials(trial_table.Columns(most_rows=len(table.trials)).rows(table), job_id, len(table.trials))


def checkpoints(job_id: JobId, as_json: AsJson = False) -> None:
    """List a job's committed checkpoints, oldest first."""
    found = fleet.get_job(job_id).checkpoints()
    rows = (
        (c["id"], clock(c["time"]), limits.size(c["size"]), terminal.metrics(c["metrics"], 4), c["path"]) for c in found
    )
    print_listing(found, ("ID", "COMMITTED", "SIZE", "METRICS", "PATH"), rows, "no checkpoints", as_json)


def download(
    job_id: JobId,
    folder: Annotated[Path | None, typer.Argument(metavar="[FOLDER]", help="Default: one named after the job.")] = None,
    checkpoint: Annotated[str, typer.Option(metavar="WHICH", help="latest, best, or a checkpoint's id.")] = "latest",
) -> None:
    """Copy a job's checkpoint and output files here, or a model's files, given NAME@VERSION."""
    try:
        if model_names.match(job_id) and _download_model(job_id, folder, checkpoint):
            return
        job = _job_to_download(job_id)
        made = job.download(folder or layout.segment(job.id), checkpoint)
    except OSError as error:
        raise FleetError(f"cannot write {error.filename}: {error.strerror}") from None
    if not made:
        raise FleetError(f"job {job.id} has no checkpoints and no outputs")
    print(*made, sep="\n")


def _job_to_download(name: str) -> "fleet.Job":
    try:
        return fleet.get_job(name)
    except JobNotFoundError:
        if newest := next((model for model in fleet.list_models() if model.name == name), None):
            raise JobNotFoundError(f"{name} is a model, so give its version, as in {newest}") from None
        raise


def _download_model(reference: str, folder: Path | None, checkpoint: str) -> bool:
    """Returns False if there is no such model, and a job has that name."""
    from fleet.client import models

    if (model := models.find(reference)) is None:
        try:
            fleet.get_job(reference)
        except JobNotFoundError:
            raise FleetError(model_names.missing(reference)) from None
        return False
    if checkpoint != "latest":
        raise SpecError("a model is one checkpoint, so leave out --checkpoint")
    # `--start-from` would take a folder that is named NAME@VERSION in place of the model.
    folder = folder or Path(f"{layout.segment(model.name)}-v{model.version}")
    print(model.checkpoint.to_directory(folder / "checkpoint"))
    return True


def _print_metrics(read_rows: Callable[[], Iterable[dict[str, Any]]]) -> None:
    """As `print_table` would, in two passes: one to measure the columns, and one to print."""

    def cells(row: dict[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
        result = str(row["index"]) if row["kind"] == "report" else "log"
        if row["superseded"]:
            result += " (superseded)"
        fixed = {"TRIAL": terminal.cell(row["job"])} if "job" in row else {}
        fixed |= {"ATTEMPT": str(row["attempt"]), "RANK": str(row["rank"]), "RESULT": result}
        return fixed, {
            name: terminal.cell("-" if value in (None, "") else value)
            for name, value in by_name(row["metrics"]).items()
        }

    widths: tuple[dict[str, int], dict[str, int]] = {}, {}
    for row in read_rows():
        for columns, values in zip(widths, cells(row), strict=True):
            for name, value in values.items():
                columns[name] = max(columns.get(name) or max(1, len(terminal.cell(name))), len(value))
    if not widths[0]:
        print("no metrics", file=sys.stderr)
        return
    header = "  ".join(terminal.cell(name or "-").ljust(width) for columns in widths for name, width in columns.items())
    print(f"\x1b[1m{header.rstrip()}\x1b[0m" if sys.stdout.isatty() else header.rstrip())
    for row in read_rows():
        parts = zip(widths, cells(row), strict=True)
        line = (values.get(name, "-").ljust(width) for columns, values in parts for name, width in columns.items())
        print("  ".join(line).rstrip())


def _print_trials(rows: list[list[str]], job_id: str, count: int) -> None:
    print_table(rows[0], rows[1:], "no trials yet")
    if count >= len(rows):
        print(f"and {count - len(rows) + 1} more; `fleet trials {terminal.cell(job_id)}` lists all")


def _print_replacements(attempts: list[dict[str, Any]]) -> None:
    rows = [_replacement_row(attempt, each) for attempt in attempts for each in attempt["replacements"]]
    if rows := rows[-_REPLACEMENTS_SHOWN:]:
        print()
        print_table(("ATTEMPT", "REPLACED", "AT", "NODE", "WENT ON", "CAUSE"), rows)
        if earlier := sum(attempt["replacement_count"] for attempt in attempts) - len(rows):
            print(f"and {earlier} earlier, which the job's log has")


def _replacement_row(attempt: dict[str, Any], made: dict[str, Any]) -> tuple[object, ...]:
    if made["recovered_at"] is not None:
        went_on = f"after step {made['step']}, in {terminal.duration(made['recovered_at'] - made['started_at'])}"
    else:
        is_latest = made["generation"] == attempt["replacements"][-1]["generation"]
        went_on = "not yet" if is_latest and attempt["state"] == "running" and not attempt["error"] else "no"
    node = made["node"] if made["node"] == made["former_node"] else f"{made['former_node']} -> {made['node']}"
    return attempt["number"], f"rank {made['rank']}", clock(made["started_at"]), node, went_on, _cause(made["error"])


def _cause(error: dict[str, Any]) -> str:
    who = "" if error["rank"] is None else f"rank {error['rank']}: "
    return f"{who}{error['type']}: {terminal.cut(error['message'], 100)}"


def _attempt_row(attempt: dict[str, Any]) -> tuple[object, ...]:
    failure = attempt["error"] and _cause(attempt["error"])
    snapshot = attempt["snapshot"] and "snapshot of attempt {attempt}, report {report}".format(**attempt["snapshot"])
    origin = attempt["checkpoint"] or snapshot
    return (
        attempt["number"],
        attempt["state"],
        terminal.duration((attempt["ended_at"] or time.time()) - attempt["started_at"]),
        attempt["size"],
        ",".join(attempt["nodes"][:4]) + (",..." if len(attempt["nodes"]) > 4 else ""),
        origin and _origin(origin, attempt["checkpoint_read"]),
        failure or (attempt["yielded"] or {}).get("text"),
    )


def _origin(path: str, read: bool | None) -> str:
    """A checkpoint's id, or the path of any other folder."""
    parts = path.split("/")
    name = parts[-2] if parts[-3:-2] == ["checkpoints"] else path
    return name if read is None else f"{name} ({'read' if read else 'not read'})"


def _node_row(node: dict[str, Any]) -> tuple[object, ...]:
    reserved = []
    for name, total in node["resources"].items():
        used = node["used"].get(name, 0)
        reserved.append(
            f"{limits.size(used)}/{limits.size(total)}" if name == "memory" else f"{used:g}/{total:g} {name}"
        )
    labels = ",".join(f"{key}={value}" for key, value in node["labels"].items())
    return node["name"], node["state"], node["pool"], node["address"], ", ".join(reserved), labels, node["reason"]
