"""Splitting CSV rows into cells of text with Arrow, and checking their quotes, which Arrow does not do."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from fleet.data.formats.text import Chunk, count_lines, last_line_end
from fleet.model.errors import DataError

ESCAPES = {
    "doubled": rb'[^"\r\n]++|(?<=[^%(delimiter)b\r\n\\])"',  # Excel and pandas. In `5" disk`, the quote is plain text.
    "backslash in quotes": rb'[^"\r\n]++',  # Spark
    "backslash anywhere": rb'[^"\\\r\n]++|\\.',  # MySQL, and pandas with `escapechar`
    "doubled, beside backslashes": rb'[^"\r\n]++|(?<=[^%(delimiter)b\r\n])"',  # Raw text, such as JSON in a cell
}
"""The ways in which writers escape a quote, each with a pattern for the text that it allows outside quotes."""


class MalformedError(DataError):
    """The rows do not fit the dialect. They may fit another way of escaping."""

    def __init__(self, dialect: "Dialect", chunk: Chunk, line: int, problem: str) -> None:
        super().__init__(f"{dialect.url}, line {line}: {problem}")
        self.line, self.may_fit_another = line, dialect.quoting and (b"\\" in chunk.data or dialect.backslashed)


class Grid(NamedTuple):
    """The cells of some rows."""

    cells: pa.Array
    """All of the first column, then all of the second, and so on. So one call to Arrow examines every column."""
    sizes: np.ndarray
    """How many cells each row has in the file."""
    lines: np.ndarray
    """The line on which each row starts."""
    empty: np.ndarray
    """Whether each row has only empty cells."""

    @property
    def rows(self) -> int:
        return len(self.sizes)

    def row(self, number: int) -> list[str]:
        return list(self.cells.take(np.arange(number, len(self.cells), self.rows)).to_pylist())

    def filter(self, kept: np.ndarray) -> "Grid":
        if kept.all():
            return self
        cells = self.cells.filter(np.tile(kept, len(self.cells) // self.rows))
        return Grid(cells, self.sizes[kept], self.lines[kept], self.empty[kept])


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
    escapes: str = field(default="doubled", repr=False, kw_only=True)
    header: tuple[str, ...] = field(default=(), repr=False, kw_only=True)
    """A row that repeats the header is left out. Such rows come from joining files."""
    keep_empty_rows: bool = field(default=False, repr=False, kw_only=True)
    """Whether `,,` is a row. In the plans that the first release stored, it is not."""

    def rows_end(self, data: bytes, most: int | str = "") -> int:
        """The end of the leading rows that are whole and well quoted. `most` limits the number of rows."""
        end = last_line_end(data)
        if not most and not (self.quoting and (b'"' in data or (self.backslashed and b"\\" in data))):
            return end
        unquoted = ESCAPES[self.escapes] % {b"delimiter": re.escape(self.delimiter.encode())}
        row = rb"(?>%b|%b)*+" % (self._quoted, unquoted) if self.quoting else rb"[^\r\n]*+"
        found = re.compile(rb"(?s)(?>%b(?:\r\n?|\n)){,%b}+" % (row, str(most).encode())).match(data, 0, end)
        return found.end() if found else 0

    def check_quotes(self, chunk: Chunk, *, strict_tabs: bool = False) -> None:
        """Arrow would swallow the rows after an unclosed quote, and drop the quotes of `"Hi" he said`."""
        if (end := self.rows_end(chunk.data + b"\n")) <= len(chunk.data):
            problem = (
                "a quote opens here and is not closed at the end of a cell; close it, and write a quote inside a "
                'quoted cell as "". If quotes are plain text in this file, pass quoting=False'
            )
            raise MalformedError(self, chunk, chunk.line_at(end), problem)
        if strict_tabs and self.delimiter == "\t" and b'"' in chunk.data:
            # Tab-separated text is often written with no quoting, and two of its quotes may enclose rows by chance.
            for match in re.finditer(self._quoted, chunk.data, re.DOTALL):
                if b"\t" in match[0] and count_lines(match[0]):
                    raise DataError(
                        f"{self.url}, line {chunk.line_at(match.start())}: it is ambiguous whether this quote encloses "
                        "a cell or is part of its text; pass quoting=True or quoting=False"
                    )

    def may_escape_backslashes(self, data: bytes) -> bool:
        """Whether quotes hold backslashes only in pairs, and no doubled quote, as in a file from Spark."""
        cells = re.findall(self._quoted, data) if self.escapes == "doubled" and b"\\\\" in data else []
        inside = b" ".join(cell[1:-1] for cell in cells)
        return b"\\\\" in inside and not re.search(rb'[\\"]', inside.replace(b"\\\\", b""))

    def grid(self, chunk: Chunk) -> Grid:
        """The cells of the named columns, without blank lines. A short row is filled up with empty cells."""
        cells, sizes = self._cells(chunk.data)
        rows, lines = len(sizes), chunk.line + np.arange(len(sizes))
        if count_lines(chunk.data.removesuffix(b"\n").removesuffix(b"\r")) >= rows:
            ending = r"\r\n?|\n" if re.search(rb"\r(?!\n)", chunk.data) else r"\n"  # The latter is four times as fast.
            breaks = np.asarray(pc.count_substring_regex(cells, ending)).reshape(self.width, rows).sum(axis=0)
            lines += breaks.cumsum() - breaks
        blank = mask(pc.or_(pc.equal(pc.binary_length(cells), 0), pc.utf8_is_space(cells))).reshape(self.width, rows)
        if len(overfull := np.flatnonzero((sizes > self.width) | ~blank[self.named :].all(axis=0))):
            raise self.uneven_row_error(chunk, lines[overfull[0]], sizes[overfull[0]])
        if self.spaced:
            cells = pa.concat_arrays([cells[:rows], pc.utf8_ltrim(cells[rows:], " ")])
        grid = Grid(cells[: self.named * rows], sizes, lines, np.asarray(blank.all(axis=0)))
        kept = ~grid.empty
        if grid.empty.any():  # Arrow gives a blank line the same cells as `,,`.
            texts = chunk.data.splitlines()
            written = [texts[line] for line in (lines[grid.empty] - chunk.line).tolist()]
            if self.named == 1:  # With one column, `""` is how a missing value is told from a blank line.
                kept[grid.empty] = [text.startswith(b'""') for text in written]
                grid.empty[:] = False
            elif self.keep_empty_rows:
                kept[grid.empty] = [text.count(self.delimiter.encode()) >= self.named - 1 for text in written]
        if self.header:
            for row in np.flatnonzero(mask(pc.equal(cells[:rows], self.header[0]))).tolist():
                kept[row] &= tuple(grid.row(row)) != self.header
        return grid.filter(kept)

    def widest_row(self, data: bytes) -> int:
        return max([self.width, *(row.actual_columns for row in self._parse(self._for_arrow(data))[1])])

    def uneven_row_error(self, chunk: Chunk, line: int, size: int) -> MalformedError:
        shown = chunk.data.splitlines()[line - chunk.line].decode(errors="replace").strip()[:80]
        problem = f"expected {self.named} cell(s) but found {size} in {shown!r}"
        advice = f"correct the row, quote cells that contain {self.delimiter!r}, or pass delimiter= or skip_rows="
        return MalformedError(self, chunk, line, f"{problem}; {advice}")

    def _cells(self, data: bytes) -> tuple[pa.Array, np.ndarray]:
        """Every row's cells, and their number. Arrow skips rows of another width, so those are fitted and merged in."""
        table, uneven = self._parse(self._for_arrow(data))
        sizes, fitted = np.full(table.num_rows + len(uneven), self.width), []
        positions = [row.number - 2 for row in uneven]
        for position, row in zip(positions, uneven, strict=True):
            text, *spare = row.text.rsplit(self.delimiter, max(row.actual_columns - self.width, 0))
            if any(cell.strip() not in ("", '""') for cell in spare):
                text, spare = self.delimiter * (self.width - 1), []  # Only its size matters, as it will be refused.
            sizes[position] = row.actual_columns - len(spare)
            fitted.append(text + self.delimiter * (self.width - row.actual_columns) + "\n")
        if uneven:
            order = np.argsort(np.concatenate([np.delete(np.arange(len(sizes)), positions), positions]))
            table = pa.concat_tables([table, self._parse("".join(fitted).encode())[0]]).take(order)
        return pa.concat_arrays([part for column in table.columns for part in column.chunks]), sizes

    def _parse(self, data: bytes) -> tuple[pa.Table, list[arrow_csv.InvalidRow]]:
        names, uneven = [str(number) for number in range(self.width)], []

        def collect(row: arrow_csv.InvalidRow) -> str:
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
                escape_char=self.backslashed and "\\",
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=collect,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        return table[1:], uneven

    def _for_arrow(self, data: bytes) -> bytes:
        """Arrow allows no space before a quote, and takes every backslash for an escape, even that of `C:\\data`."""
        if self.spaced and self.quoting:
            data = re.sub(rb"(?s) ?(%b)" % self._quoted, rb"\1", data)
        if self.escapes == "backslash in quotes" and b"\\" in data:
            data = re.sub(rb"(?s)(%b)|\\" % self._quoted, lambda match: match[1] or rb"\\", data)
        if self.backslashed and b"\\" in data:
            escape = rb'(\\[\\"%b\r\n])|\\' % re.escape(self.delimiter.encode())
            data = re.sub(escape, lambda match: match[1] or rb"\\", data)
        return data

    @property
    def backslashed(self) -> bool:
        return self.escapes.startswith("backslash")

    @property
    def _quoted(self) -> bytes:
        """A pattern for a cell in quotes."""
        delimiter = re.escape(self.delimiter.encode())
        start = rb"(?<![^%b\r\n])" % delimiter + (rb"|(?<=%b )" % delimiter if self.spaced else b"")
        inside = rb'[^"\\]++|\\.' if self.backslashed else rb'[^"]++|""'
        return rb'(?:%b)"(?>%b)*+"(?= *+(?![^%b\r\n]))' % (start, inside, delimiter)


def mask(booleans: pa.Array) -> np.ndarray:
    return np.asarray(booleans.to_numpy(zero_copy_only=False))
