"""The Celery worker. Each rank is one task, which stays active for as long as the rank lives."""

import asyncio
import concurrent.futures
import contextlib
import functools
import threading
import time
from typing import Any

import structlog
from celery.concurrency import thread
from celery.worker import consumer
from kombu.transport.redis import Transport

from fleet.model import layout, limits
from fleet.store.redis import broker, celery_events
from fleet.store.tasks import revocations
from workers.attempt.rank_process import RankProcess
from workers.celery import remote_control
from workers.node import run_as
from workers.node.agent import Agent

log = structlog.get_logger()

_EVENT_DELAY_S = 0.25
"""Sending an event takes milliseconds, which the worker does not spend while it is starting the attempt's ranks."""


class Reconnecting(consumer.Consumer):  # type: ignore[misc]
    """Reconnects quickly. Celery backs off to 30 s, and the node would take no tasks for that long after an outage."""

    def ensure_connected(self, conn: Any) -> Any:
        conn.ensure_connection(interval_start=0.1, interval_step=0.1, interval_max=0.5)
        return super().ensure_connected(conn)


def _drop_unreadable_messages() -> None:
    """Patch kombu to skip a malformed envelope, which would end the consumer. The message has already left Redis."""
    read: Any = Transport.on_readable

    def on_readable(transport: Any, descriptor: int) -> None:
        try:
            read(transport, descriptor)
        except transport.connection_errors:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            log.error("dropped a message that is not one of Celery's", error=f"{type(error).__name__}: {error}"[:200])

    Transport.on_readable = on_readable  # type: ignore[method-assign]


class Consumer(threading.Thread):
    def __init__(self, agent: Agent) -> None:
        super().__init__(name="celery", daemon=True)
        self._agent = agent
        self._running: dict[str, RankProcess] = {}
        self._event_lock = threading.Lock()
        self._app = app = broker.celery_app(agent.node.redis_address)
        app.set_default()  # The pool's threads look their task up in it.

        def run_rank(job: str, attempt: int, rank: int, token: str, generation: int = 0, **_: object) -> None:
            self._run_rank(job, token, rank, generation)

        # Celery's own events would report every duplicate, and the task's outcome instead of the rank's.
        app.task(run_rank, name=broker.RANK_TASK, send_events=False, shared=False)
        _drop_unreadable_messages()
        cancel = functools.partial(revocations.revoke, agent.node.redis_address.connect(run_as.own_files))
        remote_control.install(str(agent.node.redis_address), self._terminate, cancel)
        self._worker = app.WorkController(
            hostname=broker.worker_name(agent.node.name),
            queues=[layout.node_queue(agent.node.name)],
            pool_cls=thread.TaskPool,  # Each task only waits.
            consumer_cls=Reconnecting,
            # Room for every rank, for drivers, and for duplicates on their way to being ignored.
            concurrency=limits.TASKS_PER_NODE * 4,
            without_mingle=True,
            without_gossip=True,
            ready_callback=lambda _: agent.loop.call_soon_threadsafe(agent.consuming.set),
        )

    def run(self) -> None:
        try:
            self._worker.start()
        finally:
            self._agent.loop.call_soon_threadsafe(self._agent.fail, "the Celery consumer has stopped")

    def send_offline_event(self) -> None:
        """Send Celery's offline event, so that Flower shows the node as offline at once."""
        if self._agent.node.writer.online:
            with contextlib.suppress(Exception):
                self._worker.consumer.event_dispatcher.send("worker-offline")

    def _run_rank(self, job_id: str, token: str, rank: int, generation: int) -> None:
        loop = self._agent.loop
        proc = asyncio.run_coroutine_threadsafe(self._agent.claim(job_id, token, rank, generation), loop).result()
        if proc is None:
            return
        began, plan = time.monotonic(), proc.plan
        identity = celery_events.identity(plan.job_id, plan.spec, plan.attempt, rank)
        self._running[identity["uuid"]] = proc
        ended, timestamp = asyncio.run_coroutine_threadsafe(proc.ended.wait(), loop), time.time()
        concurrent.futures.wait([ended], _EVENT_DELAY_S)
        self._send_event(type="task-started", timestamp=timestamp, **identity)
        ended.result()
        del self._running[identity["uuid"]]
        self._send_event(**identity, **_outcome(proc), runtime=time.monotonic() - began)

    def _send_event(self, hostname: str, **event: Any) -> None:
        """Send events one at a time, over one connection. Losing one is harmless: Flower also reads the records."""
        with self._event_lock, contextlib.suppress(Exception), self._app.events.default_dispatcher(hostname) as events:
            events.send(**event)

    def _terminate(self, task_id: str) -> bool:
        proc = self._running.get(task_id)
        if proc:
            self._agent.loop.call_soon_threadsafe(proc.terminate)
        return proc is not None


def _outcome(proc: RankProcess) -> celery_events.Fields:
    if proc.failure:
        return celery_events.failed(proc.failure)
    is_stopped = proc.state.is_interrupted or proc.exit_code
    return celery_events.revoked("stopped") if is_stopped else celery_events.succeeded()
