"""Keeps each rank's own state with a peer, its buddy, which is on another node if the gang has one."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from fleet.train import row_log
from fleet.train.torch.recovery.groups import Groups

Kind = Literal["start", "run", "call", "save"]
Site = tuple[tuple[str, int], ...]


class Record(NamedTuple):
    """A rank's own state at the end of a unit of work or, if it `is_entry`, at its start."""

    unit: int
    kind: Kind
    is_entry: bool
    data: bytes
    outline: dict[str, object]
    """What should be the same on all ranks. See `fleet.train.torch.recovery.agreement`."""
    site: Site
    """Where the program asked for a `call`."""


@dataclass
class Trail:
    """What a replacement needs of its predecessor."""

    records: list[Record] = field(default_factory=list)
    """From the last step that all ranks are known to have finished."""
    rows: collections.deque[row_log.Row] = field(default_factory=row_log.new_history)
    previous: Record | None = None
    """The record before those."""
    calls: dict[Site, list[Record]] = field(default_factory=dict)
    """For each place in the program, the earlier calls that it made between the latest two steps that had any."""

    def add(self, record: Record | None, rows: Sequence[row_log.Row] = ()) -> None:
        self.rows.extend(rows)
        if record:
            while self.records and self.records[-1].unit >= record.unit:
                self.records.pop()
            self.records.append(record)

    def forget_before(self, unit: int) -> None:
        earlier = [each for each in self.records if each.unit < unit]
        self.records = self.records[len(earlier) :]
        self.previous = earlier[-1] if earlier else self.previous
        if sites := {each.site for each in earlier if each.kind == "call"}:
            self.calls = self.calls | {site: [each for each in earlier if each.site == site] for site in sites}


def buddies(nodes: Sequence[str]) -> list[int]:
    """Each rank's buddy: the rank in its place on the next node, or the next rank if all are on one."""
    by_node: dict[str, list[int]] = {}
    for rank, node in enumerate(nodes):
        by_node.setdefault(node, []).append(rank)
    groups = list(by_node.values()) if len(by_node) > 1 else [[rank] for rank in range(len(nodes))]
    found = [0] * len(nodes)
    for group, following in zip(groups, [*groups[1:], groups[0]], strict=True):
        for place, rank in enumerate(group):
            found[rank] = following[place % len(following)]
    return found


class Mirror:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self.own = Trail()
        self.wards: dict[int, Trail] = {}
        """The trails of the ranks whose buddy this one is."""
        self.slices: list[int] = []
        """Which slices of the shared state this rank keeps a copy of."""
        self.wants_entries = False
        """This rank's program has talked to others between two steps."""
        self.keeps_entries = False
        """Some rank's has, so all exchange records at the start of each step too."""
        self._peer_wants_entries = False

    def connect(self, nodes: Sequence[str]) -> None:
        """Give the whole trail to a buddy, who may be a new one. Every rank must call it."""
        groups, chosen = self._groups, buddies(nodes)
        groups.links.connect(groups.rank, chosen, groups.gather)
        self.slices = [groups.rank, *(rank for rank, buddy in enumerate(chosen) if buddy == groups.rank)]
        arrived: dict[int, Trail] = groups.links.exchange(self.own)
        self.wards |= arrived
        self._agree_on_entries()
        self.wards = arrived

    def send(self, record: Record | None, rows: list[row_log.Row]) -> list[Record]:
        """Give a record to the buddy, and take and return the wards'. Every rank must call it."""
        self.own.add(record, rows)
        arrived = self._groups.links.exchange((record, rows, self.wants_entries))
        for rank, (theirs, their_rows, wants_entries) in arrived.items():
            self.wards[rank].add(theirs, their_rows)
            self._peer_wants_entries = wants_entries
        return [theirs for theirs, _, _ in arrived.values() if theirs]

    def confirm(self) -> None:
        """Wait until every rank's last record is with its buddy. Of two ranks, each knows what it needs already."""
        if self._groups.size > 2:
            self._agree_on_entries()
        else:
            self.keeps_entries |= self.wants_entries or self._peer_wants_entries

    def _agree_on_entries(self) -> None:
        votes = torch.tensor([int(self.wants_entries or self.keeps_entries)], device="cpu")
        self._groups.own.allreduce([votes]).wait()
        self.keeps_entries = bool(votes)

    def forget_before(self, unit: int) -> None:
        for trail in (self.own, *self.wards.values()):
            trail.forget_before(unit)
