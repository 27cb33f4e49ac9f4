"""Inferring the type of each CSV column from its cells, and converting cells to a type."""

import bisect
import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleet.data.formats.csv_rows import Dialect, Grid, mask
from fleet.model.errors import DataError

DECIMAL_MARKS = (".", ",")
MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "\\N"]
_THOUSANDS = {".": ",'\u2019\u00a0\u202f", ",": ".'\u2019\u00a0\u202f"}
"""For each decimal mark, the characters that may group digits."""
_NUMBER = {
    (mark, zeros): rf"^[-+\x{{2212}}]?((({digits}|[1-9]\d{{0,2}}([{groups}]\d{{3}}){{1,4}})([{mark}]\d*)?|[{mark}]\d+)"
    r"([eE](-\d{1,3}|\+?([0-2]?\d?\d|30[0-8])))?|nan|NaN|NAN|(?i:inf|infinity))$"
    for mark, groups in _THOUSANDS.items()
    for zeros, digits in ((False, r"0|[1-9]\d*"), (True, r"\d+"))
}
"""A number's pattern, by its decimal mark and whether it may have leading zeros."""
_COMMA_FORMS = {
    "decimal comma": r",0\d|\D.*,|,.*\D|^\d{4,},\d\d?$|^\d\d?,\d{4}",
    "thousands": r",0|\.|^\D|^\d\d?,",
    "one decimal": r",\d$",
    "padded decimal": r",[1-9]0$",
}
"""A list of class ids has neither of the first two forms. No program writes one column in both of the last two."""


class Cell(NamedTuple):
    line: int
    value: str
    in_short_row: bool


@dataclass
class ColumnStats:
    """What the scan has seen in one column of one file."""

    dialect: Dialect
    name: str
    position: int
    marks: tuple[str, ...]
    """The decimal marks to consider."""
    declared: pa.DataType | None
    counts: Counter[str] = field(default_factory=Counter)
    """How many cells have each of the traits that `observe` looks for."""
    first_invalid: dict[str, Cell] = field(default_factory=dict)
    """For each decimal mark, the first cell that cannot be read with it."""
    first_with: dict[str, Cell] = field(default_factory=dict)
    """For each decimal mark, the first number that contains that character."""

    @property
    def valid_marks(self) -> list[str]:
        return [mark for mark in self.marks if mark not in self.first_invalid]

    @property
    def only_mark(self) -> str | None:
        """The decimal mark, if the column has one and the other would not do."""
        return self.valid_marks[0] if len(self.valid_marks) == 1 and self.valid_marks[0] in self.first_with else None

    def describe(self, cell: Cell) -> str:
        return f"{self.dialect.url}, line {cell.line}: {cell.value!r} in column {self.name!r}"


