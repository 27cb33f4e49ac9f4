"""A file object over chosen byte ranges of a file, which downloads a little ahead of its reader."""

import bisect
import io
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from fleet.data.formats.files import THREADS, File, threads
from fleet.model.limits import KIB, MIB

PIECE_BYTES = 4 * MIB
_WINDOW_BYTES = 16 * MIB

Span = tuple[int, int]


class Ranges(io.RawIOBase):
    """Each span is expected to be read from front to back, in any interleaving: a Parquet file's columns are.

    Pieces depend on the spans alone, so that ranks which read the same block share them in the cache.
    """

    def __init__(self, file: File, spans: Iterable[Span], *, scanning: bool = False) -> None:
        self._file, self._scanning, self._position = file, scanning, 0
        self._fetched: dict[int, Future[bytes]] = {}
        self._pool = threads(file.url)
        self._pieces: list[tuple[int, int, range]] = []  # Start, stop, and the numbers of its lane's pieces.
        wanted = sorted(spans)
        step = min(PIECE_BYTES, max(_WINDOW_BYTES // max(len(wanted), 1), 256 * KIB))
        lanes = _joined(wanted)
        self._ahead = max(1, THREADS // 2 // max(len(lanes), 1))
        for start, stop in lanes:
            starts = range(start, stop, step if stop - start > PIECE_BYTES else PIECE_BYTES)
            lane = range(len(self._pieces), len(self._pieces) + len(starts))
            self._pieces += [(first, min(first + starts.step, stop), lane) for first in starts]
        for number, (_, _, lane) in enumerate(self._pieces):
            if number == lane.start:
                self._fetch(number)

    def read(self, size: int = -1, /) -> bytes:
        stop = self._file.size if size < 0 else min(self._position + size, self._file.size)
        parts = []
        while self._position < stop:
            parts.append(self._next(stop))
            self._position += len(parts[-1])
        return b"".join(parts)

    def readinto(self, buffer: Any, /) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if hasattr(self, "_pool"):
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._fetched.clear()
        super().close()

    def _next(self, stop: int) -> bytes:
        number = bisect.bisect_right(self._pieces, self._position, key=lambda piece: piece[0]) - 1
        if number < 0 or self._position >= self._pieces[number][1]:
            return self._file.read(self._position, stop, scanning=self._scanning)
        start, _, lane = self._pieces[number]
        if number > lane.start:
            self._fetched.pop(number - 1, None)
        for coming in range(number, min(number + 1 + self._ahead, lane.stop)):
            self._fetch(coming)
        return self._fetched[number].result()[self._position - start : stop - start]

    def _fetch(self, number: int) -> None:
        if number not in self._fetched:
            start, stop, _ = self._pieces[number]
            self._fetched[number] = self._pool.submit(self._file.read, start, stop, scanning=self._scanning)


def _joined(spans: list[Span]) -> list[Span]:
    """Small neighbours share a request, even across the few bytes that some writers put between columns."""
    joined: list[Span] = []
    for start, stop in spans:
        if joined and start - joined[-1][1] <= KIB and stop - joined[-1][0] <= PIECE_BYTES:
            joined[-1] = (joined[-1][0], stop)
        else:
            joined.append((start, stop))
    return joined
