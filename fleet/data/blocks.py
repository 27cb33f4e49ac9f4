"""The interface of every source: blocks whose row counts are known, and that any process can read."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

Columns = dict[str, Any]
"""Equally long columns by name. Each is a numpy array, or a pyarrow Array."""


class Block(Protocol):
    """A run of rows. A block is sent to every rank, so it holds where its rows are, and not the rows."""

    @property
    def rows(self) -> int: ...

    @property
    def size(self) -> int:
        """Roughly how many bytes its rows take in memory."""

    @property
    def identity(self) -> str:
        """The same for the same rows, in any process and on any day."""

    def read(self, start: int, stop: int, names: Sequence[str] | None) -> Iterator[Columns]:
        """Exactly those rows, in order, in pieces of a few MiB. `names` picks and orders the columns."""
