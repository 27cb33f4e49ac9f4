"""Decides which of a pool's machines to start and to stop. It does no I/O: the time and new names come in as values.

A machine is stopped in two steps, because the coordinator may place a job on it at any moment. First it is
**cordoned**, by a drain that moves no job. It is stopped only once the coordinator has recorded that, and it is still
empty. If a job got there first, it is opened again.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal

from fleet.capacity import demand
from fleet.capacity.config import PoolConfig
from fleet.model import resources
from fleet.model.nodes import Closure, Node, NodeInfo
from fleet.model.pool_capacity import PoolCapacity
from fleet.model.state import State

CORDON = "the autoscaler is stopping it"
"""The reason of the autoscaler's own drains."""

START_S = 300.0
"""The longest that a provider may take to answer a request."""

AT_ONCE = 32
"""The most machines that one decision starts. They are requested in parallel, so all are answered within `START_S`."""


@dataclass(frozen=True)
class Stuck:
    """A machine that waits in the provider's own queue, and will never leave it."""

    why: str


Listing = Mapping[str, Literal["pending", "running"] | Stuck]
"""A provider's machines, by name. A pending one waits in the provider's own queue."""

_APPEAR_S = 120.0
"""How long a provider's list may lack a machine that it has started."""
_RETURN_S = 30.0
"""A node that is no longer listed is expected back for this long, as after a restart of its worker or of Redis."""
_STUCK_S = 60.0
"""A provider's first word on a request may be provisional."""
_REPEAT_S = 30.0
_LESSON_S = 3600.0
_UNFIT_SHOWN = 1000
_NEW = "+"
"""With a number, this stands for a machine that could be started. No node has such a name."""


@dataclass(slots=True, frozen=True)
class MachineRecord:
    """What is stored about a machine. It is stored before the provider is asked to start or stop that machine."""

    name: str
    requested_at: float
    phase: Literal["requested", "started", "joined", "stopping"] = "requested"
    version: int = 1


@dataclass(frozen=True)
class FleetView:
    state: State
    """The pool's jobs, and all of the fleet's nodes and projects."""
    busy: frozenset[str]
    """The nodes that have ranks, a driver, uploads or memory snapshots. This is read after the closures."""
    closures: Mapping[str, Closure]
    """Those of the pool's machines, including any that are not nodes now."""
    now: float


@dataclass
class Actions:
    """What to do, in the order of these fields."""

    store: list[MachineRecord] = field(default_factory=list)
    uncordon: list[str] = field(default_factory=list)
    cordon: dict[str, str] = field(default_factory=dict)
    """With the reason for each."""
    start: list[str] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)
    forget: list[str] = field(default_factory=list)
    """Machines that have gone. Their nodes and their records are removed."""


@dataclass
class _Machine:
    record: MachineRecord
    is_seen: bool = False
    """The provider or the fleet has shown it, so its absence means that it has gone."""
    appears_by: float = 0.0
    unusable_since: float | None = None
    spare_since: float | None = None
    has_failed: bool = False
    was_leaving: bool = False
    last_request: tuple[str, float] = ("", 0.0)


