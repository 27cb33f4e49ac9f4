"""Telling whether a resumed loop skips the batches that it has had, so that they are not skipped twice."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from fleet.data.activity import Habits, Loop
from fleet.model.errors import DataError


class SkipDetector:
    """Watches the first batches after a restart. A loop that throws them away is counting from the epoch's start.

    A batch is used if the loop does with it what it did before the restart: runs a model on it, or reports. For a loop
    that did neither, a batch is used if anything is read from it.
    """

    def __init__(self, name: str, loop: Loop, before: Habits, ranks: int) -> None:
        self._name, self._loop, self._before, self._ranks = name, loop, before, ranks
        self._start = loop.now()
        self._watched: list[weakref.ref[Any]] = []
        self._blind = self._read = self._judged_unused = False

    def watch(self, batch: Any) -> Any:
        """The batch, in a form that tells us when it is read."""
        if self._before.builds_graphs:
            return batch
        if type(batch) is dict:
            batch = _WatchedDict(batch)
            batch.on_read = self._note_read
        elif "pandas" in sys.modules and type(batch) is sys.modules["pandas"].DataFrame:
            _watch_attributes(batch, self._note_read)
        else:
            self._blind = True
            return batch
        self._watched.append(weakref.ref(batch))
        return batch

    def has_used_a_batch(self) -> bool:
        now, start = self._loop.now(), self._start
        if self._before.builds_graphs:
            return (now.graphs, now.steps) != (start.graphs, start.steps)
        return now != start or (self._read and not self._before.reports_each_batch)

    def is_skipping(self) -> bool:
        """The verdict, once no batch has been used."""
        if len(self._watched) > 1 and self._watched[0]() is not None:
            return False  # It collects several batches before it works on them.
        # Other ranks may never report, so only a rank on its own can judge by reports.
        by_reports = self._before.reports_each_batch and self._ranks == 1
        if (self._blind or self._read) and not by_reports:
            raise self._undecidable()
        self._judged_unused = not self._read
        return True

    def _note_read(self) -> None:
        if self._judged_unused:
            raise self._undecidable()
        self._read = True

    def _undecidable(self) -> DataError:
        return DataError(
            f"{self._name} is resuming in mid-epoch, and cannot tell whether the loop skips the batches that it has "
            "had; pass DataConfig(exact_resume=False) if it does, or DataConfig(exact_resume=True) if it does not"
        )


class _WatchedDict(dict[str, Any]):
    on_read: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _noting(name: str) -> Callable[..., Any]:
    def method(self: _WatchedDict, *args: Any, **kwargs: Any) -> Any:
        if self.on_read:
            self.on_read()
        return getattr(dict, name)(self, *args, **kwargs)

    return method


# With an __iter__ of its own, `**batch` and `dict(batch)` go through these too.
for _name in ("__getitem__", "__iter__", "__or__", "__eq__", "__repr__", "copy", "get", "items", "pop", "values"):
    setattr(_WatchedDict, _name, _noting(_name))


def _watch_attributes(thing: Any, on_read: Callable[[], None]) -> None:
    """At the first use of any attribute, the object gets its own class back."""
    kind = type(thing)

    def get(self: Any, name: str) -> Any:
        object.__setattr__(self, "__class__", kind)
        on_read()
        return getattr(self, name)

    object.__setattr__(thing, "__class__", type(kind.__name__, (kind,), {"__getattribute__": get}))
