"""`tune.run`, a `Tuner` in one call, and the form in which it gives its results."""

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

from fleet.client.checkpoint import Checkpoint
from fleet.model.errors import SpecError, TuneError
from fleet.system.settings import absolute
from fleet.train.config import CheckpointConfig, FailureConfig, RunConfig
from fleet.tune.binding import with_resources
from fleet.tune.callback import Callback
from fleet.tune.experiment import Trial
from fleet.tune.reporter import CLIReporter
from fleet.tune.result_grid import ResultGrid, TrialResult
from fleet.tune.schedulers import TrialScheduler
from fleet.tune.search import Searcher
from fleet.tune.tune_config import TuneConfig
from fleet.tune.tuner import Tuner

_STATUS = {"queued": Trial.PENDING, "running": Trial.RUNNING, "paused": Trial.PAUSED, "failed": Trial.ERROR}


class FinishedTrial:
    """A trial's result under the names that a running `Trial` has."""

    def __init__(self, result: TrialResult) -> None:
        self.result, self.trial_id, self.path = result, result.trial_id, result.path
        self.local_path = self.logdir = result.path
        self.status = _STATUS.get(result.state, Trial.TERMINATED)

    @property
    def config(self) -> dict[str, Any]:
        return self.result.config

    @property
    def last_result(self) -> dict[str, Any]:
        return self.result.metrics

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.result.checkpoint

    def __repr__(self) -> str:
        return self.trial_id


