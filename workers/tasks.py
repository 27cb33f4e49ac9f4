"""The Celery worker: one task a rank, active for as long as the rank lives."""

import asyncio
import contextlib
import threading
from typing import Any

from celery import signals
from celery.concurrency import thread
from celery.exceptions import Ignore
from celery.worker import consumer

from fleet.model import layout, limits
from fleet.store import broker
from workers.agent import Agent
from workers.rank_run import RankRun


class RankError(Exception):
    """Marks a task as failed in Flower."""


class Pool(thread.TaskPool):  # type: ignore[misc]
    """Threads, since each task only waits. The stock pool cannot terminate; we do it on `task_revoked`."""

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        pass

    def on_apply(self, *args: Any, **kwargs: Any) -> Any:
        result = super().on_apply(*args, **kwargs)
        result.terminate = lambda _signal: None
        return result


class Reconnecting(consumer.Consumer):  # type: ignore[misc]
    """Celery backs off to half a minute, which would leave the node deaf for that long after an outage."""

    def ensure_connected(self, conn: Any) -> Any:
        conn.ensure_connection(interval_start=0.1, interval_step=0.1, interval_max=0.5)
        return super().ensure_connected(conn)


class Consumer(threading.Thread):
    def __init__(self, agent: Agent) -> None:
        super().__init__(name="celery", daemon=True)
        self._agent = agent
        self._running: dict[str, RankRun] = {}
        app = broker.celery_app(agent.node.redis_address)
        app.set_default()  # The pool's threads look their task up in it.

        def run_rank(task: Any, job: str, attempt: int, rank: int, token: str) -> int | None:
            return self._run_rank(task, token, rank)

        app.task(run_rank, name=broker.RANK_TASK, bind=True, throws=(RankError,), shared=False)
        signals.task_revoked.connect(self._revoked, weak=False)
        self._worker = app.WorkController(
            hostname=f"fleet@{agent.node.name}",
            queues=[layout.node_queue(agent.node.name)],
            pool_cls=Pool,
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

    def say_goodbye(self) -> None:
        """So that Flower shows the node as offline at once."""
        if self._agent.node.uplink.online:
            with contextlib.suppress(Exception):
                self._worker.consumer.event_dispatcher.send("worker-offline")

    def _run_rank(self, task: Any, token: str, rank: int) -> int | None:
        run = asyncio.run_coroutine_threadsafe(self._claim_and_wait(task.request.id, token, rank), self._agent.loop)
        ended = run.result()
        if task.request.id in self._running or (ended and ended.terminated):
            raise Ignore  # Anything else would overwrite the state that Flower has for this task.
        if ended and ended.failure:
            raise RankError(ended.failure.headline())
        if ended is None or ended.interrupted:
            task.send_event("task-revoked", terminated=True, retry=False)
            raise Ignore
        return ended.exit_code

    async def _claim_and_wait(self, task_id: str, token: str, rank: int) -> RankRun | None:
        run = await self._agent.claim(token, rank)
        if run:
            self._running[task_id] = run
            await run.ended.wait()
            del self._running[task_id]
        return run

    def _revoked(self, request: Any, terminated: bool, **_: Any) -> None:
        if terminated and (run := self._running.get(request.id)):
            self._agent.loop.call_soon_threadsafe(run.terminate)
