"""The base class of searchers, which suggest configs."""

import inspect
import os
from pathlib import Path
from typing import Any, Final

from fleet.model.errors import SpecError
from fleet.system import pickles
from fleet.tune.checks import check_mode

Suggestion = dict[str, Any] | str | None


class Searcher:
    """Suggests configs and learns from their results. A subclass needs only `suggest`.

    A sweep pickles its searcher, and after a crash repeats the calls made since. For the same trials to follow, draw
    from a generator that the searcher holds, not from a global one.
    """

    FINISHED: Final = "FINISHED"

    adaptive: bool = True
    """False if results never affect suggestions, so that the sweep may ask well ahead."""

    # Defaults are on the class, since subclasses often do not call __init__.
    _metric: Any = None
    _mode: Any = None

    def __init__(self, metric: str | list[str] | None = None, mode: str | list[str] | None = None) -> None:
        for each in mode if isinstance(mode, list | tuple) else [mode]:
            check_mode(each)
        counts = {len(given) if isinstance(given, list | tuple) else None for given in (metric, mode)}
        if metric and mode and len(counts) > 1:
            raise SpecError(f"metric={metric!r} does not match mode={mode!r}; give one mode for each metric")
        self._metric, self._mode = metric, mode

    @property
    def metric(self) -> Any:
        """The reported name to optimise, or a list of names."""
        return self._metric

    @property
    def mode(self) -> Any:
        """Whether to "min" or "max" the metric, or a list with one for each."""
        return self._mode

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        """Take the sweep's metric, mode, space and `num_samples`. Return whether it will draw from that space."""
        self._metric, self._mode = self._metric or metric, self._mode or mode
        return False

    def total_trials(self, num_samples: int) -> int | None:
        """How many trials the sweep should ask for in all, or None for no end."""
        return None if num_samples < 0 else num_samples

    def suggest(self, trial_id: str) -> Suggestion:
        """The next config; None if there is none for now; `FINISHED` if there never will be."""
        raise NotImplementedError(f"{type(self).__name__} must define suggest(trial_id)")

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Called with each result of a trial."""

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Called once when a trial is over, however it ended."""

    def on_pause(self, trial_id: str) -> None:
        """Called when a trial has given up its resources, and may be resumed later."""

    def on_unpause(self, trial_id: str) -> None:
        """Called when a paused trial is resumed."""

    def add_evaluated_point(
        self, parameters: dict[str, Any], value: float, error: bool = False, pruned: bool = False
    ) -> None:
        """Learns from a config that was tried outside this sweep."""
        raise NotImplementedError(f"{type(self).__name__} cannot learn from points that were evaluated elsewhere")

    def get_state(self) -> dict[str, Any]:
        """A snapshot, which later calls do not change."""
        return snapshot(vars(self))

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update(snapshot(state))

    def save(self, checkpoint_path: str | os.PathLike[str]) -> None:
        Path(checkpoint_path).write_bytes(dumps(self.get_state()))

    def restore(self, checkpoint_path: str | os.PathLike[str]) -> None:
        self.set_state(pickles.loads(Path(checkpoint_path).read_bytes()))


def configure(searcher: Searcher, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
    """Calls `set_search_properties` with as much of `spec` as it takes: older searchers take none."""
    parameters = inspect.signature(searcher.set_search_properties).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        spec = {key: value for key, value in spec.items() if key in parameters}
    return searcher.set_search_properties(metric, mode, config, **spec)


def dumps(state: object) -> bytes:
    import cloudpickle

    return bytes(cloudpickle.dumps(state))


def snapshot(state: dict[str, Any]) -> dict[str, Any]:
    return dict(pickles.loads(dumps(state)))
