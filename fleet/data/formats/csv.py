"""CSV files. A scan reads every row once, so that counts and types are settled before any rank starts."""

import codecs
import functools
import math
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleet.data.blocks import Block, Columns, Paths
from fleet.data.formats.columns import check_path_is_free, check_unique, partitions, pick
from fleet.data.formats.csv_header import read_header
from fleet.data.formats.csv_rows import ESCAPES, Dialect, MalformedError
from fleet.data.formats.csv_types import MARKS, Cell, Evidence, arrow_type, convert, is_number, number_pattern, observe
from fleet.data.formats.files import File, for_each
from fleet.data.formats.listing import Extensions, Kind, find
from fleet.data.formats.text import Chunk, Cut, Cutter, Text, blocks, contents, first_lines
from fleet.model.errors import DataError

_KIND = Kind("CSV", ("csv", "tsv", "psv"))
_ENCODING_FIX = 'pass encoding= (Excel on Windows saves "cp1252"), or save it as UTF-8'
_DELIMITER = re.compile(r'[^"\r\n\0\x80-\U0010ffff]')
_TOTAL = re.compile(r"(?i)\W*((grand )?totale?s?|sum(me|a)?|gesamt\w*|итого|合计|合計)\b.{,20}|all")


@dataclass
class _Options:
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    quoting: bool | None = None
    skip_rows: int | None = None
    column_names: Sequence[str] | None = None
    column_types: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        delimiter, names, types = self.delimiter, self.column_names, self.column_types or {}
        if delimiter is not None and not (isinstance(delimiter, str) and _DELIMITER.fullmatch(delimiter)):
            raise DataError(f"delimiter should be one ASCII character, such as ';' or '\\t', not {delimiter!r}")
        if self.decimal not in (None, *MARKS):
            raise DataError(f"decimal should be '.' or ',', not {self.decimal!r}")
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
        self.types = {name: arrow_type(name, kind) for name, kind in types.items()}


@dataclass(frozen=True)
class _Parser(Dialect):
    columns: tuple[tuple[str, int, pa.DataType, str], ...]
    """The name, position, type and decimal mark of each."""

    @property
    def names(self) -> list[str]:
        return [name for name, *_ in self.columns]

    def parse(self, data: bytes, names: Sequence[str]) -> Columns:
        grid, wanted, parsed = self.grid(Chunk(data, 0, 1)), set(names), {}
        alike: dict[tuple[pa.DataType, str], dict[str, pa.Array]] = {}
        for name, at, kind, mark in self.columns:
            if name in wanted:
                alike.setdefault((kind, mark), {})[name] = grid.column(at)
        for (kind, mark), columns in alike.items():
            cells, rows = pa.concat_arrays(list(columns.values())), len(grid.sizes)
            if self.delimiter == "\x01":  # Hive writes a null as \N in a column of text too.
                cells = pc.if_else(pc.equal(cells, "\\N"), None, cells)
            values = convert(cells, kind, mark)
            parsed.update({name: values.slice(number * rows, rows) for number, name in enumerate(columns)})
        return parsed


@dataclass
class _Survey:
    """What the scan found in one file."""

    text: Text
    dialect: Dialect
    remarks: list[str]
    positions: dict[str, int]
    evidence: dict[str, Evidence]
    cuts: list[Cut] = field(default_factory=list)
    last_line: int = 0
    last_row: Sequence[str] = ()

    @property
    def url(self) -> str:
        return self.text.file.url

    @functools.cached_property
    def marks(self) -> set[str]:
        """The decimal marks that some column leaves no doubt about."""
        semicolons = self.dialect.delimiter == ";"
        sure = (c for c in self.evidence.values() if c.only_mark == "." or semicolons or c.counts["decimal comma"])
        return {column.only_mark for column in sure if column.only_mark}

    def about(self, name: str, cell: Cell) -> str:
        return f"{self.url}, line {cell.line}: {cell.value!r} in column {name!r}"


def scan(paths: Paths, *, include_paths: bool = False, file_extensions: Extensions = None, **given: Any) -> list[Block]:
    options = _Options(**given)
    roots = find(paths, _KIND, file_extensions)
    surveyed = for_each(functools.partial(_survey, options=options), [file for file, _ in roots])
    surveys = [survey for survey in surveyed if survey]
    if not surveys:
        return []
    names = _common_names(surveys)
    pick(list(options.types), names, surveys[0].url)
    constants = partitions(roots, names)
    if include_paths:
        check_path_is_free([*names, *dict(constants[surveys[0].url])], surveys[0].url)
    elsewhere: dict[str, set[str]] = {}
    for survey in surveys:
        elsewhere.setdefault(survey.dialect.delimiter, set()).update(survey.marks)
    settled = {name: _settle(name, surveys, elsewhere) for name in names}
    for remark in [remark for survey in surveys for remark in survey.remarks][:5]:
        warnings.warn(remark, stacklevel=2)
    found = []
    for number, survey in enumerate(surveys):
        columns = tuple((name, survey.positions[name], kind, marks[number]) for name, (kind, marks) in settled.items())
        parser = _Parser(**vars(survey.dialect), columns=columns)
        found += blocks(survey.text, survey.cuts, parser, include_paths, constants[survey.url])
    return found


