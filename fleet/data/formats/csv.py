"""CSV files. A scan reads every row once, so that counts and types are settled before any rank starts."""

import codecs
import contextlib
import functools
import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleet.data.blocks import Block, Columns, Paths
from fleet.data.formats import csv_rows
from fleet.data.formats.columns import check_path_is_free, check_unique, pick
from fleet.data.formats.csv_header import Header, read_header
from fleet.data.formats.csv_types import MARKS, Cell, Evidence, convert, is_number
from fleet.data.formats.files import File, for_each
from fleet.data.formats.listing import Extensions, Kind, find
from fleet.data.formats.text import ROW_BYTES, Chunk, Cut, Cutter, Text, blocks, count_lines, last_line_end
from fleet.model import limits
from fleet.model.errors import DataError

_KIND = Kind("CSV", ("csv", "tsv", "psv"))
_ENCODING_FIX = 'pass encoding= (Excel on Windows saves "cp1252"), or save it as UTF-8'


@dataclass(frozen=True)
class _Options:
    delimiter: str | None
    decimal: str | None
    encoding: str | None
    skip_rows: int | None
    names: Sequence[str] | None
    types: dict[str, pa.DataType]
    quoting: bool | None


@dataclass(frozen=True)
class _Parser:
    url: str
    delimiter: str
    named: int
    width: int
    spaced: bool
    quoting: bool
    columns: tuple[tuple[str, int, pa.DataType, str], ...]
    """The name, position, type and decimal mark of each."""

    @property
    def names(self) -> list[str]:
        return [name for name, *_ in self.columns]

    def parse(self, data: bytes, names: Sequence[str]) -> Columns:
        cells = csv_rows.cells(self.url, Chunk(data, 0, 1), self.delimiter, self.named, self.width, self.quoting)
        if self.spaced:
            cells[1:] = [pc.utf8_ltrim(column, " ") for column in cells[1:]]
        return {name: convert(cells[at], kind, mark) for name, at, kind, mark in self.columns if name in names}


@dataclass(frozen=True)
class _Survey:
    text: Text
    header: Header
    cuts: list[Cut]
    positions: dict[str, int]
    evidence: dict[str, Evidence]

    @property
    def url(self) -> str:
        return self.text.file.url

    @functools.cached_property
    def marks(self) -> set[str]:
        return {column.proven for column in self.evidence.values() if column.proven}

    def about(self, name: str, cell: Cell) -> str:
        return f"{self.url}, line {cell.line}: {cell.value[:60]!r} in column {name!r}"


def scan(
    paths: Paths,
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    quoting: bool | None = None,
    skip_rows: int | None = None,
    column_names: Sequence[str] | None = None,
    column_types: Mapping[str, Any] | None = None,
    include_paths: bool = False,
    file_extensions: Extensions = None,
) -> list[Block]:
    options = _checked(delimiter, decimal, encoding, skip_rows, column_names, column_types or {}, quoting)
    files = [file for file, _ in find(paths, _KIND, file_extensions)]
    surveys = [survey for survey in for_each(functools.partial(_survey, options=options), files) if survey]
    if not surveys:
        return []
    names = _common_names(surveys)
    pick(list(options.types), names, surveys[0].url)
    if include_paths:
        check_path_is_free(names, surveys[0].url)
    for remark in [remark for survey in surveys for remark in survey.header.remarks][:5]:
        warnings.warn(remark, stacklevel=2)
    elsewhere: dict[str, set[str]] = {}
    for survey in surveys:
        elsewhere.setdefault(survey.header.delimiter, set()).update(survey.marks)
    settled = {name: _settle(name, surveys, elsewhere) for name in names}
    found = []
    for number, survey in enumerate(surveys):
        header = survey.header
        columns = tuple((name, survey.positions[name], kind, marks[number]) for name, (kind, marks) in settled.items())
        parser = _Parser(
            survey.url, header.delimiter, len(header.names), header.width, header.spaced, quoting is not False, columns
        )
        found += blocks(survey.text, survey.cuts, parser, include_paths)
    return found


