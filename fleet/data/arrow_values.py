"""Converting between Arrow arrays and Python values, for the types that Arrow's own conversions refuse or change."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import pyarrow
from pyarrow import types


def is_list(kind: pyarrow.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def without_views(column: Any) -> Any:
    """Replace view types, such as Polars' `string_view`, at any depth. Arrow cannot take rows from those."""
    kind = type_without_views(column.type)
    if kind == column.type:
        return column
    if "list_view" not in str(column.type):  # Arrow has no reliable cast from a list view.
        with contextlib.suppress(pyarrow.ArrowNotImplementedError):  # Arrow 17 has none from any view.
            return column.cast(kind)
    return pyarrow.array(column.to_pylist(), kind)


def to_python(column: pyarrow.Array) -> list[Any]:
    """The values as Python objects. Arrow needs pandas for nanoseconds, so without pandas they are numpy's."""
    kind = column.type
    if not has_nanoseconds(kind) or _has_pandas():
        return list(column.to_pylist())
    if types.is_dictionary(kind):
        return to_python(column.dictionary_decode())
    values: list[Any]
    if types.is_struct(kind):
        names, children = [field.name for field in kind], map(to_python, column.flatten())
        values = [dict(zip(names, row, strict=True)) for row in zip(*children, strict=True)]
    elif types.is_map(kind):
        entries = column.cast(pyarrow.list_(pyarrow.struct([kind.key_field, kind.item_field])))
        values = [[tuple(entry.values()) for entry in row or ()] for row in to_python(entries)]
    elif is_list(kind):
        items = iter(to_python(column.flatten()))
        values = [list(itertools.islice(items, length or 0)) for length in column.value_lengths().to_pylist()]
    else:
        unit = "datetime64[ns]" if types.is_timestamp(kind) else "timedelta64[ns]"
        values = list(column.view(pyarrow.int64()).fill_null(0).to_numpy().view(unit))
    return [value if valid else None for value, valid in zip(values, column.is_valid().to_pylist(), strict=True)]


def from_python(values: Sequence[Any]) -> pyarrow.Array:
    """Also takes arrays of differing shapes, and values of differing types, which become a union."""
    values = [list(value) if isinstance(value, numpy.ndarray) and value.ndim > 1 else value for value in values]
    shapes = [_shape_of(value) for value in values]
    present = set(shapes) - {type(None)}
    if len(present) > 1 and not present <= {int, float}:
        return _union(values, shapes)
    nulls = pyarrow.array([value is None for value in values], pyarrow.bool_())
    if present == {list}:
        offsets = pyarrow.array(numpy.cumsum([0, *(0 if value is None else len(value) for value in values)]), "int32")
        if all(isinstance(value, numpy.ndarray) and value.dtype.kind in "biuf" for value in values):
            return pyarrow.ListArray.from_arrays(offsets, numpy.concatenate(values))
        items = from_python([item for value in values if value is not None for item in value])
        return pyarrow.ListArray.from_arrays(offsets, items, mask=nulls)
    if present == {dict} and (names := list(dict.fromkeys(name for value in values for name in value or ()))):
        children = [from_python([value.get(name) if value else None for value in values]) for name in names]
        return pyarrow.StructArray.from_arrays(children, list(map(str, names)), mask=nulls)
    if any(getattr(value, "unit", None) == "ns" for value in values):  # Arrow would round pandas' to microseconds.
        zone = getattr(pyarrow.array(values).type, "tz", None)
        is_time = any(hasattr(value, "tzinfo") for value in values)
        return pyarrow.array(values, pyarrow.timestamp("ns", zone) if is_time else pyarrow.duration("ns"))
    return pyarrow.array(values)


def _union(values: Sequence[Any], shapes: list[type]) -> pyarrow.Array:
    members: dict[type, list[Any]] = {shape: [] for shape in shapes}
    codes = {shape: code for code, shape in enumerate(members)}
    offsets = []
    for value, shape in zip(values, shapes, strict=True):
        offsets.append(len(members[shape]))
        members[shape].append(value)
    return pyarrow.UnionArray.from_dense(
        pyarrow.array([codes[shape] for shape in shapes], pyarrow.int8()),
        pyarrow.array(offsets, pyarrow.int32()),
        [from_python(member) for member in members.values()],
        [shape.__name__ for shape in members],
    )


def _shape_of(value: Any) -> type:
    if isinstance(value, list | tuple | numpy.ndarray):
        return list
    if isinstance(value, numpy.number | numpy.bool_ | numpy.str_) and not isinstance(value, numpy.timedelta64):
        return type(value.item())
    return dict if isinstance(value, Mapping) else type(value)


@functools.lru_cache(maxsize=1024)
def has_nanoseconds(kind: pyarrow.DataType) -> bool:
    if types.is_dictionary(kind):
        return has_nanoseconds(kind.value_type)
    if types.is_struct(kind) or types.is_map(kind) or is_list(kind):
        return any(has_nanoseconds(kind.field(number).type) for number in range(kind.num_fields))
    return getattr(kind, "unit", None) == "ns"


@functools.cache
def _has_pandas() -> bool:
    try:
        import pandas  # noqa: F401
    except ImportError:
        return False
    return True


def type_without_views(kind: pyarrow.DataType) -> pyarrow.DataType:
    def field(old: pyarrow.Field) -> pyarrow.Field:
        return old.with_type(type_without_views(old.type))

    if types.is_string_view(kind) or types.is_binary_view(kind):
        return pyarrow.large_string() if types.is_string_view(kind) else pyarrow.large_binary()
    if types.is_dictionary(kind):
        return pyarrow.dictionary(kind.index_type, type_without_views(kind.value_type), kind.ordered)
    if types.is_map(kind):
        return pyarrow.map_(field(kind.key_field), field(kind.item_field), kind.keys_sorted)
    if types.is_struct(kind):
        return pyarrow.struct([field(each) for each in kind])
    if types.is_list(kind) or types.is_fixed_size_list(kind):
        return pyarrow.list_(field(kind.value_field), getattr(kind, "list_size", -1))
    if types.is_large_list(kind) or types.is_list_view(kind) or types.is_large_list_view(kind):
        return pyarrow.large_list(field(kind.value_field))
    return kind
