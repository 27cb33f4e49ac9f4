"""A pool's open nodes, in lots that are alike, so that a decision costs the same however many there are."""

import bisect
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fleet.core.scheduler import placement
from fleet.core.scheduler.fitting import Need, Room
from fleet.core.scheduler.placement import Offer
from fleet.model import resources
from fleet.model.attempts import Rank
from fleet.model.nodes import Node, NodeInfo
from fleet.model.resources import Resources


@dataclass(eq=False)
class Kind:
    """Nodes with the same resources, labels and features."""

    info: NodeInfo
    empty: Room
    names: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Lot:
    """Nodes of one kind with the same free, and the same set aside."""

    key: tuple[Any, ...]
    kind: Kind
    room: Room
    lendable: Room
    """With what is only held, which a job that will soon be gone may use."""
    names: list[str] = field(default_factory=list)


class Floor:
    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self.nodes = nodes
        self.kinds: dict[tuple[Any, ...], Kind] = {}
        self.lots: dict[tuple[Any, ...], Lot] = {}
        self.total: Resources = {}
        self.version = 0
        """Goes up when a node opens or closes."""
        self._lot_of: dict[str, Lot] = {}
        self._claimed: dict[str, Resources] = {}
        self._held: dict[str, Resources] = {}

    @property
    def size(self) -> int:
        return len(self._lot_of)

    def update(self, name: str, node: Node | None) -> None:
        """`node` is None if it is not open, or not in this pool."""
        old = self._lot_of[name].kind if name in self._lot_of else None
        new = None
        if node:
            key = _kind_key(node.info)
            new = self.kinds.get(key) or self.kinds.setdefault(key, Kind(node.info, Room.empty(node.info)))
        if old is not new:
            self.version += 1
            if old:
                _remove(old.names, name)
                self.total = resources.add(self.total, old.info.resources, -1)
                if not old.names:
                    del self.kinds[_kind_key(old.info)]
            if new:
                bisect.insort(new.names, name)
                self.total = resources.add(self.total, new.info.resources)
        load = (tuple(sorted(node.used.items())), tuple(sorted(node.gpu_used)), node.tasks) if node else None
        self._file(name, load and (new, *load))

    def set_aside(self, shares: Mapping[str, Resources], *, lendable: bool) -> None:
        """For the rest of this pass over the queue."""
        book = self._held if lendable else self._claimed
        for name, share in shares.items():
            if lot := self._lot_of.get(name):
                book[name] = resources.add(book[name], share) if name in book else share
                self._file(name, lot.key[0])

    def end_pass(self) -> None:
        names, self._claimed, self._held = {**self._claimed, **self._held}, {}, {}
        for name in names:
            self._file(name, self._lot_of[name].key[0])

    def room(self, name: str, leaving: Iterable[Rank] = (), *, borrowing: bool = False) -> Room:
        aside = self._claimed.get(name, {})
        if name in self._held and not borrowing:
            aside = resources.add(aside, self._held[name])
        return Room.of(self.nodes[name], aside, leaving)

    def kind_of(self, name: str) -> Kind | None:
        return self._lot_of[name].kind if name in self._lot_of else None

    def slots_on(self, need: Need, name: str, *, borrowing: bool) -> int:
        return need.slots(self._lot_of[name].lendable if borrowing else self._lot_of[name].room)

    def offers(
        self, need: Need, *, borrowing: bool = False, without: Collection[str] = (), liked: Collection[str] = ()
    ) -> list[Offer]:
        found = []
        for lot in self.lots.values():
            room = lot.lendable if borrowing else lot.room
            if (slots := need.slots(room)) and need.selects(lot.kind.info):
                names = lot.names[: need.most + len(need.helpers) + len(without)]
                if without or liked:
                    names = [name for name in names if name not in without and name not in liked]
                    own = [name for name in liked if self._lot_of.get(name) is lot and name not in without]
                    found += [Offer(room, slots, own, liked=True)] * bool(own)
                found += [Offer(room, slots, names)] * bool(names)
        return found

    def usable(self, need: Need) -> list[Kind]:
        return [kind for kind in self.kinds.values() if need.selects(kind.info) and need.slots(kind.empty)]

    def could_hold(self, need: Need) -> bool:
        """If nothing were running."""
        return bool(placement.most(need, [Offer(k.empty, need.slots(k.empty), k.names) for k in self.usable(need)]))

    def _file(self, name: str, base: tuple[Any, ...] | None) -> None:
        if old := self._lot_of.pop(name, None):
            _remove(old.names, name)
            if not old.names:
                del self.lots[old.key]
        if base:
            key = base, tuple(self._claimed.get(name, {}).items()), tuple(self._held.get(name, {}).items())
            if (lot := self.lots.get(key)) is None:
                room = self.room(name)
                lot = self.lots[key] = Lot(key, base[0], room, self.room(name, borrowing=True) if key[2] else room)
            bisect.insort(lot.names, name)
            self._lot_of[name] = lot


