"""Updates a sweep's state for each row of its journal, and passes results to the algorithms and callbacks."""

from collections.abc import Callable

from fleet.client.result import describe
from fleet.model.errors import TuneError
from fleet.model.metrics import by_name, flatten, has_reached
from fleet.store.documents import Document
from fleet.store.jobs.history import FINISHED
from fleet.system.terminal import cell
from fleet.train.trial_progress import INTERIM
from fleet.tune.engine.command_handlers import CommandHandler, flat_result
from fleet.tune.engine.definition import Definition
from fleet.tune.engine.state import SweepState
from fleet.tune.experiment import Trial
from fleet.tune.schedulers.trial_scheduler import NO_CHECKPOINTS, TrialScheduler


class FailFastError(TuneError):
    """A trial has failed, and ends its sweep."""


class NoTrialSucceededError(TuneError):
    """The sweep has run to its end, and has nothing but failures to show."""


class RowHandler:
    def __init__(
        self, definition: Definition, state: SweepState, handler: CommandHandler, apply_requests: Callable[[], None]
    ) -> None:
        self._definition, self._state, self._handler, self._apply_requests = definition, state, handler, apply_requests
        self._trial_set, self._algorithms = state.trial_set, state.algorithms

    def handle(self, row: Document) -> None:
        trial = self._state.jobs.get(row.get("job", ""))
        match row["kind"]:
            case "submitted":
                self._submitted(row)
            case "sweep":
                self._state.paused = row["paused"]
            case "result" if trial:
                self._result(trial, row)
            case "saved" if trial:
                self._saved(trial, row)
            case "trial" if trial:
                trial._held = row["held"]
                (self._ended if row["state"] in FINISHED else self._state_changed)(trial, row)
        self._apply_requests()

    def _submitted(self, row: Document) -> None:
        state = self._state
        state.restoring = bool(state.trial_prefix)
        state.runs += row["number"] == 1
        state.trial_prefix = state.trial_prefix or row["run"]
        # A journal that does not start here has been recovered from storage, and may lack jobs that it had made.
        state.job_prefix = row["run"] + (f"-r{int(row['time']) % 10**6}" if row["number"] > 1 else "")
        state.finished, state.ending, state.aborted = False, False, None
        state.paused &= row["number"] > 1

    def _saved(self, trial: Trial, row: Document) -> None:
        is_current = row["attempt"] > trial._rebased
        trial._own_checkpoint, trial._own_config = row["path"], trial.config if is_current else trial._former_config
        if is_current:
            trial._checkpoint = row["path"]
            self._handler.call_hooks("on_trial_save", trial=trial)
            self._handler.call_hooks("on_checkpoint", trial=trial, checkpoint=trial.checkpoint)

    def _result(self, trial: Trial, row: Document) -> None:
        if _is_repeated(trial, row):
            return
        reported = row["metrics"]
        result = trial.last_result = {"done": False, **reported, "trial_id": trial.trial_id, "config": trial.config}
        if waiting := "token" in row:
            self._handler.hold_report(row)
        if not trial.is_finished() and self._is_usable(trial, result, flatten(reported)):
            self._decide(trial, result, waiting=waiting)
        self._handler.call_hooks("on_trial_result", trial=trial, result=result)
        if result.get("should_checkpoint") and not reported.get("should_checkpoint"):
            self._save_for_callback(trial, waiting=waiting)
        self._apply_requests()
        self._handler.release_report(trial)

    def _save_for_callback(self, trial: Trial, *, waiting: bool) -> None:
        saving = self._definition.run_config.checkpoint_config
        is_last = trial.is_finished() or not waiting
        if not self._definition.saves_on_request:
            self._trial_set.warn(
                "a callback has set should_checkpoint, but only a Trainable class with save_checkpoint can be saved "
                "on request; in a function, pass a checkpoint to report()"
            )
        elif not is_last:
            self._trial_set.save_trial(trial)
        elif saving and saving.checkpoint_at_end is False:
            self._trial_set.warn(
                "a callback has set should_checkpoint in a trial's last result, which is not saved because "
                "checkpoint_at_end is False"
            )

    def _is_usable(self, trial: Trial, result: Document, names: Document) -> bool:
        scheduler, seen = self._algorithms.scheduler, self._state.reported
        wanted = [self._definition.tune_config.metric, self._algorithms.searcher.metric, scheduler.metric]
        metrics = [name for given in wanted for name in (given if isinstance(given, list | tuple) else [given]) if name]
        if all(name in names for name in metrics):
            trial._ranked = result
        counters = list(filter(None, [getattr(scheduler, "_time_attr", None), *self._definition.thresholds]))
        seen.update(name for name in (*metrics, *counters) if name in names)
        for name in (name for name in (*metrics, *counters) if name not in seen and not result.get(INTERIM)):
            if name in metrics and self._definition.strict and scheduler.requires_metric:
                self._trial_set._request("abort", fail_fast=False, message=_missing_metric_message(trial, name, names))
            elif name not in metrics:
                self._trial_set.warn(f"the sweep goes by {name!r}, but a result has only {', '.join(names)}")
        self._apply_requests()
        return self._state.aborted is None

    def _decide(self, trial: Trial, result: Document, *, waiting: bool) -> None:
        trial_set, algorithms, flattened = self._trial_set, self._algorithms, flat_result(result)
        should_stop = has_reached(result, self._definition.thresholds)
        if algorithms.stopper and algorithms.stopper(trial.trial_id, flattened):
            should_stop = True
        if should_stop or result["done"] is True:
            if waiting or result["done"] is not True:  # Otherwise it is leaving by itself.
                trial_set.stop_trial(trial, done=True)
            return
        decision = algorithms.scheduler.on_trial_result(trial_set, trial, flattened)
        if decision == TrialScheduler.STOP:
            trial_set.stop_trial(trial)
            return
        if decision == TrialScheduler.PAUSE:
            trial_set.pause_trial(trial)
        elif decision not in (TrialScheduler.CONTINUE, TrialScheduler.NOOP):
            name = type(algorithms.scheduler).__name__
            raise TuneError(f"{name}.on_trial_result must return CONTINUE, PAUSE or STOP, not {decision!r}")
        if trial._searched:
            algorithms.searcher.on_trial_result(trial.trial_id, flattened)

    def _state_changed(self, trial: Trial, row: Document) -> None:
        if trial.is_finished():
            return
        if row["state"] == "running":
            self._trial_set._set_status(trial, Trial.RUNNING)
            if row["attempt"] > trial._attempt:
                trial._attempt = row["attempt"]
                self._handler.call_hooks("on_trial_start", trial=trial)
                if trial._checkpoint:
                    self._handler.call_hooks("on_trial_restore", trial=trial)
        elif row["parked"] and trial._parking:
            self._handler.mark_paused(trial)
        elif trial.status == Trial.RUNNING:
            self._trial_set._set_status(trial, Trial.PENDING)
            if row["error"]:
                self._handler.call_hooks("on_trial_recover", trial=trial)

    def _ended(self, trial: Trial, row: Document) -> None:
        del self._state.jobs[row["job"]]
        self._state.active.pop(row["job"], None)
        if row["abandoned"]:
            self._state.ending = True
            return
        failed = row["state"] == "failed"
        trial._parking = False
        if failed:
            trial.error = describe(row["error"])
        if not trial.is_finished():
            self._handler.finish_trial(
                trial, Trial.ERROR if failed else Trial.TERMINATED, has_result=row["state"] == "succeeded"
            )
        if failed:
            # Even if it had been stopped: its last checkpoint may be lost.
            self._trial_set._set_status(trial, Trial.ERROR)
            message = row["error"]["message"].partition("\n")[0][:500]
            headline = f"trial {row['job']} failed with {row['error']['type']}: {message}"
            self._handler.log(f"{headline} (`fleet status {row['job']}` has more)")
            if self._definition.fail_fast:
                self._trial_set._request("abort", fail_fast=True, message=f"fail_fast is set, and {headline}")
        else:
            if self._algorithms.scheduler.pauses and row["state"] == "succeeded" and trial._checkpoint is None:
                self._trial_set.warn(NO_CHECKPOINTS)
            self._handler.log(_end_message(trial, row, self._definition.tune_config.metric))
        self._handler.call_hooks("on_trial_error" if failed else "on_trial_complete", trial=trial)


