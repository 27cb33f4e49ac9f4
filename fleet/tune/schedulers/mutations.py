"""How population based training varies a config."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from fleet.model.errors import SpecError
from fleet.tune.search.sample import Categorical, Domain
from fleet.tune.search.seeds import seeded_globals
from fleet.tune.search.space import Path, replaced

_ABSENT = object()


def by_path(mutations: Mapping[str, Any], above: Path = ()) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    for key, rule in mutations.items():
        if isinstance(rule, Mapping) and "grid_search" not in rule:
            found |= by_path(rule, (*above, key))
        elif isinstance(rule, Categorical):
            found[*above, key] = rule.categories
        elif (
            (isinstance(rule, list | tuple) and rule)
            or callable(rule)
            or (isinstance(rule, Domain) and not rule.is_function())
        ):
            found[*above, key] = rule
        else:
            raise SpecError(
                f"hyperparam_mutations[{key!r}] should be a list of values, a domain such as tune.uniform(0, 1), a "
                f"function of no arguments, or a dict of those (got {rule!r})"
            )
    return found


def drawn_if_absent(config: Mapping[str, Any], mutations: Mapping[Path, Any], rng: random.Random) -> dict[Path, Any]:
    return {path: _draw(rule, rng) for path, rule in mutations.items() if _get(config, path) is _ABSENT}


def varied(
    config: Mapping[str, Any],
    mutations: Mapping[Path, Any],
    resample: float,
    factors: Sequence[float],
    rng: random.Random,
) -> dict[str, Any]:
    """Each value is drawn anew or nudged: to a neighbour in its list, or by one of the factors."""
    changes = {}
    for path, rule in mutations.items():
        value, listed = _get(config, path), isinstance(rule, Sequence)
        nudgeable = value in rule if listed else isinstance(value, int | float) and not isinstance(value, bool)
        if rng.random() < resample or not nudgeable:
            changes[path] = _draw(rule, rng)
        elif listed:
            changes[path] = rule[max(0, min(len(rule) - 1, rule.index(value) + rng.choice((-1, 1))))]
        else:
            nudged = value * rng.choice(factors)
            changes[path] = round(nudged) if isinstance(value, int) else nudged
    return replaced(config, changes)


def _draw(rule: Any, rng: random.Random) -> Any:
    if isinstance(rule, Domain):
        return rule.sample(random_state=rng)
    if isinstance(rule, Sequence):
        return rng.choice(rule)
    with seeded_globals(rng):
        return rule()


def _get(config: Any, path: Path) -> Any:
    for key in path:
        if not isinstance(config, Mapping) or key not in config:
            return _ABSENT
        config = config[key]
    return config
