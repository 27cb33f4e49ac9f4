"""What a trial reserves: a head bundle that it runs in, and any others for its helpers."""

import json
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from fractions import Fraction
from types import MappingProxyType
from typing import Any, Self

from fleet.model.errors import SpecError
from fleet.model.resources import BUILT_IN, CPU, GPU, UNIT

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
_SPELLINGS = {name.lower(): name for name in BUILT_IN}
_CUSTOM = ("custom_resources", "extra_custom_resources")


class PlacementGroupFactory:
    """Bundles that are reserved together, each on one node. An empty first bundle is a head that reserves nothing."""

    def __init__(self, bundles: Sequence[Mapping[str, float]], strategy: str = "PACK") -> None:
        if not isinstance(bundles, list | tuple) or not all(isinstance(bundle, Mapping) for bundle in bundles):
            raise SpecError(f"bundles must be a list of dicts, such as [{{'CPU': 2}}], not {bundles!r}")
        if strategy not in _STRATEGIES:
            raise SpecError(f"strategy must be one of {', '.join(_STRATEGIES)}, not {strategy!r}")
        self._bundles = [_bundle(bundle) for bundle in bundles]
        self._strategy = strategy
        if not any(self._bundles):
            raise SpecError("a trial must reserve something; ask for at least a fraction of a CPU")
        if not all(self._bundles[1:]):
            raise SpecError(f"only the first bundle may be empty; remove the other empty ones from {bundles!r}")

    @property
    def bundles(self) -> list[dict[str, float]]:
        """The bundles that reserve something, so without an empty head."""
        return [dict(bundle) for bundle in self._bundles if bundle]

    @property
    def head_bundle_is_empty(self) -> bool:
        return not self._bundles[0]

    @property
    def head_cpus(self) -> float:
        return self._bundles[0].get(CPU, 0.0)

    @property
    def required_resources(self) -> dict[str, float]:
        names = dict.fromkeys(name for bundle in self._bundles for name in bundle)
        return {name: float(_sum(*(bundle.get(name, 0) for bundle in self._bundles))) for name in names}

    @property
    def strategy(self) -> str:
        return self._strategy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroupFactory) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._strategy, *(frozenset(bundle.items()) for bundle in self._bundles)))

    def __repr__(self) -> str:
        return f"PlacementGroupFactory({self._bundles!r}, strategy={self._strategy!r})"


