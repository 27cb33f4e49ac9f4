"""The state, arranged so that no decision has to look through every job or node.

Nothing here is stored. A new leader makes it again from the jobs and nodes, and must come to the same decisions.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fleet.core.scheduler.fitting import Need
from fleet.core.scheduler.node_groups import Floor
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
class Lane:
    """Waiting jobs that the scheduler cannot tell apart, except by their order of arrival and their time limits."""

    need: Need
    priority: int
    project: str
    sweep: str
    stage: int
    """A job that is claiming or holding room has a lane to itself."""
    jobs: list[tuple[int, str]] = field(default_factory=list)
    timed: list[tuple[float, int, str]] = field(default_factory=list)
    """Those with a time limit, by how much of it is left."""
    placeable: tuple[int, bool] = (-1, False)
    """For which version of the floor that was worked out, and the answer."""
    untold: dict[str, None] = field(default_factory=dict)
    """Those that have yet to be given `told` as their reason."""
    told: str = ""


@dataclass(eq=False)
class Pool:
    name: str
    floor: Floor
    lanes: dict[tuple[Any, ...], Lane] = field(default_factory=dict)
    usage: dict[str, Resources] = field(default_factory=dict)
    """By project. It counts what has been claimed, and not what is being given up."""
    sweep_usage: dict[tuple[str, str], Resources] = field(default_factory=dict)
    """By project and sweep. A project's other jobs count as one sweep, named ""."""
    preemptible: dict[tuple[int, str], dict[str, "Entry"]] = field(default_factory=dict)
    """Running jobs, by priority and project."""
    stopping: dict[str, "Entry"] = field(default_factory=dict)
    """Those whose room is about to come free in any case."""
    ends: list[tuple[float, str]] = field(default_factory=list)
    """Running jobs with time limits, by when those fall."""
    growable: dict[str, None] = field(default_factory=dict)
    """Elastic jobs that have just committed a checkpoint."""
    summary: PoolSummary | None = None
    """The last that was published."""


@dataclass(eq=False)
class Entry:
    job: Job
    need: Need
    signature: tuple[Any, ...] = ()
    ranks: dict[str, list[Rank]] = field(default_factory=dict)
    """Its live gang's, by node."""
    charge: Resources = field(default_factory=dict)
    undo: list[Callable[[], None]] = field(default_factory=list)


