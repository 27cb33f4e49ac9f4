"""Answers a `JobQuery` from Redis and the catalog, in a number of requests that does not grow with the history."""

import contextlib
import heapq
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from fleet.model import layout, metrics
from fleet.model.errors import JobNotFoundError
from fleet.model.job_query import JobQuery
from fleet.store.documents import DamagedError, Document
from fleet.store.jobs import catalog, entries
from fleet.store.jobs.history import History, is_trial, stored_record
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import in_parallel

_SAMPLE_BYTES = 32 * 1024


def search(redis: Any | None, storage: Storage, query: JobQuery) -> list[Document]:
    """Summaries of the jobs that match, newest or best first. In a ranking, each also has the metric's `value`."""
    found = matching(redis, storage, query)
    if query.metric is None:
        return [each["job"] for each in itertools.islice(found, query.limit)]
    return _ranked(History(redis, lambda: storage), list(found), query.metric, query.mode)[: query.limit]


def matching(redis: Any | None, storage: Storage, query: JobQuery) -> Iterator[Document]:
    """The entries that pass the query's filters, newest first. Only those from the catalog have metrics and times."""
    history = History(redis, lambda: storage)
    # A job moves from Redis to a mark, and from there to a shard. Reading in that order, none can be missed.
    records = {layout.segment(each["id"]): each for each in (history.records() if redis is not None else ())}
    unsettled = {key.rpartition("/")[2] for key in storage.keys(layout.UNFINISHED)}
    marks = catalog.Marks(storage)
    unsettled |= marks.ended
    shards = in_parallel(lambda number: catalog.read_shard(storage, number), range(catalog.SHARDS), catalog.SHARDS)
    if None in shards:
        unsettled.update(each for each in catalog.job_folders(storage) if shards[catalog.shard_of(each)] is None)
    records |= _stored_records(storage, unsettled - records.keys())

    recent = [each for each in map(entries.entry, records.values()) if entries.matches(each, query)]
    recent.sort(key=_age)

    def is_current(entry: Document) -> bool:
        return layout.segment(job_id := entry["job"]["id"]) not in unsettled and not marks.is_removed(job_id)

    catalogued = (filter(is_current, _in_shard(data, query)) for data in shards if data)
    # The catalog's entry has the metrics, so it stands in for a finished job that Redis also has.
    return _distinct(heapq.merge(*catalogued, recent, key=_age))


def _stored_records(storage: Storage, folders: set[str]) -> dict[str, Document]:
    def read(folder: str) -> Document | None:
        with contextlib.suppress(DamagedError):
            return stored_record(storage, folder)
        return None

    found = in_parallel(read, folders, catalog.THREADS)
    return {layout.segment(record["id"]): record for record in found if record and not is_trial(record)}


def _in_shard(shard: bytes, query: JobQuery) -> Iterator[Document]:
    needles = entries.needles(query)
    rarest = min(needles, key=shard[:_SAMPLE_BYTES].count, default=b"")
    for line in _lines_with(shard, rarest):
        if all(needle in line for needle in needles):
            entry = entries.decode(line)
            if entries.matches(entry, query):
                yield entry


def _lines_with(data: bytes, needle: bytes) -> Iterator[bytes]:
    end = -1
    while (found := data.find(needle, end + 1)) >= 0:
        end = data.find(b"\n", found) % (len(data) + 1)  # The last line has no newline.
        yield data[data.rfind(b"\n", 0, found) + 1 : end]


def _age(entry: Document) -> float:
    return -float(entry["job"]["submitted_at"])


def _distinct(found: Iterable[Document]) -> Iterator[Document]:
    seen = set()
    for entry in found:
        if (job_id := entry["job"]["id"]) not in seen:
            seen.add(job_id)
            yield entry


def _ranked(history: History, found: list[Document], metric: str, mode: str) -> list[Document]:
    def read_metrics(entry: Document) -> None:
        with contextlib.suppress(JobNotFoundError, ValueError):  # It has been removed, or its results are damaged.
            entry["metrics"] = catalog.last_values(history, history.record(entry["job"]["id"]))

    unknown = [each for each in found if not (each.get("all_metrics") or metric in each.get("metrics", ()))]
    in_parallel(read_metrics, unknown, catalog.THREADS)
    scored = [
        (score, each) for each in found if (score := metrics.score(each.get("metrics", {}), metric, mode)) is not None
    ]
    scored.sort(key=lambda pair: -pair[0])
    return [{**each["job"], "value": each["metrics"][metric]} for _, each in scored]
