"""Reading jobs, past and present: from Redis where it has them, and otherwise from storage."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from fleet.model import layout
from fleet.model.errors import JobNotFoundError, MissingObjectError
from fleet.model.layout import Feed
from fleet.store import documents, feeds, keys
from fleet.store.documents import Document
from fleet.store.manifests import in_parallel
from fleet.store.storage import Storage

FINISHED = ("succeeded", "failed", "cancelled")

# A finished record never changes, and has a key of its own, so a deposed leader cannot overwrite it.
FINAL_RECORD = "record.json"
LIVE_RECORD = "live.json"
SUBMITTED_RECORD = "submitted.json"


def is_sweep(record: Document) -> bool:
    return bool((record["spec"] or {}).get("sweep"))


def is_trial(record: Document) -> bool:
    return bool((record["spec"] or {}).get("trial"))


class History:
    """With no Redis, this reads a stopped fleet, or a run's own storage."""

    def __init__(self, redis: Any | None, storage: Callable[[], Storage]) -> None:
        self._redis = redis
        self._storage = storage
        self._feeds = feeds.Reader(redis, storage)

    def record(self, job_id: str) -> Document:
        if self._redis is not None and (data := self._redis.get(keys.record(job_id))):
            return documents.parse(data, f"the record of job {job_id}")
        if job_id and (record := self.stored_record(layout.job(job_id))):
            return record
        raise JobNotFoundError(f"there is no job {job_id!r}; `fleet jobs --all` lists them")

    def find(self, id_or_name: str) -> str:
        """A job's id. Redis is asked first, so that a live job is found while storage is down."""
        if self._redis is None or not self._redis.exists(keys.record(id_or_name)):
            if self._redis is None and id_or_name and self.stored_record(layout.job(id_or_name)):
                return id_or_name
            for record in reversed(self.records()):
                if (record["spec"] or {}).get("name") == id_or_name:
                    return str(record["id"])
        return str(self.record(id_or_name)["id"])

    def records(self, *, everything: bool = False) -> list[Document]:
        """Oldest first, without trials. Redis knows the unfinished and the recent; `everything` adds the rest."""
        found: dict[str, Document] = {}
        if self._redis is not None and (ids := self._redis.zrange(keys.JOBS, 0, -1)):
            for data in filter(None, self._redis.mget([keys.record(job_id.decode()) for job_id in ids])):
                record = documents.parse(data, "a job's record")
                found[layout.job(record["id"])] = record
        if self._redis is None or everything:
            folders = {f"jobs/{name}" for name in self._storage().children("jobs")} - found.keys()
            stored = zip(folders, in_parallel(self.stored_record, folders), strict=True)
            found.update((folder, record) for folder, record in stored if record and not is_trial(record))
        return sorted(found.values(), key=lambda record: record["submitted_at"])

    def stored_record(self, folder: str) -> Document | None:
        storage = self._storage()
        for name in (FINAL_RECORD, LIVE_RECORD, SUBMITTED_RECORD):
            with contextlib.suppress(MissingObjectError):
                return documents.parse(storage.get(f"{folder}/{name}"), layout.join(storage.url, folder, name))
        return None

    def read(self, job_id: str, feed: Feed, cursor: int) -> tuple[list[Document], int]:
        """The next rows after `cursor`, and the new cursor. No rows means that the reader has caught up."""
        entries = self._feeds.page(job_id, feed, cursor)
        return [row for _, data in entries for row in json.loads(data)], entries[-1][0] if entries else cursor

    def rows(self, job_id: str, feed: Feed) -> Iterator[Document]:
        rows, cursor = self.read(job_id, feed, 0)
        while rows:
            yield from rows
            rows, cursor = self.read(job_id, feed, cursor)

    def nodes(self) -> list[Document]:
        stored = [] if self._redis is None else self._redis.hvals(keys.NODES)
        return sorted(map(json.loads, stored), key=lambda node: node["info"]["name"])