class Vacancy:
    """The room that there would be for one gang, if some ranks left."""

    def __init__(self, floor: Floor, need: Need, without: Collection[str] = (), *, borrowing: bool = False) -> None:
        self._floor, self._need, self._without, self._borrowing = floor, need, without, borrowing
        self._kinds = set(floor.usable(need))
        self._leaving: dict[str, list[Rank]] = {}
        self._changed: dict[str, Offer] = {}
        self.slots = sum(offer.slots * len(offer.names) for offer in self.offers())

    def touches(self, name: str) -> bool:
        return self._floor.kind_of(name) in self._kinds and name not in self._without

    def change(self, ranks: Mapping[str, Sequence[Rank]], *, leave: bool = True) -> None:
        """They leave or, after all, stay."""
        for name in filter(self.touches, ranks):
            before = (
                self._changed[name].slots
                if name in self._changed
                else self._floor.slots_on(self._need, name, borrowing=self._borrowing)
            )
            if leave:
                self._leaving.setdefault(name, []).extend(rank for rank in ranks[name] if not rank.status.has_ended)
            else:
                staying = set(map(id, ranks[name]))
                self._leaving[name] = [rank for rank in self._leaving[name] if id(rank) not in staying]
            room = self._floor.room(name, self._leaving[name], borrowing=self._borrowing)
            self._changed[name] = Offer(room, self._need.slots(room), [name])
            self.slots += self._changed[name].slots - before

    def fits(self) -> bool:
        return bool(placement.most(self._need, self.offers())) if self._need.helpers else self.slots >= self._need.least

    def offers(self) -> list[Offer]:
        rest = self._floor.offers(self._need, borrowing=self._borrowing, without={*self._without, *self._changed})
        return [*rest, *(offer for offer in self._changed.values() if offer.slots)]

    def shares(self, workers: int | None = None) -> dict[str, Resources]:
        """Where the gang would go. It must fit."""
        allotment = placement.allot(self._need, self.offers(), workers or self._need.least)
        assert allotment
        return placement.shares_of(self._need, allotment)


def could_ever_hold(nodes: Iterable[Node], pool: str, need: Need) -> bool:
    """Counting nodes that are closed or lost, since they may be back."""
    rooms = [(Room.empty(n.info), n.info.name) for n in nodes if n.info.pool == pool and need.selects(n.info)]
    return bool(
        placement.most(need, [Offer(room, slots, [name]) for room, name in rooms if (slots := need.slots(room))])
    )


def _kind_key(info: NodeInfo) -> tuple[Any, ...]:
    offer = tuple(sorted(info.resources.items())), tuple(sorted(info.labels.items()))
    return *offer, len(info.gpus), info.stretch, tuple(sorted(info.features))


def _remove(names: list[str], name: str) -> None:
    del names[bisect.bisect_left(names, name)]
