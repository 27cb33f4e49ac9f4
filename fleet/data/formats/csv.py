"""CSV files. A scan reads every row once, so that counts and types are settled before any rank starts."""

import codecs
import functools
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleet.data.blocks import Block, Columns, Paths
from fleet.data.formats import csv_types, text
from fleet.data.formats.columns import check_unique, partition_values, select
from fleet.data.formats.csv_header import HEADERLESS_FILE, read_header
from fleet.data.formats.csv_rows import ESCAPES, Dialect, Grid, MalformedError
from fleet.data.formats.csv_types import DECIMAL_MARKS, ColumnStats
from fleet.data.formats.files import File, map_files
from fleet.data.formats.listing import Extensions, FileFormat, find
from fleet.model.errors import DataError

_FORMAT = FileFormat("CSV", ("csv", "tsv", "psv"))
_ENCODING_ADVICE = 'pass encoding= (Excel on Windows saves "cp1252"), or save it as UTF-8'
_BACKSLASH_WARNING = (
    "has pairs of backslashes inside quotes, which are read as written; pass quoting='backslash' if Spark or MySQL "
    "wrote each pair for one backslash, or quoting=True to confirm"
)
_DELIMITER = re.compile(r'[^"\r\n\0\x80-\U0010ffff]')
_SPARK_FILE = re.compile(r"/part-\d+-[^/]*([-.]c\d{3}|-[0-9a-f]{12})\b[^/]*$")
_TOTAL = re.compile(r"(?i)\W*((grand )?totale?s?|sum(me|a)?|gesamt\w*|итого|合计|合計)\b.{,20}|all")


@dataclass
class _Options:
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    quoting: bool | str | None = None
    skip_rows: int | None = None
    keep_empty_rows: bool | None = None
    column_names: Sequence[str] | None = None
    column_types: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        delimiter, names, types = self.delimiter, self.column_names, self.column_types or {}
        if delimiter is not None and not (isinstance(delimiter, str) and _DELIMITER.fullmatch(delimiter)):
            raise DataError(f"delimiter should be one ASCII character, such as ';' or '\\t', not {delimiter!r}")
        if self.decimal not in (None, *DECIMAL_MARKS):
            raise DataError(f"decimal should be '.' or ',', not {self.decimal!r}")
        if self.quoting not in (None, True, False, "backslash"):
            raise DataError(f"quoting should be True, False or 'backslash', not {self.quoting!r}")
        if self.keep_empty_rows not in (None, True, False):
            raise DataError(f"keep_empty_rows should be True or False, not {self.keep_empty_rows!r}")
        if self.skip_rows is not None and not (isinstance(self.skip_rows, int) and self.skip_rows >= 0):
            raise DataError(f"skip_rows should be a number of lines, not {self.skip_rows!r}")
        if names is not None:
            if isinstance(names, str) or not len(names) or not all(isinstance(name, str) and name for name in names):
                raise DataError(f"column_names should be a list of names, not {names!r}")
            check_unique(names, "column_names", "rename one")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, TypeError):
                raise DataError(f"encoding should be one that Python knows, not {self.encoding!r}") from None
            self.encoding = codecs.lookup(self.encoding).name
        if not isinstance(types, Mapping):
            raise DataError(f"column_types should be a dict from names to types, not {types!r}")
        self.types = {name: csv_types.arrow_type(name, kind) for name, kind in types.items()}


@dataclass(frozen=True)
class _Parser(Dialect):
    columns: tuple[tuple[str, int, pa.DataType, str], ...]
    """The name, position, type and decimal mark of each column."""

    @property
    def names(self) -> list[str]:
        return [name for name, *_ in self.columns]

    def parse(self, data: bytes, names: Sequence[str], rows: int) -> Columns:
        grid, wanted, parsed = self.grid(text.Chunk(data)), set(names), {}
        size = min(rows, grid.rows)
        groups: dict[tuple[pa.DataType, str], dict[str, pa.Array]] = {}  # One call to Arrow converts each group.
        for name, at, kind, mark in self.columns:
            if name in wanted:
                groups.setdefault((kind, mark), {})[name] = grid.cells.slice(at * grid.rows, size)
        for (kind, mark), columns in groups.items():
            cells = pa.concat_arrays(list(columns.values()))
            if self.delimiter == "\x01":  # Hive writes a null as \N in a column of text too.
                cells = pc.if_else(pc.equal(cells, "\\N"), None, cells)
            values = csv_types.convert(cells, kind, mark)
            parsed.update({name: values.slice(at * size, size) for at, name in enumerate(columns)})
        return parsed