def _checked(
    delimiter: Any,
    decimal: Any,
    encoding: Any,
    skip_rows: Any,
    names: Any,
    types: Mapping[str, Any],
    quoting: bool | None,
) -> _Options:
    if delimiter is not None and not (
        isinstance(delimiter, str) and re.fullmatch(r'[^"\r\n\0\x80-\U0010ffff]', delimiter)
    ):
        raise DataError(f"delimiter should be one ASCII character, such as ';' or '\\t', not {delimiter!r}")
    if decimal not in (None, *MARKS):
        raise DataError(f"decimal should be '.' or ',', not {decimal!r}")
    if skip_rows is not None and not (isinstance(skip_rows, int) and skip_rows >= 0):
        raise DataError(f"skip_rows should be a number of lines, not {skip_rows!r}")
    if names is not None:
        if isinstance(names, str) or not len(names) or not all(isinstance(name, str) and name for name in names):
            raise DataError(f"column_names should be a list of names, not {names!r}")
        check_unique(names := list(names), "column_names", "rename one")
    if encoding is not None:
        try:
            "a".encode(encoding)
        except (LookupError, TypeError):
            raise DataError(f"encoding should be one that Python knows, such as 'cp1252', not {encoding!r}") from None
        encoding = codecs.lookup(encoding).name.removesuffix("-sig")
    if not isinstance(types, Mapping):
        raise DataError(f"column_types should be a dict from names to types, not {types!r}")
    return _Options(
        delimiter, decimal, encoding, skip_rows, names, {n: _type(n, kind) for n, kind in types.items()}, quoting
    )


def _type(name: str, given: Any) -> pa.DataType:
    try:
        if isinstance(given, pa.DataType):
            kind = given
        elif isinstance(given, str) and given not in ("int", "float"):
            kind = pa.type_for_alias(given)
        else:
            kind = pa.from_numpy_dtype(np.dtype(given))
        pa.array([], pa.string()).cast(kind)
    except (ValueError, TypeError, pa.ArrowException):
        raise DataError(f"column_types: {name!r} cannot be {given!r}; use a type such as str or 'float32'") from None
    return kind


def _survey(file: File, options: _Options) -> _Survey | None:
    text, quoting = Text.open(file, options.encoding, _ENCODING_FIX), options.quoting is not False
    with contextlib.closing(Cutter(text)) as cutter:
        header = read_header(text, cutter, options.delimiter, options.skip_rows, options.names, quoting)
        if header is None:
            return None
        delimiter, cuts = header.delimiter, []
        names = [name or f"column_{number}" for number, name in enumerate(header.names, 1)]
        check_unique(names, file.url, "rename one")
        marks = (options.decimal,) if options.decimal else MARKS
        evidence = {name: Evidence(marks, options.types.get(name)) for name in names}

        def stuck(chunk: Chunk) -> DataError:
            csv_rows.check_quotes(file.url, chunk, delimiter)
            return DataError(f"{file.url}, line {chunk.line}: a row is over {limits.size(ROW_BYTES)}; check the file")

        row_end = functools.partial(csv_rows.last_row_end, delimiter=delimiter) if quoting else last_line_end
        for chunk in cutter.chunks(row_end, stuck):
            if quoting:
                csv_rows.check_quotes(file.url, chunk, delimiter)
            if options.quoting is None and delimiter == "\t":
                csv_rows.check_tabbed_quotes(file.url, chunk)
            columns = csv_rows.cells(file.url, chunk, delimiter, len(names), header.width, quoting)
            cuts.append(Cut(chunk.offset, chunk.offset + len(chunk.data), len(columns[0])))
            line_of = _Lines(
                chunk,
                len(columns[0]),
                csv_rows.rows(chunk.data, delimiter, chunk.line, quoting=quoting, lone=len(names) == 1),
            )
            for name, cells in zip(names, columns, strict=True):
                evidence[name].add(cells, line_of)
    # A column with neither a name nor a value is only a spare delimiter.
    kept = {name: at for at, name in enumerate(names) if header.names[at] or not evidence[name].empty}
    return _Survey(text, header, cuts, kept, {name: evidence[name] for name in kept})


