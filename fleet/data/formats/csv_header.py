"""Sniffing the top of a CSV file for its delimiter, any title, and whether its first row is a header."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fleet.data.formats.csv_rows import Dialect
from fleet.data.formats.csv_types import MISSING
from fleet.data.formats.text import Chunk, ChunkReader
from fleet.model.errors import DataError

_DELIMITERS = ",;\t|\x01"
_SAMPLE_ROWS = 100
_TITLE_ROWS = 30
_SEP_LINE = re.compile(rb'"?sep=([^\r\n])"?[,;\t]*(\r\n?|\n|\Z)', re.IGNORECASE)
_BLANK_LINES = re.compile(rb"(?:[ \t,;|]*+(?:\r\n?|\n))++")
_NUMBER = re.compile(r"\s*[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?\s*")
_USUAL_NAME = re.compile(
    r"(?i)(\w+[_ ]){,2}(id|key|index|name|title|text|label|class|target|category|type|group|tag|word|token|sentence"
    r"|message|question|answer|prompt|response|input|output|source|value|description|comment|path|file|filename|url"
    r"|image|user|customer|product|item|model|city|country|region|state|store|date|time|year|month)s?"
)
_VALUE_FORMS = (r"(\S+ ){3}\S.*[^?]|.*\w ?[.!]", r".* .*\?", r"\S+@\S+", r"\S+://\S+", r"\S+\.[a-z]\w{1,3}")
"""Forms that values have and names seldom do: a sentence, a question, an address, a URL and a file name."""


class _Row(NamedTuple):
    cells: list[str]
    line: int
    next_line: int


@dataclass(frozen=True)
class _Candidate:
    """The top of the file, split at one of the possible delimiters."""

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
    def score(self) -> tuple[float, int, int]:
        """The share of rows that have a cell for each column. Ties go to fewer title rows, then fewer stray quotes."""
        width, body = len(self.columns), self.table if self.names is not None else self.table[1:]
        fitting = sum(len(row.cells) >= width and not "".join(row.cells[width:]).strip() for row in body)
        stray_quotes = sum("".join(row.cells).count('"') for row in self.table)
        return fitting / len(body) if body else float(not self.title), -len(self.title), -stray_quotes


def read_header(
    reader: ChunkReader, given: Dialect, skip_rows: int | None, names: Sequence[str] | None
) -> tuple[Dialect, list[str], list[str]] | None:
    """Return the dialect, the columns' names and a warning for each guess, or None for an empty file.

    A name is empty where the file gives none. This leaves `reader` at the first row of data.
    """
    if sep_line := _SEP_LINE.match(reader.peek()):
        given = replace(given, delimiter=given.delimiter or sep_line[1].decode("latin-1"))
        reader.take(sep_line.end())
    reader.skip_to((skip_rows or 0) + 1)
    while blank := _BLANK_LINES.match(reader.peek()):
        reader.take(blank.end())
    head = reader.check_encoding(Chunk(reader.peek() + b"\n", 0, reader.line))
    guessing, warnings = skip_rows is None and names is None, []
    candidate = _choose_delimiter(head, given, guessing, names)
    if not candidate.table:
        candidate.dialect.check_quotes(head)
        return None
    dialect, columns, (first, *body) = candidate.dialect, candidate.columns, candidate.table
    where = f"{given.url}, line {first.line}"
    if candidate.title:
        title = dialect.delimiter.join(candidate.title[0].cells).strip(dialect.delimiter)[:60]
        confirm = f"skip_rows={first.line - 1} confirms that"
        warnings.append(f"{where} is taken as the header, and {title!r} above it as a title; {confirm}")
    if guessing and _first_row_is_data(where, candidate, warnings):
        names = columns = [""] * len(columns)
    if names is None:
        has_words = len(columns) > 1 and any(name and not _NUMBER.fullmatch(name) for name in columns)
        dialect = replace(dialect, header=tuple(columns) if has_words else ())
    reader.skip_to(first.next_line if names is None else first.line)
    width = max(len(columns), len((body or [first])[0].cells))
    return replace(dialect, named=len(columns), width=width), columns, warnings


def _sample(head: Chunk, dialect: Dialect) -> tuple[Dialect, list[_Row]]:
    """The first rows, and the dialect with `spaced` set if a space follows each delimiter."""
    data = head.data[: dialect.rows_end(head.data, _SAMPLE_ROWS)]
    width = dialect.widest_row(data)
    grid = replace(dialect, named=width, width=width).grid(head._replace(data=data))
    cells = grid.cells.to_pylist()
    rows = [_Row(cells[at :: grid.rows][: grid.sizes[at]], *lines) for at, lines in enumerate(grid.lines().tolist())]
    rows = [row for row in rows if "".join(row.cells).strip()]
    after_first = next((row.cells[1:] for row in rows if len(row.cells) > 1), None)
    spaced = after_first and all(cell[:1] == " " for cell in after_first + rows[_title_rows(rows)].cells[1:])
    return _sample(head, replace(dialect, spaced=True)) if spaced and not dialect.spaced else (dialect, rows)


def _choose_delimiter(head: Chunk, given: Dialect, guessing: bool, names: Sequence[str] | None) -> _Candidate:
    """The delimiter that the rows fit best. `csv.Sniffer` is misled by titles and decimal commas, and hides ties."""
    delimiters = given.delimiter or [each for each in _DELIMITERS if each == "," or each.encode() in head.data]
    samples, candidates = [_sample(head, replace(given, delimiter=each)) for each in delimiters], []
    for dialect, rows in samples:
        title = _title_rows(rows) if guessing else 0
        candidate = _Candidate(dialect, rows[:title], rows[title:], names)
        if title and (candidate.score[0] <= 0.5 or _NUMBER.fullmatch(candidate.table[0].cells[0])):
            candidate = _Candidate(dialect, [], rows, names)
        if rows and len(candidate.table[0].cells) > 1 and (names is None or len(names) > 1):
            candidates.append(candidate)
    if not candidates:
        dialect, rows = min(samples, key=lambda sample: bool(sample[1]))  # A sample is empty if it met a bad quote.
        split = [row for row in rows if len(row.cells) > 1]
        if not given.delimiter and split and all(_NUMBER.fullmatch(",".join(row.cells)) for row in split):
            dialect, rows = _sample(head, replace(given, delimiter=";"))  # One column of numbers with decimal commas.
        elif not given.delimiter and _are_numbers_between_spaces(rows):
            dialect, rows = _sample(head, replace(given, delimiter=" "))
            if rows[0].cells[0] == "#":  # `numpy.savetxt` writes its header as a comment.
                rows[0] = rows[0]._replace(cells=rows[0].cells[1:])
        return _Candidate(dialect, [], rows, names)
    best = max(candidate.score for candidate in candidates)
    tied = {candidate.dialect.delimiter: candidate for candidate in candidates if candidate.score == best}
    one, *others = ["\t"] if "\t" in tied and ".tsv" in given.url.lower() else tied
    if others:
        where = f"{given.url}, line {tied[one].table[0].line}"
        raise DataError(f"{where}: cells could be separated by {one!r} or by {others[0]!r}; pass delimiter=")
    return tied[one]


def _are_numbers_between_spaces(rows: list[_Row]) -> bool:
    """Whether `numpy.savetxt` wrote the rows. Integers alone may be lists, or have spaces between thousands."""
    table = [row.cells[0].removeprefix("# ").split(" ") for row in rows]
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


def _first_row_is_data(where: str, candidate: _Candidate, warnings: list[str]) -> bool:
    """Whether the file has no header. This warns of a guess, and fails where either answer is as likely."""
    names, line = candidate.columns, candidate.table[0].line
    rows = [row.cells for row in candidate.table[1:] if row.cells != names]
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    words = [name for name in names if name and not _NUMBER.fullmatch(name)]
    if numbers == [str(number) for number in range(len(numbers))] and not (len(numbers) == 1 and words):
        numbers = []  # pandas numbers the columns that have no names.
    recurring, same_form, styles_differ = [], [], False
    for name, cells in zip(names, itertools.zip_longest(*rows, fillvalue=""), strict=False):
        if name not in MISSING and (below := [cell.strip() for cell in cells if cell.strip()]):
            if not _NUMBER.fullmatch(name) and 2 * sum(map(bool, map(_NUMBER.fullmatch, below))) > len(below):
                return False
            if _recurs(name, below) and (numbers or not name.isdigit()):
                recurring.append(name)
            same_form += [name for form in _VALUE_FORMS if _share_form(form, name, below)]
            styles_differ = styles_differ or _style(name) not in set(map(_style, below))
    values = recurring if styles_differ else recurring + same_form  # The cells that mark the row as data.
    if candidate.dialect.delimiter == "\x01" and re.search(r"/\d{6}_\d+[^/]*$", candidate.dialect.url):
        values = names  # Hive writes no header.
    usual = any(_USUAL_NAME.fullmatch(word) for word in words if word not in values)
    # A header's numbers are years, or a rising series, or distinct integers after its words, as in `shop,30,7`.
    years = all(re.fullmatch(r"(19|20)\d\d", name) for name in numbers)
    rising = len(numbers) > 2 and numbers == sorted(set(numbers), key=lambda name: (len(name), name))
    pivot = names == words + numbers and len(set(numbers)) == len(numbers) > 1 and all(map(str.isdigit, numbers))
    is_header = usual or (pivot and styles_differ and set(values) <= set(numbers))
    is_data = not is_header and bool(values or not (years or rising))
    advice = f"pass column_names=[...] if the file has no header, or skip_rows={line - 1} if this is it"
    if (numbers and not words) or (pivot and is_data and not values):
        raise DataError(f"{where} looks like data ({numbers[0]!r}), but may be a header; {advice}")
    if values or numbers or (rows and not (usual or styles_differ) and min(map(len, names)) > 1):
        verdict = "a row, and the columns are named column_1 and so on" if is_data else "the header all the same"
        example = (values or numbers or names)[0][:60]
        warnings.append(f"{where} looks like data ({example!r}). It is read as {verdict}; {advice}")
    return is_data


def _recurs(cell: str, below: list[str]) -> bool:
    """Whether a cell of the first row is a label that recurs below, or differs only in its digits, as dates do."""
    distinct = len(set(below))
    if cell in below and (1 < distinct < 10 or (4 * distinct < len(below) and not cell.isdigit())):
        return True
    return distinct > 1 and not _NUMBER.fullmatch(cell) and len({re.sub(r"\d+", "0", x) for x in (cell, *below)}) == 1


def _share_form(form: str, cell: str, below: list[str]) -> bool:
    """Whether the cell and half of those below have this form. Only their ends are matched, to bound the cost."""
    matches = (bool(re.fullmatch(form, each[-200:].strip())) for each in (cell, *below))
    return next(matches) and 2 * sum(matches) >= len(below)


def _style(cell: str) -> tuple[bool, ...]:
    """The traits of spelling that often set a name apart from the values below it."""
    return cell[0].isupper(), cell.isupper(), cell.isdigit(), "_" in cell, any(map(str.isdigit, cell[:20]))
