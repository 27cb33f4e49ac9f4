"""Sending events to the coordinator's inbox, a Redis stream. A new job's event goes with its record and its feeds."""

import json
import time
from collections.abc import Collection
from typing import Any

from fleet.model import codec, layout, references
from fleet.model.errors import SpecError
from fleet.model.events import Event, Requested, Submitted
from fleet.model.jobs import Job
from fleet.store.feeds import segments
from fleet.store.redis import keys

# The submitter writes the record, rather than the coordinator, so that a job is visible as soon as it is accepted.
_SUBMIT = """
local record, runs, jobs, active, events, log, results, profile, revoked = unpack(KEYS)
local id, data, event, run, time, first_log, first_result = unpack(ARGV)
if redis.call('EXISTS', record) == 1 then return false end
for at = 10, #KEYS do
    if redis.call('EXISTS', KEYS[at]) == 1 then return {KEYS[at]} end
end
if run ~= '' and redis.call('HSETNX', runs, run, id) == 0 then return redis.call('HGET', runs, run) end
redis.call('SET', record, data)
redis.call('ZADD', jobs, time, id)
redis.call('SADD', active, id)
redis.call('XADD', events, '*', 'e', event)
-- Nothing is placed until the inbox is drained, so a job that was revoked before it arrived never starts.
if redis.call('ZSCORE', revoked, id) then redis.call('XADD', events, '*', 'e', ARGV[11]) end
redis.call('XADD', log, '0-' .. ARGV[8], 'd', first_log)
redis.call('XADD', results, '0-' .. ARGV[9], 'd', first_result)
-- A new job's profile begins with its first sample, so a short job has none to store.
if ARGV[10] ~= '1' then redis.call('XADD', profile, '0-' .. ARGV[10], 'd', '[{"kind": "recovered"}]') end
return false
"""

_SEND_UNLESS = """
for at = 2, #KEYS do
    if redis.call('EXISTS', KEYS[at]) == 1 then return false end
end
return redis.call('XADD', KEYS[1], '*', 'e', ARGV[1])
"""


class CheckpointGoneError(SpecError):
    """A checkpoint that a new job names does not exist, or is being deleted."""


def send(redis: Any, event: Event) -> None:
    redis.xadd(keys.EVENTS, {"e": codec.encode_event(event)})


def send_unless_deleting(redis: Any, event: Event, checkpoint_ids: Collection[str]) -> bool:
    """Send an event that makes a job need these checkpoints. Returns False if retention has marked one of them.

    Retention reads its whole inbox between marking a checkpoint and deleting it, so a later mark does no harm.
    """
    marks = list(map(keys.deletion_mark, checkpoint_ids))
    return bool(redis.eval(_SEND_UNLESS, 1 + len(marks), keys.EVENTS, *marks, codec.encode_event(event)))


def add_recovered_job(redis: Any, job: Job, first_log_line: str, archived: tuple[int, ...]) -> None:
    """Add a job unless another job holds its named run. `archived` has the number after which each feed continues."""
    require_run_free(job, redis.register_script(_SUBMIT)(*_script_inputs(job, first_log_line, archived)))


def add_new_job(redis: Any, job: Job, first_log_line: str) -> None:
    """Add a job unless its named run is in use, or retention is deleting a checkpoint that it names. Safe to repeat."""
    names, arguments = _script_inputs(job, first_log_line, (0, 0, 0))
    marks = [keys.deletion_mark(each) for each in {*job.needs, *(references.in_spec(job.spec) if job.spec else ())}]
    answer = redis.register_script(_SUBMIT)([*names, *marks], arguments)
    if isinstance(answer, list):
        deleted = answer[0].decode().removeprefix(keys.deletion_mark(""))
        raise CheckpointGoneError(
            f"the job names the checkpoint {deleted}, which its own job's retention has just deleted; name a newer one"
        )
    require_run_free(job, answer)


def add_jobs(redis: Any, jobs: list[Job]) -> None:
    """Add new jobs that have no named run, in order and in one transaction."""
    script, pipeline = redis.register_script(_SUBMIT), redis.pipeline()
    for job in jobs:
        script(*_script_inputs(job, f"job {job.id} submitted", (0, 0, 0)), client=pipeline)
    pipeline.execute()


def require_run_free(job: Job, holder: bytes | None) -> None:
    if holder and holder.decode() != job.id:
        raise SpecError(
            f"the run at {job.root} is in use by job {holder.decode()}; wait for it, cancel it, or choose another name"
        )


def _script_inputs(job: Job, first_log_line: str, archived: tuple[int, ...]) -> tuple[list[str], list[object]]:
    """The keys and the arguments for the `_SUBMIT` script."""
    return [
        *(keys.record(job.id), keys.RUNS, keys.JOBS, keys.ACTIVE, keys.EVENTS),
        *(keys.feed(feed, job.id) for feed in layout.FEEDS),
        keys.REVOKED,
    ], [
        *(job.id, codec.encode_record(job), codec.encode_event(Submitted(job))),
        job.real_root or job.root if job.holds_root else "",
        job.submitted_at,
        json.dumps([segments.note_row(time.time(), first_log_line)]),
        json.dumps([{"kind": "submitted", "time": time.time()}]),
        *(length + 1 for length in archived),
        codec.encode_event(Requested(job.id, "cancel")),
    ]
