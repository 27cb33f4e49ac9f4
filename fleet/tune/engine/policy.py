"""A sweep's policy: turns the journal's rows into effects. Its only I/O is a live step's `StorageQueries`.

A step handles a batch of rows, and then starts as many trials as it may. Searchers, schedulers and stoppers can only
request commands, and only rows and commands change a trial. Each step's commands are recorded in the journal. A replay
calls the algorithms again to rebuild their state, but applies the recorded commands whatever they request this time.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fleet.model import layout
from fleet.model.effects import Effect
from fleet.model.errors import TuneError
from fleet.model.events import Lent
from fleet.store.documents import Document
from fleet.tune.engine.checkpoint_loans import Loans
from fleet.tune.engine.command_handlers import CommandHandler
from fleet.tune.engine.definition import Definition
from fleet.tune.engine.params import SpaceObjects
from fleet.tune.engine.row_handlers import RowHandler
from fleet.tune.engine.state import SweepState
from fleet.tune.engine.trial_set import Command
from fleet.tune.engine.trial_spec import TrialSpecBuilder
from fleet.tune.experiment import Trial
from fleet.tune.runtime.storage_queries import StorageQueries
from fleet.tune.search import space as spaces
from fleet.tune.search.searcher import Searcher

CommandLog = dict[str, list[Command]]
"""A step's commands in order, keyed by the point at which they were requested. The journal stores this as `tape`.

