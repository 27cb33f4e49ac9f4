"""The commands that delete finished jobs' data: `gc` and `rm`."""

import sys
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer import Argument, Option

from fleet.cli.common import AsJson, print_json, print_table
from fleet.model import limits
from fleet.model.errors import FleetError, SpecError
from fleet.store.documents import Document

if TYPE_CHECKING:
    from fleet.admin.gc.requests import Cleanup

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
    from fleet.admin.gc.requests import Cleanup

    cutoff, chosen = _cutoff(ids, older_than), bool(ids) or older_than is not None
    if unknown := set(keep or ()) - {"best", "latest"}:
        raise SpecError(f"--keep takes best or latest (got {unknown.pop()!r})")
    if keep and not chosen:
        raise SpecError("--keep goes with jobs' ids, or with --older-than")
    if min_age is not None and chosen:
        raise SpecError("--min-age is for `fleet gc` with no job; --older-than chooses jobs by their age")
    before = _ago("--min-age", "1h" if min_age is None else min_age)
    if chosen:
        request = Cleanup("checkpoints", ids or [], cutoff, cast(Any, keep or []), dry_run)
    else:
        request = Cleanup("leftovers", before=before, dry_run=dry_run)
    _carry_out(request, ask=cutoff is not None and not yes, as_json=as_json)


def rm(
    ids: Ids = None, older_than: OlderThan = None, dry_run: DryRun = False, yes: Yes = False, as_json: AsJson = False
) -> None:
    """Remove finished jobs altogether: their checkpoints, outputs, logs, metrics and records."""
    from fleet.admin.gc.requests import Cleanup

    cutoff = _cutoff(ids, older_than)
    if not ids and cutoff is None:
        raise SpecError("name the jobs to remove, or give --older-than")
    _carry_out(Cleanup("jobs", ids or [], cutoff, dry_run=dry_run), ask=cutoff is not None and not yes, as_json=as_json)


def _cutoff(ids: list[str] | None, older_than: str | None) -> float | None:
    if ids and older_than is not None:
        raise SpecError("give jobs' ids or --older-than, not both")
    return None if older_than is None else _ago("--older-than", older_than)


def _ago(option: str, age: str) -> float:
    from fleet.model.fields import age_seconds

    return time.time() - age_seconds(option, age)


def _carry_out(request: "Cleanup", *, ask: bool, as_json: bool) -> None:
    from fleet.admin.gc.requests import send

    if ask and not request.dry_run and (planned := _removed(send(replace(request, dry_run=True)))):
        _confirm(planned)
    items, dry_run = send(request), request.dry_run
    if as_json:
        print_json({"dry_run": dry_run, "bytes": sum(item["bytes"] for item in _removed(items)), "items": items})
    else:
        verbs = {"removed": "remove", "kept": "keep", "skipped": "skip", "failed": "fail"}
        rows = [
            (
                f"would {verbs[item['outcome']]}" if dry_run else item["outcome"],
                *(item["kind"], item["job"], limits.size(item["bytes"]), item["path"], item["reason"]),
            )
            for item in items
        ]
        print_table(("OUTCOME", "KIND", "JOB", "SIZE", "PATH", "REASON"), rows, "there is nothing to remove")
        if rows:
            print(f"{'would remove' if dry_run else 'removed'} {_total(_removed(items))}")
    raise typer.Exit(any(item["outcome"] in (("failed", "skipped") if request.ids else ("failed",)) for item in items))


def _removed(items: list[Document]) -> list[Document]:
    return [item for item in items if item["outcome"] == "removed"]


def _confirm(items: list[Document]) -> None:
    if not sys.stdin.isatty():
        raise SpecError(f"this would remove {_total(items)}; list them with --dry-run, or go ahead with --yes")
    print(f"remove {_total(items)}, for good? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise FleetError("nothing was removed")


def _total(items: list[Document]) -> str:
    count, size, kinds = len(items), sum(item["bytes"] for item in items), {item["kind"] for item in items}
    noun = kinds.pop() if kinds in ({"job"}, {"checkpoint"}) else "item"
    total = f"{count} {noun if count == 1 else noun + 's'}, {limits.size(size)}"
    return f"{total} ({size} bytes)" if size >= limits.KIB else total
