"""Shuffling a group of blocks that is larger than the memory allowed, by way of a temporary file."""

import pickle
import tempfile
from collections.abc import Iterator

import cloudpickle
import numpy

from fleet.data import columns
from fleet.data.blocks import Columns
from fleet.data.plan import EpochOrder
from fleet.data.position import Spans
from fleet.model import limits
from fleet.model.errors import DataError

_ROUND_ROWS = 65_536
_LEAST_WRITE_BYTES = 2 * limits.MIB


class SpilledGroup:
    """Reads each block once and scatters its rows into buckets on disk, then shuffles one bucket at a time in memory.

    Only the buckets that hold `wanted` positions are written. The file has no name, so it cannot be left behind.
    """

    def __init__(
        self, order: EpochOrder, group: int, wanted: Spans, pieces: Iterator[Columns], window_bytes: int
    ) -> None:
        self._order, self._group, self._wanted, self._pieces = order, group, wanted, pieces
        first, last = order.span(group)
        self._rows, count = last - first, order.buckets[group]
        sizes = self._rows // count + (numpy.arange(count) < self._rows % count)
        self._edges = (first + numpy.concatenate([[0], numpy.cumsum(sizes)])).tolist()
        self._offsets: dict[int, list[int]] = {
            bucket: [] for bucket in range(count) if wanted.within(*self._edges[bucket : bucket + 2])
        }
        self._rng, self._assigned, self._labels = order.random(group), 0, numpy.zeros(0, int)
        self._held: list[Columns] = []
        self._held_bytes, self._write_bytes = 0, max(window_bytes // 2, _LEAST_WRITE_BYTES)
        self._read_rows = 0
        self._file = tempfile.TemporaryFile(prefix="fleet-shuffle-")  # noqa: SIM115

    def fill(self, fraction: float) -> None:
        """Read until this fraction of the group's rows has been read."""
        while fraction >= 1 or self._read_rows < fraction * self._rows:
            if (piece := next(self._pieces, None)) is None:
                self._write()
                return
            self._held.append(piece)
            self._held_bytes += columns.size(piece)
            self._read_rows += columns.length(piece)
            if self._held_bytes >= self._write_bytes:
                self._write()

    def buckets(self) -> Iterator[tuple[int, Columns, numpy.ndarray]]:
        """Each wanted bucket's first position, its rows, and the order to give them in."""
        for bucket, offsets in self._offsets.items():
            rows = columns.concat([self._load(offset) for offset in offsets])
            yield self._edges[bucket], rows, self._order.random(self._group, bucket).permutation(columns.length(rows))

    def close(self) -> None:
        self._file.close()

    def _load(self, offset: int) -> Columns:
        self._file.seek(offset)
        rows: Columns = pickle.load(self._file)
        return rows

    def _write(self) -> None:
        rows = columns.concat(self._held)
        self._held, self._held_bytes = [], 0
        labels = self._next_labels(columns.length(rows))
        by_bucket = numpy.argsort(labels, kind="stable")
        edges = numpy.searchsorted(labels[by_bucket], numpy.arange(len(self._edges), dtype=labels.dtype))
        try:
            for bucket, offsets in self._offsets.items():
                if len(chosen := by_bucket[edges[bucket] : edges[bucket + 1]]):
                    offsets.append(self._file.tell())
                    cloudpickle.dump(columns.take(rows, chosen), self._file)
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"random_shuffle cannot write its temporary file in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a disk with more room"
            ) from None

    def _next_labels(self, rows: int) -> numpy.ndarray:
        """The bucket of each of the next rows. Rows are assigned in whole rounds, so buckets' sizes are known ahead."""
        count = len(self._edges) - 1
        parts, have = [self._labels], len(self._labels)
        while have < rows:
            size = min(-(-_ROUND_ROWS // count) * count, self._rows - self._assigned)
            parts.append(self._rng.permutation(size) % count)
            have, self._assigned = have + size, self._assigned + size
        labels = numpy.concatenate(parts, dtype=numpy.min_scalar_type(count), casting="unsafe")
        self._labels = labels[rows:]
        return labels[:rows]
