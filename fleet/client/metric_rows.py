"""Lists the reports and logs in a results feed, without duplicates, and marks those that a restart superseded."""

import contextlib
import itertools
import marshal
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from fleet.model import limits
from fleet.model.errors import FleetError
from fleet.store.documents import Document

_IN_MEMORY_BYTES = 4 * limits.MIB
_BATCH_ROWS = 64

_Point = tuple[float, float]
"""An attempt's number, and how many reports it had made."""


class MetricRows:
    """Makes two passes, `read` and then `mark`, since whether a row is superseded depends on later rows."""

    def __init__(self) -> None:
        self._serials: dict[tuple[int, int], bytearray] = defaultdict(bytearray)
        """For each attempt and rank, a bit for each row that has been read."""
        self._indexes: dict[tuple[str, int], bytearray] = defaultdict(bytearray)
        """For each attempt of a sweep's trials, a bit for each result that has been read."""
        self._restarts: list[tuple[int, _Point]] = []
        """How many rows came before each start of an attempt, and the point that it went on from."""

    def read(self, feed: Iterable[Document]) -> Iterator[Document]:
        count = 0
        for row in feed:
            if row["kind"] == "started":
                origin = row["resume_from"]
                own = origin and origin["job_id"] == row["job_id"]
                self._restarts.append((count, (origin["attempt"], origin["index"]) if own else (0, 0)))
            elif shown := self._shown(row):
                count += 1
                yield shown

    def mark(self, rows: Iterable[Document]) -> Iterator[Document]:
        """A row is superseded once a later attempt starts from before it."""
        earliest: _Point = (math.inf, math.inf)
        ahead = [(math.inf, earliest)]  # The next restart is last, with the earliest point of it and those after it.
        for count, point in reversed(self._restarts):
            earliest = min(earliest, point)
            ahead.append((count, earliest))
        for position, row in enumerate(rows):
            while ahead[-1][0] <= position:
                ahead.pop()
            # A log's index is the number of reports before it.
            row["superseded"] = (row["attempt"], row["index"] + (row["kind"] == "log")) > ahead[-1][1]
            yield row

    def _shown(self, row: Document) -> Document | None:
        if row["kind"] in ("report", "log") and _is_new(self._serials[row["attempt"], row["rank"]], row["serial"]):
            return {key: row[key] for key in ("attempt", "rank", "kind", "index", "time", "metrics")}
        # A trial's report, in its sweep's journal.
        if row["kind"] == "result" and _is_new(self._indexes[row["job"], row["attempt"]], row["index"]):
            shown = {key: row[key] for key in ("job", "attempt", "index", "metrics")}
            return {**shown, "rank": 0, "kind": "report", "time": row["metrics"].get("timestamp")}
        return None


def listed(feed: Iterable[Document]) -> list[Document]:
    rows = MetricRows()
    return list(rows.mark(list(rows.read(feed))))


@contextlib.contextmanager
def spooled(feed: Iterable[Document]) -> Iterator[Callable[[], Iterator[Document]]]:
    """The same rows as `listed`, kept in a file. Each call of the function reads them again, in constant memory."""
    rows = MetricRows()
    unread, sizes = rows.read(feed), []
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
        try:
            while batch := list(itertools.islice(unread, _BATCH_ROWS)):
                sizes.append(file.write(marshal.dumps(batch)))
            file.flush()
        except OSError as error:
            raise FleetError(f"cannot keep the metrics in a temporary file: {error.strerror}; set TMPDIR") from None

        def read_back() -> Iterator[Document]:
            file.seek(0)
            return rows.mark(row for size in sizes for row in marshal.loads(file.read(size)))

        yield read_back


def only_rank(feed: Iterable[Document], rank: int | None) -> Iterator[Document]:
    """The feed without other ranks' reports and logs. A sweep's journal has only rank 0's."""
    for row in feed:
        if rank is None or row["kind"] not in ("report", "log", "result") or row.get("rank", 0) == rank:
            yield row


def _is_new(seen: bytearray, number: int) -> bool:
    """Set bit `number` of `seen`, and return whether it was clear."""
    byte, bit = number // 8, 1 << number % 8
    if byte >= len(seen):
        seen.extend(bytes(byte + 1 - len(seen)))
    new = not seen[byte] & bit
    seen[byte] |= bit
    return new
