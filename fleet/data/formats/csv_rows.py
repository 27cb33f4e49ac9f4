"""A CSV file's rows as cells of text. Arrow parses them, once we have checked the quotes, which Arrow does not."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from fleet.data.formats.text import Chunk, count_lines, last_line_end
from fleet.model.errors import DataError

ESCAPES = ("doubled", "backslash in quotes", "backslash anywhere", "doubled, beside backslashes")
"""How writers escape a quote, in the order in which a file is tried: Excel and pandas, Spark, MySQL and pandas with
`escapechar`, and raw text in which a backslash before a quote means nothing."""


class MalformedError(DataError):
    """The rows do not fit the dialect. If they hold a backslash, they may fit another way of escaping."""

    line = 0
    backslash = False


@dataclass(frozen=True)
class Grid:
    """A chunk's rows that are not blank."""

    cells: pa.Array
    """All of the first column, then all of the second, and so on. So one call to Arrow examines every column."""
    sizes: np.ndarray
    """How many cells each row has in the file."""
    lines: Callable[[], np.ndarray]
    """For each row, the line on which it starts and the line after its last."""

    def column(self, number: int) -> pa.Array:
        return self.cells.slice(number * len(self.sizes), len(self.sizes))

    def row(self, number: int) -> list[str]:
        return list(self.cells.take(np.arange(number, len(self.cells), len(self.sizes))).to_pylist())


