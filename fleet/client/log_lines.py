"""A job's log as lines of text: all of it or its end, perhaps filtered, and perhaps followed."""

import json
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

from fleet.client.backend import Backend
from fleet.client.follow import follow, read_rows
from fleet.store.documents import Document
from fleet.system import terminal


@dataclass(frozen=True)
class LogView:
    """Which lines are shown, and how."""

    rank: int | None = None
    grep: str = ""
    timestamps: bool = False

    def lines(self, rows: Iterable[Document]) -> Iterator[str]:
        for row in rows:
            if self.rank is None or row.get("rank") == self.rank:
                prefix = f"{_timestamp(row['time'])} {terminal.tag(row)}" if self.timestamps else terminal.tag(row)
                yield from (f"{prefix} {line}" for line in map(terminal.plain, row["lines"]) if self.grep in line)


def read(backend: Backend, job_id: str, view: LogView, *, following: bool, tail: int | None) -> Iterator[str]:
    reached = 0
    if tail and view.grep:  # The last matches may be anywhere.
        last: deque[str] = deque(maxlen=min(tail, sys.maxsize))
        while entries := backend.read(job_id, "log", reached):
            last.extend(view.lines(row for _, data in entries for row in json.loads(data)))
            reached = entries[-1][0]
        yield from last
    elif tail is not None:
        rows, reached = backend.log_tail(job_id, view.rank, tail)
        yield from view.lines(rows)
    if following:
        for update in follow(backend, job_id, ["log"], after=reached):
            yield from view.lines(update.rows.get("log", []))
    elif tail is None:
        yield from view.lines(read_rows(backend, job_id, "log"))


def _timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment).astimezone().isoformat(timespec="milliseconds")
