"""Spaces and the configs made from them. A space nests dicts, lists and tuples; its domains and grids vary."""

import collections
import copy
import numbers
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

from fleet.model.errors import SpecError
from fleet.model.metrics import flatten
from fleet.system.terminal import cut
from fleet.tune.search.dimension import GRID, is_dimension, is_grid
from fleet.tune.search.sample import Categorical, options
from fleet.tune.search.text import short
from fleet.tune.search.tree import Path as Path
from fleet.tune.search.tree import at, children, find, name, put

_LONGEST_TAG = 120
_LONGEST_VALUE = 40
_ABSENT = object()


def dimensions(space: Mapping[Any, Any]) -> dict[Path, Any]:
    """Each domain and grid, by path. Those inside another's values are not listed: not every trial has them."""
    return dict(find(dict(space), is_dimension))


def constants(space: Mapping[Any, Any]) -> dict[Path, Any]:
    """Every other leaf, by path. An empty dict is a leaf, and so is a list or tuple that holds no dimension."""

    def walk(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        if _is_branch(node):
            for key, child in children(node):
                yield from walk(child, (*path, key))
        elif path and not is_dimension(node):
            yield path, node

    return dict(walk(dict(space), ()))


def described(space: Mapping[Any, Any]) -> list[tuple[str, str]]:
    """Each parameter's name, and its domain, grid or constant as it would be written. Those that vary are first."""
    return [
        (name(path), f"grid_search({short(node[GRID], exact=True)})" if is_grid(node) else short(node, exact=True))
        for path, node in {**dimensions(space), **constants(space)}.items()
    ]


def check(space: object) -> None:
    if not isinstance(space, Mapping):
        raise SpecError(f"param_space must be a dict of parameters, not {short(space, exact=True)}")
    try:
        _check(dict(space), (), drawn=False)
    except RecursionError:
        raise SpecError("param_space contains itself; pass such an object with tune.with_parameters") from None
    if is_grid(space) and not all(isinstance(value, dict) for value in space[GRID]):
        raise SpecError("param_space is a grid_search with no name; write {'name': grid_search(...)}")


def complete(space: Mapping[Any, Any], suggestion: Mapping[Any, Any]) -> dict[str, Any]:
    """A trial's config: the space's constants with a suggestion, nested or keyed "a/b", laid over them."""
    if not isinstance(suggestion, Mapping):
        raise SpecError(f"a searcher must suggest a dict, None or Searcher.FINISHED, not {short(suggestion, True)}")
    config = replaced(space, placed(space, suggestion))
    if unset := next(find(config, is_dimension), None):
        path, left = unset
        raise SpecError(
            f"the searcher gave no value for {name(path)!r}, which is {short(left, exact=True)}; "
            "make it a constant, or use a searcher that draws from param_space"
        )
    return config


def placed(space: Mapping[Any, Any], values: Mapping[Any, Any]) -> dict[Path, Any]:
    """Where in the space each of `values`, nested or keyed "a/b", belongs. An unknown key stays as it is written."""

    def walk(node: Any, given: Mapping[Any, Any], path: Path) -> Iterator[tuple[Path, Any]]:
        for key, value in given.items():
            below, child = _locate(node, key) or ((key,), _ABSENT)
            if child is _ABSENT and not isinstance(node, dict):
                raise SpecError(f"{name(path)!r} is a list, and has no item {key!r}")
            if value is child:
                continue
            if isinstance(value, dict) and not is_grid(value) and _is_branch(child):
                yield from walk(child, value, path + below)
            else:
                yield path + below, value

    return {(): dict(values)} if is_grid(space) else dict(walk(dict(space), values, ()))


def check_points(points: Sequence[Mapping[str, Any]] | None) -> list[dict[str, Any]]:
    if points is None:
        return []
    if not isinstance(points, list | tuple) or not all(isinstance(point, Mapping) for point in points):
        raise SpecError(f"points_to_evaluate must be a list of configs, not {short(points, exact=True)}")
    return [dict(point) for point in points]


def preset(space: Mapping[str, Any], point: Mapping[str, Any]) -> dict[Path, Any]:
    """The values of one of `points_to_evaluate`, by their paths in the space."""
    values = placed(space, point)
    for path in values:
        parent = at(space, path[:-1])
        if isinstance(parent, Mapping) and not is_grid(parent) and path[-1] not in parent:
            known = ", ".join(map(str, parent)) or "nothing"
            raise SpecError(f"points_to_evaluate sets {name(path)!r}, which is not in the space; there it has {known}")
    return values


def replaced(config: Mapping[Any, Any], changes: Mapping[Path, Any]) -> dict[str, Any]:
    """A copy with these paths set. It shares its leaves with `config`."""
    return dict(put(_copied(dict(config)), changes))


def varying(space: Mapping[Any, Any], config: Mapping[Any, Any]) -> dict[str, Any]:
    """What sets this config apart, keyed "a/b/c": its leaves, less those that are the space's constants."""

    def walk(node: Any, value: Any, path: Path) -> Iterator[tuple[str, Any]]:
        if _is_branch(node) and isinstance(value, dict if isinstance(node, dict) else list | tuple):
            known = dict(children(node))
            for key, child in children(value):
                yield from walk(known.get(key, _ABSENT), child, (*path, key))
        elif node is _ABSENT or is_dimension(node) or _differs(node, value):
            yield from flatten({name(path): value} if path else value).items()

    return dict(walk(dict(space), dict(config), ()))


def tag(values: Mapping[str, Any]) -> str:
    """A trial's parameters in one short line, such as `d=4,e=5,lr=0.0012`."""
    labels = {key: _label(key) for key in values}
    uses = collections.Counter(labels.values())
    text = ",".join(
        f"{label if uses[label] == 1 else key}={cut(short(values[key]), _LONGEST_VALUE)}"
        for key, label in labels.items()
    )
    return "".join(letter if letter.isprintable() else "_" for letter in cut(text, _LONGEST_TAG))


def _is_branch(node: Any) -> bool:
    if isinstance(node, dict):
        return bool(node) and not is_grid(node)
    return isinstance(node, list | tuple) and any(find(node, is_dimension))


def _copied(node: Any) -> Any:
    if not isinstance(node, dict) or not node:
        return node
    other = copy.copy(node)
    for key, child in node.items():
        if isinstance(child, dict):
            other[key] = _copied(child)
    return other


def _locate(node: Any, key: Any) -> tuple[Path, Any] | None:
    if isinstance(node, dict) and key in node:
        return (key,), node[key]
    # Matched against the space's own keys instead of split, since those may be numbers or contain a slash.
    for own, child in children(node):
        if str(key) == str(own):
            return (own,), child
        rest = str(key).removeprefix(f"{own}/")
        if rest != str(key) and _is_branch(child) and (found := _locate(child, rest)):
            return (own, *found[0]), found[1]
    return None


def _differs(constant: Any, value: Any) -> bool:
    """Whether a constant was overridden. A config may have been through pickle, so identity cannot decide it."""
    if constant is value:
        return False
    if isinstance(constant, str | numbers.Number) and isinstance(value, str | numbers.Number):
        return bool(constant != value and (constant == constant or value == value))
    if type(constant) is not type(value):
        return True
    if isinstance(constant, dict):
        return constant.keys() != value.keys() or any(_differs(constant[key], value[key]) for key in constant)
    return isinstance(constant, list | tuple) and (len(constant) != len(value) or any(map(_differs, constant, value)))


def _label(key: str) -> str:
    # An index says nothing without the name of its list.
    parts = str(key).split("/")
    return "/".join(parts[max((index for index, part in enumerate(parts) if not part.isdigit()), default=0) :])


def _check(node: Any, start: Path, drawn: bool) -> None:
    for path, found in find(node, _needs_checking, start):
        where = f"param_space[{name(path)!r}]" if path else "param_space"
        values: Sequence[Any]
        if isinstance(found, set | frozenset):
            if any(find(list(found), is_dimension)):
                raise SpecError(f"{where} has a domain inside a set, where it cannot be drawn; use a list")
            continue
        if isinstance(found, Categorical):
            values = found.categories
        elif len(found) > 1:
            raise SpecError(f"{where} has other keys beside 'grid_search'; give the grid a key of its own")
        elif drawn:
            raise SpecError(f"{where} has a grid_search inside a choice; make the outer one a grid_search as well")
        elif not isinstance(found[GRID], Sized):
            raise SpecError(f"{where} needs a list of values to search, not {short(found[GRID], exact=True)}")
        else:
            values = options(f"the grid_search at {where}", found[GRID])
        if not isinstance(values, range):
            for value in values:
                _check(value, path, drawn or isinstance(found, Categorical))


def _needs_checking(node: Any) -> bool:
    # Beside other keys, "grid_search" with anything but a list is an ordinary parameter.
    if isinstance(node, dict):
        return is_grid(node) or isinstance(node.get(GRID), list | tuple | range)
    return isinstance(node, Categorical | set | frozenset)
