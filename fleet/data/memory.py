"""Blocks for data that the submitter holds, before and after it has gone to storage."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy

from fleet.data import columns
from fleet.data.blocks import Columns
from fleet.model import layout, limits
from fleet.model.errors import DataError
from fleet.store.objects.storage import Storage
from fleet.system import pickles

BLOCK_BYTES = 8 * limits.MIB


@dataclass(frozen=True)
class Numbers:
    first: int
    rows: int

    @property
    def size(self) -> int:
        return 8 * self.rows

    @property
    def identity(self) -> str:
        return repr(self)

    def read(self, start: int, stop: int, names: Sequence[str] | None) -> Iterator[Columns]:
        step = BLOCK_BYTES // 8
        for at in range(start, stop, step):
            yield columns.select({"id": numpy.arange(self.first + at, self.first + min(stop, at + step))}, names)


class Held:
    def __init__(self, held: Columns) -> None:
        self._columns = held
        self.rows, self.size = columns.length(held), columns.size(held)

    @functools.cached_property
    def identity(self) -> str:
        return hashlib.sha256(self._pickled()).hexdigest()

    def read(self, start: int, stop: int, names: Sequence[str] | None) -> Iterator[Columns]:
        yield columns.cut(columns.select(self._columns, names), start, stop)

    def store(self, storage: Storage) -> "Stored":
        key = layout.blob(self.identity)
        if not storage.exists(key):
            storage.put(key, self._pickled())
        return Stored(layout.join(storage.url, key), self.rows, self.size, self.identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return Held, (columns.compact(self._columns),)

    def _pickled(self) -> bytes:
        return bytes(cloudpickle.dumps(columns.compact(self._columns)))


@dataclass(frozen=True)
class Stored:
    url: str
    rows: int
    size: int
    identity: str

    def read(self, start: int, stop: int, names: Sequence[str] | None) -> Iterator[Columns]:
        yield columns.cut(columns.select(_load(self), names), start, stop)


@functools.lru_cache(maxsize=2)  # A small dataset's blocks are all parts of one stored object.
def _load(block: Stored) -> Columns:
    from fleet.data.formats import files

    data = files.read_bytes(block.url)
    if hashlib.sha256(data).hexdigest() != block.identity:
        raise DataError(f"{block.url} is damaged: it does not match its hash; delete it, and submit again")
    loaded: Columns = pickles.loads(data)
    return loaded


def hold(whole: Columns) -> list[Held]:
    rows = columns.length(whole)
    step = max(1, rows * BLOCK_BYTES // max(1, columns.size(whole)))
    return [Held(columns.cut(whole, start, start + step)) for start in range(0, rows, step)]
