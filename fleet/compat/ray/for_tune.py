"""Where `ray.tune` differs from `fleet.tune`: names in place of objects, older arguments, and default loggers."""

import dataclasses
import importlib
import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from fleet import tune
from fleet.compat.ray.configs import with_present_names
from fleet.compat.ray.pbt_replay import PolicyWriter
from fleet.model.errors import SpecError
from fleet.train.config import RunConfig, refuse_filesystem
from fleet.tune import schedulers
from fleet.tune.logger import CSVLoggerCallback, JsonLoggerCallback

__all__ = [
    "CLIReporter", "JupyterNotebookReporter", "ProgressReporter", "TuneConfig", "Tuner", "create_scheduler",
    "create_searcher", "get_trainable_cls", "register_trainable", "run",
]  # fmt: skip

_SEARCHERS = {
    "bayesopt": "bayesopt.BayesOptSearch",
    "bohb": "bohb.TuneBOHB",
    "hyperopt": "hyperopt.HyperOptSearch",
    "optuna": "optuna.OptunaSearch",
    "random": "basic_variant.BasicVariantGenerator",
    "variant_generator": "basic_variant.BasicVariantGenerator",
}
_SCHEDULERS = {
    **dict.fromkeys(("asha", "async_hyperband", "asynchyperband"), schedulers.ASHAScheduler),
    **dict.fromkeys(("median_stopping_rule", "medianstopping"), schedulers.MedianStoppingRule),
    "fifo": schedulers.FIFOScheduler,
    "hb_bohb": schedulers.HyperBandForBOHB,
    "hyperband": schedulers.HyperBandScheduler,
    "pbt": schedulers.PopulationBasedTraining,
}
_OF_RAYS_TABLE = (
    "infer_limit", "max_column_length", "max_error_rows", "metric", "mode", "overwrite", "print_intermediate_tables",
    "sort_by_metric", "total_samples",
)  # fmt: skip

_trainables: dict[str, Any] = {}


def register_trainable(name: str, trainable: Any, warn: bool = True) -> None:
    _trainables[name] = trainable


def get_trainable_cls(trainable_name: str) -> Any:
    return _choose("trainable", trainable_name, _trainables)


def create_searcher(search_alg: str, **options: Any) -> Any:
    module, name = _choose("searcher", search_alg.lower(), _SEARCHERS).split(".")
    return _create(getattr(importlib.import_module(f"fleet.tune.search.{module}"), name), options)


def create_scheduler(scheduler: str, **options: Any) -> Any:
    return _create(_choose("scheduler", scheduler.lower(), _SCHEDULERS), options)


class CLIReporter(tune.CLIReporter):
    def __init__(self, **options: Any) -> None:
        super().__init__(**{name: value for name, value in options.items() if name not in _OF_RAYS_TABLE})


JupyterNotebookReporter = CLIReporter
ProgressReporter = tune.CLIReporter


class TuneConfig(tune.TuneConfig):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **_with_objects(options))


class Tuner(tune.Tuner):
    def __init__(self, trainable: Any = None, *, run_config: RunConfig | None = None, **options: Any) -> None:
        run_config = run_config or getattr(trainable, "_sweeps_config", None)
        super().__init__(_trainable(trainable), run_config=run_config, **options)
        callbacks = _with_loggers(self._run.callbacks, self._tuning and self._tuning.scheduler)
        self._run: RunConfig = dataclasses.replace(self._run, callbacks=callbacks)


def run(run_or_experiment: Any, *, storage_filesystem: None = None, **options: Any) -> tune.ExperimentAnalysis:
    refuse_filesystem(storage_filesystem)
    options = _with_objects(with_present_names(options))
    options["callbacks"] = _with_loggers(options.get("callbacks"), options.get("scheduler"))
    return tune.run(_trainable(run_or_experiment), **options)


def _trainable(given: Any) -> Any:
    return get_trainable_cls(given) if isinstance(given, str) else given


def _with_objects(options: dict[str, Any]) -> dict[str, Any]:
    if options.pop("trial_dirname_creator", None):
        warnings.warn("trial_dirname_creator has no effect: a trial's folder has the name of its job", stacklevel=3)
    if options.pop("chdir_to_trial_dir", True) is False:
        raise SpecError("chdir_to_trial_dir=False is not supported; give the trial absolute paths")
    for name, create in (("search_alg", create_searcher), ("scheduler", create_scheduler)):
        if isinstance(options.get(name), str):
            options[name] = create(options[name])
    return options


def _with_loggers(callbacks: Sequence[Any] | None, scheduler: object) -> list[Any]:
    """Programs read the files that Ray writes for each trial without being asked."""
    given = list(callbacks or ())
    if getattr(scheduler, "_log_config", False):
        given.append(PolicyWriter())
    if os.environ.get("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS") == "1":
        return given
    kinds = (CSVLoggerCallback, JsonLoggerCallback)
    return given + [kind() for kind in kinds if not any(isinstance(each, kind) for each in given)]


def _choose(what: str, name: str, known: Mapping[str, Any]) -> Any:
    if name not in known:
        raise SpecError(f"Fleet has no {what} named {name!r}; it has {', '.join(sorted(known)) or 'none'}")
    return known[name]


def _create(kind: Any, options: dict[str, Any]) -> Any:
    """Callers give a metric and a mode to whichever kind was named, and some kinds need neither."""
    unwanted = {"metric", "mode"} - inspect.signature(kind).parameters.keys()
    return kind(**{name: value for name, value in options.items() if name not in unwanted})
