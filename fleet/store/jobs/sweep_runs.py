"""The jobs that have run a sweep: listing them in its folder, and finding the last one, which a restore continues."""

import contextlib
import json
from collections.abc import Callable
from typing import Any, cast

from fleet.model import layout
from fleet.model.errors import JobNotFoundError, SpecError, StorageError
from fleet.model.records import JobRecord
from fleet.model.spec import JobSpec
from fleet.store.documents import DamagedError
from fleet.store.feeds import journal
from fleet.store.jobs.history import FINISHED, History, is_sweep, runs_of
from fleet.store.objects.storage import Storage, open_storage

Getter = Callable[[str, str], JobRecord]
"""Returns a job's record, given its id and its home."""


def link_restored(redis: Any, storage: Storage, spec: JobSpec) -> tuple[JobSpec, tuple[str, str] | None]:
    """If a queued sweep restores another, return its spec as a continuation, and that sweep's home and root."""
    if not (spec.sweep and spec.sweep.section and (given := json.loads(spec.sweep.section).get("restore"))):
        return spec, None
    try:
        before = _restorable(redis, storage, given)
    except (JobNotFoundError, SpecError, StorageError) as error:
        if isinstance(error, StorageError) and error.is_of_fleet(storage.url):
            raise  # The message waits for the fleet's own storage.
        raise SpecError(f"sweep.restore: {error}") from None
    old = before["spec"]["sweep"]
    sweep = spec.sweep.model_copy(update={"earlier": runs_of(before), "metric": old["metric"], "mode": old["mode"]})
    changes = {"sweep": sweep, "start_from": before["spec"]["start_from"] or spec.start_from}
    return spec.model_copy(update=changes), (before["home"], before["root"])


def _restorable(redis: Any, storage: Storage, given: str) -> JobRecord:
    def get(job_id: str, home: str) -> JobRecord:
        return cast(JobRecord, History(redis, lambda: open_storage(home)).record(job_id))

    if "://" in given or given.startswith("/"):
        before = latest(get, given.rstrip("/"), None)
    elif is_sweep(named := get(History(redis, lambda: storage).find(given), storage.url)):
        before = latest(get, named["root"], named["id"])
    else:
        raise SpecError(f"job {given} is not a sweep")
    if before["state"] not in FINISHED:
        raise SpecError(f"{before['id']} has not ended; wait for it, or cancel it first")
    require_definition(before)
    return before


def require_definition(record: JobRecord) -> None:
    """A queued sweep has no definition until its first driver has built one."""
    sweep = record["spec"]["sweep"]
    if sweep.get("section") and not open_storage(record["home"]).exists(layout.sweep_definition(record["id"])):
        advice = f"restore {sweep['earlier'][-1]}" if sweep["earlier"] else "send it as a new sweep"
        raise SpecError(f"{record['id']} has not begun, so it has nothing to restore; {advice} instead")


def take_name(home: str, root: str, runs: list[str]) -> None:
    """Make the sweep's root lead to these jobs.

    Another sweep may take the name, so each sweep's list of jobs is also kept in the folder of its first job.
    """
    if (own := _folder(home, runs[0])) != root:
        with contextlib.suppress(JobNotFoundError, DamagedError):
            if (displaced := journal.read_index(root)[1])[0] != runs[0]:
                journal.write_index(_folder(home, displaced[0]), displaced)
        journal.write_index(own, runs)
    journal.write_index(root, runs)


def _folder(home: str, job_id: str) -> str:
    return layout.join(home, layout.job(job_id))


def latest(get: Getter, root: str, job_id: str | None) -> JobRecord:
    """The record of the last job that ran the sweep: its fleet's, or else the copy beside its results."""
    try:
        home, runs = journal.read_index(root)
    except JobNotFoundError:
        if job_id is None:
            raise
        home, runs = root.removesuffix(f"/{layout.job(job_id)}"), []  # The sweep that took its name has been removed.
    record = get(runs[-1], home) if job_id is None or job_id in runs else _last_run(get, home, job_id)
    return {**record, "home": home, "root": root}


def _last_run(get: Getter, home: str, job_id: str) -> JobRecord:
    """Return the record of the last run of a sweep whose name another sweep has taken."""
    record, runs = get(job_id, home), []
    with contextlib.suppress(JobNotFoundError):
        runs = journal.read_index(_folder(home, runs_of(record)[0]))[1]
    for later in reversed(runs[runs.index(job_id) + 1 :] if job_id in runs else []):
        with contextlib.suppress(JobNotFoundError):  # `fleet rm` may have removed it.
            return get(later, home)
    return record
