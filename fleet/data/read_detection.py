"""Batches that call a function when the loop reads them."""

import sys
from collections.abc import Callable
from typing import Any

from fleet.system import activity


def watch_reads(batch: Any, on_read: Callable[[], None], *, if_compiled: bool = True) -> Any:
    """The batch in a form that calls `on_read` when it is read, or None unless it is a dict or a DataFrame.

    torch.compile guards on whatever `on_read` captures. If that differs for each batch, turn `if_compiled` off.
    """
    if type(batch) in (dict, _WatchedDict):  # `isinstance` would count as a read of a watched DataFrame.
        if "torch" in sys.modules:
            from fleet.system import torch_internals

            torch_internals.flatten_as_dict(_WatchedDict)
        watched = batch if isinstance(batch, _WatchedDict) else _WatchedDict(batch)
        watched.listeners += (on_read,)
        watched.compiled_listeners += (on_read,) if if_compiled else ()
        return watched
    if "pandas" in sys.modules and issubclass(type(batch), sys.modules["pandas"].DataFrame):
        _watch_attributes(batch, on_read)
        return batch
    return None


class _WatchedDict(dict[str, Any]):
    listeners: tuple[Callable[[], None], ...] = ()
    compiled_listeners: tuple[Callable[[], None], ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _notifying(name: str) -> Callable[..., Any]:
    def method(self: _WatchedDict, *args: Any, **kwargs: Any) -> Any:
        for listener in self.compiled_listeners if activity.is_compiling() else self.listeners:
            listener()
        return getattr(dict, name)(self, *args, **kwargs)

    return method


# Once __iter__ is overridden, `**batch` and `dict(batch)` go through these methods too.
for _name in ("__getitem__", "__iter__", "__or__", "__eq__", "__repr__", "copy", "get", "items", "pop", "values"):
    setattr(_WatchedDict, _name, _notifying(_name))


def _watch_attributes(frame: Any, on_read: Callable[[], None]) -> None:
    """At the first use of any attribute, the DataFrame gets its own class back."""
    kind = type(frame)

    def get(self: Any, name: str) -> Any:
        object.__setattr__(self, "__class__", kind)
        on_read()
        return getattr(self, name)

    object.__setattr__(frame, "__class__", type(kind.__name__, (kind,), {"__getattribute__": get}))
