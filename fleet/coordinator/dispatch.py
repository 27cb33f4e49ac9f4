"""Carrying out committed commands: tasks to Celery, manifests and deletions to storage."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import redis
import structlog
from kombu.exceptions import KombuError

from fleet.model import codec, commands, events, layout
from fleet.model.errors import StorageError
from fleet.store import broker, inbox, manifests
from fleet.store.address import Address
from fleet.store.storage import open_storage, patiently
from fleet.system.settings import Settings

log = structlog.get_logger()

_TASKS_AT_ONCE = 128


class Dispatcher:
    def __init__(self, address: Address, client: Any, settings: Settings) -> None:
        self._redis = client
        self._timeout_s = settings.storage_timeout_s
        self._celery = broker.celery_app(address)
        with self._celery.producer_or_acquire() as producer:
            producer.channel.client.ping()  # So that the first job does not pay for imports and connecting.
        self._storage_threads = ThreadPoolExecutor(16, "storage")

    def send(self, sends: list[commands.Send]) -> None:
        for command in sends:
            if not isinstance(command, commands.StartRank):
                self._storage_threads.submit(self._store, command)
        if not (starts := [command for command in sends if isinstance(command, commands.StartRank)]):
            return
        try:
            with self._celery.producer_or_acquire() as producer, producer.batch(_TASKS_AT_ONCE):
                for start in starts:
                    self._start(start, producer)
        except (KombuError, redis.RedisError) as error:
            log.warning("could not send a task; it will be sent again", error=str(error))

    def _start(self, command: commands.StartRank, producer: Any) -> None:
        self._celery.send_task(
            broker.RANK_TASK,
            kwargs={
                "job": command.job_id,
                "attempt": command.attempt,
                "rank": command.rank,
                "token": command.token,
            },
            task_id=broker.task_id(command.token, command.rank),
            queue=layout.node_queue(command.node),
            ignore_result=True,
            producer=producer,
        )

    def _store(self, command: commands.Publish | commands.Discard) -> None:
        root = open_storage(command.root)
        answer: events.Event
        if isinstance(command, commands.Publish):
            data = codec.encode(command.manifest)
            error = self._try(command.job_id, lambda: manifests.publish(root, data))
            answer = events.Published(command.job_id, command.manifest.id, error)
        else:
            error = self._try(command.job_id, lambda: manifests.discard(root, command.checkpoint_id))
            answer = events.Discarded(command.job_id, command.checkpoint_id, error)
        self._tell(answer)

    def _try(self, job_id: str, action: Callable[[], None]) -> str | None:
        told: set[str] = set()

        def on_trouble(error: StorageError) -> None:
            if not told:
                told.add(str(error))
                self._tell(events.Troubled(job_id, f"{error}; retrying"))

        try:
            patiently(action, self._timeout_s, on_trouble)
        except Exception as error:
            log.error("storage failed", job=job_id, error=str(error))
            return str(error)
        return None

    def _tell(self, event: events.Event) -> None:
        # If Redis stays away, the lease goes too, and the next leader repeats the command.
        for _ in range(20):
            try:
                return inbox.send(self._redis, event)
            except redis.RedisError:
                time.sleep(0.5)
        return None
