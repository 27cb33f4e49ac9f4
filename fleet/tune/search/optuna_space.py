"""Our spaces in Optuna's terms. Imported only once Optuna is known to be installed."""

from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from fleet.model.errors import SpecError
from fleet.model.metrics import flatten
from fleet.tune.checks import number_setting
from fleet.tune.search.dimension import is_dimension, is_grid
from fleet.tune.search.sample import Categorical, Float, Integer
from fleet.tune.search.space import preset
from fleet.tune.search.text import short
from fleet.tune.search.tree import Path, children, find, name, put


def distributions(space: Any, start: Path = ()) -> dict[str, BaseDistribution]:
    """Return the distributions of the parameters that every trial has. Raise for what Optuna cannot search."""
    found = {}
    for path, domain in find(space, _varies, start):
        if name(path) in found:
            raise SpecError(f"two parameters are both {name(path)!r} to Optuna; rename one")
        found[name(path)] = _distribution(path, domain)
        if isinstance(domain, Categorical):
            for category in domain.categories:
                distributions(category, path)
    return found


def suggest(trial: Any, node: Any, start: Path = ()) -> Any:
    """`node` with Optuna's values in place of its domains."""
    changes = {}
    for below, domain in find(node, _varies):
        path = start + below
        value = _ask(trial, name(path), _distribution(path, domain))
        if isinstance(domain, Categorical) and not _is_plain(domain):
            # The domains inside each category are parameters of their own, even where their keys are the same.
            value = suggest(trial, domain[value], (*path, value))
        elif isinstance(domain, Float | Integer):
            value = domain.nearest(value)
        changes[below] = value
    return put(node, changes)


def parameters(space: Any, point: Mapping[str, Any]) -> dict[str, Any]:
    """A config, whole or in part, as Optuna's parameters."""
    if callable(space):
        return flatten(point)
    domains = dict(find(space, _varies))
    # A space with flat "a/b" keys suggests nested configs, so its points may be nested too.
    flat = flatten(point)
    given = preset(space, flat if flat.keys() <= space.keys() else point)
    for path, value in list(given.items()):
        if isinstance(value, list | tuple) and path not in domains:
            given.update(_items(value, path))
    return {name(path): _parameter(path, domain, given[path]) for path, domain in domains.items() if path in given}


def _items(node: Any, path: Path) -> dict[Path, Any]:
    found = {path: node}
    for key, child in children(node):
        found.update(_items(child, (*path, key)))
    return found


def _parameter(path: Path, domain: Any, value: Any) -> Any:
    if isinstance(domain, Categorical):
        if (index := domain.position(value)) is not None:
            return domain[index] if _is_plain(domain) else index
    elif isinstance(domain, CategoricalDistribution):
        if value in domain.choices:
            return value
    elif isinstance(domain, Float | Integer):
        if domain.is_valid(value):
            return domain.nearest(domain.cast(value))
    elif (number := number_setting(value)) is not None and domain.low <= number <= domain.high:
        return value
    raise SpecError(f"a point sets {name(path)!r} to {short(value, exact=True)}, which is not in {domain!r}")


def _varies(node: Any) -> bool:
    return is_dimension(node) or isinstance(node, BaseDistribution)


def _is_plain(domain: Categorical) -> bool:
    """Whether Optuna can hold the categories themselves and tell them apart. If not, it chooses an index."""
    kinds = (type(None), bool, int, float, str)
    return all(type(each) in kinds for each in domain.categories) and len(set(domain.categories)) == len(domain)


def _distribution(path: Path, domain: Any) -> BaseDistribution:
    if isinstance(domain, FloatDistribution | IntDistribution | CategoricalDistribution):
        return domain
    if isinstance(domain, Categorical):
        return CategoricalDistribution(domain.categories if _is_plain(domain) else range(len(domain)))
    # Optuna has no steps on a log scale, so those values are rounded afterwards.
    if isinstance(domain, Integer):
        return IntDistribution(domain.values[0], domain.values[-1], domain.log, 1 if domain.log else domain.q)
    if isinstance(domain, Float) and domain.sd is None:
        return FloatDistribution(domain.lower, domain.upper, domain.log, None if domain.log else domain.q)
    if is_grid(domain):
        what, instead = "a grid_search", "use choice"
    elif isinstance(domain, Float):
        what, instead = repr(domain), "use uniform or loguniform, which have bounds"
    else:
        what, instead = short(domain, exact=True), "work it out in the trainable, or give OptunaSearch a space function"
    raise SpecError(f"OptunaSearch cannot search {name(path)!r}, which is {what}; {instead}")


def _ask(trial: Any, key: str, of: Any) -> Any:
    if isinstance(of, CategoricalDistribution):
        return trial.suggest_categorical(key, of.choices)
    ask = trial.suggest_int if isinstance(of, IntDistribution) else trial.suggest_float
    return ask(key, of.low, of.high, step=of.step, log=of.log)
