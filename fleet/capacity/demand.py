"""Works out which nodes a pool's queue needs, by placing its jobs on a copy of the pool as the scheduler would.

The copy begins with the nodes that are in use. **Spares** are added to it one at a time, and only when a job fits in no
other way: idle nodes first, then those that are starting, and then those that could be started.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fleet.core.index import CLAIMING, WAITING, Index, JobEntry, JobGroup
from fleet.core.scheduler import backfill, placement, preemption
from fleet.core.scheduler.fair_share import FairShares
from fleet.core.scheduler.fitting import Demand, FreeResources, Offer
from fleet.core.scheduler.node_needs import NodeNeeds
from fleet.model import resources
from fleet.model.attempts import Rank
from fleet.model.nodes import TOPOLOGY, Node, NodeInfo
from fleet.model.spec import DEFAULT
from fleet.model.state import State

Spares = dict[str, NodeInfo]
"""What each would offer, by name, in the order in which they are to be used."""


@dataclass
class Need:
    spares: set[str] = field(default_factory=set)
    """The spares that jobs need."""
    users: dict[str, set[str]] = field(default_factory=dict)
    """For each job that needs any, which."""
    unplaceable: list[JobGroup] = field(default_factory=list)
    """The jobs that would not fit even if every spare had joined and nothing were running."""
    driverless: list[JobEntry] = field(default_factory=list)
    """The jobs whose drivers get no node, since none could run them or any of their gangs."""
    blocked: str | None = None
    """The first job in line that fits only once running jobs end."""
    has_room_for_a_waiter: bool = False
    """A waiting job would fit, though perhaps only on a node that the autoscaler has closed."""

    def unfit(self, info: NodeInfo, count: int) -> list[str]:
        """Of the jobs that have got no nodes, those which that many such nodes could not run either."""
        found = [
            job_id for each in self.unplaceable if not fits_on(each.demand, info, count) for _, job_id in each.jobs
        ]
        for entry in self.driverless:
            gangs = [fits_on(each, info, count) for each in _gangs(entry)]
            if not _can_host(entry, info) or (gangs and not any(gangs)):
                found.append(entry.job.id)
        return found


def estimate(state: State, pool: str, spares: Spares, now: float) -> Need:
    """`state` has the pool's jobs, and the fleet's nodes without the spares. It is not changed."""
    return _Rehearsal(state, pool, spares, now).run()


def fits_on(demand: Demand, info: NodeInfo, count: int) -> bool:
    """Whether the gang would fit on that many such nodes, if they were empty."""
    free, names = FreeResources.empty(info), list(map(str, range(count)))
    slots = demand.slots(free) if names and demand.selects(info) else 0
    return bool(slots and placement.max_ranks(demand, [Offer(free, slots, names)]))


def with_copied_nodes(state: State) -> State:
    """A state on whose nodes ranks can be booked without changing the original."""
    nodes = {name: replace(node, gpu_used=list(node.gpu_used)) for name, node in state.nodes.items()}
    return State(state.jobs, nodes, projects=state.projects)


def _gangs(entry: JobEntry) -> list[Demand]:
    """Not every sweep's are known before its driver has run."""
    sweep = entry.job.wanted.sweep
    return list(map(Demand, sweep.gangs)) if sweep else [entry.demand]


def _can_host(entry: JobEntry, info: NodeInfo) -> bool:
    has_features = entry.demand.features.union(entry.job.features).issubset(info.features)
    return has_features and NodeNeeds.of_driver(entry.job.wanted).obstacle(info) is None


