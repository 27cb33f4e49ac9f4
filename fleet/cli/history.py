"""The commands for earlier work: `jobs`, `compare`, `diff` and `usage`."""

import json
import sys
from typing import Annotated, Any

from typer import Argument, Option

import fleet
from fleet.cli.common import AsJson, JobId, age, clock, pairs, print_json, print_listing, print_table
from fleet.client import connection, views
from fleet.client.search import ranking
from fleet.model.errors import SpecError
from fleet.system import terminal

_DIGESTS = ("code", "function", "previous", "git.commit", "git.diff")


def jobs(
    everything: Annotated[bool, Option("--all", help="Include old jobs, from storage.")] = False,
    last: Annotated[int | None, Option(metavar="N", min=1, help="Only the newest N, old or not.")] = None,
    mine: Annotated[bool, Option("--mine", help="Only your own.")] = False,
    owner: Annotated[str | None, Option(metavar="U", help="Only this user's.")] = None,
    state: Annotated[list[str] | None, Option(metavar="S", help="Only those in any of these states.")] = None,
    tag: Annotated[list[str] | None, Option(metavar="K=V", help="Only those with all of these tags.")] = None,
    search: Annotated[
        str | None, Option(metavar="TEXT", help="Words in the id, name, command, params, tags, project or commit.")
    ] = None,
    rank_by: Annotated[
        str | None, Option(metavar="METRIC[:min|:max]", help="Best first, by this metric's last value.")
    ] = None,
    top: Annotated[int | None, Option(metavar="N", min=1, help="With --rank-by, only the best N.")] = None,
    as_json: AsJson = False,
) -> None:
    """List unfinished and recent jobs, oldest first. A filter or a ranking looks at the whole history."""
    if top and rank_by is None:
        raise SpecError("--top needs --rank-by; for the newest jobs, give --last")
    if last and rank_by is not None:
        raise SpecError("--last cannot go with --rank-by; for the best jobs, give --top")
    if len(tags := pairs("--tag", tag)) < len(set(tag or ())):
        raise SpecError("--tag gives one key two values, and no job has both")
    header = ["ID", "NAME", "STATE", "WORKERS", "SUBMITTED", "TIME", "OWNER", "TAGS", "REASON"]
    if mine or state or tags or (owner, search, rank_by) != (None, None, None):
        found = fleet.find_jobs(
            mine=mine, owner=owner, state=state or (), tags=tags, search=search, rank_by=rank_by, limit=top or last
        )
        empty = "no jobs match"
        if rank_by:
            header.insert(2, ranking(rank_by)[0])
            empty = f"no job that matches has reported a number for {terminal.cell(header[2])}"
        else:
            found.reverse()
    else:
        backend = connection.current()
        records = backend.newest_jobs(last).records[::-1] if last else backend.jobs(everything)
        info = backend.info()
        found = [views.mark_if_stopped(views.summary(record), info.stopped) for record in records]
        empty = (
            "no jobs"
            if info.local or everything
            else "no jobs; if Redis has lost them, `fleet recover` brings them back"
        )
    print_listing(found, header, map(_job_row, found), empty, as_json)


def _job_row(job: dict[str, Any]) -> tuple[object, ...]:
    value = [job["value"]] if "value" in job else []
    times = clock(job["submitted_at"]), age(job)
    tags, reason = terminal.cut(views.tags(job), 60), terminal.cut(job["reason"], 120)
    return job["id"], job["name"], *value, job["state"], views.size(job), *times, job["owner"], tags, reason


def compare(
    job_ids: Annotated[list[str], Argument(metavar="ID ID...", help="The jobs' ids, or their names.")],
    as_json: AsJson = False,
) -> None:
    """Show jobs side by side: the settings in which they differ, and each metric's last value."""
    compared = fleet.compare(*job_ids)
    if as_json:
        print_json(compared)
        return
    rows: list[list[object]] = [[key, *(job[key] for job in compared["jobs"])] for key in ("name", "state")]
    rows += [[name, *_setting_cells(name, values)] for name, values in compared["settings"].items()]
    rows += [[f"last {name}", *values] for name, values in compared["metrics"].items()]
    print_table(["JOB", *(job["id"] for job in compared["jobs"])], rows)
    if not compared["settings"]:
        print("their settings are the same", file=sys.stderr)


def _setting_cells(name: str, values: list[Any]) -> list[str | None]:
    """Numbers are not rounded, and texts are quoted beside other values, so that what differs looks different."""
    if all(isinstance(value, str | None) for value in values) and "" not in values:
        return [value and value[:12] for value in values] if name in _DIGESTS else values
    return [None if value is None else json.dumps(value, ensure_ascii=False) for value in values]


def usage(
    since: Annotated[
        str | None, Option(metavar="AGE", help="Leave out jobs that ended longer ago, such as 30d.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the GPU and CPU hours that each user has reserved in each project, and their goodput."""
    found = fleet.usage(since)
    header = ("OWNER", "PROJECT", "JOBS", "GPU HOURS", "CPU HOURS", "GOODPUT")
    print_listing(found, header, map(_usage_row, found), "no jobs", as_json)


def _usage_row(row: dict[str, Any]) -> tuple[object, ...]:
    goodput = None if row["goodput"] is None else f"{row['goodput']:.1%}"
    return row["owner"], row["project"], row["jobs"], f"{row['gpu_hours']:.2f}", f"{row['cpu_hours']:.2f}", goodput


def diff(job_id: JobId) -> None:
    """Print the changes that were uncommitted when a job was submitted, as a patch for `git apply`."""
    job = fleet.get_job(job_id)
    if not (patch := job.diff()):
        print(f"job {terminal.cell(job.id)} has no stored changes", file=sys.stderr)
    elif sys.stdout.isatty():
        print(terminal.plain(patch.decode(errors="replace")), end="")
    else:
        sys.stdout.buffer.write(patch)
