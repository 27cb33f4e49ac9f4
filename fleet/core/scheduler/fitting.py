"""Fits a gang's resource demand to one node's free resources."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fleet.core.scheduler.node_needs import NodeNeeds
from fleet.model import features, limits, resources
from fleet.model.attempts import Rank
from fleet.model.nodes import Node, NodeInfo
from fleet.model.resources import CPU, GPU, UNIT, Resources
from fleet.model.spec import Gang, JobSpec

TASKS = ""
"""The key under which a reservation counts its ranks. No resource has this name."""

_SHAPE = operator.attrgetter(*Gang.model_fields)


@dataclass(slots=True)
class FreeResources:
    """A scratch copy of what one node has free."""

    amounts: Resources
    gpus: list[int]
    tasks: int
    stretch: int | None = None
    """The node's total of CPUs, if the node accepts a gang that needs more than that."""
    shared: set[int] = field(default_factory=set)
    """The GPUs that the gang which is being placed has taken so far."""

    @classmethod
    def empty(cls, info: NodeInfo) -> "FreeResources":
        stretch = info.resources.get(CPU, 0) if info.stretch else None
        return cls(dict(info.resources), info.usable([UNIT] * len(info.gpus)), limits.TASKS_PER_NODE, stretch)

    @classmethod
    def of(cls, node: Node, reserved: Mapping[str, int], leaving: Iterable[Rank] = ()) -> "FreeResources":
        """What the node would have free once `leaving` have exited, less what is reserved for other jobs."""
        free = cls.empty(node.info)
        for name, used in node.used.items():
            free.amounts[name] = free.amounts.get(name, 0) - used
        free.gpus, free.tasks = [UNIT - used for used in node.gpu_used], free.tasks - node.tasks
        for rank in leaving:
            free.tasks += 1
            for name, amount in rank.resources.items():
                free.amounts[name] += amount
            for position in rank.gpus:
                free.gpus[position] += min(rank.resources[GPU], UNIT)
        if node.info.withheld_gpus:
            free.gpus = node.info.usable(free.gpus)
        if reserved:
            free.amounts, free.tasks = resources.add(free.amounts, reserved, -1), free.tasks - reserved.get(TASKS, 0)
            owed = reserved.get(GPU, 0)
            for position in sorted(range(len(free.gpus)), key=free.gpus.__getitem__, reverse=True):
                owed, free.gpus[position] = max(0, owed - free.gpus[position]), max(0, free.gpus[position] - owed)
        return free

    def capacity(self, bundle: Resources) -> int:
        """How many of this bundle fit."""
        count = self.tasks
        for name, wanted in bundle.items():
            if name != GPU:
                count = min(count, self.amounts.get(name, 0) // wanted)
            elif wanted >= UNIT:
                count = min(count, self.gpus.count(UNIT) // (wanted // UNIT))
            else:
                count = min(count, sum(units // wanted for units in self.gpus))
        return max(0, count)

    def take(self, name: str, bundle: Resources) -> Rank:
        wanted = bundle.get(GPU, 0)
        share = min(wanted, UNIT)
        # Fill the fullest card that fits, to keep whole ones free. But NCCL refuses two ranks of one
        # gang on one card, so a gang's own ranks double up only as a last resort.
        fitting = [position for position, units in enumerate(self.gpus) if units >= share]
        fitting.sort(key=lambda position: (position in self.shared, self.gpus[position]))
        chosen = fitting[: -(-wanted // UNIT)]
        for position in chosen:
            self.gpus[position] -= share
        self.shared.update(chosen)
        self.amounts = resources.add(self.amounts, bundle, -1)
        self.tasks -= 1
        return Rank(name, bundle, chosen)

    def copy(self) -> "FreeResources":
        return FreeResources(self.amounts, list(self.gpus), self.tasks, self.stretch)


@dataclass(slots=True)
class Offer:
    """Nodes that each have the same resources free, in which `slots` ranks of the gang fit."""

    free: FreeResources
    slots: int
    names: list[str]
    topology: str = ""
    preferred: bool = False
    """These nodes have the job's checkpoint in their cache, or the job has a claim on them."""


class Demand:
    """All that a gang needs of its nodes. An elastic gang is measured at its smallest size."""

    def __init__(self, gang: Gang, more_features: Iterable[str] = (), needs: NodeNeeds | None = None) -> None:
        self.features = frozenset(more_features) | (features.required(gang) if isinstance(gang, JobSpec) else set())
        self.needs = needs or (NodeNeeds.of(gang) if isinstance(gang, JobSpec) else NodeNeeds())
        self.gang, self.shape = gang, repr((_SHAPE(gang), sorted(self.features), self.needs))
        self.bundle, *self.helpers = gang.bundles(1)
        self.min_ranks, self.max_ranks = gang.min_workers or gang.workers, gang.workers
        self.total = self.total_for(self.min_ranks)
        self.main_resource = GPU if GPU in self.total else CPU
        """The resource in which its size is compared with shares, quotas and other jobs."""

    def at_least(self, workers: int) -> "Demand":
        return Demand(self.gang.model_copy(update={"min_workers": workers}), self.features, self.needs)

    def round_down(self, workers: int) -> int:
        """The largest size that the gang can have, up to this one."""
        return workers - workers % (self.gang.workers_per_node or 1)

    def total_for(self, workers: int) -> Resources:
        total = resources.add({}, self.bundle, workers)
        for helper in self.helpers:
            total = resources.add(total, helper)
        return total

    def selects(self, info: NodeInfo) -> bool:
        """Whether the node could run the job, given the resources. Every decision asks this, and nothing else."""
        has_labels = self.gang.label_selector.items() <= info.labels.items()
        return has_labels and self.features.issubset(info.features) and self.needs.obstacle(info) is None

    def stretched(self, free: FreeResources) -> FreeResources:
        if free.stretch is None or (extra := self.total.get(CPU, 0) - free.stretch) <= 0:
            return free
        return FreeResources(resources.add(free.amounts, {CPU: extra}), free.gpus, free.tasks)

    def slots(self, free: FreeResources) -> int:
        """How many ranks fit on such a node. For a gang with helpers, it is 1 if any of its bundles fits."""
        free = self.stretched(free)
        if self.helpers:
            return int(any(free.capacity(bundle) for bundle in (self.bundle, *self.helpers)))
        count, strategy = free.capacity(self.bundle), self.gang.placement
        if each := self.gang.workers_per_node:
            return each if count >= each else 0
        if strategy == "STRICT_SPREAD":
            return min(count, 1)
        return 0 if strategy == "STRICT_PACK" and count < self.min_ranks else count
