"""Copies jobs' records, logs and results from Redis to storage, on a background thread."""

import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import Any

import redis
import structlog

from fleet.coordinator.background.storage_pool import FLEET, StoragePool, key_of, wait_while_moving
from fleet.model import commands, events, limits
from fleet.model.errors import FleetError
from fleet.store import node_closures
from fleet.store.feeds import archive
from fleet.store.objects.storage import Storage
from fleet.store.redis import keys

log = structlog.get_logger()

_EVERY_S = 10.0
_OR_BYTES = 1 * limits.MIB
_RETRY_S = 2.0
_SHUTDOWN_SILENCE_S = 10.0


class Archiver:
    """Archives a job at once when it ends or has written a lot, and every few seconds while it changes."""

    def __init__(self, client: Any, storage: Storage, term_ended: threading.Event) -> None:
        self._redis, self._storage, self._term_ended = client, storage, term_ended
        self._pool, self._wakeup = StoragePool("archiver", 8), threading.Event()
        self._due: dict[str, float] = {}
        self._failed: set[str] = set()
        self._noticed: deque[str] = deque()
        self._soon: set[str] = set()
        self._saving: dict[str, Future[None]] = {}
        self._awaited: set[str] = set()
        self._saving_closures: Future[None] | None = None

    def notice(self, batch: list[events.Event], decision: commands.Decision) -> None:
        """A new attempt or a user's request is stored within a second, so that `fleet recover` knows of it."""
        self._noticed.extend(each.job_id for each in batch if isinstance(each, events.Requested | events.Prioritized))
        plans = [write.plan for write in decision.writes if isinstance(write, commands.OpenAttempt)]
        # A trial is recovered by its sweep, so its attempts can wait.
        self._noticed.extend(plan.job_id for plan in plans if plan.spec.trial is None)
        # Nobody waits for one trial, and storing it now would compete with starting the next.
        if any(job.finished_at is not None and not (job.spec and job.spec.trial) for job in decision.jobs.values()):
            self.wake()

    def wake(self) -> None:
        self._wakeup.set()

    def run(self) -> None:
        while not self._term_ended.is_set():
            self._wakeup.clear()
            try:
                self._round(everything=False)
            except redis.RedisError as error:
                log.warning("could not archive", error=str(error))
            self._wakeup.wait(1.0)

    def finish(self) -> None:
        """Once `run` has returned: archive everything, so that a stopped fleet's history is whole."""
        stuck: set[Future[None]] = set()
        for _ in range(2):  # A save that was under way may have missed its job's last change.
            self._round(everything=True)
            saves = {*self._saving.values(), *filter(None, [self._saving_closures])} - stuck
            wait_while_moving(saves, _SHUTDOWN_SILENCE_S)
            stuck |= {future for future in saves if not future.done()}
        self.abandon()

    def abandon(self) -> None:
        """Cancel the saves that have not begun. The next leader makes them."""
        for future in list(self._saving.values()):
            future.cancel()

    def _round(self, *, everything: bool) -> None:
        self._collect()
        self._soon.update(self._noticed.popleft() for _ in range(len(self._noticed)))
        if (self._saving_closures is None or self._saving_closures.done()) and node_closures.unstored(self._redis):
            self._saving_closures = self._pool.submit("closures", self._save_closures)
        backlog, now = archive.backlog(self._redis), time.monotonic()
        live = self._redis.smismember(keys.LIVE, list(backlog)) if backlog else []
        self._due = {job_id: self._due.get(job_id, now + _EVERY_S) for job_id in backlog}
        self._failed &= backlog.keys()
        chosen = []
        for (job_id, size), unfinished in zip(backlog.items(), live, strict=True):
            urgent = (size >= _OR_BYTES or not unfinished or job_id in self._soon) and job_id not in self._failed
            if job_id not in self._saving:
                if everything or urgent or now >= self._due[job_id]:
                    chosen.append(job_id)
            elif urgent and job_id not in self._awaited:  # It may have ended since its save began.
                self._awaited.add(job_id)
                self._saving[job_id].add_done_callback(lambda _: self.wake())
        self._soon &= self._saving.keys()
        for job_id, home in zip(chosen, archive.homes(self._redis, chosen), strict=True):
            key = key_of(home, self._storage.url) if home else FLEET
            self._saving[job_id] = self._pool.submit(key, archive.save, self._redis, self._storage, job_id)

    def _collect(self) -> None:
        for job_id, future in list(self._saving.items()):
            if not future.done():
                continue
            del self._saving[job_id]
            self._awaited.discard(job_id)
            if future.cancelled() or (error := future.exception()) is None:
                self._failed.discard(job_id)
                self._due.pop(job_id, None)
                continue
            expected = isinstance(error, FleetError | redis.RedisError)
            details = {"error": str(error)} if expected or job_id in self._failed else {"exc_info": error}
            self._failed.add(job_id)
            self._due[job_id] = time.monotonic() + _RETRY_S
            log.warning("could not archive; the job stays in Redis meanwhile", job=job_id, **details)

    def _save_closures(self) -> None:
        try:
            node_closures.save(self._redis, self._storage)
        except Exception as error:
            log.warning("could not store which nodes are closed; retrying", error=str(error))
            self._term_ended.wait(_RETRY_S)