class _Rehearsal:
    def __init__(self, state: State, pool: str, spares: Spares, now: float) -> None:
        self._state, self._spares, self._now = with_copied_nodes(state), dict(spares), now
        self._index = Index(self._state, math.inf)  # A job that is backing off will soon want its nodes again.
        self._pool = self._index.pool(pool)
        self._shares = FairShares(self._state, self._pool)
        self._need = Need()
        self._limited: set[tuple[str, str]] = set()
        """Projects, and the resources in which one of their jobs waits for room within the limit."""
        self._backfill_s = 0.0

    def run(self) -> Need:
        entries = sorted(self._index.entries.values(), key=lambda entry: entry.job.sequence)
        for entry in entries:
            job = entry.job
            if job.attempt and job.attempt.order.stop:
                self._book(job.attempt.ranks, -1)
            if job.claim:
                self._take([name for name in job.claim.shares if name in self._spares])
        self._place_queue()
        for entry in entries:
            if entry.job.lacks_driver:
                self._place_driver(entry)
            elif self._need.blocked is None:
                self._grow(entry)
        return self._need

    def _place_queue(self) -> None:
        heap = [(self._order(group, 0), 0, group) for group in self._pool.job_groups.values()]
        heapq.heapify(heap)
        while heap:
            _, position, group = heapq.heappop(heap)
            entry = self._index.entries[group.jobs[position][1]]
            if self._is_limited(group):
                continue
            if self._need.blocked and not self._may_backfill(entry):
                goes_on = bool(group.timed) and group.timed[0][0] <= self._backfill_s
            elif goes_on := self._place(entry.job.id, entry.demand):
                self._charge(group)
                self._need.has_room_for_a_waiter |= group.stage != CLAIMING
            elif (extra := self._spares_for(entry.demand, self._offers_if_empty(entry.demand))) is None:
                self._need.unplaceable.append(group)
            elif self._need.blocked is None:
                self._block(entry, extra, others_wait=bool(heap))
            if goes_on and position + 1 < len(group.jobs):
                heapq.heappush(heap, (self._order(group, position + 1), position + 1, group))

    def _order(self, group: JobGroup, position: int) -> tuple[Any, ...]:
        shares, project = self._shares, group.project
        guaranteed = shares.within_quota(project, group.demand, _uncharged(group))
        used = (shares.share_used(project), shares.share_used(project, group.sweep)) if group.stage == WAITING else ()
        return not guaranteed, -group.priority, group.stage, used, group.jobs[position]

    def _is_limited(self, group: JobGroup) -> bool:
        project, demand = group.project, group.demand
        if self._shares.past_limit(project, demand, demand.total, alone=True):
            return True
        self._limited.update((project, name) for name in self._shares.past_limit(project, demand, _uncharged(group)))
        return any((project, name) in self._limited for name in demand.total)

    def _charge(self, group: JobGroup) -> None:
        usage, by_sweep, sweep = self._pool.usage, self._pool.sweep_usage, (group.project, group.sweep)
        usage[group.project] = resources.add(usage.get(group.project, {}), _uncharged(group))
        by_sweep[sweep] = resources.add(by_sweep.get(sweep, {}), _uncharged(group))

    def _may_backfill(self, entry: JobEntry) -> bool:
        limit_s = entry.job.wanted.time_limit_s
        return limit_s is not None and limit_s - entry.job.ran_s <= self._backfill_s

    def _place(self, job_id: str, demand: Demand) -> bool:
        """Place the gang at its smallest size, if it fits."""
        nodes = self._pool.nodes
        if (extra := self._spares_for(demand, nodes.offers(demand))) is None:
            return False
        self._take(extra)
        assignment = placement.assign(demand, nodes.offers(demand), demand.min_ranks)
        if assignment:
            self._book(placement.ranks_of(demand, assignment, nodes.free_on), +1)
            self._note_use(job_id, assignment)
        return bool(assignment)

    def _block(self, entry: JobEntry, extra: list[str], *, others_wait: bool) -> None:
        """The job must wait for running ones to end. The scheduler would hold any new node for it, so none is started.

        The scheduler neither preempts nor holds for a gang that is larger than the present nodes, though. So the job
        gets its nodes early if it can then preempt its way in, or if later jobs would otherwise keep overtaking it.
        """
        job, spares = entry.job, self._spares
        self._need.blocked = job.id
        self._open(spares, spares)
        victims = preemption.choose_victims(self._pool, self._shares, entry, self._now)
        starts_by = backfill.plan_hold(self._index, self._pool, entry.demand, self._now, 0).starts_by
        for name in spares:
            self._pool.nodes.update(name, None)
            del self._state.nodes[name]
        self._backfill_s = backfill.UNTIMED_BACKFILL_S if starts_by is None else starts_by - self._now
        if victims:
            extra = list(spares)[: sum(name in spares for name in victims.claim.shares)]
        elif not (self._is_overtaken(entry) or (others_wait and job.holding_since is not None)):
            return
        self._take(extra)
        self._note_use(job.id, extra)

    def _is_overtaken(self, entry: JobEntry) -> bool:
        waiter = entry.job
        return any(
            job.attempt.started_at > (waiter.in_line_since or math.inf)
            and (-job.wanted.priority, job.sequence) > (-waiter.wanted.priority, waiter.sequence)
            and job.wanted.time_limit_s is None
            for job in self._state.jobs.values()
            if job.attempt
        )

    def _place_driver(self, entry: JobEntry) -> None:
        """A driver holds no resources, so any node will do that has what it needs. It is no use without its gangs."""
        job, pools = entry.job, (self._pool.name, DEFAULT)
        hosts = {name: node.info for name, node in self._state.nodes.items() if node.open and node.info.pool in pools}
        gangs = [self._spares_for(each, self._offers_if_empty(each)) is not None for each in _gangs(entry)]
        name = next((name for name, info in (hosts | self._spares).items() if _can_host(entry, info)), None)
        if name is None or (gangs and not any(gangs)):
            self._need.driverless.append(entry)
            return
        self._take([name] if name in self._spares else [])
        self._note_use(job.id, [name])
        self._need.has_room_for_a_waiter = True

    def _grow(self, entry: JobEntry) -> None:
        """An elastic job grows only at a checkpoint, so it gets more nodes once its attempt has committed one."""
        job, demand, attempt = entry.job, entry.demand, entry.job.attempt
        if not (attempt and attempt.commits and not attempt.order.stop and len(attempt.ranks) < demand.max_ranks):
            return
        self._book(attempt.ranks, -1)
        offers = self._pool.nodes.offers(demand)
        for name, info in self._spares.items():
            _add_offer(offers, demand, name, info)
        allowed = self._shares.most_ranks(job.wanted.project, demand, entry.charge)
        size, ranks = min(placement.max_ranks(demand, offers), allowed), len(attempt.ranks)
        # The scheduler restarts a job only to reach its most ranks, or for a tenth more.
        is_worthwhile = size > ranks and (size == demand.max_ranks or (size - ranks) * 10 >= ranks)
        if is_worthwhile and self._place(job.id, demand.at_least(size)):
            usage, project = self._pool.usage, job.wanted.project
            usage[project] = resources.add(usage.get(project, {}), demand.bundle, size - ranks)
        else:
            self._book(attempt.ranks, +1)

    def _offers_if_empty(self, demand: Demand) -> list[Offer]:
        return [Offer(each.empty, demand.slots(each.empty), each.names) for each in self._pool.nodes.usable(demand)]

    def _spares_for(self, demand: Demand, offers: list[Offer]) -> list[str] | None:
        """The first spares with which the gang fits beside these offers, or None if all of them are too few."""
        names: list[str] = []
        added: list[Offer] = []
        spares, useless = iter(self._spares.items()), None
        while not placement.max_ranks(demand, [*offers, *added]):
            for name, info in spares:
                if info is not useless and _add_offer(added, demand, name, info):
                    names.append(name)
                    break
                useless = info
            else:
                return None
        return names

    def _take(self, names: Sequence[str]) -> None:
        self._open(names, self._spares)
        self._need.spares.update(names)
        for name in names:
            del self._spares[name]

    def _open(self, names: Iterable[str], spares: Spares) -> None:
        for name in names:
            node = self._state.nodes[name] = Node(spares[name], gpu_used=[0] * len(spares[name].gpus))
            self._pool.nodes.update(name, node)

    def _note_use(self, job_id: str, names: Iterable[str]) -> None:
        if used := self._need.spares.intersection(names):
            self._need.users[job_id] = used

    def _book(self, ranks: Sequence[Rank], sign: int) -> None:
        live = [rank for rank in ranks if not rank.status.has_ended and self._pool.nodes.type_of(rank.node)]
        for rank in live:
            placement.book(self._state.nodes[rank.node], rank, sign)
        for name in {rank.node for rank in live}:
            self._pool.nodes.update(name, self._state.nodes[name])


def _uncharged(group: JobGroup) -> resources.Resources:
    """What starting one of its jobs adds to the project's usage, which already counts claims."""
    return {} if group.stage == CLAIMING else group.demand.total


def _add_offer(offers: list[Offer], demand: Demand, name: str, info: NodeInfo) -> bool:
    """Add an empty node, if the gang can use it. Equal nodes share an offer, so that many cost no more than one."""
    free = FreeResources.empty(info)
    if not (demand.selects(info) and (slots := demand.slots(free))):
        return False
    if offers and offers[-1].free == free:
        offers[-1].names.append(name)
    else:
        offers.append(Offer(free, slots, [name], info.labels.get(TOPOLOGY, "")))
    return True
