"""Finds room for the replacements of some of a running gang's ranks. Nothing is preempted for them."""

import functools
from collections import defaultdict
from collections.abc import Collection

from fleet.core import index
from fleet.core.index import CLAIMING
from fleet.core.scheduler import placement
from fleet.core.scheduler.fitting import FreeResources
from fleet.model import features, resources
from fleet.model.attempts import Attempt, Rank
from fleet.model.jobs import Job
from fleet.model.nodes import TOPOLOGY, Node
from fleet.model.resources import GPU, Resources
from fleet.model.state import State


def choose(
    state: State, job: Job, attempt: Attempt, numbers: list[int], unfit: Collection[str | None]
) -> dict[int, Rank] | None:
    """A rank stays on its node if it can, where its files and caches are. Returns None unless all have a place."""
    search = _Search(state, job, attempt, set(numbers))
    moving = [number for number in numbers if attempt.ranks[number].node in unfit or not search.stay(number)]
    return search.placed if not moving or search.move(moving, unfit) else None


def has_withheld_gpu(state: State, rank: Rank) -> bool:
    if rank.status.is_lost:
        return False
    info = state.nodes[rank.node].info
    return any(info.gpus[position] in info.withheld_gpus for position in rank.gpus)


class _Search:
    def __init__(self, state: State, job: Job, attempt: Attempt, replaced: set[int]) -> None:
        self._state, self._job, self._ranks, self._index = state, job, attempt.ranks, index.of(state)
        self._index.refresh()
        self._demand, self._pool = self._index.entries[job.id].demand, self._index.pool(job.wanted.pool)
        self._cards: dict[str, set[int]] = defaultdict(set)
        """The GPUs of the ranks that keep their reservations, for each node that has such a rank."""
        for number, rank in enumerate(attempt.ranks):
            if number not in replaced:
                self._cards[rank.node].update(rank.gpus)
        self._changing_cards = {self._ranks[n].node for n in replaced if has_withheld_gpu(state, self._ranks[n])}
        """The nodes on which a rank can stay only by taking another GPU."""
        self._free: dict[str, FreeResources] = {}
        """What is left on each node where a rank has tried to stay."""
        self.placed: dict[int, Rank] = {}

    def stay(self, number: int) -> bool:
        """No other job has a claim to what the rank has just given up, but one may have to the node's other GPUs."""
        rank = self._ranks[number]
        if rank.status.is_lost or not self._lets_stay(node := self._state.nodes[rank.node]):
            return False
        if rank.node not in self._free:
            claimed = self._claimed.get(rank.node, {}) if rank.node in self._changing_cards else {}
            reserved = {GPU: claimed[GPU]} if GPU in claimed else {}
            self._free[rank.node] = self._demand.stretched(self._free_on(node, reserved))
        if fits := self._free[rank.node].capacity(self._demand.bundle) > 0:
            self.placed[number] = self._free[rank.node].take(rank.node, self._demand.bundle)
        return fits

    def move(self, numbers: list[int], unfit: Collection[str | None]) -> bool:
        terms, bundle = self._demand.gang, self._demand.bundle
        gang = {*self._cards, *(rank.node for rank in self.placed.values())}
        each = 1 if terms.placement == "STRICT_SPREAD" else terms.workers_per_node
        leaves_too_few = each and any(self._ranks[number].node in gang for number in numbers)
        if terms.placement == "STRICT_PACK" or leaves_too_few:
            return False
        claimed, left = self._claimed, numbers[::-1]
        barred = {*unfit, *(name for name in self._free if claimed.get(name))}
        for name in self._candidates(gang, barred | gang if each else barred):
            free = self._free.get(name) or self._free_on(self._state.nodes[name], claimed.get(name, {}))
            if (room := free.capacity(bundle)) >= (each or 1):
                for _ in range(min(each or room, len(left))):
                    self.placed[left.pop()] = free.take(name, bundle)
            if not left:
                return True
        return False

    def _candidates(self, gang: set[str], barred: set[str | None]) -> list[str]:
        nodes, demand, suspects = self._state.nodes, self._demand, set(self._job.suspects)
        switches = {nodes[name].info.labels.get(TOPOLOGY) for name in gang}
        groups = (group for group in self._pool.nodes.groups.values() if self._can_run(nodes[group.names[0]]))
        # A node outside the gang comes first, so that the gang can still lose a node and keep its state.
        ranked = sorted(
            (name in suspects, nodes[name].info.labels.get(TOPOLOGY) not in switches, name in gang, -slots, name)
            for group in groups
            if (slots := demand.slots(group.free))
            for name in group.names
            if name not in barred
        )
        return [name for *_, name in ranked]

    @functools.cached_property
    def _claimed(self) -> dict[str, Resources]:
        """What other jobs have been promised on each node, beyond what their own ranks still hold there."""
        claimed: dict[str, Resources] = {}
        for group in self._pool.job_groups.values():
            entry = self._index.entries[group.jobs[0][1]]
            if group.stage == CLAIMING and entry.job.claim and entry.job is not self._job:
                for name, share in entry.job.claim.shares.items():
                    own = placement.footprint([rank for rank in entry.ranks.get(name, ()) if not rank.status.has_ended])
                    owed = resources.add(share, own.get(name, {}), -1)
                    claimed[name] = resources.add(claimed.get(name, {}), {k: n for k, n in owed.items() if n > 0})
        return claimed

    def _free_on(self, node: Node, reserved: Resources) -> FreeResources:
        free = FreeResources.of(node, reserved)
        free.shared.update(self._cards.get(node.info.name, ()))
        return free

    def _lets_stay(self, node: Node) -> bool:
        """A drained node takes no new job, but lets one go on for as long as it has other ranks there."""
        info = node.info
        is_closed = node.closure and not (node.closure.kind == "drained" and info.name in self._cards)
        return self._can_run(node) and not (is_closed or info.problem or info.ailment or info.leaving)

    def _can_run(self, node: Node) -> bool:
        info = node.info
        return features.LIVE_RECOVERY in info.features and info.pool == self._pool.name and self._demand.selects(info)
