"""Takes in the `fleet.submit` and `fleet.cancel` tasks that any Celery client may send.

A Celery consumer can lose a message between taking it and acknowledging it. So messages are moved to a
second list in one step, and leave that list only once their job is recorded. A message that takes long, as when its
storage is dead, is moved on to a third list, and those behind it go ahead.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import redis
import structlog

from fleet.coordinator.background import repeated_ids
from fleet.coordinator.background.storage_pool import StoragePool
from fleet.coordinator.results.application import Application
from fleet.model import layout, limits
from fleet.model.errors import StorageError, UnavailableError
from fleet.model.events import Troubled
from fleet.model.tasks import Task
from fleet.store.jobs import admission, inbox, prerequisites
from fleet.store.objects.storage import Storage, check
from fleet.store.redis import keys
from fleet.store.tasks import messages, outbox, revocations, waiting
from fleet.store.tasks.messages import Message

log = structlog.get_logger()

_OWN_STORAGE_S = 1.0
"""To keep their order, a batch waits this long in all for its messages that name storage of their own."""
_FLEET_STORAGE_S = 5.0
"""A batch waits this long for each message that uses the fleet's storage, until one of them is late."""
_TRIES = 3

_BATCH = 256
_BATCH_BYTES = 4 * limits.MIB

# Newest first. What is already in the second list, from a batch that was cut short, is dealt with before any more.
_NEXT = """
if redis.call('EXISTS', KEYS[1]) == 0 then
    local count, bytes = tonumber(ARGV[1]), tonumber(ARGV[2])
    for i = 2, #KEYS do
        while count > 0 and bytes > 0 do
            local message = redis.call('LMOVE', KEYS[i], KEYS[1], 'RIGHT', 'LEFT')
            if not message then break end
            count, bytes = count - 1, bytes - #message
        end
    end
end
return redis.call('LRANGE', KEYS[1], 0, -1)
"""


@dataclass
class _Submission:
    message: Message
    future: "Future[bool]"
    behind: frozenset[str]
    """The unfinished submissions that begin its chains of `after`."""
    deferred: bool = False


