"""Letting a training function's own classes and functions reach its child processes, such as DataLoader workers.

They came to the rank by value, so no module has them, and `multiprocessing` sends classes and functions by name.
"""

import multiprocessing
import sys
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any


def support_pickled_code() -> None:
    """Keep `fork` as the default start method, and send by value whatever a child could not import."""
    # Python 3.14 changed the default to forkserver, under which each worker of each epoch would import torch afresh
    # and get a copy of its dataset. set_start_method would make the user's own call to it fail.
    if multiprocessing.get_all_start_methods()[0] == "forkserver":
        context: Any = multiprocessing.context._default_context
        context._default_context = multiprocessing.get_context("fork")
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign,assignment]


def _reduce(_: ForkingPickler, thing: object) -> Any:
    if not isinstance(thing, type | types.FunctionType) or _is_importable(thing):
        return NotImplemented
    import cloudpickle

    return _load, (cloudpickle.dumps(thing),)


def _load(data: bytes) -> Any:
    """A child that was not forked begins here, and may have to send the same classes back in its batches."""
    import cloudpickle

    support_pickled_code()
    return cloudpickle.loads(data)


def _is_importable(thing: type | types.FunctionType) -> bool:
    found: object = sys.modules.get(thing.__module__)
    for name in thing.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is thing