@dataclass
class _FileScan:
    contents: text.Text
    dialect: Dialect
    doubtful_header: list[str]
    """The first row, unless it is surely the header."""
    warnings: list[str]
    columns: dict[str, ColumnStats] = field(default_factory=dict)
    cuts: list[text.Cut] = field(default_factory=list)
    rows: int = 0
    last_number: int = 0
    last_line: int = 0
    last_row: Sequence[str] = ()
    """These three describe the last row that is not empty."""
    empty_rows: int = 0
    short_rows: int = 0
    first_short: dict[int, MalformedError] = field(default_factory=dict)
    """The first row with each number of cells that is too few."""
    sums: np.ndarray | float = 0.0

    def add(self, chunk: text.Chunk, grid: Grid) -> None:
        if len(filled := np.flatnonzero(~grid.empty)):
            last = int(filled[-1])
            self.last_number, self.last_line, self.last_row = self.rows + last + 1, grid.lines[last], grid.row(last)
        self.empty_rows += int(grid.empty.sum())
        short = grid.sizes < self.dialect.named
        for size in set(grid.sizes[short].tolist()).difference(self.first_short):
            self.first_short[size] = self.dialect.uneven_row_error(chunk, grid.lines[grid.sizes == size][0], size)
        self.cuts.append(text.Cut(chunk.offset, chunk.offset + len(chunk.data), grid.rows))
        self.rows, self.short_rows = self.rows + grid.rows, self.short_rows + short.sum()


def scan(paths: Paths, *, include_paths: bool = False, file_extensions: Extensions = None, **given: Any) -> list[Block]:
    options, found = _Options(**given), find(paths, _FORMAT, file_extensions)
    if not (scans := _scan_files([file for file, _ in found], options)):
        return []
    first, messages = scans[0], list[str]()
    for one, other in [pair for each in scans for pair in ((first, each), (each, first))]:
        if missing := [name for name in one.columns if name not in other.columns]:
            raise DataError(
                f"{one.dialect.url} has a column {missing[0]!r} that {other.dialect.url} lacks (it has "
                f"{list(other.columns)}); give the files the same header, or pass column_names=[...] if they have none"
            )
    select(list(options.types), list(first.columns), first.dialect.url)
    types = csv_types.infer([each.columns for each in scans], messages.append)
    for message in list(dict.fromkeys(messages + [message for each in scans for message in each.warnings]))[:5]:
        warnings.warn(message, stacklevel=2)
    partitions, blocks = partition_values(dict(found), types), []
    for at, each in enumerate(scans):
        columns = tuple((name, each.columns[name].position, kind, marks[at]) for name, (kind, marks) in types.items())
        parser = _Parser(**vars(each.dialect), columns=columns)
        blocks += text.make_blocks(each.contents, each.cuts, parser, include_paths, partitions[each.contents.file])
    return blocks


def _scan_files(files: list[File], options: _Options) -> list[_FileScan]:
    """Files that share a header start alike. So if their first rows differ and none is surely a header, none is one."""
    scans = list(filter(None, map_files(functools.partial(_scan_file, options=options), files)))
    if len({frozenset(each.columns) for each in scans}) < 2 or not all(each.doubtful_header for each in scans):
        return scans
    width, *other_widths = {len(each.doubtful_header) for each in scans}
    shared = Counter(cell for each in scans for cell in set(each.doubtful_header) if cell)
    if other_widths or 2 * max(shared.values()) > len(scans):
        return scans
    warnings.warn(
        f"{scans[0].dialect.url} and the other files start with different rows. Each is read as a row, and the columns "
        "are named column_1 and so on; pass column_names=[...] to confirm, or give the files the same header",
        stacklevel=2,
    )
    return _scan_files(files, replace(options, column_names=[f"column_{at + 1}" for at in range(width)]))


def _scan_file(file: File, options: _Options) -> _FileScan | None:
    """Scan the file with the first way of escaping quotes that all of it fits. Return None for an empty file."""
    styles, errors = list(ESCAPES), list[MalformedError]()
    if options.quoting == "backslash":
        styles = ["backslash in quotes", "backslash anywhere"]
    elif options.quoting is None and _SPARK_FILE.search(file.url):  # Its text may not show that it has escapes.
        styles.sort(key=lambda style: style != "backslash in quotes")
    for escapes in styles:
        try:
            result = _scan_rows(file, options, escapes)
        except MalformedError as error:
            errors.append(error)
            if not errors[0].may_fit_another:
                break
        else:
            return result and _without_totals(*_without_empty_rows(result, options))
    raise DataError(*max(errors, key=lambda error: error.line).args)


