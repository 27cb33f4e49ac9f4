"""Works out each project's fair share of a pool, and checks jobs against its quota and its limit.

A project is entitled to its quota, and to its weight's share of what the active projects' quotas leave over. It may
borrow more while nobody who is owed it is waiting.
"""

from collections.abc import Mapping

from fleet.core.index import Pool
from fleet.core.scheduler.fitting import Demand
from fleet.model import resources
from fleet.model.resources import CPU, GPU, Resources
from fleet.model.state import Project, State


class FairShares:
    def __init__(self, state: State, pool: Pool) -> None:
        self._pool = pool
        stopping = (entry.job.wanted.project for entry in pool.stopping.values() if entry.job.attempts[-1].yielded)
        active = sorted({*pool.usage, *stopping, *(group.project for group in pool.job_groups.values())})
        self.terms = {name: state.projects.get(f"{pool.name}/{name}") or Project(name, pool.name) for name in active}
        weights = sum(terms.weight for terms in self.terms.values())
        self.entitled: dict[str, dict[str, float]] = {name: {} for name in active}
        for resource in (CPU, GPU):
            promised = sum(terms.quota.get(resource, 0) for terms in self.terms.values())
            rest = max(0, pool.nodes.total.get(resource, 0) - promised)
            for name, terms in self.terms.items():
                self.entitled[name][resource] = terms.quota.get(resource, 0) + rest * terms.weight / weights

    def used(self, project: str) -> Resources:
        return self._pool.usage.get(project, {})

    def share_used(self, project: str, sweep: str | None = None) -> float:
        """The fraction of the project's share that it, or one of its sweeps, uses of its dominant resource."""
        used = self.used(project) if sweep is None else self._pool.sweep_usage.get((project, sweep), {})
        return max(used.get(name, 0) / max(owed, 1) for name, owed in self.entitled[project].items())

    def within_quota(self, project: str, demand: Demand, more: Mapping[str, int]) -> bool:
        """Whether the project is within its quota with `more` added. The quota must name the job's main resource."""
        quota = self.terms[project].quota
        return demand.main_resource in quota and not _beyond(resources.add(self.used(project), more), quota, demand)

    def within_share(self, project: str, demand: Demand, more: Mapping[str, int]) -> bool:
        return (
            self.used(project).get(demand.main_resource, 0) + more.get(demand.main_resource, 0)
            <= self.entitled[project][demand.main_resource]
        )

    def past_limit(self, project: str, demand: Demand, more: Mapping[str, int], *, alone: bool = False) -> list[str]:
        """The resources in which `more` would take the project past its limit."""
        limit = self.terms[project].limit
        return _beyond(more if alone else resources.add(self.used(project), more), limit, demand) if limit else []

    def most_ranks(self, project: str, demand: Demand, charged: Mapping[str, int], *, in_quota: bool = False) -> int:
        """The most ranks that the project's limit allows a job that now uses `charged`. `in_quota` adds the quota."""
        terms, used = self.terms.get(project) or Project(project), resources.add(self.used(project), charged, -1)
        bounds = [*terms.limit.items(), *(terms.quota.items() if in_quota else ())]
        counts = [(bound - used.get(name, 0)) // demand.bundle[name] for name, bound in bounds if name in demand.bundle]
        return demand.round_down(min([demand.max_ranks, *counts]))


def _beyond(amounts: Mapping[str, int], bounds: Resources, demand: Demand) -> list[str]:
    return [name for name, bound in bounds.items() if name in demand.total and amounts.get(name, 0) > bound]
