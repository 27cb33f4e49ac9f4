"""A sweep's trials, and what a scheduler may ask to have done to them."""

from collections.abc import Mapping
from typing import Any

from fleet.model.errors import TuneError
from fleet.system import pickles
from fleet.tune.experiment import Trial

Command = dict[str, Any]
"""A decision as the journal stores it: an `op`, and usually a `trial`."""


class TrialSet(pickles.RenamedAttributes):
    """Schedulers get this as `tune_controller`. Their requests take effect when their hook returns."""

    def __init__(self) -> None:
        self.trials: list[Trial] = []
        self.searching = True
        """The searcher is not finished, and had a suggestion when it was last asked."""
        self._by_id: dict[str, Trial] = {}
        self._unfinished: dict[str, Trial] = {}
        self._paused: dict[str, Trial] = {}
        self._requests: list[Command] = []

    def get_trials(self) -> list[Trial]:
        return self.trials

    def get_trial(self, trial_id: str) -> Trial | None:
        return self._by_id.get(trial_id)

    def get_live_trials(self) -> list[Trial]:
        """Return the trials that are pending, running or paused."""
        return list(self._unfinished.values())

    def has_live_trials(self) -> bool:
        return bool(self._unfinished)

    def has_waiting_trials(self) -> bool:
        """Whether another trial would start if a running one were paused."""
        return self.searching or any(t.status != Trial.RUNNING and not t._held for t in self._unfinished.values())

    def all_paused(self) -> bool:
        return len(self._paused) == len(self._unfinished)

    def longest_paused(self) -> Trial | None:
        return next(iter(self._paused.values()), None)

    def stop_trial(self, trial: Trial, *, done: bool = False) -> None:
        """Stop the trial. With `done`, it is shown as complete instead of stopped early."""
        self._request("stop", trial, done=done)

    def pause_trial(self, trial: Trial, should_checkpoint: bool = True) -> None:
        """Pause the trial. A `Trainable` always saves first; a function resumes from its last reported checkpoint."""
        self._request("park", trial)

    def save_trial(self, trial: Trial) -> None:
        """Have a `Trainable` save at the result that is being decided on. A function saves when it chooses to."""
        self._request("save", trial)

    def set_config(self, trial: Trial, config: Mapping[str, Any]) -> None:
        """Set the config that the trial gets when it next starts or is resumed."""
        self._request("amend", trial, config=config)

    def exploit(self, trial: Trial, config: Mapping[str, Any], donor: Trial) -> None:
        """Pause the trial. Once resumed it has this config, and goes on from the donor's checkpoint."""
        if donor.checkpoint is None:
            raise TuneError(f"trial {donor} has no checkpoint for {trial} to take over")
        self._request("amend", trial, config=config, donor=donor.trial_id)
        self._request("park", trial)

    def warn(self, text: str) -> None:
        """Tell the user, once, in the sweep's log and status."""
        self._request("warn", text=text)

    def _request(self, op: str, trial: Trial | None = None, **fields: object) -> None:
        self._requests.append({"op": op, **({"trial": trial.trial_id} if trial else {}), **fields})

    def _add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self._by_id[trial.trial_id] = self._unfinished[trial.trial_id] = trial

    def _set_status(self, trial: Trial, status: str) -> None:
        trial.status = status
        for index, belongs in ((self._unfinished, not trial.is_finished()), (self._paused, status == Trial.PAUSED)):
            if belongs:
                index[trial.trial_id] = trial
            else:
                index.pop(trial.trial_id, None)
