"""A sweep's trials, and what a scheduler may ask to have done to them."""

from collections.abc import Mapping
from typing import Any

from fleet.model.errors import TuneError
from fleet.tune.experiment import Trial

Command = dict[str, Any]
"""A decision, as the journal keeps it: an `op`, and mostly a `trial`."""


class Roster:
    """Schedulers get this as `tune_controller`. What they ask for takes effect when their hook returns."""

    def __init__(self) -> None:
        self.trials: list[Trial] = []
        self.searching = True
        """The searcher has not said that it is finished, nor come up empty when last asked."""
        self._by_id: dict[str, Trial] = {}
        self._unfinished: dict[str, Trial] = {}
        self._paused: dict[str, Trial] = {}
        self._asked: list[Command] = []

    def get_trials(self) -> list[Trial]:
        return self.trials

    def get_trial(self, trial_id: str) -> Trial | None:
        return self._by_id.get(trial_id)

    def get_live_trials(self) -> list[Trial]:
        """Those that are pending, running or paused."""
        return list(self._unfinished.values())

    def has_live_trials(self) -> bool:
        return bool(self._unfinished)

    def has_waiting_trials(self) -> bool:
        """Whether another trial would run if one made way."""
        return self.searching or any(t.status != Trial.RUNNING and not t._held for t in self._unfinished.values())

    def all_paused(self) -> bool:
        return len(self._paused) == len(self._unfinished)

    def longest_paused(self) -> Trial | None:
        return next(iter(self._paused.values()), None)

    def stop_trial(self, trial: Trial, *, done: bool = False) -> None:
        """With `done` it has run its full course, and is not shown as cut short."""
        self._ask("stop", trial, done=done)

    def pause_trial(self, trial: Trial, should_checkpoint: bool = True) -> None:
        """A `Trainable` saves first in any case, and a function goes on from the last checkpoint that it reported."""
        self._ask("park", trial)

    def save_trial(self, trial: Trial) -> None:
        """Have a `Trainable` save at the result that is being decided on. A function saves when it chooses to."""
        self._ask("save", trial)

    def set_config(self, trial: Trial, config: Mapping[str, Any]) -> None:
        """For when it next starts or is resumed."""
        self._ask("amend", trial, config=config)

    def exploit(self, trial: Trial, config: Mapping[str, Any], donor: Trial) -> None:
        """Pause the trial. Once resumed it has this config, and goes on from the donor's checkpoint."""
        if donor.checkpoint is None:
            raise TuneError(f"trial {donor} has no checkpoint for {trial} to take over")
        self._ask("amend", trial, config=config, donor=donor.trial_id)
        self._ask("park", trial)

    def warn(self, text: str) -> None:
        """Tell the user, once, in the sweep's log and status."""
        self._ask("warn", text=text)

    def _ask(self, op: str, trial: Trial | None = None, **fields: object) -> None:
        self._asked.append({"op": op, **({"trial": trial.trial_id} if trial else {}), **fields})

    def _add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self._by_id[trial.trial_id] = self._unfinished[trial.trial_id] = trial

    def _set(self, trial: Trial, status: str) -> None:
        trial.status = status
        for index, belongs in ((self._unfinished, not trial.is_finished()), (self._paused, status == Trial.PAUSED)):
            if belongs:
                index[trial.trial_id] = trial
            else:
                index.pop(trial.trial_id, None)
