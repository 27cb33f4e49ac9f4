"""The thread that keeps storage abreast of Redis."""

import threading
import time
from collections import deque
from typing import Any

import redis
import structlog

from fleet.coordinator.binder import Binder
from fleet.model import commands, events, limits
from fleet.model.errors import FleetError
from fleet.store import archive, keys
from fleet.store.manifests import in_parallel
from fleet.store.storage import Storage

log = structlog.get_logger()

_EVERY_S = 10.0
_OR_BYTES = 1 * limits.MIB


class Archivist(threading.Thread):
    """Archives a job at once when it ends or has written a lot, and every few seconds while it changes."""

    def __init__(self, client: Any, storage: Storage, over: threading.Event) -> None:
        super().__init__(name="archivist", daemon=True)
        self._redis, self._storage, self._over = client, storage, over
        self._bell = threading.Event()
        self._due: dict[str, float] = {}
        self._failed: set[str] = set()
        self._soon: deque[str] = deque()

    def notice(self, batch: list[events.Event], decision: commands.Decision) -> None:
        """A new attempt, a cancel or a pause is stored within a second, so that `fleet recover` knows of it."""
        self._soon.extend(event.job_id for event in batch if isinstance(event, events.Requested))
        plans = [write.plan for write in decision.writes if isinstance(write, commands.Open)]
        self._soon.extend(plan.job_id for plan in plans if plan.spec.trial is None)  # Trials come back by their sweep.
        # Nobody waits for one trial, and storing it now would compete with starting the next.
        if any(job.finished_at is not None and not (job.spec and job.spec.trial) for job in decision.jobs.values()):
            self._bell.set()

    def finish(self) -> None:
        """After the term: archive everything, so that a stopped fleet's history is whole."""
        self._bell.set()
        self.join()
        self._round(everything=True)

    def run(self) -> None:
        Binder(self._redis, self._storage.url, self._over).start()
        while not self._over.is_set():
            try:
                self._round(everything=False)
            except redis.RedisError as error:
                log.warning("could not archive", error=str(error))
            self._bell.wait(1.0)
            self._bell.clear()

    def _round(self, *, everything: bool) -> None:
        soon = {self._soon.popleft() for _ in range(len(self._soon))}
        backlog, now = archive.backlog(self._redis), time.monotonic()
        live = self._redis.smismember(keys.LIVE, list(backlog)) if backlog else []
        self._due = {job_id: self._due.get(job_id, now + _EVERY_S) for job_id in backlog}
        chosen = []
        for (job_id, size), unfinished in zip(backlog.items(), live, strict=True):
            urgent = (size >= _OR_BYTES or not unfinished or job_id in soon) and job_id not in self._failed
            if everything or urgent or now >= self._due[job_id]:
                chosen.append(job_id)
        in_parallel(self._save, chosen)

    def _save(self, job_id: str) -> None:
        try:
            archive.save(self._redis, self._storage, job_id)
            self._failed.discard(job_id)
            del self._due[job_id]
        except FleetError as error:
            self._failed.add(job_id)
            self._due[job_id] = time.monotonic() + 2
            log.warning("could not archive; the job stays in Redis meanwhile", job=job_id, error=str(error))
