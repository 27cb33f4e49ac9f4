"""Shows each job as a Flower task, from its record or from the message that no coordinator has taken yet.

No process sends Celery events for jobs, so they are polled. A poll reads the records of the jobs that have just come,
started, stopped or ended, and a fixed number of the other unfinished ones in turn, however long the queue is.
"""

import asyncio
import itertools
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from celery import states

from fleet.model import codec, layout, limits
from fleet.model.jobs import Job
from fleet.model.spec import JobSpec
from fleet.server.flower_tasks import NO_ENDING, Tasks
from fleet.store.redis import celery_events, keys
from fleet.store.redis.celery_events import Fields
from fleet.store.tasks import messages, waiting

FINISHED_KEPT = 10_000
RANKS_RESTORED = 10_000
_MESSAGES_SHOWN = limits.ACTIVE_JOBS
_PAGE = 100
_NEWEST_PAGES = 20
_SCANNED = 1_000
_REFRESHED = 500
_RUNNING_REFRESH_S = 10.0
"""A large gang's record is long and changes often, and its task changes little while its attempt lasts."""

_GONE = "Redis no longer has its message or its record; `fleet status` looks in storage too"
_UNREADABLE = "this release of Fleet cannot read its record"
_UNKNOWN = "UNKNOWN"


@dataclass(slots=True)
class _Entry:
    """What was last read of a job."""

    read_at: float = 0.0
    """When that read began. The poll and a page's request may overlap, and the later one counts."""
    submitted_at: float | None = None
    """Its score in `keys.JOBS`, if it has a record. A job that replaces a rejected one has another."""
    record_hash: int | None = None


