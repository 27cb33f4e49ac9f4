"""Rows as columns. Numbers and tensors are numpy arrays; whatever numpy would retype stays in Arrow."""

import contextlib
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import pyarrow

from fleet.data import arrow_values
from fleet.data.blocks import Columns
from fleet.model.errors import DataError


def length(columns: Columns) -> int:
    return len(next(iter(columns.values()), ()))


def size(columns: Columns) -> int:
    return sum(map(_size, columns.values()))


def cut(columns: Columns, start: int, stop: int) -> Columns:
    return {name: column[start:stop] for name, column in columns.items()}


def take(columns: Columns, positions: Any) -> Columns:
    return {
        name: column.take(positions, axis=0) if isinstance(column, numpy.ndarray) else column.take(positions)
        for name, column in columns.items()
    }


def select(columns: Columns, names: Sequence[str] | None) -> Columns:
    if absent := [name for name in names or () if name not in columns]:
        raise DataError(f"there is no column {absent[0]!r}; the columns are {list(columns)}")
    return columns if names is None else {name: columns[name] for name in names}


def rename(columns: Columns, names: Mapping[str, str]) -> Columns:
    return {names.get(name, name): column for name, column in columns.items()}


def concat(parts: Sequence[Columns]) -> Columns:
    parts = [part for part in parts if length(part)]
    if len(parts) < 2:
        return parts[0] if parts else {}
    if other := next((part for part in parts if part.keys() != parts[0].keys()), None):
        raise DataError(
            f"some rows have the columns {list(parts[0])}, and others {list(other)}; a transform must return the "
            "same ones for every batch"
        )
    return {name: _join([part[name] for part in parts]) for name in parts[0]}


def compact(columns: Columns) -> Columns:
    """The columns in a form fit to pickle. A slice of an Arrow array would be pickled with the whole array."""
    return {
        name: column if isinstance(column, numpy.ndarray) else pyarrow.concat_arrays([column])
        for name, column in from_arrow(columns).items()
    }


def from_arrow(columns: Columns) -> Columns:
    return {name: _to_numpy_if_lossless(column) for name, column in columns.items()}


def from_rows(rows: Sequence[Mapping[str, Any]]) -> Columns:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: _column([row.get(name) for row in rows]) for name in names}


def with_types_of(made: Columns, given: Columns) -> Columns:
    """Restore the types that a row transform's values cannot carry: of times, and of floats that are all gaps."""
    return {name: _retyped(column, given.get(name)) for name, column in made.items()}


def from_batch(batch: Any) -> Columns:
    """A mapping of arrays or lists, a DataFrame or an Arrow table."""
    if "pandas" in sys.modules and isinstance(batch, sys.modules["pandas"].DataFrame):
        _refuse_repeats([str(name) for name in batch.columns])
        return {str(name): _from_series(series) for name, series in batch.items()}
    if isinstance(batch, pyarrow.Table | pyarrow.RecordBatch):
        _refuse_repeats(batch.column_names)
        return dict(zip(batch.column_names, map(arrow_values.without_views, batch.columns), strict=True))
    if not isinstance(batch, Mapping):
        raise DataError(f"a batch is a dict of arrays, a DataFrame or an Arrow table, not {type(batch).__name__}")
    columns = {name: _from_array(name, values) for name, values in batch.items()}
    if len(set(map(len, columns.values()))) > 1:
        raise DataError(f"a batch's columns differ in length: { {name: len(c) for name, c in columns.items()} }")
    return columns


def to_rows(columns: Columns) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*map(_values, columns.values()), strict=True)]


def to_batch(columns: Columns, batch_format: str | None) -> Any:
    """A batch in that format. Its arrays are copies, so changing them in place harms no later epoch."""
    if batch_format == "pyarrow":
        return pyarrow.table({name: _to_arrow_column(name, column) for name, column in columns.items()})
    if batch_format == "pandas":
        import pandas

        return pandas.DataFrame({name: _to_series(column) for name, column in columns.items()})
    return {name: _to_numpy(column) for name, column in columns.items()}


