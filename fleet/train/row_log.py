"""Has each report and log of a rank recorded once, although steps are run again and ranks are replaced."""

import collections
import threading
from typing import Any, NamedTuple

_KEPT = 1000
"""How many rows outlive a node. Its worker sends each within milliseconds, unless it is cut off from Redis."""

_SERIAL_GAP = 100_000
"""A replacement's new rows skip this many numbers, which its predecessor's child processes may have used."""


class Row(NamedTuple):
    kind: str
    reports: int
    serial: int
    metrics: str
    checkpoint: dict[str, bool] | None


class RowLog:
    """Numbers rows as the worker does, since readers drop a row whose number they have seen."""

    def __init__(self, *, muted: bool) -> None:
        self.muted = muted
        """The rank is a replacement, and its predecessor has made these rows."""
        self.held: list[tuple[str, bool]] | None = None
        """Rows that were made inside a step. Each is its JSON, and whether it is a report. They wait for its end."""
        self.counts = {"reports": 0, "rows": 0, "ordinal": 0}
        self.recent = new_history()
        self._unsent = new_history()
        self._lock = threading.Lock()

    def add(self, text: str, *, report: bool, checkpoint: dict[str, bool] | None = None) -> None:
        with self._lock:
            counts = self.counts
            counts["reports"] += report
            counts["rows"] += 1
            counts["ordinal"] += bool(checkpoint and not checkpoint["complete"])
            row = Row("report" if report else "log", counts["reports"], counts["rows"], text, checkpoint)
            self.recent.append(row)
            self._unsent.append(row)

    def take_unsent(self) -> list[Row]:
        with self._lock:
            rows, self._unsent = self._unsent, new_history()
        return list(rows)

    def go_on_from(self, counts: dict[str, int], rows: list[Row]) -> dict[str, Any]:
        """Take over from a predecessor. Returns what the worker needs to do the same."""
        self.counts, self.muted = dict(counts), False
        self.recent.extend(row for row in rows if row.serial <= counts["rows"])
        return {"counts": counts, "recent": [row._asdict() for row in self.recent]}

    def skip_numbers(self) -> int:
        with self._lock:
            self.counts["rows"] += _SERIAL_GAP
        return _SERIAL_GAP


def new_history() -> collections.deque[Row]:
    return collections.deque(maxlen=_KEPT)