def observe(grid: Grid, columns: Sequence[ColumnStats]) -> None:
    """Add a chunk to each column's statistics. Arrow's own inference reads `007` as 7, and rounds long integers."""
    cells, shape = pc.utf8_trim_whitespace(grid.cells), (len(columns), grid.rows)
    lengths = np.asarray(pc.binary_length(cells)).reshape(shape)

    def matching(pattern: str, among: np.ndarray) -> np.ndarray:
        found = np.zeros(shape, bool)
        if among.any():
            search = pc.match_substring if pattern in DECIMAL_MARKS else pc.match_substring_regex
            found[among] = mask(search(cells if among.all() else cells.filter(among.ravel()), pattern))
        return found

    def numeric(mark: str, among: np.ndarray) -> np.ndarray:
        declared = np.array([[column.declared is not None] for column in columns])
        inferred = matching(_NUMBER[mark, False], among & ~declared)
        return np.where(declared, matching(_NUMBER[mark, True], among & declared), inferred)

    values = ~mask(pc.is_in(cells, pa.array(MISSING))).reshape(shape)
    has = {mark: matching(mark, values) for mark in DECIMAL_MARKS}
    marked, comma_is_valid = has["."] | has[","], np.array([["," in column.valid_marks] for column in columns])
    valid = {".": numeric(".", values)}
    valid[","] = (valid["."] & ~marked) | numeric(",", marked & (~valid["."] | comma_is_valid))
    numbers = valid["."] | valid[","]
    long, excess = matching(r"^[+-]?\d{16,}$", numbers & ~marked & (lengths > 15)), np.zeros(shape, np.int8)
    integers = [int(cell[:21]) for cell in cells.filter(long.ravel()).to_pylist()]
    excess[long] = [(abs(integer) > 2**53) + (not -(2**63) <= integer < 2**63) for integer in integers]
    traits = {
        "filled": lengths > 0,
        "value": values,
        "number": numbers,
        "boolean": matching("(?i)^(true|false)$", ~numbers & (lengths >= 4) & (lengths <= 5)),
        "exponent": matching("[eEnN]", numbers & ~has["."]),
        "negative": numbers & mask(pc.starts_with(cells, "-")).reshape(shape),
        "phone": matching(r"^\+\d{7,15}$", numbers & ~marked & (lengths > 7)),
        "beyond float64": excess > 0,
        "beyond int64": excess > 1,
        **{form: matching(pattern, numbers & has[","]) for form, pattern in _COMMA_FORMS.items()},
    }
    for trait, found in traits.items():
        for at in np.flatnonzero(totals := found.sum(axis=1)).tolist():
            columns[at].counts[trait] += int(totals[at])
    for mark, fits in valid.items():
        for at, column in enumerate(columns):
            if column.declared is not None and mark in column.valid_marks:
                row = _first_unconvertible(cells.slice(at * grid.rows, grid.rows), column.declared, mark)
                fits[at] = (fits[at] | (not _is_numeric(column.declared))) & (np.arange(grid.rows) != row)
        for attribute, found in (("first_invalid", values & ~fits), ("first_with", numbers & has[mark])):
            for at in np.flatnonzero(found.any(axis=1)).tolist():
                if mark not in (first := getattr(columns[at], attribute)):
                    row = int(found[at].argmax())
                    first[mark] = Cell(
                        grid.lines[row], str(cells[at * grid.rows + row])[:60], grid.sizes[row] < shape[0]
                    )


def infer(files: list[dict[str, ColumnStats]], warn: Callable[[str], None]) -> dict[str, tuple[pa.DataType, list[str]]]:
    """Each column's type, and its decimal mark in each file."""
    proven, by_delimiter = [], defaultdict[str, set[str]](set)
    for columns in files:
        delimiter = next((each.dialect.delimiter for each in columns.values()), "")
        sure = (c for c in columns.values() if c.only_mark == "." or delimiter == ";" or c.counts["decimal comma"])
        marks = {column.only_mark for column in sure if column.only_mark}
        by_delimiter[delimiter] |= marks
        proven.append(marks or by_delimiter[delimiter])  # The shared set also grows with the files that follow.
    return {name: _column_type([columns[name] for columns in files], proven, warn) for name in files[0]}


def _column_type(
    files: list[ColumnStats], proven: list[set[str]], warn: Callable[[str], None]
) -> tuple[pa.DataType, list[str]]:
    """`proven` has, for each file, the decimal marks that its columns, or files like it, leave no doubt about."""
    declared, points, counts = files[0].declared, ["."] * len(files), Counter[str]()
    for column in files:
        counts.update(column.counts)
    if declared is None and counts["value"] == counts["boolean"] > 0:
        return pa.bool_(), points
    if column_with_text := next((each for each in files if not each.valid_marks), None):
        cell = max(column_with_text.first_invalid[mark] for mark in column_with_text.marks)
        return _text_type(column_with_text, cell, counts, warn), points
    if declared is not None and not _is_numeric(declared):
        return declared, points
    marks, fractions = [], counts["exponent"] > 0
    for column, known in zip(files, proven, strict=True):
        if (mark := _decimal_mark(column, known, counts)) is None:
            return _text_type(column, min(column.first_with.values()), counts, warn), points
        marks.append(mark)
        fractions = fractions or mark in column.first_with
    if declared is not None:
        return declared, marks
    phones = counts["phone"] and not (fractions or counts["negative"])
    if phones or not counts["value"] or counts["beyond float64" if fractions else "beyond int64"]:
        return pa.string(), points
    return pa.float64() if fractions else pa.int64(), marks


