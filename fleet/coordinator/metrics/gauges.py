"""The leader's jobs and nodes, in numbers.

The loop hands over only what each commit changed, and it is copied here under a lock. So a scrape never reads the
core's state, and never walks the queue.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from prometheus_client.core import Metric

from fleet.coordinator.metrics.counters import Tally
from fleet.model import resources
from fleet.model.commands import Decision
from fleet.model.jobs import Job
from fleet.model.nodes import Node
from fleet.model.pool_summary import JobGroupSummary
from fleet.model.resources import Resources
from fleet.model.state import State
from fleet.system.endpoints import gauges

_NODE_STATES = ("ready", "unhealthy", "quarantined", "draining", "drained", "lost")


class _Running(NamedTuple):
    pool: str
    token: str
    safe_until: float
    """Its latest commit, or its start."""
    saves: bool
    stalled: bool


class _Host(NamedTuple):
    pool: str
    state: str
    version: str | None
    offered: Resources
    reserved: Resources


class Census:
    """Lasts for one term."""

    def __init__(self, state: State, tally: Tally, now: Callable[[], float]) -> None:
        self._tally, self._now, self._lock = tally, now, threading.Lock()
        self._kinds: dict[str, tuple[str, str, str]] = {}
        self._jobs: Counter[tuple[str, str, str]] = Counter()
        self._waiting: dict[str, dict[str, float]] = defaultdict(dict)
        self._running: dict[str, _Running] = {}
        self._hosts: dict[str, _Host] = {}
        self._lanes: dict[str, list[JobGroupSummary]] = {}
        self._enter(state.nodes.values(), state.jobs.values())

    def record(self, decision: Decision) -> None:
        """Called by the loop, after the commit."""
        for job in decision.jobs.values():
            if before := self._running.get(job.id):
                self._tally.settle(job, before.token, before.safe_until)
        with self._lock:
            self._enter(decision.nodes.values(), decision.jobs.values())
            self._lanes |= {pool: summary.lanes for pool, summary in decision.pool_summaries.items()}

    def versions(self) -> list[str]:
        """Of the workers that are running."""
        with self._lock:
            return [host.version for host in self._hosts.values() if host.version]

    def metrics(self) -> Iterable[Metric]:
        with self._lock:
            now, jobs, lanes = self._now(), dict(self._jobs), dict(self._lanes)
            running, hosts = list(self._running.values()), list(self._hosts.values())
            queues = {pool: (len(line), min(line.values(), default=now)) for pool, line in self._waiting.items()}
        pools = self._tally.pools.known()
        yield gauges("fleet_jobs", "Unfinished jobs, sweeps and trials.", ["pool", "project", "state"], jobs)
        depths = {pool: queues.get(pool, (0, now))[0] for pool in pools}
        waits = {pool: max(0, now - queues.get(pool, (0, now))[1]) for pool in pools}
        yield gauges("fleet_queue_jobs", "Jobs and trials that wait for room.", ["pool"], depths)
        yield gauges("fleet_queue_oldest_wait_seconds", "The longest that any of them has waited.", ["pool"], waits)
        yield from _of_attempts(running, pools, now)
        yield from self._of_nodes(hosts, pools)
        yield from self._of_demand(lanes)

    def _enter(self, nodes: Iterable[Node], jobs: Iterable[Job]) -> None:
        for node in nodes:
            self._enter_node(node)
        for job in jobs:
            self._enter_job(job)

    def _enter_node(self, node: Node) -> None:
        info = node.info
        self._hosts.pop(info.name, None)
        if node.state != "left":
            offered = info.resources if node.open else node.used  # What is free on a closed node is on offer to nobody.
            for name in info.resources:
                self._tally.resources(name)
            version = (info.fleet or "unknown") if node.state == "ready" else None
            pool = self._tally.pools(info.pool)
            self._hosts[info.name] = _Host(pool, _condition(node), version, dict(offered), dict(node.used))

    def _enter_job(self, job: Job) -> None:
        if kind := self._kinds.pop(job.id, None):
            self._jobs[kind] -= 1
            self._waiting[kind[0]].pop(job.id, None)
            self._running.pop(job.id, None)
        if job.finished_at is not None:
            return
        pool = self._tally.pools(job.wanted.pool)
        kind = self._kinds[job.id] = pool, self._tally.projects(job.wanted.project), job.state
        self._jobs[kind] += 1
        if job.in_line:
            self._waiting[pool][job.id] = job.in_line_since or job.submitted_at
        if attempt := job.attempt:
            stalled = bool(attempt.stall and attempt.stall.verdict)
            safe_until = attempt.saved_at or attempt.started_at
            self._running[job.id] = _Running(pool, attempt.token, safe_until, bool(job.checkpoints), stalled)

    def _of_nodes(self, hosts: list[_Host], pools: list[str]) -> Iterable[Metric]:
        counts = {(pool, state): 0 for pool in pools for state in _NODE_STATES}
        offered: dict[tuple[str, str], float] = defaultdict(float)
        reserved: dict[tuple[str, str], float] = defaultdict(float)
        named = self._tally.resources.named()
        for host in hosts:
            counts[host.pool, host.state] += 1
            for name in named & host.offered.keys():
                offered[host.pool, name] += host.offered[name] / resources.UNIT
                reserved[host.pool, name] += host.reserved.get(name, 0) / resources.UNIT
        labels = ["pool", "resource"]
        yield gauges("fleet_nodes", "Nodes.", ["pool", "state"], counts)
        yield gauges("fleet_resources_offered", "What nodes offer, in CPUs, GPUs, bytes or units.", labels, offered)
        yield gauges("fleet_resources_reserved", "What ranks have reserved of that.", labels, reserved)

    def _of_demand(self, lanes: dict[str, list[JobGroupSummary]]) -> Iterable[Metric]:
        statuses, named = ("blocked", "unplaceable"), self._tally.resources.named()
        jobs = {(pool, status): 0 for pool in self._tally.pools.known() for status in statuses}
        wanted: dict[tuple[str, str], float] = defaultdict(float)
        for name, waits in lanes.items():
            for lane in (lane for lane in waits if lane.status in statuses):
                pool = self._tally.pools(name)
                jobs[pool, lane.status] = jobs.get((pool, lane.status), 0) + lane.jobs
                for count, bundle in ((lane.workers, lane.bundle), *((1, each) for each in lane.helpers)):
                    for resource in named & bundle.keys():
                        wanted[pool, resource] += lane.jobs * count * bundle[resource]
        yield gauges("fleet_demand_jobs", "Jobs that wait only for want of nodes.", ["pool", "status"], jobs)
        yield gauges("fleet_demand_resources", "What those jobs need in all.", ["pool", "resource"], wanted)


def _of_attempts(running: list[_Running], pools: list[str], now: float) -> Iterable[Metric]:
    stalled = dict.fromkeys(pools, 0)
    ages = {(pool, saves): 0.0 for pool in pools for saves in ("true", "false")}
    for each in running:
        stalled[each.pool] += each.stalled
        key = each.pool, str(each.saves).lower()
        ages[key] = max(ages[key], now - each.safe_until)
    yield gauges("fleet_stalled_jobs", "Running jobs whose ranks have stopped making progress.", ["pool"], stalled)
    meaning = "The longest that a running attempt has gone since its latest commit, or its start."
    yield gauges("fleet_checkpoint_age_seconds", meaning, ["pool", "has_checkpoint"], ages)


def _condition(node: Node) -> str:
    """As `fleet nodes` has it, except that a drained node is not lost when it is switched off."""
    info, closure = node.info, node.closure
    if closure and closure.kind == "drained":
        return "draining" if node.tasks else "drained"
    if node.state != "ready":
        return "lost"
    if info.leaving:
        return "draining"
    return "quarantined" if closure or info.ailment else "unhealthy" if info.problem else "ready"
