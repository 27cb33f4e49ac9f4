"""What one node has free, and what one gang needs of it."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fleet.model import features, limits, resources
from fleet.model.attempts import Rank
from fleet.model.nodes import Node, NodeInfo
from fleet.model.resources import CPU, GPU, UNIT, Resources
from fleet.model.spec import Gang, JobSpec

TASKS = ""
"""In what is set aside on a node: a count of ranks. No resource has this name."""

_SHAPE = operator.attrgetter(*Gang.model_fields)


@dataclass(slots=True)
class Room:
    """A scratch copy of what one node has free."""

    free: Resources
    gpus: list[int]
    tasks: int
    stretch: int | None = None
    """All of its CPUs, if it takes a gang that needs more."""
    shared: set[int] = field(default_factory=set)

    @classmethod
    def empty(cls, info: NodeInfo) -> "Room":
        stretch = info.resources.get(CPU, 0) if info.stretch else None
        return cls(dict(info.resources), [UNIT] * len(info.gpus), limits.TASKS_PER_NODE, stretch)

    @classmethod
    def of(cls, node: Node, aside: Mapping[str, int], leaving: Iterable[Rank] = ()) -> "Room":
        """Once those ranks have left, and without what is set aside for other jobs."""
        room = cls.empty(node.info)
        for name, used in node.used.items():
            room.free[name] = room.free.get(name, 0) - used
        room.gpus, room.tasks = [UNIT - used for used in node.gpu_used], room.tasks - node.tasks
        for rank in leaving:
            room.tasks += 1
            for name, amount in rank.resources.items():
                room.free[name] += amount
            for position in rank.gpus:
                room.gpus[position] += min(rank.resources[GPU], UNIT)
        if aside:
            room.free, room.tasks = resources.add(room.free, aside, -1), room.tasks - aside.get(TASKS, 0)
            owed = aside.get(GPU, 0)
            for position in sorted(range(len(room.gpus)), key=room.gpus.__getitem__, reverse=True):
                owed, room.gpus[position] = max(0, owed - room.gpus[position]), max(0, room.gpus[position] - owed)
        return room

    def capacity(self, bundle: Resources) -> int:
        """How many of this bundle fit."""
        count = self.tasks
        for name, need in bundle.items():
            if name != GPU:
                count = min(count, self.free.get(name, 0) // need)
            elif need >= UNIT:
                count = min(count, self.gpus.count(UNIT) // (need // UNIT))
            else:
                count = min(count, sum(free // need for free in self.gpus))
        return max(0, count)

    def take(self, name: str, bundle: Resources) -> Rank:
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
        return Rank(name, bundle, chosen)

    def copy(self) -> "Room":
        return Room(self.free, list(self.gpus), self.tasks, self.stretch)


class Need:
    """A gang's shape. An elastic one is judged by its least size."""

    def __init__(self, gang: Gang, more_features: Iterable[str] = ()) -> None:
        self.features = frozenset(more_features) | (features.required(gang) if isinstance(gang, JobSpec) else set())
        self.gang, self.shape = gang, repr((_SHAPE(gang), sorted(self.features)))
        self.bundle, *self.helpers = gang.bundles(1)
        self.least, self.most = gang.min_workers or gang.workers, gang.workers
        self.total = self.total_for(self.least)
        self.main = GPU if GPU in self.total else CPU
        """What it is measured in."""

    def at_least(self, workers: int) -> "Need":
        return Need(self.gang.model_copy(update={"min_workers": workers}), self.features)

    def total_for(self, workers: int) -> Resources:
        total = resources.add({}, self.bundle, workers)
        for helper in self.helpers:
            total = resources.add(total, helper)
        return total

    def selects(self, info: NodeInfo) -> bool:
        return self.gang.label_selector.items() <= info.labels.items() and self.features.issubset(info.features)

    def stretched(self, room: Room) -> Room:
        if room.stretch is None or (extra := self.total.get(CPU, 0) - room.stretch) <= 0:
            return room
        return Room(resources.add(room.free, {CPU: extra}), room.gpus, room.tasks)

    def slots(self, room: Room) -> int:
        """How many of its ranks could go there. With helpers, it says only whether any of its bundles could."""
        room = self.stretched(room)
        if self.helpers:
            return int(any(room.capacity(bundle) for bundle in (self.bundle, *self.helpers)))
        count, strategy = room.capacity(self.bundle), self.gang.placement
        return (
            min(count, 1) if strategy == "STRICT_SPREAD" else count * (strategy != "STRICT_PACK" or count >= self.least)
        )
