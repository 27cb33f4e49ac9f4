"""Gauges of the leader's jobs and nodes.

The loop hands over only what each commit changed, and it is copied here under a lock. So a scrape never reads the
core's state, and never walks the queue.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from prometheus_client.core import Metric

from fleet.coordinator.metrics.counters import Counters, RecoverySample
from fleet.model import resources
from fleet.model.commands import Decision
from fleet.model.jobs import Job
from fleet.model.nodes import Node
from fleet.model.pool_summary import JobGroupSummary
from fleet.model.resources import Resources
from fleet.model.state import State
from fleet.system.endpoints import gauges

_NODE_STATES = ("ready", "unhealthy", "quarantined", "draining", "drained", "lost")


class _AttemptSample(NamedTuple):
    pool: str
    token: str
    safe_until: float
    """The time of the attempt's latest commit, or else of its start."""
    saves: bool
    stalled: bool
    recovery: RecoverySample


class _NodeSample(NamedTuple):
    pool: str
    state: str
    version: str | None
    offered: Resources
    reserved: Resources


class StateGauges:
    """Lasts for one term."""

    def __init__(self, state: State, counters: Counters, now: Callable[[], float]) -> None:
        self._counters, self._now, self._lock = counters, now, threading.Lock()
        self._labels: dict[str, tuple[str, str, str]] = {}
        self._jobs: Counter[tuple[str, str, str]] = Counter()
        self._waiting: dict[str, dict[str, float]] = defaultdict(dict)
        self._running: dict[str, _AttemptSample] = {}
        self._nodes: dict[str, _NodeSample] = {}
        self._job_groups: dict[str, list[JobGroupSummary]] = {}
        self._update(state.nodes.values(), state.jobs.values())

    def record(self, decision: Decision) -> None:
        """Called by the loop, after the commit."""
        for job in decision.jobs.values():
            if before := self._running.get(job.id):
                attempt = next(attempt for attempt in reversed(job.attempts) if attempt.token == before.token)
                self._counters.count_reserved_time(job, attempt, before.safe_until)
                if attempt.recovery:
                    self._counters.count_recovery(attempt.recovery, before.recovery)
        with self._lock:
            self._update(decision.nodes.values(), decision.jobs.values())
            self._job_groups |= {pool: summary.lanes for pool, summary in decision.pool_summaries.items()}

    def versions(self) -> list[str]:
        """The Fleet version of each running worker."""
        with self._lock:
            return [node.version for node in self._nodes.values() if node.version]

    def metrics(self) -> Iterable[Metric]:
        with self._lock:
            now, jobs, job_groups = self._now(), dict(self._jobs), dict(self._job_groups)
            running, nodes = list(self._running.values()), list(self._nodes.values())
            pools = self._counters.pools.known()
            depths = {pool: len(self._waiting[pool]) for pool in pools}
            waits = {pool: max(0, now - min(self._waiting[pool].values(), default=now)) for pool in pools}
        yield gauges("fleet_jobs", "Unfinished jobs, sweeps and trials.", ["pool", "project", "state"], jobs)
        yield gauges("fleet_queue_jobs", "Jobs and trials that wait for room.", ["pool"], depths)
        yield gauges("fleet_queue_oldest_wait_seconds", "The longest that any of them has waited.", ["pool"], waits)
        yield from _attempt_metrics(running, pools, now)
        yield from self._node_metrics(nodes, pools)
        yield from self._demand_metrics(job_groups)

    def _update(self, nodes: Iterable[Node], jobs: Iterable[Job]) -> None:
        for node in nodes:
            self._update_node(node)
        for job in jobs:
            self._update_job(job)

    def _update_node(self, node: Node) -> None:
        info = node.info
        self._nodes.pop(info.name, None)
        if node.state != "left":
            offered = info.resources if node.open else node.used  # What is free on a closed node is on offer to nobody.
            for name in info.resources:
                self._counters.resources(name)
            version = (info.fleet or "unknown") if node.state == "ready" else None
            pool = self._counters.pools(info.pool)
            self._nodes[info.name] = _NodeSample(pool, _condition(node), version, dict(offered), dict(node.used))

    def _update_job(self, job: Job) -> None:
        if labels := self._labels.pop(job.id, None):
            self._jobs[labels] -= 1
            self._waiting[labels[0]].pop(job.id, None)
            self._running.pop(job.id, None)
        if job.finished_at is not None:
            return
        pool = self._counters.pools(job.wanted.pool)
        labels = self._labels[job.id] = pool, self._counters.projects(job.wanted.project), job.state
        self._jobs[labels] += 1
        if job.in_line:
            self._waiting[pool][job.id] = job.in_line_since or job.submitted_at
        if attempt := job.attempt:
            stalled = bool(attempt.stall and attempt.stall.verdict)
            safe_until = attempt.saved_at or attempt.started_at
            saves, recovery = bool(job.checkpoints), RecoverySample.of(attempt.recovery)
            self._running[job.id] = _AttemptSample(pool, attempt.token, safe_until, saves, stalled, recovery)

    def _node_metrics(self, nodes: list[_NodeSample], pools: list[str]) -> Iterable[Metric]:
        counts = {(pool, state): 0 for pool in pools for state in _NODE_STATES}
        offered: dict[tuple[str, str], float] = defaultdict(float)
        reserved: dict[tuple[str, str], float] = defaultdict(float)
        named = self._counters.resources.named()
        for node in nodes:
            counts[node.pool, node.state] += 1
            for name in named & node.offered.keys():
                offered[node.pool, name] += node.offered[name] / resources.UNIT
                reserved[node.pool, name] += node.reserved.get(name, 0) / resources.UNIT
        labels = ["pool", "resource"]
        yield gauges("fleet_nodes", "Nodes.", ["pool", "state"], counts)
        yield gauges("fleet_resources_offered", "What nodes offer, in CPUs, GPUs, bytes or units.", labels, offered)
        yield gauges("fleet_resources_reserved", "What ranks have reserved of that.", labels, reserved)

    def _demand_metrics(self, job_groups: dict[str, list[JobGroupSummary]]) -> Iterable[Metric]:
        statuses, named = ("blocked", "unplaceable"), self._counters.resources.named()
        jobs = {(pool, status): 0 for pool in self._counters.pools.known() for status in statuses}
        wanted: dict[tuple[str, str], float] = defaultdict(float)
        for name, waits in job_groups.items():
            for group in (group for group in waits if group.status in statuses):
                pool = self._counters.pools(name)
                jobs[pool, group.status] = jobs.get((pool, group.status), 0) + group.jobs
                for count, bundle in ((group.workers, group.bundle), *((1, each) for each in group.helpers)):
                    for resource in named & bundle.keys():
                        wanted[pool, resource] += group.jobs * count * bundle[resource]
        yield gauges("fleet_demand_jobs", "Jobs that wait only for want of nodes.", ["pool", "status"], jobs)
        yield gauges("fleet_demand_resources", "What those jobs need in all.", ["pool", "resource"], wanted)


def _attempt_metrics(running: list[_AttemptSample], pools: list[str], now: float) -> Iterable[Metric]:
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
    """The state that `fleet nodes` shows, except that a drained node is not lost when it is switched off."""
    info, closure = node.info, node.closure
    if closure and closure.kind == "drained":
        return "draining" if node.tasks else "drained"
    if node.state != "ready":
        return "lost"
    if info.leaving:
        return "draining"
    return "quarantined" if closure or info.ailment else "unhealthy" if info.problem else "ready"
