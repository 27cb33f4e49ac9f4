"""Short text for a parameter's value that is the same in every process."""

import enum
import functools
import itertools
import numbers
import os
from typing import Any

_SHOWN = 8
_LONGEST = 40


def short(value: Any, exact: bool = False, depth: int = 3) -> str:
    """`exact` quotes strings and keeps every digit, as a repr would."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str):
        return repr(value) if exact else value
    if value is None or isinstance(value, numbers.Integral):
        return str(value)
    if isinstance(value, numbers.Real):
        return repr(float(value)) if exact else format(float(value), ".5g")
    if isinstance(value, dict | list | tuple | set | frozenset):
        return _container(value, exact, depth)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, functools.partial):
        return short(value.func)
    if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
        return name.strip("<>")
    text = repr(value)
    fits = exact or len(text) <= _LONGEST
    return text if fits and "0x" not in text and text.isprintable() else type(value).__name__


def _container(value: Any, exact: bool, depth: int) -> str:
    left, right = "[]" if isinstance(value, list) else "()" if isinstance(value, tuple) else "{}"
    shown = _SHOWN if depth else 0
    if isinstance(value, dict):
        pairs = itertools.islice(value.items(), shown)
        parts = [f"{short(key, exact, 0)}: {short(item, exact, depth - 1)}" for key, item in pairs]
    elif isinstance(value, list | tuple):
        parts = [short(item, exact, depth - 1) for item in value[:shown]]
    else:
        parts = sorted(short(item, exact, 0) for item in value)[:shown]
    if len(value) > shown:
        parts.append("...")
    return left + (", " if exact else ",").join(parts) + right
