"""Runs the doctor's checks in order. A check whose prerequisite has failed is reported as not checked."""

import shutil
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import redis

from fleet.admin.doctor import jobs, nccl, nodes, services
from fleet.admin.doctor.findings import Finding, failed, ok, run_with_timeout, unchecked, warning
from fleet.client import views
from fleet.client.direct.backend import DirectBackend
from fleet.local.local_fleet import LocalFleet
from fleet.model.errors import FleetError, SpecError, StorageError, UnavailableError
from fleet.model.records import NodeRecord
from fleet.store.objects.storage import Storage, open_storage
from fleet.system.terminal import abbreviate

_ANSWER_S = 10.0
"""The longest wait, whatever the timeout, for what a healthy service answers at once."""

_STORAGE_FIX = "bring the storage back or free space in it; check FLEET_STORAGE and the AWS_* variables"
_STOPPED = "the local fleet is not running; `fleet up` starts it"
_NEED_REDIS = ("leader", "nodes", "versions", "gpus", "all-reduce")


class CheckRunner:
    """With `read_only`, the checks that write or send anything are left out. `gpus` adds the NCCL check."""

    def __init__(
        self, connection: DirectBackend, timeout_s: float, *, read_only: bool = False, gpus: bool = False
    ) -> None:
        self._connection, self._timeout_s, self._read_only = connection, timeout_s, read_only
        self._answer_s = min(timeout_s, _ANSWER_S)
        self._gpus = gpus
        self._unwritable = False
        self.redis: Any = None
        self.storage: Storage | None = None
        """`redis` and `storage` are each set once they have been found to work."""

    def run(self) -> Iterator[Finding]:
        local = self._connection.local
        if local and not local.running:
            yield from _stopped(local)
            absent = _STOPPED
        else:
            yield from self._check("redis", self._connect)
            absent = "Redis cannot be used"
        if self.redis:
            yield from self._check("redis settings", self._try_redis)
        yield from self._check("storage", self._try_storage)
        if self.redis:
            if storage := self.storage:
                yield from self._check("jobs", lambda: services.consistency(self.redis, storage))
            yield from self._check("job storage", lambda: services.job_storage(self.redis))
            yield from self._check("coordinators", lambda: services.coordinator_problems(self.redis))
        if self._unwritable:
            yield from (unchecked(name, "Redis takes no writes; leave the services running") for name in _NEED_REDIS)
        elif self.redis:
            yield from self._fleet()
        else:
            yield from (unchecked(name, absent) for name in _NEED_REDIS)

    def _connect(self) -> Iterator[Finding]:
        self.redis = self._connection.redis(start=False)
        yield ok("redis", f"{self._connection._address} answers")

    def _try_redis(self) -> Iterator[Finding]:
        yield from services.redis_server(self.redis, through_sentinel=self._connection._address.through_sentinel)
        self._unwritable = not services.takes_writes(self.redis.info())

    def _try_storage(self) -> Iterator[Finding]:
        connection = self._connection
        try:
            url = connection.storage().url if self.redis or connection.local else connection.settings.storage
        except UnavailableError:
            url = None
        if url is None:
            yield unchecked("storage", "FLEET_STORAGE is not set, and no coordinator's word for it can be had")
            return
        yield from services.storage(open_storage(url), read_only=self._read_only)
        self.storage = open_storage(url)

    def _fleet(self) -> Iterator[Finding]:
        client, wait_s, bad = self.redis, self._answer_s, set[str]()
        local, read_only = bool(self._connection.local), self._read_only
        led = yield from self._check(
            "leader", lambda: services.leader(client, wait_s, read_only=read_only, local=local), 2 * wait_s
        )
        records: list[NodeRecord] = []

        def list_nodes() -> Iterator[Finding]:
            records.extend(self._connection.nodes())
            return nodes.states(records)

        yield from self._check("nodes", list_nodes)
        if live := [record for record in records if record["state"] == "ready"]:
            yield from self._check("heartbeats", lambda: nodes.heartbeats(client, live, wait_s, bad), wait_s)
        yield from self._check("versions", lambda: nodes.versions(client, live))
        if read_only:
            return
        if beating := [record for record in live if record["info"]["name"] not in bad]:
            address = self._connection._address
            yield from self._check("consumers", lambda: nodes.consumers(address, beating, wait_s, bad), wait_s)
        yield from self._jobs(records, bad, "" if led and self.storage else "the leader" if self.storage else "storage")

    def _jobs(self, records: list[NodeRecord], bad: set[str], missing_service: str) -> Iterator[Finding]:
        if not any(record["info"]["gpus"] for record in records):
            yield unchecked("gpus", "no node offers one")
        if not records:
            yield unchecked("all-reduce", "there is no node")
        for pool in sorted({views.node(record)["pool"] for record in records}):
            members = [record for record in records if views.node(record)["pool"] == pool]
            ready = [record for record in members if views.node(record)["state"] in views.TAKES_WORK]
            why = f"it needs {missing_service}" if missing_service else "" if ready else "no node there takes work"
            # The coordinator would place a rank there, and the result would say nothing new.
            if unhealthy := [record["info"]["name"] for record in ready if record["info"]["name"] in bad]:
                why = why or f"it could land on {abbreviate(unhealthy)}; mend or drain that first"
            if self._gpus:
                yield from self._nccl(pool, members, why)
            if any(record["info"]["gpus"] for record in members):
                with_gpus = [record for record in ready if record["info"]["gpus"]]
                none = "" if with_gpus else "no node with a GPU takes work"
                yield from self._job(f"gpus in {pool}", why or none, jobs.ProbeJobs.gpus, pool, with_gpus)
            yield from self._job(f"all-reduce in {pool}", why, jobs.ProbeJobs.all_reduce, pool, ready)

    def _nccl(self, pool: str, members: list[NodeRecord], why_not: str) -> Iterator[Finding]:
        groups, left_out = nccl.plan(pool, members)
        yield from left_out
        for group in groups:
            why = why_not and f"{', '.join(group.nodes)}: {why_not}"
            yield from self._job(group.check, why, nccl.check, group, more_s=nccl.longest_s(self._timeout_s))

    def _job(
        self, name: str, why_not: str, check: Callable[..., Iterator[Finding]], *arguments: Any, more_s: float = 0
    ) -> Iterator[Finding]:
        if why_not or self.storage is None:
            yield unchecked(name, why_not)
            return
        probes = jobs.ProbeJobs(self.redis, self.storage, self._timeout_s, threading.Event())
        yield from self._check(name, lambda: check(probes, *arguments), jobs.CLEANUP_S + more_s, probes.stop)

    def _check(
        self, name: str, check: Callable[[], Iterator[Finding]], more_s: float = 0, stop: threading.Event | None = None
    ) -> Generator[Finding, None, bool]:
        """Run one check, and return whether it ran and passed. `more_s` extends the timeout of a check that waits."""
        found: list[Finding] = []
        try:
            run_with_timeout(self._timeout_s + more_s, lambda: found.extend(check()), stop)
        except Exception as error:
            found = [*found, _explain(name, error)]
        yield from found
        return all(finding.state in ("ok", "warning") for finding in found)


