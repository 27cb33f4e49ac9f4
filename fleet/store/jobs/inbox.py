"""Writing to the coordinator's inbox: new jobs, and events."""

import contextlib
import dataclasses
import json
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from redis import RedisError, ResponseError

from fleet.model import codec, layout, limits, metrics, references
from fleet.model.checkpoints import CommittedCheckpoint
from fleet.model.errors import JobNotFoundError, SpecError, StorageError, UnavailableError
from fleet.model.events import Event, Submitted
from fleet.model.failures import Failure
from fleet.model.jobs import Job
from fleet.model.run_inputs import RunInputs
from fleet.model.spec import DEFAULT, JobSpec
from fleet.store import policies
from fleet.store.checkpoints import deletion_notices, manifests, starting_points
from fleet.store.feeds import segments
from fleet.store.jobs import runs
from fleet.store.jobs.history import FINAL_RECORD, SUBMITTED_RECORD, History
from fleet.store.objects.storage import Storage, check, open_storage
from fleet.store.objects.transfers import in_parallel
from fleet.store.redis import keys

# The record is written here, not by the coordinator, so that a job can be seen the moment it is accepted.
_SUBMIT = """
local record, runs, jobs, active, events, log, results, profile = unpack(KEYS)
local id, data, event, run, time, first_log, first_result = unpack(ARGV)
if redis.call('EXISTS', record) == 1 then return false end
for at = 9, #KEYS do
    if redis.call('EXISTS', KEYS[at]) == 1 then return {KEYS[at]} end
end
if run ~= '' and redis.call('HSETNX', runs, run, id) == 0 then return redis.call('HGET', runs, run) end
redis.call('SET', record, data)
redis.call('ZADD', jobs, time, id)
redis.call('SADD', active, id)
redis.call('XADD', events, '*', 'e', event)
redis.call('XADD', log, '0-' .. ARGV[8], 'd', first_log)
redis.call('XADD', results, '0-' .. ARGV[9], 'd', first_result)
-- A new job's profile begins with its first sample, so a short job has none to store.
if ARGV[10] ~= '1' then redis.call('XADD', profile, '0-' .. ARGV[10], 'd', '[{"kind": "recovered"}]') end
return false
"""

_ENTER_TRIES = 3
_START_TRIES = 20
_LINKS_S = 1.0


class _CheckpointGone(SpecError):
    """A checkpoint that the job names is not there, or is being deleted."""


def send(redis: Any, event: Event) -> None:
    redis.xadd(keys.EVENTS, {"e": codec.encode_event(event)})


def fleet_id(redis: Any) -> str:
    made = redis.pipeline().setnx(keys.IDENTITY, os.urandom(8).hex()).get(keys.IDENTITY).execute()
    return str(made[1].decode())


def unknown(redis: Any, storage: Storage, ids: list[str]) -> list[str]:
    """Those that no job has or has had."""
    pipeline = redis.pipeline(transaction=False)
    for job_id in ids:
        pipeline.exists(keys.record(job_id))
    absent = [job_id for job_id, present in zip(ids, pipeline.execute(), strict=True) if not present]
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
) -> None:
    """Make the job, or raise and leave no trace of it. A second call with the same id does nothing.

    `place` is the home and the root of the sweep that the job restores. `blobs` are stored with it, by key, and
    `paths` are those that its pickles hold. A named run's `inputs` are compared with those of its earlier jobs.
    """
    spec.check_resume(is_sweep=spec.sweep is not None)
    _check_queue(redis, [spec])
    _require_blobs(storage, spec, blobs or {})
    awaiting = awaited(redis, storage, spec)
    given = spec.start_from
    inputs = dataclasses.replace(inputs or RunInputs(), start_from=given)
    tried: list[str | None] = []
    while True:
        start = given and starting_points.resolve(redis, storage, given, awaiting)
        job = _new(storage, job_id, spec.model_copy(update={"start_from": start}), place)
        job.awaiting = awaiting
        try:
            return _submit(redis, storage, job, blobs or {}, paths, inputs)
        except _CheckpointGone:
            # Retention may delete the chosen checkpoint of a running job, which then has a newer or a better one.
            if start == given or start in tried or len(tried) == _START_TRIES:
                raise
            tried.append(start)


