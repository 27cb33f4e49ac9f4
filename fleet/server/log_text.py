"""A job's log for the browser: a page, a search or a download. None holds more than one segment of it at a time."""

import json
import time
from collections.abc import Iterator

from fleet.client.backend import Backend
from fleet.client.log_lines import LogView
from fleet.store.documents import Document
from fleet.store.feeds import segments
from fleet.system import terminal

_MATCHES = 200
_CHUNK_BYTES = 256 * 1024


def page(fleet: Backend, job_id: str, rank: int | None, lines: int, before: str | None, after: str | None) -> Document:
    found, bars = fleet.log_page(job_id, rank, lines, before, after), fleet.partial_lines(job_id, rank)
    shown, unfinished = ([_line(row, text) for row in rows for text in row["lines"]] for rows in (found["rows"], bars))
    return {"lines": shown, "unfinished": unfinished, "before": found["before"], "after": found["after"]}


def search(fleet: Backend, job_id: str, rank: int | None, text: str, after: str, timeout_s: float) -> Document:
    """The lines from the place `after` on that have `text`, in any case, each with its own place as `page` takes it.

    It stops at a full page or at the timeout. `after` in the answer is where to go on, or None at the log's end.
    """
    first, skipped = map(int, after.split("."))
    deadline, wanted = time.monotonic() + timeout_s, text.casefold()
    found: list[list[object]] = []
    for number, data in _entries(fleet, job_id, first - 1):
        if number > first and time.monotonic() > deadline:
            return {"lines": found, "after": f"{number}.0"}
        for position, row, line in _matches(data, rank, wanted):
            if (number, position) >= (first, skipped):
                if len(found) == _MATCHES:
                    return {"lines": found, "after": f"{number}.{position}"}
                found.append([*_line(row, line), f"{number}.{position}"])
    return {"lines": found, "after": None}


def download(fleet: Backend, job_id: str, rank: int | None, last_entry: int) -> Iterator[bytes]:
    """What `fleet logs --timestamps` prints. It ends at `last_entry`, since a job may write faster than it is read."""
    view, chunk = LogView(rank, timestamps=True), bytearray()
    for number, data in _entries(fleet, job_id, 0):
        if number > last_entry:
            break
        for line in view.lines(segments.rows_of(data, rank)):
            chunk += f"{line}\n".encode(errors="backslashreplace")
            if len(chunk) >= _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
    yield bytes(chunk)


def _entries(fleet: Backend, job_id: str, after: int) -> Iterator[tuple[int, bytes]]:
    while entries := fleet.read(job_id, "log", after):
        yield from entries
        after = entries[-1][0]


def _matches(entry: bytes, rank: int | None, wanted: str) -> Iterator[tuple[int, Document, str]]:
    """Each has its position among all of the entry's lines."""
    position = 0
    for row in json.loads(entry):
        whole = "\n".join(row["lines"])  # Most rows are ruled out at once, but an escape may split a word.
        if rank in (None, row.get("rank")) and ("\x1b" in whole or wanted in whole.casefold()):
            lines = enumerate(map(terminal.plain, row["lines"]), position)
            yield from ((at, row, line) for at, line in lines if wanted in line.casefold())
        position += len(row["lines"])


def _line(row: Document, text: str) -> list[object]:
    return [row["time"], terminal.tag(row), row["stream"], text]
