"""Building a sweep's components from a job file: domains, searchers, schedulers, stoppers and callbacks."""

import contextlib
import difflib
import inspect
import itertools
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fleet.launch.documents import Keys, Unquoted, typed
from fleet.model.errors import FieldError
from fleet.model.fields import dotted, unknown_key
from fleet.tune.search import sample

DOMAINS: dict[str, Callable[..., Any]] = {
    name: getattr(sample, name)
    for kind in ("uniform", "loguniform", "randint", "lograndint", "randn")
    for name in (kind, f"q{kind}")
}
LISTED = {"choice": sample.choice, "grid_search": sample.grid_search}
_OTHER_NAMES = {"grid": "grid_search", "values": "choice", "choices": "choice", "categorical": "choice"}

BUILT_IN = {
    "searcher": {
        "random": "fleet.tune.search:BasicVariantGenerator",
        "grid": "fleet.tune.search:BasicVariantGenerator",
        "optuna": "fleet.tune.search.optuna:OptunaSearch",
        "repeater": "fleet.tune.search:Repeater",
        "limiter": "fleet.tune.search:ConcurrencyLimiter",
    },
    "scheduler": {
        "fifo": "fleet.tune.schedulers:FIFOScheduler",
        "asha": "fleet.tune.schedulers:ASHAScheduler",
        "hyperband": "fleet.tune.schedulers:HyperBandScheduler",
        "median": "fleet.tune.schedulers:MedianStoppingRule",
        "pbt": "fleet.tune.schedulers:PopulationBasedTraining",
    },
    "stopper": {
        "trial_plateau": "fleet.tune.stopper:TrialPlateauStopper",
        "sweep_plateau": "fleet.tune.stopper:ExperimentPlateauStopper",
    },
    "callback": {},
}


def space(node: Any, keys: Keys) -> Any:
    """Turn entries such as `{loguniform: [1e-4, 1e-1]}` into domains. `{const: X}` and all else are constants."""
    if isinstance(node, list):
        return [space(item, (*keys, position)) for position, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    name, given = next(iter(node.items())) if len(node) == 1 else (None, None)
    if name == "const":
        return given
    if name in LISTED:
        values = space(given, (*keys, name))
        with _errors_at(keys):
            return LISTED[name](values)
    if name in DOMAINS:
        return _call(DOMAINS[name], given, (*keys, name))
    for key, item in node.items():
        if isinstance(item, list) and (problem := _misspelt_domain((*keys, key), alone=len(node) == 1)):
            raise FieldError([((*keys, key), problem)])
    return {key: space(item, (*keys, key)) for key, item in node.items()}


def build(role: str, node: Any, keys: Keys) -> Any:
    """Build from a type or `{type: ..., ARGUMENT: ...}`. A type is a built-in name or a user's `module:Class`."""
    arguments = dict(node) if isinstance(node, Mapping) else {"type": node}
    name, ours = arguments.pop("type", None), BUILT_IN[role]
    name = name.lower() if isinstance(name, str) and ":" not in name else name
    if not (isinstance(name, str) and (name in ours or ":" in name)):
        kinds = ", ".join([*ours, "module:Class"])
        raise FieldError([((*keys, "type"), f"{dotted(keys)}: its type should be one of {kinds} (got {name!r})")])
    with _errors_at((*keys, "type"), ImportError, AttributeError):
        kind = pkgutil.resolve_name(ours.get(name, name))
    if "searcher" in arguments:
        arguments["searcher"] = build("searcher", arguments["searcher"], (*keys, "searcher"))
    if "hyperparam_mutations" in arguments:
        arguments["hyperparam_mutations"] = space(arguments["hyperparam_mutations"], (*keys, "hyperparam_mutations"))
    return _call(kind, arguments, keys)


def _call(function: Callable[..., Any], given: Any, keys: Keys) -> Any:
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if isinstance(given, Mapping) and not takes_any and (unknown := given.keys() - parameters.keys()):
        at = (*keys, min(unknown, key=str))
        raise FieldError([(at, unknown_key(at, parameters))])
    with _errors_at(keys, ImportError):
        if isinstance(given, Mapping):
            return function(**{name: _unquoted(value, parameters.get(name)) for name, value in given.items()})
        values = given if isinstance(given, list) else [given]
        return function(*map(_unquoted, values, itertools.chain(parameters.values(), itertools.repeat(None))))


def _unquoted(value: Any, parameter: inspect.Parameter | None) -> Any:
    """Convert a quoted number or boolean, if the parameter takes such a value and does not take text."""
    if not (parameter and isinstance(value, str)):
        return value
    annotation = parameter.annotation
    described = type(parameter.default) if annotation is parameter.empty else annotation
    kinds = set(re.findall(r"\w+", str(described)))
    return typed(Unquoted(value.strip())) if kinds & {"int", "float", "bool"} and "str" not in kinds else value


def _misspelt_domain(keys: Keys, *, alone: bool) -> str | None:
    """A domain that is written wrongly would otherwise reach every trial as a constant."""
    name, known = str(keys[-1]), [*DOMAINS, *LISTED]
    if name in known:
        return f"{dotted(keys)} should be the only key there, with all of its arguments in its list"
    meant = _OTHER_NAMES.get(name) or next(iter(difflib.get_close_matches(name, known, 1, 0.85)), None)
    return f"unknown key {dotted(keys)!r} (did you mean {meant!r}?)" if meant and alone else None


@contextlib.contextmanager
def _errors_at(keys: Keys, *others: type[Exception]) -> Iterator[None]:
    caught: tuple[type[Exception], ...] = (ValueError, TypeError, *others)
    try:
        yield
    except caught as error:
        raise FieldError([(keys, f"{dotted(keys)}: {error}")]) from None
