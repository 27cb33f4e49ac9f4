"""Letting a training function's own classes and functions reach its child processes, such as DataLoader workers.

`multiprocessing` sends classes and functions by name. These were pickled by value, so a child process that is not
forked has no module to import them from.
"""

import multiprocessing
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

from fleet.train import script_names

_all_forked = True
"""Whether this process and its children were all forked, and so all have the script's names."""


def support_pickled_code() -> None:
    """Keep `fork` as the default start method, and send by value whatever a child could not import."""
    # Python 3.14 changed the default to forkserver, under which each worker of each epoch would import torch afresh
    # and get a copy of its dataset. set_start_method would make the user's own call to it fail.
    if multiprocessing.get_all_start_methods()[0] == "forkserver":
        context: Any = multiprocessing.context._default_context
        context._default_context = multiprocessing.get_context("fork")
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign,assignment]
    script_names.bind_when_loaded()


def _reduce(_: ForkingPickler, thing: object) -> Any:
    global _all_forked
    if not script_names.is_definition(thing):
        return NotImplemented
    if _all_forked and get_spawning_popen() is not None:
        _all_forked = False
    if not script_names.has_name(thing):
        import cloudpickle

        return _rebuild, (cloudpickle.loads, (cloudpickle.dumps(thing),))
    reduced = NotImplemented if _all_forked else script_names.reduce_with_copy(thing)
    return reduced if reduced is NotImplemented else (_rebuild, reduced)


def _rebuild(function: Any, arguments: tuple[Any, ...]) -> Any:
    """Runs in a child that was not forked, and prepares it to send the same classes back in its batches."""
    global _all_forked
    if getattr(ForkingPickler, "reducer_override", None) is not _reduce:
        _all_forked = False
        support_pickled_code()
    return function(*arguments)
