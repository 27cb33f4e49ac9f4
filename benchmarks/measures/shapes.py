"""Whether reading a dataset costs in proportion to its columns and to its blocks. Each sample is CPU time."""

import gc
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy
import pyarrow
import pyarrow.csv
import pyarrow.parquet

from benchmarks.bench import Bench
from benchmarks.table import Row, within
from benchmarks.workload import check
from fleet import data

_READERS = {"CSV": data.read_csv, "JSON": data.read_json, "Parquet": data.read_parquet}
_LIMIT = 12


def measure(bench: Bench) -> list[Row]:
    os.environ["FLEET_HOME"] = str(bench.folder / "home")
    columns, rows, long_rows = bench.size((500, 1000, 2_000_000), (20, 100, 20_000))
    blocks, split_blocks = bench.size((100, 5000), (10, 100))

    def tenfold(name: str, unit: str, count: int, sample: Callable[[int], float]) -> Row:
        sample(count)  # So that neither side pays for imports.
        ours, fewer = bench.compare(5, sample, {"": 10 * count, f"{count:,} {unit}:": count}).values()
        return within(f"{name}, {10 * count:,} {unit}", ours, fewer, _LIMIT)

    def wide(kind: str, count: int) -> float:
        path = _table(bench.folder, kind, count, rows)
        return _cpu_s(lambda: _epoch(_READERS[kind](path), rows, count))

    def cut_up(shuffle: str | None, count: int) -> float:
        path = _table(bench.folder, "Parquet", 4, long_rows)
        os.utime(path)  # A new version of the file, of which the node's cache holds nothing.
        return _cpu_s(lambda: _epoch(data.read_parquet(path, override_num_blocks=count, shuffle=shuffle), long_rows, 4))

    def split(count: int) -> float:
        def run() -> None:
            parts = data.range(long_rows, override_num_blocks=count).train_test_split(0.25, shuffle=True, seed=0)
            check([part.count() for part in parts] == [long_rows * 3 // 4, long_rows // 4], "the split lost rows")

        return _cpu_s(run)

    return [
        *(tenfold(f"scan and epoch of {kind}", "columns", columns, partial(wide, kind)) for kind in _READERS),
        tenfold("an epoch of one row group", "blocks", blocks, partial(cut_up, None)),
        tenfold("a shuffled epoch of one row group", "blocks", blocks, partial(cut_up, "files")),
        tenfold("a shuffled train_test_split", "blocks", split_blocks, split),
    ]


def _cpu_s(work: Callable[[], None]) -> float:
    gc.collect()
    began = time.process_time()
    work()
    return time.process_time() - began


def _epoch(dataset: data.Dataset, rows: int, columns: int) -> None:
    batches = [(batch["c0000"].sum(), len(batch)) for batch in dataset.iter_batches(batch_size=256)]
    check(sum(total for total, _ in batches) == rows * (rows - 1) // 2, "the first column's sum is wrong")
    check({width for _, width in batches} == {columns}, "a batch has other columns")


def _table(folder: Path, kind: str, columns: int, rows: int) -> Path:
    """The first column numbers the rows, and the others hold fractions. A Parquet file has one row group."""
    path = folder / f"{columns}-by-{rows}.{kind.lower()}"
    if not path.exists():
        values = [numpy.arange(rows), *numpy.random.default_rng(0).random((columns - 1, rows)).round(3)]
        table = pyarrow.table({f"c{number:04}": column for number, column in enumerate(values)})
        if kind == "Parquet":
            pyarrow.parquet.write_table(table, path, row_group_size=rows)
        elif kind == "CSV":
            pyarrow.csv.write_csv(table, path)
        else:
            table.to_pandas().to_json(path, orient="records", lines=True)
    return path
