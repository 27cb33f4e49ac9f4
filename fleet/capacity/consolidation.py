"""Finds the nodes whose jobs would all fit on the pool's other busy nodes, so that they can be emptied and stopped."""

import math
from collections.abc import Collection

from fleet.capacity.demand import with_copied_nodes
from fleet.core.index import Index, JobEntry
from fleet.core.scheduler import placement
from fleet.model.attempts import Rank
from fleet.model.jobs import Job
from fleet.model.state import State

_SETTLE_S = 300.0
"""A job is not moved again within this time."""


def nodes_to_empty(state: State, pool: str, ours: Collection[str], begun: Collection[str], now: float) -> list[str]:
    """Of `ours`, those that have `begun` come first, and then the emptiest. `state` is not changed."""
    copy = with_copied_nodes(state)
    nodes, index = copy.nodes, Index(copy, math.inf)
    pool_nodes = index.pool(pool).nodes
    leaving = {name for name in ours if pool_nodes.type_of(name) and (nodes[name].tasks or name in begun)}

    def book(ranks: list[Rank], sign: int) -> None:
        for rank in ranks:
            placement.book(nodes[rank.node], rank, sign)
            pool_nodes.update(rank.node, nodes[rank.node])

    def move(entries: list[JobEntry]) -> bool:
        moved: list[Rank] = []
        for entry in sorted(entries, key=lambda each: -each.demand.total.get(each.demand.main_resource, 0)):
            demand = entry.demand.at_least(len(entry.job.attempts[-1].trainers))
            offers = pool_nodes.offers(demand, without=entry.job.suspects)
            assignment = placement.max_ranks(demand, offers) and placement.assign(demand, offers, demand.min_ranks)
            if not assignment or len(assignment) > 1:  # A gang that was split would train more slowly.
                book(moved, -1)
                return False
            book(ranks := placement.ranks_of(demand, assignment, pool_nodes.free_on), +1)
            moved += ranks
        leaving.difference_update(rank.node for rank in moved)
        return True

    chosen = []
    for name in sorted(leaving, key=lambda name: (name not in begun, nodes[name].tasks, name)):
        entries = list(index.on_node.get(name, {}).values())
        # Any other task is a driver, which does not move at a checkpoint, and may be that of another pool's job.
        ranks = sum(not rank.status.has_ended for entry in entries for rank in entry.ranks.get(name, ()))
        can_move = all(_can_move(entry.job, name, now, has_begun=name in begun) for entry in entries)
        if name in leaving and ranks == nodes[name].tasks and can_move:
            pool_nodes.update(name, None)
            if move(entries):
                chosen.append(name)
            else:
                pool_nodes.update(name, nodes[name])
    return chosen


def _can_move(job: Job, name: str, now: float, *, has_begun: bool) -> bool:
    """It must have shown that it saves, and must not have shown that it ignores what it has saved."""
    attempt = job.attempt
    if attempt is None or not job.wanted.preemptible or any(rank.node != name for rank in attempt.ranks):
        return False
    has_settled = has_begun or attempt.number == 1 or now - attempt.started_at >= _SETTLE_S
    return bool(attempt.commits) and has_settled and (attempt.resumed or not attempt.resume_from)
