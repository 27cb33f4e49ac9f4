"""The kinds of value found under each JSON key, and the Arrow type that holds them all, if there is one."""

import json
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from fleet.data.blocks import Columns
from fleet.model.errors import DataError

Place = tuple[str | None, ...]
"""Keys from the row down, with None for a list's items."""
Finding = tuple[Place, str]

_LIST, _OBJECT, _TEXT, _BOOL, _INTEGER, _FLOAT = (
    "a list",
    "an object",
    "text",
    "true or false",
    "an integer",
    "a number",
)
_LONG, _HUGE = "an integer too large for a float", "an integer too large for int64"
_KEY, _MAP, _BROKEN = "a key", "an object whose keys are data", "half of a \\u pair"
_KINDS = {list: _LIST, dict: _OBJECT, str: _TEXT, bool: _BOOL, int: _INTEGER, float: _FLOAT}
ROWS: Finding = (), _OBJECT
_WIDE = 100
_DEEPEST = 60
"""Arrow cannot write a type that is nested more deeply."""


def findings(rows: Iterable[dict[str, Any]]) -> Counter[Finding]:
    """The kinds of value at each place, and the numbers of objects and of keys.

    All of a place's values are examined at once, for speed.
    """
    found: Counter[Finding] = Counter()

    def visit(place: Place, values: list[Any]) -> None:
        classes = set(map(type, values))
        for kind in filter(classes.__contains__, _KINDS):
            own: list[Any] = values if len(classes) == 1 else [value for value in values if type(value) is kind]
            found[place, _integer_kind(own) if kind is int else _KINDS[kind]] = len(own)
            if kind is str and not _is_unicode("".join(own)):
                found[place, _BROKEN] = 1
            elif kind in (list, dict) and len(place) > _DEEPEST:
                found[place, _MAP] = 1
            elif kind is list:
                visit((*place, None), list(chain.from_iterable(own)))
            elif kind is dict:
                visit_objects(place, own)

    def visit_objects(place: Place, objects: Iterable[dict[str, Any]]) -> None:
        alike: dict[tuple[str, ...], list[Any]] = defaultdict(list)
        by_key: dict[str, list[Any]] = defaultdict(list)
        count = 0
        for each in objects:
            alike[tuple(each)] += each.values() if len(each) < _WIDE else _stand_ins(list(each.values()))
            count += 1
        for keys, values in alike.items():
            for number, key in enumerate(keys):
                by_key[key] += values[number :: len(keys)]
        found[place, _OBJECT] = count
        if not _is_unicode("".join(by_key)):
            found[place, _BROKEN] = 1
        elif _keys_are_data(place, len(by_key), sum(map(len, by_key.values())), count):
            found[place, _MAP] = 1
        else:
            for key, values in by_key.items():
                found[(*place, key), _KEY] = len(values)
                visit((*place, key), values)

    visit_objects((), rows)
    return found


def _stand_ins(values: list[Any]) -> Iterator[Any]:
    """The values, with one shared object for all ordinary ones of a kind, so that a wide table takes little memory."""
    classes = list(map(type, values))
    shared: dict[type, Any] = {float: 0.0}
    if int in classes and _integer_kind([value for value in values if type(value) is int]) == _INTEGER:
        shared[int] = 0
    if str in classes and _is_unicode("".join([value for value in values if type(value) is str])):
        shared[str] = ""
    return map(shared.get, classes, values)


def _integer_kind(values: list[int]) -> str:
    low, high = min(values), max(values)
    return _INTEGER if max(high, -low) <= 2**53 else _LONG if low >= -(2**63) and high < 2**63 else _HUGE


def _is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _keys_are_data(place: Place, keys: int, entries: int, objects: int) -> bool:
    """Whether a field for each key would hold mostly nulls. A row's own keys must be columns, so they get more room."""
    if not place:
        return keys > 1000 and keys * objects > 100 * entries
    return keys > 10_000 or (keys > 64 and keys * objects > 10 * entries)


