"""Counting a pass's batches in the process group's store, for ranks that each bring their own data.

The store is lost when ranks are replaced. Each rank knows its own entries, and writes them to the new store.
"""

import collections
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from fleet.system import torch_internals
from fleet.train.torch import group_store

T = TypeVar("T")

_PASSES_KEPT = 2
"""A replacement may have to finish the pass before the one that its peers are in."""


class Recovery(Protocol):
    @property
    def step(self) -> int: ...

    @property
    def is_between_units(self) -> bool: ...

    def attend(self, error: Exception | None = None) -> bool:
        """Take part in a recovery, if one is due or explains the error. Returns whether one was."""


class Counts(NamedTuple):
    ended: int
    joined: int
    most: int


class Tally:
    """One rank's entries for one pass."""

    def __init__(self, key: str, counted: int = 0, recovery: Recovery | None = None) -> None:
        self.key, self._recovery = key, recovery
        self.counted = counted
        """How many batches the loop has been handed since the ranks began to count."""
        self._own = 0
        self._has_ended = self._has_padded = False
        self.store: Any = None
        self._written: set[str] = set()

    def join(self) -> "Tally":
        self._use(self._write)
        return self

    def count_own_batch(self) -> None:
        self._own = self.counted = self.counted + 1
        self._use(lambda: self._raise_most(self._own - 1))

    def end(self) -> None:
        """This may be called by the garbage collector, so it waits for no recovery. One would write it anyway."""
        self._has_ended = True
        with contextlib.suppress(RuntimeError) if self._recovery else contextlib.nullcontext():
            self._write()

    def note_padding(self) -> None:
        self._has_padded = True
        self._use(self._write)

    def was_padded(self) -> bool:
        return bool(self._use(lambda: self.store.check(["padded"])))

    def counts(self) -> Counts:
        # In this order, so that a rank that has ended has counted all of its batches.
        return Counts(*self._use(lambda: [self.store.add(key, 0) for key in Counts._fields]))

    def move_to_new_store(self) -> None:
        self.store, self._written = None, set()
        self._write()

    def _write(self) -> None:
        """Write whatever the store lacks of this rank's entries."""
        if self.store is None:
            self.store = torch_internals.default_store(f"fleet/lockstep/{self.key}")
        if "joined" not in self._written:
            self._raise_most(self.store.add("most", 0))
        for key, holds in (("joined", True), ("padded", self._has_padded), ("ended", self._has_ended)):
            if holds and key not in self._written:
                self._written.add(key)
                self.store.add(key, 1)

    def _raise_most(self, most: int) -> None:
        """`most` is what the store is thought to have."""
        while most < self._own:
            most = int(self.store.compare_set("most", str(most), str(self._own)))

    def _use(self, request: Callable[[], T]) -> T:
        recovery = self._recovery
        if recovery:
            recovery.attend()
        while True:
            try:
                return request()
            except RuntimeError as error:
                if not (recovery and recovery.attend(error)):
                    raise


class Tallies:
    """Those of one loader."""

    def __init__(self) -> None:
        self._name = ""
        self._recovery: Recovery | None = None
        self._latest: collections.deque[Tally] = collections.deque(maxlen=_PASSES_KEPT)
        self.inherited: tuple[str, int] | None = None
        """The key and the count with which a replacement's next pass goes on."""
        self.open: Tally | None = None
        """That of the pass that is under way, if it outlasts a replacement."""
        self._joins = (0, 0)

    def outlast_replacements(self, name: str, recovery: Recovery) -> None:
        self._name, self._recovery = name, recovery

    def join(self, asked: int) -> Tally:
        recovery = self._recovery
        if not (recovery and recovery.is_between_units):  # A pass inside a unit is begun again with that unit.
            return Tally(group_store.common_key(f"own/{asked}")).join()
        step, number = self._joins
        self._joins = recovery.step, number + 1 if step == recovery.step else 1
        key, counted = self.inherited or (f"{self._name}/{self._joins[0]}/{self._joins[1]}", 0)
        self.inherited = None
        self.open = Tally(key, counted, recovery)
        self._latest.append(self.open)
        return self.open.join()

    def move_to_new_store(self) -> None:
        for tally in self._latest:
            tally.move_to_new_store()
