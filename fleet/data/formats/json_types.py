"""The kinds of value found under each JSON key, and the Arrow type that holds them all."""

import json
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fleet.model.errors import DataError

Place = tuple[str | None, ...]
"""Keys from the row down, with None for a list's items."""
Finding = tuple[Place, str]

_NULL, _LIST, _OBJECT, _TEXT, _BOOL = "null", "a list", "an object", "text", "true or false"
_INTEGER, _FLOAT = "an integer", "a number"
_LONG, _HUGE = "an integer too large for a float", "an integer too large for int64"
_EXACT = 2**53


def in_row(row: dict[str, Any]) -> dict[Finding, None]:
    found: dict[Finding, None] = {}

    def visit(place: Place, value: Any) -> None:
        found[place, _kind(value)] = None
        if isinstance(value, dict):
            for key, item in value.items():
                key.encode()
                visit((*place, key), item)
        elif isinstance(value, list):
            inner = (*place, None)
            for item in value:
                visit(inner, item)

    visit((), row)
    return found


def _kind(value: Any) -> str:
    if type(value) is int:
        return _INTEGER if abs(value) <= _EXACT else _LONG if -(2**63) <= value < 2**63 else _HUGE
    if type(value) is str:
        value.encode()  # Arrow cannot hold half of a surrogate pair.
        return _TEXT
    return {float: _FLOAT, bool: _BOOL, list: _LIST, dict: _OBJECT}.get(type(value), _NULL)


def in_table(table: pa.Table) -> dict[Finding, None] | None:
    """None if Arrow may have rounded an integer to a float."""
    found: dict[Finding, None] = {}

    def visit(place: Place, values: pa.Array) -> bool:
        kind = values.type
        if pa.types.is_struct(kind):
            found[place, _OBJECT] = None
            return all(visit((*place, field.name), values.field(field.name)) for field in kind)
        if pa.types.is_list(kind):
            found[place, _LIST] = None
            return visit((*place, None), values.values)
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            extremes = [abs(value or 0) for value in pc.min_max(values).as_py().values()]
            if pa.types.is_floating(kind):
                found[place, _FLOAT] = None
                return not max(extremes) >= _EXACT
            found[place, _LONG if max(extremes) > _EXACT else _INTEGER] = None
        else:  # Including what Arrow took for timestamps.
            found[place, _NULL if pa.types.is_null(kind) else _BOOL if pa.types.is_boolean(kind) else _TEXT] = None
        return True

    return found if all(visit((name,), table[name].combine_chunks()) for name in table.column_names) else None


def agree(findings: Iterable[Finding], locate: Callable[[Finding], str]) -> dict[str, pa.DataType]:
    kinds: dict[Place, list[str]] = {}
    children: dict[Place, list[Any]] = {}
    for place, kind in findings:
        if place and place not in kinds:
            children.setdefault(place[:-1], []).append(place[-1])
        kinds.setdefault(place, []).extend([] if kind == _NULL else [kind])

    def conflict(place: Place, one: str) -> str:
        other = next(kind for kind in kinds[place] if kind != one and (one, kind) != (_FLOAT, _INTEGER))
        name = "".join("[]" if key is None else f".{key}" for key in place)[1:]
        return f"{name!r} is {one} in {locate((place, one))}, but {other} in {locate((place, other))}"

    def settle(place: Place) -> pa.DataType:
        own = set(kinds.get(place, ()))
        for container in (_OBJECT, _LIST):
            if container in own and len(own) > 1:
                raise DataError(f"{conflict(place, container)}; give it one shape in every row")
        if own == {_OBJECT}:
            return pa.struct({key: settle((*place, key)) for key in children.get(place, ())})
        if own == {_LIST}:
            return pa.list_(settle((*place, None)))
        for allowed, kind in (
            (set(), pa.null()),
            ({_BOOL}, pa.bool_()),
            ({_INTEGER, _LONG}, pa.int64()),
            ({_INTEGER, _FLOAT}, pa.float64()),
        ):
            if own <= allowed:
                return kind
        odd = next((kind for kind in (_TEXT, _BOOL, _FLOAT) if kind in own), None)
        if odd and len(own) > 1:
            warnings.warn(f"{conflict(place, odd)}, so all of it is read as text; give it one type", stacklevel=2)
        return pa.string()

    return {key: settle((key,)) for key in children.get((), ())}


def array(values: list[Any], kind: pa.DataType) -> pa.Array:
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
