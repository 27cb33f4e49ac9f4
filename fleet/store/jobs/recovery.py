"""Restoring jobs from storage after Redis has lost them."""

import contextlib
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from fleet.model import codec, layout, limits
from fleet.model.attempts import RankStatus
from fleet.model.checkpoints import CommittedCheckpoint
from fleet.model.events import Requested, StorageChecked
from fleet.model.failures import Failure
from fleet.model.jobs import Job
from fleet.store import documents, ownership
from fleet.store.checkpoints import manifests
from fleet.store.documents import Document
from fleet.store.feeds import segments
from fleet.store.jobs import history, inbox, requests, runs
from fleet.store.jobs.history import FINAL_RECORD, FINISHED, LIVE_RECORD, SUBMITTED_RECORD, History
from fleet.store.objects.storage import Storage, open_storage
from fleet.store.objects.transfers import in_parallel
from fleet.store.redis import keys
from fleet.store.tasks import outbox, results

_MOST_READ = 32
_GAP = 10**6
"""Followers may have read entries that were never archived, so a restored feed's numbers start this far past them."""


def missing(redis: Any, storage: Storage) -> list[Document]:
    """The stored records of every job that Redis does not have, oldest first. With no Redis, that is all of them."""
    records = History(None, lambda: storage).records(everything=True)
    recent = set([record["id"] for record in records if record["state"] in FINISHED][-limits.RECENT_JOBS :])
    wanted = {record["id"]: record for record in records if record["state"] not in FINISHED or record["id"] in recent}
    return [wanted[job_id] for job_id in (wanted if redis is None else history.absent_from_redis(redis, list(wanted)))]


def restore(redis: Any, storage: Storage, record: Document, wait_turn: Callable[[], object] = lambda: None) -> None:
    """List a finished job again, or queue an unfinished one to go on from its latest checkpoint.

    `wait_turn` is called just before the job is queued, so that several can be read at once and still keep their order.
    """
    job = codec.from_document(Job, record)
    if job.finished_at is not None:
        if job.task and (marks := [mark for mark in _marks(storage, job.id) if storage.exists(mark)]):
            _owe_result(redis, storage, job, marks)
        else:
            _add_finished(redis, job)
        return
    for attempt in job.live:
        attempt.ended_at, attempt.pending, attempt.stall = time.time(), [], None
        attempt.failures = [Failure("node", "RedisLost", "Redis lost this attempt's state")]
        for rank in attempt.ranks:
            if not rank.status.has_ended:
                rank.move_to(RankStatus.INTERRUPTED)
    holder = redis.hget(keys.RUNS, job.real_root or job.root) if job.holds_root else None
    if holder and holder.decode() != job.id:
        _cancel_superseded(redis, storage, job, holder.decode())
        return
    job.state, job.reason, job.driver, job.doomed, job.not_before = "queued", "waiting for a coordinator", None, [], 0
    job.claim, job.unchecked = None, True  # The coordinator looks for stored requests before it starts the job.
    if job.spec and not job.spec.sweep:
        manifests.require_mounted(job.anchor)
        job.checkpoints, job.attempts_seen = runs.stored_checkpoints(job), _attempts_seen(job)
    archived = tuple(segments.archived_length(storage, job.id, feed) + _GAP for feed in layout.FEEDS)
    fleet_id = ownership.fleet_id(redis)
    storage.put(layout.unfinished(fleet_id, job.id), b"")
    wait_turn()
    inbox.add_recovered_job(redis, job, f"job {job.id} was recovered from storage", archived)
    for other in set(storage.children(layout.UNFINISHED)) - {fleet_id}:
        storage.delete(layout.unfinished(other, job.id))


def _marks(storage: Storage, job_id: str) -> list[str]:
    return [layout.unfinished(fleet_id, job_id) for fleet_id in storage.children(layout.UNFINISHED)]


def _add_finished(redis: Any, job: Job, *, owes_result: bool = False) -> None:
    pipeline = redis.pipeline().set(keys.record(job.id), codec.encode_record(job), nx=True)
    pipeline.zadd(keys.JOBS, {job.id: job.submitted_at})
    if owes_result:
        pipeline.hset(keys.OUTBOX, job.id, outbox.ARCHIVED)
    else:
        pipeline.zadd(keys.ARCHIVED, {job.id: job.finished_at})
    pipeline.execute()


def _owe_result(redis: Any, storage: Storage, job: Job, marks: list[str]) -> None:
    """Put back a finished job that is still marked as unfinished, since its Celery task may lack its result."""
    ours = layout.unfinished(ownership.fleet_id(redis), job.id)
    storage.put(ours, b"")
    _add_finished(redis, job, owes_result=True)
    for mark in set(marks) - {ours}:
        storage.delete(mark)


