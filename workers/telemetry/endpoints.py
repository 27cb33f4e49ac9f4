"""Serves a worker's health and metrics on `--http`, from a sample that the event loop takes twice a second."""

import asyncio
import contextlib
import shutil
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from prometheus_client.core import Metric

from fleet.system.endpoints import Endpoints, gauge, gauges
from workers.node.agent import Agent
from workers.telemetry import usage

_EVERY_S = 0.5
_HARDWARE_S = 2.0


class HttpMonitor:
    def __init__(self, endpoints: Endpoints, agent: Agent) -> None:
        self._endpoints, self._agent, self._node = endpoints, agent, agent.node
        self._thread, self._lock = ThreadPoolExecutor(1, "hardware"), threading.Lock()
        self._asked: Future[list[Metric]] | None = None
        self._sample()
        endpoints.readiness = lambda: (not self._not_ready_reason, self._not_ready_reason or "ready")
        endpoints.metrics, endpoints.health_problem = self._metrics, lambda: agent.health_problem

    async def run(self) -> None:
        while True:
            self._sample()
            self._endpoints.heartbeat()
            await asyncio.sleep(_EVERY_S)

    def _sample(self) -> None:
        self._not_ready_reason, self._sampled = self._agent.not_ready_reason, list(self._of_worker())

    def _of_worker(self) -> Iterable[Metric]:
        agent, node, settings, info = self._agent, self._node, self._node.settings, self._node.info
        yield gauges("fleet_worker_info", "This worker's node.", ["node", "pool"], {(info.name, info.pool): 1})
        yield gauge("fleet_redis_up", "1 if Redis answers this process.", agent.reaches_redis)
        yield gauge("fleet_worker_ranks", "Ranks and drivers that are running here.", agent.ranks)
        yield gauge("fleet_worker_gpus_quarantined", "Cards that have a fault.", len(node.gpus.faults))
        yield gauge("fleet_worker_spool_bytes", "Writes that wait for Redis.", node.writer.spooled)
        yield gauge("fleet_worker_spool_limit_bytes", "FLEET_SPOOL_MIB, in bytes.", settings.spool_bytes)
        yield gauge("fleet_worker_staging_bytes", "Checkpoints that wait for their upload.", node.staging.used)
        yield gauge("fleet_worker_staging_limit_bytes", "FLEET_STAGING_MIB, in bytes.", settings.staging_bytes)

    def _metrics(self) -> Iterable[Metric]:
        yield from self._sampled
        # A dead mount or a lost GPU can block for ever. That costs one thread, and only the metrics below.
        with self._lock:
            if self._asked is None or self._asked.done():
                self._asked = self._thread.submit(lambda: [*self._of_disk(), *self._of_gpus()])
            asked = self._asked
        with contextlib.suppress(TimeoutError):
            yield from asked.result(_HARDWARE_S)

    def _of_disk(self) -> Iterable[Metric]:
        with contextlib.suppress(OSError):
            disk = shutil.disk_usage(self._node.folder)
            yield gauge("fleet_worker_disk_free_bytes", "Free space on the disk that holds FLEET_HOME.", disk.free)
            yield gauge("fleet_worker_disk_size_bytes", "The size of that disk.", disk.total)

    def _of_gpus(self) -> Iterable[Metric]:
        cards = usage.gpus(self._node.info.gpus) if self._node.info.gpus else []
        for name, meaning, field in (
            ("fleet_worker_gpu_utilization_ratio", "The share of time in which the card was busy.", "utilization"),
            ("fleet_worker_gpu_memory_used_bytes", "The card's memory that is in use, by anyone.", "memory"),
            ("fleet_worker_gpu_memory_size_bytes", "All of the card's memory.", "capacity"),
        ):
            values = {card["card"]: card[field] for card in cards if card[field] is not None}
            yield gauges(name, meaning, ["gpu"], values)
