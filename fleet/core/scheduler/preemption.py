"""Whom a waiting job may displace, and the fewest and cheapest of them that would make room for it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from fleet.core import changes
from fleet.core.index import Entry, Pool
from fleet.core.scheduler import graceful_stop
from fleet.core.scheduler.fair_share import Shares
from fleet.core.scheduler.node_groups import Vacancy
from fleet.model import resources
from fleet.model.attempts import StopReason
from fleet.model.commands import Decision
from fleet.model.jobs import Claim, Job
from fleet.model.resources import UNIT, Resources
from fleet.model.state import State

_TRIES = 2
"""Priorities, shares and quotas can beat each other in a circle. A job leaves alone a victim that keeps coming back."""


@dataclass(frozen=True)
class Eviction:
    victims: list[Job]
    claim: Claim


def plan(pool: Pool, shares: Shares, taker: Entry, now: float, *, borrowing: bool = False) -> Eviction | None:
    """Nobody is displaced unless that lets the taker start. A priority is touched only if all lower ones fail."""
    search = _Search(pool, shares, taker, now, borrowing)
    groups = sorted(key for key in pool.preemptible if search.might_take(*key))
    candidates: list[Entry] = []
    for _, keys in groupby(groups, key=lambda key: key[0]):
        candidates += [entry for key in keys for entry in pool.preemptible[key].values() if search.may_take(entry, {})]
        if found := search.best(candidates):
            return found if found.claim.tokens else None
    return None


def carry_out(state: State, out: Decision, taker: Job, victims: list[Job]) -> None:
    spec = taker.wanted
    for victim in victims:
        why = f"has priority {spec.priority}"
        if victim.wanted.priority >= spec.priority:
            why = f"takes back what project {spec.project} is owed"
        taker.displaced[victim.id] = taker.displaced.get(victim.id, 0) + 1
        graceful_stop.ask(state, out, victim, StopReason("preempted", f"preempted by job {taker.id}, which {why}"))
    if victims:
        changes.note(out, taker, f"preempts {changes.some([victim.id for victim in victims])}")


class _Search:
    def __init__(self, pool: Pool, shares: Shares, taker: Entry, now: float, borrowing: bool) -> None:
        self._pool, self._shares, self._need, self._now = pool, shares, taker.need, now
        self._spec = spec = taker.job.wanted
        self._own, self._borrowing = taker.ranks, borrowing
        more = resources.add(taker.need.total, taker.charge, -1)  # An elastic taker may be running.
        self._guaranteed = shares.within_quota(spec.project, taker.need, more)
        self._owed = shares.within_share(spec.project, taker.need, more)
        tries = _TRIES * (1 + self._guaranteed)  # So that it is not a quota that gives way.
        self._spared = {job_id for job_id, times in taker.job.displaced.items() if times >= tries}

    def might_take(self, priority: int, project: str) -> bool:
        """Rules out whole groups, so that their jobs need no looking at."""
        if (lower := priority < self._spec.priority) or project == self._spec.project:
            return lower
        owed = priority == self._spec.priority and self._owed
        return project in self._shares.terms and (self._guaranteed or (owed and self._shares.fullness(project) > 1))

    def may_take(self, victim: Entry, taken: Resources) -> bool:
        """Once its project has given up `taken`. Judged in the victim's resource, so that it cannot take it back."""
        priority, project = victim.job.wanted.priority, victim.job.wanted.project
        shares, need, lower = self._shares, victim.need, priority < self._spec.priority
        if victim.job.id in self._spared:
            return False
        if project == self._spec.project or project not in shares.terms:
            return lower
        less = resources.add({}, taken, -1)
        if shares.within_quota(project, need, less):
            return False
        over_share = not shares.within_share(project, need, less)
        return lower or self._guaranteed or (priority == self._spec.priority and self._owed and over_share)

    def best(self, given: list[Entry]) -> Eviction | None:
        vacancy = self._vacancy()
        if vacancy.fits():
            return self._eviction([], vacancy)  # Jobs that are stopping anyway will make room.
        cheapest = sorted((entry for entry in given if any(map(vacancy.touches, entry.ranks))), key=self._cost)
        if self._gather(cheapest, prune=False) is None and len(self._shares.terms) == 1:
            return None
        tried = filter(None, (self._gather(order) for order in self._orders(cheapest)))
        found = min(tried, key=lambda pair: self._price(pair[0]), default=None)
        return found and self._eviction(*found)

    def _orders(self, cheapest: list[Entry]) -> Iterator[Iterable[Entry]]:
        """The best set is a knapsack's, so a few greedy ones are compared."""
        vacancy, wanted = self._vacancy(), self._need.total.get(self._need.main, 0)
        for entry in cheapest:
            vacancy.change(entry.ranks)
            if vacancy.fits():
                yield [entry]
                break
            vacancy.change(entry.ranks, leave=False)
        yield cheapest
        yield sorted(cheapest, key=lambda entry: (self._size(entry) > wanted, -self._size(entry)))
        by_node: dict[str, list[Entry]] = {}
        for entry in cheapest:
            for name in filter(vacancy.touches, entry.ranks):
                by_node.setdefault(name, []).append(entry)
        easiest = sorted(by_node, key=lambda name: (self._price(by_node[name]), name))
        yield dict.fromkeys(entry for name in easiest for entry in by_node[name])

    def _gather(self, order: Iterable[Entry], *, prune: bool = True) -> tuple[list[Entry], Vacancy] | None:
        vacancy, chosen = self._vacancy(), []
        taken: dict[str, Resources] = {}
        for entry in order:
            spec = entry.job.wanted
            if self.may_take(entry, taken.get(spec.project, {})):
                taken[spec.project] = resources.add(taken.get(spec.project, {}), entry.charge)
                chosen.append(entry)
                vacancy.change(entry.ranks)
                if vacancy.fits():
                    break
        else:
            return None
        for entry in sorted(chosen, key=self._cost, reverse=True) if prune else ():
            vacancy.change(entry.ranks, leave=False)
            if vacancy.fits():
                chosen.remove(entry)
            else:
                vacancy.change(entry.ranks)
        return chosen, vacancy

    def _vacancy(self) -> Vacancy:
        vacancy = Vacancy(self._pool.floor, self._need, borrowing=self._borrowing)
        vacancy.change(self._own)
        for entry in self._pool.stopping.values():
            vacancy.change(entry.ranks)
        return vacancy

    def _eviction(self, victims: list[Entry], vacancy: Vacancy) -> Eviction:
        shares = vacancy.shares()
        going = [*victims, *(entry for entry in self._pool.stopping.values() if entry.ranks.keys() & shares.keys())]
        tokens = sorted(entry.job.attempts[-1].token for entry in going)
        return Eviction([entry.job for entry in victims], Claim(shares, tokens))

    def _size(self, entry: Entry) -> int:
        return entry.charge.get(self._need.main, 0)

    def _cost(self, entry: Entry) -> tuple[int, float, int]:
        """Smaller jobs first, then those with the least work that no checkpoint holds, then the latest to arrive."""
        attempt = entry.job.attempts[-1]
        return self._size(entry), self._now - (attempt.saved_at or attempt.started_at), -entry.job.sequence

    def _price(self, victims: list[Entry]) -> tuple[int, int, float]:
        """What is displaced, and one unit more for each job that is."""
        costs = list(map(self._cost, victims))
        return sum(size + UNIT for size, _, _ in costs), len(costs), sum(size * age for size, age, _ in costs)
