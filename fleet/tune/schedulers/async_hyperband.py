"""Asynchronous successive halving (Li et al., 2020): only the best of each rung go on to the next."""

import bisect
import math
from dataclasses import dataclass, field
from typing import Any

from fleet.model.errors import SpecError
from fleet.tune.checks import check_count, check_positive
from fleet.tune.engine.trial_set import TrialSet
from fleet.tune.experiment import Trial
from fleet.tune.schedulers.trial_scheduler import Gate, RankingScheduler

_Entry = tuple[float, int, str]
"""Minus a trial's score, its order of arrival and its id: so the best sort first, and the earlier of two equals."""


@dataclass
class _Rung:
    time: float
    seen: list[_Entry] = field(default_factory=list)
    waiting: list[_Entry] = field(default_factory=list)
    """The trials that are paused at this rung."""

    def add(self, trial_id: str, score: float) -> _Entry:
        bisect.insort(self.seen, entry := (-score, len(self.seen), trial_id))
        return entry


@dataclass
class _Climb:
    rungs: list[_Rung]
    passed: int = 0
    paused_as: _Entry | None = None


class AsyncHyperBandScheduler(RankingScheduler):
    """Rungs lie at `grace_period` times each power of `reduction_factor`, below `max_t`.

    A trial that is not in the best 1/`reduction_factor` of those that have reached its rung is stopped. With `promote`
    it is paused instead, and resumed from its checkpoint if later arrivals put it among the best after all; and the
    first arrivals wait for enough others, where otherwise they go on for want of rivals.
    """

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 100,
        grace_period: float = 1,
        reduction_factor: float = 4,
        brackets: int = 1,
        stop_last_trials: bool = True,
        *,
        promote: bool = False,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_positive("max_t", max_t)
        check_positive("grace_period", grace_period)
        check_positive("reduction_factor", reduction_factor, above=1)
        if grace_period > max_t:
            raise SpecError(f"grace_period={grace_period} is beyond max_t={max_t}")
        self._max_t, self._factor, self._stop_last = max_t, reduction_factor, stop_last_trials
        self.pauses = promote
        steps = math.ceil(math.log(max_t / grace_period, reduction_factor) - 1e-9)
        times = [grace_period * reduction_factor**power for power in range(steps)]
        # Each further bracket skips one more of the first rungs, for metrics that say little early on.
        self._brackets = [[_Rung(time) for time in times[skip:]] for skip in range(check_count("brackets", brackets))]
        self._members = [0] * len(self._brackets)
        self._climbs: dict[str, _Climb] = {}

    def next_decision(self, trial: Trial) -> Gate:
        climb = self._climbs[trial.trial_id]
        if climb.passed < len(climb.rungs):
            return {self._time_attr: climb.rungs[climb.passed].time}
        return {self._time_attr: self._max_t} if self._stop_last else {}

    def on_trial_add(self, tune_controller: TrialSet, trial: Trial) -> None:
        # A bracket's trials cost `reduction_factor` times those of the one before, so it gets that many fewer.
        chosen = min(range(len(self._brackets)), key=lambda at: (self._members[at] + 0.5) * self._factor**at)
        self._members[chosen] += 1
        self._climbs[trial.trial_id] = _Climb(self._brackets[chosen])

    def on_trial_result(self, tune_controller: TrialSet, trial: Trial, result: dict[str, Any]) -> str:
        climb, reading = self._climbs[trial.trial_id], self._read(result)
        if reading is None or climb.paused_as:
            return self.CONTINUE
        if self._stop_last and reading[0] >= self._max_t:
            tune_controller.stop_trial(trial, done=True)
            return self.STOP
        entry = self._arrive(trial, climb, *reading)
        if entry is None:
            return self.CONTINUE
        rung = climb.rungs[climb.passed - 1]
        if reading[1] == -math.inf:
            return self.STOP
        if self._is_among_best(rung, entry):
            return self.CONTINUE
        if not self.pauses:
            return self.STOP
        climb.paused_as = entry
        bisect.insort(rung.waiting, entry)
        return self.PAUSE

    def on_trial_complete(self, tune_controller: TrialSet, trial: Trial, result: dict[str, Any]) -> None:
        climb, reading = self._climbs[trial.trial_id], self._read(result)
        if reading and not climb.paused_as:
            self._arrive(trial, climb, *reading)
        self.on_trial_remove(tune_controller, trial)

    def on_trial_remove(self, tune_controller: TrialSet, trial: Trial) -> None:
        self._unlist(self._climbs.pop(trial.trial_id))

    on_trial_error = on_trial_remove

    def choose_trial_to_run(self, tune_controller: TrialSet) -> Trial | None:
        rungs = sorted(
            (rung for rungs in self._brackets for rung in rungs if rung.waiting), key=lambda rung: -rung.time
        )
        ready = [(rung, tune_controller.get_trial(rung.waiting[0][2])) for rung in rungs]
        chosen = next((t for rung, t in ready if _is_paused(t) and self._is_among_best(rung, rung.waiting[0])), None)
        if chosen is None and ready and not tune_controller.searching and self._is_stranded(tune_controller, rungs[0]):
            chosen = ready[0][1]
        if chosen:
            self._unlist(self._climbs[chosen.trial_id])
        return chosen

    def _is_stranded(self, trial_set: TrialSet, highest: _Rung) -> bool:
        """Whether too few trials reached this rung for any to pass, and no more will. Its best is then promoted."""
        bracket = self._climbs[highest.waiting[0][2]].rungs
        above = [rung for rung in bracket if rung.time > highest.time]
        unpassed = highest.waiting[0] == highest.seen[0] and not any(rung.seen for rung in above)
        return unpassed and trial_set.all_paused()

    def _arrive(self, trial: Trial, climb: _Climb, time: float, score: float) -> _Entry | None:
        """Enter the trial at the highest rung that it has newly reached. A restarted trial's repeats are ignored."""
        passed = sum(time >= rung.time for rung in climb.rungs)
        if passed <= climb.passed:
            return None
        climb.passed = passed
        return climb.rungs[passed - 1].add(trial.trial_id, score)

    def _is_among_best(self, rung: _Rung, entry: _Entry) -> bool:
        places = math.floor(len(rung.seen) / self._factor)
        if self.pauses:
            return bisect.bisect_left(rung.seen, entry) < places
        # A stop cannot be taken back, so there is always one place, and a tie is enough.
        return bisect.bisect_left(rung.seen, entry[:1]) < max(1, places)

    def _unlist(self, climb: _Climb) -> None:
        if climb.paused_as:
            waiting = climb.rungs[climb.passed - 1].waiting
            del waiting[bisect.bisect_left(waiting, climb.paused_as)]
            climb.paused_as = None


ASHAScheduler = AsyncHyperBandScheduler


def _is_paused(trial: Trial | None) -> bool:
    return trial is not None and trial.status == Trial.PAUSED