@dataclass(frozen=True)
class Dialect:
    url: str
    delimiter: str
    named: int
    """How many columns the table has."""
    width: int
    """How many cells most rows have. Those past the named ones are empty."""
    spaced: bool
    """Whether a space follows each delimiter, as in `a, b, c`."""
    quoting: bool
    escapes: str = field(default=ESCAPES[0], repr=False, kw_only=True)
    header: tuple[str, ...] = field(default=(), repr=False, kw_only=True)
    """A row that repeats it is left out. Such rows come from joining files."""

    def rows_end(self, data: bytes, most: int | str = "") -> int:
        """Where the leading rows that are whole and well quoted end."""
        end = last_line_end(data)
        if not most and not (self.quoting and (b'"' in data or self._backslashed)):
            return end
        found = re.compile(rb"(?s)(?:%b(?:\r\n?|\n)){,%b}+" % (self._row, str(most).encode())).match(data, 0, end)
        return found.end() if found else 0

    def check_quotes(self, chunk: Chunk) -> None:
        """Arrow would swallow the rows after an unclosed quote, and drop the quotes of `"Hi" he said`."""
        data = chunk.data + b"\n"
        if (end := self.rows_end(data)) < len(data):
            raise self._malformed(
                chunk,
                chunk.line + count_lines(data[:end]),
                "a quote opens here and is not closed at the end of a cell; close it, and write a quote inside a "
                'quoted cell as "". If quotes are plain text in this file, pass quoting=False',
            )

    def check_tabbed_quotes(self, chunk: Chunk) -> None:
        """Tab-separated text is often written with no quoting, and two of its quotes may enclose rows by chance."""
        for match in re.finditer(self._quoted, chunk.data, re.DOTALL) if b'"' in chunk.data else ():
            if b"\t" in match[0] and count_lines(match[0]):
                raise DataError(
                    f"{self.url}, line {chunk.line + count_lines(chunk.data[: match.start()])}: it is ambiguous "
                    "whether this quote encloses a cell or is part of its text; pass quoting=True or quoting=False"
                )

    def grid(self, chunk: Chunk) -> Grid:
        """The named columns. A short row is filled up with empty cells."""
        table, sizes = self._table(chunk)
        columns, count = [part for column in table.columns for part in column.chunks], len(sizes)
        written = pa.concat_arrays(columns)

        @functools.cache
        def lines() -> np.ndarray:
            spans = np.ones(count, np.int64)
            if count_lines(chunk.data) + (not chunk.data.endswith((b"\r", b"\n"))) > count:
                breaks = pc.count_substring_regex(written, r"\r\n?|\n").fill_null(0)
                spans += np.asarray(breaks).reshape(self.width, count).sum(axis=0)
            ends = chunk.line + spans.cumsum()
            return np.stack([ends - spans, ends], axis=1)

        cells = written.fill_null("")
        blank = _is_blank(cells).reshape(self.width, count)
        if len(overfull := np.flatnonzero((sizes > self.width) | ~blank[self.named :].all(axis=0))):
            raise self.uneven(chunk, lines()[overfull[0], 0], sizes[overfull[0]])
        kept = ~np.asarray(blank.all(axis=0))
        if self.named == 1:  # With one column, `""` is how a missing value is told from a blank line.
            kept |= mask(pc.equal(written[:count], "").fill_null(False))
        if self.spaced:
            cells = pa.concat_arrays([cells[:count], pc.utf8_ltrim(cells[count:], " ")])
        cells = cells[: self.named * count]
        for row in np.flatnonzero(mask(pc.equal(cells[:count], self.header[0]))) if self.header else ():
            kept[row] = tuple(cells.take(np.arange(row, len(cells), count)).to_pylist()) != self.header
        return Grid(
            cells if kept.all() else cells.filter(np.tile(kept, self.named)), sizes[kept], lambda: lines()[kept]
        )

    def widest_row(self, data: bytes) -> int:
        return max([self.width, *(row.actual_columns for row in self._parse(self._for_arrow(data))[1])])

    def uneven(self, chunk: Chunk, line: int, size: int) -> MalformedError:
        shown = chunk.data.splitlines()[line - chunk.line].decode(errors="replace").strip()[:80]
        return self._malformed(
            chunk,
            line,
            f"expected {self.named} cell(s) but found {size} in {shown!r}; correct the row, quote cells that contain "
            f"{self.delimiter!r}, or pass delimiter= or skip_rows=",
        )

    def _table(self, chunk: Chunk) -> tuple[pa.Table, np.ndarray]:
        """Every row, and its number of cells. Arrow sets aside rows of another width, and gets them back evened out."""
        table, uneven = self._parse(self._for_arrow(chunk.data))
        sizes = np.full(table.num_rows + len(uneven), self.width)
        if not uneven:
            return table, sizes
        evened, places = [], [row.number - 2 for row in uneven]
        for place, row in zip(places, uneven, strict=True):
            spare = row.actual_columns - self.width
            text, *ending = row.text.rsplit(self.delimiter, max(spare, 0))
            sizes[place] = row.actual_columns
            if any(cell.strip() not in ("", '""') for cell in ending):
                text = self.delimiter * (self.width - 1)  # Only its place matters, as the row will be refused.
            elif spare > 0:
                sizes[place] = self.width
            evened.append(text + self.delimiter * -spare + "\n")
        order = np.argsort(np.concatenate([np.delete(np.arange(len(sizes)), places), places]))
        return pa.concat_tables([table, self._parse("".join(evened).encode())[0]]).take(order), sizes

    def _parse(self, data: bytes) -> tuple[pa.Table, list[arrow_csv.InvalidRow]]:
        names, uneven = [str(number) for number in range(self.width)], []

        def set_aside(row: arrow_csv.InvalidRow) -> str:
            uneven.append(row)
            return "skip"

        # Arrow must own the bytes, since its threads crash if they release Python's while the interpreter exits.
        source = pa.BufferOutputStream()
        source.write(b"\n" + data)  # Without the blank line, a first cell's U+FEFF would pass for a byte-order mark.
        table = arrow_csv.read_csv(
            source.getvalue(),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 2, column_names=names),
            arrow_csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char=self.quoting and '"',
                escape_char=self._backslashed and "\\",
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                check_utf8=False,
                null_values=[""],
                strings_can_be_null=self.named == 1,
                quoted_strings_can_be_null=False,
            ),
        )
        return table[1:], uneven

    def _for_arrow(self, data: bytes) -> bytes:
        """Arrow knows no space before a quote, and takes every backslash for an escape, even that of `C:\\data`."""
        if self.spaced and self.quoting:
            data = re.sub(rb"(?s) ?(%b)" % self._quoted, rb"\1", data)
        if self.escapes == "backslash in quotes":
            data = re.sub(rb"(?s)(%b)|\\" % self._quoted, lambda match: match[1] or rb"\\", data)
        if self._backslashed:
            escape = rb'(\\[\\"%b\r\n])|\\' % re.escape(self.delimiter.encode())
            data = re.sub(escape, lambda match: match[1] or rb"\\", data)
        return data

    @property
    def _backslashed(self) -> bool:
        return self.escapes.startswith("backslash")

    @property
    def _quoted(self) -> bytes:
        """A pattern for a cell in quotes."""
        delimiter = re.escape(self.delimiter.encode())
        start = rb"(?<![^%b\r\n])" % delimiter + (rb"|(?<=%b )" % delimiter if self.spaced else b"")
        inside = rb'[^"\\]++|\\.' if self._backslashed else rb'[^"]++|""'
        return rb'(?:%b)"(?:%b)*+"(?= *+(?![^%b\r\n]))' % (start, inside, delimiter)

    @property
    def _row(self) -> bytes:
        """A pattern for a row. Where quotes are doubled, one in the middle of a cell is plain text, as in `5" disk`."""
        delimiter = re.escape(self.delimiter.encode())
        unquoted = {
            "doubled": rb'[^"\r\n]++|(?<=[^%b\r\n\\])"' % delimiter,
            "backslash in quotes": rb'[^"\r\n]++',
            "backslash anywhere": rb'[^"\\\r\n]++|\\.',
            "doubled, beside backslashes": rb'[^"\r\n]++|(?<=[^%b\r\n])"' % delimiter,
        }
        return rb"(?:%b|%b)*+" % (self._quoted, unquoted[self.escapes]) if self.quoting else rb"[^\r\n]*+"

    def _malformed(self, chunk: Chunk, line: int, problem: str) -> MalformedError:
        error = MalformedError(f"{self.url}, line {line}: {problem}")
        error.line, error.backslash = line, self.quoting and b"\\" in chunk.data
        return error


def mask(booleans: pa.Array) -> np.ndarray:
    return np.asarray(booleans.to_numpy(zero_copy_only=False))


def _is_blank(cells: pa.Array) -> np.ndarray:
    return mask(pc.or_(pc.equal(pc.binary_length(cells), 0), pc.utf8_is_space(cells)))
