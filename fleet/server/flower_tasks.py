"""Flower's list of tasks, corrected from jobs' records.

Workers' events are prompt, but they are lost while Flower is down, a dead worker sends none, and a live one does not
know why it was told to stop. So the records supply the ranks that are missing, and decide each rank's outcome.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from celery import states
from celery.events.state import TASK_EVENT_TO_STATE
from flower.events import EventsState

from fleet.model import codec
from fleet.model.attempts import Attempt, RankStatus
from fleet.model.failures import Failure
from fleet.model.jobs import Job, Plan
from fleet.store.redis import broker, celery_events, keys
from fleet.store.redis.celery_events import Fields

TASKS_KEPT = 50_000
_PAGE = 200
_UNKNOWN = {"type": "task-unknown", "result": "its worker did not report its end, and Redis no longer has its attempt"}


@dataclass
class _UncheckedAttempt:
    """An attempt whose tasks have yet to be checked against its record."""

    job_id: str
    ranks: set[int] = field(default_factory=set)
    whole: bool = False
    """Whether all of its ranks are in the list of tasks."""
    closed: bool = False
    """Whether it was already over at the previous poll, so that its workers' last events have had time to come."""


class Tasks(EventsState):  # type: ignore[misc]
    """Flower's state. Only the event loop's thread changes it."""

    def __init__(self, kept: int = TASKS_KEPT) -> None:
        super().__init__(max_tasks_in_memory=kept)
        self._watched: dict[str, _UncheckedAttempt] = {}

    def event(self, event: Fields) -> None:
        if not event["type"].startswith("task-"):
            super().event(event)
        elif "fleet" in event:  # Any other task is a submission, or another application's.
            job_id, token, rank = event.pop("fleet")
            task = self.tasks.data.get(event["uuid"])
            if task is None:
                self._watched.setdefault(token, _UncheckedAttempt(job_id)).ranks.add(rank)
                self._begin({**event, "timestamp": event["timestamp"] - event.get("runtime", 0)})
            if event["type"] != "task-started" and (task is None or task.state == states.STARTED):
                super().event(event)

    async def reconcile(self, redis: Any) -> None:
        """Correct the tasks from the records. While no attempt starts or ends, this only lists the live ones."""
        live = {token.decode() for token in await redis.hkeys(keys.PLANS)}
        async for token, data in _fetch(live - self._watched.keys(), lambda page: redis.hmget(keys.PLANS, page)):
            if data:
                self._watched.setdefault(token, _UncheckedAttempt(codec.decode(Plan, data).job_id))
        due: dict[str, list[str]] = {}
        for token, watched in self._watched.items():
            if not watched.whole if token in live else watched.closed:
                due.setdefault(watched.job_id, []).append(token)
            watched.closed = token not in live
            for rank in watched.ranks:  # A lookup keeps the task in Flower's LRU cache.
                self.tasks.get(broker.task_id(token, rank))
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
            for number, rank in enumerate(attempt.ranks):
                if rank.status is not RankStatus.SENT and number not in watched.ranks:
                    identity = celery_events.identity(job.id, job.wanted, attempt, number)
                    self.event({**identity, "type": "task-started", **_stamp(attempt.started_at)})
                    watched.ranks.add(number)
                    if rank.status.has_ended:  # The others may run for days yet.
                        self._end(
                            self.tasks[identity["uuid"]], _rank_outcome(job, attempt, number, states.STARTED), None
                        )
            watched.whole = len(watched.ranks) == len(attempt.ranks)
        if not over or (attempt and attempt.ended_at is None):
            return
        for number in self._watched.pop(token).ranks:
            if task := self.tasks.data.get(broker.task_id(token, number)):
                if job and attempt:
                    self._end(task, _rank_outcome(job, attempt, number, task.state), attempt.ended_at)
                elif task.state == states.STARTED:
                    self._end(task, _driver_outcome(job) if job and task.name != broker.RANK_TASK else _UNKNOWN, None)

    def _begin(self, event: Fields) -> None:
        """Flower counts and sorts tasks by their receipt, which workers do not report apart from their start."""
        kept = ("uuid", "name", "hostname", "args", "kwargs", "timestamp", "local_received", "clock")
        for kind in ("task-received", "task-started"):
            super().event({"type": kind, **{key: event[key] for key in kept}})

    def _end(self, task: Any, outcome: Fields | None, at: float | None) -> None:
        if outcome is None:
            return
        if task.state == states.STARTED:
            at = at or time.time()
            ids = {"uuid": task.uuid, "hostname": task.worker.hostname}
            super().event({**ids, **outcome, **_stamp(at), "runtime": max(0.0, at - task.started)})
            return
        # It has been counted once, and Celery would not let a failure become a revocation.
        ending = outcome["type"].removeprefix("task-")
        blank = dict.fromkeys(("succeeded", "failed", "revoked", "exception", "traceback"))
        vars(task).update({**blank, **outcome, ending: task.timestamp, "state": TASK_EVENT_TO_STATE[ending]})
        self.search_engine.upsert(task)


def _rank_outcome(job: Job, attempt: Attempt, number: int, reported: str) -> Fields | None:
    """How a rank ended, or None if its worker's own event is more precise."""
    rank, cause = attempt.ranks[number], next(iter(attempt.failures), None)
    if rank.exit_code == 0 and not rank.status.is_cut_short:
        return celery_events.succeeded()
    if own := next((failure for failure in attempt.failures if failure.rank == number), None):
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