def check_format(batch_format: str | None) -> None:
    if batch_format not in ("default", "numpy", "pandas", "pyarrow", None):
        raise ValueError(f"batch_format must be 'numpy', 'pandas' or 'pyarrow', not {batch_format!r}")


def to_arrow(column: Any) -> Any:
    if not isinstance(column, numpy.ndarray):
        return column
    if column.ndim > 1 and column.size and column.dtype.kind in "iuf":
        return pyarrow.FixedShapeTensorArray.from_numpy_ndarray(numpy.array(column, order="C"))
    if column.ndim > 1 or column.dtype.hasobject:
        return arrow_values.from_python(list(column))
    return pyarrow.array(column)


def _to_arrow_column(name: str, column: Any) -> Any:
    try:
        return to_arrow(column)
    except (pyarrow.ArrowException, OverflowError) as error:
        raise DataError(
            f"column {name!r} has values that Arrow cannot hold ({error}); use another batch_format"
        ) from None


def _retyped(column: Any, source: Any) -> Any:
    if not (isinstance(source, pyarrow.Array) and isinstance(column, numpy.ndarray) and column.dtype.hasobject):
        return column
    if pyarrow.types.is_floating(source.type) and all(value is None for value in column):
        return pyarrow.nulls(len(column), pyarrow.float64())
    if pyarrow.types.is_temporal(source.type) and list(map(repr, column)) == list(map(repr, _values(source))):
        return source
    return column


def _to_numpy_if_lossless(column: Any) -> Any:
    if isinstance(column, pyarrow.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, numpy.ndarray) or column.null_count:
        return column
    if pyarrow.types.is_boolean(column.type) or (_is_number(column.type) and not len(column)):
        return column.to_numpy(zero_copy_only=False)
    if _is_number(column.type):
        # `to_numpy` would import pandas, which takes half a second.
        kind = numpy.dtype(column.type.to_pandas_dtype())
        return numpy.frombuffer(column.buffers()[1], kind, len(column), column.offset * kind.itemsize)
    if isinstance(column.type, pyarrow.FixedShapeTensorType) and len(column):
        return column.to_numpy_ndarray()
    return column


def _is_number(kind: Any) -> bool:
    return bool(pyarrow.types.is_floating(kind) or pyarrow.types.is_integer(kind) or pyarrow.types.is_boolean(kind))


def _to_numpy(column: Any) -> Any:
    column = column if type(column) is numpy.ndarray else _to_numpy_if_lossless(column)
    if isinstance(column, numpy.ndarray):
        return _objects(_values(column)) if column.dtype.hasobject else column.copy()
    kind, types = column.type, pyarrow.types
    if types.is_dictionary(kind):
        return _to_numpy(column.dictionary_decode())
    if types.is_floating(kind) or types.is_timestamp(kind) or types.is_duration(kind):
        return column.to_numpy(zero_copy_only=False, writable=True)
    if arrow_values.is_list(kind) and not column.null_count:
        flat, lengths = _to_numpy(column.flatten()), column.value_lengths().to_numpy()
        if len(lengths) and (lengths == lengths[0]).all():
            return flat.reshape(len(lengths), lengths[0], *flat.shape[1:])
        return _objects(numpy.split(flat, lengths.cumsum())[:-1])
    # Whole numbers with gaps stay whole: as floats they would lose digits.
    return _objects(_values(column))


def _to_series(column: Any) -> Any:
    if isinstance(column, numpy.ndarray):
        return _objects(_values(column)) if column.ndim > 1 or column.dtype.hasobject else column
    if column.null_count and _is_number(column.type) and not pyarrow.types.is_floating(column.type):
        import pandas

        return pandas.array(column.to_pylist(), str(column.type).title().replace("Ui", "UI").replace("Bool", "boolean"))
    # Arrow gives pandas no unions, and inside a struct or as a time of day it loses the meaning of nanoseconds.
    kind = str(column.type)
    if "union<" in kind or (
        arrow_values.has_nanoseconds(column.type) and not kind.startswith(("timestamp", "duration"))
    ):
        return _objects(_values(column))
    return column.to_pandas(integer_object_nulls=True)