def _scan_rows(file: File, options: _Options, escapes: str, totals_line: int = 0) -> _FileScan | None:
    """With `totals_line`, this takes only the rows above that line, and adds up their numbers."""
    quoting, keep, messages = options.quoting is not False, options.keep_empty_rows is not False, list[str]()
    given = Dialect(file.url, options.delimiter or "", 1, 1, False, quoting, escapes=escapes, keep_empty_rows=keep)
    with text.ChunkReader.open(file, options.encoding, _ENCODING_ADVICE) as reader:
        if not (header := read_header(reader, given, options.skip_rows, options.column_names, messages)):
            return None
        dialect, written, doubtful = header
        names = [name or f"column_{number}" for number, name in enumerate(written, 1)]
        check_unique(names, f"{file.url}, line {reader.line - 1}", "rename one, or pass column_names= and skip_rows=")
        marks = (options.decimal,) if options.decimal else DECIMAL_MARKS
        stats = [ColumnStats(dialect, name, at, marks, options.types.get(name)) for at, name in enumerate(names)]
        result, unended = _FileScan(reader.text, dialect, doubtful, messages), False
        for chunk in reader.chunks(dialect.rows_end, len(names)):
            dialect.check_quotes(chunk, strict_tabs=options.quoting is None)
            if options.quoting is None and dialect.may_escape_backslashes(chunk.data):
                messages.append(f"{file.url} {_BACKSLASH_WARNING}")
            grid = dialect.grid(chunk)
            if totals_line:
                grid = grid.filter(grid.lines < totals_line)
                result.sums += csv_types.sums(grid.cells, len(names))
            if grid.rows:
                csv_types.observe(grid, stats)
                result.add(chunk, grid)
                unended = not (totals_line or grid.empty[-1] or chunk.data.endswith((b"\r", b"\n")))
    if result.short_rows:
        _check_short_rows(result, stats[0].counts, unended=unended)
    # A column with neither a name nor a value comes from a spare delimiter.
    result.columns = {each.name: each for each in stats if written[each.position] or each.counts["filled"]}
    return result


def _check_short_rows(result: _FileScan, first_column: Counter[str], *, unended: bool) -> None:
    """Writers may leave out the empty cells at the end of a row. But a short row may also be cut off, or be a note."""
    for size, error in sorted(result.first_short.items()):
        only_the_last = error.line == result.last_line and result.short_rows == 1
        note = size == 1 and (only_the_last or first_column["number"] < max(first_column["value"], 1))
        if note or (only_the_last and unended) or result.short_rows == result.last_number:
            raise error
    result.warnings.append(
        f"{result.dialect.url}, line {min(error.line for error in result.first_short.values())}: this row has too few "
        f"cells, so its last ones are read as empty ({result.short_rows} such row(s) in all); check that no line break "
        "has split it"
    )


def _without_empty_rows(result: _FileScan, options: _Options) -> tuple[_FileScan, _Options]:
    """Spark and Hive write `,,` for a row of nulls. Elsewhere it is more often a row that a spreadsheet left unused."""
    url = result.dialect.url
    is_sample = options.keep_empty_rows or _SPARK_FILE.search(url) or HEADERLESS_FILE.search(url)
    if is_sample or not result.empty_rows:
        return result, options
    options = replace(options, keep_empty_rows=False)
    without = _scan_rows(result.contents.file, options, result.dialect.escapes)
    assert without
    without.warnings.append(
        f"{url} has {result.empty_rows} row(s) of only empty cells, which are left out; pass keep_empty_rows=True if "
        "they are samples, or False to confirm"
    )
    return without, options


def _without_totals(result: _FileScan, options: _Options) -> _FileScan:
    """Leave out a last row that is labelled as a total, if it holds the sum of some column above it."""
    label, dialect = next((cell.strip() for cell in result.last_row if cell.strip()), ""), result.dialect
    above = _TOTAL.fullmatch(label) and _scan_rows(result.contents.file, options, dialect.escapes, result.last_line)
    if not above or above.last_number < 2:
        return result
    totals, where = csv_types.sums(pa.array(result.last_row), dialect.named), f"{dialect.url}, line {result.last_line}"
    if np.isclose(above.sums, totals, rtol=1e-3, atol=0)[totals != 0].any():
        above.warnings.append(f"{where} is left out, since it holds the totals of the rows above it")
        return above
    if totals.any() and re.fullmatch(r"(grand )?totals?:?", label, re.IGNORECASE):
        result.warnings.append(f"{where} is labelled {label!r} but holds no column's sum, so it is read as a row")
    return result