def _submit(
    redis: Any, storage: Storage, job: Job, blobs: Mapping[str, bytes], paths: Collection[str], inputs: RunInputs
) -> None:
    spec, story = job.wanted, f"job {job.id} submitted"
    job.needs = _hidden_needs(spec, blobs, paths)
    if job.holds_root and (real_root := deletion_notices.place(job.root)) != job.root:
        job.real_root = real_root
    if spec.storage_path:
        for holder in redis.hmget(keys.RUNS, [job.root, job.real_root or job.root]):
            _refuse_if_held(job, holder)
        check(open_storage(job.root))
        job.checkpoints = [] if spec.sweep else committed(job)
    if job.checkpoints:
        story += f"; {runs.check_continuation(redis, job, inputs)}"
    elif inputs.start_from != spec.start_from:
        story += f"; it starts from {spec.start_from}"
    _require_start(spec)
    _store_blobs(storage, blobs)

    def confirm() -> None:
        if spec.storage_path and spec.name and not spec.sweep:
            runs.store_inputs(job, inputs)
        _outlast_deletions(storage, job, blobs)
        if blobs:  # Storing them may have taken longer than retention's marks last.
            _require_start(spec)

    _accept(redis, storage, job, story, confirm)


def stands_alone(spec: JobSpec) -> bool:
    """Whether it can be accepted without a look at any other job or storage."""
    reads_storage = spec.storage_path or spec.resume or spec.start_from or spec.code or spec.function or spec.sweep
    return not (spec.after or reads_storage or references.in_spec(spec))


def submit_all(redis: Any, storage: Storage, specs: Mapping[str, JobSpec]) -> None:
    """Make jobs that stand alone, in order: all or none. After an error, each must be submitted or rejected anew."""
    _check_queue(redis, specs.values())
    if not _has_no_hidden_needs(specs.values()):
        raise SpecError("a job may name a checkpoint through a link, so it must be submitted by itself")
    jobs = [_new(storage, job_id, spec) for job_id, spec in specs.items()]
    _store(storage, fleet_id(redis), jobs)
    enter_all(redis, jobs)


def reject(redis: Any, storage: Storage, job_id: str, reason: str) -> None:
    """Record a spec that nobody is waiting to hear about, so that its sender can find out why."""
    root = layout.join(storage.url, layout.job(job_id))
    job = Job(job_id, None, storage.url, storage.url, root, time.time(), reason=f"rejected: {reason}")
    job.outcome, job.error = "failed", Failure("setup", "SpecError", reason)
    _accept(redis, storage, job, f"job {job_id} submitted")


def committed(job: Job) -> list[CommittedCheckpoint]:
    """The checkpoints in the job's storage, whichever job made them."""
    fields = ("id", "number", "job_id", "attempt", "index", "path")
    return [
        CommittedCheckpoint(
            **{name: manifest[name] for name in fields},
            score=metrics.score(manifest["metrics"], job.wanted.checkpoint_score),
            unscored=metrics.why_unscored(manifest["metrics"], job.wanted.checkpoint_score),
            position=metrics.position(manifest["metrics"]),
            lineage=manifest.get("lineage", ""),
            empty=not manifest["files"],
        )
        for manifest in manifests.read_all(open_storage(job.root))
    ]


def enter(redis: Any, job: Job, story: str, archived: tuple[int, ...] = (0, 0, 0)) -> None:
    """Put a job into Redis, its feeds continuing after `archived`, unless another holds its named run."""
    _refuse_if_held(job, redis.register_script(_SUBMIT)(*_entry(job, story, archived)))


def _enter_new(redis: Any, job: Job, story: str) -> None:
    """As `enter`, unless retention is deleting a checkpoint that the job names. It is safe to repeat."""
    names, arguments = _entry(job, story, (0, 0, 0))
    marks = [keys.condemned(each) for each in {*job.needs, *(references.in_spec(job.spec) if job.spec else ())}]
    answer = redis.register_script(_SUBMIT)([*names, *marks], arguments)
    if isinstance(answer, list):
        raise _CheckpointGone(
            f"the job names the checkpoint {answer[0].decode().removeprefix(keys.condemned(''))}, which its own job's "
            "retention has just deleted; name a newer one"
        )
    _refuse_if_held(job, answer)


def enter_all(redis: Any, jobs: list[Job]) -> None:
    """New jobs that have no named run, in order and in one transaction."""
    script, pipeline = redis.register_script(_SUBMIT), redis.pipeline()
    for job in jobs:
        script(*_entry(job, f"job {job.id} submitted", (0, 0, 0)), client=pipeline)
    pipeline.execute()


