"""The top of a CSV file: its delimiter, what stands above the header, and the header."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fleet.data.formats.columns import check_unique
from fleet.data.formats.csv_rows import Row, rows
from fleet.data.formats.text import Cutter, Text
from fleet.model.errors import DataError

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 100
_TITLE_ROWS = 30
_HINT = re.compile(rb'"?sep=([^\r\n])"?[,;\t]*(\r\n?|\n|\Z)', re.IGNORECASE)
_BLANK = re.compile(rb"(?:[ \t,;|]*+(?:\r\n?|\n))++")
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|\Z)")
_NUMBER = re.compile(r"\s*[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?\s*")


@dataclass(frozen=True)
class Header:
    delimiter: str
    names: tuple[str, ...]
    """Empty where the file gives a column none."""
    width: int
    """The cells in the first row of data, which may end in spare delimiters."""
    spaced: bool
    """Whether a space follows each delimiter, as in `a, b, c`."""
    remarks: tuple[str, ...]


@dataclass(frozen=True)
class _Reading:
    """The file as one delimiter would have it."""

    delimiter: str
    title: list[Row]
    table: list[Row]
    names: Sequence[str] | None

    @property
    def columns(self) -> list[str]:
        if self.names is not None:
            return list(self.names)
        names = [cell.strip() for cell in self.table[0].cells]
        while not names[-1] and any(len(row.cells) < len(names) for row in self.table):
            names.pop()
        return names

    @property
    def fit(self) -> float:
        width = len(self.columns)
        body = self.table if self.names is not None else self.table[1:]
        fitting = sum(len(row.cells) >= width and not "".join(row.cells[width:]).strip() for row in body)
        return fitting / len(body) if body else float(not self.title)

    @property
    def merit(self) -> tuple[float, int, int]:
        torn_quotes = sum('"' in cell for row in self.table for cell in row.cells)
        return self.fit, -len(self.title), -torn_quotes


def read_header(
    text: Text, cutter: Cutter, delimiter: str | None, skip_rows: int | None, names: Sequence[str] | None, quoting: bool
) -> Header | None:
    """Leaves `cutter` at the first row of data. None for a file with nothing in it."""
    url = text.file.url
    if hint := _HINT.match(cutter.head()):
        delimiter = delimiter or hint[1].decode("latin-1")
        cutter.skip(hint.end())
    while cutter.line <= (skip_rows or 0) and (head := cutter.lines()):
        lines = itertools.islice(_LINE.finditer(head), (skip_rows or 0) - cutter.line + 1)
        cutter.skip(max(match.end() for match in lines))
    while blank := _BLANK.match(cutter.head()):
        cutter.skip(blank.end())
    head, guessing = cutter.lines(), skip_rows is None and names is None
    text.check(head, cutter.line)
    samples = {
        each: list(itertools.islice(rows(head, each, cutter.line, quoting=quoting), _SAMPLE_ROWS))
        for each in delimiter or [each for each in _DELIMITERS if each == "," or each.encode() in head]
    }
    if not all(samples.values()):
        return None
    reading = _choose(url, samples, head, guessing, names, delimiter)
    columns, body, remarks = reading.columns, reading.table, []
    later = reading.table[0].cells[1:]
    spaced = bool(later) and all(cell.startswith(" ") for cell in later)
    if names is None:
        header, *body = reading.table
        where = f"{url}, line {header.line}"
        if guessing:
            remarks = _doubts(where, reading)
        check_unique([name for name in columns if name], where, "rename one, or pass column_names= and skip_rows=")
        cutter.skip(header.end)
    width = max(len(columns), len(body[0].cells) if body else 0)
    return Header(reading.delimiter, tuple(columns), width, spaced, tuple(remarks))


def _choose(
    url: str, samples: dict[str, list[Row]], head: bytes, guessing: bool, names: Sequence[str] | None, given: str | None
) -> _Reading:
    readings = []
    for delimiter, sample in samples.items():
        title = _title_rows(sample) if guessing else 0
        reading = _Reading(delimiter, sample[:title], sample[title:], names)
        if title and (reading.fit <= 0.5 or _NUMBER.fullmatch(reading.table[0].cells[0])):
            reading = _Reading(delimiter, [], sample, names)
        if len(reading.table[0].cells) > 1 and (names is None or len(names) > 1):
            readings.append(reading)
    if not readings:
        delimiter = given or ","
        sample = samples[delimiter]
        split = [row for row in sample if len(row.cells) > 1]
        if not given and split and all(_NUMBER.fullmatch(",".join(row.cells)) for row in split):
            delimiter = ";"  # One column of numbers with decimal commas.
            sample = list(itertools.islice(rows(head, delimiter, sample[0].line), _SAMPLE_ROWS))
        return _Reading(delimiter, [], sample, names)
    best = max(reading.merit for reading in readings)
    tied = [reading for reading in readings if reading.merit == best]
    for reading in tied:
        if len(tied) == 1 or (reading.delimiter == "\t" and ".tsv" in url.lower()):
            return reading
    raise DataError(
        f"{url}, line {tied[0].table[0].line}: cells could be separated by {tied[0].delimiter!r} or by "
        f"{tied[1].delimiter!r}; pass delimiter="
    )


def _title_rows(sample: list[Row]) -> int:
    """How many rows come before the first that is full enough to be the header."""
    widths = Counter(len(row.cells) for row in sample if len(row.cells) > 1)
    if not widths:
        return 0
    width = max(widths, key=lambda each: (widths[each], each))
    table = [row for row in sample if len(row.cells) == width]
    used = len({number for row in table for number, cell in enumerate(row.cells) if cell.strip()})
    for number, (row, following) in enumerate(itertools.pairwise([*sample[:_TITLE_ROWS], sample[-1]])):
        set_apart = following.start > row.end or row.cells[0].startswith("#")
        after_an_index = len(row.cells) == used == 2 and not row.cells[0]  # As pandas saves a Series.
        if (
            row.filled * 2 > used and not (set_apart and row.filled < used and len(row.cells) < width)
        ) or after_an_index:
            return number
    return 0


def _doubts(where: str, reading: _Reading) -> list[str]:
    """Guesses that would lose a row if they were wrong. With skip_rows=, nothing is guessed."""
    header, doubts = reading.table[0], []
    confirm = f"skip_rows={header.line - 1}"
    if reading.title:
        title = reading.delimiter.join(reading.title[0].cells).strip(reading.delimiter)[:60]
        doubts.append(f"{where} is taken as the header, and {title!r} above it as a title; {confirm} confirms that")
    names = [name for name in reading.columns if name]
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    if numbers and (numbers != [str(number) for number in range(len(numbers))] or len(numbers) == 1 < len(names)):
        message = (
            f"{where} looks like data ({numbers[0]!r}), not like a header; if the file has no header pass "
            f"column_names=[...], and if this is it pass {confirm}"
        )
        if numbers == names:
            raise DataError(message)
        doubts.append(message)
    return doubts