class ExperimentAnalysis:
    """A sweep's results. `run` returns one, and one can be made from a sweep's path."""

    def __init__(
        self,
        experiment_checkpoint_path: ResultGrid | str | os.PathLike[str],
        *,
        default_metric: str | None = None,
        default_mode: str | None = None,
    ) -> None:
        given = experiment_checkpoint_path
        grid = given if isinstance(given, ResultGrid) else Tuner.restore(given).get_results()
        self._grid, self.experiment_path = grid, grid.experiment_path
        self.default_metric, self.default_mode = default_metric or grid._table.metric, default_mode or grid._table.mode
        self._trials = {result.trial_id: FinishedTrial(result) for result in grid}
        self.trials = list(self._trials.values())

    def get_best_trial(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last", filter_nan_and_inf: bool = True
    ) -> FinishedTrial:
        metric, mode = metric or self.default_metric, mode or self.default_mode
        return self._trials[self._grid.get_best_result(metric, mode, scope, filter_nan_and_inf).trial_id]

    def get_best_config(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> dict[str, Any]:
        return self.get_best_trial(metric, mode, scope).config

    def get_best_checkpoint(
        self, trial: FinishedTrial, metric: str | None = None, mode: str | None = None
    ) -> Checkpoint | None:
        ranking: Any = self._grid._ranking(metric or self.default_metric, mode or self.default_mode)
        return trial.result.get_best_checkpoint(*ranking) if trial.checkpoint else None

    def get_last_checkpoint(self, trial: FinishedTrial | None = None) -> Checkpoint | None:
        """By default, that of the best trial."""
        return (trial or self.best_trial).checkpoint

    def get_all_configs(self) -> dict[str, dict[str, Any]]:
        return {trial.trial_id: trial.config for trial in self.trials}

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> Any:
        return self._grid.get_dataframe(metric, mode)

    @property
    def best_trial(self) -> FinishedTrial:
        return self.get_best_trial()

    @property
    def best_config(self) -> dict[str, Any]:
        return self.best_trial.config

    @property
    def best_result(self) -> dict[str, Any]:
        return self.best_trial.last_result

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        return self.get_best_checkpoint(self.best_trial)

    @property
    def best_dataframe(self) -> Any:
        return self.best_trial.result.metrics_dataframe

    @property
    def results(self) -> dict[str, dict[str, Any]]:
        return {trial.trial_id: trial.last_result for trial in self.trials}

    @property
    def results_df(self) -> Any:
        return self.dataframe().set_index("trial_id")

    @property
    def trial_dataframes(self) -> dict[str, Any]:
        return {trial.trial_id: trial.result.metrics_dataframe for trial in self.trials}


def run(
    run_or_experiment: Any,
    *,
    name: str | None = None,
    metric: str | None = None,
    mode: Literal["min", "max"] | None = None,
    stop: Mapping[str, float] | Callable[[str, dict[str, Any]], bool] | None = None,
    time_budget_s: float | timedelta | None = None,
    config: Mapping[str, Any] | None = None,
    resources_per_trial: object = None,
    num_samples: int = 1,
    storage_path: str | os.PathLike[str] | None = None,
    search_alg: Searcher | None = None,
    scheduler: TrialScheduler | None = None,
    checkpoint_config: CheckpointConfig | None = None,
    verbose: int = 1,
    progress_reporter: CLIReporter | None = None,
    log_to_file: bool = False,
    trial_name_creator: Callable[[Trial], str] | None = None,
    max_failures: int = 0,
    fail_fast: bool | Literal["raise"] = False,
    restore: str | None = None,
    resume: bool | Literal["AUTO"] = False,
    reuse_actors: bool = False,
    raise_on_failed_trial: bool = True,
    callbacks: Sequence[Callback] | None = None,
    max_concurrent_trials: int | None = None,
    keep_checkpoints_num: int | None = None,
    checkpoint_score_attr: str | None = None,
    checkpoint_freq: int = 0,
    checkpoint_at_end: bool = False,
) -> ExperimentAnalysis:
    """`restore` is a checkpoint for every trial to start from. `resume` takes up the sweep at `storage_path`/`name`:
    with "AUTO", only if there is one. Raises `TuneError` if a trial fails, unless `raise_on_failed_trial` is off.
    """
    score = checkpoint_score_attr and checkpoint_score_attr.removeprefix("min-")
    order: Literal["min"] | None = None if score == checkpoint_score_attr else "min"
    saving = CheckpointConfig(keep_checkpoints_num, score, order, checkpoint_freq, checkpoint_at_end)
    if checkpoint_config and saving != CheckpointConfig(checkpoint_at_end=False):
        raise SpecError("give checkpoint_config, or the separate arguments about checkpoints, but not both")
    if resume not in (False, None, True, "AUTO") or (resume and not (name and storage_path)):
        raise SpecError(
            "resume may be True or 'AUTO', with the sweep's name and storage_path; Tuner.restore can do more"
        )
    trainable = (
        run_or_experiment if resources_per_trial is None else with_resources(run_or_experiment, resources_per_trial)
    )
    path = ""
    if resume and name and storage_path:
        from fleet.store.jobs import runs  # It loads pydantic, which a trial that imports this module does not need.

        path = runs.locate(absolute(storage_path), name)
    if resume is True or (resume and Tuner.can_restore(path)):
        tuner = Tuner.restore(path, trainable, param_space=config)
        # With "AUTO" the call also starts the sweep, so it is whole. With True it may leave settings out.
        whole, thresholds = resume == "AUTO", stop if isinstance(stop, Mapping) else None
        settings = {"metric": metric, "mode": mode, "num_samples": num_samples, "stop": thresholds}
        given = {name: value for name, value in settings.items() if whole or value not in (None, 1)}
        tuner._require_same(given, constants=whole)
    else:
        tuning = TuneConfig(
            mode, metric, search_alg, scheduler, num_samples, max_concurrent_trials, time_budget_s, reuse_actors,
            trial_name_creator,
        )  # fmt: skip
        running = RunConfig(
            name=name,
            storage_path=storage_path,
            failure_config=FailureConfig(max_failures, fail_fast=fail_fast),
            checkpoint_config=checkpoint_config or saving,
            callbacks=callbacks,
            verbose=verbose,
            stop=stop,
            progress_reporter=progress_reporter,
            log_to_file=log_to_file,
        )
        tuner = Tuner(trainable, param_space=config, tune_config=tuning, run_config=running)
        tuner._start_from = restore
    grid = tuner.fit()
    if grid.errors and raise_on_failed_trial:
        failed = [result.trial_id for result in grid if result.error]
        raise TuneError(f"{len(failed)} of {len(grid)} trials failed, first {failed[0]}: {grid.errors[0]}")
    return ExperimentAnalysis(grid)