def agree(counts: Counter[Finding], locate: Callable[[Finding], str]) -> dict[str, pa.DataType | None]:
    """Each column's type. It is None if the values differ in shape, and so must stay Python's lists and dicts."""
    kinds: dict[Place, list[str]] = {}
    children: dict[Place, list[Any]] = {}
    for place, kind in counts:
        if kind == _BROKEN:
            raise DataError(f"{locate((place, kind))}: {kind} is not a character; correct it")
        if kind == _KEY:
            children.setdefault(place[:-1], []).append(place[-1])
        else:
            kinds.setdefault(place, []).append(kind)

    def is_map(place: Place) -> bool:
        keys = children.get(place, [])
        entries = sum(counts[(*place, key), _KEY] for key in keys)
        return _MAP in kinds[place] or _keys_are_data(place, len(keys), entries, counts[place, _OBJECT])

    def settle(place: Place, mixed: list[Finding]) -> pa.DataType | None:
        own = set(kinds.get(place, ()))
        if own == {_OBJECT} and not is_map(place):
            fields = {key: settle((*place, key), mixed) for key in children.get(place, ())}
            return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
        if own == {_LIST}:
            return None if (item := settle((*place, None), mixed)) is None else pa.list_(item)
        if own & {_OBJECT, _LIST}:
            return None
        for allowed, kind in (
            (set(), pa.null()),
            ({_BOOL}, pa.bool_()),
            ({_INTEGER, _LONG}, pa.int64()),
            ({_INTEGER, _FLOAT}, pa.float64()),
        ):
            if own <= allowed:
                return kind
        if len(own) > 1:
            mixed += [(place, kind) for kind in (_TEXT, _BOOL, _FLOAT) if kind in own][:1]
        return pa.string()

    if is_map(()):
        raise DataError(
            f"{locate(ROWS)}: most keys are in only a few rows, so they are data and cannot be columns; "
            'put them under one key, as in {"scores": {...}}'
        )
    types = {}
    for key in children.get((), ()):
        mixed: list[Finding] = []
        types[key] = settle((key,), mixed)
        for place, one in mixed[:1] if types[key] is not None else ():
            other = next(kind for kind in kinds[place] if kind != one and (one, kind) != (_FLOAT, _INTEGER))
            name = "".join("[]" if part is None else f".{part}" for part in place)[1:]
            conflict = f"{name!r} is {one} in {locate((place, one))}, but {other} in {locate((place, other))}"
            warnings.warn(f"{conflict}, so all of it is read as text; give it one type", stacklevel=2)
    return types


def columns(rows: Iterable[dict[str, Any]], types: dict[str, pa.DataType | None]) -> Columns:
    """Columns of one type are converted together, row by row, so that a wide table costs no more for each value."""
    names: dict[pa.DataType | None, list[str]] = defaultdict(list)
    for name, kind in types.items():
        names[kind].append(name)
    parts: dict[pa.DataType | None, list[Any]] = defaultdict(list)
    for batch in _batches(rows):
        for kind, alike in names.items():
            parts[kind].append(_array([row.get(name) for row in batch for name in alike], kind))
    found = {}
    for kind, alike in names.items():
        values = np.concatenate(parts[kind]) if kind is None else pa.concat_arrays(parts[kind])
        values, count = values.take(np.arange(len(values)).reshape(-1, len(alike)).T.ravel()), len(values) // len(alike)
        found.update({name: values[at * count : (at + 1) * count] for at, name in enumerate(alike)})
    return found


def _batches(rows: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Few enough rows at a time that their values stay in the processor's cache."""
    rest = iter(rows)
    for first in rest:
        yield [first, *islice(rest, 4096 // (len(first) + 8))]


def _array(values: list[Any], kind: pa.DataType | None) -> Any:
    if kind is None:
        return np.fromiter(values, object, len(values))
    try:
        return pa.array(values, kind)
    except (pa.ArrowException, OverflowError):
        return pa.array([_spelled(value, kind) for value in values], kind)


def _spelled(value: Any, kind: pa.DataType) -> Any:
    """With other values written out wherever the type is text."""
    if isinstance(value, dict):
        return {key: _spelled(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelled(item, kind.value_type) for item in value]
    return json.dumps(value) if pa.types.is_string(kind) and not isinstance(value, str | None) else value
