"""Sniffing the top of a CSV file for its delimiter, any title, and whether its first row is a header.

The libraries' sniffers misread ordinary files. CleverCSV and DuckDB split `7<tab>0.1,0.2,0.3` at its commas, and
`csv.Sniffer` is misled by a title or a quoted line break. DuckDB and `csv.Sniffer` also often misjudge the first row.
"""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fleet.data.formats.csv_rows import Dialect
from fleet.data.formats.csv_types import MISSING
from fleet.data.formats.text import Chunk, ChunkReader, count_lines
from fleet.model.errors import DataError

_DELIMITERS = ",;\t|\x01"
_SAMPLE_ROWS = 100
_TITLE_ROWS = 30
_SEP_LINE = re.compile(rb'"?sep=([^\r\n])"?[,;\t]*(\r\n?|\n|\Z)', re.IGNORECASE)
_BLANK_LINES = re.compile(rb"(?>[ \t,;|]*+(?:\r\n?|\n))++")
_NUMBER = re.compile(r"\s*[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?\s*")
_USUAL_NAME = re.compile(
    r"(?i)(\w+[_ ]){,2}(id|key|index|name|title|text|label|class|target|category|type|group|tag|word|token|sentence"
    r"|message|question|answer|prompt|response|input|output|source|value|description|comment|path|file|filename|url"
    r"|image|user|customer|product|item|model|city|country|region|state|store|date|time|year|month)s?"
)
_VALUE_FORMS = (
    r"(\S+ ){3}\S.*[^?]|.*\w ?[.!\u3002]",  # A sentence
    r".* .*\?",  # A question
    r"\S+(@|://)\S+|\S+\.[a-z]\w{1,3}",  # An address, a URL or a file name
    r"[\da-f-]{16,}|[A-Z]{16,}",  # A hash or a biological sequence
)
"""Forms that values have and names seldom do."""
HEADERLESS_FILE = re.compile(r"/(\d{6}_\d+(_copy_\d+)*|\d{8}_\d{6}_\d{5}_[\w-]+|part-[mr]-\d+)(\.\w+)?$")
"""Hive, Athena and MapReduce write no header."""


class _Row(NamedTuple):
    cells: list[str]
    line: int

    @property
    def next_line(self) -> int:
        return self.line + 1 + count_lines(",".join(self.cells).encode())


class _Sample(NamedTuple):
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
    reader: ChunkReader, given: Dialect, skip_rows: int | None, names: Sequence[str] | None, warnings: list[str]
) -> tuple[Dialect, list[str], list[str]] | None:
    """Return the dialect, the columns' names, and the first row if it may be data. Return None for an empty file.

    A name is empty where the file gives none. This leaves `reader` at the first row of data, and warns of each guess.
    """
    if sep_line := _SEP_LINE.match(reader.peek()):
        given = replace(given, delimiter=given.delimiter or sep_line[1].decode("latin-1"))
        reader.take(sep_line.end())
    reader.skip_to((skip_rows or 0) + 1)
    head = Chunk(reader.peek() + b"\n", 0, reader.line)
    guessing = skip_rows is None and names is None
    sample = _choose_delimiter(head, given, guessing, names)
    if not sample.table:
        sample.dialect.check_quotes(head)
        if reader.take(len(head.data)).data and reader.peek():
            raise DataError(f"{given.url} is blank up to line {reader.line}; remove those lines, or pass skip_rows=")
        return None
    dialect, columns, (first, *body) = sample.dialect, sample.columns, sample.table
    if sample.title:
        title = dialect.delimiter.join(sample.title[0].cells).strip(dialect.delimiter)[:60]
        warnings.append(
            f"{given.url}, line {first.line} is taken as the header, and {title!r} above it as a title; "
            f"skip_rows={first.line - 1} confirms that"
        )
        reader.skip_to(first.line)
    is_data, certain = _judge_first_row(sample, warnings) if guessing else (False, True)
    if is_data:
        names = columns = [""] * len(columns)
    if names is None:
        has_words = len(columns) > 1 and any(name and not _NUMBER.fullmatch(name) for name in columns)
        dialect = replace(dialect, header=tuple(columns) if has_words else ())
        reader.skip_to(first.next_line)
    width = max(len(columns), len((body or [first])[0].cells))
    return replace(dialect, named=len(columns), width=width), columns, [] if certain else sample.columns


def _split(head: Chunk, dialect: Dialect, names: Sequence[str] | None) -> _Sample:
    """The first rows. The dialect gets `spaced` if a space follows each delimiter."""
    blank_lines = count_lines(blank[0]) if (blank := _BLANK_LINES.match(head.data)) else 0
    data = head.data[: dialect.rows_end(head.data, blank_lines + _SAMPLE_ROWS)]
    width = dialect.widest_row(data)
    grid = replace(dialect, named=width, width=width).grid(head._replace(data=data))
    cells = grid.cells.to_pylist()
    rows = [_Row(cells[at :: grid.rows][: grid.sizes[at]], line) for at, line in enumerate(grid.lines.tolist())]
    filled = [row for row in rows if row.line >= head.line + blank_lines and "".join(row.cells).strip()]
    rows = filled or (rows if names else [])  # A file with no header may hold only rows of nulls.
    after_first = next((row.cells[1:] for row in rows if len(row.cells) > 1), None)
    spaced = after_first and all(cell[:1] == " " for cell in after_first + rows[_title_rows(rows)].cells[1:])
    if spaced and not dialect.spaced:
        return _split(head, replace(dialect, spaced=True), names)
    return _Sample(dialect, [], rows, names)


