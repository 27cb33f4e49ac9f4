"""A pool's machines, as recorded in storage, which outlasts both the autoscaler and Redis."""

import contextlib
import os
import re
from collections.abc import Iterator

from fleet.capacity.config import ENDING
from fleet.capacity.model import MachineRecord
from fleet.model import codec, layout
from fleet.model.errors import MissingObjectError
from fleet.store import documents
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import in_parallel


class Ledger:
    """A machine's name is its pool's, a random mark that is stored once, and a random ending.

    The mark proves that a machine is this fleet's, even one with no record, in an account that other fleets share.
    """

    def __init__(self, storage: Storage, pool: str) -> None:
        self._storage, self._pool = storage, pool
        self._folder = layout.join("capacity", layout.segment(pool))
        self._marks = storage.children(self._key("marks"))

    def ensure_mark(self) -> None:
        if not self._marks:
            mark = os.urandom(3).hex()
            self._storage.put(self._key("marks", mark), b"")
            self._marks = [mark]

    def owns(self, name: str) -> bool:
        found = re.fullmatch(re.escape(self._pool) + ENDING, name)
        return found is not None and found[1] in self._marks

    def new_names(self) -> Iterator[str]:
        while True:
            yield f"{self._pool}-{min(self._marks, default='')}-{os.urandom(4).hex()}"

    def load(self) -> list[MachineRecord]:
        def read(name: str) -> MachineRecord | None:
            # A machine whose record is damaged is still found by its name.
            with contextlib.suppress(MissingObjectError, documents.DamagedError):
                stored = documents.parse(self._storage.get(self._key("machines", name)), f"the record of {name}")
                return codec.from_document(MachineRecord, stored)
            return None

        return list(filter(None, in_parallel(read, self._storage.children(self._key("machines")))))

    def store(self, records: list[MachineRecord]) -> None:
        if records:
            self._storage.put_all({self._key("machines", each.name): codec.encode(each) for each in records})

    def delete(self, names: list[str]) -> None:
        in_parallel(self._storage.delete, [self._key("machines", name) for name in names])

    def _key(self, *parts: str) -> str:
        return layout.join(self._folder, *parts)
