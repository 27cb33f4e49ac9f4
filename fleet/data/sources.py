"""Where datasets come from. Files are listed and their rows counted at once, so that mistakes show here."""

import builtins
import hashlib
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy
import pyarrow

from fleet.data import columns as table
from fleet.data import dataset, memory
from fleet.data.blocks import Block, Columns, Paths
from fleet.data.dataset import Dataset
from fleet.data.iterator import whole_number
from fleet.data.steps import HEAVY_ROWS, Function, Step
from fleet.model.errors import DataError


def range(n: int, *, override_num_blocks: int | None = None) -> Dataset:
    """The numbers from 0 to n - 1, in the column "id"."""
    count, step = whole_number("n", n, 0), memory.BLOCK_BYTES // 8
    blocks = [memory.Numbers(first, min(step, count - first)) for first in builtins.range(0, count, step)]
    return dataset.of_blocks(dataset.subdivided(blocks, override_num_blocks), _seed())


def from_items(items: Iterable[Any], *, override_num_blocks: int | None = None) -> Dataset:
    """A row for each dict. Anything else goes in the column "item"."""
    if isinstance(items, Mapping | str):
        raise TypeError(f"from_items takes a list of rows, not a {type(items).__name__}; from_numpy takes columns")
    rows = [item if isinstance(item, Mapping) else {"item": item} for item in items]
    return _held([table.from_rows(rows)], override_num_blocks)


def from_numpy(ndarrays: Any) -> Dataset:
    """An array's rows, or those of a list of arrays, in the column "data". A dict gives a column for each array."""
    if isinstance(ndarrays, Mapping):
        return _held([table.from_batch(ndarrays)], None)
    return _held([table.from_batch({"data": array}) for array in _each(ndarrays, numpy.ndarray)], None)


def from_arrow(tables: Any, *, override_num_blocks: int | None = None) -> Dataset:
    """An Arrow table, or a list of them."""
    kinds = pyarrow.Table, pyarrow.RecordBatch
    return _held([table.from_batch(each) for each in _each(tables, *kinds)], override_num_blocks)


def from_pandas(dfs: Any, *, override_num_blocks: int | None = None) -> Dataset:
    """A DataFrame, or a list of them. The index is left out."""
    import pandas

    return _held([table.from_batch(frame) for frame in _each(dfs, pandas.DataFrame)], override_num_blocks)


def from_torch(dataset: Any) -> Dataset:
    """Each item in the column "item". A map-style dataset is read on the ranks; an iterable one, here and now."""
    import torch.utils.data

    if isinstance(dataset, torch.utils.data.DataLoader):
        raise TypeError("from_torch takes a dataset, not a DataLoader; pass loader.dataset")
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__getitem__"):
        return from_items({"item": item} for item in dataset)
    return range(len(dataset))._with_step(Step("columns", Function(_items, [dataset]), usual_rows=HEAVY_ROWS))


def from_huggingface(dataset: Any, *, override_num_blocks: int | None = None) -> Dataset:
    """One split of a Hugging Face dataset, as it is stored: images and audio stay encoded."""
    if isinstance(dataset, Mapping):
        raise DataError(f"pass one of the dataset's splits, {list(dataset)}, as in dataset[{next(iter(dataset))!r}]")
    if not hasattr(dataset, "__len__"):
        raise DataError("a streaming dataset cannot be counted; load it without streaming, or read its Parquet files")
    if dataset.format["type"] == "custom":
        raise DataError("the dataset's with_transform would not be applied; use map or map_batches on the result")
    names = None if dataset.format["output_all_columns"] else dataset.format["columns"]
    return from_arrow(dataset.with_format("arrow", names)[:], override_num_blocks=override_num_blocks)