def _entry(job: Job, story: str, archived: tuple[int, ...]) -> tuple[list[str], list[object]]:
    """The keys and the arguments of `_SUBMIT`."""
    return [
        *(keys.record(job.id), keys.RUNS, keys.JOBS, keys.ACTIVE, keys.EVENTS),
        *(keys.feed(feed, job.id) for feed in layout.FEEDS),
    ], [
        *(job.id, codec.encode_record(job), codec.encode_event(Submitted(job))),
        job.real_root or job.root if job.holds_root else "",
        job.submitted_at,
        json.dumps([segments.note_row(time.time(), story)]),
        json.dumps([{"kind": "submitted", "time": time.time()}]),
        *(length + 1 for length in archived),
    ]


def _new(storage: Storage, job_id: str, spec: JobSpec, place: tuple[str, str] | None = None) -> Job:
    home, root = storage.url, layout.join(storage.url, layout.job(job_id))
    if spec.storage_path:
        # Each sweep is a new one, so none goes on in a folder of the first release's.
        locate = layout.run_folder if spec.sweep else runs.locate
        home = root = locate(spec.storage_path, spec.name or layout.segment(job_id))
    home, root = place or (home, root)
    job = Job(job_id, spec, storage.url, home, root, time.time(), reason="waiting for a coordinator")
    job.anchor = layout.join(home, layout.job(job_id, SUBMITTED_RECORD))
    return job


def _hidden_needs(spec: JobSpec, blobs: Mapping[str, bytes], paths: Collection[str] = ()) -> list[str]:
    """The checkpoints that it names in a pickle, such as a trainer's config, or through a link."""
    pickles = {layout.blob(part.blob) for part in (spec.function, spec.sweep) if part}
    located = (os.path.join(spec.working_dir or "", word) for word in (*references.words(spec), *paths))
    found = references.in_texts(os.path.realpath(path) for path in set(located) if path.startswith("/"))
    found.update(*(references.in_bytes(blobs[key]) for key in pickles & blobs.keys()))
    return sorted(found - references.in_spec(spec))


def _has_no_hidden_needs(specs: Collection[JobSpec]) -> bool:
    """False also if that cannot be told soon: any of them may name a path on a dead mount."""
    answers: list[bool] = []
    looking = threading.Thread(target=lambda: answers.append(not any(_hidden_needs(s, {}) for s in specs)), daemon=True)
    looking.start()
    looking.join(_LINKS_S)
    return answers == [True]


def _require_start(spec: JobSpec) -> None:
    if spec.start_from and not manifests.is_there(spec.start_from):
        raise _CheckpointGone(
            f"there is no checkpoint to start from at {spec.start_from}; `fleet checkpoints` has paths"
        )


def _borrowed_blobs(spec: JobSpec, blobs: Mapping[str, bytes]) -> set[str]:
    """The keys of the code and the functions that an earlier job stored, and that this one runs again."""
    function = spec.function
    digests = (spec.code, function and function.blob, function and function.callbacks)
    return {layout.blob(each) for each in digests if each} - blobs.keys()


def _require_blobs(storage: Storage, spec: JobSpec, blobs: Mapping[str, bytes]) -> None:
    for key in _borrowed_blobs(spec, blobs):
        if not storage.exists(key):
            what = "code" if spec.code and key == layout.blob(spec.code) else "function"
            raise SpecError(
                f"{what}: the fleet's storage has no {key}. It is there only for as long as the job that sent it; "
                f"leave {what} out, and submit the job from its own files"
            )


def _store(storage: Storage, fleet: str, jobs: list[Job]) -> None:
    records = {layout.job(job.id, SUBMITTED_RECORD): codec.encode_record(job) for job in jobs}
    storage.put_all(records | {layout.unfinished(fleet, job.id): b"" for job in jobs})


def _store_blobs(storage: Storage, blobs: Mapping[str, bytes]) -> None:
    for key, data in blobs.items():
        if not storage.exists(key):
            storage.put(key, data)


