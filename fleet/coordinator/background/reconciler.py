"""Puts back from storage what Redis has lost. A Redis that has restarted or failed over may lack its last writes.

The fleet's own records come first: closed nodes, cancelled ids, projects' terms, and jobs that Redis has wholly lost.
That takes a few requests however many jobs there are, and new jobs can start once it is done. Then each job that was
there before is checked by itself, and the core starts no attempt of that job until its `StorageChecked` has come.
"""

import contextlib
import heapq
import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Collection, Container
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import redis
import structlog

from fleet.coordinator.background.storage_pool import FLEET, StoragePool, key_of, wait_while_moving
from fleet.model import events
from fleet.model.errors import FleetError, FormatError
from fleet.model.jobs import Job
from fleet.store import node_closures, policies
from fleet.store.documents import Document
from fleet.store.jobs import inbox, recovery
from fleet.store.objects.storage import Storage
from fleet.store.redis import keys
from fleet.store.tasks import revocations

log = structlog.get_logger()

_AT_ONCE = 16
_ORDER_S = 0.5
"""Answers are passed on in the queue's order, unless storage keeps one waiting for this long."""
_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.25, 10.0


class _Check(NamedTuple):
    job: Job
    """The decision loop owns this object, so other threads may read only the fields that never change."""
    failures: int = 0


