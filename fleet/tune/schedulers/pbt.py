"""Population based training (Jaderberg et al., 2017): the worst trials take over from the best, and vary them."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fleet.model.errors import SpecError
from fleet.model.metrics import rankable
from fleet.tune.checks import check_number, check_positive
from fleet.tune.engine.trial_set import TrialSet
from fleet.tune.experiment import Trial
from fleet.tune.schedulers import mutations
from fleet.tune.schedulers.trial_scheduler import NO_CHECKPOINTS, Gate, RankingScheduler
from fleet.tune.search.seeds import seed_from
from fleet.tune.search.space import replaced

_UPLOAD_S = 60.0


@dataclass
class _Member:
    due: float
    """The time at which the trial is next compared with the others."""
    time: float = 0.0
    scores: tuple[float, ...] = ()
    """The trial's score at each comparison so far."""
    arrived: bool = False
    took_over_at: float = -math.inf
    former: "_Member | None" = None
    """The trial's entry before it last took over from another trial."""


class PopulationBasedTraining(RankingScheduler):
    """Every `perturbation_interval`, a trial in the bottom `quantile_fraction` takes the checkpoint of one in the top,
    and a varied copy of its config. With `synch`, all wait for each other first. Trials take turns if they do not all
    fit at once. The sweep's log tells of each change. `log_config` also writes Ray's policy files, but only under
    `python -m fleet.compat`.
    """

    pauses = True

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        perturbation_interval: float = 60.0,
        burn_in_period: float = 0.0,
        hyperparam_mutations: Mapping[str, Any] | None = None,
        quantile_fraction: float = 0.25,
        resample_probability: float = 0.25,
        perturbation_factors: tuple[float, float] = (1.2, 0.8),
        custom_explore_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        log_config: bool = True,
        require_attrs: bool = True,
        synch: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_positive("perturbation_interval", perturbation_interval)
        check_number("quantile_fraction", quantile_fraction, most=0.5)
        check_number("resample_probability", resample_probability, most=1)
        if not (hyperparam_mutations or custom_explore_fn):
            raise SpecError("PopulationBasedTraining needs hyperparam_mutations or a custom_explore_fn")
        self._mutations = mutations.by_path(hyperparam_mutations or {})
        self._interval, self._first = perturbation_interval, max(perturbation_interval, burn_in_period)
        self._fraction, self._resample, self._factors = quantile_fraction, resample_probability, perturbation_factors
        self._explore, self._synch, self.requires_metric = custom_explore_fn, synch, require_attrs
        self._log_config = log_config
        self._rng = random.Random(seed_from(seed))
        self._members: dict[str, _Member] = {}

    def next_decision(self, trial: Trial) -> Gate:
        return {self._time_attr: self._members[trial.trial_id].due}

    def on_trial_add(self, tune_controller: TrialSet, trial: Trial) -> None:
        self._members[trial.trial_id] = _Member(self._first)
        if absent := mutations.drawn_if_absent(trial.config, self._mutations, self._rng):
            tune_controller.set_config(trial, replaced(trial.config, absent))

    def on_trial_result(self, tune_controller: TrialSet, trial: Trial, result: dict[str, Any]) -> str:
        member, reading = self._members[trial.trial_id], self._read(result)
        if reading is None or reading[0] < member.due or member.arrived:
            return self.CONTINUE
        member.time, member.scores = reading[0], (*member.scores, reading[1])
        member.due = member.time + self._interval
        if self._synch:
            member.arrived = True
            return self.PAUSE
        tune_controller.save_trial(trial)
        # Scores mostly improve with time, so only those of one round are compared: the latest that most have had.
        rounds = sorted((len(each.scores) for each in self._members.values() if each.scores), reverse=True)
        worst, best = self._quantiles(tune_controller, min(len(member.scores), rounds[len(rounds) // 2]))
        if trial in worst and self._exploit(tune_controller, trial, best):
            return self.PAUSE
        return self.PAUSE if tune_controller.has_waiting_trials() else self.CONTINUE

    def on_trial_remove(self, tune_controller: TrialSet, trial: Trial) -> None:
        del self._members[trial.trial_id]

    on_trial_error = on_trial_remove

    def on_trial_complete(self, tune_controller: TrialSet, trial: Trial, result: dict[str, Any]) -> None:
        self.on_trial_remove(tune_controller, trial)

    def choose_trial_to_run(self, tune_controller: TrialSet) -> Trial | None:
        if tune_controller.searching:
            return None  # The whole population starts before any of it has a second turn.
        members = self._members
        if self._synch and all(member.arrived for member in members.values()) and tune_controller.all_paused():
            worst, best = self._quantiles(tune_controller, 0)
            for trial in worst:
                self._exploit(tune_controller, trial, best)
            for member in members.values():
                member.arrived = False
        paused = [trial for trial in tune_controller.get_live_trials() if trial.status == Trial.PAUSED]
        ready = [trial for trial in paused if not members[trial.trial_id].arrived]
        return min(ready, key=lambda trial: members[trial.trial_id].time, default=None)

    def _on_exploit_undone(self, trial: Trial) -> None:
        member = self._members[trial.trial_id]
        self._members[trial.trial_id] = member.former or member

    def _quantiles(self, trial_set: TrialSet, turn: int) -> tuple[list[Trial], list[Trial]]:
        """Return the worst and the best trials by their scores in round `turn`, from 1. With 0, use their latest."""
        scores = {
            trial: had[turn - 1]
            for trial in trial_set.get_live_trials()
            if len(had := self._members[trial.trial_id].scores) >= max(1, turn)
        }
        ranked = sorted(scores, key=lambda trial: scores[trial])
        count = min(math.ceil(len(ranked) * self._fraction), len(ranked) // 2)
        return ranked[:count], [trial for trial in ranked[len(ranked) - count :] if scores[trial] > -math.inf]

    def _exploit(self, trial_set: TrialSet, trial: Trial, best: list[Trial]) -> bool:
        donors = [donor for donor in best if donor.checkpoint]
        if not donors:
            # A checkpoint that has only just been reported is still on its way.
            if any(self._members[donor.trial_id].time > self._first and _age_s(donor) > _UPLOAD_S for donor in best):
                trial_set.warn(NO_CHECKPOINTS)
            return False
        # Where scores worsen with time, trials would otherwise send each other back to the same point for ever.
        since = self._members[trial.trial_id].took_over_at
        if not (donors := [donor for donor in donors if self._members[donor.trial_id].time > since]):
            return False
        donor = self._rng.choice(donors)
        config = mutations.varied(donor.config, self._mutations, self._resample, self._factors, self._rng)
        if self._explore and (config := self._explore(config)) is None:
            raise SpecError("custom_explore_fn must return the config")
        trial_set.exploit(trial, config, donor)
        # It stands where its donor does, so it is not replaced again before its new config has been tried.
        theirs = self._members[donor.trial_id]
        former = replace(self._members[trial.trial_id], arrived=False, former=None)
        self._members[trial.trial_id] = _Member(
            theirs.due, theirs.time, theirs.scores, took_over_at=theirs.time, former=former
        )
        return True


def _age_s(trial: Trial) -> float:
    return rankable(trial.last_result.get("time_total_s")) or 0
