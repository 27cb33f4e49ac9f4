"""The random generators that transforms draw from: the global ones, and those that a function holds itself."""

import functools
import inspect
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy

from fleet.system import code_objects

_MOST_OBJECTS = 10_000
_LONGEST_CONTAINER = 100
"""A longer container holds data, and is not searched."""


def held_by(*roots: Any) -> list[Any]:
    """The generators in these objects' closures, globals, attributes and small containers, in a fixed order."""
    kinds: tuple[type, ...] = (random.Random, numpy.random.Generator, numpy.random.RandomState)
    if "torch" in sys.modules:
        kinds += (sys.modules["torch"].Generator,)
    found, seen, waiting = [], dict[int, Any](), deque(roots)
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(obj := waiting.popleft()) in seen:
            continue
        seen[id(obj)] = obj
        if not issubclass(type(obj), kinds):
            waiting += _parts(obj)
        elif not isinstance(obj, random.SystemRandom):
            found.append(obj)
    return found


def seed(held: Sequence[Any], key: Sequence[int]) -> None:
    """Seed the global and the held generators. In a rank's own process this would disturb training's random numbers."""
    first, *others = numpy.random.SeedSequence(key).generate_state(1 + len(held)).tolist()
    random.seed(first)
    numpy.random.seed(first)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(first)
    for generator, number in zip(held, others, strict=True):
        if isinstance(generator, numpy.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(number).state
        elif isinstance(generator, random.Random | numpy.random.RandomState):
            generator.seed(number)
        else:
            generator.manual_seed(number)


def state(held: Sequence[Any]) -> bytes:
    """A value that changes when a transform draws from a global generator, or from one of `held`."""
    torch = sys.modules.get("torch")
    generators = [*held, torch.default_generator] if torch else held
    own = [each.get_state().numpy() if hasattr(each, "manual_seed") else each for each in generators]
    return pickle.dumps([random.getstate(), numpy.random.get_state(), own])


def _parts(obj: Any) -> Iterable[Any]:
    kind = type(obj)
    if inspect.isfunction(obj):
        captured = code_objects.closure_of(obj) + code_objects.globals_of(obj)
        return [*(value for _, value in captured), *(obj.__defaults__ or ())]
    if inspect.ismethod(obj):
        return obj.__self__, obj.__func__
    if kind is functools.partial:
        return obj.func, obj.args, obj.keywords
    if issubclass(kind, list | tuple | dict):
        return () if len(obj) > _LONGEST_CONTAINER else obj.values() if isinstance(obj, dict) else obj
    if inspect.ismodule(obj) or inspect.isclass(obj) or not kind.__dictoffset__:
        return ()
    return [*vars(obj).values(), inspect.getattr_static(kind, "__call__", None)]
