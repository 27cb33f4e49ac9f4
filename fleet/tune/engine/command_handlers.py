"""Carrying out the policy's commands: changing trials, telling the advisers, and listing the effects."""

import math
from typing import Any

from fleet.model import layout
from fleet.model.errors import SpecError
from fleet.model.events import Amended, Halted, Unparked
from fleet.model.metrics import by_name, flatten, rankable
from fleet.model.spec import JobSpec
from fleet.store.documents import Document
from fleet.tune.engine import effects
from fleet.tune.engine.definition import Definition
from fleet.tune.engine.params import Objects
from fleet.tune.engine.state import Memory
from fleet.tune.engine.trial_set import Command
from fleet.tune.engine.trial_spec import Pattern
from fleet.tune.experiment import Trial
from fleet.tune.schedulers.trial_scheduler import NO_CHECKPOINTS, Gate, gate_of
from fleet.tune.search import space as spaces


class Clerk:
    """One for each step. In a replay, which is not `live`, it makes no specs and calls no callbacks."""

    def __init__(
        self, definition: Definition, objects: Objects, memory: Memory, pattern: Pattern, *, live: bool
    ) -> None:
        self._definition, self._objects, self._memory, self._pattern = definition, objects, memory, pattern
        self._live = live
        self._roster, self._advisers = memory.roster, memory.advisers
        self.effects: list[effects.Effect] = []
        self._waiting: Document | None = None
        self._save = False

    def apply(self, command: Command) -> None:
        trial = self._roster.get_trial(command.get("trial", ""))
        match command["op"]:
            case "create":
                self._create(command)
            case "exhaust":
                self._memory.exhausted, self._roster.searching = True, False
            case "reopen":
                self._memory.exhausted = False
            case "finish":
                self._memory.finished = True
            case "abort":
                self._memory.aborted = self._memory.aborted or command
            case "warn" if command["text"] not in self._memory.warned:
                self._memory.warned.add(command["text"])
                self.effects.append(effects.Say(command["text"], warning=True))
            case "retry" if trial:
                self._retry(trial, afresh=command["afresh"])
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
                self._forgo_exploit(trial, f"the checkpoint of trial {command['donor']}")
            case "save":
                self._save |= self._is_waiting(trial)

    def hold(self, result: Document) -> None:
        """The trial is waiting in this result, until it is halted or released."""
        self._waiting, self._save = result, False

    def release(self, trial: Trial) -> None:
        catching_up = self._gate_to_catch_up(trial)
        if self._waiting and not catching_up and (trial.is_finished() or trial._parking):
            self._halt(trial, final=trial.is_finished())  # The earlier halt did not name this report.
        elif self._waiting and self._live:
            verdict = {"gate": catching_up or self._gate(trial), "save": self._save}
            self.effects.append(effects.Proceed(self._waiting["token"], self._waiting["index"], verdict))
        self._waiting = None

    def conclude(self, trial: Trial, status: str, *, sound: bool) -> None:
        """The advisers hear of a trial's end here and nowhere else. `sound` says whether its result counts."""
        self._roster._set(trial, status)
        scheduler, result = self._advisers.scheduler, trial._ranked if sound else None
        if status == Trial.ERROR:
            scheduler.on_trial_error(self._roster, trial)
        elif result is None:
            scheduler.on_trial_remove(self._roster, trial)
        else:
            scheduler.on_trial_complete(self._roster, trial, flat(result))
        if trial._searched:
            trial._searched = False
            self._advisers.searcher.on_trial_complete(trial.trial_id, result and flat(result), error=result is None)
        elif trial._foreign and result:
            self._teach(trial, flat(result))

    def call(self, hook: str, **arguments: Any) -> None:
        for callback in self._definition.callbacks if self._live else ():
            getattr(callback, hook)(
                iteration=self._memory.steps + self._memory.idle_steps, trials=self._roster.trials, **arguments
            )

    def say(self, text: str) -> None:
        self.effects.append(effects.Say(text))

    def _teach(self, trial: Trial, result: Document) -> None:
        searcher, trial._foreign = self._advisers.searcher, False
        metric = searcher.metric or self._definition.tune_config.metric
        value: Any = list(map(result.get, metric)) if isinstance(metric, list | tuple) else result.get(metric or "")
        try:
            searcher.add_evaluated_point(trial.config, value)
        except (NotImplementedError, SpecError):
            self._memory.untaught = True

    def _create(self, command: Command) -> None:
        trial = Trial(command["trial"], {}, trial_name=command["name"])
        self._configure(trial, command)
        self._roster._add(trial)
        self._memory.backlog.append(trial)
        self._advisers.scheduler.on_trial_add(self._roster, trial)

    def _configure(self, trial: Trial, command: Command) -> None:
        trial.config = self._objects.decode(command["params"], command.get("pickled"))
        trial.evaluated_params = spaces.varying(self._definition.space, trial.config)
        trial.experiment_tag = spaces.tag(trial.evaluated_params)

    def _retry(self, trial: Trial, *, afresh: bool) -> None:
        self._roster._set(trial, Trial.PENDING)
        trial.error, trial._cut_short = None, False
        if afresh:
            trial._checkpoint = trial._borrowed = trial._folder = trial._ranked = None
            trial._own_checkpoint = trial._own_config = None
            trial.last_result = {}
        self._memory.backlog.append(trial)
        self._advisers.scheduler.on_trial_add(self._roster, trial)

    def _launch(self, trial: Trial, job_id: str, folder: str) -> None:
        trial.job_id, trial._folder, trial._attempt, trial._rebased = job_id, folder, 0, 0
        trial._stopped_at = None
        self._memory.jobs[job_id] = self._memory.active[job_id] = trial
        trial.path = layout.join(self._pattern.home, layout.job(folder))
        if self._live:
            rebased = trial._borrowed is not None and trial._borrowed == trial._checkpoint
            self.effects.append(effects.Launch(job_id, self._spec(trial, borrowing=rebased), trial.path, rebased))

    def _stop(self, trial: Trial) -> None:
        if trial.job_id in self._memory.jobs:
            self._halt(trial, final=True)
        self.conclude(trial, Trial.TERMINATED, sound=True)
        if trial.job_id not in self._memory.jobs:
            self.call("on_trial_complete", trial=trial)

    def _park(self, trial: Trial) -> None:
        if trial.job_id not in self._memory.jobs:
            self.rest(trial)
        elif trial.status != Trial.PAUSED and not trial._parking:
            trial._parking = True
            self._halt(trial, final=False)

    def rest(self, trial: Trial) -> None:
        """A trial counts as paused only once it holds nothing and its last checkpoint is committed."""
        trial._parking = False
        self._memory.active.pop(trial.job_id or "", None)
        if trial.status != Trial.PAUSED:
            self._roster._set(trial, Trial.PAUSED)
            if trial._searched:
                self._advisers.searcher.on_pause(trial.trial_id)

    def _resume(self, trial: Trial) -> None:
        self._roster._set(trial, Trial.PENDING)
        if trial.job_id and trial.job_id in self._memory.jobs:
            self._memory.active[trial.job_id] = trial
            self.effects.append(Unparked(trial.job_id))
        else:
            self._memory.backlog.append(trial)
        if trial._searched:
            self._advisers.searcher.on_unpause(trial.trial_id)
        if trial.last_result and trial._checkpoint is None:
            self._roster.warn(NO_CHECKPOINTS)

    def _amend(self, trial: Trial, command: Command) -> None:
        former_config = trial.config
        self._configure(trial, command)
        donor = self._roster.get_trial(command.get("donor") or "")
        if donor:
            trial._checkpoint = trial._borrowed = command.get("checkpoint", donor._checkpoint)
            trial._rebased, trial._former_config = trial._attempt, former_config
            self.say(f"trial {trial.trial_id} takes over from {donor.trial_id}, with {trial.experiment_tag}")
        elif command.get("revert"):
            self._forgo_exploit(trial, f"the checkpoint {trial._borrowed}")
            trial._checkpoint, trial._borrowed = trial._own_checkpoint, None
        if self._live and trial.job_id and trial.job_id in self._memory.jobs:
            spec = self._spec(trial, borrowing=trial._borrowed is not None)
            self.effects.append(Amended(trial.job_id, spec, donor.job_id if donor else None))

    def _forgo_exploit(self, trial: Trial, lost: str) -> None:
        self._advisers.scheduler._on_exploit_undone(trial)
        text = f"{lost} is gone, so trial {trial.trial_id} does not take it over, and keeps its own config and progress"
        self.effects.append(effects.Say(text, warning=True))

    def _halt(self, trial: Trial, *, final: bool) -> None:
        assert trial.job_id
        where: tuple[int, int] = (0, 0)
        if self._waiting and self._is_waiting(trial):
            if final and (iteration := _iteration(self._waiting)) is not None:
                trial._stopped_at = self._waiting["attempt"], iteration
            where, self._waiting = (self._waiting["attempt"], self._waiting["index"]), None
        self.effects.append(Halted(trial.job_id, final, *where))

    def _gate_to_catch_up(self, trial: Trial) -> Gate:
        """For a stopped trial that has lost its last checkpoint with its node, and has yet to get that far again."""
        if not (self._waiting and trial._stopped_at):
            return None
        (attempt, goal), reached = trial._stopped_at, _iteration(self._waiting)
        is_behind = self._waiting["attempt"] > attempt and reached is not None and reached < goal
        return {"training_iteration": goal} if is_behind else None

    def _is_waiting(self, trial: Trial) -> bool:
        return self._waiting is not None and self._waiting["job"] == trial.job_id

    def _spec(self, trial: Trial, *, borrowing: bool) -> JobSpec:
        encoded = self._objects.encode(trial.config)
        return self._pattern.spec(trial, encoded, self._gate(trial), trial._borrowed if borrowing else None)

    def _gate(self, trial: Trial) -> Gate:
        if trial.is_finished() or trial._parking:
            return {}
        # A callback may ask for a checkpoint of any result, and the trial must still be there to save it.
        may_save = self._definition.saves_on_request and self._definition.has_hook("on_trial_result")
        wanted = None if self._advisers.stopper or may_save else gate_of(self._advisers.scheduler, trial)
        if wanted is None:
            return None
        gate = dict(self._definition.thresholds)
        gate |= {name: min(at, gate.get(name, at)) for name, at in wanted.items()}
        return None if -math.inf in gate.values() else {name: float(at) for name, at in gate.items() if at < math.inf}


def _iteration(row: Document) -> float | None:
    return rankable(row["metrics"].get("training_iteration"))


def flat(result: Document) -> Document:
    """As searchers, schedulers and stoppers get it: nested values can also be had as `result["val/loss"]`."""
    config = {"config": result["config"]}
    return {**result, **by_name({**result, "config": None}), **config, **flatten(config)}
