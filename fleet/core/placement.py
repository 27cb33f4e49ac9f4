"""Which nodes and GPUs a gang gets: all of it, or nothing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fleet.model import limits, resources
from fleet.model.resources import CPU, GPU, UNIT, Resources
from fleet.model.spec import Gang, Placement
from fleet.model.state import Node, Rank


@dataclass(slots=True)
class Room:
    """A scratch copy of what one node has free."""

    name: str
    free: Resources
    gpus: list[int]
    tasks: int
    shared: set[int] = field(default_factory=set)
    taken: int = 0

    def capacity(self, bundle: Resources) -> int:
        """How many of this bundle fit."""
        counts = [self.free.get(name, 0) // need for name, need in bundle.items() if name != GPU]
        need = bundle.get(GPU, 0)
        if need >= UNIT:
            counts.append(self.gpus.count(UNIT) // (need // UNIT))
        elif need:
            counts.append(sum(free // need for free in self.gpus))
        return max(0, min([self.tasks, *counts]))

    def take(self, bundle: Resources) -> Rank:
        need = bundle.get(GPU, 0)
        share = min(need, UNIT)
        # Fill the fullest card that fits, to keep whole ones free. But NCCL refuses two ranks of one
        # gang on one card, so a gang's own ranks double up only as a last resort.
        fitting = [position for position, free in enumerate(self.gpus) if free >= share]
        fitting.sort(key=lambda position: (position in self.shared, self.gpus[position]))
        chosen = fitting[: -(-need // UNIT)]
        for position in chosen:
            self.gpus[position] -= share
        self.shared.update(chosen)
        self.free = resources.add(self.free, bundle, -1)
        self.tasks -= 1
        self.taken += 1
        return Rank(self.name, bundle, chosen)

    def copy(self) -> "Room":
        return Room(self.name, self.free, list(self.gpus), self.tasks)


def selected(nodes: Iterable[Node], gang: Gang) -> list[Node]:
    return [node for node in nodes if gang.label_selector.items() <= node.info.labels.items()]


def rooms(nodes: Iterable[Node], bundles: Sequence[Resources], *, emptied: bool = False) -> list[Room]:
    """What the nodes have free now or, if `emptied`, would have with nothing running."""
    found = []
    for node in nodes:
        total = dict(node.info.resources)
        if node.info.stretch:
            total[CPU] = max(total.get(CPU, 0), sum(bundle.get(CPU, 0) for bundle in bundles))
        if emptied:
            found.append(Room(node.info.name, total, [UNIT] * len(node.gpu_used), limits.TASKS_PER_NODE))
        else:
            free, gpus = resources.add(total, node.used, -1), [UNIT - used for used in node.gpu_used]
            found.append(Room(node.info.name, free, gpus, limits.TASKS_PER_NODE - node.tasks))
    return found


def place(bundles: Sequence[Resources], free: Sequence[Room], strategy: Placement) -> list[Rank] | None:
    """One rank for each bundle, or None. `free` is left as it was."""
    if strategy in ("PACK", "STRICT_PACK"):
        tightest_first = sorted(free, key=lambda room: (room.capacity(bundles[0]), room.name))
        for room in tightest_first:
            if ranks := _pack(bundles, [room]):
                return ranks
        if strategy == "STRICT_PACK":
            return None
        return _pack(bundles, sorted(free, key=lambda room: (-room.capacity(bundles[0]), room.name)))
    return _spread(bundles, free, strict=strategy == "STRICT_SPREAD")


def _pack(bundles: Sequence[Resources], free: Sequence[Room]) -> list[Rank] | None:
    scratch = [room.copy() for room in free]
    ranks = {}
    for position in _choosiest_first(bundles, free):
        room = next((room for room in scratch if room.capacity(bundles[position])), None)
        if room is None:
            return None
        ranks[position] = room.take(bundles[position])
    return [ranks[position] for position in range(len(bundles))]


def _choosiest_first(bundles: Sequence[Resources], free: Sequence[Room]) -> Sequence[int]:
    """Or else a bundle that could go anywhere might take the only place of one that could not."""
    if all(bundle == bundles[0] for bundle in bundles):
        return range(len(bundles))
    return sorted(range(len(bundles)), key=lambda position: sum(room.capacity(bundles[position]) for room in free))


def _spread(bundles: Sequence[Resources], free: Sequence[Room], *, strict: bool) -> list[Rank] | None:
    scratch = [room.copy() for room in free]
    placed = {}
    for position in _choosiest_first(bundles, free):
        bundle = bundles[position]
        fitting = [room for room in scratch if room.capacity(bundle) and not (strict and room.taken)]
        if not fitting:
            return None
        emptiest = min(fitting, key=lambda room: (room.taken, -room.capacity(bundle), room.name))
        placed[position] = emptiest.take(bundle)
    ranks = [placed[position] for position in range(len(bundles))]
    if all(bundle == bundles[0] for bundle in bundles):
        # Scripts written for torchrun assume that a node's ranks are consecutive.
        ranks.sort(key=lambda rank: rank.node)
    return ranks


def book(node: Node, rank: Rank, sign: int) -> None:
    """Reserve (+1) or release (-1) a rank's bundle."""
    node.used = resources.add(node.used, rank.resources, sign)
    node.tasks += sign
    for position in rank.gpus:
        node.gpu_used[position] += sign * min(rank.resources[GPU], UNIT)
