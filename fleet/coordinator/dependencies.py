"""The core knows only unfinished jobs. One that another job comes after may have ended before that was taken in."""

import functools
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


class AwaitedJobs:
    """Looks such jobs up off the decision loop, since storage may be the only one to have them."""

    def __init__(self, client: Any, storage: Storage, over: threading.Event) -> None:
        self._redis, self._storage, self._over = client, storage, over
        self._pool = StoragePool("awaited", 8)

    def look_up(self, jobs: Iterable[Job], *unfinished: Container[str]) -> None:
        for job in jobs:
            for other in job.awaiting:
                if not any(other in known for known in unfinished):
                    self._pool.submit(FLEET, functools.partial(self._tell, job.id, other))

    def _tell(self, job_id: str, other: str) -> None:
        while not self._over.is_set():
            try:
                if ending := self._ending(other):
                    inbox.send(self._redis, DependencyEnded(job_id, other, ending))
                return
            except (redis.RedisError, FleetError):
                self._over.wait(_RETRY_S)

    def _ending(self, job_id: str) -> str | None:
        """None if it has yet to end. The core will then see it do so."""
        try:
            state = str(History(self._redis, lambda: self._storage).record(job_id)["state"])
        except (JobNotFoundError, FormatError, KeyError) as error:
            return f"could not be read: {error}"
        return state if state in FINISHED else None
