"""Inferring the Arrow type of each JSON column from the kinds of value in it, and converting rows to those types."""

import json
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import chain, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from fleet.data.blocks import Columns
from fleet.model.errors import DataError

Row = dict[str, Any]
Path = tuple[str | None, ...]
"""Keys from the row down, with None for a list's items."""
Feature = tuple[Path, type | str]
"""A path, and a kind of value found there: a Python type, or one of the three names below."""

_LONG, _HUGE = "an integer too large for a float", "an integer too large for int64"
_MAP = "an object whose keys are data"
_DESCRIPTIONS: dict[type | str, str] = {str: "text", bool: "true or false", float: "a number", int: "an integer"}
_SCALARS: dict[pa.DataType, set[type | str]] = {
    pa.null(): set(),
    pa.bool_(): {bool},
    pa.int64(): {int, _LONG},
    pa.float64(): {int, float},
}
_CONTAINERS = frozenset((list, dict))
_MAX_DEPTH = 60
"""Arrow cannot write a type that is nested more deeply."""
ROWS: Feature = (), dict


def observe(batches: Iterable[list[Row]]) -> Counter[Feature]:
    """Count the features of some rows. A batch is examined whole, so a wide table costs no more for each value."""
    counts: Counter[Feature] = Counter()

    def visit(path: Path, container: type, batches: Iterable[list[Any]]) -> None:
        members: Counter[tuple[str | None, type | str]] = Counter()
        nested: dict[tuple[str | None, type], list[Any]] = defaultdict(list)
        containers = 0
        for batch in batches:
            containers += len(batch)
            values = list(chain.from_iterable(map(dict.values, batch) if container is dict else batch))
            keys, kinds = list(chain.from_iterable(batch)) if container is dict else repeat(None), _kinds(values)
            members.update(zip(keys, kinds if container is dict else dict.fromkeys(kinds), strict=False))
            if not _CONTAINERS.isdisjoint(kinds):
                for key, value in zip(keys, values, strict=False):
                    if type(value) in _CONTAINERS:
                        nested[key, type(value)].append(value)
        counts[path, container] = containers
        if len(path) > _MAX_DEPTH or _keys_are_data(path, {key for key, _ in members}, members.total(), containers):
            counts[path, _MAP] = 1
            return
        counts.update({((*path, key), kind): count for (key, kind), count in members.items()})
        for (key, kind), values in nested.items():
            visit((*path, key), kind, [values])

    visit((), dict, batches)
    return counts


def _kinds(values: list[Any]) -> list[Any]:
    kinds: list[Any] = list(map(type, values))
    if int in kinds and max(map(abs, filter(int.__instancecheck__, values))) > 2**53:
        for at, value in enumerate(values):
            if type(value) is int and abs(value) > 2**53:
                kinds[at] = _LONG if -(2**63) <= value < 2**63 else _HUGE
    return kinds


def _keys_are_data(path: Path, keys: set[Any], entries: int, objects: int) -> bool:
    """Whether a field for each key would hold mostly nulls. A row's own keys must be columns, so they get more room."""
    if not path:
        return len(keys) > 1000 and len(keys) * objects > 100 * entries
    return len(keys) > 10_000 or (len(keys) > 64 and len(keys) * objects > 10 * entries)


def infer(counts: Counter[Feature], locate: Callable[[Feature], str]) -> dict[str, pa.DataType | None]:
    """Each column's type. It is None if the values differ in shape, and so must stay Python's lists and dicts."""
    kinds: dict[Path, set[type | str]] = defaultdict(set)
    keys: dict[Path, dict[Any, None]] = defaultdict(dict)
    entries: Counter[Path] = Counter()
    for (path, kind), count in counts.items():
        kinds[path].add(kind)
        if path:
            keys[path[:-1]][path[-1]] = None
            entries[path[:-1]] += count

    def is_map(path: Path) -> bool:
        return _MAP in kinds[path] or _keys_are_data(path, set(keys[path]), entries[path], counts[path, dict])

    def type_at(path: Path, mixed: list[Path]) -> pa.DataType | None:
        found = kinds[path] - {type(None)}
        if found == {dict} and not is_map(path):
            fields = {key: type_at((*path, key), mixed) for key in keys[path]}
            return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
        if found == {list}:
            return None if (item := type_at((*path, None), mixed)) is None else pa.list_(item)
        if found & _CONTAINERS:
            return None
        scalar = next((kind for kind, held in _SCALARS.items() if found <= held), pa.string())
        if scalar == pa.string() and len(found) > 1 and found & {str, bool, float}:
            mixed.append(path)
        return scalar

    if is_map(()):
        raise DataError(
            f"{locate(ROWS)}: most keys are in only a few rows, so they are data and cannot be columns; "
            'put them under one key, as in {"scores": {...}}'
        )
    types = {}
    for key in keys[()]:
        mixed: list[Path] = []
        types[key] = type_at((key,), mixed)
        if mixed and types[key] is not None:
            one, other, *_ = (
                f"{_DESCRIPTIONS.get(kind, kind)} in {locate((mixed[0], kind))}"
                for kind in (str, bool, float, _HUGE, _LONG, int)
                if kind in kinds[mixed[0]]
            )
            name = "".join("[]" if part is None else f".{part}" for part in mixed[0])[1:]
            warnings.warn(f"{name!r} is {one}, but {other}, so it is read as text; give it one type", stacklevel=2)
    return types


def to_columns(batches: Iterable[list[Row]], types: dict[str, pa.DataType | None]) -> Columns:
    """Columns of one type are converted together, row by row, so that a wide table costs no more for each value."""
    groups: dict[pa.DataType | None, list[str]] = defaultdict(list)
    for name, kind in types.items():
        groups[kind].append(name)
    parts: dict[pa.DataType | None, list[Any]] = defaultdict(list)
    for batch in batches:
        for kind, names in groups.items():
            parts[kind].append(_to_array([row.get(name) for row in batch for name in names], kind))
    columns = {}
    for kind, names in groups.items():
        values = np.concatenate(parts.pop(kind)) if kind is None else pa.concat_arrays(parts.pop(kind))
        first_column = np.arange(0, len(values), len(names))
        rows, by_column = len(first_column), values.take(np.add.outer(np.arange(len(names)), first_column).ravel())
        columns.update({name: by_column[at * rows : (at + 1) * rows] for at, name in enumerate(names)})
    return columns


def _to_array(values: list[Any], kind: pa.DataType | None) -> Any:
    if kind is None:
        return np.fromiter(values, object, len(values))
    try:
        return pa.array(values, kind)
    except (pa.ArrowException, OverflowError):
        return pa.array([_stringified(value, kind) for value in values], kind)


def _stringified(value: Any, kind: pa.DataType) -> Any:
    """The value with numbers and booleans written out wherever the type is text."""
    if isinstance(value, dict):
        return {key: _stringified(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list):
        return [_stringified(item, kind.value_type) for item in value]
    return json.dumps(value) if pa.types.is_string(kind) and not isinstance(value, str | None) else value
