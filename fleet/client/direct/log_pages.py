"""Reading some lines of a job's log, at a cost that does not grow with the log."""

import itertools
import re
from collections.abc import Iterator

from fleet.client.backend import LogPage
from fleet.model import limits
from fleet.model.errors import SpecError
from fleet.store.documents import Document
from fleet.store.feeds import segments
from fleet.store.jobs.history import History

_SEARCHED_BYTES = 16 * limits.MIB
"""A quiet rank's lines may be far apart. A page ends after searching this much, and the next continues from there."""
_UNFINISHED_ENTRIES, _UNFINISHED_BYTES = 32, 256 * limits.KIB

_Place = tuple[int, int]
"""Just before a line: its entry's number, and its position among all of that entry's lines."""
_Line = tuple[_Place, Document, str]


def page(
    history: History,
    job_id: str,
    *,
    rank: int | None = None,
    lines: int = 200,
    before: str | None = None,
    after: str | None = None,
) -> LogPage:
    if after is not None:
        start = _parse(after)
        found, end = _forward(history, job_id, rank, lines, start)
        return {"rows": _rows(found), "before": _cursor(start), "after": _cursor(end)}
    found, older, end = _backward(history, job_id, rank, lines, None if before is None else _parse(before))
    return {"rows": _rows(found), "before": older and _cursor(older), "after": _cursor(end)}


def partial_lines(history: History, record: Document, rank: int | None = None) -> list[Document]:
    latest: dict[tuple[int, str], Document] = {}
    attempt, searched = record["attempts"][-1] if record["attempts"] else None, 0
    if attempt is None or attempt["ended_at"] is not None:
        return []
    for _, data in itertools.islice(history.entries_before(record["id"], None), _UNFINISHED_ENTRIES):
        for row in reversed(segments.rows_of(data, rank)):
            if row.get("attempt") == attempt["number"] and row["rank"] is not None and rank in (None, row["rank"]):
                latest.setdefault((row["rank"], row["stream"]), row)
        if (searched := searched + len(data)) > _UNFINISHED_BYTES:
            break
    return [{**row, "lines": [row["partial"]]} for _, row in sorted(latest.items()) if "partial" in row]


def tail(history: History, job_id: str, rank: int | None, lines: int) -> tuple[list[Document], int]:
    found, older, end = _backward(history, job_id, rank, lines, None)
    while older and len(found) < lines:
        more, older, _ = _backward(history, job_id, rank, lines - len(found), older)
        found[:0] = more
    return _rows(found), end[0] - 1


def _forward(history: History, job_id: str, rank: int | None, most: int, start: _Place) -> tuple[list[_Line], _Place]:
    found: list[_Line] = []
    end, searched = start, 0
    for number, data in history.entries(job_id, "log", start[0] - 1):
        for line in _lines(number, data, rank):
            if line[0] >= start:
                if len(found) >= most:
                    return found, line[0]
                found.append(line)
        end, searched = (number + 1, 0), searched + len(data)
        if searched > _SEARCHED_BYTES:
            break
    return found, end


def _backward(
    history: History, job_id: str, rank: int | None, most: int, end: _Place | None
) -> tuple[list[_Line], _Place | None, _Place]:
    found: list[_Line] = []
    searched = 0
    for number, data in history.entries_before(job_id, end and end[0] + bool(end[1]), rank):
        end = end or (number + 1, 0)
        found[:0] = [line for line in _lines(number, data, rank) if line[0] < end]
        searched += len(data)
        if len(found) > most:
            found = found[len(found) - most :]
            return found, found[0][0] if found else end, end
        if searched > _SEARCHED_BYTES:
            return found, (number, 0), end
    return found, None, end or (1, 0)


def _lines(number: int, data: bytes, rank: int | None) -> Iterator[_Line]:
    position = 0
    for row in segments.rows_of(data, rank):
        if rank is None or row.get("rank") == rank:
            yield from (((number, at), row, line) for at, line in enumerate(row["lines"], position))
        position += len(row["lines"])


def _rows(lines: list[_Line]) -> list[Document]:
    groups = (list(group) for _, group in itertools.groupby(lines, lambda line: id(line[1])))
    return [{**group[0][1], "lines": [text for _, _, text in group]} for group in groups]


def _cursor(place: _Place) -> str:
    return f"{place[0]}.{place[1]}"


def _parse(cursor: str) -> _Place:
    if not (match := re.fullmatch(r"([1-9][0-9]{0,11})\.([0-9]{1,9})", cursor)):
        raise SpecError(f"{cursor[:80]!r} is not a place in a log")
    return int(match[1]), int(match[2])
