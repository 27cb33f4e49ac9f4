"""The lists of jobs: the newest, those that pass filters, and the queue."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from fleet.client import search, views
from fleet.client.backend import Backend
from fleet.model import layout
from fleet.model.errors import FleetError, SpecError
from fleet.model.job_query import JobQuery
from fleet.store.documents import Document

_PAGE = 50
_MOST_WAITING = 500
_MOST_NAMED = 20


def newest(fleet: Backend, before: str | None) -> Document:
    """The first page begins with the running jobs that are too old for it."""
    page, stopped = fleet.newest_jobs(_PAGE, before), fleet.info().stopped
    older = []
    if page.next and not (before or stopped):
        listed = {record["id"] for record in page.records}
        older = [each for each in reversed(fleet.jobs()) if each["state"] == "running" and each["id"] not in listed]
    jobs = [views.mark_if_stopped(views.summary(record), stopped) for record in (*older[:_PAGE], *page.records)]
    following = page.next and {"before": page.next}
    return {"jobs": jobs, "next": following, "older_running": len(older), "names": _names_in_reasons(fleet, jobs)}


def query(owner: str | None, state: str | None, tags: str, text: str, rank_by: str | None) -> JobQuery:
    """`tags` is KEY=VALUE, with commas between several."""
    pairs = [each.strip().partition("=") for each in tags.split(",") if each.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise SpecError("write tags as KEY=VALUE, with commas between them")
    found = JobQuery(owner, [state] if state else [], {key: value for key, _, value in pairs}, text)
    if rank_by:
        metric, mode = search.ranking(rank_by)
        return replace(found, metric=metric, mode=mode)
    return found


def matching(fleet: Backend, wanted: JobQuery, start: int) -> Document:
    found = search.matching(fleet, replace(wanted, limit=start + _PAGE + 1))[start:]
    jobs, following = found[:_PAGE], {"start": start + _PAGE} if len(found) > _PAGE else None
    return {"jobs": jobs, "next": following, "metric": wanted.metric, "names": _names_in_reasons(fleet, jobs)}


def waiting(fleet: Backend) -> Document:
    found = fleet.queue()
    places: dict[str, int] = defaultdict(int)
    for entry in found:
        entry["place"] = None
        if entry["in_line"] and not views.unplaceable(entry["reason"]):
            places[entry["pool"]] += 1
            entry["place"] = places[entry["pool"]]
    jobs = found[:_MOST_WAITING]
    return {"jobs": jobs, "total": len(found), "names": _names_in_reasons(fleet, jobs)}


def names(fleet: Backend, ids: Iterable[str]) -> list[tuple[str, str]]:
    """The id and the name of the first few of these jobs, so that a page can link to them."""
    found = []
    for job_id in list(dict.fromkeys(ids))[:_MOST_NAMED]:
        with contextlib.suppress(FleetError):  # The page then shows the bare id.
            found.append((job_id, views.summary(fleet.get(job_id))["name"]))
    return found


def ids_in(reason: str) -> list[str]:
    return [match[0] for match in layout.GENERATED_ID.finditer(reason)]


def _names_in_reasons(fleet: Backend, jobs: list[Document]) -> list[tuple[str, str]]:
    return names(fleet, (each for job in jobs if job["state"] == "queued" for each in ids_in(job["reason"])))
