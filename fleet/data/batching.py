"""Streams of rows: cutting them to size, and reading them ahead."""

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator

from fleet.data import columns
from fleet.data.blocks import Columns

_PIECES_AHEAD = 64
_running: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()


def rebatch(pieces: Iterable[Columns], rows: int) -> Iterator[Columns]:
    """The same rows in batches of this many. The last may be shorter."""
    held: list[Columns] = []
    count = 0
    for piece in pieces:
        at, length = 0, columns.length(piece)
        while count + length - at >= rows:
            part = columns.cut(piece, at, at := at + rows - count)
            yield columns.concat([*held, part]) if held else part
            held, count = [], 0
        if at < length:
            held.append(columns.cut(piece, at, length))
            count += length - at
    if held:
        yield columns.concat(held)


def gather(pieces: Iterable[Columns], size: int) -> Iterator[Columns]:
    """The same rows in pieces of at least this many bytes."""
    held: list[Columns] = []
    filled = 0
    for piece in pieces:
        held.append(piece)
        filled += columns.size(piece)
        if filled >= size:
            yield columns.concat(held)
            held, filled = [], 0
    if held:
        yield columns.concat(held)


class Prefetcher:
    """Reads ahead in a thread: at least `rows`, and on up to `wanted_bytes`, but never past `most_bytes`."""

    def __init__(
        self, pieces: Iterator[Columns], stopped: threading.Event, rows: int, wanted_bytes: int, most_bytes: float
    ) -> None:
        self._stopped, self._rows, self._wanted, self._most = stopped, rows, wanted_bytes, most_bytes
        self._ahead: deque[tuple[Columns, int, int]] = deque()
        self._changed = threading.Condition()
        self._ended = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._fill, args=[pieces], name="fleet-data", daemon=True)
        self._thread.start()
        _running.add(self)

    def __iter__(self) -> Iterator[Columns]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ahead or self._ended)
                if not self._ahead:
                    break
                piece = self._ahead.popleft()[0]
                self._changed.notify_all()
            yield piece
        if self._error:
            raise self._error

    def close(self) -> None:
        self._stopped.set()
        # A fork has no such thread, and the collector may close a pass from within the thread itself.
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            with self._changed:
                self._changed.notify_all()
            self._thread.join(5)

    def _fill(self, pieces: Iterator[Columns]) -> None:
        try:
            for piece in pieces:
                entry = piece, columns.length(piece), columns.size(piece)
                with self._changed:
                    self._ahead.append(entry)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._stopped.is_set() or self._has_room())
                if self._stopped.is_set():
                    return
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _has_room(self) -> bool:
        rows, size = sum(entry[1] for entry in self._ahead), sum(entry[2] for entry in self._ahead)
        wanted = rows < self._rows or (size < self._wanted and len(self._ahead) < _PIECES_AHEAD)
        return not self._ahead or (wanted and size < self._most)


@atexit.register
def _close_all() -> None:
    """A thread that is still inside Arrow when the interpreter ends aborts the process."""
    for prefetcher in list(_running):
        prefetcher.close()