def _from_series(series: Any) -> Any:
    if series.dtype == object:
        return _column(series.tolist())
    nan_is_value = isinstance(series.dtype, numpy.dtype) and series.dtype.kind == "f"
    return arrow_values.without_views(pyarrow.array(series, from_pandas=not nan_is_value))


def _from_array(name: str, values: Any) -> Any:
    values = _from_tensor(values)
    if isinstance(values, pyarrow.Array | pyarrow.ChunkedArray):
        return arrow_values.without_views(values)
    if isinstance(values, numpy.ndarray) and values.ndim:
        return values.astype(object) if values.dtype.kind in "US" else numpy.asarray(values)
    if isinstance(values, str | bytes | numpy.ndarray | Mapping) or not hasattr(values, "__len__"):
        raise DataError(f"column {name!r} should hold a value for each row, but is one {type(values).__name__}")
    return _column(list(values))


def _column(values: list[Any]) -> Any:
    values = [_from_tensor(value) for value in values]
    kinds = set(map(type, values))
    if kinds == {numpy.ndarray} and len({(value.shape, value.dtype) for value in values}) == 1:
        return numpy.stack(values)
    if kinds and all(issubclass(kind, int | float | numpy.number | numpy.bool_) for kind in kinds):
        numbers = numpy.array(values)
        if numbers.tolist() == values or all(issubclass(kind, float | numpy.floating) for kind in kinds):
            return numbers
    if type(None) in kinds and any(issubclass(kind, float | numpy.floating) for kind in kinds):
        present = _column([value for value in values if value is not None])
        if isinstance(present, numpy.ndarray) and present.dtype.kind == "f":
            return pyarrow.array(numpy.array(values, present.dtype), mask=numpy.array([v is None for v in values]))
    if kinds == {numpy.datetime64} and len({value.dtype for value in values}) == 1:
        return numpy.array(values)
    if kinds == {list}:
        with contextlib.suppress(pyarrow.ArrowException, OverflowError):
            lists = pyarrow.array(values)
            inner = lists.type
            while pyarrow.types.is_list(inner):
                inner = inner.value_type
            if _is_number(inner):
                return lists
    return _objects(values)


def _from_tensor(value: Any) -> Any:
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        with contextlib.suppress(TypeError):  # numpy has no bfloat16.
            return value.detach().cpu().numpy()
    return value


def _objects(values: Sequence[Any]) -> Any:
    return numpy.fromiter(values, object, len(values))


def _values(column: Any) -> list[Any]:
    if not isinstance(column, numpy.ndarray):
        return arrow_values.to_python(column)
    if column.ndim > 1 or column.dtype.kind in "mM":
        return list(column.copy())
    if column.dtype.hasobject:
        return [value.copy() if isinstance(value, numpy.ndarray | list | dict) else value for value in column]
    return list(column.tolist())


def _join(parts: list[Any]) -> Any:
    arrays = [part for part in parts if isinstance(part, numpy.ndarray)]
    if len(arrays) == len(parts) and len({(part.shape[1:], part.dtype) for part in arrays}) == 1:
        return numpy.concatenate(parts)
    if len(arrays) < len(parts) and not any(part.dtype.hasobject for part in arrays):
        with contextlib.suppress(pyarrow.ArrowException, OverflowError):
            return pyarrow.concat_arrays([to_arrow(part) for part in parts])
    return _column([value for part in parts for value in _values(part)])


def _size(column: Any) -> int:
    if isinstance(column, numpy.ndarray) and column.dtype.hasobject and column.size:
        sample = column.ravel()[:: max(1, column.size // 8)]
        return int(column.size * numpy.mean([getattr(value, "nbytes", 0) + sys.getsizeof(value) for value in sample]))
    return int(column.nbytes)


def _refuse_repeats(names: list[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"there are several columns named {repeated[0]!r}; rename them")
