"""Chooses the resources to hold for the first job in line, and works out for how long short jobs may use them."""

from dataclasses import dataclass
from itertools import chain

from fleet.core.index import Index, Pool
from fleet.core.scheduler import placement
from fleet.core.scheduler.fitting import TASKS, Demand
from fleet.core.scheduler.node_groups import FitSimulation, PoolNodes
from fleet.model import limits, resources
from fleet.model.resources import Resources

UNTIMED_BACKFILL_S = 900.0
"""If the first job's start time is unknown, jobs with a time limit this short may still go ahead of it."""

_WIDENS_EVERY_S = 300.0


@dataclass(frozen=True)
class Hold:
    shares: dict[str, Resources]
    starts_by: float | None
    """None unless the time limits of running jobs guarantee that enough will come free."""


def plan_hold(index: Index, pool: Pool, demand: Demand, now: float, waited_s: float) -> Hold:
    if pool.ends or pool.stopping:
        simulation = FitSimulation(pool.nodes, demand)
        for end, job_id in chain(((now, job_id) for job_id in sorted(pool.stopping)), pool.ends):
            simulation.change(index.entries[job_id].ranks)
            if simulation.fits():
                return Hold(simulation.reservations(), end)
    return Hold(_emptiest_nodes(pool.nodes, demand, waited_s), None)


def _emptiest_nodes(nodes: PoolNodes, demand: Demand, waited_s: float) -> dict[str, Resources]:
    """Hold the emptiest nodes. Any of them may have a job that never ends, so more are held as the wait goes on."""
    node_types = nodes.usable(demand)
    if demand.helpers:
        return {
            name: {**node_type.info.resources, TASKS: limits.TASKS_PER_NODE}
            for node_type in node_types
            for name in node_type.names
        }
    left, shares = demand.min_ranks << min(int(waited_s / _WIDENS_EVERY_S), 20), {}
    groups = [group for group in nodes.groups.values() if group.node_type in node_types]
    main = demand.main_resource
    groups.sort(key=lambda group: (-demand.slots(group.free), -group.free.amounts.get(main, 0), group.names[0]))
    for group in groups:
        for name in group.names:
            count = min(demand.slots(group.node_type.empty), demand.min_ranks, left)
            shares[name], left = resources.add({}, placement.rank_reservation(demand.bundle), count), left - count
            if not left:
                return shares
    return shares