def _explain(name: str, error: Exception) -> Finding:
    causes: list[BaseException] = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    if name != "redis" and any(isinstance(cause, redis.exceptions.NoPermissionError) for cause in causes):
        return unchecked(name, "this Redis user lacks a right that `operator` has")
    if isinstance(error, SpecError) and name not in ("redis", "storage"):
        return unchecked(name, str(error))  # The queue is full.
    detail = str(error) if isinstance(error, FleetError | TimeoutError) else f"{type(error).__name__}: {error}"
    if name == "storage" or isinstance(error, StorageError):
        return failed(name, detail, _STORAGE_FIX, "storage-down")
    if name == "redis":
        return failed(name, detail, "start Redis, or correct FLEET_REDIS_URL", "redis-down")
    return failed(
        name, detail, "mend what has failed above; if nothing has, see Redis's log, and try again", "redis-down"
    )


def _stopped(local: LocalFleet) -> Iterator[Finding]:
    """Check a stopped local fleet without starting it, which would resume its unfinished jobs."""
    if local.failure.exists():
        yield failed(
            "local fleet", local.why_stopped(), f"mend the cause, and run `fleet up`; its logs are in {local.folder}"
        )
    if not (shutil.which("redis-server") or shutil.which("valkey-server") or local.info):
        yield warning(
            "redis", "no server is on PATH", "install redis-server, 7.0 or newer; with conda, `fleet up` does"
        )
    else:
        yield unchecked("redis", _STOPPED)
