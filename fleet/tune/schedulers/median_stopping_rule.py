"""The median stopping rule (Golovin et al., 2017)."""

import bisect
import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from fleet.tune.checks import check_count, check_number
from fleet.tune.engine.trial_set import TrialSet
from fleet.tune.experiment import Trial
from fleet.tune.schedulers.trial_scheduler import Gate, RankingScheduler

_RIVALS = 256
"""A trial is compared with this many of the latest trials, so that a decision costs no more as the sweep grows."""


@dataclass
class _Curve:
    times: list[float] = field(default_factory=list)
    means: list[float] = field(default_factory=list)
    """The mean of the trial's scores from the end of the grace period up to each time."""
    best: float = -math.inf
    slice_from: float = 0.0


class MedianStoppingRule(RankingScheduler):
    """Stops a trial whose best score so far is below the median of the other trials' running means at its time.

    Without `hard_stop` it is paused instead, and resumed once no new trial is left to start. With `min_time_slice`, a
    trial that has run that long with too few others to compare it with is paused for a waiting one.
    """

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        grace_period: float = 60.0,
        min_samples_required: int = 3,
        min_time_slice: float = 0,
        hard_stop: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_number("grace_period", grace_period)
        check_number("min_time_slice", min_time_slice)
        self._grace, self._slice, self._hard = grace_period, min_time_slice, hard_stop
        self._needed = check_count("min_samples_required", min_samples_required)
        self._curves: dict[str, _Curve] = {}
        self._reprieved: set[str] = set()

    def next_decision(self, trial: Trial) -> Gate:
        return {self._time_attr: self._grace}

    def on_trial_result(self, tune_controller: TrialSet, trial: Trial, result: dict[str, Any]) -> str:
        reading = self._read(result)
        if reading is None or trial.trial_id in self._reprieved:
            return self.CONTINUE
        time, curve = reading[0], self._record(trial, *reading)
        if time < self._grace:
            return self.CONTINUE
        rivals = [
            other.means[at - 1]
            for other in self._curves.values()
            if other is not curve and (at := bisect.bisect_right(other.times, time)) and other.times[-1] >= time
        ]
        if len(rivals) < self._needed:
            if self._slice and time - curve.slice_from >= self._slice and tune_controller.has_waiting_trials():
                curve.slice_from = time
                return self.PAUSE
            return self.CONTINUE
        if curve.best >= statistics.median(rivals):
            return self.CONTINUE
        if self._hard:
            return self.STOP
        self._reprieved.add(trial.trial_id)
        return self.PAUSE

    def on_trial_complete(self, tune_controller: TrialSet, trial: Trial, result: dict[str, Any]) -> None:
        self._reprieved.discard(trial.trial_id)
        if reading := self._read(result):
            self._record(trial, *reading)

    def _record(self, trial: Trial, time: float, score: float) -> _Curve:
        curve = self._curves[trial.trial_id] = self._curves.pop(trial.trial_id, _Curve())
        if len(self._curves) > max(_RIVALS, 2 * self._needed):
            del self._curves[next(iter(self._curves))]
        curve.best = max(curve.best, score)
        if time >= self._grace and score > -math.inf and (not curve.times or time > curve.times[-1]):
            count = len(curve.times)
            curve.means.append((curve.means[-1] * (count / (count + 1)) if count else 0) + score / (count + 1))
            curve.times.append(time)
        return curve