`2.0` is the first point after the step's third row. Points after the last row are numbered as if there were one more.
A replay relies only on the row's number: commands at points that it does not reach are applied at the end of the row.
"""

_DEFAULT_MAX_PENDING = 16
_POLL_S = 1.0


@dataclass(frozen=True)
class StepResult:
    commands: CommandLog
    effects: list[Effect]


class Policy:
    def __init__(self, definition: Definition, spec_builder: TrialSpecBuilder) -> None:
        self.definition, self._spec_builder = definition, spec_builder
        self.objects = SpaceObjects(definition.space)
        self.diverged = False
        """Whether an algorithm has requested something else in a replay than it did the first time."""
        self.reset()

    def reset(self) -> None:
        self.load_state(SweepState(self.objects.loads(self.definition.algorithms)))

    def load_state(self, state: SweepState) -> None:
        self.state, self._loans = state, Loans(state.trial_set)

    @property
    def has_ended(self) -> bool:
        return self.state.finished or self.state.aborted is not None

    @property
    def total_trials(self) -> int | None:
        return self.state.algorithms.searcher.total_trials(self.definition.tune_config.num_samples)

    @property
    def pending_trials(self) -> int:
        return sum(trial.status == Trial.PENDING and not trial._held for trial in self.state.active.values())

    @property
    def max_wait_s(self) -> float:
        """How long the next step can wait if nothing happens."""
        state = self.state
        if state.paused or state.ending or (state.exhausted and not state.trial_set.has_live_trials()):
            return math.inf
        polling = state.algorithms.stopper or not (state.exhausted or state.trial_set.searching)
        return min(_POLL_S if polling else math.inf, self.definition.tune_config._budget_s - state.elapsed_s)

    def step(self, rows: Sequence[Document], now: float, queries: StorageQueries) -> StepResult:
        self._run(rows, now, queries, recorded=None)
        lent = self._loans.changed(rows, (command for commands in self._commands.values() for command in commands))
        # Loans go first, since the effects that follow may resume a donor, whose retention deletes checkpoints.
        loan_events = [] if lent is None else [Lent(self._spec_builder.sweep_id, lent)]
        return StepResult(self._commands, [*loan_events, *self._handler.effects])

    def idle(self) -> None:
        """Call the step hooks, for callbacks that watch the clock. This decides nothing, so it is not recorded."""
        handler = CommandHandler(self.definition, self.objects, self.state, self._spec_builder, live=True)
        handler.call_hooks("on_step_begin")
        handler.call_hooks("on_step_end")
        self.state.idle_steps += 1

    def replay(self, rows: Sequence[Document], now: float, recorded: CommandLog) -> None:
        self._run(rows, now, queries=None, recorded=recorded)

    def _run(
        self, rows: Sequence[Document], now: float, queries: StorageQueries | None, recorded: CommandLog | None
    ) -> None:
        state = self.state
        if self.has_ended and not any(row["kind"] == "submitted" for row in rows):
            raise TuneError("the sweep has ended, so it has no more steps")
        handler = CommandHandler(self.definition, self.objects, state, self._spec_builder, live=recorded is None)
        self._handler, self._queries, self._recorded = handler, queries, recorded
        self._row = self._point = 0
        self._commands: CommandLog = {}
        if state.clock is not None and not state.paused and all(row["kind"] != "submitted" for row in rows):
            state.elapsed_s += max(0.0, now - state.clock)
        state.clock = now
        handler.call_hooks("on_step_begin")
        row_handler = RowHandler(self.definition, state, handler, self._apply_requests)
        for row in rows:
            row_handler.handle(row)
            self._next_row()
        if state.restoring:
            self._restore()
        if not (state.aborted or state.paused or state.ending):
            self._stop_if_due()
            self._start_trials()
            self._finish_if_done()
        self._next_row()
        handler.call_hooks("on_step_end")
        state.steps += 1

    def _next_row(self) -> None:
        """Apply the row's remaining commands. With other limits, or in another release, a replay skips some points."""
        for point, commands in (self._recorded or {}).items():
            row, _, position = point.partition(".")
            if int(row) == self._row and int(position) >= self._point:
                self._apply(commands)
                self.state.trial_set._requests.clear()
        self._row, self._point = self._row + 1, 0

    def _apply_requests(self) -> None:
        """Apply the requested commands, and any that the algorithms request in response."""
        trial_set = self.state.trial_set
        while True:
            point, commands = f"{self._row}.{self._point}", list(map(self._serialized, trial_set._requests))
            trial_set._requests = []
            self._point += 1
            if self._recorded is not None:
                requested, commands = commands, self._recorded.get(point, [])
                self.diverged |= _algorithm_decisions(requested) != _algorithm_decisions(commands)
            if not commands:
                return
            self._commands[point] = commands
            self._apply(commands)

    def _apply(self, commands: list[Command]) -> None:
        for command in commands:
            self._handler.apply(command)
            if command["op"] == "create" and self._predates_algorithms:
                self._replay_suggestion(self.state.trial_set.trials[-1])

    def _replay_suggestion(self, trial: Trial) -> None:
        """Ask a new searcher for an earlier trial. If it suggests another config, it must not get this result."""
        searcher = self.state.algorithms.searcher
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
    def _predates_algorithms(self) -> bool:
        """Whether the step had other algorithms and limits, so only its commands show when the searcher was asked."""
        return self._recorded is not None and self.state.runs <= self.definition.renewed_after

    def _serialized(self, command: Command) -> Command:
        if self._queries and (donor := self.state.trial_set.get_trial(command.get("donor", ""))):
            command["checkpoint"] = donor._checkpoint and self._queries.reserve(donor._checkpoint)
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
        """Begin a restored run. The earlier jobs are gone, so trials with work left get new ones."""
        state, trial_set, definition = self.state, self.state.trial_set, self.definition
        state.restoring, state.jobs, state.active = False, {}, {}
        state.backlog.clear()
        if definition.renewed_after and state.exhausted:
            trial_set._request("reopen")  # There may be more samples now, or more time.
        for trial in trial_set.get_live_trials():
            trial._held = False
            if trial._parking:
                self._handler.mark_paused(trial)
            elif trial.status != Trial.PAUSED:
                trial_set._set_status(trial, Trial.PENDING)
                state.backlog.append(trial)
        for trial in trial_set.trials:
            again = trial.status == Trial.ERROR and definition.errored is not None
            goes_on = again or (definition.resume_unfinished and not trial.is_finished())
            if again:
                trial_set._request("retry", trial, afresh=definition.errored == "restart")
            elif not (goes_on or trial.is_finished()):
                trial_set.stop_trial(trial)
            if definition.corrections and goes_on:
                trial_set._request("amend", trial, config=spaces.replaced(trial.config, definition.corrections))
        self._apply_requests()

    def _stop_if_due(self) -> None:
        state, stopper = self.state, self.state.algorithms.stopper
        if stopper:
            stopper._on_clock(state.elapsed_s)
        spent = state.elapsed_s >= self.definition.tune_config._budget_s
        if (spent or (stopper and stopper.stop_all())) and (state.trial_set.has_live_trials() or not state.exhausted):
            self._handler.log("the sweep's time budget is spent" if spent else "the stopper ends the sweep")
            state.trial_set._request("exhaust")
            for trial in state.trial_set.get_live_trials():
                state.trial_set.stop_trial(trial)
        self._apply_requests()

    def _start_trials(self) -> None:
        state, trial_set = self.state, self.state.trial_set
        trial_set.searching = not state.exhausted
        while True:
            if not state.exhausted and (total := self.total_trials) is not None and len(trial_set.trials) >= total:
                trial_set._request("exhaust")
            if self._can_start_more():
                self._request_launch()
            if self._requests_change_anything():
                continue
            if not (trial_set.searching and self._can_start_more()):
                break
            if not self._predates_algorithms:
                self._request_suggestion()
            trial_set.searching &= self._requests_change_anything() and not state.exhausted

    def _can_start_more(self) -> bool:
        tuning, algorithms = self.definition.tune_config, self.state.algorithms
        # Queueing trials keeps the fleet busy, but they are chosen without the results that arrive meanwhile.
        max_pending = tuning.max_pending_trials or (
            1 if algorithms.searcher.adaptive or algorithms.scheduler.pauses else _DEFAULT_MAX_PENDING
        )
        statuses = [trial.status for trial in self.state.active.values() if not trial._held]
        return (
            len(statuses) < (tuning.max_concurrent_trials or math.inf) and statuses.count(Trial.PENDING) < max_pending
        )

    def _requests_change_anything(self) -> bool:
        state, trial_set = self.state, self.state.trial_set
        before = len(state.active), len(state.backlog), len(trial_set._unfinished), state.exhausted
        self._apply_requests()
        return before != (len(state.active), len(state.backlog), len(trial_set._unfinished), state.exhausted)

    def _request_launch(self) -> None:
        state, trial_set = self.state, self.state.trial_set
        while state.backlog:
            trial = state.backlog.popleft()
            if trial.status == Trial.PENDING and trial.job_id not in state.jobs:
                self._revert_if_loan_is_gone(trial)
                job_id = self._unused_job_id(trial)
                trial_set._request("launch", trial, job=job_id, folder=trial._folder or job_id)
                return
        chosen = state.algorithms.scheduler.choose_trial_to_run(trial_set)
        if chosen is not None and chosen.status == Trial.PAUSED:
            trial_set._request("resume", chosen)

    def _unused_job_id(self, trial: Trial) -> str:
        """Choose a job id. A trial that Redis has lost may have left another config's files under the usual id."""
        prefix, number = self.state.job_prefix, trial.trial_id.rpartition("-")[2]
        job_id, repeats = f"{prefix}-{number}", itertools.count(1)
        while self._queries and self._queries.is_taken(job_id):
            taken, job_id = job_id, f"{prefix}-r{next(repeats)}-{number}"
            self._handler.log(
                f"{layout.join(self._spec_builder.home, layout.job(taken))} belongs to a trial that Redis has lost, or "
                f"to another job. Its files are kept, and trial {trial.trial_id} runs as job {job_id}"
            )
        return job_id

    def _revert_if_loan_is_gone(self, trial: Trial) -> None:
        """Between two runs of a sweep, `fleet gc` or its user may have deleted a borrowed checkpoint."""
        lent = trial._borrowed if trial._borrowed == trial._checkpoint else None
        if lent and self._queries and not self._queries.has_checkpoint(lent):
            config = spaces.replaced(trial._own_config or trial.config, self.definition.corrections)
            self.state.trial_set._request("amend", trial, config=config, revert=True)

    def _request_suggestion(self) -> None:
        definition, trial_set = self.definition, self.state.trial_set
        number = f"{len(trial_set.trials):05d}"
        trial_id = f"{self.state.trial_prefix}-{number}"
        suggestion: Any = self.state.algorithms.searcher.suggest(trial_id)
        if suggestion == Searcher.FINISHED:
            trial_set._request("exhaust")
        elif suggestion is not None:
            config = spaces.replaced(spaces.complete(definition.space, suggestion), definition.corrections)
            searched = spaces.varying(definition.space, config)
            draft = Trial(trial_id, config, searched, spaces.tag(searched), trainable_name=definition.trainable_name)
            creator = definition.tune_config.trial_name_creator
            name = str(creator(draft)) if creator else "_".join(filter(None, (number, draft.experiment_tag)))
            trial_set._request("create", draft, config=config, name=name)

    def _finish_if_done(self) -> None:
        state, trial_set = self.state, self.state.trial_set
        if state.exhausted and not (state.active or state.backlog):
            # With nothing running, no result will come that could make the scheduler resume a paused trial.
            for trial in trial_set.get_live_trials():
                trial_set.stop_trial(trial)
            self._apply_requests()
            if not state.jobs:
                trial_set._request("finish")
                self._apply_requests()


def _algorithm_decisions(commands: list[Command]) -> list[object]:
    """Return the commands that can only have come from the searcher or the scheduler."""
    return [(c["op"], c["trial"], str(c.get("params"))) for c in commands if c["op"] in ("create", "park", "resume")]