class Intake:
    def __init__(
        self, client: Any, storage: Storage, app: Application, replied: Callable[[], None], term_ended: threading.Event
    ) -> None:
        """`replied` is called when a reply has been put in the outbox."""
        self._redis, self._storage, self._term_ended = client, storage, term_ended
        self._app, self._replied = app, replied
        self._searched = dict.fromkeys(keys.SUBMIT_LISTS, b"")
        self._pool = StoragePool("intake", 1)
        self._pending: dict[str, _Submission] = {}
        """By their messages' digests."""
        self._resumed = False
        self._own_patience_s = self._fleet_patience_s = 0.0

    def run(self) -> None:
        take = self._redis.register_script(_NEXT)
        while not self._term_ended.is_set():
            try:
                self._resume()
                if batch := take([keys.INTAKE, *keys.SUBMIT_LISTS], [_BATCH, _BATCH_BYTES])[::-1]:
                    self._cancel_ahead()
                    self._accept(batch)
                    self._release(batch)
                else:
                    # Moving the queue's tail onto itself waits for a message without taking it.
                    self._redis.blmove(keys.SUBMIT_QUEUE, keys.SUBMIT_QUEUE, 1, "RIGHT", "RIGHT")
            except (redis.RedisError, StorageError) as error:
                log.warning("could not take a submission; retrying", error=str(error))
                self._term_ended.wait(1)

    def _resume(self) -> None:
        """Resume the submissions that an earlier leader had deferred."""
        if self._resumed:
            return
        self._cancel_ahead()
        for raw in self._redis.lrange(keys.DEFERRED, 0, -1):
            if (message := messages.read(raw)) and message.task.digest not in self._pending:
                self._mark_deferred(self._begin(message)[0])
            else:
                self._redis.lrem(keys.DEFERRED, -1, raw)
        self._resumed = True

    def _cancel_ahead(self) -> None:
        """Apply the cancellations that are still in the queue, so that their jobs do not start in the meantime."""
        if self._redis.exists(*keys.SUBMIT_LISTS):
            for key, mark in self._searched.items():
                found, mark = waiting.search(self._redis, key, [f'"{keys.CANCEL_TASK}"'], mark)
                revocations.revoke(self._redis, [each.target for each in map(messages.read, found) if each])
                self._searched[key] = mark

    def _reply(self, message: Message) -> None:
        """Act on a message that makes no job."""
        if message.target:
            revocations.cancel(self._redis, self._storage, message.target)
            outbox.add_reply(self._redis, outbox.Reply(message.id, message.task, "cancelled", message.target))
        elif message.members:
            outbox.add_reply(self._redis, outbox.Reply(message.id, message.task, "unlock", message.members))
        else:
            outbox.add_reply(self._redis, outbox.Reply(message.id, message.task, "refused", message.refusal))
        self._replied()

    def _accept(self, batch: list[bytes]) -> None:
        """Submit the messages in order. Consecutive jobs that depend on no other are stored in one batch."""
        self._pending = {digest: each for digest, each in self._pending.items() if not each.future.done()}
        fresh: dict[str, Message] = {}
        for raw in batch:
            if (message := messages.read(raw)) is None:
                log.error("dropped a queue message that has no usable task id", message=repr(raw[:100]))
            elif not message.makes_job:
                self._reply(message)
            elif message.task.digest not in self._pending:
                fresh.setdefault(message.task.digest, message)
        self._own_patience_s, self._fleet_patience_s = _OWN_STORAGE_S, _FLEET_STORAGE_S
        together: list[Message] = []
        seen = {each.message.id for each in self._pending.values()}
        for message in fresh.values():
            is_repeat = message.id in seen
            seen.add(message.id)
            if message.spec and prerequisites.stands_alone(message.spec) and not is_repeat:
                together.append(message)
            else:
                self._submit_together(together)
                together = []
                self._submit_alone(message)
        self._submit_together(together)

    def _submit_together(self, together: list[Message]) -> None:
        if not together:
            return
        try:
            new = set(admission.unused_ids(self._redis, self._storage, [message.id for message in together]))
            if jobs := {each.id: (each.spec, each.task) for each in together if each.spec and each.id in new}:
                admission.submit_all(self._redis, self._storage, jobs)
                for job_id, (_, task) in jobs.items():
                    self._warn_of_routes(job_id, task)
        except redis.RedisError:
            raise
        except Exception:
            new = set()  # Submit each by itself, to find out which are at fault.
        for message in together:
            if message.id not in new:
                self._submit_alone(message)

    def _submit_alone(self, message: Message) -> None:
        own_storage, began = _has_own_storage(message), time.monotonic()
        submission, queued = self._begin(message)
        if queued:
            return
        if own_storage:
            wait([submission.future], max(0.0, self._own_patience_s))
            self._own_patience_s -= time.monotonic() - began
        elif wait([submission.future], self._fleet_patience_s).not_done:
            check(self._storage)  # While the fleet's storage is down, the queue is the place for messages to wait.
            self._fleet_patience_s = 0.0

    def _begin(self, message: Message) -> tuple[_Submission, bool]:
        """Start a submission in the background. Also returns whether it waits behind one that is late already."""
        spec, names = message.spec, {message.id, *(message.spec.predecessors if message.spec else ())}
        if spec and spec.start_from:
            names.add(layout.split_start(spec.start_from)[0])
        earlier = [
            each
            for each in self._pending.values()
            if not each.future.done() and names & {each.message.id, each.message.spec and each.message.spec.name}
        ]
        behind = frozenset(job_id for each in earlier for job_id in each.behind or [each.message.id])
        places = (spec.storage_path, spec.start_from, spec.working_dir) if spec and _has_own_storage(message) else None
        key = (behind, places) if behind or places else message.id
        queued = bool(earlier) or self._pool.is_busy(key)
        future = self._pool.submit(key, self._record_job, message, [each.future for each in earlier])
        submission = self._pending[message.task.digest] = _Submission(message, future, behind)
        return submission, queued

    def _release(self, batch: list[bytes]) -> None:
        late = [each for each in self._pending.values() if not (each.deferred or each.future.done())]
        if self._term_ended.is_set():
            return  # Some may have been given up, and the next leader must see them.
        pipeline = self._redis.pipeline()
        for each in late:
            pipeline.rpush(keys.DEFERRED, each.message.raw)
        for raw in batch:
            pipeline.lrem(keys.INTAKE, -1, raw)
        pipeline.execute()
        for each in late:
            self._mark_deferred(each)

    def _mark_deferred(self, submission: _Submission) -> None:
        def remove(future: "Future[bool]") -> None:
            with contextlib.suppress(redis.RedisError):  # The next leader then finds it to be a duplicate.
                if future.result():
                    self._redis.lrem(keys.DEFERRED, 1, submission.message.raw)

        submission.deferred = True
        submission.future.add_done_callback(remove)

    def _record_job(self, message: Message, earlier: list["Future[bool]"]) -> bool:
        """Submit or reject the job, retrying through outages. Returns False if the term ends first."""
        wait(earlier)
        while not self._term_ended.is_set():
            try:
                is_used = not admission.unused_ids(self._redis, self._storage, [message.id])
                if is_used and not repeated_ids.answer(
                    self._redis, self._storage, self._app, message, self._term_ended
                ):
                    self._replied()
                elif why := self._submit(message):
                    admission.reject(self._redis, self._storage, message.id, why, message.task)
                return True
            except Exception as error:
                if not isinstance(error, redis.RedisError | UnavailableError | StorageError):
                    log.exception("dropped a queue message that could not even be rejected", job=message.id)
                    return True
                log.warning("could not take a submission; retrying", job=message.id, error=str(error))
            self._term_ended.wait(1)
        return False

    def _submit(self, message: Message) -> str:
        """Returns the reason to reject the message, if there is one. Raises if the fault is the fleet's."""
        why = message.refusal
        if message.spec is None:
            return why
        digest, data = message.spec.previous, message.previous
        blobs = {layout.blob(digest): data} if digest and data else {}
        for _ in range(_TRIES):
            try:
                admission.submit(self._redis, self._storage, message.id, message.spec, blobs=blobs, task=message.task)
                self._warn_of_routes(message.id, message.task)
                return ""
            except (redis.RedisError, UnavailableError):
                raise
            except StorageError as error:
                if error.transient and (not _has_own_storage(message) or error.is_of_fleet(self._storage.url)):
                    raise
                check(self._storage)
                why = messages.reason(error)
                if not error.transient:
                    break
            except Exception as error:
                return messages.reason(error)
        return why

    def _warn_of_routes(self, job_id: str, task: Task) -> None:
        """The coordinator does not know the application's routes, so a chain may stop in a queue that nobody reads."""
        with contextlib.suppress(Exception):  # The job is accepted, whatever the operator's routers do.
            for name, queue in self._app.unknown_routes(json.loads(task.canvas)).items():
                text = f"{name} is to follow it on the queue {queue!r}, which no worker has used; name its queue"
                inbox.send(self._redis, Troubled(job_id, text))


def _has_own_storage(message: Message) -> bool:
    spec = message.spec
    return spec is not None and bool(spec.storage_path or spec.start_from or layout.is_archive(spec.working_dir))