class Index:
    def __init__(self, state: State, now: float) -> None:
        self._state = state
        self.pools: dict[str, Pool] = {}
        self.entries: dict[str, Entry] = {}
        self.tokens: dict[str, dict[str, Entry]] = {}
        self.on_node: dict[str, dict[str, Entry]] = {}
        self.trials: dict[str, dict[str, Entry]] = {}
        self.dependents: dict[str, dict[str, Entry]] = {}
        self.by_root: dict[str, dict[str, Entry]] = {}
        self.needed: dict[str, dict[str, Entry]] = {}
        """Jobs, by the id of each checkpoint that they name."""
        self.driverless: dict[str, Entry] = {}
        self.closing: set[str] = set()
        """Nodes that jobs are to leave."""
        self.faulted: set[str] = set()
        self.worked: dict[str, set[str]] = {}
        """Programs that have lately worked, and where. Losing it only delays a quarantine."""
        self._pool_of: dict[str, Pool] = {}
        self._stale = dict.fromkeys(state.nodes)
        for job in state.jobs.values():
            with blaming(job.id):
                self.sync(job, now)
        self.refresh()

    def pool(self, name: str) -> Pool:
        return self.pools.get(name) or self.pools.setdefault(name, Pool(name, Floor(self._state.nodes)))

    def owners(self, checkpoint: str | None) -> list[Job]:
        """The jobs in whose root that path is."""
        return [entry.job for entry in self.by_root.get((checkpoint or "").rsplit("/", 3)[0], {}).values()]

    def node_changed(self, name: str) -> None:
        self._stale[name] = None

    def refresh(self) -> None:
        stale, self._stale = self._stale, {}
        for name in stale:
            node, before = self._state.nodes.get(name), self._pool_of.pop(name, None)
            pool = self.pool(node.info.pool) if node else None
            if before and before is not pool:
                before.floor.update(name, None)
            if node and pool:
                pool.floor.update(name, node if node.open else None)
                self._pool_of[name] = pool
            leaving = node and (node.info.leaving or node.closure)
            (self.closing.add if leaving else self.closing.discard)(name)
            (self.faulted.add if node and (node.faults or node.trouble) else self.faulted.discard)(name)

    def sync(self, job: Job, now: float) -> None:
        """Bring one job's entry into line with it."""
        entry, spec, attempt = self.entries.get(job.id), job.wanted, job.attempt
        wants = not (job.outcome or spec.sweep or job.halted or job.awaiting or job.unchecked)
        waiting = wants and (job.claim is not None or (attempt is None and job.not_before <= now))
        signature = (
            *(spec, waiting, job.claim, job.holding_since, len(job.awaiting), job.finished_at, job.lacks_driver),
            *(attempt and attempt.token, attempt and attempt.order.stop, job.driver and job.driver.token),
            *(tuple(job.needs), tuple(job.features)),
        )
        if entry and entry.signature == signature:
            return
        for undo in entry.undo if entry else ():
            undo()
        if job.finished_at is not None:
            self.entries.pop(job.id, None)
            return
        unchanged = entry and entry.signature[0] is spec and entry.need.features.issuperset(job.features)
        need = entry.need if entry and unchanged else Need(spec, job.features)
        entry = self.entries[job.id] = Entry(job, need, signature)
        self._link(entry)
        if waiting:
            self._queue(entry)

    def _link(self, entry: Entry) -> None:
        job, spec, attempt = entry.job, entry.job.wanted, entry.job.attempt
        pool = self.pool(spec.pool)
        _file(entry, self.by_root, [job.root])
        _file(entry, self.needed, sorted(needed_by(job)))
        _file(entry, self.trials, [spec.trial.sweep] if spec.trial else [])
        _file(entry, self.dependents, job.awaiting)
        _file(entry, self.tokens, [live.token for live in job.live])
        _file(entry, self.on_node, [rank.node for live in job.live for rank in live.ranks])
        if job.lacks_driver:
            _list(entry, self.driverless)
        if attempt:
            for rank in attempt.ranks:
                entry.ranks.setdefault(rank.node, []).append(rank)
            if spec.preemptible and (job.claim or not attempt.order.stop):
                _file(entry, pool.preemptible, [(spec.priority, spec.project)])
            if not attempt.order.stop:
                entry.charge = entry.need.total_for(len(attempt.trainers))
                if job.deadline:
                    _insert(entry, pool.ends, (job.deadline, job.id))
            elif not job.claim:
                _list(entry, pool.stopping)
        if job.claim:
            entry.charge = entry.need.total_for(len(attempt.trainers)) if attempt else entry.need.total
        if entry.charge:
            _charge(entry, pool.usage, spec.project)
            _charge(entry, pool.sweep_usage, (spec.project, _sweep_of(job)))

    def _queue(self, entry: Entry) -> None:
        job, spec = entry.job, entry.job.wanted
        stage = CLAIMING if job.claim else WAITING if job.holding_since is None else HOLDING
        lanes, terms = self.pool(spec.pool).lanes, (spec.priority, spec.project, _sweep_of(job), stage)
        key = entry.need.shape, *terms, job.id if stage < WAITING else job.gives_up
        lane = lanes.get(key) or lanes.setdefault(key, Lane(entry.need, *terms))
        _insert(entry, lane.jobs, (job.sequence, job.id))
        if spec.time_limit_s:
            _insert(entry, lane.timed, (spec.time_limit_s - job.ran_s, job.sequence, job.id))
        lane.untold[job.id] = None

        def leave() -> None:
            lane.untold.pop(job.id, None)
            if not lane.jobs:
                del lanes[key]

        entry.undo.append(leave)


def of(state: State) -> Index:
    """`decide` has made it."""
    index: Index = state.index
    return index


def needed_by(job: Job) -> set[str]:
    """The ids of the checkpoints that must be kept until it has finished."""
    return {*job.needs, *references.in_spec(job.wanted)}


def _sweep_of(job: Job) -> str:
    return job.wanted.trial.sweep if job.wanted.trial else ""


def _list(entry: Entry, entries: dict[str, Entry]) -> None:
    entries[entry.job.id] = entry
    entry.undo.append(lambda: entries.__delitem__(entry.job.id))


def _file(entry: Entry, table: dict[K, dict[str, Entry]], given: list[K]) -> None:
    def undo() -> None:
        for key in keys:
            del table[key][entry.job.id]
            if not table[key]:
                del table[key]

    if keys := dict.fromkeys(given):
        for key in keys:
            table.setdefault(key, {})[entry.job.id] = entry
        entry.undo.append(undo)


def _insert(entry: Entry, ordered: list[Any], item: tuple[Any, ...]) -> None:
    bisect.insort(ordered, item)
    entry.undo.append(lambda: ordered.__delitem__(bisect.bisect_left(ordered, item)))


def _charge(entry: Entry, accounts: dict[K, Resources], key: K) -> None:
    def change(times: int) -> None:
        accounts[key] = resources.add(accounts.get(key, {}), entry.charge, times)
        if not accounts[key]:
            del accounts[key]

    change(+1)
    entry.undo.append(lambda: change(-1))
