"""Assigns a gang's ranks to nodes and GPUs. A gang is placed whole or not at all."""

from collections import Counter
from collections.abc import Callable, Sequence

from fleet.core.scheduler import packing
from fleet.core.scheduler.fitting import TASKS, Demand, FreeResources, Offer
from fleet.model import resources
from fleet.model.attempts import Rank
from fleet.model.nodes import Node
from fleet.model.resources import GPU, UNIT, Resources

Assignment = dict[str, list[int]]
"""For each node, the ranks that go there."""


def max_ranks(demand: Demand, offers: Sequence[Offer]) -> int:
    """The most ranks that the gang could start with, or 0 if it does not fit."""
    if demand.helpers:
        return demand.min_ranks if assign(demand, offers, demand.min_ranks) else 0
    if demand.gang.placement == "STRICT_PACK":
        count = max((offer.slots for offer in offers), default=0)
    else:
        count = sum(offer.slots * len(offer.names) for offer in offers)
    return min(count, demand.max_ranks) if count >= demand.min_ranks else 0


def assign(demand: Demand, offers: Sequence[Offer], workers: int) -> Assignment | None:
    """`workers` is no more than `max_ranks` has allowed. Only a gang with helpers can then fail to fit."""
    if demand.helpers:
        return _assign_with_helpers(demand, offers)
    packs = demand.gang.placement.endswith("PACK") or demand.gang.workers_per_node
    counts = (packing.pack if packs else _spread)(demand, offers, workers)
    assignment, first = {}, 0
    for name, count in counts.items():  # Scripts written for torchrun assume that a node's ranks are consecutive.
        assignment[name], first = list(range(first, first + count)), first + count
    return assignment


def ranks_of(demand: Demand, assignment: Assignment, free_on: Callable[[str], FreeResources]) -> list[Rank]:
    bundles = _bundles(demand, assignment)
    ranks: dict[int, Rank] = {}
    for name, numbers in assignment.items():
        free = free_on(name)
        ranks |= {number: free.take(name, bundles[number]) for number in numbers}
    return [ranks[number] for number in range(len(bundles))]


def reservations(demand: Demand, assignment: Assignment) -> dict[str, Resources]:
    """What to reserve on each node."""
    if not demand.helpers:
        one = rank_reservation(demand.bundle)
        return {name: {key: n * len(numbers) for key, n in one.items()} for name, numbers in assignment.items()}
    bundles = _bundles(demand, assignment)
    return footprint([Rank(name, bundles[number], []) for name, numbers in assignment.items() for number in numbers])


def footprint(ranks: Sequence[Rank]) -> dict[str, Resources]:
    shares: dict[str, Resources] = {}
    for rank in ranks:
        shares[rank.node] = resources.add(shares.get(rank.node, {}), rank_reservation(rank.resources))
    return shares


def rank_reservation(bundle: Resources) -> Resources:
    """What to reserve for one rank. A fraction of a GPU reserves a whole one, since it cannot span several."""
    return {**bundle, TASKS: 1} | ({GPU: max(UNIT, bundle[GPU])} if GPU in bundle else {})


def book(node: Node, rank: Rank, sign: int) -> None:
    """Reserve (+1) or release (-1) a rank's bundle."""
    node.used = resources.add(node.used, rank.resources, sign)
    node.tasks += sign
    for position in rank.gpus:
        node.gpu_used[position] += sign * min(rank.resources[GPU], UNIT)


def _bundles(demand: Demand, assignment: Assignment) -> list[Resources]:
    return [demand.bundle] * (sum(map(len, assignment.values())) - len(demand.helpers)) + demand.helpers


def _spread(demand: Demand, offers: Sequence[Offer], left: int) -> dict[str, int]:
    emptiest = sorted(
        (-offer.free.capacity(demand.bundle), not offer.preferred, name, offer.slots)
        for offer in offers
        for name in offer.names[:left]
    )
    slots = {name: count for _, _, name, count in emptiest[:left]}
    counts: Counter[str] = Counter()
    while left:
        turn = [name for name, count in slots.items() if counts[name] < count][:left]
        assert turn, "more ranks were assigned than fit"
        counts.update(turn)
        left -= len(turn)
    return dict(sorted(counts.items()))


def _assign_with_helpers(demand: Demand, offers: Sequence[Offer]) -> Assignment | None:
    bundles, strategy = [demand.bundle] * demand.min_ranks + demand.helpers, demand.gang.placement
    free_by_node = {name: demand.stretched(offer.free) for offer in offers for name in offer.names[: len(bundles)]}
    # The bundles with the fewest places go first, so that a flexible bundle cannot take another's only place.
    choosiest = sorted(
        enumerate(bundles), key=lambda item: sum(free.capacity(item[1]) for free in free_by_node.values())
    )

    def fill(names: list[str]) -> Assignment | None:
        scratch = {name: free_by_node[name].copy() for name in names}
        chosen: Assignment = {}
        for number, bundle in choosiest:
            fitting = [name for name, free in scratch.items() if free.capacity(bundle)]
            if strategy.endswith("SPREAD"):
                fitting = [name for name in fitting if strategy == "SPREAD" or name not in chosen]
                fitting.sort(key=lambda name: (len(chosen.get(name, ())), -scratch[name].capacity(bundle), name))
            if not fitting:
                return None
            scratch[fitting[0]].take(fitting[0], bundle)
            chosen.setdefault(fitting[0], []).append(number)
        return chosen

    if strategy.endswith("PACK"):
        for name in sorted(free_by_node, key=lambda name: (free_by_node[name].capacity(demand.bundle), name)):
            if whole := fill([name]):
                return whole
    emptiest = sorted(free_by_node, key=lambda name: (-free_by_node[name].capacity(demand.bundle), name))
    return None if strategy == "STRICT_PACK" else fill(emptiest)
