"""CSV files. A scan reads every row once, so that counts and types are settled before any rank starts."""

import codecs
import functools
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleet.data.blocks import Block, Columns, Paths
from fleet.data.formats import csv_types, text
from fleet.data.formats.columns import check_unique, partition_values, select
from fleet.data.formats.csv_header import read_header
from fleet.data.formats.csv_rows import Dialect, MalformedError, likely_escapes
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
_TOTAL = re.compile(r"(?i)\W*((grand )?totale?s?|sum(me|a)?|gesamt\w*|итого|合计|合計)\b.{,20}|all")


@dataclass
class _Options:
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    quoting: bool | str | None = None
    skip_rows: int | None = None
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

    def parse(self, data: bytes, names: Sequence[str]) -> Columns:
        grid, wanted, parsed = self.grid(text.Chunk(data)), set(names), {}
        groups: dict[tuple[pa.DataType, str], dict[str, pa.Array]] = {}  # One call to Arrow converts each group.
        for name, at, kind, mark in self.columns:
            if name in wanted:
                groups.setdefault((kind, mark), {})[name] = grid.cells.slice(at * grid.rows, grid.rows)
        for (kind, mark), columns in groups.items():
            cells = pa.concat_arrays(list(columns.values()))
            if self.delimiter == "\x01":  # Hive writes a null as \N in a column of text too.
                cells = pc.if_else(pc.equal(cells, "\\N"), None, cells)
            values = csv_types.convert(cells, kind, mark)
            parsed.update({name: values.slice(at * grid.rows, grid.rows) for at, name in enumerate(columns)})
        return parsed


@dataclass
class _FileScan:
    contents: text.Text
    dialect: Dialect
    warnings: list[str]
    columns: dict[str, ColumnStats]
    cuts: list[text.Cut] = field(default_factory=list)
    last_line: int = 0
    last_row: Sequence[str] = ()


def scan(paths: Paths, *, include_paths: bool = False, file_extensions: Extensions = None, **given: Any) -> list[Block]:
    options, found = _Options(**given), find(paths, _FORMAT, file_extensions)
    scans = list(filter(None, map_files(functools.partial(_scan_file, options=options), [file for file, _ in found])))
    if not scans:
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


def _scan_file(file: File, options: _Options) -> _FileScan | None:
    """Scan the file with the first way of escaping quotes that all of it fits. Return None for an empty file."""
    errors: list[MalformedError] = []
    for escapes in likely_escapes(file.url, options.quoting):
        try:
            result = _scan_rows(file, options, escapes)
        except MalformedError as error:
            errors.append(error)
            if not errors[0].may_fit_another:
                break
        else:
            return result and _without_totals(result, options)
    raise DataError(*max(errors, key=lambda error: error.line).args)


def _scan_rows(file: File, options: _Options, escapes: str, end_line: int | None = None) -> _FileScan | None:
    given = Dialect(file.url, options.delimiter or "", 1, 1, False, options.quoting is not False, escapes=escapes)
    with text.ChunkReader.open(file, options.encoding, _ENCODING_ADVICE) as reader:
        if not (header := read_header(reader, given, options.skip_rows, options.column_names)):
            return None
        dialect, written, messages = header
        names = [name or f"column_{number}" for number, name in enumerate(written, 1)]
        check_unique(names, f"{file.url}, line {reader.line - 1}", "rename one, or pass column_names= and skip_rows=")
        marks = (options.decimal,) if options.decimal else DECIMAL_MARKS
        stats = [ColumnStats(dialect, name, at, marks, options.types.get(name)) for at, name in enumerate(names)]
        result, short_rows, first_short = _FileScan(reader.text, dialect, messages, {}), 0, dict[int, MalformedError]()
        for chunk in reader.chunks(dialect.rows_end, len(names)):
            if end_line is not None:
                chunk = chunk._replace(data=text.first_lines(chunk.data, max(end_line - chunk.line, 0)))
            dialect.check_quotes(chunk, strict_tabs=options.quoting is None)
            if options.quoting is None and dialect.may_escape_backslashes(chunk.data):
                messages.append(f"{file.url} {_BACKSLASH_WARNING}")
            if not (grid := dialect.grid(chunk)).rows:
                continue
            csv_types.observe(grid, stats)
            result.cuts.append(text.Cut(chunk.offset, chunk.offset + len(chunk.data), grid.rows))
            result.last_line, result.last_row = grid.lines()[-1, 0], grid.row(grid.rows - 1)
            short_rows, unended = short_rows + (grid.sizes < len(names)).sum(), chunk.data[-1] not in b"\r\n"
            for size, row in zip(*np.unique(grid.sizes, return_index=True), strict=True):
                if size < len(names) and size not in first_short:
                    first_short[size] = dialect.uneven_row_error(chunk, grid.lines()[row, 0], size)
    # Writers may leave out the empty cells at the end of a row. But a short row may also be cut off, or be a note.
    for size, error in first_short.items():
        only_the_last = error.line == result.last_line and short_rows == 1
        note = size == 1 and (only_the_last or stats[0].counts["number"] < max(stats[0].counts["value"], 1))
        if note or (only_the_last and unended) or short_rows == sum(cut.rows for cut in result.cuts):
            raise error
    if first_short:
        messages.append(
            f"{file.url}, line {min(error.line for error in first_short.values())}: this row has too few cells, so its "
            f"last ones are read as empty ({short_rows} such row(s) in all); check that no line break has split it"
        )
    # A column with neither a name nor a value comes from a spare delimiter.
    result.columns = {each.name: each for each in stats if written[each.position] or each.counts["filled"]}
    return result


def _without_totals(result: _FileScan, options: _Options) -> _FileScan:
    """Leave out a last row that is labelled as a total, if it holds the sum of some column above it."""
    label, dialect = next((cell.strip() for cell in result.last_row if cell.strip()), ""), result.dialect
    above = _TOTAL.fullmatch(label) and _scan_rows(result.contents.file, options, dialect.escapes, result.last_line)
    if not above or sum(cut.rows for cut in above.cuts) < 2:
        return result
    sums = np.zeros((len(DECIMAL_MARKS), dialect.named))
    for _, data in text.read_cuts(above.contents, above.cuts):
        sums += csv_types.sums(dialect.grid(text.Chunk(data)).cells, dialect.named)
    totals, where = csv_types.sums(pa.array(result.last_row), dialect.named), f"{dialect.url}, line {result.last_line}"
    if np.isclose(sums, totals, rtol=1e-3, atol=0)[totals != 0].any():
        above.warnings.append(f"{where} is left out, since it holds the totals of the rows above it")
        return above
    if totals.any() and re.fullmatch(r"(grand )?totals?:?", label, re.IGNORECASE):
        result.warnings.append(f"{where} is labelled {label!r} but holds no column's sum, so it is read as a row")
    return result
