"""An experiment's hyperparameters, as the `space` of a job file."""

import math
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, ValidationError, model_validator

from fleet.launch.documents import Keys
from fleet.model.errors import FieldError
from fleet.model.fields import Model, Whole, dotted, explained

Finite = Annotated[float, Field(allow_inf_nan=False)]


class _Const(Model):
    val: JsonValue


class _Categorical(Model):
    vals: Annotated[list[JsonValue], Field(min_length=1)]


class _Double(Model):
    minval: Finite
    maxval: Finite
    count: Annotated[Whole, Field(ge=1, le=100_000)] | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.minval > self.maxval:
            raise ValueError("minval is above maxval")
        return self

    def points(self, count: int) -> list[Any]:
        """Evenly spaced values that include both ends. A single value is the midpoint."""
        shares = [0.5] if count == 1 else [at / (count - 1) for at in range(count)]
        return list(dict.fromkeys(self._value(self.minval * (1 - share) + self.maxval * share) for share in shares))

    def domain(self) -> dict[str, Any]:
        return {"uniform": [self.minval, self.maxval]}

    def _value(self, point: float) -> float:
        return float(f"{point:.15g}")


class _Int(_Double):
    minval: Whole
    maxval: Whole

    def domain(self) -> dict[str, Any]:
        return {"randint": [self.minval, self.maxval + 1]}

    def _value(self, point: float) -> float:
        return math.floor(point + 0.5)


class _Log(_Double):
    base: Annotated[Finite, Field(gt=0)] = 10

    @model_validator(mode="after")
    def _fits_a_float(self) -> Self:
        if max(abs(self.minval), abs(self.maxval)) * abs(math.log10(self.base)) > 300:
            raise ValueError("minval and maxval are exponents, and base to their power is out of range")
        return self

    def domain(self) -> dict[str, Any]:
        return {"loguniform": sorted([self._value(self.minval), self._value(self.maxval)])}

    def _value(self, point: float) -> float:
        return super()._value(self.base**point)


_TYPES: dict[str, type[Model]] = {
    "const": _Const, "categorical": _Categorical, "int": _Int, "double": _Double, "log": _Log
}  # fmt: skip
_RANGE_KEYS = {"val", "vals", "minval", "maxval"}


def space(group: dict[str, Any], keys: Keys, *, grid: bool, notes: list[tuple[Keys, str]]) -> dict[str, Any]:
    return {name: _entry(node, (*keys, name), grid, notes) for name, node in group.items()}


def _entry(node: Any, keys: Keys, grid: bool, notes: list[tuple[Keys, str]]) -> Any:
    if not isinstance(node, dict):
        return _constant(node)
    kind = _TYPES.get(node["type"]) if isinstance(node.get("type"), str) else None
    if kind is None and not ("type" in node and node.keys() & _RANGE_KEYS) and not node.keys() >= {"minval", "maxval"}:
        return space(node, keys, grid=grid, notes=notes)
    if kind is None:
        problem = f"{dotted(keys)}: its type should be one of {', '.join(_TYPES)} (got {node.get('type')!r})"
        raise FieldError([((*keys, "type"), problem)])
    try:
        given = kind.model_validate({name: value for name, value in node.items() if name != "type"})
    except ValidationError as error:
        raise explained(error, kind.model_fields, keys) from None
    if isinstance(given, _Const):
        return _constant(given.val)
    if isinstance(given, _Categorical):
        return {"grid_search" if grid else "choice": list(map(_constant, given.vals))}
    assert isinstance(given, _Double)
    if isinstance(given, _Log) and 0 < given.minval < given.maxval < 1:
        span = " to ".join(f"{bound:g}" for bound in given.domain()["loguniform"])
        notes.append((keys, f"{dotted(keys)} runs from {span}, since a log's minval and maxval are exponents"))
    if len(ends := given.points(2)) == 1:
        return ends[0]
    if not grid:
        return given.domain()
    if given.count is None:
        raise FieldError([(keys, f"{dotted(keys)} needs a count in a grid search")])
    return {"grid_search": given.points(given.count)}


def _constant(value: Any) -> Any:
    return {"const": value} if isinstance(value, dict | list) else value