def _text_type(column: ColumnStats, cell: Cell, counts: Counter[str], warn: Callable[[str], None]) -> pa.DataType:
    """The type of a column in which `cell` is not certainly a number. This warns if most of the others are."""
    about = column.describe(cell)
    if column.declared is not None:
        raise DataError(f"{about} cannot be read as {column.declared}; correct it, or change column_types")
    if 2 * counts["number"] < counts["value"] or cell.value.isdigit():  # Digits with a leading zero are an id.
        return pa.string()
    if cell.in_short_row and not column.valid_marks:
        raise DataError(f"{about} is not a number, and its row has too few cells; correct or remove the row")
    problem = "may be a list or a number" if column.valid_marks else "is not a number"
    advice = "pass decimal= for numbers" if column.valid_marks else "correct it"
    warn(f"{about} {problem}, so the whole column is read as text; {advice}, or confirm with column_types")
    return pa.string()


def _decimal_mark(column: ColumnStats, proven: set[str], counts: Counter[str]) -> str | None:
    """The column's decimal mark in one file, or None if its values may be something other than numbers."""
    valid, declared, semicolons = column.valid_marks, column.declared is not None, column.dialect.delimiter == ";"
    if not column.first_with or len(column.marks) == 1:
        return valid[0]
    if column.only_mark == ",":  # "1,2" and "1,20" may be lists of labels.
        fits_the_file = proven == {","} and not (counts["one decimal"] and counts["padded decimal"])
        return "," if declared or fits_the_file or (counts["decimal comma"] and "." not in proven) else None
    if len(proven) == 1 and not column.only_mark:
        mark = next((mark for mark in valid if mark in proven), None)
    elif valid == [","]:  # 1.234.567 may be a version or an address.
        mark = "," if semicolons else None
    elif valid == ["."] or ("," not in column.first_with and not semicolons):
        mark = "."
    else:
        raise DataError(
            f"{column.describe(column.first_with.get(',') or column.first_with['.'])} is ambiguous, as the file does "
            f"not settle its decimal mark; pass decimal='.' or decimal=',', or column_types={{{column.name!r}: str}}"
        )
    could_be_list = mark == "." and "," in column.first_with and not counts["thousands"]  # As "101,102,103" is.
    return None if could_be_list and not declared else mark


def convert(cells: pa.Array, kind: pa.DataType, mark: str) -> pa.Array:
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return cells.cast(kind)
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            # A failing cast is slow, and empty cells are the usual reason for one.
            return (cells if pc.min(pc.binary_length(cells)).as_py() else _with_nulls(cells)).cast(kind)
    values = _with_nulls(pc.utf8_trim_whitespace(cells))
    if _is_numeric(kind):
        content = bytes(values.buffers()[2] or b"")  # One search of all the cells is quicker than one of each.
        for old, new in {**dict.fromkeys(_THOUSANDS[mark] + "+", ""), "\u2212": "-", mark: "."}.items():
            if old != new and old.encode() in content:
                values = pc.replace_substring(values, old, new)
    return values.cast(kind)


def sums(cells: pa.Array, columns: int) -> np.ndarray:
    """The sum of the numbers in each column of a grid's cells, as read with each decimal mark."""
    cells, floats = pc.utf8_trim_whitespace(cells), []
    for mark in DECIMAL_MARKS:
        numbers = pc.if_else(pc.match_substring_regex(cells, _NUMBER[mark, False]), cells, "0")
        floats.append(convert(numbers, pa.float64(), mark).to_numpy().reshape(columns, -1))
    return np.asarray(np.nansum(floats, axis=2))


def arrow_type(name: str, given: Any) -> pa.DataType:
    """The type that an entry of `column_types` means."""
    try:
        kind = pa.type_for_alias(given) if isinstance(given, str) and given not in ("int", "float") else given
        kind = kind if isinstance(kind, pa.DataType) else pa.from_numpy_dtype(np.dtype(given))
        pa.array([], pa.string()).cast(kind)
    except (ValueError, TypeError, pa.ArrowException):
        raise DataError(f"column_types: {name!r} cannot be {given!r}; use a type such as str or 'float32'") from None
    return kind


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _with_nulls(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(cells, pa.array(MISSING)), pa.scalar(None, pa.string()), cells)


def _first_unconvertible(cells: pa.Array, kind: pa.DataType, mark: str) -> int:
    """The index of the first cell that cannot be converted, or the number of cells. Arrow does not say which failed."""

    def fails(last: int) -> bool:
        with contextlib.suppress(pa.ArrowInvalid):
            convert(cells[: last + 1], kind, mark)
            return False
        return True

    return bisect.bisect_left(range(len(cells)), True, key=fails) if fails(len(cells)) else len(cells)