class Scaler:
    def __init__(self, pool: str, config: PoolConfig, records: list[MachineRecord]) -> None:
        self._pool, self._config, self._declared = pool, config, config.node.info(pool)
        self._machines = {
            record.name: _Machine(record, record.phase in ("joined", "stopping"), _appears_by(record))
            for record in sorted(records, key=lambda record: (record.requested_at, record.name))
        }
        self._learned = self._declared, 0.0
        """What the last node to join really offered, and until when that is believed."""
        self._missing: dict[str, tuple[list[str], float]] = {}
        """The paths that each node has found missing as it tried jobs, and until when that holds for new nodes."""
        self._refusals = self._failed_joins = 0
        self._failed_at = self._retry_at = 0.0
        self._short_since: float | None = None
        """Since when the pool has been unable to get the nodes that it needs."""
        self.problem = ""
        self.capacity = PoolCapacity(self._declared, config.max_nodes)
        """As of the last decision."""
        self.spare: list[str] = []
        """The machines that no job needed at the last decision."""
        self.postponed = 0
        """How many more it would have started, but for the limits on starting."""

    @property
    def names(self) -> list[str]:
        return list(self._machines)

    def is_settled(self, view: FleetView) -> bool:
        """Whether every machine is a node in touch with the fleet, so that the provider's list has little to add.

        That is not known after a request has failed, since it may have left a machine behind.
        """
        are_ready = all(_is_ready(view, name) and name not in view.closures for name in self._machines)
        return are_ready and not self.problem

    def lose_sight(self) -> None:
        """The fleet cannot be seen, or has no coordinator. That time must not count against any machine."""
        for machine in self._machines.values():
            machine.unusable_since = machine.spare_since = None

    def decide(self, view: FleetView, listed: Listing, new_names: Iterator[str]) -> Actions:
        actions, now = Actions(), view.now
        for name in listed:  # One with no record has appeared late, or its record has been lost.
            self._machines.setdefault(name, _Machine(MachineRecord(name, now, "started")))
        for machine in list(self._machines.values()):
            self._observe(machine, view, listed, actions)
        usable = [name for name in self._machines if self._is_usable(view, name)]
        usable.sort(key=lambda name: (name not in view.busy, name in view.closures, -self._spare_since(name, now)))
        joined = set(usable)
        coming = [name for name in self._machines if name not in joined and self._is_coming(view, name)]
        coming.sort(key=lambda name: listed.get(name) != "running")
        kept = dict.fromkeys([*usable, *coming][: self._config.max_nodes])
        template = self._template(now)
        spares = self._spares(view, kept, template)
        need = demand.estimate(self._in_use(view, kept), self._pool, spares, now)
        needed = need.spares | view.busy.intersection(kept)
        needed.update([name for name in spares if name not in needed][: max(0, self._config.min_nodes - len(needed))])
        self.spare = [name for name in kept if name not in needed]
        for name, machine in self._machines.items():
            if name in kept:
                self._keep_or_retire(machine, view, actions, is_needed=name in needed)
            elif why := self._why_retired(machine, view, is_surplus=name in joined or name in coming):
                self._retire(machine, view, actions, why)
        wanted = sum(name.startswith(_NEW) for name in needed)
        self._start(wanted, now, new_names, actions, any_coming=bool(coming))
        self.postponed = wanted - len(actions.start)
        unfit = (each for each in need.unplaceable if not demand.fits_on(each.demand, template, self._config.max_nodes))
        self.capacity = PoolCapacity(
            template,
            self._config.max_nodes,
            nodes=len(self._machines),
            starting=len(coming) + len(actions.start),
            awaited=[job_id for job_id, names in need.users.items() if not names <= joined],
            unfit=list(islice((job_id for group in unfit for _, job_id in group.jobs), _UNFIT_SHOWN)),
            blocked=need.blocked,
            problem=self.problem or self._why_full(kept),
            retry_at=self._retry_at,
        )
        return actions

    def record_starts(self, started: list[str], refused: list[str], problem: str, now: float) -> list[MachineRecord]:
        """Take the provider's answers, and return the records to store.

        A machine that is in neither list may exist, and so is counted until it has had time to appear.
        """
        actions = Actions()
        for machine in map(self._machines.__getitem__, started):
            machine.appears_by = now + _APPEAR_S
            _advance(machine, "started", actions)
        for name in refused:
            del self._machines[name]
        self._refusals = self._refusals + 1 if problem else 0
        if problem:
            self._back_off(f"the provider has not started every node: {problem}", now, 10, 600, self._refusals)
        elif not self._failed_joins:
            self.problem = ""
        return actions.store

    def _template(self, now: float) -> NodeInfo:
        """What a new node is expected to offer."""
        self._missing = {name: each for name, each in self._missing.items() if now < each[1] or name in self._machines}
        paths = {path for found, until in self._missing.values() if now < until for path in found}
        return replace(self._learned[0] if now < self._learned[1] else self._declared, missing_paths=sorted(paths))

    def _why_full(self, kept: Collection[str]) -> str:
        leaving = next((name for name in self._machines if name not in kept), None)
        if leaving and self.postponed and len(self._machines) >= self._config.max_nodes:
            return f"the pool is at max_nodes until {leaving} has been stopped, and the provider no longer lists it"
        return ""

    def _observe(self, machine: _Machine, view: FleetView, listed: Listing, actions: Actions) -> None:
        name, phase, now = machine.record.name, machine.record.phase, view.now
        is_ready, is_new = _is_ready(view, name), phase in ("requested", "started")
        if is_ready or name in listed:
            machine.is_seen = True
        elif machine.is_seen or phase == "stopping":
            if is_new:
                self._fail_join(machine, f"{name} ended before it had joined", now)
            del self._machines[name]
            actions.forget.append(name)
            return
        elif now >= machine.appears_by:  # It is stopped before it is forgotten, in case the list is at fault.
            self._fail_join(machine, f"{name} has not joined, and the provider has never listed it", now)
        if phase == "stopping" and is_ready and name not in view.closures:
            _advance(machine, "joined", actions)  # Its cordon has been lifted, so it is no longer safe to stop.
        if is_ready:
            machine.was_leaving = view.state.nodes[name].info.leaving
        if self._is_usable(view, name):
            machine.unusable_since, machine.has_failed = None, False
            if (paths := view.state.nodes[name].info.missing_paths) != self._missing.get(name, ([], 0))[0]:
                self._missing[name] = list(paths), now + _LESSON_S
            if is_new:
                _advance(machine, "joined", actions)
                self._failed_joins, self.problem = 0, self.problem if self._refusals else ""
                self._learned = _lesser(self._declared, view.state.nodes[name].info), now + _LESSON_S
        elif listed.get(name) == "pending" and not is_ready:
            machine.unusable_since = None
        elif machine.unusable_since is None:
            machine.unusable_since = now
        elif is_new and isinstance(stuck := listed.get(name), Stuck):
            if now - machine.unusable_since >= min(_STUCK_S, self._config.join_timeout):
                self._fail_join(machine, f"{name} cannot start: {stuck.why}", now)
        elif is_new and machine.is_seen and now - machine.unusable_since >= self._config.join_timeout:
            self._fail_join(machine, f"{name} has not joined within {self._config.join_timeout:g} s", now)

    def _fail_join(self, machine: _Machine, problem: str, now: float) -> None:
        """Machines that were requested together, and so fail together, count as one failure."""
        if not machine.has_failed and machine.record.requested_at >= self._failed_at:
            self._failed_joins, self._failed_at = self._failed_joins + 1, now
            self._back_off(problem, now, 10, 3600, self._failed_joins)
        machine.has_failed = True

    def _back_off(self, problem: str, now: float, first_s: float, longest_s: float, failures: int) -> None:
        self.problem, self._short_since = problem, now if self._short_since is None else self._short_since
        self._retry_at = max(self._retry_at, now + min(longest_s, first_s * 2 ** min(failures - 1, 20)))

    def _is_usable(self, view: FleetView, name: str) -> bool:
        node = view.state.nodes.get(name)
        is_stopping = self._machines[name].record.phase == "stopping"
        return node is not None and _uncordoned(node).open and node.info.pool == self._pool and not is_stopping

    def _is_coming(self, view: FleetView, name: str) -> bool:
        machine = self._machines[name]
        if machine.record.phase != "joined":
            return machine.record.phase != "stopping" and not machine.has_failed
        has_vanished = name not in view.state.nodes and not machine.was_leaving
        return has_vanished and _unusable_s(machine, view.now) < min(_RETURN_S, self._config.lost_timeout)

    def _spare_since(self, name: str, now: float) -> float:
        since = self._machines[name].spare_since
        return now if since is None else since

    def _spares(self, view: FleetView, kept: Collection[str], template: NodeInfo) -> demand.Spares:
        spares = {
            name: view.state.nodes[name].info if self._is_usable(view, name) else template
            for name in kept
            if name not in view.busy
        }
        # A closed node that still works keeps its place. One that is about to be stopped will make room.
        room = self._config.max_nodes - len({*kept, *view.busy.intersection(self._machines)})
        short_s = 0 if self._short_since is None else view.now - self._short_since
        if view.now < self._retry_at and short_s > self._config.join_timeout:
            room = 0  # Part of a gang is not kept for ever, while the provider lacks the rest.
        return spares | {f"{_NEW}{number}": template for number in range(room)}

    def _in_use(self, view: FleetView, kept: Collection[str]) -> State:
        """The fleet without its spares, and without the pool's machines that are to take no more work."""
        working, ours = view.busy.intersection(kept), self._machines
        nodes = {name: node for name, node in view.state.nodes.items() if name not in ours}
        nodes |= {name: _uncordoned(view.state.nodes[name]) for name in working if name in view.state.nodes}
        return State(view.state.jobs, nodes, projects=view.state.projects)

    def _keep_or_retire(self, machine: _Machine, view: FleetView, actions: Actions, *, is_needed: bool) -> None:
        name, now = machine.record.name, view.now
        is_cordoned = name in view.closures and view.closures[name].reason == CORDON
        machine.spare_since = None if is_needed else self._spare_since(name, now)
        if is_needed:
            if is_cordoned and _is_due(machine, "uncordon", now):
                actions.uncordon.append(name)
        elif is_cordoned or now - self._spare_since(name, now) >= self._config.idle_timeout:
            self._retire(machine, view, actions, "no job needs it")

    def _why_retired(self, machine: _Machine, view: FleetView, *, is_surplus: bool) -> str:
        if is_surplus:
            return "the pool has more nodes than max_nodes"
        if machine.has_failed:
            return "it has not joined"
        if machine.record.phase == "stopping" or _unusable_s(machine, view.now) >= self._config.lost_timeout:
            return "it can take no work"
        return ""

    def _retire(self, machine: _Machine, view: FleetView, actions: Actions, why: str) -> None:
        name, has_had_time = machine.record.name, machine.is_seen or view.now >= machine.appears_by
        if name not in view.closures:
            if _is_due(machine, "cordon", view.now):
                actions.cordon[name] = why
        elif name not in view.busy and has_had_time and _is_due(machine, "stop", view.now):
            _advance(machine, "stopping", actions)
            actions.stop.append(name)

    def _start(self, wanted: int, now: float, new_names: Iterator[str], actions: Actions, *, any_coming: bool) -> None:
        if now < self._retry_at:
            return
        if not (wanted or any_coming):
            self._refusals, self._short_since, self.problem = 0, None, ""
        for name in islice(new_names, max(0, min(wanted, self._config.max_nodes - len(self._machines), AT_ONCE))):
            record = MachineRecord(name, now)
            self._machines[name] = _Machine(record, appears_by=_appears_by(record))
            actions.store.append(record)
            actions.start.append(name)


