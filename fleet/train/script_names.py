"""Giving the submitting script's classes and functions their names on a rank.

They arrive by value, so the rank's `__main__` does not have them, and `pickle` finds classes and functions by name.
This is the one module that relies on the names of cloudpickle's helpers. Every stored pickle refers to those, so
cloudpickle cannot change them.
"""

import contextlib
import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

from fleet.system import pickles

_SETTERS = ("_class_setstate", "_function_setstate")
"""Each is the last step of loading a definition by value."""

_shared_globals: dict[str, Any] = {}


@functools.cache
def bind_when_loaded() -> None:
    """From now on, put in `__main__` each of the script's top-level definitions that this process unpickles."""
    helpers = importlib.import_module("cloudpickle.cloudpickle")
    for name in _SETTERS:
        setattr(helpers, name, _binding(getattr(helpers, name)))


def _binding(set_state: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(set_state)
    def set_state_and_bind(definition: Any, state: Any) -> Any:
        result = set_state(definition, state)
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
            names = vars(sys.modules["__main__"])
            # A decorated function is loaded before its wrapper, which has the same name.
            if names.setdefault(definition.__qualname__, definition) is vars(definition).get("__wrapped__"):
                names[definition.__qualname__] = definition
        return result

    return set_state_and_bind


def is_definition(thing: object) -> bool:
    return isinstance(thing, type | types.FunctionType)


def has_name(definition: Any) -> bool:
    """Whether `pickle` would find it in this process."""
    return _find(definition.__module__, definition.__qualname__) is definition


def reduce_with_copy(thing: Any) -> Any:
    """A `reducer_override` that pickles the script's definitions by name, with a copy for a process that lacks them."""
    if not (is_definition(thing) and thing.__module__ == "__main__" and has_name(thing)):
        return NotImplemented
    import cloudpickle

    copy = None
    with contextlib.suppress(Exception):  # It may use a global that cannot be pickled. Then its name has to do.
        copy = cloudpickle.dumps(thing)
    return _named_or_copy, (thing.__qualname__, copy)


def _named_or_copy(name: str, copy: bytes | None) -> Any:
    """Saved states refer to this by name."""
    if is_definition(found := _find("__main__", name)):
        return found
    if copy is None:
        raise pickle.UnpicklingError(f"{name} is defined in the script that pickled it, and this process lacks it")
    return _SharingUnpickler(io.BytesIO(copy)).load()


def _find(module: str, qualified_name: str) -> object:
    found: object = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, name, None)
    return found


class _SharingUnpickler(pickles.Unpickler):
    """The script's functions share their globals, though each comes in a pickle of its own.

    A pool's initializer may set a global that its tasks read, and a task's copy of that global must not replace it.
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        adapters: dict[str, Any] = {"_make_function": _make_function, "_function_setstate": _set_function_state}
        is_helper = module.startswith("cloudpickle.") and name in adapters
        return functools.partial(adapters[name], found) if is_helper else found


def _make_function(make: Callable[..., Any], code: types.CodeType, names: dict[str, Any], *rest: Any) -> Any:
    if names.get("__name__") == "__main__":
        _shared_globals.update(names | _shared_globals)
        names = _shared_globals
    return make(code, names, *rest)


def _set_function_state(set_state: Callable[..., Any], function: types.FunctionType, state: Any) -> None:
    if function.__globals__ is _shared_globals:
        given = state[1]["__globals__"]
        state[1]["__globals__"] = {name: value for name, value in given.items() if name not in _shared_globals}
    set_state(function, state)
