"""Flower's list of tasks, corrected from jobs' records.

Workers' events are prompt, but they are lost while Flower is down, a dead worker sends none, and a live one does not
know why it was told to stop. So the records supply the ranks that are missing, and decide each rank's outcome.
Each process is a task, so a rank that has been replaced has several.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from celery import states
from celery.events.state import TASK_EVENT_TO_STATE
from flower.events import EventsState
from kombu.utils.functional import LRUCache

from fleet.model import codec
from fleet.model.attempts import Attempt, RankStatus
from fleet.model.failures import Failure
from fleet.model.jobs import Job, Plan
from fleet.model.recovery import Replacement
from fleet.store.redis import broker, celery_events, keys
from fleet.store.redis.celery_events import Fields

RANKS_KEPT = 50_000
NO_ENDING: Fields = dict.fromkeys(("succeeded", "failed", "revoked", "exception", "traceback"))
"""Clears the fields that an earlier ending has left on a task."""
_PAGE = 200
_UNKNOWN = {"type": "task-unknown", "result": "its worker did not report its end, and Redis no longer has its attempt"}


@dataclass
class _UncheckedAttempt:
    """An attempt whose tasks have yet to be checked against its record."""

    job_id: str
    processes: set[tuple[int, int]] = field(default_factory=set)
    """The rank and generation of each of its tasks, until the record shows that it has been replaced."""
    generation: int = 0
    """The replacements up to this one have been dealt with."""
    whole: bool = False
    """Whether all of its ranks' present processes are in the list of tasks."""
    closed: bool = False
    """Whether it was already over at the previous poll, so that its workers' last events have had time to come."""


