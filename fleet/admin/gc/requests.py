"""One `gc` or `rm` command as a value, so that a server can carry it out as the command itself would."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from fleet.admin.gc import leftovers, removal
from fleet.admin.gc.catalog import JobCatalog
from fleet.client import connection, wire
from fleet.client.direct.backend import DirectBackend, as_direct
from fleet.model.errors import FleetError, SpecError
from fleet.store import audit, ownership, users
from fleet.store.documents import Document
from fleet.store.jobs import job_files
from fleet.store.redis import keys
from fleet.system import server_login

_ACTIONS = {"jobs": "remove the job", "checkpoints": "remove its checkpoints", "leftovers": "remove its leftovers"}
_SILENCE_S = 24 * 3600.0
"""A server says nothing until it has finished, which for millions of objects takes hours."""


@dataclass(frozen=True)
class Cleanup:
    what: Literal["jobs", "checkpoints", "leftovers"]
    ids: list[str] = field(default_factory=list)
    before: float | None = None
    """In place of `ids`, all that ended or was written before this time."""
    keep: list[Literal["best", "latest"]] = field(default_factory=list)
    dry_run: bool = False

    def __post_init__(self) -> None:
        if bool(self.ids) == (self.before is not None) or (self.ids and self.what == "leftovers"):
            raise SpecError("give either jobs' ids or `before`, and for leftovers `before`")
        if self.keep and self.what != "checkpoints":
            raise SpecError("only a removal of checkpoints can keep some")


def send(request: Cleanup) -> list[Document]:
    """Carry out the request on this process's fleet, and return what became of each item."""
    if login := server_login.current():
        from fleet.system import server_requests

        server = server_requests.connect(login)
        return list(server.call("cleanup", wire.dumps({"request": request}), repeat=False, silence_s=_SILENCE_S))
    return carry_out(as_direct(connection.current()), request)


def carry_out(backend: DirectBackend, request: Cleanup) -> list[Document]:
    removes_jobs = request.what == "jobs" and not request.dry_run
    with _catalog(backend, start=removes_jobs) as catalog:
        if removes_jobs:
            backend._address.require(catalog.redis, "remove jobs", "DEL", keys.record("job"))
            # This id is no job's. A user who lacks the right to remove jobs finds out before any file is deleted.
            job_files.forget(catalog.redis, "")
        plan = _plan(catalog, request)
        if not request.dry_run:
            if caller := users.acting.get():
                for job_id in dict.fromkeys(item.job for item in plan.to_remove if item.job):
                    audit.add(catalog.redis, caller, _ACTIONS[request.what], job_id)
            plan.execute()
    if backend.local and removes_jobs:
        for job_id in (item.job for item in plan.to_remove if item.kind == "job" and item.job):
            backend.local.kept_sources.forget(job_id)
    return [item.view() for item in plan.items]


def _plan(catalog: JobCatalog, request: Cleanup) -> removal.Plan:
    caller = users.acting.get()
    if request.what == "leftovers":
        if caller:
            caller.require("admin", "run `fleet gc` with no job")
        return leftovers.plan(catalog, request.before or 0)
    if request.before is None:
        records = catalog.named(request.ids, caller.name if caller else None)
        for record in records:
            if caller:
                caller.require_owner(record.get("owner"), f"nothing was removed, since job {record['id']}")
    else:
        records = [
            each for each in catalog.ended_before(request.before) if not caller or caller.owns(each.get("owner"))
        ]
    if request.what == "jobs":
        return removal.jobs(catalog, records)
    return removal.checkpoints(catalog, records, request.keep)


@contextlib.contextmanager
def _catalog(backend: DirectBackend, *, start: bool) -> Iterator[JobCatalog]:
    if start and backend.redis(start=False) is None:
        for record in JobCatalog(None, backend.storage()).unfinished():
            if record["state"] != "paused":
                raise FleetError(f"this needs the local fleet, where job {record['id']} would go on; run `fleet up`")
    with backend.using(start=start) as redis:
        ownership.require_no_other_owner(backend.storage(), redis, str(backend.settings.home))
        yield JobCatalog(redis, backend.storage())