def read_parquet(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    include_paths: bool = False,
    file_extensions: Sequence[str] | None = None,
    shuffle: Literal["files"] | None = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    from fleet.data.formats import parquet

    blocks = parquet.scan(paths, columns=columns, include_paths=include_paths, file_extensions=file_extensions)
    return _read(blocks, shuffle, override_num_blocks)


def read_csv(
    paths: Paths,
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    quoting: bool | Literal["backslash"] | None = None,
    skip_rows: int | None = None,
    keep_empty_rows: bool | None = None,
    column_names: Sequence[str] | None = None,
    column_types: Mapping[str, Any] | None = None,
    include_paths: bool = False,
    file_extensions: Sequence[str] | None = None,
    shuffle: Literal["files"] | None = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    """Whatever is not given is worked out from the files."""
    from fleet.data.formats import csv

    blocks = csv.scan(
        paths,
        delimiter=delimiter,
        decimal=decimal,
        encoding=encoding,
        quoting=quoting,
        skip_rows=skip_rows,
        keep_empty_rows=keep_empty_rows,
        column_names=column_names,
        column_types=column_types,
        include_paths=include_paths,
        file_extensions=file_extensions,
    )
    return _read(blocks, shuffle, override_num_blocks)


def read_json(
    paths: Paths,
    *,
    lines: bool | None = None,
    include_paths: bool = False,
    file_extensions: Sequence[str] | None = None,
    shuffle: Literal["files"] | None = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    from fleet.data.formats import json

    blocks = json.scan(paths, lines=lines, include_paths=include_paths, file_extensions=file_extensions)
    return _read(blocks, shuffle, override_num_blocks)


def read_text(
    paths: Paths,
    *,
    encoding: str | None = None,
    drop_empty_lines: bool = True,
    include_paths: bool = False,
    file_extensions: Sequence[str] | None = None,
    shuffle: Literal["files"] | None = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    """Each line, without its ending, in the column "text"."""
    from fleet.data.formats import lines

    blocks = lines.scan(
        paths,
        encoding=encoding,
        drop_empty_lines=drop_empty_lines,
        include_paths=include_paths,
        file_extensions=file_extensions,
    )
    return _read(blocks, shuffle, override_num_blocks)


def read_images(
    paths: Paths,
    *,
    size: tuple[int, int] | None = None,
    mode: str | None = None,
    include_paths: bool = False,
    file_extensions: Sequence[str] | None = None,
    shuffle: Literal["files"] | None = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    """Each as an array in the column "image". `size` is (height, width), and `mode` one of Pillow's."""
    from fleet.data.formats import images

    decode = Step("columns", Function(images.Decode(size, mode, include_paths)), usual_rows=HEAVY_ROWS)
    return _read(images.scan(paths, file_extensions=file_extensions), shuffle, override_num_blocks)._with_step(decode)


def _read(blocks: Sequence[Block], shuffle: str | None, count: int | None) -> Dataset:
    if shuffle not in ("files", None):
        raise ValueError(f"shuffle must be 'files' or None, not {shuffle!r}")
    rows = dataset.of_blocks(blocks if count is None else dataset.subdivided(blocks, count), _seed())
    return rows.randomize_block_order() if shuffle else rows


def _seed() -> int:
    """In a job, every rank and attempt must draw the same, or their shares would overlap."""
    job = os.environ.get("FLEET_JOB_ID")
    return int.from_bytes(hashlib.sha256(job.encode()).digest()[:4]) if job else secrets.randbits(32)


def _held(wholes: list[Columns], count: int | None) -> Dataset:
    if other := next((each for each in wholes if each.keys() != wholes[0].keys()), None):
        raise DataError(f"some parts have the columns {list(wholes[0])}, and others {list(other)}")
    return dataset.of_blocks(dataset.in_blocks(wholes, count), _seed())


def _each(given: Any, *kinds: type) -> list[Any]:
    parts = list(given) if isinstance(given, list | tuple) else [given]
    if wrong := [part for part in parts if not isinstance(part, kinds)]:
        raise TypeError(f"expected {kinds[0].__name__}, or a list of them, not {type(wrong[0]).__name__}")
    return parts


def _items(numbers: Columns, items: Any) -> Columns:
    return table.from_rows([{"item": items[number]} for number in numbers["id"].tolist()])
