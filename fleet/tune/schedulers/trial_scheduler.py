"""The base classes of schedulers, which decide whether each trial continues."""

import math
from collections.abc import Mapping
from typing import Any, Final

from fleet.model import metrics
from fleet.model.errors import SpecError
from fleet.tune.checks import check_mode
from fleet.tune.engine.trial_set import TrialSet
from fleet.tune.experiment import Trial

Gate = Mapping[str, float] | None
"""A trial's report waits for a decision once any of these metrics has reached its value. With None, every one does."""

NO_CHECKPOINTS = (
    "trials have no checkpoint, so they start over when resumed and cannot be taken over; report one with each result"
)


class TrialScheduler:
    """Decides at each result whether its trial continues. A subclass needs only `on_trial_result`.

    A sweep pickles its scheduler, and after a crash repeats the calls made since.
    """

    CONTINUE: Final = "CONTINUE"
    PAUSE: Final = "PAUSE"
    STOP: Final = "STOP"
    NOOP: Final = "NOOP"
    """The same as CONTINUE."""

    pauses = False
    """Whether it pauses trials to choose among them. If so, the sweep does not queue new trials ahead of time."""
    requires_metric = True
    """Whether the sweep ends if its first result lacks the scheduler's metric."""

    # Defaults are on the class, since subclasses often do not call __init__.
    _metric: str | None = None
    _mode: str | None = None

    @property
    def metric(self) -> str | None:
        return self._metric

    @property
    def mode(self) -> str | None:
        return self._mode

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        self._metric, self._mode = self._metric or metric, self._mode or mode
        return True

    def next_decision(self, trial: Trial) -> Gate:
        """Return which reports block until `on_trial_result` has decided. The trial keeps running after others."""
        return None

    def on_trial_add(self, tune_controller: TrialSet, trial: Trial) -> None:
        pass

    def on_trial_result(self, tune_controller: TrialSet, trial: Trial, result: dict[str, Any]) -> str:
        """Return CONTINUE, PAUSE or STOP."""
        return self.CONTINUE

    def on_trial_complete(self, tune_controller: TrialSet, trial: Trial, result: dict[str, Any]) -> None:
        """Called when the trial has ended by itself or been stopped, with its last result."""

    def on_trial_error(self, tune_controller: TrialSet, trial: Trial) -> None:
        pass

    def on_trial_remove(self, tune_controller: TrialSet, trial: Trial) -> None:
        """Called when the trial has been cancelled, or has ended without a result."""

    def choose_trial_to_run(self, tune_controller: TrialSet) -> Trial | None:
        """Called whenever a trial can start. Return a paused trial to resume, or None to start a new one."""
        return None if tune_controller.searching else tune_controller.longest_paused()

    def _on_exploit_undone(self, trial: Trial) -> None:
        """The checkpoint that the trial was to take over is gone, so it goes on as it was."""


class FIFOScheduler(TrialScheduler):
    """Runs every trial to its end."""

    def next_decision(self, trial: Trial) -> Gate:
        return {}


class RankingScheduler(TrialScheduler):
    """Compares trials by one metric, at equal values of `time_attr`."""

    def __init__(self, time_attr: str, metric: str | None, mode: str | None) -> None:
        check_mode(mode)
        self._time_attr, self._metric, self._mode = time_attr, metric, mode

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        super().set_search_properties(metric, mode)
        if not (self._metric and self._mode):
            raise SpecError(f"{type(self).__name__} needs a metric and a mode; give them to it or to TuneConfig")
        return True

    def _read(self, result: Mapping[str, Any]) -> tuple[float, float] | None:
        """Return the result's time and score, if it has both. Higher is better, and an unrankable score is worst."""
        time = metrics.score(result, self._time_attr)
        if time is None or self._metric not in result:
            return None
        score = metrics.score(result, self._metric, self._mode)
        return time, -math.inf if score is None else score


def gate_of(scheduler: TrialScheduler, trial: Trial) -> Gate:
    """Return the trial's gate. A subclass that overrides only `on_trial_result` decides on every result."""
    for kind in type(scheduler).__mro__:
        if "next_decision" in vars(kind):
            break
        if "on_trial_result" in vars(kind):
            return None
    return scheduler.next_decision(trial)