def _end_message(trial: Trial, row: Document, metric: str | None) -> str:
    result = by_name(trial._ranked or trial.last_result)
    count = result.get("training_iteration")
    after = f" after {count} {'iteration' if count == 1 else 'iterations'}" if result else ""
    ending = "was stopped" if trial._cut_short else row["state"]
    score = f" with {metric}={cell(result[metric])[:40]}" if metric in result else ""
    tag = f" ({trial.experiment_tag})" if trial.experiment_tag else ""
    return f"trial {row['job']} {ending}{after}{score}{tag}"


def _missing_metric_message(trial: Trial, metric: str, names: Document) -> str:
    return (
        f"trial {trial.trial_id} reported no {metric!r}, which the sweep goes by; it reported {', '.join(names)}. "
        "If only later results have it, use fleet.train.log() for the others, or set "
        "TUNE_DISABLE_STRICT_METRIC_CHECKING=1"
    )


def _is_repeated(trial: Trial, row: Document) -> bool:
    """A replacement of rank 0 sends again the results that may have been lost with its predecessor's node."""
    attempt, index, was_replaced = trial._last_report or (None, 0, False)
    is_same = attempt == (row["job"], row["attempt"])
    was_replaced = "generation" in row or (is_same and was_replaced)
    is_repeated = is_same and was_replaced and row["index"] <= index
    trial._last_report = (row["job"], row["attempt"]), index if is_repeated else row["index"], was_replaced
    return is_repeated