class Jobs:
    """Only the event loop's thread changes it. `blocking` is a client for other threads, which parse messages."""

    def __init__(
        self, tasks: Tasks, redis: Any, blocking: Any, kept: int = FINISHED_KEPT, restored: int = RANKS_RESTORED
    ) -> None:
        self._tasks, self._redis, self._blocking = tasks, redis, blocking
        self._kept, self._rank_budget = kept, restored
        self._entries: dict[str, _Entry] = {}
        self._unfinished: OrderedDict[str, None] = OrderedDict()
        """In the order in which they will be read again."""
        self._finished: OrderedDict[str, None] = OrderedDict()
        self._messages: set[str] = set()
        self.queued: set[str] = set()
        """The jobs that have a record, and wait to run."""
        self._attempts: dict[str, str] = {}
        self._cursor, self._archived_at = 0, 0.0
        self._marks = dict.fromkeys(waiting.LISTS, b"")
        self._deferred: set[int] = set()

    async def poll(self) -> bool:
        """Returns True if it is catching up, and should be called again at once."""
        attempts = self._tasks.live_attempts()
        await self._read({job_id for _, job_id in attempts.items() ^ self._attempts.items()})
        self._attempts = attempts
        await self._read_ended()
        for start in range(0, _NEWEST_PAGES * _PAGE, _PAGE):
            if not await self._read_new(await self._redis.zrevrange(keys.JOBS, start, start + _PAGE - 1, True)):
                break
        # Scores are submitters' clocks, so a new job may be anywhere in the order.
        cursor, scanned = await self._redis.zscan(keys.JOBS, self._cursor, count=_SCANNED)
        is_behind = await self._read_new(scanned)
        self._cursor = cursor
        await self._read(self._next_in_turn())
        await self._forget_oldest()
        return is_behind

    async def poll_messages(self) -> None:
        """Add the messages that have come since the last call. Each is parsed once."""
        for key in waiting.LISTS:
            if not await self._redis.exists(key):
                continue
            found, mark = await asyncio.to_thread(waiting.search, self._blocking, key, [""], self._marks[key])
            if key == keys.DEFERRED:  # It grows at its far end, where a mark would hide the new messages.
                await self._add_messages([raw for raw in found if hash(raw) not in self._deferred])
                self._deferred = set(map(hash, found))
            else:
                await self._add_messages(found[::-1])
                self._marks[key] = mark

    async def look_up(self, job_id: str) -> None:
        """Bring one job's task up to date, or add it, without waiting for a poll."""
        if not layout.is_id(job_id):
            return
        await self._read([job_id])
        if self._is_unknown(job_id):
            if record := await asyncio.to_thread(waiting.record, self._blocking, "", job_id):
                self._show_message(_untaken(job_id, codec.from_document(Job, record).spec, record["reason"]))
            await self._read([job_id])  # A coordinator may have taken the message in the meantime.

    async def _read_ended(self) -> None:
        now = (await self._redis.time())[0]
        archived = await self._redis.zrevrangebyscore(keys.ARCHIVED, "+inf", self._archived_at)
        # A job is not archived while its result is owed, which lasts for as long as the result backend is away.
        ended = map(bytes.decode, [*archived, *await self._redis.hrandfield(keys.OUTBOX, _PAGE)])
        await self._read(each for each in ended if each not in self._finished)
        self._archived_at = now - 1

    async def _read_new(self, scored: list[tuple[bytes, float]]) -> bool:
        scores = {name.decode(): score for name, score in scored}
        new = [each for each, score in scores.items() if self._entries.get(each, _Entry()).submitted_at != score]
        await self._read(new)
        seen = [each for each in new if each in self._entries]
        for job_id in seen:
            self._entries[job_id].submitted_at = scores[job_id]
        return bool(seen)

    def _next_in_turn(self) -> list[str]:
        turn = list(itertools.islice(self._unfinished, _REFRESHED))
        for job_id in turn:
            self._unfinished.move_to_end(job_id)
        running, recently = set(self._attempts.values()), time.monotonic() - _RUNNING_REFRESH_S
        return [each for each in turn if each not in running or self._entries[each].read_at < recently]

    async def _read(self, ids: Iterable[str]) -> None:
        ordered = list(ids)
        for start in range(0, len(ordered), _PAGE):
            page, began = ordered[start : start + _PAGE], time.monotonic()
            # A message leaves its list after its record is written, and an id leaves the revoked ones as its job ends.
            pipeline = self._redis.pipeline(transaction=False).exists(*waiting.LISTS).zmscore(keys.REVOKED, page)
            any_waits, revoked, records = await pipeline.mget(list(map(keys.record, page))).execute()
            for job_id, revoked_at, data in zip(page, revoked, records, strict=True):
                entry = self._entries.get(job_id) or _Entry()
                if entry.read_at > began:
                    continue
                entry.read_at = began
                if data:
                    await self._show_record(job_id, entry, data)
                elif job_id in self._messages and any_waits:
                    self._show_if_revoked(job_id, revoked_at)
                elif job_id in self._unfinished:
                    self._show_gone(job_id)

    async def _show_record(self, job_id: str, entry: _Entry, data: bytes) -> None:
        if entry.record_hash == hash(data):
            return
        is_first, entry.record_hash = entry.record_hash is None, hash(data)
        try:
            job = codec.decode(Job, data)
        except ValueError:  # A newer release may have written it, and the other jobs must still be shown.
            self._entries[job_id] = entry
            self._tasks.put({**celery_events.job_identity(job_id, None), "state": _UNKNOWN, "result": _UNREADABLE})
            self._file(job_id, is_finished=False)
            return
        if job.spec and job.spec.trial:
            return
        self._entries[job_id], entry.submitted_at = entry, job.submitted_at
        self._tasks.put(_fields(job))
        self._file(job_id, is_finished=job.finished_at is not None, is_queued=job.state == "queued")
        last = job.attempts[-1] if job.attempts else None
        if last and last.ended_at and (is_first or job.finished_at) and len(last.ranks) <= self._rank_budget:
            restored = await self._tasks.restore(job, last)  # A lookup may spend some of the budget meanwhile.
            self._rank_budget -= restored
        await asyncio.sleep(0)

    async def _add_messages(self, found: list[bytes]) -> None:
        for start in range(0, len(found), _PAGE):
            if len(self._messages) >= _MESSAGES_SHOWN:
                return
            parsed = await asyncio.to_thread(_parse, found[start : start + _PAGE])
            # The record of an id that is sent again takes the message's place here.
            await self._read([each["uuid"] for each in parsed if self._show_message(each)])

    def _show_message(self, fields: Fields) -> bool:
        if not self._is_unknown(job_id := fields["uuid"]):
            return False
        self._entries[job_id] = _Entry(time.monotonic())
        self._tasks.put(fields)
        self._file(job_id, is_finished=False)
        self._messages.add(job_id)
        return True

    def _show_if_revoked(self, job_id: str, revoked_at: float | None) -> None:
        if revoked_at and self._tasks.state_of(job_id) == states.RECEIVED:
            self._tasks.put(
                {"uuid": job_id, "state": states.REVOKED, "result": waiting.CANCELLED, "revoked": revoked_at}
            )

    def _show_gone(self, job_id: str) -> None:
        self._entries[job_id] = _Entry(time.monotonic())
        if self._tasks.state_of(job_id) in (states.RECEIVED, states.STARTED):
            self._tasks.put({"uuid": job_id, "state": _UNKNOWN, "result": _GONE})
        self._file(job_id, is_finished=True)

    def _is_unknown(self, job_id: str) -> bool:
        return job_id not in self._entries or (job_id in self._finished and self._tasks.state_of(job_id) == _UNKNOWN)

    def _file(self, job_id: str, *, is_finished: bool, is_queued: bool = False) -> None:
        (self._unfinished if is_finished else self._finished).pop(job_id, None)
        (self._finished if is_finished else self._unfinished).setdefault(job_id)
        (self.queued.add if is_queued else self.queued.discard)(job_id)
        self._messages.discard(job_id)

    async def _forget_oldest(self) -> None:
        """A job that Redis still has is kept, since the next scan would only add it again."""
        if oldest := list(itertools.islice(self._finished, min(_SCANNED, max(0, len(self._finished) - self._kept)))):
            for job_id, score in zip(oldest, await self._redis.zmscore(keys.JOBS, oldest), strict=True):
                if job_id in self._finished and score is None:
                    del self._finished[job_id], self._entries[job_id]
                    self._tasks.remove_job(job_id)
                elif job_id in self._finished:
                    self._finished.move_to_end(job_id)


