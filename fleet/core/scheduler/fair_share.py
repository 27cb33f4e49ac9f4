"""What each project is owed in a pool.

A project is entitled to its quota, and to its weight's share of what the active projects' quotas leave over. It may
borrow more while nobody who is owed it is waiting.
"""

from collections.abc import Mapping

from fleet.core.index import Pool
from fleet.core.scheduler.fitting import Need
from fleet.model import resources
from fleet.model.resources import CPU, GPU, Resources
from fleet.model.state import Project, State


class Shares:
    def __init__(self, state: State, pool: Pool) -> None:
        self._pool = pool
        stopping = (entry.job.wanted.project for entry in pool.stopping.values() if entry.job.attempts[-1].yielded)
        active = sorted({*pool.usage, *stopping, *(lane.project for lane in pool.lanes.values())})
        self.terms = {name: state.projects.get(f"{pool.name}/{name}") or Project(name, pool.name) for name in active}
        weights = sum(terms.weight for terms in self.terms.values())
        self.entitled: dict[str, dict[str, float]] = {name: {} for name in active}
        for resource in (CPU, GPU):
            promised = sum(terms.quota.get(resource, 0) for terms in self.terms.values())
            rest = max(0, pool.floor.total.get(resource, 0) - promised)
            for name, terms in self.terms.items():
                self.entitled[name][resource] = terms.quota.get(resource, 0) + rest * terms.weight / weights

    def used(self, project: str) -> Resources:
        return self._pool.usage.get(project, {})

    def fullness(self, project: str, sweep: str | None = None) -> float:
        """How much of its entitlement it, or one of its sweeps, is using, in the resource of which that is most."""
        used = self.used(project) if sweep is None else self._pool.sweep_usage.get((project, sweep), {})
        return max(used.get(name, 0) / max(owed, 1) for name, owed in self.entitled[project].items())

    def within_quota(self, project: str, need: Need, more: Mapping[str, int]) -> bool:
        """With `more` added. A quota covers a job only if it names the job's main resource."""
        quota = self.terms[project].quota
        return need.main in quota and not _beyond(resources.add(self.used(project), more), quota, need)

    def within_share(self, project: str, need: Need, more: Mapping[str, int]) -> bool:
        return self.used(project).get(need.main, 0) + more.get(need.main, 0) <= self.entitled[project][need.main]

    def past_limit(self, project: str, need: Need, more: Mapping[str, int], *, alone: bool = False) -> list[str]:
        """The resources in which `more` would take the project past its limit."""
        limit = self.terms[project].limit
        return _beyond(more if alone else resources.add(self.used(project), more), limit, need) if limit else []

    def most_ranks(self, project: str, need: Need, charged: Mapping[str, int], *, in_quota: bool = False) -> int:
        """That its limit, and perhaps its quota, allow a job which is now charged this much."""
        terms, used = self.terms.get(project) or Project(project), resources.add(self.used(project), charged, -1)
        bounds = [*terms.limit.items(), *(terms.quota.items() if in_quota else ())]
        counts = [(bound - used.get(name, 0)) // need.bundle[name] for name, bound in bounds if name in need.bundle]
        return min([need.most, *counts])


def _beyond(amounts: Mapping[str, int], bounds: Resources, need: Need) -> list[str]:
    return [name for name, bound in bounds.items() if name in need.total and amounts.get(name, 0) > bound]
