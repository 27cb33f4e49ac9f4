"""Batches that call a function when the loop reads them."""

import sys
from collections.abc import Callable
from typing import Any


def watch_reads(batch: Any, on_read: Callable[[], None]) -> Any:
    """The batch in a form that calls `on_read` when it is read, or None unless it is a dict or a DataFrame."""
    if type(batch) is dict:
        if "torch" in sys.modules:
            from fleet.system import torch_internals

            torch_internals.flatten_as_dict(_WatchedDict)
        watched = _WatchedDict(batch)
        watched.on_read = on_read
        return watched
    if "pandas" in sys.modules and issubclass(type(batch), sys.modules["pandas"].DataFrame):
        _watch_attributes(batch, on_read)
        return batch
    return None


class _WatchedDict(dict[str, Any]):
    on_read: Callable[[], None]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _notifying(name: str) -> Callable[..., Any]:
    def method(self: _WatchedDict, *args: Any, **kwargs: Any) -> Any:
        self.on_read()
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
