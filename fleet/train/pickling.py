"""Pickling users' code, and naming what is in the way when that fails."""

import contextlib
import functools
import inspect
from collections.abc import Mapping
from typing import Any

from fleet.model import limits
from fleet.model.errors import SpecError


class PicklingError(SpecError, TypeError):
    """Something that must travel to the ranks cannot."""


def dumps(**parts: object) -> bytes:
    """The values, as one pickled tuple. The names are for error messages."""
    import cloudpickle

    try:
        data: bytes = cloudpickle.dumps(tuple(parts.values()))
    except Exception as error:
        trail, culprit = _search(parts, set())
        raise PicklingError(
            f"cannot send {' -> '.join(trail) or 'the job'} to the ranks: a {type(culprit).__name__} cannot be "
            f"pickled ({error}). Create it inside the training function instead."
        ) from None
    if len(data) > limits.FUNCTION_BYTES:
        raise SpecError(
            f"the training function and what it captures come to {limits.size(len(data))}, over the limit of "
            f"{limits.size(limits.FUNCTION_BYTES)}; load large data inside the function"
        )
    return data


def _search(members: Mapping[str, object], seen: set[int]) -> tuple[list[str], object]:
    """The names that lead to the innermost thing that cannot be pickled, and that thing."""
    import cloudpickle

    for name, value in members.items():
        if id(value) not in seen and len(seen) < 10_000:
            seen.add(id(value))
            try:
                cloudpickle.dumps(value)
            except Exception:
                trail, culprit = _search(_members(value), seen)
                return [name, *trail], culprit if trail else value
    return [], None


def _members(value: Any) -> Mapping[str, object]:
    if inspect.isfunction(value):
        found = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                found[name] = cell.cell_contents
        named = {f"variable {name!r}": member for name, member in found.items()}
        return {**named, "its default arguments": value.__defaults__}
    if inspect.ismethod(value):
        return {"self": value.__self__, value.__name__: value.__func__}
    if isinstance(value, functools.partial):
        return {"its function": value.func, "its arguments": value.args, "its keywords": value.keywords}
    if isinstance(value, Mapping):
        return {f"[{key!r}]": member for key, member in value.items()}
    if isinstance(value, list | tuple | set):
        return {f"[{position}]": member for position, member in enumerate(value)}
    return {f".{name}": member for name, member in getattr(value, "__dict__", {}).items()}


def _names(code: Any) -> list[str]:
    nested = [name for constant in code.co_consts if inspect.iscode(constant) for name in _names(constant)]
    return [*code.co_names, *nested]
