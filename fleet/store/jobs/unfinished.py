"""Finding the unfinished jobs of every fleet that shares a storage, since they may need what is to be deleted."""

import contextlib
from collections.abc import Iterable

from fleet.model import layout
from fleet.model.errors import JobNotFoundError
from fleet.store import documents
from fleet.store.documents import Document
from fleet.store.jobs.history import FINISHED, History, redis_records, stored_record
from fleet.store.objects.storage import open_storage
from fleet.store.objects.transfers import in_parallel
from fleet.store.redis import keys


def records(history: History, homes: Iterable[str] = ()) -> list[Document]:
    """`homes` are the folders of named runs, in which to look for jobs of fleets that have another storage."""
    redis, storage = history.redis, history.storage()
    live = redis_records(redis, redis.sunion(keys.LIVE, keys.ACTIVE)) if redis else ()
    found = {record["id"]: record for record in (documents.parse(data, "a job's record") for data in live)}
    marks = {key.rpartition("/")[2] for key in storage.keys(layout.UNFINISHED)}
    folders = [(storage, name) for name in marks - set(map(layout.segment, found))]
    for home in map(open_storage, homes):
        folders += [(home, name) for name in home.children("jobs")]
    stored = in_parallel(lambda at: stored_record(*at), folders)
    # Storage lags behind Redis, and a run's own storage behind the fleet's.
    found |= {r["id"]: current(history, r["id"]) or r for r in stored if r and r["state"] not in FINISHED}
    return [record for record in found.values() if record["state"] not in FINISHED]


def current(history: History, job_id: str) -> Document | None:
    """The record of the job with exactly this id."""
    with contextlib.suppress(JobNotFoundError, UnicodeError):
        record = history.record(job_id)
        return record if record["id"] == job_id else None  # Some disks ignore case.
    return None
