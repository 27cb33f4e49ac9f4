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

_MOST_OBJECTS = 10_000
_LONGEST_CONTAINER = 100
"""A longer one holds data, and is not searched."""


def held_by(*roots: Any) -> list[Any]:
    """The generators in these objects' closures, globals, attributes and small containers, in a fixed order."""
    kinds: tuple[type, ...] = (random.Random, numpy.random.Generator, numpy.random.RandomState)
    if "torch" in sys.modules:
        kinds += (sys.modules["torch"].Generator,)
    found, seen, waiting = [], dict[int, Any](), deque(roots)
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(thing := waiting.popleft()) in seen:
            continue
        seen[id(thing)] = thing
        if not issubclass(type(thing), kinds):
            waiting += _parts(thing)
        elif not isinstance(thing, random.SystemRandom):
            found.append(thing)
    return found


def seed(held: Sequence[Any], key: Sequence[int]) -> None:
    """Only for a process of our own: in the rank's it would disturb the training's random numbers."""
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
    """It changes when a transform draws from a global generator, or from one of these."""
    torch = sys.modules.get("torch")
    generators = [*held, torch.default_generator] if torch else held
    own = [each.get_state().numpy() if hasattr(each, "manual_seed") else each for each in generators]
    return pickle.dumps([random.getstate(), numpy.random.get_state(), own])


def _parts(thing: Any) -> Iterable[Any]:
    kind = type(thing)
    if inspect.isfunction(thing):
        cells = [cell.cell_contents for cell in thing.__closure__ or () if _is_filled(cell)]
        names = [thing.__globals__[name] for name in _global_names(thing.__code__) if name in thing.__globals__]
        return [*cells, *names, *(thing.__defaults__ or ())]
    if inspect.ismethod(thing):
        return thing.__self__, thing.__func__
    if kind is functools.partial:
        return thing.func, thing.args, thing.keywords
    if issubclass(kind, list | tuple | dict):
        return () if len(thing) > _LONGEST_CONTAINER else thing.values() if isinstance(thing, dict) else thing
    if inspect.ismodule(thing) or inspect.isclass(thing) or not kind.__dictoffset__:
        return ()
    return [*vars(thing).values(), inspect.getattr_static(kind, "__call__", None)]


def _global_names(code: Any) -> list[str]:
    """Those of its comprehensions and inner functions too."""
    inner = (name for constant in code.co_consts if inspect.iscode(constant) for name in _global_names(constant))
    return [*code.co_names, *inner]


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