def _choose_delimiter(head: Chunk, given: Dialect, guessing: bool, names: Sequence[str] | None) -> _Sample:
    delimiters = given.delimiter or [each for each in _DELIMITERS if each == "," or each.encode() in head.data]
    samples = [_split(head, replace(given, delimiter=each), names) for each in delimiters]
    tables = [
        sample
        for sample in (map(_without_title, samples) if guessing else samples)
        if sample.table and len(sample.table[0].cells) > 1 and (names is None or len(names) > 1)
    ]
    if not tables:
        sample = min(samples, key=lambda sample: bool(sample.table))  # A sample is empty if it met a bad quote.
        split = [row for row in sample.table if len(row.cells) > 1]
        if not given.delimiter and split and all(_NUMBER.fullmatch(",".join(row.cells)) for row in split):
            return _split(head, replace(given, delimiter=";"), names)  # One column of numbers with decimal commas.
        if not given.delimiter and _are_numbers_between_spaces(sample.table):
            sample = _split(head, replace(given, delimiter=" "), names)
            if sample.table[0].cells[0] == "#":  # `numpy.savetxt` writes its header as a comment.
                del sample.table[0].cells[0]
        return sample
    best = max(sample.score for sample in tables)
    tied = {sample.dialect.delimiter: sample for sample in tables if sample.score == best}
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


def _without_title(sample: _Sample) -> _Sample:
    rows = _title_rows(sample.table)
    titled = sample._replace(title=sample.table[:rows], table=sample.table[rows:])
    return titled if rows and titled.score[0] > 0.5 and not _NUMBER.fullmatch(titled.table[0].cells[0]) else sample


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


def _judge_first_row(sample: _Sample, warnings: list[str]) -> tuple[bool, bool]:
    """Return whether the row is data, and whether it is surely a header. This fails if either is as likely."""
    names, url, line = sample.columns, sample.dialect.url, sample.table[0].line
    rows = [row.cells for row in sample.table[1:] if row.cells != names]
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    words = [name for name in names if name and not _NUMBER.fullmatch(name)]
    if numbers == [str(number) for number in range(len(numbers))] and not (len(numbers) == 1 and words):
        numbers = []  # pandas numbers the columns that have no names.
    signs = Counter(map(_compare, names, itertools.zip_longest(*rows, fillvalue="")))
    if signs["above numbers"]:
        return False, True
    cells = set(itertools.chain(*rows))
    recurs = signs["word recurs"] or (len(words) == len(names) > 1 and cells.issuperset(words))
    alike = recurs or (numbers and signs["number recurs"]) or (signs["same form"] and not signs["other style"])
    # A header's numbers are years, or a rising series, or distinct integers after its words, as in `shop,30,7`.
    years = all(re.fullmatch(r"(19|20)\d\d", name) for name in numbers)
    rising = len(numbers) > 2 and numbers == sorted(set(numbers), key=lambda name: (len(name), name))
    pivot = names == words + numbers and len(set(numbers)) == len(numbers) > 1 and all(map(str.isdigit, numbers))
    named = signs["usual name"] or signs["usual ending"] or (pivot and signs["other style"] and not recurs)
    is_data = not named and bool(alike or not (years or rising))
    advice = f"pass column_names=[...] if the file has no header, or skip_rows={line - 1} if this is it"
    if HEADERLESS_FILE.search(url):
        is_data = alike = True
    elif (numbers and not words) or (pivot and is_data and not alike):
        raise DataError(f"{url}, line {line} looks like data ({numbers[0]!r}), but may be a header; {advice}")
    # One odd cell proves little, as `Austin,USA` or `Mexico City,Mexico` above `Paris,France` shows.
    stands_out = signs["usual name"] or signs["usual ending"] + signs["other style"] > signs["plain"]
    letters = all(len(word) == 1 for word in words) and any(len(cell) > 1 for cell in cells)
    if not (alike or numbers) and (
        stands_out or letters or not (rows and words) or names[:2] in (["a", "b"], ["x", "y"])
    ):
        return False, True
    verdict = "a row, and the columns are named column_1 and so on" if is_data else "the header all the same"
    example = (numbers or words or names)[0][:60]
    warnings.append(f"{url}, line {line} looks like data ({example!r}). It is read as {verdict}; {advice}")
    return is_data, False


def _compare(name: str, cells: Sequence[str]) -> str:
    """The strongest sign of whether a cell of the first row is a name, or a value like the cells below it."""
    below, number = [cell.strip() for cell in cells if cell.strip()], _NUMBER.fullmatch(name)
    if name not in MISSING and below:
        distinct = len(set(below))
        if not number and 2 * sum(map(bool, map(_NUMBER.fullmatch, below))) > len(below):
            return "above numbers"
        if name in below and (1 < distinct < 10 or (max(2 * distinct, 4) < len(below) and not name.isdigit())):
            return "number recurs" if number else "word recurs"
        if distinct > 1 and not number and len({re.sub(r"\d+", "0", cell) for cell in (name, *below)}) == 1:
            return "word recurs"  # It differs only in its digits, as dates do.
        if any(_share_form(form, name, below) for form in _VALUE_FORMS):
            return "same form"
    if _USUAL_NAME.fullmatch(name):
        return "usual ending" if " " in name else "usual name"
    if name in MISSING or not below:
        return "none"
    return "plain" if _style(name) in set(map(_style, below)) else "other style"


def _share_form(form: str, cell: str, below: list[str]) -> bool:
    """Whether the cell and half of those below have this form. Only their ends are matched, to bound the cost."""
    matches = (bool(re.fullmatch(form, each[-200:].strip())) for each in (cell, *below))
    return next(matches) and 2 * sum(matches) >= len(below)


def _style(cell: str) -> tuple[bool, ...]:
    """The traits of spelling that often set a name apart from the values below it."""
    return cell[0].isupper(), cell.isupper(), cell.isdigit(), "_" in cell, any(map(str.isdigit, cell[:20]))