def _appears_by(record: MachineRecord) -> float:
    return record.requested_at + START_S + _APPEAR_S


def _advance(machine: _Machine, phase: Literal["started", "joined", "stopping"], actions: Actions) -> None:
    if machine.record.phase != phase:
        machine.record = replace(machine.record, phase=phase)
        actions.store.append(machine.record)


def _is_due(machine: _Machine, request: str, now: float) -> bool:
    """Whether to make this request now. One that has had no effect is repeated."""
    last, made_at = machine.last_request
    if last == request and now - made_at < _REPEAT_S:
        return False
    machine.last_request = request, now
    return True


def _unusable_s(machine: _Machine, now: float) -> float:
    return 0.0 if machine.unusable_since is None else now - machine.unusable_since


def _is_ready(view: FleetView, name: str) -> bool:
    return name in view.state.nodes and view.state.nodes[name].state == "ready"


def _uncordoned(node: Node) -> Node:
    return replace(node, closure=None) if node.closure and node.closure.reason == CORDON else node


def _lesser(declared: NodeInfo, real: NodeInfo) -> NodeInfo:
    """What a node has of what was declared. Otherwise nodes would be started again and again for a job in vain."""
    amounts = {name: min(amount, real.resources.get(name, 0)) for name, amount in declared.resources.items()}
    return replace(
        declared,
        resources=resources.add({}, amounts),
        gpus=declared.gpus[: len(real.gpus)],
        labels=dict(declared.labels.items() & real.labels.items()),
        features=[name for name in declared.features if name in real.features],
        lacks=sorted({*declared.lacks, *real.lacks}),
        mount_roots=real.mount_roots if declared.mount_roots else {},
    )
