"""Whether a stream could know which rank it is on.

Samples alone cannot always tell a share from noise: a counter beside random numbers may be either. But a stream that
holds the same values on every rank, and whose code uses the rank only to seed or to log, has no way to choose a share.
"""

import collections
import dis
import gc
import random
import re
import sys
import types
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy
import torch

from fleet.system import code_objects
from fleet.train.torch.fingerprints import fingerprint

_MOST_PARTS, _MOST_MEMBERS = 20_000, 64
_RANK = re.compile(r"\w*(rank|process_index|procid)\w*", re.IGNORECASE)
_SEED = re.compile(r"\w*seed\w*|default_rng|Random|RandomState", re.IGNORECASE)
_LOG = re.compile(r"print|log(ger|ging)?|_?logger|info|debug|warn(ing)?", re.IGNORECASE)
_ENDS_A_STATEMENT = ("STORE_", "POP_TOP", "RETURN_", "YIELD_", "GET_ITER")
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names} - {"__main__"}
_IGNORED = (types.ModuleType, random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)


class Origin(NamedTuple):
    contents: str
    """A hash of what the dataset and its code hold, apart from the rank and seeds."""
    seeds: str
    """A hash of those seeds. It takes in the rank if the code seeds with it."""


def origin_of(dataset: object, rank: int) -> Origin | None:
    """None if the dataset may choose its samples by its rank, or cannot start again."""
    waiting = collections.deque[tuple[object, Any]]([(None, dataset)])
    seen, values, seeds = dict[int, object](), list[object](), list[object]()
    while waiting and len(values) < _MOST_PARTS:
        name, part = waiting.popleft()
        if isinstance(part, int | numpy.integer) and isinstance(name, str) and _is_rank_or_seed(name):
            if _SEED.fullmatch(name):
                seeds.append(part)
        elif isinstance(part, str | bytes | int | float | range | numpy.generic | None):
            values.append(part)
        elif id(part) in seen or isinstance(part, _IGNORED):
            continue
        elif _is_used_up_by_reading(part) or "other" in (uses := _uses_of_rank(part)):
            return None
        elif isinstance(part, torch.Tensor | numpy.ndarray):
            sliceable = part.ndim and getattr(part, "layout", torch.strided) is torch.strided
            values.append(repr(part) if not sliceable else (part.shape, part[:2]))
        else:
            if "seed" in uses:
                seeds.append(rank)
            seen[id(part)] = part
            values.append(len(part) if isinstance(part, list | tuple | dict | set) else type(part).__name__)
            waiting.extend(islice(_members(part), _MOST_MEMBERS))
    return Origin(fingerprint(values), fingerprint(seeds))


def _is_rank_or_seed(name: str) -> bool:
    return bool(_RANK.fullmatch(name) or _SEED.fullmatch(name))


def _uses_of_rank(part: object) -> set[str]:
    """What a function's statements do with the rank: "seed", "log", "keep" it under such a name, or "other"."""
    if not isinstance(part, types.FunctionType) or _is_library(part):
        return set()
    uses = set()
    for statement in chain.from_iterable(map(_statements, code_objects.nested(part.__code__))):
        loaded = [name for each in statement if each.opname.startswith("LOAD_") for name in _strings(each.argval)]
        if not any(map(_RANK.fullmatch, loaded)):
            continue
        stored = _strings(statement[-1].argval)
        if any("SLICE" in each.opname for each in statement):
            uses.add("other")
        elif any(map(_SEED.fullmatch, loaded + stored)):
            uses.add("seed")
        elif any(map(_LOG.fullmatch, loaded)):
            uses.add("log")
        else:
            uses.add("keep" if any(map(_RANK.fullmatch, stored)) else "other")
    return uses


def _statements(code: types.CodeType) -> Iterator[list[dis.Instruction]]:
    """The bytecode in pieces. An `if` and its first statement are one piece."""
    statement = []
    for instruction in dis.get_instructions(code):
        statement.append(instruction)
        if instruction.opname.startswith(_ENDS_A_STATEMENT):
            yield statement
            statement = []


def _strings(argument: object) -> list[str]:
    return [each for each in (argument if isinstance(argument, tuple) else [argument]) if isinstance(each, str)]


def _is_used_up_by_reading(part: object) -> bool:
    is_queue = "Queue" in type(part).__name__
    return is_queue or (isinstance(part, Iterator) and not isinstance(part, torch.utils.data.IterableDataset))


def _members(part: Any) -> Iterable[tuple[object, Any]]:
    """What an object holds, each with its name if it has one."""
    if isinstance(part, type | types.FunctionType) and _is_library(part):
        return ()
    if isinstance(part, type):
        own = [pair for pair in vars(part).items() if callable(pair[1]) or not pair[0].startswith(("__", "_abc"))]
        return [*enumerate(part.__bases__), *own]
    if isinstance(part, types.FunctionType):
        return [*code_objects.closure_of(part), (None, part.__defaults__), *code_objects.globals_of(part)]
    if isinstance(part, set | frozenset):  # Their order differs between processes.
        return enumerate(sorted(map(repr, part)))
    if isinstance(part, list | tuple | dict):
        return part.items() if isinstance(part, dict) else enumerate(part)
    if isinstance(attributes := getattr(part, "__dict__", None), dict) and attributes:
        listed = {id(attributes), *map(id, attributes.values())}
        others = [each for each in gc.get_referents(part) if id(each) not in listed]
        return [*attributes.items(), *enumerate(others)]
    # An object of an extension, such as an Arrow table, shows its contents only in its text.
    return enumerate([type(part), *(gc.get_referents(part) or [re.sub(r"0x\w+", "", repr(part))])])


def _is_library(part: Any) -> bool:
    return str(part.__module__).partition(".")[0] in _LIBRARIES
