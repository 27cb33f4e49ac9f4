"""Serves a coordinator's health and metrics on `--http`. Threads probe Redis and storage, so no request waits."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import redis
import structlog
from prometheus_client.core import Metric

from fleet.coordinator.metrics.counters import Counters
from fleet.coordinator.metrics.gauges import StateGauges
from fleet.coordinator.supervision import Supervisor
from fleet.model import events
from fleet.model.commands import Decision
from fleet.model.errors import FleetError, FormatError
from fleet.model.state import State
from fleet.store.jobs import recovery
from fleet.store.objects.storage import Storage, check
from fleet.store.redis import keys, presence
from fleet.system.endpoints import Endpoints, gauge, gauges

log = structlog.get_logger()

_REDIS_EVERY_S = 1.0
_REDIS_SILENT_S = 5.0
_STORAGE_SILENT_S = 20.0


class _Reading(NamedTuple):
    at: float
    leader: bytes | None
    memory: int
    max_memory: int
    unarchived: int
    webhooks: int
    results: int
    versions: list[str]


class Monitor:
    def __init__(
        self, endpoints: Endpoints, client: Any, identity: str, storage: Storage, probe_s: float, supervisor: Supervisor
    ) -> None:
        self.heartbeat = endpoints.heartbeat
        self._redis, self._identity, self._storage, self._probe_s = client, identity.encode(), storage, probe_s
        self._counters = Counters()
        self._state_gauges: StateGauges | None = None
        self._reading: _Reading | None = None
        self._storage_works, self._storage_asked_at = True, 0.0
        self._unrecovered = False
        self._probe_redis()
        endpoints.readiness, endpoints.metrics = self._readiness, self._metrics
        supervisor.start("Redis monitor", self._watch_redis)
        supervisor.start("storage monitor", self._watch_storage)

    def lead(self, state: State, now: Callable[[], float]) -> None:
        self._state_gauges = StateGauges(State(), self._counters, now)  # We lead even if the state cannot be counted.
        self._state_gauges = StateGauges(state, self._counters, now)

    def stand_by(self) -> None:
        self._state_gauges = None

    def committed(self, batch: list[events.Event], decision: Decision) -> None:
        assert self._state_gauges
        self._counters.record(batch, decision)
        self._state_gauges.record(decision)

    def _current(self) -> tuple[_Reading | None, StateGauges | None]:
        """The latest probe of Redis, and the gauges if it shows that we lead. A stuck loop cannot tell that itself."""
        reading = self._reading
        if reading is None or time.monotonic() - reading.at > _REDIS_SILENT_S:
            return None, None
        return reading, self._state_gauges if reading.leader == self._identity else None

    def _readiness(self) -> tuple[bool, str]:
        reading, state_gauges = self._current()
        return (True, "leading" if state_gauges else "standing by") if reading else (False, "Redis does not answer")

    def _metrics(self) -> Iterable[Metric]:
        reading, state_gauges = self._current()
        yield gauge("fleet_leader", "1 if this coordinator leads.", state_gauges is not None)
        yield gauge("fleet_redis_up", "1 if Redis answers this process.", reading is not None)
        yield from self._counters.metrics()
        # Nobody can lead once Redis is full, and that is when its memory matters most.
        if reading and reading.leader in (None, self._identity):
            yield gauge("fleet_redis_memory_bytes", "The memory that Redis uses.", reading.memory)
            yield gauge("fleet_redis_max_memory_bytes", "Redis's maxmemory, or 0 if it has none.", reading.max_memory)
        if not (reading and state_gauges):
            return
        yield from state_gauges.metrics()
        yield gauge("fleet_unarchived_bytes", "Logs and results that only Redis has so far.", reading.unarchived)
        yield gauge("fleet_webhooks_pending", "Ends of jobs that the webhook has yet to take.", reading.webhooks)
        yield gauge("fleet_results_pending", "Ends of jobs that their Celery tasks have yet to get.", reading.results)
        yield gauge("fleet_needs_recovery", "1 if storage has unfinished jobs that Redis has lost.", self._unrecovered)
        asked_at = self._storage_asked_at
        silent = asked_at and time.monotonic() - asked_at > _STORAGE_SILENT_S
        storage_up = self._storage_works and not silent
        yield gauge("fleet_storage_up", "1 if storage passed its latest round trip.", storage_up)
        running = (("coordinator", reading.versions), ("worker", state_gauges.versions()))
        services = Counter(
            (service, self._counters.versions(version)) for service, found in running for version in found
        )
        yield gauges("fleet_services", "Running coordinators and workers.", ["service", "version"], services)

    def _watch_redis(self) -> None:
        while True:
            time.sleep(_REDIS_EVERY_S)
            self._probe_redis()

    def _probe_redis(self) -> None:
        try:
            pipeline = self._redis.pipeline(transaction=False).get(keys.LEADER).info("memory")
            pipeline.hvals(keys.UNARCHIVED).xlen(keys.WEBHOOKS).hlen(keys.OUTBOX)
            leader, memory, backlog, webhooks, results = pipeline.execute()
            versions = [each["fleet"] for each in presence.coordinators(self._redis)]
        except redis.RedisError:
            self._reading = None
            return
        used, most, unarchived = memory["used_memory"], memory.get("maxmemory", 0), sum(map(int, backlog))
        self._reading = _Reading(time.monotonic(), leader, used, most, unarchived, webhooks, results, versions)

    def _watch_storage(self) -> None:
        """An idle fleet would otherwise learn of an outage from its next job."""
        while True:
            time.sleep(self._probe_s)
            if self._state_gauges is None:
                continue
            self._storage_asked_at = time.monotonic()
            try:
                check(self._storage)
                self._storage_works = True
                with contextlib.suppress(redis.RedisError, FormatError):
                    self._unrecovered = bool(recovery.unrecovered(self._redis, self._storage))
            except FleetError as error:
                if self._storage_works:
                    log.warning("storage has failed a round trip", error=str(error))
                self._storage_works = False
                self._counters.storage_errors.labels("probe").inc()
            self._storage_asked_at = 0.0
