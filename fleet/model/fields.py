"""The kinds of value that specs and job files are made of, and what to say when one is wrong."""

import contextlib
import difflib
import math
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fleet.model.errors import FieldError, SpecError

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_SPAN = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(ms|min|[smhd])\s*")


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _no_nul(value: str) -> str:
    if "\0" in value:
        raise ValueError("cannot hold a NUL character")
    return value


def _as_seconds(value: object) -> object:
    if not (isinstance(value, str) and (value.rstrip()[-1:].isalpha() or ":" in value)):
        return _not_boolean(value)
    if _SPAN.sub("", value):
        raise ValueError("should be a number of seconds, or a time such as 90s, 5m or 1h30m")
    return sum(float(number) * _UNITS[unit] for number, unit in _SPAN.findall(value))


def seconds(name: str, given: str) -> float:
    """Parse a duration such as 90, 5m or 1h30m. It cannot be negative."""
    try:
        value = float(str(_as_seconds(given)))
    except ValueError:
        value = -1
    if not 0 <= value <= 1e15:
        raise SpecError(f"{name} takes a number of seconds, or a time such as 90s, 5m or 1h30m (got {given!r})")
    return value


def age_seconds(name: str, age: str) -> float:
    """Parse a duration that must have its unit. A bare 30 would be seconds, where days were meant."""
    with contextlib.suppress(SpecError):
        if age.strip()[-1:].isalpha():
            return seconds(name, age)
    raise SpecError(f"{name} takes a time with its unit, such as 30d, 12h or 90s (got {age!r})")


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Amount = Annotated[float, BeforeValidator(_not_boolean), Field(ge=0, le=1e15, allow_inf_nan=False)]
Seconds = Annotated[float, BeforeValidator(_as_seconds), Field(gt=0, le=1e15, allow_inf_nan=False)]
Text = Annotated[str, AfterValidator(_no_nul)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


def explained(error: ValidationError, keys: Collection[str], above: tuple[Any, ...] = ()) -> FieldError:
    """Reword pydantic's error for a user. `keys` are the model's fields, and `above` is the path to the model."""
    return FieldError([((*above, *p["loc"]), _explain(p, keys, above)) for p in error.errors()[:5]])


def unknown_key(path: tuple[Any, ...], keys: Collection[str]) -> str:
    nearest = difflib.get_close_matches(str(path[-1]), keys, n=1)
    nearest = nearest or sorted(key for key in keys if key.startswith(f"{path[-1]}_"))
    return f"unknown key {dotted(path)!r}" + (f" (did you mean {nearest[0]!r}?)" if nearest else "")


def dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))[:80]


def _explain(problem: Mapping[str, Any], keys: Collection[str], above: tuple[Any, ...]) -> str:
    path = (*above, *problem["loc"])
    if problem["type"] == "extra_forbidden":
        return unknown_key(path, keys)
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    given = problem["input"]
    if problem["type"] in ("too_short", "string_too_short"):
        message = "cannot be empty"
    elif problem["type"] == "string_pattern_mismatch":
        message = "should be a name, as it is written in code"
        if path[-1] in ("pool", "project"):
            message = "should be up to 100 letters, digits, dots, dashes and underscores"
    elif isinstance(given, float) and not math.isfinite(given):
        message = "should be a finite number"
    # What was given for these may be a secret that has been pasted where its name belongs.
    hidden = isinstance(given, Mapping) or path[:1] in (("secrets",), ("pip",))
    shown = "" if hidden else f" (got {repr(given)[:60]})"
    return f"{dotted(path)}: {message}{shown}" if path else message
