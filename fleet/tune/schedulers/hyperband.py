"""HyperBand (Li et al., 2018): rounds of successive halving, from many short trials to a few long ones."""

import math
from dataclasses import dataclass, field
from typing import Any

from fleet.tune.checks import check_positive
from fleet.tune.engine.trial_set import TrialSet
from fleet.tune.experiment import Trial
from fleet.tune.schedulers.trial_scheduler import Gate, RankingScheduler


@dataclass
class _Bracket:
    vacancies: int
    time: float
    """The next milestone, at which the bracket's trials wait for each other."""
    climbing: set[str] = field(default_factory=set)
    arrived: dict[str, float] = field(default_factory=dict)


class HyperBandScheduler(RankingScheduler):
    """A bracket's trials pause at each of its milestones. When all have, the best 1/`reduction_factor` go on."""

    pauses = True

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 81,
        reduction_factor: float = 3,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_positive("max_t", max_t)
        check_positive("reduction_factor", reduction_factor, above=1)
        self._max_t, self._factor, self._stop_last = max_t, reduction_factor, stop_last_trials
        self._most_halvings = max(0, math.floor(math.log(max_t, reduction_factor) + 1e-9))
        self._opened = 0
        self._brackets: list[_Bracket] = []
        self._bracket_of: dict[str, _Bracket] = {}
        self._promoted: list[str] = []

    def next_decision(self, trial: Trial) -> Gate:
        time = self._bracket_of[trial.trial_id].time
        return {self._time_attr: time} if time < self._max_t or self._stop_last else {}

    def on_trial_add(self, tune_controller: TrialSet, trial: Trial) -> None:
        if not (self._brackets and self._brackets[-1].vacancies):
            halvings = self._most_halvings - self._opened % (self._most_halvings + 1)
            size = math.ceil((self._most_halvings + 1) / (halvings + 1) * self._factor**halvings)
            self._brackets.append(_Bracket(size, self._max_t / self._factor**halvings))
            self._opened += 1
        bracket = self._bracket_of[trial.trial_id] = self._brackets[-1]
        bracket.vacancies -= 1
        bracket.climbing.add(trial.trial_id)

    def on_trial_result(self, tune_controller: TrialSet, trial: Trial, result: dict[str, Any]) -> str:
        bracket, reading = self._bracket_of[trial.trial_id], self._read(result)
        if reading is None or reading[0] < bracket.time:
            return self.CONTINUE
        if reading[0] >= self._max_t:
            if self._stop_last:
                tune_controller.stop_trial(trial, done=True)
            return self.STOP if self._stop_last else self.CONTINUE
        bracket.climbing.discard(trial.trial_id)
        bracket.arrived[trial.trial_id] = reading[1]
        return self.PAUSE

    def on_trial_remove(self, tune_controller: TrialSet, trial: Trial) -> None:
        bracket = self._bracket_of.pop(trial.trial_id)
        bracket.climbing.discard(trial.trial_id)
        bracket.arrived.pop(trial.trial_id, None)
        if trial.trial_id in self._promoted:
            self._promoted.remove(trial.trial_id)

    on_trial_error = on_trial_remove

    def on_trial_complete(self, tune_controller: TrialSet, trial: Trial, result: dict[str, Any]) -> None:
        self.on_trial_remove(tune_controller, trial)

    def choose_trial_to_run(self, tune_controller: TrialSet) -> Trial | None:
        for bracket in self._brackets:
            if bracket.arrived and not bracket.climbing and not (bracket.vacancies and tune_controller.searching):
                self._halve(tune_controller, bracket)
        self._brackets = [
            bracket for bracket in self._brackets if bracket.vacancies or bracket.climbing or bracket.arrived
        ]
        for trial_id in self._promoted:
            if (trial := tune_controller.get_trial(trial_id)) and trial.status == Trial.PAUSED:
                self._promoted.remove(trial_id)
                return trial
        return None

    def _halve(self, trial_set: TrialSet, bracket: _Bracket) -> None:
        ranked = sorted(bracket.arrived, key=lambda trial_id: -bracket.arrived[trial_id])
        best = ranked[: max(1, math.floor(len(ranked) / self._factor))]
        kept = [trial_id for trial_id in best if bracket.arrived[trial_id] > -math.inf]
        for trial in filter(None, map(trial_set.get_trial, ranked[len(kept) :])):
            trial_set.stop_trial(trial)
        self._promoted += kept
        bracket.vacancies, bracket.climbing, bracket.arrived = 0, set(kept), {}
        bracket.time = min(self._max_t, round(bracket.time * self._factor, 9))


class HyperBandForBOHB(HyperBandScheduler):
    """`TuneBOHB` learns from every result, so it needs nothing more of its scheduler."""