def _parse(found: list[bytes]) -> list[Fields]:
    return [
        _untaken(each.id, each.spec, waiting.reason(each))
        for each in map(messages.read, found)
        if each and each.makes_job
    ]


def _untaken(job_id: str, spec: JobSpec | None, reason: str) -> Fields:
    return _fields(Job(job_id, spec, "", "", "", time.time(), reason=reason))


def _fields(job: Job) -> Fields:
    """Every field that a job's task can have, so that none is left over from a job that it replaces."""
    first = job.attempts[0] if job.attempts else job.driver
    started, ended = first.started_at if first else None, job.finished_at
    fields = {
        **celery_events.job_identity(job.id, job.spec),
        **NO_ENDING,
        "state": states.STARTED if job.state == "running" else states.RECEIVED,
        "result": job.reason or job.state,
        "received": job.submitted_at,
        "started": started,
        "runtime": max(0.0, ended - started) if started and ended else None,
        "timestamp": ended or started or job.submitted_at,
    }
    if job.state == "succeeded":
        fields |= {"state": states.SUCCESS, "succeeded": ended}
    elif job.state == "cancelled":
        fields |= {"state": states.REVOKED, "revoked": ended}
    elif job.state == "failed":
        cause = f"rejected: {job.error.message}" if job.error and job.spec is None else fields["result"]
        traceback = job.error.traceback or None if job.error else None
        fields |= {
            "state": states.FAILURE,
            "failed": ended,
            "result": cause,
            "exception": cause,
            "traceback": traceback,
        }
    return fields
