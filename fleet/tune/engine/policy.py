"""A sweep's policy: the journal's rows in, effects out, and no I/O but a live step's questions to its `Inventory`.

A step hears some rows, and then fills whatever room there is. Searchers, schedulers and stoppers only ever lead to
commands, and only rows and commands change a trial. The commands go on the step's tape. A replay consults the
advisers again, for the sake of their state, but follows the tape whatever they say this time.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fleet.model import layout
from fleet.model.errors import TuneError
from fleet.model.events import Lent
from fleet.store.documents import Document
from fleet.tune.engine.checkpoint_loans import Loans
from fleet.tune.engine.command_handlers import Clerk
from fleet.tune.engine.definition import Definition
from fleet.tune.engine.effects import Effect
from fleet.tune.engine.params import Objects
from fleet.tune.engine.row_handlers import Hearing
from fleet.tune.engine.state import Memory
from fleet.tune.engine.trial_set import Command
from fleet.tune.engine.trial_spec import Pattern
from fleet.tune.experiment import Trial
from fleet.tune.runtime.storage_queries import Inventory
from fleet.tune.search import space as spaces
from fleet.tune.search.searcher import Searcher

Tape = dict[str, list[Command]]
"""The commands of a step, in order, by the point at which they were given.

`2.0` is the first point after its third row; those after the last row are numbered as if there were one more. Stored
tapes rely only on that row's number: within it, whatever a replay has not got to is carried out at its end.
"""

_AHEAD = 16
_ASK_AGAIN_S = 1.0


@dataclass(frozen=True)
class Outcome:
    tape: Tape
    effects: list[Effect]


class Policy:
    def __init__(self, definition: Definition, pattern: Pattern) -> None:
        self.definition, self._pattern = definition, pattern
        self.objects = Objects(definition.space)
        self.diverged = False
        """In a replay, an adviser has said something other than it did the first time."""
        self.forget()

    def forget(self) -> None:
        self.remember(Memory(self.objects.loads(self.definition.advisers)))

    def remember(self, memory: Memory) -> None:
        self.memory, self._loans = memory, Loans(memory.roster)

    @property
    def over(self) -> bool:
        return self.memory.finished or self.memory.aborted is not None

    @property
    def total_trials(self) -> int | None:
        return self.memory.advisers.searcher.total_trials(self.definition.tune_config.num_samples)

    @property
    def patience_s(self) -> float:
        """How long the next step can wait if nothing happens."""
        memory = self.memory
        if memory.paused or memory.ending or (memory.exhausted and not memory.roster.has_live_trials()):
            return math.inf
        polling = memory.advisers.stopper or not (memory.exhausted or memory.roster.searching)
        return min(_ASK_AGAIN_S if polling else math.inf, self.definition.tune_config._budget_s - memory.elapsed_s)

    def step(self, rows: Sequence[Document], now: float, inventory: Inventory) -> Outcome:
        self._inventory: Inventory | None = inventory
        self._run(Clerk(self.definition, self.objects, self.memory, self._pattern, live=True), rows, now, None)
        lent = self._loans.changed(rows, (command for commands in self._tape.values() for command in commands))
        # It goes first, since the effects that follow may set a donor going.
        news = [] if lent is None else [Lent(self._pattern.sweep_id, lent)]
        return Outcome(self._tape, [*news, *self._clerk.effects])

    def idle(self) -> None:
        """A step with no news, for callbacks that watch the clock. It decides nothing, so it needs no record."""
        clerk = Clerk(self.definition, self.objects, self.memory, self._pattern, live=True)
        clerk.call("on_step_begin")
        clerk.call("on_step_end")
        self.memory.idle_steps += 1

    def replay(self, rows: Sequence[Document], now: float, tape: Tape) -> None:
        self._inventory = None
        self._run(Clerk(self.definition, self.objects, self.memory, self._pattern, live=False), rows, now, tape)

    def _run(self, clerk: Clerk, rows: Sequence[Document], now: float, recorded: Tape | None) -> None:
        memory = self.memory
        if self.over and not any(row["kind"] == "submitted" for row in rows):
            raise TuneError("the sweep has ended, so it has no more steps")
        self._clerk, self._recorded, self._row, self._point = clerk, recorded, 0, 0
        self._tape: Tape = {}
        if memory.clock is not None and not memory.paused and all(row["kind"] != "submitted" for row in rows):
            memory.elapsed_s += max(0.0, now - memory.clock)
        memory.clock = now
        clerk.call("on_step_begin")
        hearing = Hearing(self.definition, memory, clerk, self._settle)
        for row in rows:
            hearing.hear(row)
            self._next_row()
        if memory.restoring:
            self._restore()
        if not (memory.aborted or memory.paused or memory.ending):
            self._end_early()
            self._fill()
            self._end()
        self._next_row()
        clerk.call("on_step_end")
        memory.steps += 1

    def _next_row(self) -> None:
        """With other limits, or in another release, a replay may pass fewer points than the step first did."""
        for point, commands in (self._recorded or {}).items():
            row, _, position = point.partition(".")
            if int(row) == self._row and int(position) >= self._point:
                self._carry_out(commands)
                self.memory.roster._asked.clear()
        self._row, self._point = self._row + 1, 0

    def _settle(self) -> None:
        """Carry out what has been asked for, and whatever that leads the advisers to ask for."""
        roster = self.memory.roster
        while True:
            point, commands, roster._asked = f"{self._row}.{self._point}", list(map(self._written, roster._asked)), []
            self._point += 1
            if self._recorded is not None:
                advised, commands = commands, self._recorded.get(point, [])
                self.diverged |= _gist(advised) != _gist(commands)
            if not commands:
                return
            self._tape[point] = commands
            self._carry_out(commands)

    def _carry_out(self, commands: list[Command]) -> None:
        for command in commands:
            self._clerk.apply(command)
            if command["op"] == "create" and self._predates_advisers:
                self._introduce(self.memory.roster.trials[-1])

    def _introduce(self, trial: Trial) -> None:
        """A new searcher is asked for each earlier trial. If it suggests another, it must not get this one's result."""
        searcher = self.memory.advisers.searcher
        suggestion = searcher.suggest(trial.trial_id)
        if not searcher.adaptive:
            return
        if isinstance(suggestion, Mapping):
            config = spaces.complete(self.definition.space, suggestion)
            ours, theirs = (spaces.replaced(each, self.definition.corrections) for each in (config, trial.config))
            if self.objects.shown(ours) == self.objects.shown(theirs):
                return
            searcher.on_trial_complete(trial.trial_id, None, error=True)
        trial._searched, trial._foreign = False, True

    @property
    def _predates_advisers(self) -> bool:
        """The step was taken with other advisers and limits, so only its tape says when the searcher was asked."""
        return self._recorded is not None and self.memory.runs <= self.definition.renewed_after

    def _written(self, command: Command) -> Command:
        if self._inventory and (donor := self.memory.roster.get_trial(command.get("donor", ""))):
            command["checkpoint"] = donor._checkpoint and self._inventory.reserve(donor._checkpoint)
            if not command["checkpoint"]:
                return {"op": "decline", "trial": command["trial"], "donor": donor.trial_id}
        if "config" not in command:
            return command
        config = command.pop("config")
        return {
            **command,
            **self.objects.encode(config),
            "searched": list(spaces.varying(self.definition.space, config)),
        }

    def _restore(self) -> None:
        """The earlier jobs are gone. Trials that had work left get new ones as room allows."""
        memory, roster, definition = self.memory, self.memory.roster, self.definition
        memory.restoring, memory.jobs, memory.active = False, {}, {}
        memory.backlog.clear()
        if definition.renewed_after and memory.exhausted:
            roster._ask("reopen")  # There may be more samples now, or more time.
        for trial in roster.get_live_trials():
            trial._held = False
            if trial._parking:
                self._clerk.rest(trial)
            elif trial.status != Trial.PAUSED:
                roster._set(trial, Trial.PENDING)
                memory.backlog.append(trial)
        for trial in roster.trials:
            again = trial.status == Trial.ERROR and definition.errored is not None
            goes_on = again or (definition.resume_unfinished and not trial.is_finished())
            if again:
                roster._ask("retry", trial, afresh=definition.errored == "restart")
            elif not (goes_on or trial.is_finished()):
                roster.stop_trial(trial)
            if definition.corrections and goes_on:
                roster._ask("amend", trial, config=spaces.replaced(trial.config, definition.corrections))
        self._settle()

    def _end_early(self) -> None:
        memory, stopper = self.memory, self.memory.advisers.stopper
        if stopper:
            stopper._on_clock(memory.elapsed_s)
        spent = memory.elapsed_s >= self.definition.tune_config._budget_s
        if (spent or (stopper and stopper.stop_all())) and (memory.roster.has_live_trials() or not memory.exhausted):
            self._clerk.say("the sweep's time budget is spent" if spent else "the stopper ends the sweep")
            memory.roster._ask("exhaust")
            for trial in memory.roster.get_live_trials():
                memory.roster.stop_trial(trial)
        self._settle()

    def _fill(self) -> None:
        memory, roster = self.memory, self.memory.roster
        roster.searching = not memory.exhausted
        while True:
            if not memory.exhausted and len(roster.trials) >= _or_endless(self.total_trials):
                roster._ask("exhaust")
            if self._has_room():
                self._ask_for_launch()
            if self._changes_anything():
                continue
            if not (roster.searching and self._has_room()):
                break
            if not self._predates_advisers:
                self._ask_searcher()
            roster.searching &= self._changes_anything() and not memory.exhausted

    def _has_room(self) -> bool:
        tuning, advisers = self.definition.tune_config, self.memory.advisers
        # Asking ahead keeps the fleet busy, but wastes what could have been learnt meanwhile.
        ahead = tuning.max_pending_trials or (1 if advisers.searcher.adaptive or advisers.scheduler.pauses else _AHEAD)
        statuses = [trial.status for trial in self.memory.active.values() if not trial._held]
        return len(statuses) < (tuning.max_concurrent_trials or math.inf) and statuses.count(Trial.PENDING) < ahead

    def _changes_anything(self) -> bool:
        memory, roster = self.memory, self.memory.roster
        before = len(memory.active), len(memory.backlog), len(roster._unfinished), memory.exhausted
        self._settle()
        return before != (len(memory.active), len(memory.backlog), len(roster._unfinished), memory.exhausted)

    def _ask_for_launch(self) -> None:
        memory, roster = self.memory, self.memory.roster
        while memory.backlog:
            trial = memory.backlog.popleft()
            if trial.status == Trial.PENDING and trial.job_id not in memory.jobs:
                self._revert_if_loan_is_gone(trial)
                job_id = self._unused_job_id(trial)
                roster._ask("launch", trial, job=job_id, folder=trial._folder or job_id)
                return
        chosen = memory.advisers.scheduler.choose_trial_to_run(roster)
        if chosen is not None and chosen.status == Trial.PAUSED:
            roster._ask("resume", chosen)

    def _unused_job_id(self, trial: Trial) -> str:
        """A trial whose making Redis has lost may have left files under the usual id, perhaps of another config."""
        prefix, number = self.memory.job_prefix, trial.trial_id.rpartition("-")[2]
        job_id, repeats = f"{prefix}-{number}", itertools.count(1)
        while self._inventory and self._inventory.is_taken(job_id):
            taken, job_id = job_id, f"{prefix}-r{next(repeats)}-{number}"
            self._clerk.say(
                f"{layout.join(self._pattern.home, layout.job(taken))} belongs to a trial that Redis has lost. "
                f"Its files are kept, and trial {trial.trial_id} runs as job {job_id}"
            )
        return job_id

    def _revert_if_loan_is_gone(self, trial: Trial) -> None:
        """Between two runs of a sweep, `fleet gc` or its user may have deleted a borrowed checkpoint."""
        lent = trial._borrowed if trial._borrowed == trial._checkpoint else None
        if lent and self._inventory and not self._inventory.has_checkpoint(lent):
            config = spaces.replaced(trial._own_config or trial.config, self.definition.corrections)
            self.memory.roster._ask("amend", trial, config=config, revert=True)

    def _ask_searcher(self) -> None:
        definition, roster = self.definition, self.memory.roster
        number = f"{len(roster.trials):05d}"
        trial_id = f"{self.memory.trial_prefix}-{number}"
        suggestion: Any = self.memory.advisers.searcher.suggest(trial_id)
        if suggestion == Searcher.FINISHED:
            roster._ask("exhaust")
        elif suggestion is not None:
            config = spaces.replaced(spaces.complete(definition.space, suggestion), definition.corrections)
            searched = spaces.varying(definition.space, config)
            draft = Trial(trial_id, config, searched, spaces.tag(searched))
            creator = definition.tune_config.trial_name_creator
            name = str(creator(draft)) if creator else "_".join(filter(None, (number, draft.experiment_tag)))
            roster._ask("create", draft, config=config, name=name)

    def _end(self) -> None:
        memory, roster = self.memory, self.memory.roster
        if memory.exhausted and not (memory.active or memory.backlog):
            # With nothing running, there will be no news to change the scheduler's mind about those it has paused.
            for trial in roster.get_live_trials():
                roster.stop_trial(trial)
            self._settle()
            if not memory.jobs:
                roster._ask("finish")
                self._settle()


def _or_endless(count: int | None) -> float:
    return math.inf if count is None else count


def _gist(commands: list[Command]) -> list[object]:
    """The commands that can only have come from the advisers."""
    return [(c["op"], c["trial"], str(c.get("params"))) for c in commands if c["op"] in ("create", "park", "resume")]
