"""Indexes the state, so that no decision has to look through every job or node.

Nothing here is stored. A new leader builds the index again from the jobs and nodes, and must decide the same.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fleet.core.scheduler.fitting import Demand
from fleet.core.scheduler.node_groups import PoolNodes
from fleet.model import references, resources
from fleet.model.attempts import Rank
from fleet.model.errors import blaming
from fleet.model.jobs import Job
from fleet.model.pool_summary import PoolSummary
from fleet.model.resources import Resources
from fleet.model.state import State

K = TypeVar("K")

CLAIMING, HOLDING, WAITING = range(3)


@dataclass(eq=False)
class JobGroup:
    """Waiting jobs that the scheduler cannot tell apart, except by their order of arrival and their time limits."""

    demand: Demand
    priority: int
    project: str
    sweep: str
    stage: int
    """CLAIMING, HOLDING or WAITING. A job that has a claim or a hold is a group by itself."""
    jobs: list[tuple[int, str]] = field(default_factory=list)
    timed: list[tuple[float, int, str]] = field(default_factory=list)
    """The jobs that have a time limit, sorted by how much of it is left."""
    placeable: tuple[int, bool] = (-1, False)
    """A `PoolNodes.version`, and whether the nodes of that version could hold such a job."""
    lacking_reason: dict[str, None] = field(default_factory=dict)
    """The jobs whose records do not show `shared_reason` yet."""
    shared_reason: str = ""


@dataclass(eq=False)
class Pool:
    name: str
    nodes: PoolNodes
    job_groups: dict[tuple[Any, ...], JobGroup] = field(default_factory=dict)
    usage: dict[str, Resources] = field(default_factory=dict)
    """By project. It includes claimed resources, and leaves out those of attempts that are stopping."""
    sweep_usage: dict[tuple[str, str], Resources] = field(default_factory=dict)
    """By project and sweep. A project's other jobs count as one sweep, named ""."""
    preemptible: dict[tuple[int, str], dict[str, "JobEntry"]] = field(default_factory=dict)
    """Running jobs, by priority and project."""
    stopping: dict[str, "JobEntry"] = field(default_factory=dict)
    """Jobs that are stopping, whose resources will come free without any preemption."""
    ends: list[tuple[float, str]] = field(default_factory=list)
    """Running jobs that have time limits, sorted by deadline."""
    growable: dict[str, None] = field(default_factory=dict)
    """Elastic jobs that have just committed a checkpoint."""
    summary: PoolSummary | None = None
    """The last that was published."""


@dataclass(eq=False)
class JobEntry:
    job: Job
    demand: Demand
    signature: tuple[Any, ...] = ()
    """All that the index read from the job. The entry is rebuilt when this changes."""
    ranks: dict[str, list[Rank]] = field(default_factory=dict)
    """The ranks of the job's running gang, by node."""
    charge: Resources = field(default_factory=dict)
    """What the job adds to its project's usage."""
    undo: list[Callable[[], None]] = field(default_factory=list)
    """Calls that take the job out of every table that it is in."""