class Tasks(EventsState):  # type: ignore[misc]
    """Flower's state. Only the event loop's thread changes it."""

    def __init__(self, kept: int = RANKS_KEPT) -> None:
        # Celery's own limit would count jobs and ranks together, and a few large gangs would then evict every job.
        super().__init__(tasks=LRUCache(), max_tasks_in_memory=kept)
        self._ranks: OrderedDict[str, None] = OrderedDict()
        """The first is the next to be forgotten."""
        self._watched: dict[str, _UncheckedAttempt] = {}

    def event(self, event: Fields) -> None:
        """An application that shares this Redis sends events too. Only those about its workers are shown."""
        match event:
            case {"type": "worker-online" | "worker-heartbeat" | "worker-offline", "hostname": str()}:
                super().event(event)
            case {"fleet": [str(job_id), str(token), int(rank)], "uuid": str(uuid)} if not self.is_job(uuid):
                del event["fleet"]
                task = self.tasks.data.get(uuid)
                if task is None:
                    watched = self._watched.setdefault(token, _UncheckedAttempt(job_id))
                    watched.processes.add((rank, broker.generation_in(uuid)))
                    watched.whole = False
                    family = {"parent_id": job_id, "root_id": job_id}  # A worker of an earlier release sends neither.
                    self._begin({**family, **event, "timestamp": event["timestamp"] - event.get("runtime", 0)})
                if event["type"] != "task-started" and (task is None or task.state == states.STARTED):
                    super().event(event)

    def put(self, fields: Fields) -> None:
        """Add or change a job's task. It has no worker, and is left out of the workers' counts and the metrics."""
        if fields["uuid"] not in self._ranks:
            self._put(fields)

    def remove_job(self, job_id: str) -> None:
        if self.is_job(job_id):
            self._remove(job_id)

    def is_job(self, uuid: str) -> bool:
        return uuid in self.tasks.data and uuid not in self._ranks

    def is_rank(self, uuid: str) -> bool:
        return uuid in self._ranks

    def state_of(self, uuid: str) -> str | None:
        return getattr(self.tasks.data.get(uuid), "state", None)

    def task_types(self) -> list[str]:
        return sorted({*super().task_types(), keys.SUBMIT_TASK, broker.RANK_TASK})

    def live_attempts(self) -> dict[str, str]:
        """Each one's job, by token."""
        return {token: watched.job_id for token, watched in self._watched.items() if not watched.closed}

    async def restore(self, job: Job, attempt: Attempt) -> int:
        """Add the ranks of an attempt that ended unseen, without counting them in the metrics. Returns how many."""
        added, starts = 0, _starts(attempt)
        former = [(each.rank, each) for each in _replacements(attempt) if each.former_pid]
        present = [(number, None) for number, rank in enumerate(attempt.ranks) if rank.status is not RankStatus.SENT]
        for number, replaced in (*former, *present):
            fields = celery_events.identity(job.id, job.wanted, attempt, number, replaced)
            if attempt.token in self._watched or fields["uuid"] in self.tasks.data:
                continue
            began = starts.get(broker.generation_in(fields["uuid"]), attempt.started_at)
            if replaced:
                outcome, ended = _replaced_outcome(replaced, states.STARTED), replaced.started_at
            else:
                outcome, ended = _rank_outcome(job, attempt, number, states.STARTED), attempt.ended_at or began
            fields |= _ended(outcome or _UNKNOWN, ended)
            fields |= {"received": began, "started": began, "timestamp": ended, "runtime": max(0.0, ended - began)}
            self._make_room_for(fields["uuid"])
            self._put({**fields, "worker": self.Worker(fields["hostname"])})
            added += 1
            await asyncio.sleep(0)
        return added

    async def reconcile(self, redis: Any) -> None:
        """Correct the tasks from the records. While nothing starts or ends, this only lists the live attempts."""
        live = {token.decode() for token in await redis.hkeys(keys.PLANS)}
        async for token, data in _fetch(live - self._watched.keys(), lambda page: redis.hmget(keys.PLANS, page)):
            if data:
                self._watched.setdefault(token, _UncheckedAttempt(codec.decode(Plan, data).job_id))
        due: dict[str, list[str]] = {}
        for token, watched in self._watched.items():
            if not watched.whole if token in live else watched.closed:
                due.setdefault(watched.job_id, []).append(token)
            watched.closed = token not in live
            for process in watched.processes:
                if (uuid := broker.task_id(token, *process)) in self._ranks:
                    self._ranks.move_to_end(uuid)
        async for job_id, data in _fetch(due, lambda page: redis.mget(map(keys.record, page))):
            job = codec.decode(Job, data) if data else None
            for token in due[job_id]:
                self._check(token, job, over=token not in live)

    def forget_workers(self, names: set[str]) -> None:
        for name in names:
            for known in (self.workers, self.counter, self.tasks_by_worker):
                known.pop(name, None)
        self.metrics.remove_workers(names)

    def _check(self, token: str, job: Job | None, *, over: bool) -> None:
        watched = self._watched[token]
        attempt = next((each for each in (*job.attempts, *job.live) if each.token == token), None) if job else None
        if job and attempt:
            self._add_missing(watched, job, attempt)
            self._end_replaced(watched, attempt)
            watched.whole = watched.processes == {(n, attempt.generation_of(n)) for n in range(len(attempt.ranks))}
        if not over or (attempt and attempt.ended_at is None):
            return
        for number, generation in self._watched.pop(token).processes:
            if (uuid := broker.task_id(token, number, generation)) in self._ranks:
                task = self.tasks.data[uuid]
                if job and attempt and number < len(attempt.ranks):
                    self._end(task, _rank_outcome(job, attempt, number, task.state), attempt.ended_at)
                elif task.state == states.STARTED:
                    self._end(task, _driver_outcome(job) if job and task.name != broker.RANK_TASK else _UNKNOWN, None)

    def _add_missing(self, watched: _UncheckedAttempt, job: Job, attempt: Attempt) -> None:
        starts = _starts(attempt)

        def add(number: int, generation: int, replaced: Replacement | None = None) -> str:
            identity = celery_events.identity(job.id, job.wanted, attempt, number, replaced)
            self.event({**identity, "type": "task-started", **_stamp(starts.get(generation, attempt.started_at))})
            watched.processes.add((number, generation))
            return str(identity["uuid"])

        for each in _replacements(attempt):
            if each.generation > watched.generation and each.former_pid:
                add(each.rank, each.former_generation, each)
        watched.generation = attempt.generation
        for number, rank in enumerate(attempt.ranks):
            process = number, attempt.generation_of(number)
            if rank.status is not RankStatus.SENT and process not in watched.processes:
                uuid = add(*process)
                if rank.status.has_ended and self.is_rank(uuid):  # The others may run for days yet.
                    self._end(self.tasks[uuid], _rank_outcome(job, attempt, number, states.STARTED), None)

    def _end_replaced(self, watched: _UncheckedAttempt, attempt: Attempt) -> None:
        known = {(each.rank, each.former_generation): each for each in _replacements(attempt)}
        for process in [each for each in watched.processes if each[1] < attempt.generation_of(each[0])]:
            watched.processes.remove(process)
            if (uuid := broker.task_id(attempt.token, *process)) in self._ranks:
                task, replaced = self.tasks.data[uuid], known.get(process)
                self._end(task, _replaced_outcome(replaced, task.state), replaced.started_at if replaced else None)

    def _put(self, fields: Fields) -> None:
        task, is_new = self.get_or_create_task(fields["uuid"])
        vars(task).update(fields)
        self.search_engine.upsert(task)
        if is_new:
            task.children.update(self._tasks_to_resolve.pop(task.uuid, ()))
            if parent := self.tasks.data.get(task.parent_id):
                parent.children.add(task)

    def _make_room_for(self, uuid: str) -> None:
        self._ranks[uuid] = None
        if len(self._ranks) > self.max_tasks_in_memory:
            self._remove(self._ranks.popitem(last=False)[0])

    def _remove(self, uuid: str) -> None:
        task = self.tasks.data.pop(uuid)
        self.search_engine.remove(uuid)
        if parent := self.tasks.data.get(task.parent_id):
            parent.children.discard(task)

    def _begin(self, event: Fields) -> None:
        """Flower counts and sorts tasks by their receipt, which workers do not report apart from their start."""
        kept = ("uuid", "name", "hostname", "args", "kwargs", "parent_id", "root_id", "timestamp", "local_received")
        self._make_room_for(event["uuid"])
        for kind in ("task-received", "task-started"):
            super().event({"type": kind, "clock": event["clock"], **{key: event[key] for key in kept}})

    def _end(self, task: Any, outcome: Fields | None, at: float | None) -> None:
        if outcome is None:
            return
        if task.state == states.STARTED:
            at = at or time.time()
            ids = {"uuid": task.uuid, "hostname": task.worker.hostname}
            super().event({**ids, **outcome, **_stamp(at), "runtime": max(0.0, at - task.started)})
            return
        # It has been counted once, and Celery would not let a failure become a revocation.
        self._put({"uuid": task.uuid, **_ended(outcome, task.timestamp)})


