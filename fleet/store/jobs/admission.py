"""Accepting a new job: checking it, writing it to storage, and then adding it to Redis."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from redis import RedisError, ResponseError

from fleet.model import codec, features, layout, limits
from fleet.model.errors import SpecError, StorageError, UnavailableError
from fleet.model.failures import Failure
from fleet.model.jobs import Job
from fleet.model.provenance import Provenance
from fleet.model.run_inputs import RunInputs
from fleet.model.spec import DEFAULT, JobSpec
from fleet.model.tasks import Task
from fleet.store import policies
from fleet.store.checkpoints import deletion_notices, starting_points
from fleet.store.jobs import archives, inbox, predecessors, prerequisites, runs, sweep_runs
from fleet.store.jobs.history import FINAL_RECORD, SUBMITTED_RECORD, History, absent_from_redis
from fleet.store.objects.storage import Storage, check, open_storage
from fleet.store.objects.transfers import in_parallel
from fleet.store.ownership import fleet_id
from fleet.store.redis import keys, presence

_REDIS_TRIES = 3
_START_TRIES = 20


def unused_ids(redis: Any, storage: Storage, ids: list[str]) -> list[str]:
    """The ids that belong to no job, current or finished."""
    absent = absent_from_redis(redis, ids)
    ended = in_parallel(storage.exists, [layout.job(job_id, FINAL_RECORD) for job_id in absent])
    return [job_id for job_id, stored in zip(absent, ended, strict=True) if not stored]


def submit(
    redis: Any,
    storage: Storage,
    job_id: str,
    spec: JobSpec,
    place: tuple[str, str] | None = None,
    blobs: Mapping[str, bytes] | None = None,
    paths: Collection[str] = (),
    inputs: RunInputs | None = None,
    task: Task | None = None,
    owner: str | None = None,
    provenance: Provenance | None = None,
) -> None:
    """Create the job, or raise and leave no trace of it. A second call with the same id does nothing.

    `place` is the home and the root of the sweep that the job restores. `blobs` are stored with the job, by key.
    `paths` are the file paths inside its pickles. A named run's `inputs` are compared with those of its earlier jobs.
    """
    spec.check_resume(is_sweep=spec.sweep is not None)
    presence.require_upgraded_leader(redis)
    _check_queue(redis, [spec])
    spec, awaited = predecessors.look_up(redis, storage, spec)
    if layout.is_archive(spec.working_dir):
        spec, blobs = archives.adopt(storage, spec, blobs or {})
    provenance = provenance or Provenance()
    prerequisites.require_blobs(storage, spec, blobs or {}, provenance.rerun_of)
    if place is None:
        spec, place = sweep_runs.link_restored(redis, storage, spec)
    given = spec.start_from
    inputs = dataclasses.replace(inputs or RunInputs(), start_from=given)
    later = starting_points.postponed(redis, storage, given) if given and awaited else None
    if given and starting_points.uncommitted(redis, given) in ("pending", "unheard of"):
        later = given
    tried: list[str | None] = []
    while True:
        start = later or (given and starting_points.resolve(redis, storage, given))
        job = _new_job(storage, job_id, spec.model_copy(update={"start_from": start}), task, place)
        job.awaiting, job.choosing_start = awaited, later is not None
        job.owner, job.git, job.rerun_of, job.parent = owner, provenance.git, provenance.rerun_of, provenance.parent
        if job.rerun_of and not (spec.code or spec.working_dir or job.features):
            job.features = [features.OWN_FOLDER]
        try:
            return _submit(redis, storage, job, blobs or {}, paths, inputs, provenance.patch)
        except inbox.CheckpointGoneError:
            # Retention may delete the chosen checkpoint of a running job, which then has a newer or a better one.
            if start == given or start in tried or len(tried) == _START_TRIES:
                raise
            tried.append(start)


def _submit(
    redis: Any,
    storage: Storage,
    job: Job,
    blobs: Mapping[str, bytes],
    paths: Collection[str],
    inputs: RunInputs,
    patch: bytes,
) -> None:
    spec, first_log_line = job.wanted, f"job {job.id} submitted"
    job.needs = prerequisites.indirect_checkpoints(spec, blobs, paths)
    if job.rerun_of and spec.function:  # Its pickle is not sent again, so the first job's record says what that names.
        job.needs = sorted({*job.needs, *History(redis, lambda: storage).record(job.rerun_of).get("needs", ())})
    if job.holds_root and (real_root := deletion_notices.location(job.root)) != job.root:
        job.real_root = real_root
    if spec.storage_path:
        for holder in redis.hmget(keys.RUNS, [job.root, job.real_root or job.root]):
            inbox.require_run_free(job, holder)
        check(open_storage(job.root))
        job.checkpoints = [] if spec.sweep else runs.stored_checkpoints(job)
        if job.rerun_of:
            runs.require_unused(job)
    if job.rerun_of:
        first_log_line += f" as a rerun of {job.rerun_of}"
    if job.checkpoints:
        first_log_line += f"; {runs.check_continuation(redis, job, inputs)}"
    elif inputs.start_from != spec.start_from and not job.choosing_start:
        first_log_line += f"; it starts from {spec.start_from}"
    prerequisites.require_start(job)
    prerequisites.store_blobs(storage, blobs)

    def confirm() -> None:
        if spec.storage_path and spec.name and not spec.sweep:
            runs.store_inputs(job, inputs)
        prerequisites.recheck_after_deletions(storage, job, blobs)
        if blobs:  # Uploading the blobs may have taken longer than a deletion mark lasts.
            prerequisites.require_start(job)

    _accept(redis, storage, job, first_log_line, confirm, patch)


def submit_all(redis: Any, storage: Storage, given: Mapping[str, tuple[JobSpec, Task]]) -> None:
    """Create standalone jobs in order, all or none. After an error, the caller must submit or reject each by itself."""
    specs = [spec for spec, _ in given.values()]
    _check_queue(redis, specs)
    if not prerequisites.has_no_indirect_checkpoints(specs):
        raise SpecError("a job may name a checkpoint through a link, so it must be submitted by itself")
    jobs = [_new_job(storage, job_id, spec, task) for job_id, (spec, task) in given.items()]
    _store(storage, fleet_id(redis), jobs, {})
    inbox.add_jobs(redis, jobs)


def reject(redis: Any, storage: Storage, job_id: str, reason: str, task: Task | None = None) -> None:
    """Record an invalid spec from the Celery queue as a failed job, so that its sender can look up the reason."""
    root = layout.join(storage.url, layout.job(job_id))
    job = Job(job_id, None, storage.url, storage.url, root, time.time(), reason=f"rejected: {reason}", task=task)
    job.outcome, job.error = "failed", Failure("setup", "SpecError", reason)
    _accept(redis, storage, job, f"job {job_id} submitted")


def _new_job(
    storage: Storage, job_id: str, spec: JobSpec, task: Task | None, place: tuple[str, str] | None = None
) -> Job:
    home, root = storage.url, layout.join(storage.url, layout.job(job_id))
    if spec.storage_path:
        # A sweep never continues an earlier one, so it need not look for a folder that the first release named.
        locate = layout.run_folder if spec.sweep else runs.locate
        home = root = locate(spec.storage_path, spec.name or layout.segment(job_id))
    home, root = place or (home, root)
    # The spec is sent to nodes, and the first release's would refuse one with tags.
    untagged = spec.model_copy(update={"tags": {}}) if spec.tags else spec
    job = Job(
        job_id, untagged, storage.url, home, root, time.time(), reason="waiting for a coordinator", tags=spec.tags
    )
    job.anchor = layout.join(home, layout.job(job_id, SUBMITTED_RECORD))
    if spec.function or spec.sweep:
        job.features = [features.PICKLES]
    elif task and not (spec.code or spec.working_dir):
        job.features = [features.OWN_FOLDER]
    job.task, job.early = task, bool(task and task.eta)
    return job


def _check_queue(redis: Any, specs: Collection[JobSpec]) -> None:
    for pool in {spec.pool for spec in specs} - {DEFAULT}:
        policies.check_pool(redis, pool)
    count, most = redis.pipeline(transaction=False).scard(keys.ACTIVE).hget(keys.CONFIG, "max_jobs").execute()
    if count + len(specs) > int(most or limits.ACTIVE_JOBS):
        raise SpecError(
            f"the queue is full: {count} jobs are queued or running, which is the limit (the coordinator's "
            "FLEET_MAX_JOBS); submit again when some have ended"
        )


def _accept(
    redis: Any,
    storage: Storage,
    job: Job,
    first_log_line: str,
    confirm: Callable[[], None] = lambda: None,
    patch: bytes = b"",
) -> None:
    """Store the job, call `confirm`, and add the job to Redis. Roll back only if Redis is known not to have the job."""
    fleet = fleet_id(redis)
    try:
        _store(storage, fleet, [job], {layout.patch(job.id): patch} if patch else {})
        if job.home != storage.url:
            open_storage(job.home).put(layout.job(job.id, SUBMITTED_RECORD), codec.encode_record(job))
        confirm()
    except BaseException:
        _roll_back(redis, storage, fleet, job)
        raise
    for tries_left in reversed(range(_REDIS_TRIES)):
        try:
            return inbox.add_new_job(redis, job, first_log_line)
        except (SpecError, ResponseError):
            _roll_back(redis, storage, fleet, job)
            raise
        except RedisError as error:
            if not tries_left:
                raise UnavailableError(
                    f"Redis did not answer while job {job.id} was being submitted ({str(error).rstrip('.')}). The job "
                    f"is stored, and may run once Redis is back: see `fleet status {job.id}` before you submit it again"
                ) from None
            time.sleep(0.5)
    return None


def _store(storage: Storage, fleet: str, jobs: list[Job], others: dict[str, bytes]) -> None:
    records = {layout.job(job.id, SUBMITTED_RECORD): codec.encode_record(job) for job in jobs}
    storage.put_all(records | others | {layout.unfinished(fleet, job.id): b"" for job in jobs})


def _roll_back(redis: Any, storage: Storage, fleet: str, job: Job) -> None:
    with contextlib.suppress(RedisError):  # If Redis is down, this submission cannot have added the job.
        if redis.exists(keys.record(job.id)):
            return
    with contextlib.suppress(StorageError):
        storage.delete(layout.unfinished(fleet, job.id))
        storage.delete(layout.patch(job.id))
        for home in {storage, open_storage(job.home)}:
            home.delete(layout.job(job.id, SUBMITTED_RECORD))
            home.delete(layout.run_inputs(job.id))
            if not home.keys(layout.job(job.id)):
                home.delete_folder(layout.job(job.id))
