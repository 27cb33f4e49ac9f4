"""Putting back into Redis what it has lost and storage still has."""

import time
from typing import Any

from fleet.model import codec, layout, limits
from fleet.model.events import Found
from fleet.model.state import Failure, Job
from fleet.store import feeds, inbox, keys
from fleet.store.documents import Document
from fleet.store.history import FINISHED, History
from fleet.store.manifests import in_parallel
from fleet.store.storage import Storage, open_storage

_NEWEST = 32
_GAP = 10**6
"""Followers may have read entries that were never archived, so a revived feed is numbered from well past them."""


def missing(redis: Any, storage: Storage) -> list[Document]:
    """The stored records of every job that Redis does not have, oldest first."""
    records = History(None, lambda: storage).records(everything=True)
    pipeline = redis.pipeline(transaction=False)
    for record in records:
        pipeline.exists(keys.record(record["id"]))
    absent = [record for record, present in zip(records, pipeline.execute(), strict=True) if not present]
    recent = set([record["id"] for record in records if record["state"] in FINISHED][-limits.RECENT_JOBS :])
    return [record for record in absent if record["state"] not in FINISHED or record["id"] in recent]


def restore(redis: Any, storage: Storage, record: Document) -> None:
    """List a finished job again, or queue an unfinished one to go on from its latest checkpoint."""
    job = codec.from_document(Job, record)
    if job.finished_at is not None:
        pipeline = redis.pipeline().set(keys.record(job.id), codec.encode_record(job), nx=True)
        pipeline.zadd(keys.JOBS, {job.id: job.submitted_at}).zadd(keys.RETIRED, {job.id: job.finished_at}).execute()
        return
    for attempt in job.live:
        attempt.ended_at, attempt.pending, attempt.stall = time.time(), [], None
        attempt.failures = [Failure("node", "RedisLost", "Redis lost this attempt's state")]
        for rank in attempt.ranks:
            rank.interrupted, rank.state = rank.state != "exited", "exited"
    job.state, job.reason, job.driver, job.doomed, job.not_before = "queued", "waiting for a coordinator", None, [], 0
    job.claim = None
    if job.spec and not job.spec.sweep:
        job.checkpoints, job.attempts_seen = inbox.committed(job), _attempts_seen(job)
    archived = tuple(feeds.archived_length(storage, job.id, feed) + _GAP for feed in layout.FEEDS)
    fleet_id = inbox.fleet_id(redis)
    storage.put(layout.unfinished(fleet_id, job.id), b"")
    inbox.enter(redis, job, f"job {job.id} was recovered from storage", archived)
    for other in set(storage.children(layout.UNFINISHED)) - {fleet_id}:
        storage.delete(layout.unfinished(other, job.id))


def unfinished(redis: Any, storage: Storage) -> list[str]:
    """The marks of the jobs that this fleet has accepted, and storage has not seen end."""
    folder = layout.unfinished(inbox.fleet_id(redis))
    return [f"{folder}/{name}" for name in storage.children(folder)]


def unrecovered(redis: Any, storage: Storage) -> list[str]:
    """Some of the unfinished jobs that storage has from an earlier Redis, which only `fleet recover` takes up."""
    ours, history = (redis.get(keys.IDENTITY) or b"").decode(), History(None, lambda: storage)
    folders = [layout.unfinished(other) for other in storage.children(layout.UNFINISHED) if other != ours]
    names = [name for folder in folders for name in storage.keys_after(folder, "", _NEWEST)]
    records = filter(None, in_parallel(history.stored_record, [f"jobs/{name}" for name in names]))
    return [
        each["id"] for each in records if each["state"] not in FINISHED and not redis.exists(keys.record(each["id"]))
    ]


def reconcile(redis: Any, storage: Storage, mark: str) -> None:
    """Make up for any of one job's last writes that a restart or a failover of Redis has lost."""
    record = History(None, lambda: storage).stored_record(f"jobs/{mark.rpartition('/')[2]}")
    if record is None:
        return  # Its submitter is between two writes, or died there.
    if data := redis.get(keys.record(record["id"])):
        job = codec.decode(Job, data)
        if job.spec and job.spec.sweep:
            _reconcile_trials(redis, job.id)
        elif job.spec and job.finished_at is None:
            seen = max([_attempts_seen(job), *(attempt["number"] for attempt in record["attempts"])])
            inbox.send(redis, Found(job.id, inbox.committed(job)[-_NEWEST:], seen))
    else:
        restore(redis, storage, record)
        if record["state"] in FINISHED:
            storage.delete(mark)


def _reconcile_trials(redis: Any, sweep_id: str) -> None:
    """A trial and its place in the journal are one write, so Redis can have lost only its last checkpoints."""
    for job_id in redis.smembers(keys.LIVE):
        if job_id.startswith(f"{sweep_id}-".encode()) and (data := redis.get(keys.record(job_id.decode()))):
            job = codec.decode(Job, data)
            inbox.send(redis, Found(job.id, inbox.committed(job)[-_NEWEST:], _attempts_seen(job)))


def _attempts_seen(job: Job) -> int:
    """The last attempt that has written to storage. Its number must not be used again: each key has one writer."""
    mine = layout.segment(job.id) + "."
    names = [
        name.removeprefix(mine) for name in open_storage(job.root).children("checkpoints") if name.startswith(mine)
    ]
    names += open_storage(job.home).children(layout.job(job.id, "outputs"))
    return max((int(first) for name in names if (first := name.partition(".")[0]).isdecimal()), default=0)
