"""Transforms, and running them on a chunk of rows."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fleet.data import columns, seeding
from fleet.data.blocks import Columns
from fleet.model.errors import DataError

HEAVY_ROWS = 32
"""How many rows make a chunk, when each row is as large as an image."""


class RowCountChanged(DataError):
    """A transform changed the number of rows. The second argument is its index among the steps."""

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(eq=False)
class Function:
    """A user's function, or a class that each process makes one instance of."""

    fn: Any
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    constructor_args: Sequence[Any] = ()
    constructor_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn must be a function or a class, not {type(self.fn).__name__}")
        if (self.constructor_args or self.constructor_kwargs) and not self.is_class:
            raise ValueError("fn_constructor_args and fn_constructor_kwargs need fn to be a class")

    @property
    def name(self) -> str:
        return str(getattr(self.fn, "__name__", type(self.fn).__name__))

    @property
    def is_class(self) -> bool:
        return inspect.isclass(self.fn)

    @functools.cached_property
    def instance(self) -> Callable[..., Any]:
        made: Callable[..., Any] = self.fn
        return made(*self.constructor_args, **self.constructor_kwargs) if self.is_class else made

    @functools.cached_property
    def generators(self) -> list[Any]:
        return seeding.held_by(self.instance, self.args, dict(self.kwargs))

    def __call__(self, value: Any) -> Any:
        return self.instance(value, *self.args, **self.kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("instance", "generators")}


@dataclass(frozen=True)
class Step:
    kind: Literal["rows", "batches", "columns"]
    """What the function takes. Fleet's own take columns, and a filter may choose their rows before they run."""
    function: Function
    processes: int = 1
    usual_rows: int = 128
    """How many rows to send to a process at once."""
    batch_size: int = 1
    batch_format: str | None = None
    unchecked: bool = False
    """It has not been checked whether the step returns as many rows as it is given."""

    def apply(self, given: Columns) -> Columns:
        if self.kind == "columns":
            return dict(self.function(given))
        if self.kind == "rows":
            rows = [self.function(row) for row in columns.to_rows(given)]
            if wrong := [row for row in rows if not (isinstance(row, Mapping) and row)]:
                raise DataError(f"map({self.function.name}) must return a dict of values, not {wrong[0]!r:.80}")
            return columns.with_types_of(columns.from_rows(rows), given)
        results: list[Columns] = []
        step = self.batch_size
        for start in range(0, columns.length(given), step):
            result = self.function(columns.to_batch(columns.cut(given, start, start + step), self.batch_format))
            results += map(columns.from_batch, result if inspect.isgenerator(result) else [result])
        return columns.concat([columns.from_arrow(result) for result in results])


def chunk_rows(steps: Sequence[Step]) -> int:
    """Chunks start at multiples of this, wherever a rank starts, so a resumed run draws the same random numbers."""
    usual = min((step.usual_rows for step in steps), default=1024)
    batch = max((step.batch_size for step in steps), default=1)
    return -(-usual // batch) * batch


def processes(steps: Sequence[Step]) -> int:
    """How many processes to use. A function that asks for none must run in this process, and the others with it."""
    counts = [step.processes for step in steps]
    return 0 if 0 in counts else max(counts, default=0)


def run(steps: Sequence[Step], chunk: Columns, *, counted: bool) -> Columns:
    """Apply the steps in order. With `counted`, a step that changes the chunk's length is an error."""
    for number, step in enumerate(steps):
        if not (before := columns.length(chunk)):
            break
        chunk = step.apply(chunk)
        if counted and columns.length(chunk) != before:
            raise RowCountChanged(
                f"map_batches({step.function.name}) turned {before} rows into {columns.length(chunk)}, and was "
                "expected to keep their number; pass changes_row_count=True, so that they are counted beforehand",
                number,
            )
    return chunk


def generators(steps: Sequence[Step]) -> list[Any]:
    """The random generators that the steps' functions hold. This makes the instances of those that are classes."""
    return [generator for step in steps for generator in step.function.generators]
