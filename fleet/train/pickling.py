"""Pickling users' code, and naming the object that prevents it when that fails."""

import collections
import contextlib
import functools
import inspect
import io
import linecache
from collections.abc import Callable, Collection, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, cast

from fleet.model import credentials, limits
from fleet.model.errors import DataError, SpecError
from fleet.system import code_objects

_HOLD_DATA = ("torch", "numpy", "pandas", "pyarrow", "datasets", "fleet.data")
_SEARCHED_ITEMS, _SEARCHED_TEXT, _SEARCH_BUDGET = 1000, 8192, 2_000_000
"""Larger collections and texts are data. A text costs its length from the budget, and any other object costs 50."""


class PicklingError(SpecError, TypeError):
    """Something that must travel to the ranks cannot."""


def dumps(**parts: object) -> bytes:
    """The values, as one pickled tuple. The names are for error messages."""
    data = dumps_of_any_size(**parts)
    if len(data) > limits.FUNCTION_BYTES:
        raise SpecError(
            f"the training function and what it captures come to {limits.size(len(data))}, over the limit of "
            f"{limits.size(limits.FUNCTION_BYTES)}; load large data inside the function"
        )
    return data


def dumps_of_any_size(**parts: object) -> bytes:
    code: list[object] = [
        part for part in parts.values() if callable(part) and (inspect.ismethod(part) or not _is_code(part))
    ]
    try:
        data = with_source(tuple(parts.values()), by_value=code)
    except DataError:  # A dataset that the function captures is counted as it is pickled.
        raise
    except Exception as error:
        trail, obstacle = culprit(parts)
        raise PicklingError(
            f"cannot send {trail or 'the job'} to the ranks: a {type(obstacle).__name__} cannot be "
            f"pickled ({error}). Create it inside the training function instead."
        ) from None
    _refuse_captured_tokens(code, data)
    return data


def _refuse_captured_tokens(code: list[object], data: bytes) -> None:
    """Search what this code captures, nearest first. A token that its owner keeps out of the pickle does no harm."""
    waiting: collections.deque[tuple[str, Any]]
    waiting = collections.deque(member for each in code for member in _members(each).items())
    seen, budget = set(), _SEARCH_BUDGET
    while waiting and budget > 0:
        name, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) not in (str, bytes):
            with contextlib.suppress(Exception):  # It may have no attributes, or be a proxy that raises.
                if len(contents := _contents(value)) <= _SEARCHED_ITEMS:
                    budget -= 50 * len(contents)
                    waiting.extend((name, each) for each in contents)
        elif len(value) <= _SEARCHED_TEXT:
            text = value if isinstance(value, str) else value.decode("latin-1")
            budget -= len(text)
            if any(credentials.is_token(each) and each.encode() in data for each in credentials.find(text)):
                raise SpecError(
                    f"what the function captures ({name}) holds a token, and is stored with the job; have it read "
                    "the token from a variable, and list that variable in secrets (--secret NAME)"
                )


def _contents(value: Any) -> Collection[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, functools.partial | MethodType):
        return _members(value).values()
    return () if _is_code(value) or _is_data(value) else vars(value).values()


def _is_code(value: object) -> bool:
    return inspect.isroutine(value) or isinstance(value, type | ModuleType)


def _is_data(value: object) -> bool:
    return any(f"{type(value).__module__}.".startswith(f"{package}.") for package in _HOLD_DATA)


def refuse_credentials(**parts: object) -> None:
    """Raise if a string anywhere in these configs holds a token or a password. Code and data are not searched."""
    texts: list[str] = []

    def visit(value: object) -> str | None:
        if isinstance(value, str):
            texts.append(value)
        return "skipped" if _is_code(value) or _is_data(value) else None

    for name, config in parts.items():
        texts.clear()
        with contextlib.suppress(Exception):  # `dumps` explains what cannot be pickled.
            with_source(config, visit)
        credentials.check_spec({}, {name: texts})


def with_source(
    value: object, persistent_id: Callable[[object], str | None] | None = None, by_value: list[object] | None = None
) -> bytes:
    """Pickle with cloudpickle, adding source lines so that tracebacks show them even for a notebook's code.

    The functions and classes that are pickled whole, and not by name, are added to `by_value`.
    """
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            if not isinstance(obj, CodeType):
                reduced = super().reducer_override(obj)
                if by_value is not None and reduced is not NotImplemented and isinstance(obj, FunctionType | type):
                    by_value.append(obj)
                return _with_full_name(obj, reduced)
            # linecache gives the same list each time, so a file is pickled once.
            source = obj.co_filename, linecache.getlines(obj.co_filename)
            return _located_code, (*self.dispatch_table[CodeType](obj), *source)

    if persistent_id:
        Pickler.persistent_id = staticmethod(persistent_id)
    with io.BytesIO() as file:
        Pickler(file).dump(value)
        return file.getvalue()


def _with_full_name(value: object, reduced: Any) -> Any:
    """cloudpickle turns `Outer.Inner` into `Inner`, a name by which the script that defines it could not find it."""
    is_by_value = isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2
    if is_by_value and "." in (name := cast(type, value).__qualname__) and "<" not in name:
        reduced[2][0]["__qualname__"] = name
    return reduced


def _located_code(build: Callable[..., CodeType], fields: tuple[Any, ...], name: str, lines: list[str]) -> CodeType:
    """Stored functions refer to this by name."""
    if lines:
        linecache.cache[name] = (0, None, lines, name)  # With no time, it is never compared with a file.
    return build(*fields).replace(co_filename=name)


def culprit(parts: Mapping[str, object]) -> tuple[str, object]:
    """The path to the innermost object that cannot be pickled, and that object."""
    trail, found = _search(parts, set())
    return " -> ".join(trail), found


def _search(members: Mapping[str, object], seen: set[int]) -> tuple[list[str], object]:
    import cloudpickle

    for name, value in members.items():
        if id(value) not in seen and len(seen) < 10_000:
            seen.add(id(value))
            try:
                cloudpickle.dumps(value)
            except Exception:
                trail, found = _search(_members(value), seen)
                return [name, *trail], found if trail else value
    return [], None


def _members(value: Any) -> Mapping[str, object]:
    if inspect.isfunction(value):
        captured = code_objects.globals_of(value) + code_objects.closure_of(value)
        named = {f"variable {name!r}": member for name, member in captured}
        return {**named, "its default arguments": value.__defaults__, "its keyword defaults": value.__kwdefaults__}
    if inspect.ismethod(value):
        return {"self": value.__self__, value.__name__: value.__func__}
    if isinstance(value, functools.partial):
        return {"its function": value.func, "its arguments": value.args, "its keywords": value.keywords}
    if isinstance(value, Mapping):
        return {f"[{key!r}]": member for key, member in value.items()}
    if isinstance(value, list | tuple | set):
        return {f"[{position}]": member for position, member in enumerate(value)}
    return {f".{name}": member for name, member in getattr(value, "__dict__", {}).items()}
