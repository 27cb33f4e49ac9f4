"""The top of a CSV file: its delimiter, any title, and the header."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fleet.data.formats.columns import check_unique
from fleet.data.formats.csv_rows import Dialect
from fleet.data.formats.csv_types import MISSING
from fleet.data.formats.text import Chunk, Cutter
from fleet.model.errors import DataError

_DELIMITERS = ",;\t|\x01"
_SAMPLE_ROWS = 100
_TITLE_ROWS = 30
_HINT = re.compile(rb'"?sep=([^\r\n])"?[,;\t]*(\r\n?|\n|\Z)', re.IGNORECASE)
_BLANK = re.compile(rb"(?:[ \t,;|]*+(?:\r\n?|\n))++")
_NUMBER = re.compile(r"\s*[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?\s*")
_USUAL_NAME = re.compile(r"(.*[_ ])?(id|name|text|label|class|target|category|word|token|sentence|message)s?", re.I)


class _Row(NamedTuple):
    cells: list[str]
    line: int
    next_line: int


@dataclass(frozen=True)
class _Reading:
    """The top of the file, as one delimiter would have it."""

    dialect: Dialect
    title: list[_Row]
    table: list[_Row]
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
    def merit(self) -> tuple[float, int, int]:
        """First of all, the share of rows that have a cell for each column."""
        width, body = len(self.columns), self.table if self.names is not None else self.table[1:]
        fitting = sum(len(row.cells) >= width and not "".join(row.cells[width:]).strip() for row in body)
        torn_quotes = sum("".join(row.cells).count('"') for row in self.table)
        return fitting / len(body) if body else float(not self.title), -len(self.title), -torn_quotes


def read_header(
    cutter: Cutter, given: Dialect, skip_rows: int | None, names: Sequence[str] | None, remarks: list[str]
) -> tuple[Dialect, list[str]] | None:
    """The dialect, and the columns' names, which are empty where the file gives none. None for an empty file.

    This leaves `cutter` at the first row of data, and adds to `remarks` each guess that the user should hear of.
    """
    if hint := _HINT.match(cutter.head()):
        given = replace(given, delimiter=given.delimiter or hint[1].decode("latin-1"))
        cutter.take(hint.end())
    cutter.skip_to((skip_rows or 0) + 1)
    while blank := _BLANK.match(cutter.head()):
        cutter.take(blank.end())
    head, guessing = Chunk(cutter.head() + b"\n", 0, cutter.line), skip_rows is None and names is None
    cutter.check_encoding(head.data, head.line)
    reading = _choose(head, given, guessing, names)
    if not reading.table:
        reading.dialect.check_quotes(head)
        return None
    dialect, columns, (first, *body) = reading.dialect, reading.columns, reading.table
    where = f"{given.url}, line {first.line}"
    if reading.title:
        title = dialect.delimiter.join(reading.title[0].cells).strip(dialect.delimiter)[:60]
        confirm = f"skip_rows={first.line - 1} confirms that"
        remarks.append(f"{where} is taken as the header, and {title!r} above it as a title; {confirm}")
    if guessing and _is_data(where, reading, remarks):
        names = columns = [""] * len(columns)
    if names is None:
        check_unique([name for name in columns if name], where, "rename one, or pass column_names= and skip_rows=")
        worded = len(columns) > 1 and any(name and not _NUMBER.fullmatch(name) for name in columns)
        dialect = replace(dialect, header=tuple(columns) if worded else ())
    cutter.skip_to(first.next_line if names is None else first.line)
    width = max(len(columns), len((body or [first])[0].cells))
    return replace(dialect, named=len(columns), width=width), columns


def _sample(head: Chunk, dialect: Dialect) -> tuple[Dialect, list[_Row]]:
    data = head.data[: dialect.rows_end(head.data, _SAMPLE_ROWS)]
    width = dialect.widest_row(data)
    grid = replace(dialect, named=width, width=width).grid(head._replace(data=data))
    cells, count = grid.cells.to_pylist(), len(grid.sizes)
    rows = [_Row(cells[at::count][: grid.sizes[at]], *lines) for at, lines in enumerate(grid.lines().tolist())]
    rows = [row for row in rows if "".join(row.cells).strip()]
    later = next((row.cells[1:] for row in rows if len(row.cells) > 1), None)
    if later and not dialect.spaced and all(cell.startswith(" ") for cell in later):
        spaced = _sample(head, replace(dialect, spaced=True))
        table = rows[_title_rows(rows)].cells[1:]
        return spaced if all(cell.startswith(" ") for cell in table) else (dialect, rows)
    return dialect, rows


def _choose(head: Chunk, given: Dialect, guessing: bool, names: Sequence[str] | None) -> _Reading:
    """The delimiter that the rows fit best. `csv.Sniffer` is misled by titles and decimal commas, and hides ties."""
    candidates = given.delimiter or [each for each in _DELIMITERS if each == "," or each.encode() in head.data]
    samples, readings = [_sample(head, replace(given, delimiter=each)) for each in candidates], []
    for dialect, rows in samples:
        title = _title_rows(rows) if guessing else 0
        reading = _Reading(dialect, rows[:title], rows[title:], names)
        if title and (reading.merit[0] <= 0.5 or _NUMBER.fullmatch(reading.table[0].cells[0])):
            reading = _Reading(dialect, [], rows, names)
        if rows and len(reading.table[0].cells) > 1 and (names is None or len(names) > 1):
            readings.append(reading)
    if not readings:
        dialect, rows = min(samples, key=lambda sample: bool(sample[1]))  # One with no rows has met a bad quote.
        split = [row for row in rows if len(row.cells) > 1]
        if not given.delimiter and split and all(_NUMBER.fullmatch(",".join(row.cells)) for row in split):
            dialect, rows = _sample(head, replace(given, delimiter=";"))  # One column of numbers with decimal commas.
        elif not given.delimiter and _are_numbers_between_spaces(rows):
            dialect, rows = _sample(head, replace(given, delimiter=" "))
        return _Reading(dialect, [], rows, names)
    best = max(reading.merit for reading in readings)
    tied = {reading.dialect.delimiter: reading for reading in readings if reading.merit == best}
    one, *others = ["\t"] if "\t" in tied and ".tsv" in given.url.lower() else tied
    if others:
        where = f"{given.url}, line {tied[one].table[0].line}"
        raise DataError(f"{where}: cells could be separated by {one!r} or by {others[0]!r}; pass delimiter=")
    return tied[one]


def _are_numbers_between_spaces(rows: list[_Row]) -> bool:
    """As `numpy.savetxt` writes them. Integers alone may be one column of lists, or have spaces between thousands."""
    table = [row.cells[0].split(" ") for row in rows]
    cells = [cell for row in table[1:] for cell in row]
    even = len(set(map(len, table))) == 1 and len(table[0]) > 1
    return even and all(map(_NUMBER.fullmatch, cells)) and "." in "".join(cells)


def _title_rows(sample: list[_Row]) -> int:
    """How many rows come before the first that is full enough to be the header."""
    widths = Counter(len(row.cells) for row in sample if len(row.cells) > 1)
    if not widths:
        return 0
    width = max(widths, key=lambda each: (widths[each], each))
    used = len({at for row in sample if len(row.cells) == width for at, cell in enumerate(row.cells) if cell.strip()})
    for number, (row, following) in enumerate(itertools.pairwise([*sample[:_TITLE_ROWS], sample[-1]])):
        filled = sum(1 for cell in row.cells if cell.strip())
        set_apart = following.line > row.next_line or row.cells[0].startswith("#")
        after_an_index = len(row.cells) == used == 2 and not row.cells[0]  # As pandas saves a Series.
        if (filled * 2 > used and not (set_apart and filled < used and len(row.cells) < width)) or after_an_index:
            return number
    return 0


def _is_data(where: str, reading: _Reading, remarks: list[str]) -> bool:
    """Whether the first row is a sample and no header: its values recur below, or its numbers can hardly be names."""
    names, body = reading.columns, [row.cells for row in reading.table[1:]]
    named = [name for name in names if name]
    numbers = [name for name in named if _NUMBER.fullmatch(name)]
    if numbers == [str(number) for number in range(len(numbers))] and not len(numbers) == 1 < len(named):
        numbers = []  # pandas numbers the columns that have no names.
    advice = (
        f"pass column_names=[...] if the file has no header, or skip_rows={reading.table[0].line - 1} if this is it"
    )
    if numbers and numbers == named:
        raise DataError(f"{where} looks like data ({numbers[0]!r}), not like a header; {advice}")
    labels, rows = [], [row for row in body if row != names]
    for name, cells in zip(names, itertools.zip_longest(*rows, fillvalue=""), strict=False):
        values = [cell.strip() for cell in cells if cell.strip()]
        worded = name not in MISSING and not _NUMBER.fullmatch(name)
        if worded and 2 * sum(map(bool, map(_NUMBER.fullmatch, values))) > len(values):
            return False
        kinds = len(set(values))
        if name in values and (numbers or not name.isdigit()) and (1 < kinds < 10 or 4 * kinds < len(values)):
            labels.append(name)
        elif worded and kinds > 1 and len({re.sub(r"\d+", "0", cell) for cell in (name, *values)}) == 1:
            labels.append(name)  # It differs from the cells below only in its digits, as dates and file names do.
    years = all(re.fullmatch(r"(19|20)\d\d", name) for name in numbers)
    rising = len(numbers) > 2 and numbers == sorted(set(numbers), key=lambda name: (len(name), name))
    if reading.dialect.delimiter == "\x01" and re.search(r"/\d{6}_\d+[^/]*$", reading.dialect.url):
        labels = names  # Hive writes no header.
    is_data = bool(labels or not (years or rising)) and not any(map(_USUAL_NAME.fullmatch, names))
    if labels or numbers:
        verdict = "a row, and the columns are named column_1 and so on" if is_data else "the header all the same"
        remarks.append(f"{where} looks like data ({(labels or numbers)[0]!r}). It is read as {verdict}; {advice}")
    return is_data
