"""Reading jobs, past and present: from Redis where it has them, and otherwise from storage."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from fleet.model import layout, limits
from fleet.model.errors import FormatError, JobNotFoundError, MissingObjectError, StorageError
from fleet.model.layout import Feed
from fleet.store import documents
from fleet.store.documents import Document
from fleet.store.feeds import segments, summaries
from fleet.store.jobs import names
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import in_parallel
from fleet.store.redis import keys

FINISHED = ("succeeded", "failed", "cancelled")

# A finished record never changes, and has a key of its own, so a deposed leader cannot overwrite it.
FINAL_RECORD = "record.json"
LIVE_RECORD = "live.json"
SUBMITTED_RECORD = "submitted.json"

_SAME_MOMENT = 16
"""Extra jobs to read for a page, in case several were submitted in the same microsecond as its cursor."""
_PAGE = 256
_TASK_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def is_sweep(record: Mapping[str, Any]) -> bool:
    return bool((record["spec"] or {}).get("sweep"))


def is_trial(record: Document) -> bool:
    return bool((record["spec"] or {}).get("trial"))


def runs_of(record: Mapping[str, Any]) -> list[str]:
    """For a sweep, the jobs that it is restored from and then its own id. For any other job, none."""
    return [*record["spec"]["sweep"]["earlier"], record["id"]] if is_sweep(record) else []


def redis_records(redis: Any, ids: Iterable[bytes]) -> Iterator[bytes]:
    """The JSON of each of these jobs that Redis has. It is read a page at a time, so that Redis is never held up."""
    names = [keys.record(job_id.decode()) for job_id in ids]
    for start in range(0, len(names), _PAGE):
        yield from filter(None, redis.mget(names[start : start + _PAGE]))


def stored_record(storage: Storage, folder: str) -> Document | None:
    """The latest record in `jobs/FOLDER`."""
    for name in (FINAL_RECORD, LIVE_RECORD, SUBMITTED_RECORD):
        key = f"jobs/{folder}/{name}"
        with contextlib.suppress(MissingObjectError):
            return documents.parse(storage.get(key), layout.join(storage.url, key))
    return None


def stored_records(storage: Storage, folders: Iterable[str]) -> list[Document]:
    return list(filter(None, in_parallel(lambda folder: stored_record(storage, folder), folders)))


def absent_from_redis(redis: Any, ids: list[str]) -> list[str]:
    pipeline = redis.pipeline(transaction=False)
    for job_id in ids:
        pipeline.exists(keys.record(job_id))
    return [job_id for job_id, present in zip(ids, pipeline.execute(), strict=True) if not present]


def _records_in_redis(redis: Any, ids: Iterable[bytes]) -> list[Document]:
    return [documents.parse(data, "a job's record") for data in redis_records(redis, ids)]


def _marked_unfinished(storage: Storage) -> list[Document]:
    return stored_records(storage, [mark.rpartition("/")[2] for mark in storage.keys(layout.UNFINISHED)])


def _newest_named(records: Iterable[Document | None], name: str) -> str | None:
    named = [record for record in records if record and names.of(record) == name]
    return max(named, key=lambda record: record["submitted_at"])["id"] if named else None


class History:
    """With `redis=None`, it reads storage alone: that of a stopped fleet, or a run's own."""

    def __init__(self, redis: Any | None, storage: Callable[[], Storage]) -> None:
        self.redis = redis
        self.storage = storage
        self._feeds = segments.Reader(redis, storage)

    def record(self, job_id: str) -> Document:
        if self.redis is not None and (data := self.redis.get(keys.record(job_id))):
            return documents.parse(data, f"the record of job {job_id}")
        if job_id and (record := stored_record(self.storage(), layout.segment(job_id))):
            if self.redis is not None and record["state"] not in FINISHED:
                record["reason"] = "Redis does not have this job, so that is only its last state; see `fleet recover`"
            return record
        raise JobNotFoundError(f"there is no job {job_id!r}; `fleet jobs --all` lists them")

    def find(self, id_or_name: str) -> str:
        """The id of the job with this id or, failing that, of the newest job with this name. Jobs come before trials.

        Redis is asked first, so that a live job is found while storage is down.
        """
        if self.redis is not None and self.redis.exists(keys.record(id_or_name)):
            return id_or_name
        # Another job may have been named after an id.
        may_be_id = self.redis is None or layout.GENERATED_ID.fullmatch(id_or_name) or _TASK_ID.fullmatch(id_or_name)
        if may_be_id and id_or_name and stored_record(self.storage(), layout.segment(id_or_name)):
            return id_or_name
        if found := _newest_named(self.records(), id_or_name):
            return found
        try:
            return str(self.record(id_or_name)["id"])
        except JobNotFoundError:
            if layout.GENERATED_ID.fullmatch(id_or_name):  # A dashboard may go on asking for a job that was removed.
                raise
            for records in self._candidates(id_or_name):
                if found := _newest_named(records, id_or_name):
                    return found
            raise

    def _candidates(self, name: str) -> Iterator[Iterable[Document | None]]:
        """Batches of records that may have this name and that `records` does not return, cheapest to read first."""
        storage, redis = self.storage(), self.redis
        if redis is None:
            yield _marked_unfinished(storage)
        yield from ([stored_record(storage, folder)] for folder in names.indexed(storage, layout.JOB_NAMES, name))
        if redis is not None:  # Look for trials that are not in the index yet.
            yield _records_in_redis(redis, {*redis.sunion(keys.LIVE, keys.ACTIVE), *redis.hkeys(keys.UNARCHIVED)})
        yield from ([stored_record(storage, folder)] for folder in names.indexed(storage, layout.TRIAL_NAMES, name))
        folders = names.unindexed(storage)
        for start in range(0, len(folders), _PAGE):
            yield in_parallel(self._readable_record, folders[start : start + _PAGE])

    def _readable_record(self, folder: str) -> Document | None:
        with contextlib.suppress(FormatError):
            return stored_record(self.storage(), folder)
        return None

    def trial_roots(self, sweep: Document, runs: Iterable[str]) -> dict[str, str]:
        """The storage root of each trial that these runs of a sweep launched, by job id."""
        return {
            command["job"]: layout.join(sweep["home"], layout.job(command["folder"]))
            for run in runs
            for row in self.rows(run, "results")
            if row["kind"] == "step"
            for commands in row["tape"].values()
            for command in commands
            if command["op"] == "launch"
        }

    def records(self, *, everything: bool = False) -> list[Document]:
        """Jobs' records, oldest first and without trials: the unfinished and recent ones, or all with `everything`."""
        if self.redis is None and not everything and self.storage().keys_after(layout.HISTORY, "", 1):
            return self.newest(limits.RECENT_JOBS)[0][::-1]
        found = [] if self.redis is None else _records_in_redis(self.redis, self.redis.zrange(keys.JOBS, 0, -1))
        if self.redis is None or everything:
            folders = set(self.storage().children("jobs")) - {layout.segment(record["id"]) for record in found}
            found += [record for record in stored_records(self.storage(), folders) if not is_trial(record)]
        return sorted(found, key=lambda record: record["submitted_at"])

    def newest(self, count: int, before: str | None = None) -> tuple[list[Document], str | None]:
        """One page of jobs, newest first and without trials, and the cursor of the next page if there is one."""
        known = self._unlisted(count + 1, before)
        try:
            listed = self.storage().keys_after(layout.HISTORY, before or "", count + 1)
        except StorageError:
            if len(known) <= count and (before or not known):
                raise
            listed = []  # While storage is down, show the jobs that Redis has.
        sort_keys = sorted(key for key in {*known, *listed} if key > (before or ""))
        absent = [key for key in sort_keys[:count] if key not in known]
        stored = in_parallel(lambda key: stored_record(self.storage(), names.folder(key)), absent)
        found = {**known, **dict(zip(absent, stored, strict=True))}
        cursor = sort_keys[count - 1] if len(sort_keys) > count else None
        return list(filter(None, map(found.get, sort_keys[:count]))), cursor

    def _unlisted(self, count: int, before: str | None) -> dict[str, Document]:
        """Records that storage's list of finished jobs may lack, each under the key that it will have in that list."""
        if self.redis is None:
            records = _marked_unfinished(self.storage())
        else:
            latest = layout.listed_at(before) + 2e-6 if before else "+inf"
            ids = self.redis.zrevrangebyscore(keys.JOBS, latest, "-inf", 0, count + _SAME_MOMENT)
            records = _records_in_redis(self.redis, ids)
        return {layout.listing(record["id"], record["submitted_at"]).partition("/")[2]: record for record in records}

    def page(self, job_id: str, feed: Feed, cursor: int) -> list[segments.Entry]:
        return self._feeds.page(job_id, feed, cursor)

    def read(self, job_id: str, feed: Feed, cursor: int) -> tuple[list[Document], int]:
        """The next rows after `cursor`, and the new cursor. No rows means that the reader has caught up."""
        entries = self._feeds.page(job_id, feed, cursor)
        return [row for _, data in entries for row in json.loads(data)], entries[-1][0] if entries else cursor

    def rows(self, job_id: str, feed: Feed) -> Iterator[Document]:
        for _, data in self.entries(job_id, feed):
            yield from json.loads(data)

    def entries(self, job_id: str, feed: Feed, cursor: int = 0, listing_start: int = 0) -> Iterator[segments.Entry]:
        while entries := self._feeds.page(job_id, feed, cursor, listing_start):
            yield from entries
            cursor = entries[-1][0]

    def summary(self, job_id: str, feed: Feed) -> Document:
        """The feed's summary, brought up to date. If Redis has the whole feed, this works while storage is down."""
        whole = self.redis is not None and self.redis.xrange(keys.feed(feed, job_id), "0-1", "0-1")
        summary = summaries.empty(feed) if whole else summaries.load(self.storage(), job_id, feed)
        summaries.add(summary, self.entries(job_id, feed, summary["cursor"], summaries.listing_start(summary)))
        return summary

    def entries_before(self, job_id: str, before: int | None, rank: int | None = None) -> Iterator[segments.Entry]:
        """A log's entries, newest first. With `rank`, compacted segments that lack that rank may be skipped."""
        for entry in segments.recent(self.redis, job_id, "log", before):
            yield entry
            before = entry[0]
        if before == 1:
            return
        storage = self.storage()
        summary = summaries.load(storage, job_id, "log")
        remaining = [*summary["segments"], *segments.segments(storage, job_id, "log", summaries.listing_start(summary))]
        while remaining:
            first, last, *rest = remaining.pop()  # For a compacted segment, the rest is its size and its mask of ranks.
            lacks_rank = before and rank is not None and len(rest) == 2 and not int(rest[1], 16) >> rank & 1
            if lacks_rank or first >= (before or last + 1):
                continue
            try:
                entries = segments.read(storage, (first, last, segments.segment_key(job_id, "log", first, last)))
            except MissingObjectError:  # Compaction has merged the segment since it was listed.
                remaining = [each for each in segments.segments(storage, job_id, "log") if each[:2] != (first, last)]
                continue
            yield from reversed(entries[: before and before - first])
            before = first

    def nodes(self) -> list[Document]:
        stored = [] if self.redis is None else self.redis.hvals(keys.NODES)
        return sorted(map(json.loads, stored), key=lambda node: node["info"]["name"])
