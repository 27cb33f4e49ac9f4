"""Restores plain values into the objects that held them, since the program may refer to those by other names too.

A copy of a value comes with its **places**: for each object in it that was there when the program named it, where that
object is now and where it was then. Another process that has run the same set-up finds its own object by that.
"""

import collections
import inspect
import random
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch

from fleet.train.torch import shard_files

Path = tuple[Any, ...]
Places = dict[Path, Path]

STREAMS = ".streams"
"""The name under which a `Recoverable` keeps the random generators among its values."""
STREAM_TYPES = (random.Random, numpy.random.RandomState, numpy.random.Generator)
_ATOMS = {int, float, str, bool, bytes, type(None)}
_OUTSIDE = ".outside"


class Values:
    def __init__(
        self, values: dict[str, Any], outside: Mapping[str, Any], is_wanted: Callable[[str], bool] = lambda _: True
    ) -> None:
        """The `outside` objects, such as models, are restored in their own way, and values only refer to them."""
        self._values, self._is_wanted = values, is_wanted
        parts: dict[Path, Any] = {
            (_OUTSIDE, name, at): part for name, obj in outside.items() for at, part in enumerate(_parts(obj))
        }
        self._outside_ids = set(map(id, parts.values()))
        self._originals = parts | dict(self._walk(self._wanted(), (), set(self._outside_ids)))
        self._first_paths = {id(each): path for path, each in reversed(self._originals.items())}

    def places(self) -> Places:
        found = self._walk(self._wanted(), (), set(self._outside_ids))
        return {path: self._first_paths[id(each)] for path, each in found if id(each) in self._first_paths}

    def state_dict(self) -> tuple[dict[str, Any], Places]:
        return self._wanted(), self.places()

    def load_state_dict(self, state: tuple[dict[str, Any], Places]) -> None:
        loaded, places = state
        for name in self._wanted().keys() - loaded.keys():
            del self._values[name]
        made: dict[int, Any] = {}
        self._values.update({name: self._restore(each, (name,), places, made) for name, each in loaded.items()})

    def _wanted(self) -> dict[str, Any]:
        return {name: each for name, each in self._values.items() if self._is_wanted(name)}

    def _walk(self, holder: object, path: Path, seen: set[int]) -> Iterator[tuple[Path, Any]]:
        for label, member in _members(holder).items():
            yield (*path, label), member
            if id(member) not in seen:
                seen.add(id(member))
                yield from self._walk(member, (*path, label), seen)

    def _restore(self, value: Any, path: Path, places: Places, made: dict[int, Any]) -> Any:
        """`made` has what has become of each loaded object, and of each original, by its id."""
        original = self._originals.get(places.get(path, ()))
        if original is not None and (id(original) in self._outside_ids or id(original) in made):
            return original
        if id(value) not in made:
            target = original if _is_alike(original, value) else value
            made[id(value)] = made[id(target)] = target
            members = {at: self._restore(each, (*path, at), places, made) for at, each in _members(value).items()}
            made[id(value)] = _fill(target, value, members)
        return made[id(value)]


def _parts(obj: object) -> list[Any]:
    return [*obj.modules(), *obj.parameters()] if isinstance(obj, torch.nn.Module) else [obj]


def _members(holder: object) -> dict[Any, Any]:
    """What it holds that may change, or may hold something that does. Long lists of numbers take little time."""
    if isinstance(holder, list | tuple | collections.deque):
        every: Any = () if set(map(type, holder)) <= _ATOMS else enumerate(holder)
    elif isinstance(holder, dict):
        is_flat = {*map(type, holder), *map(type, holder.values())} <= _ATOMS
        every = () if is_flat else (pair for at, item in enumerate(holder.items()) for pair in _labelled(at, *item))
    else:
        every = _attributes(holder).items()
    return {label: each for label, each in every if type(each) not in _ATOMS}


def _labelled(at: int, key: object, value: object) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    return (("key", at), key), (key if isinstance(key, str) else at, value)


def _attributes(obj: object) -> dict[str, Any]:
    """Of an object that is nothing but its attributes. Its code is left out, since a copy's is bound to the copy."""
    if not _is_plain(type(obj)):
        return {}
    slots = (
        name for kind in type(obj).__mro__ for name, each in vars(kind).items() if inspect.ismemberdescriptor(each)
    )
    found = {name: getattr(obj, name) for name in slots if name != "__dict__" and hasattr(obj, name)}
    return {name: each for name, each in (found | getattr(obj, "__dict__", {})).items() if not inspect.isroutine(each)}


def _is_plain(kind: type) -> bool:
    is_usual = all(getattr(kind, name) is getattr(object, name) for name in ("__new__", "__reduce__", "__reduce_ex__"))
    return is_usual or kind is types.SimpleNamespace


def _is_alike(original: Any, value: Any) -> bool:
    if isinstance(original, torch.Tensor) and isinstance(value, torch.Tensor):
        return (original.shape, original.dtype) == (value.shape, value.dtype)
    if type(original) is not type(value):
        return False
    return not isinstance(value, numpy.ndarray) or (original.shape, original.dtype) == (value.shape, value.dtype)


def _fill(target: Any, value: Any, members: dict[Any, Any]) -> Any:
    """Give the target the value's contents, with these `members` in place of its own. Returns what has them."""
    match target:
        case tuple():
            items = [members.get(at, each) for at, each in enumerate(value)]
            same = (each for each in (target, value) if list(map(id, each)) == list(map(id, items)))
            return next(same, None) or getattr(type(value), "_make", type(value))(items)
        case list() | collections.deque() | bytearray():
            items = [members.get(at, each) for at, each in enumerate(value)]
            target.clear()
            target.extend(items)
        case dict():
            pairs = [[members.get(*each) for each in _labelled(at, *item)] for at, item in enumerate(value.items())]
            target.clear()
            for key, each in pairs:
                target[key] = each
        case _ if _is_plain(type(target)):
            for name, each in (_attributes(value) | members).items():
                object.__setattr__(target, name, each)  # The class's own may refuse, or do more.
        case _ if target is not value:
            return _copy_into(target, value)
    return target


def _copy_into(target: Any, value: Any) -> Any:
    match target:
        case set():
            target.clear()
            target.update(value)
        case torch.Tensor():
            # One that has never changed may not be writable.
            if not (shard_files.is_dense(target) and target.equal(value.to(target.device))):
                target.detach().copy_(value)
        case numpy.ndarray() if target.flags.writeable:
            target[...] = value
        case random.Random():
            target.setstate(value.getstate())
        case numpy.random.RandomState():
            target.set_state(value.get_state())
        case numpy.random.Generator():
            target.bit_generator.state = value.bit_generator.state
        case torch.Generator():
            target.set_state(value.get_state())
        case _:
            return value
    return target