class _Lines:
    """The line on which each of a chunk's rows starts, worked out only as far as it is asked for."""

    def __init__(self, chunk: Chunk, count: int, rows: Iterator[csv_rows.Row]) -> None:
        self._first = chunk.line
        self._one_each = count_lines(chunk.data) + (not chunk.data.endswith((b"\r", b"\n"))) == count
        self._rows = rows
        self._known: list[int] = []

    def __call__(self, row: int) -> int:
        if self._one_each:
            return self._first + row
        self._known += [each.line for each in itertools.islice(self._rows, max(row + 1 - len(self._known), 0))]
        return self._known[row]


def _common_names(surveys: list[_Survey]) -> list[str]:
    first = surveys[0]
    for survey in surveys:
        for one, other in ((first, survey), (survey, first)):
            for name in one.positions:
                if name not in other.positions:
                    raise DataError(
                        f"{one.url} has a column {name!r} that {other.url} lacks (it has {list(other.positions)}); "
                        "give the files the same header, or read them separately"
                    )
    return list(first.positions)


def _settle(name: str, surveys: list[_Survey], elsewhere: dict[str, set[str]]) -> tuple[pa.DataType, list[str]]:
    """A column's type, and its decimal mark in each file."""
    columns = [survey.evidence[name] for survey in surveys]
    given, points = columns[0].given, ["."] * len(surveys)
    values = sum(column.values for column in columns)
    if given is None and values and values == sum(column.booleans for column in columns):
        return pa.bool_(), points
    for survey, column in zip(surveys, columns, strict=True):
        if not column.possible:
            return _not_numbers(survey.about(name, column.stray), column.stray, columns), points
    if given is not None and not is_number(given):
        return given, points
    marks = []
    for survey, column in zip(surveys, columns, strict=True):
        mark = _mark(name, survey, survey.marks or elsewhere[survey.header.delimiter])
        if mark is None:
            cell = min(column.punctuated.values())
            return _not_numbers(survey.about(name, cell), cell, columns), points
        marks.append(mark)
    if given is not None:
        return given, marks
    fractions = any(column.exponents or mark in column.punctuated for column, mark in zip(columns, marks, strict=True))
    if not values or max(column.largest for column in columns) > (2**53 if fractions else 2**63 - 1):
        return pa.string(), points
    return pa.float64() if fractions else pa.int64(), marks


def _not_numbers(about: str, cell: Cell, columns: list[Evidence]) -> pa.DataType:
    if columns[0].given is not None:
        raise DataError(f"{about} cannot be read as {columns[0].given}; correct it, or change column_types")
    mostly_numbers = 2 * sum(column.numbers for column in columns) >= sum(column.values for column in columns)
    if mostly_numbers and not cell.value.isdigit():  # Digits with a leading zero are an id, and no mistake.
        warnings.warn(
            f"{about} is not a number, so the whole column is read as text; correct it, or confirm with column_types",
            stacklevel=2,
        )
    return pa.string()


def _mark(name: str, survey: _Survey, proven: set[str]) -> str | None:
    """`proven` holds the marks that other columns leave no doubt about. None if the column is not numbers."""
    column, semicolons = survey.evidence[name], survey.header.delimiter == ";"
    possible = column.possible
    if not column.punctuated or len(column.marks) == 1 or column.proven == ".":
        return possible[0]
    if column.proven == ",":
        if "." not in proven:  # Beside decimal points, "1,2" may well be a list.
            return ","
    elif len(proven) == 1:
        return next((mark for mark in possible if mark in proven), None)
    elif possible == [","]:  # 1.234.567 may be a version or an address.
        return "," if semicolons else None
    elif possible == ["."] or ("," not in column.punctuated and not semicolons):
        return "."
    raise DataError(
        f"{survey.about(name, column.punctuated.get(',') or column.punctuated['.'])} is ambiguous, as the file does "
        f"not settle its decimal mark; pass decimal='.' or decimal=',', or column_types={{{name!r}: str}}"
    )
