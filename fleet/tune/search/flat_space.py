"""A space as the flat, named numbers that optimisers' libraries work with. A choice's number is an index."""

import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

from fleet.model.errors import SpecError
from fleet.tune.search.dimension import is_dimension, is_grid
from fleet.tune.search.sample import Categorical, Float, Integer
from fleet.tune.search.space import preset
from fleet.tune.search.text import short
from fleet.tune.search.tree import Path, at, find, name, put

Values = dict[str, Any]
Searchable = Categorical | Float | Integer


def parameters(searcher: str, node: Any, start: Path = ()) -> Iterator[tuple[Path, Searchable]]:
    """The domains that every config of this node has. Raises for what no such library can search."""
    for path, domain in find(node, is_dimension, start):
        if is_grid(domain):
            raise SpecError(f"{searcher} cannot search {name(path)!r}, which is a grid_search; use choice")
        if not isinstance(domain, Searchable):
            what = short(domain, exact=True)
            raise SpecError(f"{searcher} cannot search {name(path)!r}, which is {what}; work it out in the trainable")
        yield path, domain


def is_conditional(domain: Searchable) -> bool:
    if not isinstance(domain, Categorical) or isinstance(domain.categories, range):
        return False
    return any(find(list(domain.categories), is_dimension))


def bounds(domain: Float | Integer) -> tuple[float, float]:
    """The interval in which `value_at` is uniform. Each whole number gets a share of it."""
    low, high = (domain.lower, domain.upper) if isinstance(domain, Float) else (domain.values[0], domain.values[-1])
    if isinstance(domain, Integer):
        low, high = max(low - domain.q / 2, low / 2) if domain.log else low - domain.q / 2, high + domain.q / 2
    return (math.log(low), math.log(high)) if domain.log else (low, high)


def share_of(domain: Float | Integer, value: float) -> float:
    """Where the value lies in its domain, from 0 to 1."""
    low, high = bounds(domain)
    return min(1.0, max(0.0, ((math.log(value) if domain.log else value) - low) / (high - low)))


def value_at(domain: Float | Integer, share: float) -> float:
    low, high = bounds(domain)
    value = low + float(share) * (high - low)
    return domain.nearest(math.exp(value) if domain.log else value)


def fill(node: Any, given: Values, rng: random.Random, start: Path = ()) -> tuple[Any, Values]:
    """The node with values in place of its domains, and the values that were used. Any that is missing is drawn."""
    changes, used = {}, {}
    for below, domain in find(node, is_dimension):
        label = name(path := start + below)
        if isinstance(domain, Categorical):
            index = used[label] = int(given[label]) if label in given else rng.randrange(len(domain))
            changes[below], inner = fill(domain[index], given, rng, (*path, index))
            used |= inner
        else:
            changes[below] = used[label] = domain.nearest(given[label]) if label in given else domain.draw(rng)
    return put(node, changes), used


def values_of(space: Mapping[str, Any], point: Mapping[str, Any]) -> Values:
    """A config, whole or in part, as flat values."""
    given, values = preset(space, point), Values()
    for path, domain in find(dict(space), is_dimension):
        if above := next((path[:end] for end in range(len(path), 0, -1) if path[:end] in given), None):
            value = at(given[above], path[len(above) :])
            if (found := _match(domain, value, path)) is None:
                raise SpecError(
                    f"a point sets {name(path)!r} to {short(value, exact=True)}, which is not in {domain!r}"
                )
            values |= found
    return values


def _match(node: Any, value: Any, path: Path) -> Values | None:
    """The flat values with which the node would be this value, if there are any."""
    if isinstance(node, Float | Integer):
        return {name(path): node.nearest(value)} if node.is_valid(value) else None
    if isinstance(node, Categorical):
        if (index := node.position(value)) is not None:
            return {name(path): index}
        for index, category in enumerate(node.categories if is_conditional(node) else ()):
            if (inner := _match(category, value, (*path, index))) is not None:
                return {name(path): index, **inner}
        return None
    found, changes = Values(), {}
    for below, domain in find(node, is_dimension):
        try:
            changes[below] = at(value, below)
        except (LookupError, TypeError):
            return None
        if (inner := _match(domain, changes[below], path + below)) is None:
            return None
        found |= inner
    return found if Categorical([put(node, changes)]).is_valid(value) else None