class Reconciler:
    def __init__(self, client: Any, storage: Storage, term_ended: threading.Event) -> None:
        self._redis, self._storage, self._term_ended = client, storage, term_ended
        self.server = server_id(client)
        self._last_server = client.hget(keys.POSITION, "server")
        self.server_changed = self._last_server != self.server.encode()
        self.ready = threading.Event()
        """Until this is set, no job is placed, since a node may be closed, and no queue message is taken."""
        if not self.server_changed:
            self.ready.set()
        self._pool, self._wakeup = StoragePool("reconciler", _AT_ONCE), threading.Event()
        self._waiting: deque[_Check] = deque()
        self._running: dict[Future[events.StorageChecked], _Check] = {}
        self._retries: list[tuple[float, int, _Check]] = []
        self._serial = itertools.count()

    def check(self, jobs: Collection[Job], new_jobs: Container[str] = ()) -> None:
        """Queue these jobs to be checked against storage. The decision loop calls this."""
        if jobs:
            self._waiting.extend(map(_Check, _by_urgency(jobs, new_jobs)))
            self._wakeup.set()

    def restore_fleet(self) -> None:
        delay_s, restoring = _FIRST_DELAY_S, dict[str, Future[None]]()
        while not self._term_ended.is_set():
            try:
                if not self.ready.is_set():
                    node_closures.restore(self._redis, self._storage)
                    revocations.restore(self._redis, self._storage)
                    if self._last_server:  # What an empty Redis lacks is for `fleet recover` to put back.
                        policies.restore(self._redis, self._storage)
                whole = self._restore_lost(restoring)
                if not self.ready.is_set():
                    self.ready.set()
                    self._wakeup.set()
                    inbox.send(self._redis, events.Tick(drained=False))
                if whole:
                    self._redis.hset(keys.POSITION, "server", self.server)
                    return
            except (redis.RedisError, FleetError) as error:
                log.warning("could not check Redis against storage; retrying", error=str(error))
            self._term_ended.wait(delay_s)
            delay_s = min(2 * delay_s, _LONGEST_DELAY_S if self.ready.is_set() else 2.0)

    def check_jobs(self) -> None:
        while not self._term_ended.is_set():
            self._wakeup.clear()
            # A lost job may need a checkpoint that its owner's retention would delete as soon as it is checked.
            started = self.ready.is_set() and self._start_some()
            with contextlib.suppress(redis.RedisError):
                self._send_results()
            if not started:
                self._wakeup.wait(_FIRST_DELAY_S if self._retries or self._running else 1.0)

    def _restore_lost(self, restoring: dict[str, "Future[None]"]) -> bool:
        """Put back the jobs that Redis has lost, and return whether none is left. `restoring` has those under way."""
        marks = recovery.lost(self._redis, self._storage)
        reads = [self._pool.submit(FLEET, self._read, mark) for mark in marks]
        wait_while_moving(reads, 4 * _ORDER_S)
        answered = [each.result() for each in reads if each.done() and not each.exception()]
        begun: list[Future[None]] = []
        for record in sorted(filter(None, answered), key=lambda record: record["submitted_at"]):
            if record["id"] not in restoring or restoring[record["id"]].done():
                key = key_of(record["home"], self._storage.url)
                begun.append(self._pool.submit(key, self._restore, record, begun[-1:]))
                restoring[record["id"]] = begun[-1]
        wait_while_moving(begun, 2 * _ORDER_S)
        tasks: list[Future[Any]] = [*reads, *restoring.values()]
        failures = [each.exception() for each in tasks if each.done() and each.exception()]
        if failures:
            log.warning("could not put back jobs that Redis has lost; retrying", error=str(failures[0]))
        return not any(answered) and len(answered) == len(reads)

    def _read(self, mark: str) -> Document | None:
        try:
            return recovery.marked_record(self._redis, self._storage, mark)
        except FormatError as error:
            log.error("cannot put back a job that Redis has lost", job=mark.rpartition("/")[2], error=str(error))
            return None

    def _restore(self, record: Document, before: list["Future[None]"]) -> None:
        if not self._term_ended.is_set():
            recovery.restore(self._redis, self._storage, record, lambda: wait(before, _ORDER_S))

    def _start_some(self) -> bool:
        chosen = [self._waiting.popleft() for _ in range(min(_AT_ONCE, len(self._waiting)))]
        while self._retries and self._retries[0][0] <= time.monotonic() and len(chosen) < _AT_ONCE:
            chosen.append(heapq.heappop(self._retries)[2])
        behind = {key_of(each.job.home, self._storage.url) for each in self._running.values()}
        awaited = []
        for each in chosen:
            place = key_of(each.job.home, self._storage.url)
            future = self._pool.submit(place, self._examine, each.job)
            future.add_done_callback(lambda _: self._wakeup.set())
            self._running[future] = each
            if place == FLEET or place not in behind:
                awaited.append(future)
        wait(awaited, _ORDER_S)
        return bool(chosen)

    def _examine(self, job: Job) -> events.StorageChecked:
        if self._term_ended.is_set():
            raise FleetError("this coordinator no longer leads")
        return recovery.check_storage(self._redis, self._storage, job)

    def _send_results(self) -> None:
        done = [future for future in self._running if future.done()]
        if not done or self._term_ended.is_set():
            return
        pipeline, again = self._redis.pipeline(), []
        for future in done:
            job, failures = self._running[future]
            if (error := future.exception()) is None:
                inbox.send(pipeline, future.result())
            elif self._redis.sismember(keys.LIVE, job.id):
                again.append(_Check(job, failures + 1))
                if failures == 1:  # One failure is common, and is soon made up for.
                    cause = str(error)[:1000].encode(errors="backslashreplace").decode()
                    text = f"no new attempt starts until it has been checked against storage: {cause}; retrying"
                    inbox.send(pipeline, events.Troubled(job.id, text))
        pipeline.execute()
        for future in done:
            del self._running[future]
        for each in again:
            due = time.monotonic() + min(_FIRST_DELAY_S * 2 ** min(each.failures - 1, 10), _LONGEST_DELAY_S)
            heapq.heappush(self._retries, (due, next(self._serial), each))


def server_id(client: Any) -> str:
    """Different for each Redis process."""
    return str(client.info("server")["run_id"])


def _by_urgency(jobs: Collection[Job], new_jobs: Container[str]) -> list[Job]:
    """Running jobs, and then the first of each kind in the queue, the second of each, and so on. Others come last."""
    places: Counter[object] = Counter()
    turns: dict[str, tuple[int, int, int]] = {}
    for job in sorted(jobs, key=lambda job: (-job.wanted.priority, job.sequence)):
        spec = job.wanted
        kind = job.id in new_jobs, spec.pool, spec.project, spec.workers, repr((spec.bundles(1), spec.label_selector))
        if job.live:
            turns[job.id] = 0, 0, len(turns)
        elif job.halted or job.held_back or job.outcome:
            turns[job.id] = 2, 0, len(turns)
        else:
            turns[job.id] = 1, places[kind], len(turns)
            places[kind] += 1
    return sorted(jobs, key=lambda job: turns[job.id])
