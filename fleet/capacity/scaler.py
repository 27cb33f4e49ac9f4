"""Decides which of a pool's machines to start and to stop. It does no I/O: the time and new names come in as values.

A machine is stopped in two steps, because the coordinator may place a job on it at any moment. First it is
**cordoned**, by a drain that moves no job. It is stopped only once the coordinator has recorded that, and it is still
empty. If a job got there first, it is opened again.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from fleet.capacity import consolidation, demand
from fleet.capacity.config import ENDING, PoolConfig
from fleet.capacity.lessons import Lessons
from fleet.capacity.model import AT_ONCE, CORDON, START_S, Actions, Failure, FleetView, Listing, MachineRecord, Stuck
from fleet.model.nodes import Closure, Node, NodeInfo
from fleet.model.pool_capacity import PoolCapacity
from fleet.model.spec import DEFAULT
from fleet.model.state import State

_RETURN_S = 30.0
"""A node that is no longer listed is expected back for this long, as after a restart of its worker or of Redis."""
_STUCK_S = 60.0
"""A provider's first word on a request may be provisional."""
_REPEAT_S = 30.0
_UNFIT_SHOWN = 1000
_NEW = "+"
"""With a number, this stands for a machine that could be started. No node has such a name."""


@dataclass
class _Machine:
    record: MachineRecord
    is_seen: bool = False
    """The provider or the fleet has shown it, so its absence means that it has gone."""
    appears_by: float = 0.0
    unusable_since: float | None = None
    spare_since: float | None = None
    awaits_answer: bool = False
    is_doubtful: bool = False
    """The request for it has failed."""
    has_failed: bool = False
    was_leaving: bool = False
    last_request: tuple[str, float] = ("", 0.0)