@dataclass(frozen=True, eq=False, repr=False)
class Resources:
    """What a trial uses itself, and the `extra` that it holds for helpers.

    Amounts are kept to ten-thousandths, as the fleet counts them, so arithmetic is exact. A difference may be negative.
    """

    cpu: float = 0
    gpu: float = 0
    memory: float = 0
    extra_cpu: float = 0
    extra_gpu: float = 0
    extra_memory: float = 0
    custom_resources: Any = None
    extra_custom_resources: Any = None

    def __post_init__(self) -> None:
        for name in _AMOUNTS:
            object.__setattr__(self, name, _sum(_number(name, getattr(self, name))))
        given = {name: _mapping(name, getattr(self, name)) for name in _CUSTOM}
        keys = dict.fromkeys(key for amounts in given.values() for key in amounts)
        for key in keys:
            if _name(key) in BUILT_IN:
                raise SpecError(f"{key!r} is not a custom resource; CPUs, GPUs and memory have their own arguments")
        for name, amounts in given.items():
            exact = {key: _sum(_number(key, amounts.get(key, 0))) for key in keys}
            object.__setattr__(self, name, MappingProxyType(exact))

    def cpu_total(self) -> float:
        return _sum(self.cpu, self.extra_cpu)

    def gpu_total(self) -> float:
        return _sum(self.gpu, self.extra_gpu)

    def memory_total(self) -> float:
        return _sum(self.memory, self.extra_memory)

    def get(self, key: str) -> float:
        """The trial's own amount of a custom resource."""
        return _sum(self.custom_resources.get(key, 0))

    def get_res_total(self, key: str) -> float:
        return _sum(self.get(key), self.extra_custom_resources.get(key, 0))

    def is_nonnegative(self) -> bool:
        return all(amount > 0 for _, amount in self._nonzero())

    def subtract(self, to_remove: "Resources") -> Self:
        """A name that only one side has counts as 0 on the other."""
        return self._plus(to_remove, -1)

    def to_json(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`."""
        return {name: getattr(self, name) for name in _AMOUNTS} | {name: dict(getattr(self, name)) for name in _CUSTOM}

    @classmethod
    def from_json(cls, data: Mapping[str, Any] | str | bytes) -> Self:
        """From `to_json`'s data, or from its JSON text."""
        given = _mapping("resources", json.loads(data) if isinstance(data, str | bytes) else data)
        if unknown := [key for key in given if key not in _AMOUNTS + _CUSTOM]:
            raise SpecError(f"Resources has no {unknown[0]!r}; put a custom resource under 'custom_resources'")
        return cls(**given)

    def _plus(self, other: "Resources", sign: int) -> Self:
        total: dict[str, Any] = {name: _sum(getattr(self, name), sign * getattr(other, name)) for name in _AMOUNTS}
        for name in _CUSTOM:
            left, right = getattr(self, name), getattr(other, name)
            total[name] = {key: _sum(left.get(key, 0), sign * right.get(key, 0)) for key in {**left, **right}}
        return type(self)(**total)

    def _nonzero(self) -> frozenset[tuple[object, float]]:
        amounts: dict[object, float] = {name: getattr(self, name) for name in _AMOUNTS}
        amounts |= {(name, key): amount for name in _CUSTOM for key, amount in getattr(self, name).items()}
        return frozenset((key, amount) for key, amount in amounts.items() if amount)

    def __add__(self, other: "Resources") -> Self:
        return self._plus(other, 1) if isinstance(other, Resources) else NotImplemented

    def __sub__(self, other: "Resources") -> Self:
        return self._plus(other, -1) if isinstance(other, Resources) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Resources) and self._nonzero() == other._nonzero()

    def __hash__(self) -> int:
        return hash(self._nonzero())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self.to_json().values())

    def __repr__(self) -> str:
        return f"Resources({', '.join(f'{name}={value!r}' for name, value in self.to_json().items() if value)})"


_AMOUNTS = tuple(field.name for field in fields(Resources) if field.name not in _CUSTOM)


def as_factory(value: object) -> PlacementGroupFactory:
    """A dict such as `{"cpu": 2, "licence": 1}` is one bundle, and an empty one is one CPU. Any extra is a second."""
    if isinstance(value, PlacementGroupFactory):
        return value
    if isinstance(value, Resources):
        return _from_dict(value.to_json())
    if isinstance(value, Mapping):
        return _from_dict(value or {CPU: 1})
    raise SpecError(
        f"resources must be a dict such as {{'cpu': 2, 'gpu': 1}} or a PlacementGroupFactory, not {value!r}"
    )


def _from_dict(given: Mapping[str, Any]) -> PlacementGroupFactory:
    head: dict[str, float] = {}
    extra: dict[str, float] = {}
    for key, value in given.items():
        bundle, name = (
            (extra, key.removeprefix("extra_")) if key in _AMOUNTS + _CUSTOM and "extra_" in key else (head, key)
        )
        for each, amount in _mapping(key, value).items() if key in _CUSTOM else [(name, value)]:
            if each in bundle:
                raise SpecError(f"the resource {each!r} is given twice; keep one")
            bundle[each] = amount
    return PlacementGroupFactory([head, extra] if _bundle(extra) else [head])


def _bundle(given: Mapping[str, Any]) -> dict[str, float]:
    bundle: dict[str, float] = {}
    for key, value in given.items():
        name, amount = _name(key), float(_number(key, value))
        if name in bundle:
            raise SpecError(f"the resource {name!r} is given twice; keep one")
        if amount < 0:
            raise SpecError(f"the amount of {key!r} must be at least 0, not {value!r}")
        if name == GPU and amount > 1 and not amount.is_integer():
            raise SpecError(f"a bundle cannot have {value!r} GPUs; ask for a whole number, or a fraction of one")
        bundle[name] = amount
    return {name: amount for name, amount in bundle.items() if amount}


def _name(key: object) -> str:
    if not isinstance(key, str) or not key:
        raise SpecError(f"a resource's name must be text, such as 'CPU', not {key!r}")
    return _SPELLINGS.get(key.lower(), key)


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise SpecError(f"the amount of {name!r} must be a finite number, not {value!r}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _mapping(name: str, value: Any) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise SpecError(f"{name} must be a dict of names and amounts, not {value!r}")
    return value or {}


def _sum(*amounts: float) -> float:
    """Each amount is rounded as `model.resources.to_units` does it, but keeps its sign and every byte of memory."""
    units = sum(
        max(1, math.floor(Fraction(repr(abs(amount))) * UNIT + Fraction(1, 10**6))) * (1 if amount > 0 else -1)
        for amount in amounts
        if amount
    )
    return units // UNIT if units % UNIT == 0 else units / UNIT
