"""A lazy recipe for rows. Transforms run when rows are wanted, or have to be counted."""

import copy
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy
import pyarrow

from fleet.data import absent, batching, columns, counting, derived, memory, partitions, writing
from fleet.data.blocks import Block
from fleet.data.context import DataContext
from fleet.data.iterator import DataIterator, whole_number
from fleet.data.plan import Plan
from fleet.data.steps import HEAVY_ROWS, Function, Step
from fleet.model import limits
from fleet.model.errors import DataError

_FEWEST_BLOCKS = 64
"""Data in memory is cut into this many, so that shuffling blocks shuffles something."""
_LARGEST_BATCH_BYTES = 4096 * limits.MIB

Concurrency = int | tuple[int, int] | None
Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Schema:
    names: list[str]
    types: list[Any]
    """Arrow's types, or `object` for a column of Python objects."""


class Dataset:
    """Comes from one of the sources in `fleet.data`. Each transform returns a new one."""

    def __init__(self, build: Callable[[int | None], Plan], seed: int, context: DataContext | None = None) -> None:
        """`build` may be told that only so many of the first rows are wanted."""
        self._build, self._seed = build, seed
        self.context = copy.deepcopy(context or DataContext.get_current())
        self._built: Plan | None = None
        self._checked: Plan | None = None
        self._own: DataIterator | None = None
        self._draws = itertools.count()

    def map(
        self,
        fn: Callable[..., Any],
        *,
        fn_args: Sequence[Any] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        fn_constructor_args: Sequence[Any] | None = None,
        fn_constructor_kwargs: Mapping[str, Any] | None = None,
        concurrency: Concurrency = None,
    ) -> "Dataset":
        """Turn each row, a dict, into another. It runs again in each epoch, in `concurrency` processes a rank."""
        function = Function(fn, fn_args or (), fn_kwargs or {}, fn_constructor_args or (), fn_constructor_kwargs or {})
        return self._with_step(Step("rows", function, _processes(concurrency)))

    def map_batches(
        self,
        fn: Callable[..., Any],
        *,
        batch_size: int | None = None,
        batch_format: str | None = "default",
        zero_copy_batch: bool = False,
        fn_args: Sequence[Any] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        fn_constructor_args: Sequence[Any] | None = None,
        fn_constructor_kwargs: Mapping[str, Any] | None = None,
        concurrency: Concurrency = None,
        changes_row_count: bool | None = None,
    ) -> "Dataset":
        """Turn each batch into another. Unless `changes_row_count` says, a trial shows whether rows come and go.

        After `repartition`, a batch is by default as long as a block. `zero_copy_batch` has no meaning here: the
        function may always change its batch in place.
        """
        columns.check_format(batch_format)
        function = Function(fn, fn_args or (), fn_kwargs or {}, fn_constructor_args or (), fn_constructor_kwargs or {})
        size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        processes = _processes(concurrency)

        def build(_: int | None) -> Plan:
            before = self._plan()
            rows = size or _usual_batch_size(before, whole_blocks=before.repartitioned)
            step = Step("batches", function, processes, 1024, rows, batch_format, changes_row_count is None)
            plan = replace(before, transforms=(*before.transforms, step))
            return counting.counted(plan, len(plan.transforms)) if changes_row_count else plan

        return self._derive(build)

    def filter(
        self,
        fn: Callable[..., Any],
        *,
        fn_args: Sequence[Any] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        fn_constructor_args: Sequence[Any] | None = None,
        fn_constructor_kwargs: Mapping[str, Any] | None = None,
        concurrency: Concurrency = None,
    ) -> "Dataset":
        """Keep the rows that `fn` is true of. It is asked once about each, before a job is submitted."""
        function = Function(fn, fn_args or (), fn_kwargs or {}, fn_constructor_args or (), fn_constructor_kwargs or {})
        predicate = Step("rows", function, _processes(concurrency))
        return self._derive(lambda enough: counting.filtered(self._plan(), predicate, enough))

    def select_columns(self, cols: str | Sequence[str]) -> "Dataset":
        names = (cols,) if isinstance(cols, str) else tuple(cols)
        if not names or len(set(names)) < len(names):
            raise ValueError(f"select_columns takes one or more names, each once (got {list(names)})")

        def build(enough: int | None) -> Plan:
            plan = self._plan(enough)
            if plan.transforms:
                return replace(plan, transforms=(*plan.transforms, counting.selection(names)))
            columns.select(dict.fromkeys(plan.names or names), names)
            return replace(plan, names=names)

        return self._derive(build)

    def flat_map(self, fn: Callable[..., Any], *, concurrency: Concurrency = None) -> "Dataset":
        """Turn each row into a list of rows."""

        def flatten(batch: Any) -> Any:
            return columns.from_rows([made for row in columns.to_rows(batch) for made in fn(row)])

        function, processes = Function(flatten), _processes(concurrency)

        def build(_: int | None) -> Plan:
            before = self._plan()
            step = Step("batches", function, processes, 1024, _usual_batch_size(before, whole_blocks=False), "default")
            return counting.counted(replace(before, transforms=(*before.transforms, step)), len(before.transforms) + 1)

        return self._derive(build)

    def drop_columns(self, cols: str | Sequence[str]) -> "Dataset":
        names, schema = [cols] if isinstance(cols, str) else list(cols), self.schema()
        if schema is None:
            return self
        columns.select(dict.fromkeys(schema.names), names)
        dropped = set(names)
        return self.select_columns([name for name in schema.names if name not in dropped])

    def add_column(
        self,
        col: str,
        fn: Callable[[Any], Any],
        *,
        batch_format: str | None = "pandas",
        concurrency: Concurrency = None,
    ) -> "Dataset":
        """`fn` takes a batch, and returns the column's value for each row. A column of that name is replaced."""
        options = {"batch_format": batch_format, "concurrency": concurrency, "changes_row_count": False}
        return self.map_batches(_with_column, fn_args=(col, fn), **options)  # type: ignore[arg-type]

    def rename_columns(self, names: Mapping[str, str] | Sequence[str]) -> "Dataset":
        """By a dict from old names to new ones, or by a list with a new name for every column."""
        if isinstance(names, str):
            raise TypeError("rename_columns takes a dict from old names to new ones, or a list of new names")
        if not (old := self.columns()):
            return self
        if isinstance(names, Mapping):
            columns.select(dict.fromkeys(old), list(names))
        elif len(names) != len(old):
            raise ValueError(f"rename_columns was given {len(names)} names for the columns {old}")
        changes = dict(names) if isinstance(names, Mapping) else dict(zip(old, names, strict=True))
        if len(set(new := [changes.get(name, name) for name in old])) < len(old):
            raise ValueError(f"two columns would have the same name: {new}")
        return self._with_step(Step("columns", Function(columns.rename, [changes]), usual_rows=1024))

    def repartition(
        self, num_blocks: int | None = None, target_num_rows_per_block: int | None = None, *, shuffle: bool = False
    ) -> "Dataset":
        """The same rows in equal blocks, or in blocks of that many rows. No row is read or moved."""
        if (num_blocks is None) == (target_num_rows_per_block is None):
            raise ValueError("repartition takes either num_blocks or target_num_rows_per_block")
        if num_blocks is not None:
            sizes, number = partitions.even_sizes, whole_number("num_blocks", num_blocks, 1)
        else:
            sizes = partitions.sizes_of_at_most  # type: ignore[assignment]
            number = whole_number("target_num_rows_per_block", target_num_rows_per_block, 1)
        recut = self._derive(lambda _: partitions.recut(plan := self._counted(), sizes(plan.rows, number)))
        return recut.random_shuffle() if shuffle else recut

    def split(self, n: int, *, equal: bool = False) -> list["Dataset"]:
        """`n` datasets that share no row, and differ in size by at most one. `equal` drops the rows left over."""
        rows, count = self._counted().rows, whole_number("n", n, 1)
        return (
            self._split([rows // count] * count + [rows % count])[:-1]
            if equal
            else self._split(partitions.even_sizes(rows, count))
        )

    def split_at_indices(self, indices: Sequence[int]) -> list["Dataset"]:
        rows = self._counted().rows
        edges = [0, *(min(rows, whole_number("an index", index, 0)) for index in indices), rows]
        if list(indices) != sorted(indices):
            raise ValueError(f"indices must be in rising order (got {list(indices)})")
        return self._split([stop - start for start, stop in itertools.pairwise(edges)])

    def limit(self, limit: int) -> "Dataset":
        """The first rows. After a shuffle they are a sample, drawn once."""
        count = whole_number("limit", limit, 0)
        return self._derive(
            lambda _: counting.divided(plan := counting.checked(self._plan(count)), count, plan.seed)[0]
        )

    def train_test_split(
        self, test_size: float, *, shuffle: bool = False, seed: int | None = None
    ) -> tuple["Dataset", "Dataset"]:
        """The last rows or, with `shuffle`, a random sample are the test set: a fraction of them, or a number."""
        plan = (self.random_shuffle(seed=seed) if shuffle else self)._counted()
        count = test_size if isinstance(test_size, int) else math.ceil(round(plan.rows * test_size, 6))
        if not (0 < count < plan.rows and (isinstance(test_size, int) or test_size < 1)):
            raise ValueError(f"test_size={test_size} must leave some of the {plan.rows} rows on each side")
        plan = replace(plan, blocks=tuple(map(derived.pinned, plan.blocks)))
        # A run that is submitted again must not test on rows that it has trained on.
        train, test = counting.divided(plan, plan.rows - count, plan.seed if plan.seed_given else 0)
        return self._derive(lambda _: train), self._derive(lambda _: test)

    def randomize_block_order(self, *, seed: int | None = None) -> "Dataset":
        """Blocks come in another order in each epoch. Rows keep theirs within a block."""
        return self._shuffled(seed, 0)

    def random_shuffle(self, *, seed: int | None = None, window_mib: float = 256) -> "Dataset":
        """Rows come in another order in each epoch. What does not fit in `window_mib` goes through a temporary file."""
        if not 0 < window_mib < math.inf:
            raise ValueError(f"window_mib must be a positive number (got {window_mib!r})")
        return self._shuffled(seed, math.ceil(window_mib * limits.MIB))

    def materialize(self) -> "Dataset":
        """Run everything once, here and now, and hold the rows in memory. Every epoch is then the same."""
        pieces = self._in_order(self._plan())._pieces()
        return of_blocks(in_blocks(batching.gather(pieces, memory.BLOCK_BYTES)), self._seed, self.context)

    def count(self) -> int:
        self._built = self._checked = counting.checked(self._plan(), thorough=True)
        return self._built.rows

    def schema(self) -> Schema | None:
        """None if there are no rows."""
        first = next((piece for piece in self._in_order(self._plan(1))._pieces() if columns.length(piece)), None)
        return None if first is None else Schema(list(first), [_type(column) for column in first.values()])

    def columns(self) -> list[str]:
        return schema.names if (schema := self.schema()) else []

    def num_blocks(self) -> int:
        return len(self._counted().blocks)

    def take(self, limit: int = 20) -> list[dict[str, Any]]:
        count = whole_number("limit", limit, 0)
        return list(itertools.islice(self._in_order(self._plan(count)).iter_rows(), count))

    def take_batch(self, batch_size: int = 20, *, batch_format: str | None = "default") -> Any:
        iterator = self._in_order(self._plan(whole_number("batch_size", batch_size, 1)))
        for batch in iterator.iter_batches(batch_size=batch_size, batch_format=batch_format):
            return batch
        raise DataError("the dataset has no rows")

    def take_all(self) -> list[dict[str, Any]]:
        return list(self._in_order(self._plan()).iter_rows())

    def show(self, limit: int = 20) -> None:
        for row in self.take(limit):
            print(row)

    def to_pandas(self) -> Any:
        return columns.to_batch(columns.concat(list(self._in_order(self._plan())._pieces())), "pandas")

    def write_parquet(
        self, path: Folder, *, mode: str = "append", min_rows_per_file: int | None = None, **arrow_parquet_args: Any
    ) -> None:
        """Run everything once, here and now, and write a file for each block into the folder.

        If the folder has files, `mode` says what to do: "append", "overwrite", "error" or "ignore". Further keywords,
        such as `compression`, go to Arrow's `ParquetWriter`.
        """
        if "partition_cols" in arrow_parquet_args:
            raise TypeError("write_parquet has no partition_cols; filter each value's rows into a folder NAME=VALUE")
        self._write(path, "parquet", writing.parquet(arrow_parquet_args), mode, min_rows_per_file)

    def write_csv(self, path: Folder, *, mode: str = "append", min_rows_per_file: int | None = None) -> None:
        self._write(path, "csv", writing.csv(), mode, min_rows_per_file)

    def write_json(self, path: Folder, *, mode: str = "append", min_rows_per_file: int | None = None) -> None:
        """Each row is an object on a line."""
        self._write(path, "json", writing.json_lines, mode, min_rows_per_file)

    def write_numpy(
        self, path: Folder, *, column: str, mode: str = "append", min_rows_per_file: int | None = None
    ) -> None:
        self._write(path, "npy", writing.arrays(column), mode, min_rows_per_file)

    def write_images(self, path: Folder, column: str, file_format: str = "png", *, mode: str = "append") -> None:
        """Each row is a file."""
        if not file_format.isalnum():
            raise ValueError(f"file_format should be an extension such as 'png' (got {file_format!r})")
        self._write(path, file_format, writing.images(column), mode, None)

    def iterator(self) -> DataIterator:
        return DataIterator(self._plan(), self.context)

    def streaming_split(
        self, n: int, *, equal: bool = False, locality_hints: Sequence[Any] | None = None
    ) -> list[DataIterator]:
        """`n` iterators that share out each epoch. With a node's name for each, a node's shares are neighbours."""
        whole_number("n", n, 1)
        if locality_hints is not None and len(locality_hints) != n:
            raise ValueError(f"locality_hints needs one node for each of the {n} shares (got {len(locality_hints)})")
        plan = self._counted()
        if equal and plan.rows < n:
            raise DataError(
                f"{plan.rows} rows cannot be divided equally among {n} ranks; use fewer ranks or, if nothing trains on "
                "them, an unequal split (DataConfig's unequal_split_datasets)"
            )
        nodes = {node: position for position, node in enumerate(dict.fromkeys(locality_hints or ()))}
        by_node = sorted(range(n), key=lambda rank: nodes[locality_hints[rank]] if locality_hints else 0)
        shares = {rank: share for share, rank in enumerate(by_node)}
        return [DataIterator(plan, self.context, shares[rank], n, equal) for rank in range(n)]

    def iter_rows(self) -> Iterable[dict[str, Any]]:
        return self._iterator().iter_rows()

    def iter_batches(self, **options: Any) -> Iterable[Any]:
        """As `DataIterator.iter_batches`."""
        return self._iterator().iter_batches(**options)

    def iter_torch_batches(self, **options: Any) -> Iterable[Any]:
        """As `DataIterator.iter_torch_batches`."""
        return self._iterator().iter_torch_batches(**options)

    def __iter__(self) -> NoReturn:
        raise TypeError("loop over its iter_batches(), iter_torch_batches() or iter_rows(); count() gives its length")

    if not TYPE_CHECKING:  # A type checker would take any name to exist.

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(absent.explain(name), name=name, obj=self)

    def __copy__(self) -> "Dataset":
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _own=None)
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a finished plan, so that no rank lists, counts or filters for itself."""
        return of_plan, (self._counted(), self.context)

    def _plan(self, enough: int | None = None) -> Plan:
        if self._built is None and enough is not None:
            return self._build(enough)
        self._built = self._built or self._build(None)
        return self._built

    def _counted(self) -> Plan:
        self._checked = self._checked or counting.checked(self._plan())
        return self._checked

    def _iterator(self) -> DataIterator:
        self._own = self._own or self.iterator()
        return self._own

    def _in_order(self, plan: Plan) -> DataIterator:
        iterator = DataIterator(plan, copy.deepcopy(self.context))
        iterator.get_context().execution_options.preserve_order = True
        return iterator

    def _derive(self, build: Callable[[int | None], Plan]) -> "Dataset":
        return Dataset(build, self._seed, self.context)

    def _split(self, sizes: Sequence[int]) -> list["Dataset"]:
        return [of_plan(plan, self.context) for plan in partitions.split(self._counted(), sizes)]

    def _write(self, path: Folder, ending: str, writer: writing.Writer, mode: str, least: int | None) -> None:
        plan = self._counted()
        sizes = [block.rows for block in plan.blocks if block.rows]
        if least is not None:
            sizes = partitions.even_sizes(plan.rows, max(1, plan.rows // whole_number("min_rows_per_file", least, 1)))
        writing.write(self._in_order(plan)._pieces(), sizes, path, ending, writer, mode)

    def _with_step(self, step: Step) -> "Dataset":
        return self._derive(lambda enough: replace(plan := self._plan(enough), transforms=(*plan.transforms, step)))

    def _shuffled(self, seed: int | None, window_bytes: int) -> "Dataset":
        drawn = self._draw(seed)

        def build(_: int | None) -> Plan:
            plan = replace(self._plan(), shuffled=True, seed=drawn, seed_given=seed is not None)
            return (
                replace(plan, window_bytes=window_bytes, expansion=counting.expansion(plan)) if window_bytes else plan
            )

        return self._derive(build)

    def _draw(self, seed: int | None) -> int:
        if seed is not None:
            return whole_number("seed", seed, 0)
        return int(numpy.random.SeedSequence([self._seed, next(self._draws)]).generate_state(1)[0])


def of_plan(plan: Plan, context: DataContext | None = None) -> Dataset:
    return Dataset(lambda _: plan, plan.seed, context)


def of_blocks(blocks: Iterable[Block], seed: int, context: DataContext | None = None) -> Dataset:
    return of_plan(Plan(tuple(blocks), seed), context)


def in_blocks(wholes: Iterable[Any], count: int | None = None) -> list[Block]:
    """Columns in memory as at least `count` blocks, if there are that many rows."""
    return subdivided([block for each in wholes for block in memory.hold(each)], count)


def subdivided(blocks: Sequence[Block], count: int | None) -> list[Block]:
    count = _FEWEST_BLOCKS if count is None else whole_number("override_num_blocks", count, 1)
    total, parts = sum(block.rows for block in blocks), list[Block]()
    for block in blocks:
        pieces = min(block.rows, -(-count * block.rows // total))
        edges = [block.rows * number // pieces for number in range(pieces + 1)]
        parts += [derived.Part(block, stop - start, start) for start, stop in itertools.pairwise(edges)]
    return parts


def _usual_batch_size(plan: Plan, *, whole_blocks: bool) -> int:
    """A program asks for one block so that its function sees every row, as to number them or to take their mean."""
    if any(step.usual_rows == HEAVY_ROWS for step in plan.transforms):
        return HEAVY_ROWS
    if not (whole_blocks and plan.rows):
        return 1024
    if (largest := max(block.size for block in plan.blocks)) > _LARGEST_BATCH_BYTES:
        raise DataError(
            f"after repartition a batch is a whole block, which here is {largest // limits.MIB} MiB; give "
            "map_batches a batch_size, repartition afterwards, or ask for more blocks"
        )
    return max(block.rows for block in plan.blocks)


def _with_column(batch: Any, name: str, fn: Callable[[Any], Any]) -> Any:
    values = fn(batch)
    if isinstance(batch, pyarrow.Table):
        return {**columns.from_batch(batch), name: values}
    # pandas would match a Series to the batch by its labels, and leave gaps where it has others.
    batch[name] = values.set_axis(batch.index) if hasattr(values, "set_axis") and hasattr(batch, "index") else values
    return batch


def _processes(concurrency: Concurrency) -> int:
    most = concurrency[-1] if isinstance(concurrency, tuple) else concurrency
    return 1 if most is None else whole_number("concurrency", most, 0)


def _type(column: Any) -> Any:
    try:
        return columns.to_arrow(column).type
    except (pyarrow.ArrowException, OverflowError):
        return object
