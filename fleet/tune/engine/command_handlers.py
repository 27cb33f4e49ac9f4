"""Applies the policy's commands: changes trials, notifies the searcher and scheduler, and collects the effects."""

import math
from typing import Any

from fleet.model import effects, layout
from fleet.model.errors import SpecError
from fleet.model.events import Amended, Halted, Unparked
from fleet.model.metrics import by_name, flatten, rankable
from fleet.model.spec import JobSpec
from fleet.store.documents import Document
from fleet.tune.engine.definition import Definition
from fleet.tune.engine.params import SpaceObjects
from fleet.tune.engine.state import SweepState
from fleet.tune.engine.trial_set import Command
from fleet.tune.engine.trial_spec import TrialSpecBuilder
from fleet.tune.experiment import Trial
from fleet.tune.schedulers.trial_scheduler import NO_CHECKPOINTS, Gate, gate_of
from fleet.tune.search import space as spaces


class CommandHandler:
    """Applies one step's commands. In a replay, which is not `live`, it builds no specs and calls no callbacks."""

    def __init__(
        self,
        definition: Definition,
        objects: SpaceObjects,
        state: SweepState,
        spec_builder: TrialSpecBuilder,
        *,
        live: bool,
    ) -> None:
        self._definition, self._objects, self._state, self._spec_builder = definition, objects, state, spec_builder
        self._live = live
        self._trial_set, self._algorithms = state.trial_set, state.algorithms
        self.effects: list[effects.Effect] = []
        self._waiting: Document | None = None
        self._save = False

    def apply(self, command: Command) -> None:
        trial = self._trial_set.get_trial(command.get("trial", ""))
        match command["op"]:
            case "create":
                self._create(command)
            case "exhaust":
                self._state.exhausted, self._trial_set.searching = True, False
            case "reopen":
                self._state.exhausted = False
            case "finish":
                self._state.finished = True
            case "abort":
                self._state.aborted = self._state.aborted or command
            case "warn" if command["text"] not in self._state.warned:
                self._state.warned.add(command["text"])
                self.effects.append(effects.Log(command["text"], warning=True))
            case "retry" if trial:
                self._retry(trial, from_scratch=command["afresh"])
            case _ if trial is None or trial.is_finished():
                pass
            case "launch":
                self._launch(trial, command["job"], command["folder"])
            case "stop":
                trial._cut_short = not command["done"]
                self._stop(trial)
            case "park":
                self._park(trial)
            case "resume" if trial.status == Trial.PAUSED:
                self._resume(trial)
            case "amend":
                self._amend(trial, command)
            case "decline":
                self._cancel_exploit(trial, f"the checkpoint of trial {command['donor']}")
            case "save":
                self._save |= self._is_waiting(trial)

    def hold_report(self, result: Document) -> None:
        """Note that a trial is blocked in this report until it is halted or released."""
        self._waiting, self._save = result, False

    def release_report(self, trial: Trial) -> None:
        catching_up = self._gate_to_catch_up(trial)
        if self._waiting and not catching_up and (trial.is_finished() or trial._parking):
            self._halt(trial, final=trial.is_finished())  # The earlier halt did not name this report.
        elif self._waiting and self._live:
            verdict = {"gate": catching_up or self._gate(trial), "save": self._save}
            self.effects.append(effects.Verdict(self._waiting["token"], self._waiting["index"], verdict))
        self._waiting = None

    def finish_trial(self, trial: Trial, status: str, *, has_result: bool) -> None:
        """Tell the searcher and the scheduler that the trial has ended. Nothing else does so.

        `has_result` says whether the trial's last result counts.
        """
        self._trial_set._set_status(trial, status)
        scheduler, result = self._algorithms.scheduler, trial._ranked if has_result else None
        if status == Trial.ERROR:
            scheduler.on_trial_error(self._trial_set, trial)
        elif result is None:
            scheduler.on_trial_remove(self._trial_set, trial)
        else:
            scheduler.on_trial_complete(self._trial_set, trial, flat_result(result))
        if trial._searched:
            trial._searched = False
            self._algorithms.searcher.on_trial_complete(
                trial.trial_id, result and flat_result(result), error=result is None
            )
        elif trial._foreign and result:
            self._add_evaluated_point(trial, flat_result(result))

    def call_hooks(self, hook: str, **arguments: Any) -> None:
        for callback in self._definition.callbacks if self._live else ():
            getattr(callback, hook)(
                iteration=self._state.steps + self._state.idle_steps, trials=self._trial_set.trials, **arguments
            )

    def log(self, text: str) -> None:
        self.effects.append(effects.Log(text))

    def _add_evaluated_point(self, trial: Trial, result: Document) -> None:
        searcher, trial._foreign = self._algorithms.searcher, False
        metric = searcher.metric or self._definition.tune_config.metric
        value: Any = list(map(result.get, metric)) if isinstance(metric, list | tuple) else result.get(metric or "")
        try:
            searcher.add_evaluated_point(trial.config, value)
        except (NotImplementedError, SpecError):
            self._state.searcher_lacks_history = True

    def _create(self, command: Command) -> None:
        trial = Trial(command["trial"], {}, trial_name=command["name"], trainable_name=self._definition.trainable_name)
        self._configure(trial, command)
        self._trial_set._add(trial)
        self._state.backlog.append(trial)
        self._algorithms.scheduler.on_trial_add(self._trial_set, trial)

    def _configure(self, trial: Trial, command: Command) -> None:
        trial.config = self._objects.decode(command["params"], command.get("pickled"))
        trial.evaluated_params = spaces.varying(self._definition.space, trial.config)
        trial.experiment_tag = spaces.tag(trial.evaluated_params)

    def _retry(self, trial: Trial, *, from_scratch: bool) -> None:
        self._trial_set._set_status(trial, Trial.PENDING)
        trial.error, trial._cut_short = None, False
        if from_scratch:
            trial._checkpoint = trial._borrowed = trial._folder = trial._ranked = None
            trial._own_checkpoint = trial._own_config = None
            trial.last_result = {}
        self._state.backlog.append(trial)
        self._algorithms.scheduler.on_trial_add(self._trial_set, trial)

    def _launch(self, trial: Trial, job_id: str, folder: str) -> None:
        trial.job_id, trial._folder, trial._attempt, trial._rebased = job_id, folder, 0, 0
        trial._stopped_at = None
        self._state.jobs[job_id] = self._state.active[job_id] = trial
        trial.path = layout.join(self._spec_builder.home, layout.job(folder))
        if self._live:
            rebased = trial._borrowed is not None and trial._borrowed == trial._checkpoint
            self.effects.append(effects.Launch(job_id, self._spec(trial, borrowing=rebased), folder, rebased))

    def _stop(self, trial: Trial) -> None:
        if trial.job_id in self._state.jobs:
            self._halt(trial, final=True)
        self.finish_trial(trial, Trial.TERMINATED, has_result=True)
        if trial.job_id not in self._state.jobs:
            self.call_hooks("on_trial_complete", trial=trial)

    def _park(self, trial: Trial) -> None:
        if trial.job_id not in self._state.jobs:
            self.mark_paused(trial)
        elif trial.status != Trial.PAUSED and not trial._parking:
            trial._parking = True
            self._halt(trial, final=False)

    def mark_paused(self, trial: Trial) -> None:
        """Mark the trial as paused, now that it holds no resources and its last checkpoint is committed."""
        trial._parking = False
        self._state.active.pop(trial.job_id or "", None)
        if trial.status != Trial.PAUSED:
            self._trial_set._set_status(trial, Trial.PAUSED)
            if trial._searched:
                self._algorithms.searcher.on_pause(trial.trial_id)

    def _resume(self, trial: Trial) -> None:
        self._trial_set._set_status(trial, Trial.PENDING)
        if trial.job_id and trial.job_id in self._state.jobs:
            self._state.active[trial.job_id] = trial
            self.effects.append(Unparked(trial.job_id))
        else:
            self._state.backlog.append(trial)
        if trial._searched:
            self._algorithms.searcher.on_unpause(trial.trial_id)
        if trial.last_result and trial._checkpoint is None:
            self._trial_set.warn(NO_CHECKPOINTS)

    def _amend(self, trial: Trial, command: Command) -> None:
        former_config = trial.config
        self._configure(trial, command)
        donor = self._trial_set.get_trial(command.get("donor") or "")
        if donor:
            trial._checkpoint = trial._borrowed = command.get("checkpoint", donor._checkpoint)
            trial._rebased, trial._former_config = trial._attempt, former_config
            self.log(f"trial {trial.trial_id} takes over from {donor.trial_id}, with {trial.experiment_tag}")
        elif command.get("revert"):
            self._cancel_exploit(trial, f"the checkpoint {trial._borrowed}")
            trial._checkpoint, trial._borrowed = trial._own_checkpoint, None
        if self._live and trial.job_id and trial.job_id in self._state.jobs:
            spec = self._spec(trial, borrowing=trial._borrowed is not None)
            self.effects.append(Amended(trial.job_id, spec, donor.job_id if donor else None))

    def _cancel_exploit(self, trial: Trial, lost: str) -> None:
        self._algorithms.scheduler._on_exploit_undone(trial)
        text = f"{lost} is gone, so trial {trial.trial_id} does not take it over, and keeps its own config and progress"
        self.effects.append(effects.Log(text, warning=True))

    def _halt(self, trial: Trial, *, final: bool) -> None:
        assert trial.job_id
        where: tuple[int, int] = (0, 0)
        if self._waiting and self._is_waiting(trial):
            if final and (iteration := _iteration(self._waiting)) is not None:
                trial._stopped_at = self._waiting["attempt"], iteration
            where, self._waiting = (self._waiting["attempt"], self._waiting["index"]), None
        self.effects.append(Halted(trial.job_id, final, *where))

    def _gate_to_catch_up(self, trial: Trial) -> Gate:
        """Return the gate for a stopped trial that lost its last checkpoint with its node, and must redo that work."""
        if not (self._waiting and trial._stopped_at):
            return None
        (attempt, goal), reached = trial._stopped_at, _iteration(self._waiting)
        is_behind = self._waiting["attempt"] > attempt and reached is not None and reached < goal
        return {"training_iteration": goal} if is_behind else None

    def _is_waiting(self, trial: Trial) -> bool:
        return self._waiting is not None and self._waiting["job"] == trial.job_id

    def _spec(self, trial: Trial, *, borrowing: bool) -> JobSpec:
        encoded = self._objects.encode(trial.config)
        return self._spec_builder.spec(trial, encoded, self._gate(trial), trial._borrowed if borrowing else None)

    def _gate(self, trial: Trial) -> Gate:
        if trial.is_finished() or trial._parking:
            return {}
        # A callback may ask for a checkpoint of any result, and the trial must still be there to save it.
        may_save = self._definition.saves_on_request and self._definition.has_hook("on_trial_result")
        wanted = None if self._algorithms.stopper or may_save else gate_of(self._algorithms.scheduler, trial)
        if wanted is None:
            return None
        gate = dict(self._definition.thresholds)
        gate |= {name: min(at, gate.get(name, at)) for name, at in wanted.items()}
        return None if -math.inf in gate.values() else {name: float(at) for name, at in gate.items() if at < math.inf}


def _iteration(row: Document) -> float | None:
    return rankable(row["metrics"].get("training_iteration"))


def flat_result(result: Document) -> Document:
    """Return a result as searchers, schedulers and stoppers get it, with nested values also under `"val/loss"`."""
    config = {"config": result["config"]}
    return {**result, **by_name({**result, "config": None}), **config, **flatten(config)}
