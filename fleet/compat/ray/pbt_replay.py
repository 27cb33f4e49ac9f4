"""Ray's policy files, which hold the configs that led to a trial of population based training, and their replay.

A file has a line of JSON for each change of config: the trial that took over, its donor, the iteration that each had
reached, the donor's config and the new one.
"""

import bisect
import functools
import itertools
import json
import os
from collections.abc import Iterable
from typing import Any

from fleet.client.driver_backend import persistently
from fleet.model.errors import MissingObjectError, SpecError
from fleet.model.metrics import rankable
from fleet.store.documents import Document
from fleet.store.objects.storage import open_storage
from fleet.tune.callback import Callback
from fleet.tune.engine.trial_set import TrialSet
from fleet.tune.experiment import Trial
from fleet.tune.logger.journal import Journal
from fleet.tune.schedulers.trial_scheduler import Gate, TrialScheduler

_ITERATION = "training_iteration"

Schedule = list[tuple[float, Document]]
"""Configs in order, each with the number of iterations that came before it."""


class PolicyWriter(Callback):
    """When the sweep ends, writes `pbt_policy_TRIAL.txt` into its folder for each trial whose config has changed."""

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        journal = Journal()
        home = open_storage(journal.record["home"])
        for trial, schedule in schedules(journal.new_rows()).items():
            changes = itertools.pairwise(schedule)
            lines = [json.dumps([trial, trial, at, at, old, new]) + "\n" for (_, old), (at, new) in changes]
            if lines:
                persistently(functools.partial(home.put, f"pbt_policy_{trial}.txt", "".join(lines).encode()))


def schedules(rows: Iterable[Document]) -> dict[str, Schedule]:
    """Return the schedule that trained each trial's weights, from the rows of the sweep's journal.

    A checkpoint may be older than its trial's last result. So a change is dated by the first result that follows it.
    """
    present: dict[str, Schedule] = {}
    saved: dict[str, Schedule] = {}
    by_attempt: dict[tuple[str, int], Schedule] = {}
    trained: dict[str, Schedule] = {}
    configs: dict[str, Document] = {}
    trials: dict[str, str] = {}
    for row in rows:
        if row["kind"] == "step":
            for command in itertools.chain.from_iterable(row["tape"].values()):
                if command["op"] == "launch":
                    trials[command["job"]] = command["trial"]
                elif command["op"] in ("create", "amend"):
                    configs[command["trial"]] = command["params"]
                    if donor := command.get("donor"):
                        present[command["trial"]] = present.get(donor, [])
                    elif command.get("revert"):  # The donor's checkpoint was lost, so it goes back to its own.
                        present[command["trial"]] = saved.get(command["trial"], [])
        elif trial := trials.get(row.get("job", "")):
            if row["kind"] == "saved":
                saved[trial] = by_attempt.get((row["job"], row["attempt"]), [])
            elif row["kind"] == "result" and (iteration := rankable(row["metrics"].get(_ITERATION))) is not None:
                schedule = _continued(present.get(trial, []), iteration - 1, configs[trial])
                present[trial] = trained[trial] = by_attempt[row["job"], row["attempt"]] = schedule
    return trained


def _continued(schedule: Schedule, done: float, config: Document) -> Schedule:
    """The schedule of weights that had `done` iterations of this one, and then one with `config`."""
    if schedule and schedule[-1][0] <= done and schedule[-1][1] == config:
        return schedule
    kept = [change for change in schedule if change[0] < done]
    return kept if kept and kept[-1][1] == config else [*kept, (int(done), config)]


class PopulationBasedTrainingReplay(TrialScheduler):
    """Trains each trial with the configs in a policy file, in place of its own. The file may be Ray's or Fleet's."""

    pauses = True

    def __init__(self, policy_file: str | os.PathLike[str]) -> None:
        self.policy_file = os.path.expanduser(policy_file)
        self._starts, self._configs = zip(*_read(self.policy_file), strict=True)
        self.config = self._configs[0]
        self._stages: dict[str, int] = {}

    def next_decision(self, trial: Trial) -> Gate:
        following = self._stages[trial.trial_id] + 1
        return {_ITERATION: self._starts[following]} if following < len(self._starts) else {}

    def on_trial_add(self, tune_controller: TrialSet, trial: Trial) -> None:
        self._enter(tune_controller, trial, self._stage_after(trial.last_result))  # A restore adds a failed one again.

    def on_trial_result(self, tune_controller: TrialSet, trial: Trial, result: dict[str, Any]) -> str:
        if (stage := self._stage_after(result)) <= self._stages[trial.trial_id]:
            return self.CONTINUE
        self._enter(tune_controller, trial, stage)
        return self.PAUSE

    def _stage_after(self, result: dict[str, Any]) -> int:
        return bisect.bisect_right(self._starts, rankable(result.get(_ITERATION)) or 0, lo=1) - 1

    def _enter(self, trial_set: TrialSet, trial: Trial, stage: int) -> None:
        self._stages[trial.trial_id] = stage
        trial_set.set_config(trial, self._configs[stage])


def _read(path: str) -> Schedule:
    folder, name = os.path.split(path if "://" in path else os.path.abspath(path))
    try:
        schedule: Schedule = []
        previous = None
        for trial, donor, _, at, old, new in map(json.loads, open_storage(folder).get(name).splitlines()):
            if donor != previous:  # Ray leaves in changes that a later takeover has made void.
                schedule = [(0, dict(old))]
            schedule, previous = _continued(schedule, at, dict(new)), trial
    except MissingObjectError:
        raise SpecError(f"there is no policy file {path}") from None
    except (TypeError, ValueError) as error:
        raise SpecError(f"{path} is not a policy file of population based training: {error}") from None
    if not schedule:
        raise SpecError(f"the policy file {path} is empty")
    return schedule
