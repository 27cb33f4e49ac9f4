"""Chooses preemption's victims: the fewest and cheapest running jobs whose resources let a waiting job start."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from fleet.core import changes, wording
from fleet.core.index import JobEntry, Pool
from fleet.core.scheduler import graceful_stop
from fleet.core.scheduler.fair_share import FairShares
from fleet.core.scheduler.node_groups import FitSimulation
from fleet.model import resources
from fleet.model.attempts import StopReason
from fleet.model.commands import Decision
from fleet.model.jobs import Claim, Job
from fleet.model.resources import UNIT, Resources
from fleet.model.state import State

_MAX_REPEATS = 2
"""How many times in a row a job may preempt the same victim.

Without a limit, jobs could preempt each other in a cycle: one by priority, one by share and one by quota.
"""


@dataclass(frozen=True)
class Preemption:
    victims: list[Job]
    claim: Claim


def choose_victims(
    pool: Pool, shares: FairShares, preemptor: JobEntry, now: float, *, backfilling: bool = False
) -> Preemption | None:
    """Victims are taken from the lowest priorities first, and only if stopping them lets the preemptor start."""
    search = _VictimSearch(pool, shares, preemptor, now, backfilling)
    groups = sorted(key for key in pool.preemptible if search.may_preempt_group(*key))
    candidates: list[JobEntry] = []
    for _, keys in groupby(groups, key=lambda key: key[0]):
        candidates += [
            entry for key in keys for entry in pool.preemptible[key].values() if search.may_preempt(entry, {})
        ]
        if found := search.best(candidates):
            return found if found.claim.tokens else None
    return None


def stop_victims(state: State, out: Decision, preemptor: Job, victims: list[Job]) -> None:
    spec = preemptor.wanted
    for victim in victims:
        why = f"has priority {spec.priority}"
        if victim.wanted.priority >= spec.priority:
            why = f"takes back what project {spec.project} is owed"
        preemptor.displaced[victim.id] = preemptor.displaced.get(victim.id, 0) + 1
        reason = StopReason("preempted", f"preempted by job {preemptor.id}, which {why}")
        graceful_stop.request(state, out, victim, reason)
    if victims:
        changes.log(out, preemptor, f"preempts {wording.listed([victim.id for victim in victims])}")


class _VictimSearch:
    def __init__(self, pool: Pool, shares: FairShares, preemptor: JobEntry, now: float, backfilling: bool) -> None:
        self._pool, self._shares, self._demand, self._now = pool, shares, preemptor.demand, now
        self._spec = spec = preemptor.job.wanted
        self._own_ranks, self._backfilling = preemptor.ranks, backfilling
        more = resources.add(preemptor.demand.total, preemptor.charge, -1)  # An elastic job may be running already.
        self._within_quota = shares.within_quota(spec.project, preemptor.demand, more)
        self._within_share = shares.within_share(spec.project, preemptor.demand, more)
        # When jobs preempt each other in a cycle, the one that is within its quota gives up last.
        tries = 2 * _MAX_REPEATS if self._within_quota else _MAX_REPEATS
        self._spared = {job_id for job_id, times in preemptor.job.displaced.items() if times >= tries}

    def may_preempt_group(self, priority: int, project: str) -> bool:
        """A quick test that rules out all jobs of one priority and project without looking at each."""
        if (lower := priority < self._spec.priority) or project == self._spec.project:
            return lower
        owed = priority == self._spec.priority and self._within_share
        return project in self._shares.terms and (self._within_quota or (owed and self._shares.share_used(project) > 1))

    def may_preempt(self, victim: JobEntry, taken: Resources) -> bool:
        """Whether this job may be a victim once its project has lost `taken`.

        Its project's usage is measured in the victim's main resource, so that the victim cannot preempt in return.
        """
        priority, project = victim.job.wanted.priority, victim.job.wanted.project
        shares, demand, lower = self._shares, victim.demand, priority < self._spec.priority
        if victim.job.id in self._spared:
            return False
        if project == self._spec.project or project not in shares.terms:
            return lower
        less = resources.add({}, taken, -1)
        if shares.within_quota(project, demand, less):
            return False
        over_share = not shares.within_share(project, demand, less)
        return lower or self._within_quota or (priority == self._spec.priority and self._within_share and over_share)

    def best(self, given: list[JobEntry]) -> Preemption | None:
        """Return the cheapest set found among these candidates that lets the preemptor start, if there is one."""
        simulation = self._simulation()
        if simulation.fits():
            return self._preemption([], simulation)  # Jobs that are stopping anyway will make room.
        cheapest = sorted((entry for entry in given if any(map(simulation.can_use, entry.ranks))), key=self._cost)
        if self._take_until_fit(cheapest, prune=False) is None and len(self._shares.terms) == 1:
            return None
        tried = filter(None, (self._take_until_fit(order) for order in self._orders(cheapest)))
        found = min(tried, key=lambda pair: self._total_cost(pair[0]), default=None)
        return found and self._preemption(*found)

    def _orders(self, cheapest: list[JobEntry]) -> Iterator[Iterable[JobEntry]]:
        """Orders in which to take victims. Finding the best set is a knapsack problem, so greedy ones are compared."""
        simulation, wanted = self._simulation(), self._demand.total.get(self._demand.main_resource, 0)
        for entry in cheapest:
            simulation.change(entry.ranks)
            if simulation.fits():
                yield [entry]
                break
            simulation.change(entry.ranks, leave=False)
        yield cheapest
        yield sorted(cheapest, key=lambda entry: (self._size(entry) > wanted, -self._size(entry)))
        by_node: dict[str, list[JobEntry]] = {}
        for entry in cheapest:
            for name in filter(simulation.can_use, entry.ranks):
                by_node.setdefault(name, []).append(entry)
        easiest = sorted(by_node, key=lambda name: (self._total_cost(by_node[name]), name))
        yield dict.fromkeys(entry for name in easiest for entry in by_node[name])

    def _take_until_fit(
        self, order: Iterable[JobEntry], *, prune: bool = True
    ) -> tuple[list[JobEntry], FitSimulation] | None:
        """Take victims in this order until the preemptor fits. With `prune`, then spare those that it does not need."""
        simulation, chosen = self._simulation(), []
        taken: dict[str, Resources] = {}
        for entry in order:
            spec = entry.job.wanted
            if self.may_preempt(entry, taken.get(spec.project, {})):
                taken[spec.project] = resources.add(taken.get(spec.project, {}), entry.charge)
                chosen.append(entry)
                simulation.change(entry.ranks)
                if simulation.fits():
                    break
        else:
            return None
        for entry in sorted(chosen, key=self._cost, reverse=True) if prune else ():
            simulation.change(entry.ranks, leave=False)
            if simulation.fits():
                chosen.remove(entry)
            else:
                simulation.change(entry.ranks)
        return chosen, simulation

    def _simulation(self) -> FitSimulation:
        simulation = FitSimulation(self._pool.nodes, self._demand, backfilling=self._backfilling)
        simulation.change(self._own_ranks)
        for entry in self._pool.stopping.values():
            simulation.change(entry.ranks)
        return simulation

    def _preemption(self, victims: list[JobEntry], simulation: FitSimulation) -> Preemption:
        shares = simulation.reservations()
        going = [*victims, *(entry for entry in self._pool.stopping.values() if entry.ranks.keys() & shares.keys())]
        tokens = sorted(entry.job.attempts[-1].token for entry in going)
        return Preemption([entry.job for entry in victims], Claim(shares, tokens))

    def _size(self, entry: JobEntry) -> int:
        return entry.charge.get(self._demand.main_resource, 0)

    def _cost(self, entry: JobEntry) -> tuple[int, float, int]:
        """Smaller jobs first, then those with the least work that no checkpoint holds, then the latest to arrive."""
        attempt = entry.job.attempts[-1]
        return self._size(entry), self._now - (attempt.saved_at or attempt.started_at), -entry.job.sequence

    def _total_cost(self, victims: list[JobEntry]) -> tuple[int, int, float]:
        """First the resources preempted, plus one unit for each job. Then the number of jobs, then unsaved work."""
        costs = list(map(self._cost, victims))
        return sum(size + UNIT for size, _, _ in costs), len(costs), sum(size * age for size, age, _ in costs)