def _ended(outcome: Fields, at: float) -> Fields:
    """The fields of a task that has ended with this event."""
    ending = outcome["type"].removeprefix("task-")
    return {**NO_ENDING, **outcome, ending: at, "state": TASK_EVENT_TO_STATE.get(ending, ending.upper())}


def _rank_outcome(job: Job, attempt: Attempt, number: int, reported: str) -> Fields | None:
    """How a rank ended, or None if its worker's own event is more precise."""
    rank, cause = attempt.ranks[number], next(iter(attempt.failures), None)
    if rank.exit_code == 0 and not rank.status.is_cut_short:
        return celery_events.succeeded()
    own = next((failure for failure in attempt.failures if failure.rank == number), None)
    if own and not (attempt.recovery and attempt.recovery.blamed_rank == number):
        return celery_events.failed(own)
    if rank.status.is_lost and rank.exit_code is None:
        lost = (failure for failure in attempt.failures if failure.kind == "node" and failure.node == rank.node)
        return celery_events.failed(next(lost, Failure("node", "NodeLost", f"node {rank.node} is gone")))
    if cause:
        # Once there is a next attempt, the record keeps only the root cause.
        return None if reported == states.FAILURE else celery_events.revoked(f"its attempt failed: {cause.headline()}")
    if attempt.yielded:
        return celery_events.revoked(attempt.yielded.text)
    if attempt.order.stop == "pause":
        return celery_events.revoked("stopped by its sweep" if attempt.order.final else "paused")
    if rank.helper and attempt.succeeded:
        return celery_events.revoked("its job's other ranks had finished")
    return celery_events.revoked(f"its job failed: {job.error.headline()}" if job.error else "cancelled")


def _replaced_outcome(replaced: Replacement | None, reported: str) -> Fields | None:
    """How a process that has been replaced ended, or None if its worker's own event is more precise."""
    if replaced is None:  # A record keeps only the latest.
        return celery_events.revoked("replaced") if reported == states.STARTED else None
    if reported == states.FAILURE:
        return None
    if replaced.is_own_failure:
        return celery_events.failed(replaced.cause)
    return celery_events.revoked(f"replaced after another rank failed: {replaced.cause.headline()}")


def _replacements(attempt: Attempt) -> list[Replacement]:
    return attempt.recovery.replacements if attempt.recovery else []


def _starts(attempt: Attempt) -> dict[int, float]:
    """When each of its latest generations began."""
    return {each.generation: each.started_at for each in _replacements(attempt)}


def _driver_outcome(job: Job) -> Fields:
    """A record drops a driver that has ended, so one whose event was missed takes its job's outcome."""
    if job.outcome == "succeeded":
        return celery_events.succeeded()
    if job.outcome == "cancelled":
        return celery_events.revoked("cancelled")
    return celery_events.failed(job.error or Failure("node", "DriverLost", "it ended before its job, unreported"))


def _stamp(at: float) -> Fields:
    """With no time of receipt, Celery does not take the event for a sign of life from the worker."""
    return {"timestamp": at, "local_received": None, "clock": 0}


async def _fetch(names: Iterable[str], read: Any) -> Any:
    """Each name with its value, a page at a time, so that neither Redis nor the pages wait long."""
    ordered = list(names)
    for start in range(0, len(ordered), _PAGE):
        page = ordered[start : start + _PAGE]
        for pair in zip(page, await read(page), strict=True):
            yield pair
