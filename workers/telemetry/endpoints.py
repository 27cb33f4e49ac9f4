"""Serves a worker's health and metrics on `--http`, from a sample that the event loop takes twice a second."""

import asyncio
import contextlib
import shutil
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from prometheus_client.core import Metric

from fleet.system.endpoints import Endpoints, gauge, gauges
from workers.node.agent import Agent
from workers.telemetry import usage

_EVERY_S = 0.5
_HARDWARE_S = 2.0


class _Reading(NamedTuple):
    not_ready_reason: str
    reaches_redis: bool
    ranks: int
    spooled: int
    staged: int


class HttpMonitor:
    def __init__(self, endpoints: Endpoints, agent: Agent) -> None:
        self._endpoints, self._agent, self._node = endpoints, agent, agent.node
        self._reading = self._read()
        self._thread, self._lock = ThreadPoolExecutor(1, "hardware"), threading.Lock()
        self._asked: Future[list[Metric]] | None = None
        endpoints.readiness, endpoints.metrics = self._readiness, self._metrics
        endpoints.health_problem = lambda: agent.health_problem

    async def run(self) -> None:
        while True:
            self._reading = self._read()
            self._endpoints.heartbeat()
            await asyncio.sleep(_EVERY_S)

    def _read(self) -> _Reading:
        agent, node = self._agent, self._node
        return _Reading(
            agent.not_ready_reason, agent.reaches_redis, agent.ranks, node.writer.spooled, node.staging.used
        )

    def _readiness(self) -> tuple[bool, str]:
        not_ready_reason = self._reading.not_ready_reason
        return not not_ready_reason, not_ready_reason or "ready"

    def _metrics(self) -> Iterable[Metric]:
        reading, settings, info = self._reading, self._node.settings, self._node.info
        yield gauges("fleet_worker_info", "This worker's node.", ["node", "pool"], {(info.name, info.pool): 1})
        yield gauge("fleet_redis_up", "1 if Redis answers this process.", reading.reaches_redis)
        yield gauge("fleet_worker_ranks", "Ranks and drivers that are running here.", reading.ranks)
        yield gauge("fleet_worker_spool_bytes", "Writes that wait for Redis.", reading.spooled)
        yield gauge("fleet_worker_spool_limit_bytes", "FLEET_SPOOL_MIB, in bytes.", settings.spool_bytes)
        yield gauge("fleet_worker_staging_bytes", "Checkpoints that wait for their upload.", reading.staged)
        yield gauge("fleet_worker_staging_limit_bytes", "FLEET_STAGING_MIB, in bytes.", settings.staging_bytes)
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
            yield gauges(
                name, meaning, ["gpu"], {card["card"]: card[field] for card in cards if card[field] is not None}
            )