def _survey(file: File, options: _Options) -> _Survey | None:
    """A file is read with the first way of escaping that all of it fits."""
    errors: list[MalformedError] = []
    for escapes in ESCAPES:
        try:
            survey = _read(file, options, escapes)
        except MalformedError as error:
            errors.append(error)
            if not errors[0].backslash:
                break
        else:
            return survey and _without_totals(survey, options)
    raise DataError(*max(errors, key=lambda error: error.line).args)


def _read(file: File, options: _Options, escapes: str, end_line: int | None = None) -> _Survey | None:
    given = Dialect(file.url, options.delimiter or "", 1, 1, False, options.quoting is not False, escapes=escapes)
    remarks: list[str] = []
    with Cutter.scan(file, options.encoding, _ENCODING_FIX) as cutter:
        if not (header := read_header(cutter, given, options.skip_rows, options.column_names, remarks)):
            return None
        dialect, written = header
        names = [name or f"column_{number}" for number, name in enumerate(written, 1)]
        check_unique(names, file.url, "rename one")
        columns = [Evidence((options.decimal,) if options.decimal else MARKS, options.types.get(n)) for n in names]
        survey = _Survey(cutter.text, dialect, remarks, {}, {})
        short_rows, first_short = 0, dict[int, MalformedError]()
        for chunk in cutter.chunks(dialect.rows_end, len(names)):
            if end_line is not None:
                chunk = chunk._replace(data=first_lines(chunk.data, max(end_line - chunk.line, 0)))
            dialect.check_quotes(chunk)
            if options.quoting is None and dialect.delimiter == "\t":
                dialect.check_tabbed_quotes(chunk)
            grid = dialect.grid(chunk)
            if not (rows := len(grid.sizes)):
                continue
            observe(grid, columns)
            survey.cuts.append(Cut(chunk.offset, chunk.offset + len(chunk.data), rows))
            survey.last_line, survey.last_row = grid.lines()[-1, 0], grid.row(rows - 1)
            short_rows += (grid.sizes < len(names)).sum()
            for size, row in zip(*np.unique(grid.sizes, return_index=True), strict=True):
                if size < len(names) and size not in first_short:
                    first_short[size] = dialect.uneven(chunk, grid.lines()[row, 0], size)
            unended = not chunk.data.endswith((b"\r", b"\n"))
    if first_short:
        _judge_short_rows(survey, first_short, short_rows, numbered=columns[0].numeric, unended=unended)
    for at, (name, column) in enumerate(zip(names, columns, strict=True)):
        if written[at] or column.counts["filled"]:  # A column with neither a name nor a value is a spare delimiter.
            survey.positions[name], survey.evidence[name] = at, column
    return survey


def _judge_short_rows(
    survey: _Survey, first: dict[int, MalformedError], count: int, *, numbered: bool, unended: bool
) -> None:
    """Writers may leave out empty cells at the end of a row. But a short row may also be cut off, or be a note.

    `first` has an error for the first row of each size. `numbered` says that the first column holds only numbers, and
    `unended` that the file's last line has no line break.
    """
    for size, error in first.items():
        last = error.line == survey.last_line and count == 1
        note = size == 1 and (last or not numbered)
        if note or (last and unended) or count == sum(cut.rows for cut in survey.cuts):
            raise error
    survey.remarks.append(
        f"{survey.url}, line {min(error.line for error in first.values())}: this row has too few cells, so its last "
        f"ones are read as empty ({count} such row(s) in all); check that no line break has split it"
    )


def _without_totals(survey: _Survey, options: _Options) -> _Survey:
    """Leave out a last row that is labelled as a total, if it holds the sum of some column above it."""
    label = next((cell.strip() for cell in survey.last_row if cell.strip()), "")
    above = _TOTAL.fullmatch(label) and _read(survey.text.file, options, survey.dialect.escapes, survey.last_line)
    if not above or sum(cut.rows for cut in above.cuts) < 2:
        return survey
    sums = {
        (at, mark): 0.0
        for name, at in above.positions.items()
        for mark in (above.evidence[name].possible if above.evidence[name].numeric else ())
        if re.match(number_pattern(mark), survey.last_row[at].strip(), re.ASCII)
    }
    for _, data in contents(above.text, above.cuts, scanning=True):
        grid = above.dialect.grid(Chunk(data, 0, 1))
        for at, mark in sums:
            sums[at, mark] += pc.sum(convert(grid.column(at), pa.float64(), mark)).as_py() or 0
    where = f"{survey.url}, line {survey.last_line}"
    for (at, mark), total in sums.items():
        [written] = convert(pa.array([survey.last_row[at]]), pa.float64(), mark).to_pylist()
        if written and math.isclose(written, total, rel_tol=1e-3):
            above.remarks.append(f"{where} is left out, since it holds the totals of the rows above it")
            return above
    if sums and re.fullmatch(r"(grand )?totals?:?", label, re.IGNORECASE):
        survey.remarks.append(f"{where} is labelled {label!r} but holds no column's sum, so it is read as a row")
    return survey


