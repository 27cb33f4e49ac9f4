"""Reads for the core what a job needs to know of its predecessors: how they ended, and which checkpoint they left."""

import contextlib
import threading
import time
from collections.abc import Container, Iterable
from typing import Any

import redis

from fleet.coordinator.background.storage_pool import FLEET, StoragePool
from fleet.model import references
from fleet.model.errors import FleetError, FormatError, JobNotFoundError, SpecError, StorageError
from fleet.model.events import DependencyEnded, StartChosen, Troubled
from fleet.model.jobs import Job
from fleet.store.checkpoints import manifests, starting_points
from fleet.store.jobs import inbox
from fleet.store.jobs.history import FINISHED, History
from fleet.store.objects.storage import Storage

_RETRY_S = 1.0
_UNHEARD_S = 120.0
"""How long a worker may take to tell the coordinator that a rank has reported a checkpoint."""


class DependencyResolver:
    """Works outside the decision loop, since only storage may have a finished job's record."""

    def __init__(self, client: Any, storage: Storage, term_ended: threading.Event) -> None:
        self._redis, self._storage, self._term_ended = client, storage, term_ended
        self._pool = StoragePool("dependencies", 8)
        self._choosing: set[str] = set()

    def look_up(self, jobs: Iterable[Job], *unfinished: Container[str]) -> None:
        """The core knows only unfinished jobs, so it is told of the predecessors that have ended."""
        for job in jobs:
            for other in job.awaiting:
                if not any(other in known for known in unfinished):
                    self._pool.submit(FLEET, self._send_ending, job.id, other)

    def choose_starts(self, jobs: Iterable[Job]) -> None:
        """Resolve `start_from` for those of these jobs whose predecessors have all ended."""
        for job in jobs:
            if not job.choosing_start or job.outcome:
                self._choosing.discard(job.id)
            elif not job.awaiting and job.id not in self._choosing:
                self._choosing.add(job.id)
                given = job.wanted.start_from or ""
                self._pool.submit(given, self._send_start, job.id, given)

    def _send_start(self, job_id: str, given: str) -> None:
        warned, began = False, time.monotonic()
        while not self._term_ended.is_set():
            with contextlib.suppress(redis.RedisError):
                try:
                    if self._choose_start(job_id, given, time.monotonic() - began):
                        return
                except StorageError as error:
                    if not warned:
                        inbox.send(self._redis, Troubled(job_id, f"cannot read start_from: {error}; retrying"))
                        warned = True
            self._term_ended.wait(_RETRY_S)

    def _choose_start(self, job_id: str, given: str, waited_s: float) -> bool:
        """Returns False to be called again: the checkpoint is still being stored, or retention is replacing it."""
        try:
            if state := starting_points.uncommitted(self._redis, given):
                if state == "pending" or (state == "unheard of" and waited_s < _UNHEARD_S):
                    return False
                raise SpecError(f"the checkpoint to start from was never committed: {given}")
            path = starting_points.resolve(self._redis, self._storage, given)
            if not manifests.exists(path):
                raise SpecError(f"there is no checkpoint to start from at {path}")
        except Exception as error:
            if isinstance(error, redis.RedisError) or (isinstance(error, StorageError) and error.transient):
                raise
            inbox.send(self._redis, StartChosen(job_id, None, str(error)))
            return True
        return inbox.send_unless_deleting(self._redis, StartChosen(job_id, path), references.in_texts([path]))

    def _send_ending(self, job_id: str, other: str) -> None:
        while not self._term_ended.is_set():
            try:
                if ending := self._ending(other):
                    inbox.send(self._redis, DependencyEnded(job_id, other, ending))
                return
            except (redis.RedisError, FleetError):
                self._term_ended.wait(_RETRY_S)

    def _ending(self, job_id: str) -> str | None:
        """How the job ended. None if it is unfinished, in which case the core will see it end."""
        try:
            state = str(History(self._redis, lambda: self._storage).record(job_id)["state"])
        except (JobNotFoundError, FormatError, KeyError) as error:
            return f"could not be read: {error}"
        return state if state in FINISHED else None
