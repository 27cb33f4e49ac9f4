"""Which nodes and GPUs a gang gets: all of it, or nothing."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fleet.core.scheduler.fitting import TASKS, Need, Room
from fleet.model import resources
from fleet.model.attempts import Rank
from fleet.model.nodes import Node
from fleet.model.resources import CPU, GPU, UNIT, Resources

Allotment = dict[str, list[int]]
"""For each node, the ranks that go there."""


@dataclass(slots=True)
class Offer:
    """Nodes that all have the same room."""

    room: Room
    slots: int
    names: list[str]
    liked: bool = False
    """It has the job's checkpoint in its cache."""


def most(need: Need, offers: Sequence[Offer]) -> int:
    """The most ranks that it could start with, or 0."""
    if need.helpers:
        return need.least if allot(need, offers, need.least) else 0
    if need.gang.placement == "STRICT_PACK":
        count = max((offer.slots for offer in offers), default=0)
    else:
        count = sum(offer.slots * len(offer.names) for offer in offers)
    return min(count, need.most) if count >= need.least else 0


def allot(need: Need, offers: Sequence[Offer], workers: int) -> Allotment | None:
    """`workers` is no more than `most` has allowed. Only a gang with helpers can then fail to fit."""
    if need.helpers:
        return _unequal(need, offers)
    counts = (_pack if need.gang.placement.endswith("PACK") else _spread)(need, offers, workers)
    allotment, first = {}, 0
    for name, count in counts.items():  # Scripts written for torchrun assume that a node's ranks are consecutive.
        allotment[name], first = list(range(first, first + count)), first + count
    return allotment


def ranks_of(need: Need, allotment: Allotment, room_of: Callable[[str], Room]) -> list[Rank]:
    bundles = _bundles(need, allotment)
    ranks: dict[int, Rank] = {}
    for name, numbers in allotment.items():
        room = room_of(name)
        ranks |= {number: room.take(name, bundles[number]) for number in numbers}
    return [ranks[number] for number in range(len(bundles))]


def shares_of(need: Need, allotment: Allotment) -> dict[str, Resources]:
    """What to set aside on each node."""
    if not need.helpers:
        one = share_of(need.bundle)
        return {name: {key: n * len(numbers) for key, n in one.items()} for name, numbers in allotment.items()}
    bundles = _bundles(need, allotment)
    return footprint([Rank(name, bundles[number], []) for name, numbers in allotment.items() for number in numbers])


def footprint(ranks: Sequence[Rank]) -> dict[str, Resources]:
    shares: dict[str, Resources] = {}
    for rank in ranks:
        shares[rank.node] = resources.add(shares.get(rank.node, {}), share_of(rank.resources))
    return shares


def share_of(bundle: Resources) -> Resources:
    """What to set aside for one rank. A fraction keeps a whole card, since scraps of several are no use to it."""
    return {**bundle, TASKS: 1} | ({GPU: max(UNIT, bundle[GPU])} if GPU in bundle else {})


def book(node: Node, rank: Rank, sign: int) -> None:
    """Reserve (+1) or release (-1) a rank's bundle."""
    node.used = resources.add(node.used, rank.resources, sign)
    node.tasks += sign
    for position in rank.gpus:
        node.gpu_used[position] += sign * min(rank.resources[GPU], UNIT)


def _bundles(need: Need, allotment: Allotment) -> list[Resources]:
    return [need.bundle] * (sum(map(len, allotment.values())) - len(need.helpers)) + need.helpers


def _snugness(need: Need, offer: Offer) -> tuple[object, ...]:
    """The least comes first: it leaves whole cards, and then whole nodes, for those who need them."""
    share, room = need.bundle.get(GPU, 0), offer.room
    opens_a_card = 0 < share < UNIT and not any(share <= free < UNIT for free in room.gpus)
    return not offer.liked, opens_a_card, sum(room.gpus), offer.slots, room.free.get(CPU, 0)


def _pack(need: Need, offers: Sequence[Offer], left: int) -> dict[str, int]:
    """The roomiest nodes, for the fewest, until what is left fits on one; and for that, the snuggest."""
    counts: dict[str, int] = {}
    ordered = sorted(offers, key=lambda offer: (-offer.slots, _snugness(need, offer), offer.names[0]))
    for position, offer in enumerate(ordered):
        for used, name in enumerate(offer.names):
            if offer.slots >= left:
                others = [(other, other.names[0]) for other in ordered[position + 1 :] if other.slots >= left]
                last = min([(offer, offer.names[used]), *others], key=lambda pair: (_snugness(need, pair[0]), pair[1]))
                return {**counts, last[1]: left}
            counts[name], left = offer.slots, left - offer.slots
    raise AssertionError("more ranks were allotted than fit")


def _spread(need: Need, offers: Sequence[Offer], left: int) -> dict[str, int]:
    roomiest = sorted(
        (-offer.room.capacity(need.bundle), not offer.liked, name, offer.slots)
        for offer in offers
        for name in offer.names[:left]
    )
    slots = {name: count for _, _, name, count in roomiest[:left]}
    counts: Counter[str] = Counter()
    while left:
        turn = [name for name, count in slots.items() if counts[name] < count][:left]
        assert turn, "more ranks were allotted than fit"
        counts.update(turn)
        left -= len(turn)
    return dict(sorted(counts.items()))


def _unequal(need: Need, offers: Sequence[Offer]) -> Allotment | None:
    bundles, strategy = [need.bundle] * need.least + need.helpers, need.gang.placement
    rooms = {name: need.stretched(offer.room) for offer in offers for name in offer.names[: len(bundles)]}
    # Or else a bundle that could go anywhere might take the only place of one that could not.
    choosiest = sorted(enumerate(bundles), key=lambda item: sum(room.capacity(item[1]) for room in rooms.values()))

    def fill(names: list[str]) -> Allotment | None:
        scratch = {name: rooms[name].copy() for name in names}
        chosen: Allotment = {}
        for number, bundle in choosiest:
            fitting = [name for name, room in scratch.items() if room.capacity(bundle)]
            if strategy.endswith("SPREAD"):
                fitting = [name for name in fitting if strategy == "SPREAD" or name not in chosen]
                fitting.sort(key=lambda name: (len(chosen.get(name, ())), -scratch[name].capacity(bundle), name))
            if not fitting:
                return None
            scratch[fitting[0]].take(fitting[0], bundle)
            chosen.setdefault(fitting[0], []).append(number)
        return chosen

    if strategy.endswith("PACK"):
        for name in sorted(rooms, key=lambda name: (rooms[name].capacity(need.bundle), name)):
            if whole := fill([name]):
                return whole
    roomiest = sorted(rooms, key=lambda name: (-rooms[name].capacity(need.bundle), name))
    return None if strategy == "STRICT_PACK" else fill(roomiest)
