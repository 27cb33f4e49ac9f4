"""Carries out committed commands: sends ranks' tasks to Celery, and writes manifests and deletions to storage."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import redis
import structlog
from kombu.exceptions import KombuError

from fleet.coordinator.background.storage_pool import FLEET, StoragePool
from fleet.coordinator.supervision import suppress_and_log
from fleet.model import commands, events, layout
from fleet.model.checkpoints import Clashes, Contents
from fleet.model.errors import StorageError
from fleet.store import node_closures
from fleet.store.checkpoints import deletion_notices, manifests, part_lists, publishing
from fleet.store.jobs import inbox
from fleet.store.models import holds
from fleet.store.objects.storage import Storage, open_storage
from fleet.store.objects.transfers import Transfer, in_parallel
from fleet.store.redis import broker, keys
from fleet.store.redis.address import Address
from fleet.system.settings import Settings

log = structlog.get_logger()

T = TypeVar("T")

_TASKS_AT_ONCE = 128
_COMMITS_AT_ONCE = 4
"""For each job."""
_LEAST_PATIENCE_S = 10.0

StorageCommand = commands.WriteManifest | commands.DeleteCheckpoint | commands.DeleteStrayUploads


class Dispatcher:
    def __init__(self, address: Address, client: Any, storage: Storage, settings: Settings) -> None:
        self._redis, self._storage = client, storage
        self._timeout_s = settings.storage_timeout_s
        self._celery = broker.celery_app(address)
        with self._celery.producer_or_acquire() as producer:
            producer.channel.client.ping()  # So that the first job does not pay for imports and connecting.
        self._queues = StoragePool("storage", 1, max_threads=math.inf)
        """Tasks with one key run in order, and no job waits for a thread."""
        self._closure_writers = StoragePool("closures", 8)

    def send(self, sends: list[commands.Send]) -> None:
        batches: dict[tuple[str, tuple[str, ...]], list[commands.DeleteCheckpoint]] = {}
        for command in sends:
            if isinstance(command, commands.DeleteCheckpoint):
                batches.setdefault((command.job_id, command.successors), []).append(command)
            elif isinstance(command, commands.WriteManifest):
                key = command.job_id, command.manifest.number % _COMMITS_AT_ONCE
                self._queues.submit(key, self._publish, command, time.monotonic())
            elif isinstance(command, commands.CompareNames):
                key = command.job_id, _COMMITS_AT_ONCE + command.blank.index % _COMMITS_AT_ONCE  # Not behind a commit.
                self._queues.submit(key, self._compare_names, command)
            elif isinstance(command, commands.DeleteStrayUploads):
                self._queues.submit(command.job_id, self._discard_strays, command, time.monotonic())
        for (job_id, _), batch in batches.items():
            self._queues.submit(job_id, self._discard, batch, time.monotonic())
        if not (starts := [command for command in sends if isinstance(command, commands.StartRank)]):
            return
        try:
            with self._celery.producer_or_acquire() as producer, producer.batch(_TASKS_AT_ONCE):
                for start in starts:
                    self._start(start, producer)
        except (KombuError, redis.RedisError) as error:
            log.warning("could not send a task; it will be sent again", error=str(error))

    def store_closures(self, records: list[node_closures.ClosureRecord]) -> None:
        """Store drains and quarantines that have just been committed. The writes go on after the term has ended."""
        for record in records:
            self._closure_writers.submit(FLEET, self._store_closure, record)

    def _store_closure(self, record: node_closures.ClosureRecord) -> None:
        self._retry(lambda: node_closures.put(self._storage, record), StorageError)
        # If Redis has failed over meanwhile, it was checked against a storage that did not have this record yet.
        self._retry(lambda: node_closures.resend_if_lost(self._redis, record))

    def _start(self, command: commands.StartRank, producer: Any) -> None:
        named = {"job": command.job_id, "attempt": command.attempt, "rank": command.rank, "token": command.token}
        self._celery.send_task(
            broker.RANK_TASK,
            kwargs=named | ({"generation": command.generation} if command.generation else {}),
            task_id=broker.task_id(command.token, command.rank, command.generation),
            queue=layout.node_queue(command.node),
            ignore_result=True,
            producer=producer,
        )

    @suppress_and_log("a background task")
    def _compare_names(self, command: commands.CompareNames) -> None:
        """Uploads wait for the answer and can do without it, so trouble with storage is not waited out."""
        question = command.checkpoint_id, command.names, command.blank
        try:
            clashes = part_lists.compare_names(open_storage(command.root), *question)
        except StorageError as error:
            log.warning("could not compare a checkpoint's names", job=command.job_id, error=str(error))
            clashes = Clashes(command.blank.index)
        self._answer(events.NamesCompared(command.job_id, command.checkpoint_id, clashes))

    @suppress_and_log("a background task")
    def _publish(self, command: commands.WriteManifest, sent_at: float) -> None:
        contents = Contents()

        def publish(root: Storage) -> None:
            nonlocal contents
            contents = publishing.publish(root, command.manifest, command.parts)

        error = self._try(command, sent_at, publish)
        self._answer(events.ManifestWritten(command.job_id, command.manifest.id, error, contents))

    @suppress_and_log("a background task")
    def _discard_strays(self, command: commands.DeleteStrayUploads, sent_at: float) -> None:
        strays = command.job_id, command.attempts, command.keep
        error = self._try(command, sent_at, lambda root: manifests.discard_uncommitted(root, *strays))
        self._answer(events.DeletionEnded(command.job_id, command.ID, error))

    @suppress_and_log("a background task")
    def _discard(self, batch: list[commands.DeleteCheckpoint], sent_at: float) -> None:
        """Delete checkpoints of one job that have the same successors, if storage has those successors whole."""
        successors, flaws = batch[0].successors, dict[str, str | None]()

        def examine(root: Storage) -> None:
            flaws.update({successor: manifests.why_not_intact(root, successor) for successor in successors})

        objection = self._try(batch[0], sent_at, examine) if successors else None
        if bad := next((successor for successor, flaw in flaws.items() if flaw), None):
            objection = f"{bad}, which was to supersede it, is damaged: {flaws[bad]}"

        def discard(command: commands.DeleteCheckpoint) -> None:
            answer = functools.partial(events.DeletionEnded, command.job_id, command.checkpoint_id)
            self._answer(answer(objection, True, bad) if objection else self._discard_one(command, sent_at))

        in_parallel(discard, batch)

    def _discard_one(self, command: commands.DeleteCheckpoint, sent_at: float) -> events.DeletionEnded:
        checkpoint_id, flaws = command.checkpoint_id, list[str | None]()
        answer = functools.partial(events.DeletionEnded, command.job_id, checkpoint_id)
        if checkpoint_id in command.successors:
            return answer("no newer checkpoint is whole", intact=True)
        if command.successors:
            error = self._try(command, sent_at, lambda root: flaws.append(manifests.why_altered(root, checkpoint_id)))
            if error:
                return answer(error, intact=True)
            if flaws[-1]:
                return answer(f"it has been altered, so it is kept: {flaws[-1]}", True, checkpoint_id)
            with contextlib.suppress(StorageError):  # A copy that loses its source fails, and harms nothing.
                if holds.held(self._storage)(deletion_notices.checkpoint_location(checkpoint_id)):
                    return answer("a model is being copied from it", intact=True)
            if not self._retry(lambda: self._redis.exists(keys.deletion_mark(checkpoint_id))):
                return answer("Redis has lost the decision to delete it", intact=True)
        return answer(self._try(command, sent_at, lambda root: manifests.discard(root, checkpoint_id)))

    def _answer(self, event: events.Event) -> None:
        self._retry(lambda: inbox.send(self._redis, event))

    def _try(self, command: StorageCommand, sent_at: float, action: Callable[[Storage], None]) -> str | None:
        """Run the action, and return any error. Queued time counts, so a backlog on dead storage fails together."""
        told = False

        def on_trouble(error: StorageError) -> None:
            nonlocal told
            if not told:
                told = True
                with contextlib.suppress(redis.RedisError):
                    inbox.send(self._redis, events.Troubled(command.job_id, f"{error}; retrying", stuck=True))

        def anchored() -> None:
            manifests.require_mounted(command.anchor)
            action(open_storage(command.root))

        patience_s = max(min(self._timeout_s, _LEAST_PATIENCE_S), sent_at + self._timeout_s - time.monotonic())
        try:
            Transfer(patience_s, on_trouble).run(anchored)
        except Exception as error:
            log.error("storage failed", job=command.job_id, error=str(error))
            return str(error).encode(errors="replace").decode() or repr(error)
        return None

    def _retry(self, request: Callable[[], T], retried: type[Exception] = redis.RedisError) -> T:
        """Retry until it succeeds. A lost answer would leave its job waiting for as long as this coordinator leads."""
        while True:
            try:
                return request()
            except retried:
                time.sleep(0.5)