def _outlast_deletions(storage: Storage, job: Job, blobs: Mapping[str, bytes]) -> None:
    """Now that the job is stored, `fleet gc` and `fleet rm` spare what it needs. One may have begun before that."""
    spec = job.wanted

    def datasets() -> set[str]:
        pickles = deletion_notices.blobs(json.loads(codec.encode_record(job)))[1]
        return {key for pickled in pickles & blobs.keys() for key in deletion_notices.blobs_within(blobs[pickled])}

    def wanted() -> list[str]:
        return [
            *deletion_notices.needs(json.loads(codec.encode_record(job))),
            *blobs,
            *_borrowed_blobs(spec, blobs),
            *datasets(),
        ]

    if (stands_alone(spec) and not (blobs or job.needs)) or not deletion_notices.heed(storage, job.id, wanted):
        return
    _store_blobs(storage, blobs)
    _require_blobs(storage, spec, blobs)
    lost = None
    if job.checkpoints and committed(job) != job.checkpoints:
        lost = f"a checkpoint of the run {spec.name!r}"
    elif spec.start_from and not manifests.is_there(spec.start_from):
        lost = f"the checkpoint {spec.start_from}"
    elif spec.sweep and not all(map(open_storage(job.home).exists, map(layout.sweep_definition, spec.sweep.earlier))):
        lost = "the sweep that it restores"
    elif not all(in_parallel(storage.exists, datasets())):
        lost = "the stored copy of a dataset"
    if lost:
        raise SpecError(f"{lost} was removed while the job was being submitted; submit it again")


def _accept(redis: Any, storage: Storage, job: Job, story: str, confirm: Callable[[], None] = lambda: None) -> None:
    """What has been stored is taken back only if Redis is known not to have the job."""
    fleet = fleet_id(redis)
    try:
        _store(storage, fleet, [job])
        if job.home != storage.url:
            open_storage(job.home).put(layout.job(job.id, SUBMITTED_RECORD), codec.encode_record(job))
        confirm()
    except BaseException:
        _take_back(redis, storage, fleet, job)
        raise
    for tries_left in reversed(range(_ENTER_TRIES)):
        try:
            return _enter_new(redis, job, story)
        except (SpecError, ResponseError):
            _take_back(redis, storage, fleet, job)
            raise
        except RedisError as error:
            if not tries_left:
                raise UnavailableError(
                    f"Redis did not answer while job {job.id} was being submitted ({str(error).rstrip('.')}). The job "
                    f"is stored, and may run once Redis is back: see `fleet status {job.id}` before you submit it again"
                ) from None
            time.sleep(0.5)
    return None


def _take_back(redis: Any, storage: Storage, fleet: str, job: Job) -> None:
    with contextlib.suppress(RedisError):  # If Redis is away, this call cannot have entered the job.
        if redis.exists(keys.record(job.id)):
            return
    with contextlib.suppress(StorageError):
        storage.delete(layout.unfinished(fleet, job.id))
        for home in {storage, open_storage(job.home)}:
            home.delete(layout.job(job.id, SUBMITTED_RECORD))
            home.delete(layout.run_inputs(job.id))
            if not home.keys(layout.job(job.id)):
                home.delete_folder(layout.job(job.id))


def _check_queue(redis: Any, specs: Collection[JobSpec]) -> None:
    for pool in {spec.pool for spec in specs} - {DEFAULT}:
        policies.check_pool(redis, pool)
    count, most = redis.pipeline(transaction=False).scard(keys.ACTIVE).hget(keys.CONFIG, "max_jobs").execute()
    if count + len(specs) > int(most or limits.ACTIVE_JOBS):
        raise SpecError(
            f"the queue is full: {count} jobs are queued or running, which is the limit (the coordinator's "
            "FLEET_MAX_JOBS); submit again when some have ended"
        )


def awaited(redis: Any, storage: Storage, spec: JobSpec) -> list[str]:
    """The ids of the jobs that it would have to wait for."""
    return _unfinished(History(redis, lambda: storage), spec.after)


def _unfinished(history: History, names: list[str]) -> list[str]:
    """The ids of those that have yet to succeed."""
    ids = []
    for name in names:
        try:
            record = history.record(history.find(name))
        except JobNotFoundError as error:
            raise SpecError(f"after: {error}") from None
        if record["state"] in ("failed", "cancelled"):
            raise SpecError(f"after: job {record['id']} can no longer succeed ({record['state']})")
        ids += [record["id"]] * (record["state"] != "succeeded")
    return list(dict.fromkeys(ids))


def _refuse_if_held(job: Job, holder: bytes | None) -> None:
    if holder and holder.decode() != job.id:
        raise SpecError(
            f"the run at {job.root} is in use by job {holder.decode()}; wait for it, cancel it, or choose another name"
        )
