"""Groups a pool's open nodes by what they have free, so that a decision's cost does not grow with their number."""

import bisect
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fleet.core.scheduler import placement
from fleet.core.scheduler.fitting import Demand, FreeResources, Offer
from fleet.model import resources
from fleet.model.attempts import Rank
from fleet.model.nodes import TOPOLOGY, Node, NodeInfo
from fleet.model.resources import Resources


@dataclass(eq=False)
class NodeType:
    """Nodes with the same resources, labels, features, programs and mounts."""

    info: NodeInfo
    empty: FreeResources
    names: list[str] = field(default_factory=list)

    @property
    def topology(self) -> str:
        return self.info.labels.get(TOPOLOGY, "")


@dataclass(eq=False)
class NodeGroup:
    """Nodes with equal hardware, free resources and reservations. The scheduler tries one for the whole group."""

    key: tuple[Any, ...]
    node_type: NodeType
    free: FreeResources
    free_for_backfill: FreeResources
    """This includes what is held for a waiting job, which a job with a short time limit may use."""
    names: list[str] = field(default_factory=list)


class PoolNodes:
    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self.node_types: dict[tuple[Any, ...], NodeType] = {}
        self.groups: dict[tuple[Any, ...], NodeGroup] = {}
        self.total: Resources = {}
        self.version = 0
        """Goes up when a node opens or closes."""
        self._group_of: dict[str, NodeGroup] = {}
        self._claimed: dict[str, Resources] = {}
        self._held: dict[str, Resources] = {}

    @property
    def size(self) -> int:
        return len(self._group_of)

    def update(self, name: str, node: Node | None) -> None:
        """`node` is None if it is not open, or not in this pool."""
        old, new = self.type_of(name), None
        if node:
            key = _type_key(node.info)
            if (new := self.node_types.get(key)) is None:
                new = self.node_types[key] = NodeType(node.info, FreeResources.empty(node.info))
        if old is not new:
            self.version += 1
            if old:
                _remove(old.names, name)
                self.total = resources.add(self.total, old.info.resources, -1)
                if not old.names:
                    del self.node_types[_type_key(old.info)]
            if new:
                bisect.insort(new.names, name)
                self.total = resources.add(self.total, new.info.resources)
        cards = tuple(sorted(node.info.usable(node.gpu_used))) if node else ()
        self._regroup(name, (new, tuple(sorted(node.used.items())), cards, node.tasks) if node else None)

    def reserve(self, shares: Mapping[str, Resources], *, allow_backfill: bool) -> None:
        """Keep resources from other jobs for the rest of this pass over the queue."""
        reservations = self._held if allow_backfill else self._claimed
        for name, share in shares.items():
            if group := self._group_of.get(name):
                reservations[name] = resources.add(reservations[name], share) if name in reservations else share
                self._regroup(name, group.key[0])

    def end_pass(self) -> None:
        names, self._claimed, self._held = {**self._claimed, **self._held}, {}, {}
        for name in names:
            self._regroup(name, self._group_of[name].key[0])

    def free_on(self, name: str, leaving: Iterable[Rank] = (), *, backfilling: bool = False) -> FreeResources:
        reserved = self._claimed.get(name, {})
        if name in self._held and not backfilling:
            reserved = resources.add(reserved, self._held[name])
        return FreeResources.of(self._nodes[name], reserved, leaving)

    def type_of(self, name: str) -> NodeType | None:
        return self._group_of[name].node_type if name in self._group_of else None

    def slots_on(self, demand: Demand, name: str, *, backfilling: bool) -> int:
        return demand.slots(self._group_of[name].free_for_backfill if backfilling else self._group_of[name].free)

    def offers(
        self,
        demand: Demand,
        *,
        backfilling: bool = False,
        without: Collection[str] = (),
        preferred: Collection[str] = (),
    ) -> list[Offer]:
        found = []
        for group in self.groups.values():
            free = group.free_for_backfill if backfilling else group.free
            if (slots := demand.slots(free)) and demand.selects(group.node_type.info):
                names = group.names[: demand.max_ranks + len(demand.helpers) + len(without)]
                if without or preferred:
                    names = [name for name in names if name not in without and name not in preferred]
                    own = [name for name in preferred if self._group_of.get(name) is group and name not in without]
                    if own:
                        found.append(Offer(free, slots, own, group.node_type.topology, preferred=True))
                if names:
                    found.append(Offer(free, slots, names, group.node_type.topology))
        return found

    def usable(self, demand: Demand) -> list[NodeType]:
        return [each for each in self.node_types.values() if demand.selects(each.info) and demand.slots(each.empty)]

    def could_hold(self, demand: Demand) -> bool:
        """Whether the gang would fit if nothing were running."""
        offers = [Offer(each.empty, demand.slots(each.empty), each.names) for each in self.usable(demand)]
        return bool(placement.max_ranks(demand, offers))

    def _regroup(self, name: str, base: tuple[Any, ...] | None) -> None:
        if old := self._group_of.pop(name, None):
            _remove(old.names, name)
            if not old.names:
                del self.groups[old.key]
        if base:
            key = base, tuple(self._claimed.get(name, {}).items()), tuple(self._held.get(name, {}).items())
            if (group := self.groups.get(key)) is None:
                free = self.free_on(name)
                for_backfill = self.free_on(name, backfilling=True) if key[2] else free
                group = self.groups[key] = NodeGroup(key, base[0], free, for_backfill)
            bisect.insort(group.names, name)
            self._group_of[name] = group


