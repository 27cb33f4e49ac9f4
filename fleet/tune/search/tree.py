"""Finding and replacing things in nested dicts, lists and tuples. Leaves are never copied: they may be huge."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Path = tuple[Any, ...]

_SCALARS = frozenset({int, float, str, bool, bytes, type(None)})


def name(path: Path) -> str:
    return "/".join(map(str, path))


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def find(node: Any, wanted: Callable[[Any], bool], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The outermost things that are `wanted`, which plain numbers and strings never are."""
    if wanted(node):
        yield path, node
    elif isinstance(node, dict | list | tuple):
        # A long list of plain data is looked through for every trial, so that has to happen at C's speed.
        if _SCALARS.issuperset(map(type, node.values() if isinstance(node, dict) else node)):
            return
        for key, child in children(node):
            if type(child) not in _SCALARS:
                yield from find(child, wanted, (*path, key))


def at(node: Any, path: Path) -> Any:
    for key in path:
        node = node[key]
    return node


def put(node: Any, changes: Mapping[Path, Any]) -> Any:
    """`node` with these paths set. Only the containers on the way to them are copied; missing ones become dicts."""
    node = changes.get((), node)
    below: dict[Any, dict[Path, Any]] = {}
    for path, value in changes.items():
        if path:
            below.setdefault(path[0], {})[path[1:]] = value
    if not below:
        return node
    if isinstance(node, list | tuple):
        items = copy.copy(node) if isinstance(node, list) else list(node)
        for index, inner in below.items():
            items[index] = put(items[index], inner)
        return items if isinstance(node, list) else getattr(node, "_make", tuple)(items)
    changed = copy.copy(node) if isinstance(node, dict) else {}
    for key, inner in below.items():
        changed[key] = put(changed.get(key), inner)
    return changed
