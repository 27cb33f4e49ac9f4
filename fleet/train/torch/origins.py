"""Whether a stream could know which rank it is on.

Samples alone cannot always tell a share from noise: a counter beside random numbers may be either. But a stream that
holds the same values on every rank, and whose code never asks for the rank, has no way to choose a share.
"""

import collections
import gc
import random
import re
import sys
import types
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy
import torch

from fleet.train.torch.comparison import fingerprint

_MOST_PARTS, _MOST_MEMBERS = 20_000, 64
_RANK = re.compile(r"\w*(rank|process_index|procid)\w*", re.IGNORECASE)
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names} - {"__main__"}
_IGNORED = (types.ModuleType, random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)


def origin_of(dataset: object) -> str | None:
    """A hash of what the dataset and its code hold. None if it may ask for its rank, or cannot start again."""
    waiting, seen, values = collections.deque([dataset]), dict[int, object](), list[object]()
    while waiting and len(values) < _MOST_PARTS:
        part: Any = waiting.popleft()
        if isinstance(part, str | bytes | int | float | range | numpy.generic | None):
            values.append(part)
        elif id(part) in seen or isinstance(part, _IGNORED):
            continue
        elif _is_used_up_by_reading(part) or any(map(_RANK.fullmatch, _names(part))):
            return None
        elif isinstance(part, torch.Tensor | numpy.ndarray):
            sliceable = part.ndim and getattr(part, "layout", torch.strided) is torch.strided
            values.append(repr(part) if not sliceable else (part.shape, part[:2]))
        else:
            seen[id(part)] = part
            members = _members(part)
            values.append(len(part) if isinstance(part, list | tuple | dict | set) else type(part).__name__)
            waiting.extend(islice(members, _MOST_MEMBERS))
    return fingerprint(values)


def _is_used_up_by_reading(part: object) -> bool:
    is_queue = "Queue" in type(part).__name__
    return is_queue or (isinstance(part, Iterator) and not isinstance(part, torch.utils.data.IterableDataset))


def _names(part: object) -> list[str]:
    if isinstance(part, types.FunctionType):
        return [part.__name__, *([] if _is_library(part) else _names(part.__code__))]
    if isinstance(part, types.CodeType):
        return [*part.co_names, *(name for constant in part.co_consts for name in _names(constant))]
    return [part] if isinstance(part, str) else []


def _members(part: Any) -> Any:
    if isinstance(part, type | types.FunctionType) and _is_library(part):
        return ()
    if isinstance(part, type):
        own = [value for name, value in vars(part).items() if callable(value) or not name.startswith(("__", "_abc"))]
        return [*part.__bases__, *own]
    if isinstance(part, types.FunctionType):
        named = [part.__globals__[name] for name in _names(part.__code__) if name in part.__globals__]
        return [part.__closure__, part.__defaults__, *named]
    if isinstance(part, set | frozenset):  # Their order differs between processes.
        return sorted(map(repr, part))
    if isinstance(part, list | tuple | dict):
        return part.values() if isinstance(part, dict) else part
    # An object of an extension, such as an Arrow table, shows its contents only in its text.
    return [type(part), *(gc.get_referents(part) or [re.sub(r"0x\w+", "", repr(part))])]


def _is_library(part: Any) -> bool:
    return str(part.__module__).partition(".")[0] in _LIBRARIES
