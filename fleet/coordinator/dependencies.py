"""Looks up the jobs that a new job names in `after`. They may have ended, and the core knows only unfinished jobs."""

import threading
from collections.abc import Container, Iterable
from typing import Any

import redis

from fleet.coordinator.background.storage_pool import FLEET, StoragePool
from fleet.model.errors import FleetError, FormatError, JobNotFoundError
from fleet.model.events import DependencyEnded
from fleet.model.jobs import Job
from fleet.store.jobs import inbox
from fleet.store.jobs.history import FINISHED, History
from fleet.store.objects.storage import Storage

_RETRY_S = 1.0


class DependencyResolver:
    """Works outside the decision loop, since only storage may have a finished job's record."""

    def __init__(self, client: Any, storage: Storage, term_ended: threading.Event) -> None:
        self._redis, self._storage, self._term_ended = client, storage, term_ended
        self._pool = StoragePool("dependencies", 8)

    def look_up(self, jobs: Iterable[Job], *unfinished: Container[str]) -> None:
        for job in jobs:
            for other in job.awaiting:
                if not any(other in known for known in unfinished):
                    self._pool.submit(FLEET, self._send_ending, job.id, other)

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