class Scaler:
    def __init__(self, pool: str, config: PoolConfig, records: list[MachineRecord], lessons: Lessons) -> None:
        self._pool, self._config, self._lessons = pool, config, lessons
        self._machines = {
            record.name: _Machine(record, record.phase in ("joined", "stopping"), self._appears_by(record))
            for record in sorted(records, key=lambda record: (record.requested_at, record.name))
        }
        self._refusals = self._failed_joins = 0
        self._failed_at = self._retry_at = 0.0
        self._refused_at = -math.inf
        self._short_since: float | None = None
        """Since when the pool has been unable to get the nodes that it needs."""
        self._problem = self._why_not_stopped = ""
        self.capacity = PoolCapacity(config.node.info(pool), config.max_nodes)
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
        return are_ready and not self._problem

    def lose_sight(self) -> None:
        """The fleet cannot be seen, or has no coordinator. That time must not count against any machine."""
        for machine in self._machines.values():
            machine.unusable_since = machine.spare_since = None

    def decide(self, view: FleetView, listed: Listing, new_names: Iterator[str]) -> Actions:
        actions, now, self._why_not_stopped = Actions(), view.now, ""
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
        template = self._lessons.new_node(self._machines, now)
        spares = self._spares(view, kept, template)
        in_use = self._lessons.without_ruled_out(self._in_use(view, kept))
        need = demand.estimate(in_use, self._pool, spares, now)
        needed = need.spares | view.busy.intersection(kept)
        needed.update([name for name in spares if name not in needed][: max(0, self._config.min_nodes - len(needed))])
        self.spare = [name for name in kept if name not in needed]
        emptied = self._to_empty(view, in_use, need, len(needed))
        for name, machine in self._machines.items():
            if name in emptied:
                machine.spare_since = None
                if _is_due(machine, "empty", now):  # It is repeated, since it soon lapses.
                    actions.empty.append(name)
            elif name in kept:
                self._keep_or_retire(machine, view, actions, is_needed=name in needed)
            elif why := self._why_retired(machine, view, is_surplus=name in joined or name in coming):
                self._retire(machine, view, actions, why)
        wanted = sum(name.startswith(_NEW) for name in needed)
        self._start(wanted, now, new_names, actions, any_coming=bool(coming))
        self.postponed = wanted - len(actions.start)
        unfit = self._lessons.rule_out(need, template, self._config.max_nodes)
        self.capacity = PoolCapacity(
            template,
            self._config.max_nodes,
            nodes=len(self._machines),
            starting=len(coming) + len(actions.start),
            awaited=[job_id for job_id, names in need.users.items() if not names <= joined],
            unfit=unfit[:_UNFIT_SHOWN],
            lacked=self._lessons.lacked,
            blocked=need.blocked,
            problem=self._why_not_stopped or self._problem or self._why_full(kept),
            retry_at=self._retry_at,
        )
        return actions

    def record_answers(self, answers: Mapping[str, Failure | None], now: float) -> Actions:
        """Take the provider's answers to requests for machines. Those that were made together count as one failure."""
        actions, has_recovered = Actions(), False
        for name, failure in answers.items():
            machine = self._machines[name]
            machine.awaits_answer, machine.appears_by = False, now + self._config.appear_timeout
            is_news = machine.record.requested_at > self._refused_at
            if failure is None:
                if machine.record.phase == "requested":
                    _advance(machine, "started", actions)
                has_recovered |= is_news
                continue
            machine.is_doubtful = True
            if failure.is_certain and not machine.is_seen:
                del self._machines[name]
                actions.forget.append(name)
            if is_news:
                self._refusals, self._refused_at = self._refusals + 1, now
                self._back_off(f"the provider has not started every node: {failure.why}", now, 10, 600, self._refusals)
        if has_recovered and not (any(answers.values()) or self._unanswered):
            self._refusals, self._problem = 0, self._problem if self._failed_joins else ""
        return actions

    @property
    def _unanswered(self) -> int:
        return sum(machine.awaits_answer for machine in self._machines.values())

    def _to_empty(self, view: FleetView, in_use: State, need: demand.Need, needed: int) -> list[str]:
        """While jobs wait for room, none is to be made scarcer."""
        if not self._config.consolidate or need.spares or need.blocked or need.has_room_for_a_waiter:
            return []
        ours = [name for name in self._machines if name in in_use.nodes]
        begun = {name for name in ours if _is_emptying(view, name)}
        chosen = consolidation.nodes_to_empty(in_use, self._pool, ours, begun, view.now)
        return chosen[: max(0, needed - self._config.min_nodes)]

    def _appears_by(self, record: MachineRecord) -> float:
        return record.requested_at + START_S + self._config.appear_timeout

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
        elif machine.awaits_answer:  # The provider may be trying another place.
            machine.is_seen = False
        elif machine.is_seen or phase == "stopping":
            if is_new:
                self._fail_join(machine, f"{name} ended before it had joined", now)
            del self._machines[name]
            actions.forget.append(name)
            return
        elif now >= machine.appears_by:  # It is stopped before it is forgotten, in case the list is at fault.
            machine.has_failed |= machine.is_doubtful  # That failure has been counted.
            self._fail_join(machine, f"{name} has not joined, and the provider has never listed it", now)
        if phase == "stopping" and is_ready and name not in view.closures:
            _advance(machine, "joined", actions)  # Its cordon has been lifted, so it is no longer safe to stop.
        if is_ready:
            machine.was_leaving = view.state.nodes[name].info.leaving
        if self._is_usable(view, name):
            machine.unusable_since, machine.has_failed = None, False
            self._lessons.note_paths(view.state.nodes[name].info, now)
            if is_new:
                _advance(machine, "joined", actions)
                self._failed_joins, self._problem = 0, self._problem if self._refusals else ""
                self._lessons.note_join(view.state.nodes[name].info, now)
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
        self._problem, self._short_since = problem, now if self._short_since is None else self._short_since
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
        is_cordoned = _is_cordon(view.closures.get(name))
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
        name = machine.record.name
        has_had_time = not machine.awaits_answer and (machine.is_seen or view.now >= machine.appears_by)
        if name not in view.closures:
            if _is_due(machine, "cordon", view.now):
                actions.cordon[name] = why
        elif alias := self._possible_alias(machine, view):
            self._why_not_stopped = (
                f"{name} has not joined, and is not stopped while the node {alias} has work, since that may be the "
                'same machine under another name. If it is, have the start command give all of "$@" to `fleet worker`; '
                "if it is not, delete the machine"
            )
        elif name not in view.busy and has_had_time and _is_due(machine, "stop", view.now):
            _advance(machine, "stopping", actions)
            actions.stop.append(name)

    def _possible_alias(self, machine: _Machine, view: FleetView) -> str | None:
        """The operator's own command may have dropped the worker's options. The other providers write those."""
        if machine.record.has_joined or not (self._config.commands and machine.is_seen):
            return None
        for name in sorted(view.busy - self._machines.keys()):
            node, is_rented = view.state.nodes[name], re.search(ENDING + "$", name)
            if node.since >= machine.record.requested_at and node.info.pool in (self._pool, DEFAULT) and not is_rented:
                return name
        return None

    def _start(self, wanted: int, now: float, new_names: Iterator[str], actions: Actions, *, any_coming: bool) -> None:
        if now < self._retry_at:
            return
        if not (wanted or any_coming):
            self._refusals, self._short_since, self._problem = 0, None, ""
        room = min(self._config.max_nodes - len(self._machines), AT_ONCE - self._unanswered)
        for name in islice(new_names, max(0, min(wanted, room))):
            record = MachineRecord(name, now)
            self._machines[name] = _Machine(record, awaits_answer=True)
            actions.store.append(record)
            actions.start.append(name)


def _advance(machine: _Machine, phase: Literal["started", "joined", "stopping"], actions: Actions) -> None:
    if machine.record.phase != phase:
        machine.record = replace(machine.record, phase=phase, has_joined=machine.record.has_joined or phase == "joined")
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


def _is_cordon(closure: Closure | None) -> bool:
    return closure is not None and replace(closure, moves_from=None) == CORDON


def _is_emptying(view: FleetView, name: str) -> bool:
    return name in view.closures and view.closures[name].moves_from is not None


def _uncordoned(node: Node) -> Node:
    return replace(node, closure=None) if _is_cordon(node.closure) else node
