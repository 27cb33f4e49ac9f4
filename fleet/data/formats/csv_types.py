"""What a CSV column's cells show about its type, and converting them to it."""

import contextlib
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

MARKS = (".", ",")
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "\\N"]
_SPACERS = "'\u2019\u00a0\u202f"


class Cell(NamedTuple):
    line: int
    value: str


@dataclass
class Evidence:
    """About one column of one file."""

    marks: tuple[str, ...]
    """The decimal marks to consider."""
    given: pa.DataType | None
    empty: bool = True
    values: int = 0
    """Cells that are neither empty nor a word for a missing value."""
    numbers: int = 0
    booleans: int = 0
    misfits: dict[str, Cell] = field(default_factory=dict)
    """For each mark, the first cell that it cannot explain."""
    punctuated: dict[str, Cell] = field(default_factory=dict)
    """For each mark, the first cell that contains it."""
    exponents: bool = False
    """Or nan, or inf."""
    largest: int = 0
    """Of the integers with more than 15 digits."""

    @property
    def possible(self) -> list[str]:
        return [mark for mark in self.marks if mark not in self.misfits]

    @property
    def proven(self) -> str | None:
        """The decimal mark, if this column leaves no doubt about it."""
        return self.possible[0] if len(self.possible) == 1 and self.possible[0] in self.punctuated else None

    @property
    def stray(self) -> Cell:
        """The cell after which no mark was left."""
        return max(self.misfits.values())

    def add(self, cells: pa.Array, line_of: Callable[[int], int]) -> None:
        trimmed = pc.utf8_trim_whitespace(cells)
        self.empty = self.empty and not pc.max(pc.binary_length(trimmed)).as_py()
        present = pc.invert(_missing(trimmed))
        values = trimmed.filter(present) if present.false_count else trimmed
        if not len(values) or (self.given is not None and is_text(self.given)):
            return
        self.values += len(values)

        def cell(index: int) -> Cell:
            return Cell(line_of(pc.indices_nonzero(present)[index].as_py()), values[index].as_py())

        if self.given is None or is_number(self.given):
            self._add_numbers(values, cell)
        for mark in self.possible if self.given is not None else ():
            if (index := _first_unconvertible(values, self.given, mark)) is not None:
                self.misfits[mark] = cell(index)

    def _add_numbers(self, values: pa.Array, cell: Callable[[int], Cell]) -> None:
        content, numbers = _content(values), 0
        fits = None
        for mark in sorted(self.marks, key=lambda mark: mark in self.misfits):
            if mark in self.misfits and numbers == len(values):
                break
            if fits is None or b"." in content or b"," in content:
                fits = pc.match_substring_regex(values, _number(mark, self.given is not None))
            numbers = max(numbers, fits.true_count)
            if fits.false_count and mark not in self.misfits:
                self.misfits[mark] = cell(pc.index(fits, False).as_py())
        self.numbers += numbers
        if not self.possible:
            if not self.numbers and self.booleans + len(values) == self.values:
                self.booleans += pc.match_substring_regex(values, "(?i)^(true|false)$").true_count
            return
        for mark in MARKS:
            if mark not in self.punctuated and mark.encode() in content:
                self.punctuated[mark] = cell(pc.index(pc.match_substring(values, mark), True).as_py())
        self.exponents = self.exponents or any(letter in content for letter in b"eEnN")
        if pc.max(pc.binary_length(values)).as_py() > 15:
            long = values.filter(pc.match_substring_regex(values, r"^[+-]?\d{16,}$"))
            try:
                extremes = pc.min_max(convert(long, pa.int64(), ".")).as_py().values()
                self.largest = max(self.largest, *(min(abs(value or 0), 2**63 - 1) for value in extremes))
            except pa.ArrowInvalid:
                self.largest = 2**63


def convert(cells: pa.Array, kind: pa.DataType, mark: str) -> pa.Array:
    if is_text(kind):
        return cells.cast(kind)
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            # A failing cast is slow, and empty cells are the usual reason for one.
            return (cells if pc.min(pc.binary_length(cells)).as_py() else _nulled(cells)).cast(kind)
    values = _nulled(pc.utf8_trim_whitespace(cells))
    if is_number(kind):
        content = _content(values)
        for old, new in {**dict.fromkeys(_other(mark) + _SPACERS + "+", ""), "\u2212": "-", mark: "."}.items():
            if old != new and old.encode() in content:
                values = pc.replace_substring(values, old, new)
    return values.cast(kind)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


@functools.cache
def _number(mark: str, leading_zeros: bool) -> str:
    point, plain = re.escape(mark), r"\d+" if leading_zeros else r"0|[1-9]\d*"
    whole = rf"(?:{plain}|[1-9]\d{{0,2}}(?:[{_other(mark)}{_SPACERS}]\d{{3}}){{1,4}})"
    exponent = r"(?:[eE](?:-\d{1,3}|\+?(?:[0-2]?\d?\d|30[0-8])))?"
    return rf"^[+\-\x{{2212}}]?(?:(?:{whole}(?:{point}\d*)?|{point}\d+){exponent}|nan|NaN|NAN|(?i:inf|infinity))$"


def _other(mark: str) -> str:
    return "," if mark == "." else "."


def _missing(values: pa.Array) -> pa.Array:
    return pc.is_in(values, pa.array(_MISSING))


def _nulled(values: pa.Array) -> pa.Array:
    return pc.if_else(_missing(values), pa.scalar(None, pa.string()), values)


def _content(values: pa.Array) -> bytes:
    """All the cells' bytes together, in which a search is far quicker than one for each cell."""
    _, offsets, data = values.buffers()
    if not len(values) or data is None:
        return b""
    bounds = memoryview(offsets).cast("B")[: 4 * (values.offset + len(values) + 1)].cast("i")
    return bytes(memoryview(data)[bounds[values.offset] : bounds[-1]])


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
