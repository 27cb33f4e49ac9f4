"""Where a CSV file's rows end, and their cells as text. Quotes are understood as Arrow understands them."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from fleet.data.formats.text import Chunk, arrow_input, count_lines, last_line_end
from fleet.model.errors import DataError

_INSIDE = rb'(?:[^"]++|"")*+'
_TABBED_CELL = re.compile(rb'(?<![^\t\r\n])"(%b)"([^\t\r\n]*+)' % _INSIDE)


class Row(NamedTuple):
    cells: list[str]
    line: int
    start: int
    end: int

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def rows(data: bytes, delimiter: str, line: int = 1, *, quoting: bool = True, lone: bool = False) -> Iterator[Row]:
    """The rows that are not blank. Slow: for a file's head, for messages, and for what Arrow refuses.

    In a file with one `lone` column, `""` is how a missing value is told from a blank line.
    """
    separator = re.escape(delimiter.encode())
    inside = _INSIDE if quoting else rb"(?!)"
    cell = re.compile(rb'(?:"(%b)")?([^%b\r\n]*+)(%b|\r\n?|\n|\Z)' % (inside, separator, separator))
    cells, start = [], 0
    for match in cell.finditer(data):
        cells.append(((match[1] or b"").replace(b'""', b'"') + match[2]).decode(errors="replace"))
        if match[3] != delimiter.encode():
            if "".join(cells).strip() or (lone and cells == [""] and match[1] is not None):
                yield Row(cells, line, start, match.end())
            line += count_lines(data[start : match.end()])
            cells, start = [], match.end()


def last_row_end(data: bytes, delimiter: str) -> int:
    end = last_line_end(data)
    while (open_quote := _first_bad_quote(data, delimiter, end)) < end:
        end = last_line_end(data, open_quote)
    return end


def check_quotes(url: str, chunk: Chunk, delimiter: str) -> None:
    position = _first_bad_quote(chunk.data, delimiter, len(chunk.data))
    if position < len(chunk.data):
        raise DataError(
            f"{url}, line {chunk.line + count_lines(chunk.data[:position])}: a quote opens here and is not closed at "
            'the end of a cell; close it, and write a quote inside a quoted cell as "". If quotes are plain text '
            "in this file, pass quoting=False"
        )


def check_tabbed_quotes(url: str, chunk: Chunk) -> None:
    """Tab-separated text is often written with no quoting, and would lose rows or characters if read with it."""
    for match in _TABBED_CELL.finditer(chunk.data) if b'"' in chunk.data else ():
        if match[2].strip() or (b"\t" in match[1] and count_lines(match[1])):
            raise DataError(
                f"{url}, line {chunk.line + count_lines(chunk.data[: match.start()])}: it is ambiguous whether this "
                "quote encloses a cell or is part of its text; pass quoting=True or quoting=False"
            )


def _first_bad_quote(data: bytes, delimiter: str, stop: int) -> int:
    match = _well_quoted(delimiter).match(data, 0, stop) if b'"' in data else None
    return match.end() if match else stop


@functools.cache
def _well_quoted(delimiter: str) -> re.Pattern[bytes]:
    """A quote is special only at the start of a cell. One that spans lines must close at the end of a cell:
    otherwise it is a stray, which would swallow the rows up to the next one.
    """
    other = rb"[^%b\r\n]" % re.escape(delimiter.encode())
    quoted = rb'"(?:%b"(?= *+(?!%b))|(?:[^"\r\n]++|"")*+")' % (_INSIDE, other)
    return re.compile(rb'(?:[^"]++|(?<=%b)"|%b)*+' % (other, quoted))


def cells(url: str, chunk: Chunk, delimiter: str, named: int, width: int, quoting: bool) -> list[pa.Array]:
    """The first `named` columns, without blank rows. Most rows have `width` cells, the further ones empty."""
    names = [str(number) for number in range(width)]
    try:
        table = arrow_csv.read_csv(
            arrow_input(b"\n" + chunk.data),  # Or Arrow would take a cell's U+FEFF for a byte-order mark.
            arrow_csv.ReadOptions(use_threads=False, block_size=len(chunk.data) + 2, column_names=names),
            arrow_csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, quote_char=quoting and '"'),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return _uneven_cells(url, chunk, delimiter, named, quoting)
    columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
    if any(_empty(column).false_count for column in columns[named:]):
        return _uneven_cells(url, chunk, delimiter, named, quoting)
    blank = pc.utf8_is_space(columns[0]) if width == 1 else _empty(columns[0])
    for column in columns[1:named]:
        if blank.true_count:
            blank = pc.and_(blank, _empty(column))
    return [column.filter(pc.invert(blank)) if blank.true_count else column for column in columns[:named]]


def _uneven_cells(url: str, chunk: Chunk, delimiter: str, named: int, quoting: bool) -> list[pa.Array]:
    columns: list[list[str]] = [[] for _ in range(named)]
    for row in rows(chunk.data, delimiter, chunk.line, quoting=quoting, lone=named == 1):
        if len(row.cells) < named or "".join(row.cells[named:]).strip():
            shown = chunk.data[row.start : row.end].decode(errors="replace").strip()[:80]
            raise DataError(
                f"{url}, line {row.line}: expected {named} cell(s) but found {len(row.cells)} in {shown!r}; correct "
                f"the row, quote cells that contain {delimiter!r}, or pass delimiter= or skip_rows="
            )
        for column, cell in zip(columns, row.cells, strict=False):
            column.append(cell)
    return [pa.array(column, pa.string()) for column in columns]


def _empty(column: pa.Array) -> pa.Array:
    return pc.or_(pc.equal(pc.binary_length(column), 0), pc.utf8_is_space(column))
