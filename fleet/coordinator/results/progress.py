"""Keeps unfinished jobs' Celery tasks up to date: STARTED with the latest metrics, and their chords unexpired."""

import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from celery import states

from fleet.coordinator.results.application import Application
from fleet.coordinator.results.delivery import as_plain_data, request_of
from fleet.model.jobs import Job
from fleet.model.tasks import Task
from fleet.store.documents import Document
from fleet.store.tasks import results

_EVERY_S = 1.0
_BUDGET_S = 0.05
"""Of each period. With more jobs than this allows, each is looked at less often, and no job's end waits behind them."""
_REWRITE_S = 600.0
"""A backend forgets a state after `result_expires`, so even one that has not changed is stored again."""
_PROLONG_S = 10.0


@dataclass
class _Running:
    task: Task
    status: Document
    metrics: Document | None = None
    cursor: int = 0
    stored: Document | None = None
    stored_at: float = 0.0


class Progress:
    def __init__(self, client: Any, app: Application) -> None:
        self._redis, self._app = client, app
        self._changes: deque[tuple[str, Task | None, Document | None]] = deque()
        self._running: OrderedDict[str, _Running] = OrderedDict()
        self._chords: dict[str, list[str]] = {}
        self._unprolonged: list[str] = []
        self._update_at = self._prolong_at = 0.0

    def notice(self, jobs: Iterable[Job]) -> None:
        """The decision loop calls this with the jobs that it has committed. Another thread calls the rest."""
        for job in jobs:
            if job.task and job.finished_at is not None:
                self._changes.append((job.id, None, None))
            elif job.task and ((started := bool(job.attempts or job.drivers)) or job.task.chords):
                attempt = job.attempts[-1].number if job.attempts else None
                status = {"id": job.id, "state": job.state, "reason": job.reason, "attempt": attempt}
                self._changes.append((job.id, job.task, status if started else None))

    def take_changes(self) -> None:
        while self._changes:
            job_id, task, status = self._changes.popleft()
            if task is None:
                self._running.pop(job_id, None)
                self._chords.pop(job_id, None)
                continue
            if task.chords:
                self._chords[job_id] = task.chords
            if status and not task.ignore_result:
                self._running.setdefault(job_id, _Running(task, status)).status = status

    def update(self) -> bool:
        """Returns False if it is too soon to do anything."""
        if (now := time.monotonic()) < self._update_at:
            return False
        self._update_at = now + _EVERY_S
        if now >= self._prolong_at and not self._unprolonged:
            self._prolong_at = now + _PROLONG_S
            self._unprolonged = list({group for groups in self._chords.values() for group in groups})
        while self._unprolonged and time.monotonic() < now + _BUDGET_S / 2:
            self._app.prolong_chord(self._unprolonged.pop())
        for _ in range(len(self._running)):
            job_id = next(iter(self._running))
            self._running.move_to_end(job_id)
            self._store(job_id, self._running[job_id])
            if time.monotonic() > now + _BUDGET_S:
                break
        return True

    def _store(self, job_id: str, job: _Running) -> None:
        report, job.cursor = results.latest_report(self._redis, job_id, job.cursor)
        job.metrics = as_plain_data(report["metrics"]) if report else job.metrics
        info, backend = {**job.status, "metrics": job.metrics}, self._app.backend
        if info != job.stored or time.monotonic() > job.stored_at + _REWRITE_S:
            # A job whose end Redis has lost looks unfinished for a moment, and its result must stand.
            if not (backend.persistent and backend.get_state(job_id) in states.READY_STATES):
                backend.store_result(job_id, info, states.STARTED, request=request_of(job_id, job.task))
            job.stored, job.stored_at = info, time.monotonic()
