"""Rules that end a trial, or the whole sweep, before it ends by itself."""

import collections
import datetime
import inspect
import math
from collections.abc import Callable, Collection
from typing import Any

from fleet.model.errors import SpecError
from fleet.model.metrics import rankable, score
from fleet.tune.checks import check_count, check_mode, check_number

__all__ = [
    "CombinedStopper",
    "ExperimentPlateauStopper",
    "FunctionStopper",
    "MaximumIterationStopper",
    "NoopStopper",
    "Stopper",
    "TimeoutStopper",
    "TrialPlateauStopper",
]


class Stopper:
    """Sees every result. A sweep pickles its stopper, and after a crash repeats the calls made since."""

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Whether this trial should end."""
        return False

    def stop_all(self) -> bool:
        """Whether the sweep should end."""
        return False

    def _on_clock(self, elapsed_s: float) -> None:
        """Called at each step with the time for which the sweep has been running."""

    def _modes(self) -> list[tuple[str, str]]:
        """Return each metric whose direction matters to this stopper, with the mode that it has for the metric."""
        return []


class NoopStopper(Stopper):
    """Stops nothing."""


class CombinedStopper(Stopper):
    """Stops when any of `stoppers` would."""

    def __init__(self, *stoppers: Stopper) -> None:
        for stopper in stoppers:
            if not isinstance(stopper, Stopper):
                raise SpecError(f"CombinedStopper takes Stoppers, one to an argument, not {stopper!r}")
        self._stoppers = stoppers

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        # All are asked, since one that watches the whole sweep must see a trial's last result too.
        answers = [stopper(trial_id, result) for stopper in self._stoppers]
        return any(answers)

    def stop_all(self) -> bool:
        return any(stopper.stop_all() for stopper in self._stoppers)

    def _on_clock(self, elapsed_s: float) -> None:
        for stopper in self._stoppers:
            stopper._on_clock(elapsed_s)

    def _modes(self) -> list[tuple[str, str]]:
        return [pair for stopper in self._stoppers for pair in stopper._modes()]


class FunctionStopper(Stopper):
    """Stops a trial when `function(trial_id, result)` is true."""

    def __init__(self, function: Callable[[str, dict[str, Any]], bool]) -> None:
        if not self.is_valid_function(function):
            raise SpecError(f"a stop function must take (trial_id, result), which {function!r} does not")
        self._function = function

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return bool(self._function(trial_id, result))

    @classmethod
    def is_valid_function(cls, fn: Any) -> bool:

        if isinstance(fn, type):
            return False
        try:
            inspect.signature(fn).bind("", {})
        except TypeError:
            return False
        except ValueError:  # some built-in functions do not say what they take
            return True
        return True


class MaximumIterationStopper(Stopper):
    """Stops each trial at its `max_iter`th result."""

    def __init__(self, max_iter: int) -> None:
        self._max_iter = check_count("max_iter", max_iter)
        self._seen: collections.Counter[str] = collections.Counter()

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        # A trial that recovers from a checkpoint reports some iterations twice, so its own count is the better one.
        iteration = rankable(result.get("training_iteration"))
        if iteration is None:
            self._seen[trial_id] += 1
            iteration = self._seen[trial_id]
        return iteration >= self._max_iter


class TimeoutStopper(Stopper):
    """Stops the sweep once it has been running for `timeout`, in seconds if a number."""

    def __init__(self, timeout: float | datetime.timedelta) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
        self._timeout_s = check_number("timeout", seconds)
        self._elapsed_s = -math.inf

    def _on_clock(self, elapsed_s: float) -> None:
        self._elapsed_s = elapsed_s

    def stop_all(self) -> bool:
        return self._elapsed_s >= self._timeout_s


class TrialPlateauStopper(Stopper):
    """Stops a trial when the standard deviation of its last `num_results` values of `metric` is below `std`.

    Not before its `grace_period`th result, nor while the value is worse, by `mode`, than `metric_threshold`.
    """

    def __init__(
        self,
        metric: str,
        std: float = 0.01,
        num_results: int = 4,
        grace_period: int = 4,
        metric_threshold: float | None = None,
        mode: str | None = None,
    ) -> None:
        check_mode(mode)
        self._threshold = score({metric: metric_threshold}, metric, mode)
        if metric_threshold is not None and (mode is None or self._threshold is None):
            raise SpecError(f"metric_threshold={metric_threshold!r} must be a number, with mode='min' or mode='max'")
        self._metric, self._mode = metric, mode
        self._std = check_number("std", std)
        self._num_results = check_count("num_results", num_results)
        self._grace_period = check_count("grace_period", grace_period, least=0)
        self._seen: collections.Counter[str] = collections.Counter()
        self._latest: dict[str, list[float]] = {}

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self._seen[trial_id] += 1
        value = score(result, self._metric, self._mode)
        if value is None:
            return False
        latest = self._latest[trial_id] = [*self._latest.get(trial_id, ()), value][-self._num_results :]
        return (
            self._seen[trial_id] >= self._grace_period
            and len(latest) == self._num_results
            and (self._threshold is None or value >= self._threshold)
            and _deviation(latest) < self._std
        )


class ExperimentPlateauStopper(Stopper):
    """Stops the sweep when the standard deviation of its `top` values has been within `std` for `patience` results."""

    def __init__(self, metric: str, std: float = 0.001, top: int = 10, mode: str = "min", patience: int = 0) -> None:
        check_mode(mode)
        if mode is None:
            raise SpecError("ExperimentPlateauStopper needs mode='min' or mode='max', to know which values are the top")
        self._metric, self._mode = metric, mode
        self._std = check_number("std", std)
        self._top = check_count("top", top, least=2)
        self._patience = check_count("patience", patience, least=0)
        self._best: list[float] = []
        self._level_for = 0

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        value = score(result, self._metric, self._mode)
        if value is not None:
            self._best = sorted([*self._best, value])[-self._top :]
            level = len(self._best) == self._top and _deviation(self._best) <= self._std
            self._level_for = self._level_for + 1 if level else 0
        return self.stop_all()

    def _modes(self) -> list[tuple[str, str]]:
        return [(self._metric, self._mode)]

    def has_plateaued(self) -> bool:
        return self._level_for > 0

    def stop_all(self) -> bool:
        return self.has_plateaued() and self._level_for >= self._patience


def _deviation(values: Collection[float]) -> float:
    # Measured from one of the values, so that equal values give exactly 0 and huge ones do not raise.
    first = next(iter(values))
    offsets = [value - first for value in values]
    mean = sum(offsets) / len(offsets)
    return math.hypot(*(offset - mean for offset in offsets)) / math.sqrt(len(offsets))
