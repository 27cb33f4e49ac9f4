"""Empties the outbox. Results are built on threads that storage may hold up, and delivered by one that it cannot."""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import redis
import structlog

from fleet.coordinator.background.storage_pool import FLEET, StoragePool, key_of
from fleet.coordinator.results.application import Application, is_wrong_type
from fleet.coordinator.results.delivery import ChordUnlock, Delivery
from fleet.coordinator.results.progress import Progress
from fleet.model import codec, credentials
from fleet.model.errors import JobNotFoundError
from fleet.model.failures import Failure
from fleet.model.jobs import Job
from fleet.model.tasks import Task
from fleet.store.feeds import archive
from fleet.store.jobs import admission
from fleet.store.jobs.history import FINISHED, History
from fleet.store.objects.storage import Storage
from fleet.store.redis import keys
from fleet.store.tasks import outbox, results
from fleet.store.tasks.results import Ending

log = structlog.get_logger()

_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.25, 10.0
_SENDING_TRIES = 3
_REPORTED_AFTER = 3
"""An entry that has failed this often is logged, and shown by `fleet doctor`."""


@dataclass
class _Entry:
    future: "Future[Delivery | None] | None" = None
    retry_at: float = 0.0
    failures: int = 0
    unsendable: int = 0
    error: str = ""


class ResultSender:
    def __init__(self, client: Any, storage: Storage, app: Application, term_ended: threading.Event) -> None:
        self._redis, self._storage, self._app, self._term_ended = client, storage, app, term_ended
        self._pool, self._wakeup = StoragePool("results", 8), threading.Event()
        self._progress = Progress(client, app)
        self._entries: dict[tuple[str, str], _Entry] = {}
        """By their table in Redis, and their name there."""
        self._list_at = 0.0
        self._progress_error = ""
        self.problem = ""

    def notice(self, jobs: Iterable[Job]) -> None:
        """The decision loop calls this with the jobs that it has committed."""
        if ours := [job for job in jobs if job.task]:
            self._progress.notice(ours)
            if any(job.finished_at is not None for job in ours):
                self.wake()

    def wake(self) -> None:
        """Have the outbox read again now."""
        self._list_at = 0.0
        self._wakeup.set()

    def run(self) -> None:
        # A signature within another may lose its application, and Celery would send it to its default broker.
        self._app.set_current()
        while not self._term_ended.is_set():
            self._wakeup.clear()
            try:
                self._round()
            except redis.RedisError as error:
                log.warning("could not read the outbox; retrying", error=str(error))
                self._term_ended.wait(1)
            self._wakeup.wait(_FIRST_DELAY_S if self._entries else 1.0)

    def _round(self) -> None:
        if time.monotonic() >= self._list_at:
            self._list_at = time.monotonic() + 1
            listed = [
                (table, name.decode()) for table in (keys.OUTBOX, keys.REPLIES) for name in self._redis.hkeys(table)
            ]
            self._entries = {key: self._entries.get(key) or _Entry() for key in listed}
        due = [key for key, each in self._entries.items() if not each.future and each.retry_at <= time.monotonic()]
        for (table, name), home in zip(due, archive.homes(self._redis, [name for _, name in due]), strict=True):
            place = key_of(home, self._storage.url) if home else FLEET if table == keys.OUTBOX else name
            future = self._entries[table, name].future = self._pool.submit(place, self._build, table, name)
            future.add_done_callback(lambda _: self._wakeup.set())
        for key, entry in list(self._entries.items()):
            is_due = entry.future and entry.future.done() and entry.retry_at <= time.monotonic()
            if is_due and not self._term_ended.is_set():
                self._finish(key, entry)
        self._update_progress()
        stuck = [each.error for each in self._entries.values() if each.failures >= _REPORTED_AFTER]
        self.problem = (
            f"it cannot deliver {len(stuck)} results to Celery ({stuck[0]})" if stuck else self._progress_error
        )

    def _build(self, table: str, name: str) -> Delivery | None:
        """Returns None if the entry's job is unfinished. Raises `JobNotFoundError` if nothing is owed any more."""
        history = History(self._redis, lambda: self._storage)
        if table == keys.OUTBOX:
            record = history.record(name)
            if not record.get("task"):
                raise JobNotFoundError(name)
            task_id, task = name, codec.from_document(Task, record["task"])
        else:
            if (data := self._redis.hget(table, name)) is None:
                raise JobNotFoundError(name)
            reply = codec.decode(outbox.Reply, data)
            task_id, task = reply.task_id, reply.task
            if reply.kind == "cancelled":
                found = not admission.unused_ids(self._redis, self._storage, [reply.text])
                return Delivery(self._app, task_id, task, Ending("succeeded", value={"id": reply.text, "found": found}))
            if reply.kind == "unlock":
                return ChordUnlock(self._app, task_id, task, reply.text)
            if reply.kind != "result":
                ending = Ending("failed", "rejected", Failure("setup", "SpecError", reply.text))
                return Delivery(self._app, task_id, task, ending, own_result=reply.kind == "refused")
            record = history.record(task_id)
        if record["state"] not in FINISHED:
            return None
        return Delivery(self._app, task_id, task, results.of(self._redis, self._storage, record))

    def _finish(self, key: tuple[str, str], entry: _Entry) -> None:
        assert entry.future
        future, entry.future = entry.future, None
        try:
            if isinstance(future.exception(), JobNotFoundError):
                outbox.settle(self._redis, *key, [])
            elif not ((delivery := future.result()) and self._deliver(key, entry, delivery)):
                entry.future = future if delivery else None
                entry.retry_at, entry.failures = time.monotonic() + 1, 0
                return
            del self._entries[key]
        except Exception as error:
            entry.failures, entry.error = entry.failures + 1, _describe(error)
            entry.retry_at = time.monotonic() + min(_FIRST_DELAY_S * 2 ** min(entry.failures, 10), _LONGEST_DELAY_S)
            if entry.failures == _REPORTED_AFTER:
                log.warning("could not deliver a result to Celery; retrying", job=key[1], error=entry.error)

    def _deliver(self, key: tuple[str, str], entry: _Entry, delivery: Delivery) -> bool:
        if not delivery.store():
            return False
        try:
            outbox.settle(self._redis, *key, delivery.followers())
        except Exception as error:
            if isinstance(error, redis.RedisError) and not is_wrong_type(error):
                raise
            entry.unsendable += 1  # Sending a chord uses the backend, which may have failed just this once.
            if entry.unsendable < _SENDING_TRIES:
                raise
            log.error("could not send the tasks that follow a job", job=key[1], error=_describe(error))
            delivery.fail_followers(error)
            outbox.settle(self._redis, *key, [])
        return True

    def _update_progress(self) -> None:
        self._progress.take_changes()
        try:
            if not self._term_ended.is_set() and self._progress.update():
                self._progress_error = ""
        except Exception as error:
            if not self._progress_error:
                log.warning("could not store jobs' progress for Celery; retrying", error=_describe(error))
            self._progress_error = f"it cannot store jobs' progress for Celery ({_describe(error)})"


def _describe(error: BaseException) -> str:
    return credentials.without_passwords(f"{type(error).__name__}: {error}").partition("\n")[0][:300]
