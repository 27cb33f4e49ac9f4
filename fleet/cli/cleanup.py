"""The commands that delete finished jobs' data: `gc` and `rm`."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from fleet.cli.common import AsJson, print_json, print_table
from fleet.client import connection
from fleet.client.direct.backend import as_direct
from fleet.model import limits
from fleet.model.errors import FleetError, SpecError
from fleet.store import ownership
from fleet.store.redis import keys

if TYPE_CHECKING:
    from fleet.admin.gc.catalog import JobCatalog
    from fleet.admin.gc.removal import Plan

Ids = Annotated[list[str] | None, Argument(metavar="[ID]...", help="Finished jobs' ids, or their names.")]
OlderThan = Annotated[str | None, Option(metavar="AGE", help="Every job that ended longer ago than this, such as 30d.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only say what would go.")]
Yes = Annotated[bool, Option("--yes", "-y", help="With --older-than, do not ask.")]


def gc(
    ids: Ids = None,
    older_than: OlderThan = None,
    keep: Annotated[
        list[str] | None, Option(metavar="WHICH", help="Keep the best; or the latest, and the best with it.")
    ] = None,
    min_age: Annotated[
        str | None, Option(metavar="AGE", help="With no job: leave what is newer than this. Default: 1h.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Remove finished jobs' checkpoints, and leave their logs and metrics. With no job, what nothing refers to."""
    from fleet.admin.gc import leftovers, removal

    cutoff, chosen = _cutoff(ids, older_than), bool(ids) or older_than is not None
    if unknown := set(keep or ()) - {"best", "latest"}:
        raise SpecError(f"--keep takes best or latest (got {unknown.pop()!r})")
    if keep and not chosen:
        raise SpecError("--keep goes with jobs' ids, or with --older-than")
    if min_age is not None and chosen:
        raise SpecError("--min-age is for `fleet gc` with no job; --older-than chooses jobs by their age")
    before = _ago("--min-age", "1h" if min_age is None else min_age)
    with _catalog(start=False) as catalog:
        if chosen:
            records = catalog.named(ids or ()) if cutoff is None else catalog.ended_before(cutoff)
            plan = removal.checkpoints(catalog, records, keep or ())
        else:
            plan = leftovers.plan(catalog, before)
        _finish(plan, dry_run=dry_run, ask=cutoff is not None and not yes, named=bool(ids), as_json=as_json)


def rm(
    ids: Ids = None, older_than: OlderThan = None, dry_run: DryRun = False, yes: Yes = False, as_json: AsJson = False
) -> None:
    """Remove finished jobs altogether: their checkpoints, outputs, logs, metrics and records."""
    from fleet.admin.gc import removal
    from fleet.store.jobs import job_files

    cutoff = _cutoff(ids, older_than)
    if not ids and cutoff is None:
        raise SpecError("name the jobs to remove, or give --older-than")
    with _catalog(start=not dry_run) as catalog:
        if not dry_run:
            as_direct(connection.current())._address.require(catalog.redis, "remove jobs", "DEL", keys.record("job"))
            # This id is no job's. A user who lacks the right to remove jobs finds out before any file is deleted.
            job_files.forget(catalog.redis, "")
        plan = removal.jobs(catalog, catalog.named(ids or ()) if cutoff is None else catalog.ended_before(cutoff))
        _finish(plan, dry_run=dry_run, ask=cutoff is not None and not yes, named=bool(ids), as_json=as_json)


def _cutoff(ids: list[str] | None, older_than: str | None) -> float | None:
    if ids and older_than is not None:
        raise SpecError("give jobs' ids or --older-than, not both")
    return None if older_than is None else _ago("--older-than", older_than)


def _ago(option: str, age: str) -> float:
    from fleet.model.fields import age_seconds

    return time.time() - age_seconds(option, age)


@contextlib.contextmanager
def _catalog(*, start: bool) -> Iterator["JobCatalog"]:
    from fleet.admin.gc.catalog import JobCatalog

    current = as_direct(connection.current())
    if start and current.redis(start=False) is None:
        for record in JobCatalog(None, current.storage()).unfinished():
            if record["state"] != "paused":
                raise FleetError(f"this needs the local fleet, where job {record['id']} would go on; run `fleet up`")
    with current.using(start=start) as redis:
        ownership.require_no_other_owner(current.storage(), redis, str(current.settings.home))
        yield JobCatalog(redis, current.storage())


def _finish(plan: "Plan", *, dry_run: bool, ask: bool, named: bool, as_json: bool) -> None:
    if not dry_run:
        if ask and plan.to_remove:
            _confirm(plan)
        plan.execute()
        if local := as_direct(connection.current()).local:
            for job_id in (item.job for item in plan.to_remove if item.kind == "job" and item.job):
                local.kept_sources.forget(job_id)
    if as_json:
        size = sum(item.size for item in plan.to_remove)
        print_json({"dry_run": dry_run, "bytes": size, "items": [item.view() for item in plan.items]})
    else:
        verbs = {"removed": "remove", "kept": "keep", "skipped": "skip", "failed": "fail"}
        rows = [
            (
                f"would {verbs[item.outcome]}" if dry_run else item.outcome,
                *(item.kind, item.job, limits.size(item.size), item.path, item.reason),
            )
            for item in plan.items
        ]
        print_table(("OUTCOME", "KIND", "JOB", "SIZE", "PATH", "REASON"), rows, "there is nothing to remove")
        if rows:
            print(f"{'would remove' if dry_run else 'removed'} {_total(plan)}")
    raise typer.Exit(any(item.outcome == "failed" or (named and item.outcome == "skipped") for item in plan.items))


def _confirm(plan: "Plan") -> None:
    if not sys.stdin.isatty():
        raise SpecError(f"this would remove {_total(plan)}; list them with --dry-run, or go ahead with --yes")
    print(f"remove {_total(plan)}, for good? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise FleetError("nothing was removed")


def _total(plan: "Plan") -> str:
    count, size = len(plan.to_remove), sum(item.size for item in plan.to_remove)
    kinds = {item.kind for item in plan.to_remove}
    noun = kinds.pop() if kinds in ({"job"}, {"checkpoint"}) else "item"
    total = f"{count} {noun if count == 1 else noun + 's'}, {limits.size(size)}"
    return f"{total} ({size} bytes)" if size >= limits.KIB else total