class Index:
    def __init__(self, state: State, now: float) -> None:
        self._state = state
        self.pools: dict[str, Pool] = {}
        self.entries: dict[str, JobEntry] = {}
        self.tokens: dict[str, dict[str, JobEntry]] = {}
        self.on_node: dict[str, dict[str, JobEntry]] = {}
        self.snapshots_on: dict[str, dict[str, JobEntry]] = {}
        """Jobs, by each node that has an order for their memory snapshots."""
        self.trials: dict[str, dict[str, JobEntry]] = {}
        self.children: dict[str, dict[str, JobEntry]] = {}
        self.dependents: dict[str, dict[str, JobEntry]] = {}
        self.by_root: dict[str, dict[str, JobEntry]] = {}
        self.needed: dict[str, dict[str, JobEntry]] = {}
        """Jobs, by the id of each checkpoint that they name."""
        self.driverless: dict[str, JobEntry] = {}
        self.closing: set[str] = set()
        """Nodes that jobs are to leave."""
        self.faulted: set[str] = set()
        self.worked: dict[str, set[str]] = {}
        """The nodes on which each program has lately worked. Losing this only delays a quarantine."""
        self._pool_of: dict[str, Pool] = {}
        self._stale = dict.fromkeys(state.nodes)
        for job in state.jobs.values():
            with blaming(job.id):
                self.sync(job, now)
        self.refresh()

    def pool(self, name: str) -> Pool:
        return self.pools.get(name) or self.pools.setdefault(name, Pool(name, PoolNodes(self._state.nodes)))

    def owners(self, checkpoint: str | None) -> list[Job]:
        """The jobs whose checkpoint folder holds this path."""
        return [entry.job for entry in self.by_root.get((checkpoint or "").rsplit("/", 3)[0], {}).values()]

    def features(self, job: Job) -> frozenset[str]:
        """What the job needs of a node. Its spec's part is worked out only once, since that serialises its params."""
        return self.entries[job.id].demand.features.union(job.features)

    def node_changed(self, name: str) -> None:
        self._stale[name] = None

    def refresh(self) -> None:
        stale, self._stale = self._stale, {}
        for name in stale:
            node, before = self._state.nodes.get(name), self._pool_of.pop(name, None)
            pool = self.pool(node.info.pool) if node else None
            if before and before is not pool:
                before.nodes.update(name, None)
            if node and pool:
                pool.nodes.update(name, node if node.open else None)
                self._pool_of[name] = pool
            leaving = node and (node.info.leaving or node.closure)
            (self.closing.add if leaving else self.closing.discard)(name)
            (self.faulted.add if node and (node.faults or node.trouble) else self.faulted.discard)(name)

    def sync(self, job: Job, now: float) -> None:
        """Update the job's entry after a change to the job."""
        entry, spec, attempt = self.entries.get(job.id), job.wanted, job.attempt
        wants = not (job.outcome or spec.sweep or job.halted or job.held_back or job.unchecked)
        waiting = wants and (job.claim is not None or (attempt is None and job.not_before <= now))
        signature = (
            *(spec, waiting, job.claim, job.holding_since, len(job.awaiting), job.finished_at, job.lacks_driver),
            *(attempt and attempt.token, attempt and attempt.order.stop, job.driver and job.driver.token),
            attempt and attempt.generation,
            *(tuple(job.needs), tuple(job.features), job.snapshots and tuple(job.snapshots.ordered)),
        )
        if entry and entry.signature == signature:
            return
        for undo in entry.undo if entry else ():
            undo()
        if job.finished_at is not None:
            self.entries.pop(job.id, None)
            return
        unchanged = entry and entry.signature[0] is spec and entry.demand.features.issuperset(job.features)
        demand = entry.demand if entry and unchanged else Demand(spec, job.features)
        entry = self.entries[job.id] = JobEntry(job, demand, signature)
        self._link(entry)
        if waiting:
            self._queue(entry)

    def _link(self, entry: JobEntry) -> None:
        job, spec, attempt = entry.job, entry.job.wanted, entry.job.attempt
        pool = self.pool(spec.pool)
        _add_under_keys(entry, self.by_root, [job.root])
        _add_under_keys(entry, self.needed, sorted(needed_by(job)))
        _add_under_keys(entry, self.trials, [spec.trial.sweep] if spec.trial else [])
        _add_under_keys(entry, self.children, [job.parent.job_id] if job.parent else [])
        _add_under_keys(entry, self.dependents, job.awaiting)
        _add_under_keys(entry, self.tokens, [live.token for live in job.live])
        _add_under_keys(entry, self.on_node, [rank.node for live in job.live for rank in live.ranks])
        _add_under_keys(entry, self.snapshots_on, list(job.snapshots.ordered) if job.snapshots else [])
        if job.lacks_driver:
            _add(entry, self.driverless)
        if attempt:
            for rank in attempt.ranks:
                entry.ranks.setdefault(rank.node, []).append(rank)
            if spec.preemptible and (job.claim or not attempt.order.stop):
                _add_under_keys(entry, pool.preemptible, [(spec.priority, spec.project)])
            if not attempt.order.stop:
                entry.charge = entry.demand.total_for(len(attempt.trainers))
                if job.deadline:
                    _add_sorted(entry, pool.ends, (job.deadline, job.id))
            elif not job.claim:
                _add(entry, pool.stopping)
        if job.claim:
            entry.charge = entry.demand.total_for(len(attempt.trainers)) if attempt else entry.demand.total
        if entry.charge:
            _charge(entry, pool.usage, spec.project)
            _charge(entry, pool.sweep_usage, (spec.project, _sweep_of(job)))

    def _queue(self, entry: JobEntry) -> None:
        job, spec = entry.job, entry.job.wanted
        stage = CLAIMING if job.claim else WAITING if job.holding_since is None else HOLDING
        groups, terms = self.pool(spec.pool).job_groups, (spec.priority, spec.project, _sweep_of(job), stage)
        key = entry.demand.shape, *terms, job.id if stage < WAITING else job.gives_up
        group = groups.get(key) or groups.setdefault(key, JobGroup(entry.demand, *terms))
        _add_sorted(entry, group.jobs, (job.sequence, job.id))
        if spec.time_limit_s:
            _add_sorted(entry, group.timed, (spec.time_limit_s - job.ran_s, job.sequence, job.id))
        group.lacking_reason[job.id] = None

        def leave() -> None:
            group.lacking_reason.pop(job.id, None)
            if not group.jobs:
                del groups[key]

        entry.undo.append(leave)


def of(state: State) -> Index:
    """The state's index, which `decide` builds before it handles any event."""
    index: Index = state.index
    return index


def needed_by(job: Job) -> set[str]:
    """The ids of the checkpoints that must be kept until the job has finished."""
    return {*job.needs, *references.in_spec(job.wanted)}


def _sweep_of(job: Job) -> str:
    return job.wanted.trial.sweep if job.wanted.trial else ""


def _add(entry: JobEntry, entries: dict[str, JobEntry]) -> None:
    entries[entry.job.id] = entry
    entry.undo.append(lambda: entries.__delitem__(entry.job.id))


def _add_under_keys(entry: JobEntry, table: dict[K, dict[str, JobEntry]], given: list[K]) -> None:
    def undo() -> None:
        for key in keys:
            del table[key][entry.job.id]
            if not table[key]:
                del table[key]

    if keys := dict.fromkeys(given):
        for key in keys:
            table.setdefault(key, {})[entry.job.id] = entry
        entry.undo.append(undo)


def _add_sorted(entry: JobEntry, ordered: list[Any], item: tuple[Any, ...]) -> None:
    bisect.insort(ordered, item)
    entry.undo.append(lambda: ordered.__delitem__(bisect.bisect_left(ordered, item)))


def _charge(entry: JobEntry, accounts: dict[K, Resources], key: K) -> None:
    def change(times: int) -> None:
        accounts[key] = resources.add(accounts.get(key, {}), entry.charge, times)
        if not accounts[key]:
            del accounts[key]

    change(+1)
    entry.undo.append(lambda: change(-1))
