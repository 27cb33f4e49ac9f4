"""Finds room for the replacements of some of a running gang's ranks. Nothing is preempted for them."""

from collections.abc import Collection

from fleet.core import index
from fleet.core.index import CLAIMING
from fleet.core.scheduler.fitting import Demand, FreeResources
from fleet.model import features
from fleet.model.attempts import Attempt, Rank
from fleet.model.jobs import Job
from fleet.model.nodes import TOPOLOGY
from fleet.model.state import State


def choose(
    state: State, job: Job, attempt: Attempt, numbers: list[int], unfit: Collection[str | None]
) -> dict[int, Rank] | None:
    """A rank stays on its node if it can, where its files and caches are. Returns None unless all have a place."""
    indexed = index.of(state)
    indexed.refresh()
    demand, pool = indexed.entries[job.id].demand, indexed.pool(job.wanted.pool)
    staying = [rank.node for number, rank in enumerate(attempt.ranks) if number not in numbers]
    free: dict[str, FreeResources] = {}
    placed: dict[int, Rank] = {}

    def take(name: str, number: int) -> bool:
        if name not in free:
            free[name] = demand.stretched(FreeResources.of(state.nodes[name], {}))
            free[name].shared.update(card for rank in attempt.ranks if _runs_on(rank, name) for card in rank.gpus)
        if fits := free[name].capacity(demand.bundle) > 0:
            placed[number] = free[name].take(name, demand.bundle)
        return fits

    for number in numbers:
        name = attempt.ranks[number].node
        if name not in unfit and _accepts(state, job, demand, name, is_own=not attempt.ranks[number].status.is_lost):
            take(name, number)
    if not (moving := [number for number in numbers if number not in placed]):
        return placed
    if demand.gang.placement == "STRICT_PACK":
        return None
    claimants = (group.jobs[0][1] for group in pool.job_groups.values() if group.stage == CLAIMING)
    claims = (state.jobs[other].claim for other in claimants if other != job.id)
    promised = {name for claim in claims if claim for name in claim.shares}
    gang = {*staying, *(rank.node for rank in placed.values())}
    most = 1 if demand.gang.placement == "STRICT_SPREAD" else demand.gang.workers_per_node
    if most and not gang.isdisjoint(attempt.ranks[number].node for number in moving):
        return None  # The node that they leave would be left with too few.
    switches = {state.nodes[name].info.labels.get(TOPOLOGY) for name in gang}

    def preference(name: str) -> tuple[object, ...]:
        # A node outside the gang comes first, so that the gang can still lose a node and keep its state.
        elsewhere = state.nodes[name].info.labels.get(TOPOLOGY) not in switches
        return (
            name in job.suspects,
            elsewhere,
            name in gang,
            -pool.nodes.slots_on(demand, name, backfilling=False),
            name,
        )

    roomy = (name for group in pool.nodes.groups.values() if demand.slots(group.free) for name in group.names)
    barred = {*unfit, *promised, *(gang if most else ())}
    for name in sorted((name for name in roomy if name not in barred), key=preference):
        if _accepts(state, job, demand, name, is_own=False):
            for number in moving[: most or len(moving)]:
                if take(name, number):
                    moving.remove(number)
        if not moving:
            return placed
    return None


def _runs_on(rank: Rank, name: str) -> bool:
    return rank.node == name and not rank.status.has_ended


def _accepts(state: State, job: Job, demand: Demand, name: str, *, is_own: bool) -> bool:
    """A drained node takes no new job, but lets one that it runs go on."""
    node = state.nodes.get(name)
    if node is None or node.state != "ready" or features.LIVE_RECOVERY not in node.info.features:
        return False
    only_drained = is_own and node.closure is not None and node.closure.kind == "drained" and not node.info.problem
    return (node.open or only_drained) and node.info.pool == job.wanted.pool and demand.selects(node.info)