def _common_names(surveys: list[_Survey]) -> list[str]:
    first = surveys[0]
    for survey in surveys:
        for one, other in ((first, survey), (survey, first)):
            if missing := [name for name in one.positions if name not in other.positions]:
                raise DataError(
                    f"{one.url} has a column {missing[0]!r} that {other.url} lacks (it has {list(other.positions)}); "
                    "give the files the same header, or pass column_names=[...] if they have none"
                )
    return list(first.positions)


def _settle(name: str, surveys: list[_Survey], elsewhere: dict[str, set[str]]) -> tuple[pa.DataType, list[str]]:
    """A column's type, and its decimal mark in each file."""
    given, points, marks = surveys[0].evidence[name].given, ["."] * len(surveys), []
    counts: Counter[str] = Counter()
    for survey in surveys:
        counts.update(survey.evidence[name].counts)
    if given is None and counts["value"] == counts["boolean"] > 0:
        return pa.bool_(), points
    for survey in surveys:
        if not (column := survey.evidence[name]).possible:
            return _not_numbers(name, survey, max(column.misfits[mark] for mark in column.marks), counts), points
    if given is not None and not is_number(given):
        return given, points
    fractions = counts["exponent"] > 0
    for survey in surveys:
        column = survey.evidence[name]
        mark = _mark(name, survey, survey.marks or elsewhere[survey.dialect.delimiter], counts)
        if mark is None:
            return _not_numbers(name, survey, min(column.punctuated.values()), counts), points
        marks.append(mark)
        fractions = fractions or mark in column.punctuated
    if given is not None:
        return given, marks
    if not counts["value"] or counts["beyond float64" if fractions else "beyond int64"]:
        return pa.string(), points
    return pa.float64() if fractions else pa.int64(), marks


def _not_numbers(name: str, survey: _Survey, cell: Cell, counts: Counter[str]) -> pa.DataType:
    about, column = survey.about(name, cell), survey.evidence[name]
    if column.given is not None:
        raise DataError(f"{about} cannot be read as {column.given}; correct it, or change column_types")
    if 2 * counts["number"] < counts["value"] or cell.value.isdigit():  # Digits with a leading zero are an id.
        return pa.string()
    if cell.in_short_row and not column.possible:
        raise DataError(f"{about} is not a number, and its row has too few cells; correct or remove the row")
    problem = "may be a list or a number" if column.possible else "is not a number"
    fix = "pass decimal= for numbers" if column.possible else "correct it"
    survey.remarks.insert(
        0, f"{about} {problem}, so the whole column is read as text; {fix}, or confirm with column_types"
    )
    return pa.string()


def _mark(name: str, survey: _Survey, proven: set[str], counts: Counter[str]) -> str | None:
    """`proven` holds the marks that columns leave no doubt about. None if the values may be something but numbers."""
    column, semicolons = survey.evidence[name], survey.dialect.delimiter == ";"
    possible, declared = column.possible, column.given is not None
    if not column.punctuated or len(column.marks) == 1:
        return possible[0]
    if column.only_mark == ",":  # "1,2" and "1,20" may be lists of labels.
        fits_the_file = proven == {","} and not (counts["one decimal"] and counts["padded decimal"])
        return "," if declared or fits_the_file or (counts["decimal comma"] and "." not in proven) else None
    if len(proven) == 1 and not column.only_mark:
        mark = next((mark for mark in possible if mark in proven), None)
    elif possible == [","]:  # 1.234.567 may be a version or an address.
        mark = "," if semicolons else None
    elif possible == ["."] or ("," not in column.punctuated and not semicolons):
        mark = "."
    else:
        raise DataError(
            f"{survey.about(name, column.punctuated.get(',') or column.punctuated['.'])} is ambiguous, as the file "
            f"does not settle its decimal mark; pass decimal='.' or decimal=',', or column_types={{{name!r}: str}}"
        )
    could_be_list = mark == "." and "," in column.punctuated and not counts["thousands"]  # As "101,102,103" is.
    return None if could_be_list and not declared else mark