def _cancel_superseded(redis: Any, storage: Storage, job: Job, successor: str) -> None:
    """Cancel a lost job whose run was submitted again, since the new job has continued from its checkpoints."""
    job.state = job.outcome = "cancelled"
    job.finished_at, job.driver = time.time(), None
    job.reason = f"Redis lost it, and job {successor} has taken over its run"
    storage.put(layout.job(job.id, FINAL_RECORD), codec.encode_record(job))
    _list_as_finished(storage, job.id, job.submitted_at)
    if job.task:
        _owe_result(redis, storage, job, _marks(storage, job.id))
        return
    for mark in _marks(storage, job.id):
        storage.delete(mark)
    _add_finished(redis, job)


def _list_as_finished(storage: Storage, job_id: str, submitted_at: float) -> None:
    storage.put_all({layout.listing(job_id, submitted_at): b"", layout.ended_mark(job_id): b""})


def lost(redis: Any, storage: Storage) -> list[str]:
    """The `unfinished/` keys of the jobs that this fleet has accepted, and that Redis seems not to have."""
    folder = layout.unfinished(ownership.fleet_id(redis))
    marks = {unquote(name): f"{folder}/{name}" for name in storage.children(folder)}
    return [marks[job_id] for job_id in history.absent_from_redis(redis, list(marks))]


def marked_record(redis: Any, storage: Storage, mark: str) -> Document | None:
    """The record of an unfinished job from `lost`. None if the job has ended, or is still being submitted."""
    record = history.stored_record(storage, mark.rpartition("/")[2])
    if record is None or redis.exists(keys.record(record["id"])):
        return None
    if record["state"] in FINISHED:
        restore(redis, storage, record)
        _list_as_finished(storage, record["id"], record["submitted_at"])
        if not record.get("task"):
            storage.delete(mark)
        return None
    return record


def unrecovered(redis: Any, storage: Storage) -> list[str]:
    """Some of the unfinished jobs that storage has from an earlier Redis, which only `fleet recover` takes up."""
    ours = (redis.get(keys.IDENTITY) or b"").decode()
    folders = [layout.unfinished(other) for other in storage.children(layout.UNFINISHED) if other != ours]
    names = [name for folder in folders for name in storage.keys_after(folder, "", _MOST_READ)]
    unfinished = [record["id"] for record in history.stored_records(storage, names) if record["state"] not in FINISHED]
    return history.absent_from_redis(redis, unfinished)


def check_storage(redis: Any, storage: Storage, job: Job) -> StorageChecked:
    """Find a job's stored checkpoints and attempts that Redis may have lost, and resend any lost requests.

    For a job that has only waited in the queue, this costs one request to storage.
    """
    names = storage.children(layout.job(job.id))
    if layout.REQUESTS in names:
        requests.replay(redis, storage, job.id)
    if layout.TASK_RESULT in names and (ending := results.stored(storage, job.id)):
        return StorageChecked(job.id, [], 0, ending.state, ending.error)
    if FINAL_RECORD in names:
        _repeat_cancel(redis, storage, job.id)
    if job.wanted.sweep:
        return StorageChecked(job.id, [], 0)
    elsewhere = job.root != layout.join(storage.url, layout.job(job.id))
    checkpoints: list[CommittedCheckpoint] = []
    attempts = [0]

    def read_commits() -> None:
        mine, known = layout.segment(job.id) + ".", set(redis.hkeys(keys.checkpoints(job.id)))
        if any(each.startswith(mine) and each.encode() not in known for each in manifests.ids(open_storage(job.root))):
            checkpoints.extend(runs.stored_checkpoints(job)[-_MOST_READ:])

    def read_record() -> None:
        with contextlib.suppress(documents.DamagedError):
            record = documents.parse(storage.get(layout.job(job.id, LIVE_RECORD)), f"the record of job {job.id}")
            attempts.extend(attempt["number"] for attempt in record["attempts"])

    steps: list[tuple[bool, Callable[[], None]]] = [
        # A folder that is not mounted here would look like a job that has stored nothing.
        (elsewhere or SUBMITTED_RECORD not in names, lambda: manifests.require_mounted(job.anchor)),
        (elsewhere or "manifests" in names, read_commits),
        (elsewhere or bool({"checkpoints", "outputs"} & set(names)), lambda: attempts.append(_attempts_seen(job))),
        (LIVE_RECORD in names, read_record),
    ]
    in_parallel(lambda step: step(), [step for needed, step in steps if needed])
    return StorageChecked(job.id, checkpoints, max(attempts))


def _repeat_cancel(redis: Any, storage: Storage, job_id: str) -> None:
    """Cancel again if the final record says so. The request itself may never have reached storage."""
    with contextlib.suppress(documents.DamagedError):
        record = documents.parse(storage.get(layout.job(job_id, FINAL_RECORD)), f"the record of job {job_id}")
        if record["state"] == "cancelled":
            requests.send(redis, Requested(job_id, "cancel"))


def _attempts_seen(job: Job) -> int:
    """The last attempt that has written to storage. Its number must not be used again: each key has one writer."""
    mine = layout.segment(job.id) + "."
    names = [
        name.removeprefix(mine) for name in open_storage(job.root).children("checkpoints") if name.startswith(mine)
    ]
    names += open_storage(job.home).children(layout.job(job.id, "outputs"))
    return max((int(first) for name in names if (first := name.partition(".")[0]).isdecimal()), default=0)
