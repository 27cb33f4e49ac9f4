"""Moving a job's history from Redis to storage, so that Redis stays small and can be lost."""

import contextlib
from typing import Any

from fleet.model import layout, limits
from fleet.model.errors import FormatError, StorageError
from fleet.store import documents, ownership
from fleet.store.documents import Document
from fleet.store.feeds import segments
from fleet.store.jobs import names, requests
from fleet.store.jobs.history import FINAL_RECORD, FINISHED, LIVE_RECORD, is_sweep, is_trial
from fleet.store.objects.storage import Storage, open_storage
from fleet.store.redis import keys
from fleet.store.tasks import outbox

_LINGER_S = 30
"""How long a finished job's feeds stay in Redis, for followers who are still reading them."""

_PAGE = 256
_COMPACT_AT_BYTES = 2 * limits.MIB
_COMPACT_FINISHED_AT_BYTES = 512 * limits.KIB

_SUBTRACT = """
if redis.call('HINCRBY', KEYS[1], ARGV[1], -ARGV[2]) <= 0 then redis.call('HDEL', KEYS[1], ARGV[1]) end
if ARGV[3] then redis.call('PUBLISH', ARGV[3], '') end
"""


def backlog(redis: Any) -> dict[str, int]:
    """The jobs with something to archive, and roughly how many bytes."""
    return {job_id.decode(): int(size) for job_id, size in redis.hgetall(keys.UNARCHIVED).items()}


def homes(redis: Any, ids: list[str]) -> list[str | None]:
    """The storage that each job's results go to, or None if its record does not say."""

    def home(data: bytes | None) -> str | None:
        with contextlib.suppress(FormatError, KeyError):
            return str(documents.parse(data or b"", "a job's record")["home"])
        return None

    pages = (ids[start : start + _PAGE] for start in range(0, len(ids), _PAGE))
    return [home(data) for page in pages for data in redis.mget(list(map(keys.record, page)))]


def due_for_compaction(redis: Any) -> dict[str, int]:
    """The weight of each FEED/JOB that is due. Finished jobs' feeds that are too short to compact are forgotten."""
    weights = {name.decode(): int(weight) for name, weight in redis.hgetall(keys.UNCOMPACTED).items()}
    live = redis.smismember(keys.LIVE, [name.partition("/")[2] for name in weights]) if weights else []
    due, pipeline = {}, redis.pipeline(transaction=False)
    for (name, weight), unfinished in zip(weights.items(), live, strict=True):
        if weight >= (_COMPACT_AT_BYTES if unfinished else _COMPACT_FINISHED_AT_BYTES):
            due[name] = weight
        elif not unfinished:
            mark_compacted(pipeline, name, weight)
    pipeline.execute()
    return due


def mark_compacted(redis: Any, name: str, weight: int) -> None:
    redis.eval(_SUBTRACT, 1, keys.UNCOMPACTED, name, weight)


def save(redis: Any, storage: Storage, job_id: str) -> None:
    """Bring storage up to date with one job. The record is written last, so it implies that the feeds are stored."""
    pipeline = redis.pipeline().hget(keys.UNARCHIVED, job_id).get(keys.record(job_id))
    size, data, sampled = pipeline.exists(keys.feed("profile", job_id)).execute()
    if size and data:
        record = documents.parse(data, f"the record of job {job_id}")
        finished = record["state"] in FINISHED
        # A run's own storage gets a copy of its results, so that it can be read with no fleet at all.
        own = [] if record["home"] == storage.url else [open_storage(record["home"])]
        if not finished:
            requests.save(redis, storage, job_id)
        if sampled:
            segments.roll_over(redis, [storage], job_id, "profile")
        try:
            _copy_feeds_and_record(redis, storage, own, record, data)
        except StorageError as error:
            if error.transient:
                raise
            # If the job's own storage refuses us, still keep its history in the fleet's storage.
            _copy_feeds_and_record(redis, storage, [], record, data)
        if finished and is_trial(record):
            storage.put(names.entry(record), b"")
            _expire(redis, job_id, keys.record(job_id))  # Thousands of trials would push other jobs out.
        elif finished:
            listed = names.entry(record), layout.listing(job_id, record["submitted_at"])
            storage.put_all(dict.fromkeys([*listed, layout.ended_mark(job_id)], b""))
            _expire(redis, job_id)
            if record.get("task") and not record["attempts"]:
                storage.delete(layout.revocation(job_id))
            if not (record.get("task") and outbox.hold(redis, job_id)):
                storage.delete(layout.unfinished(ownership.fleet_id(redis), job_id))
                _mark_archived(redis, job_id)
    redis.eval(_SUBTRACT, 1, keys.UNARCHIVED, job_id, size or 0, keys.wake(job_id))


def _copy_feeds_and_record(redis: Any, storage: Storage, own: list[Storage], record: Document, data: bytes) -> None:
    if is_sweep(record):
        segments.drop_orphans(redis, [*own, storage], record["id"], "results")
    segments.roll_over(redis, [storage], record["id"], "log")
    segments.roll_over(redis, [*own, storage], record["id"], "results", compactable=not is_sweep(record))
    for target in (*own, storage):
        target.put(layout.job(record["id"], FINAL_RECORD if record["state"] in FINISHED else LIVE_RECORD), data)


def _expire(redis: Any, job_id: str, *others: str) -> None:
    pipeline = redis.pipeline()
    for key in (keys.cursors(job_id), *(keys.feed(feed, job_id) for feed in layout.FEEDS), *others):
        pipeline.expire(key, _LINGER_S)
    pipeline.execute()


def _mark_archived(redis: Any, job_id: str) -> None:
    pipeline = redis.pipeline()
    pipeline.zadd(keys.ARCHIVED, {job_id: redis.time()[0]})
    pipeline.zrange(keys.ARCHIVED, 0, -limits.RECENT_JOBS - 1)
    if old := pipeline.execute()[-1]:
        records = [keys.record(job_id.decode()) for job_id in old]
        redis.pipeline().zrem(keys.ARCHIVED, *old).zrem(keys.JOBS, *old).delete(*records).execute()
