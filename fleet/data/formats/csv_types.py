"""What a CSV column's cells show about its type, and converting them to it."""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleet.data.formats.csv_rows import Grid, mask
from fleet.model.errors import DataError

MARKS = (".", ",")
MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "\\N"]
_SPACERS = "'\u2019\u00a0\u202f"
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
class Evidence:
    """About one column of one file."""

    marks: tuple[str, ...]
    """The decimal marks to consider."""
    given: pa.DataType | None
    counts: Counter[str] = field(default_factory=Counter)
    """How many cells have each of the traits that `observe` looks for."""
    misfits: dict[str, Cell] = field(default_factory=dict)
    """For each mark, the first cell that it cannot explain."""
    punctuated: dict[str, Cell] = field(default_factory=dict)
    """For each mark, the first number that contains it."""

    @property
    def possible(self) -> list[str]:
        return [mark for mark in self.marks if mark not in self.misfits]

    @property
    def numeric(self) -> bool:
        return self.counts["number"] == self.counts["value"] > 0

    @property
    def only_mark(self) -> str | None:
        """The decimal mark, if the column has one and the other would not do."""
        return self.possible[0] if len(self.possible) == 1 and self.possible[0] in self.punctuated else None


def observe(grid: Grid, columns: Sequence[Evidence]) -> None:
    """Add a chunk to each column's evidence. Arrow's own inference would read `007` as 7, and round long integers."""
    cells, shape = pc.utf8_trim_whitespace(grid.cells), (len(columns), len(grid.sizes))
    lengths, lines = np.asarray(pc.binary_length(cells)).reshape(shape), grid.lines()[:, 0].tolist()

    def matching(pattern: str, among: np.ndarray) -> np.ndarray:
        found = np.zeros(shape, bool)
        if among.any():
            search = pc.match_substring if pattern in MARKS else pc.match_substring_regex
            found[among] = mask(search(cells if among.all() else cells.filter(among.ravel()), pattern))
        return found

    def where(facts: list[bool]) -> np.ndarray:
        return np.array(facts)[:, None]

    def cell(number: int, row: int) -> Cell:
        return Cell(lines[row], cells[number * shape[1] + row].as_py()[:60], grid.sizes[row] < len(columns))

    values = ~mask(_is_missing(cells)).reshape(shape)
    typed = where([column.given is not None for column in columns])
    dot = matching(number_pattern("."), values & ~typed) | matching(number_pattern(".", zeros=True), values & typed)
    has = {mark: matching(mark, values) for mark in MARKS}
    marked = has["."] | has[","]
    doubtful = marked & (~dot | where(["," in column.possible for column in columns]))
    comma = dot & ~marked
    comma |= matching(number_pattern(","), doubtful & ~typed) | matching(
        number_pattern(",", zeros=True), doubtful & typed
    )
    numbers = dot | comma
    long = matching(r"^[+-]?\d{16,}$", numbers & ~marked & (lengths > 15))
    integers = [int(text[:21]) for text in cells.filter(long.ravel()).to_pylist()]
    excess = np.zeros(shape, np.int8)
    excess[long] = [(abs(integer) > 2**53) + (not -(2**63) <= integer < 2**63) for integer in integers]
    traits = {
        "filled": lengths > 0,
        "value": values,
        "number": numbers,
        "boolean": matching("(?i)^(true|false)$", ~numbers & (lengths >= 4) & (lengths <= 5)),
        "exponent": matching("[eEnN]", numbers & ~has["."]),
        "beyond float64": excess > 0,
        "beyond int64": excess > 1,
        **{form: matching(pattern, numbers & has[","]) for form, pattern in _COMMA_FORMS.items()},
    }
    for trait, found in traits.items():
        for column, count in zip(columns, found.sum(axis=1).tolist(), strict=True):
            if count:
                column.counts[trait] += count
    for mark, fits in zip(MARKS, (dot, comma), strict=True):
        for number, column in enumerate(columns):
            if column.given is not None and mark in column.possible:
                row = _first_unconvertible(cells.slice(number * shape[1], shape[1]), column.given, mark)
                fits[number] = (fits[number] | (not is_number(column.given))) & (np.arange(shape[1]) != row)
        for kept, found in (("misfits", values & ~fits), ("punctuated", numbers & has[mark])):
            for number in np.flatnonzero(found.any(axis=1)).tolist():
                if mark not in (first := getattr(columns[number], kept)):
                    first[mark] = cell(number, found[number].argmax())


def convert(cells: pa.Array, kind: pa.DataType, mark: str) -> pa.Array:
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return cells.cast(kind)
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            # A failing cast is slow, and empty cells are the usual reason for one.
            return (cells if pc.min(pc.binary_length(cells)).as_py() else _nulled(cells)).cast(kind)
    values = _nulled(pc.utf8_trim_whitespace(cells))
    if is_number(kind):
        content = bytes(values.buffers()[2] or b"")  # One search of all the cells is quicker than one of each.
        for old, new in {**dict.fromkeys(_other(mark) + _SPACERS + "+", ""), "\u2212": "-", mark: "."}.items():
            if old != new and old.encode() in content:
                values = pc.replace_substring(values, old, new)
    return values.cast(kind)


def arrow_type(name: str, given: Any) -> pa.DataType:
    """The type that an entry of `column_types` means."""
    try:
        aliased = isinstance(given, str) and given not in ("int", "float")
        kind = pa.type_for_alias(given) if aliased else given
        kind = kind if isinstance(kind, pa.DataType) else pa.from_numpy_dtype(np.dtype(given))
        pa.array([], pa.string()).cast(kind)
    except (ValueError, TypeError, pa.ArrowException):
        raise DataError(f"column_types: {name!r} cannot be {given!r}; use a type such as str or 'float32'") from None
    return kind


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def number_pattern(mark: str, *, zeros: bool = False) -> str:
    """With `zeros`, a number may have leading zeros."""
    point, plain = re.escape(mark), "[0-9]+" if zeros else "0|[1-9][0-9]*"
    whole = rf"(?:{plain}|[1-9]\d{{0,2}}(?:[{_other(mark)}{_SPACERS}]\d{{3}}){{1,4}})"
    exponent = r"(?:[eE](?:-\d{1,3}|\+?(?:[0-2]?\d?\d|30[0-8])))?"
    return f"^[-+\u2212]?(?:(?:{whole}(?:{point}\\d*)?|{point}\\d+){exponent}|nan|NaN|NAN|(?i:inf|infinity))$"


def _other(mark: str) -> str:
    return "," if mark == "." else "."


def _is_missing(values: pa.Array) -> pa.Array:
    return pc.is_in(values, pa.array(MISSING))


def _nulled(values: pa.Array) -> pa.Array:
    return pc.if_else(_is_missing(values), pa.scalar(None, pa.string()), values)


def _first_unconvertible(values: pa.Array, kind: pa.DataType, mark: str) -> int | None:
    try:
        convert(values, kind, mark)
    except pa.ArrowInvalid:
        if len(values) == 1:
            return 0
        half = len(values) // 2
        index = _first_unconvertible(values[:half], kind, mark)
        return index if index is not None else half + (_first_unconvertible(values[half:], kind, mark) or 0)
    return None