class FitSimulation:
    """Works out whether one gang would fit, and where, if chosen ranks of other jobs were to exit."""

    def __init__(
        self, nodes: PoolNodes, demand: Demand, without: Collection[str] = (), *, backfilling: bool = False
    ) -> None:
        self._pool_nodes, self._demand, self._without, self._backfilling = nodes, demand, without, backfilling
        self._node_types = set(nodes.usable(demand))
        self._leaving: dict[str, list[Rank]] = {}
        self._changed: dict[str, Offer] = {}
        self.slots = sum(offer.slots * len(offer.names) for offer in self.offers())

    def can_use(self, name: str) -> bool:
        return self._pool_nodes.type_of(name) in self._node_types and name not in self._without

    def change(self, ranks: Mapping[str, Sequence[Rank]], *, leave: bool = True) -> None:
        """Suppose that these ranks exit or, with `leave=False`, that they stay after all."""
        for name in filter(self.can_use, ranks):
            if name in self._changed:
                self.slots -= self._changed[name].slots
            else:
                self.slots -= self._pool_nodes.slots_on(self._demand, name, backfilling=self._backfilling)
            if leave:
                self._leaving.setdefault(name, []).extend(rank for rank in ranks[name] if not rank.status.has_ended)
            else:
                staying = set(map(id, ranks[name]))
                self._leaving[name] = [rank for rank in self._leaving[name] if id(rank) not in staying]
            free = self._pool_nodes.free_on(name, self._leaving[name], backfilling=self._backfilling)
            node_type = self._pool_nodes.type_of(name)
            assert node_type
            self._changed[name] = Offer(free, self._demand.slots(free), [name], node_type.topology)
            self.slots += self._changed[name].slots

    def fits(self) -> bool:
        if self._demand.helpers:
            return bool(placement.max_ranks(self._demand, self.offers()))
        return self.slots >= self._demand.min_ranks

    def offers(self) -> list[Offer]:
        without = {*self._without, *self._changed}
        rest = self._pool_nodes.offers(self._demand, backfilling=self._backfilling, without=without)
        return [*rest, *(offer for offer in self._changed.values() if offer.slots)]

    def reservations(self, workers: int | None = None) -> dict[str, Resources]:
        """What to reserve on each node for the gang, which must fit."""
        assignment = placement.assign(self._demand, self.offers(), workers or self._demand.min_ranks)
        assert assignment
        return placement.reservations(self._demand, assignment)


def could_ever_hold(nodes: Iterable[Node], pool: str, demand: Demand) -> bool:
    """Whether the gang would fit on the pool's nodes if they were empty. Closed nodes and withheld GPUs count too."""
    infos = (node.info for node in nodes if node.info.pool == pool and demand.selects(node.info))
    empty = {info.name: FreeResources.empty(replace(info, withheld_gpus={})) for info in infos}
    offers = [Offer(free, slots, [name]) for name, free in empty.items() if (slots := demand.slots(free))]
    return bool(placement.max_ranks(demand, offers))


def _type_key(info: NodeInfo) -> tuple[Any, ...]:
    offer = tuple(sorted(info.resources.items())), tuple(sorted(info.labels.items()))
    environments = repr((info.lacks, info.mount_roots, info.missing_paths))
    return *offer, len(info.gpus), len(info.withheld_gpus), info.stretch, tuple(sorted(info.features)), environments


def _remove(names: list[str], name: str) -> None:
    del names[bisect.bisect_left(names, name)]
