"""The results of a sweep's trials."""

import functools
import math
import os
import statistics
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fleet.client import result as results
from fleet.client.backend import Backend
from fleet.client.checkpoint import Checkpoint
from fleet.client.display import trial_table
from fleet.client.trials import TrialTable
from fleet.model.errors import SpecError, TrainingFailedError, TuneError
from fleet.model.metrics import best, by_name, flatten, score
from fleet.model.records import JobRecord
from fleet.store.checkpoints import selection
from fleet.store.documents import Document
from fleet.store.feeds.trials import TrialRecord
from fleet.store.jobs.history import FINISHED, History
from fleet.store.objects.storage import open_storage
from fleet.system import terminal
from fleet.tune.checks import check_mode
from fleet.tune.engine.params import SpaceObjects
from fleet.tune.runtime.trial_runner import DEFAULT_METRIC

_SCOPES = ("last", "all", "avg", "last-5-avg", "last-10-avg")


class NoBestError(TuneError, RuntimeError):
    """No trial has a value that can be ranked."""


class _LazyObjects:
    """The objects in the sweep's space, which are read from storage when a config first needs them."""

    def __init__(self, space: Callable[[], Mapping[str, Any]]) -> None:
        self._space = space

    @functools.cached_property
    def loaded(self) -> SpaceObjects:
        return SpaceObjects(self._space())

    def __getstate__(self) -> dict[str, Any]:
        return {"_space": self._space}


class TrialResult(results.Result):
    """A `Result` that also has `config`, `trial_id`, `job_id` and `state`. Storage is read on first use."""

    def __init__(self, trial: TrialRecord, sweep: JobRecord, objects: _LazyObjects) -> None:
        self._trial, self._sweep, self._objects = trial, sweep, objects
        self.trial_id, self.state, self.path = trial.id, trial.state, trial.path or ""
        self.job_id, self.metrics_history = trial.job, trial.history

    def __getstate__(self) -> dict[str, Any]:
        """Leave out cached values, which can be read again and may hold functions or classes that `pickle` refuses."""
        cached = functools.cached_property
        return {name: v for name, v in vars(self).items() if not isinstance(getattr(type(self), name, None), cached)}

    @functools.cached_property
    def error(self) -> TrainingFailedError | None:  # type: ignore[override]
        error = self._trial.error
        return results.training_error(error, [error]) if error else None

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        trial = self._trial
        return (self._objects.loaded if trial.pickled else SpaceObjects({})).decode(trial.config, trial.pickled)

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:  # type: ignore[override]
        """The last result. Empty if there is none."""
        last = self._trial.last
        return last and {**last, "done": self.state in FINISHED, "trial_id": self.trial_id, "config": self.config}

    @functools.cached_property
    def checkpoint(self) -> Checkpoint | None:  # type: ignore[override]
        return self._kept[-1][0] if self._kept else None

    @functools.cached_property
    def best_checkpoints(self) -> list[tuple[Checkpoint, dict[str, Any]]]:  # type: ignore[override]
        spec = self._sweep["spec"]
        return selection.ranked(self._kept, spec["checkpoint_score"], spec["checkpoint_order"])

    @functools.cached_property
    def _kept(self) -> list[tuple[Checkpoint, dict[str, Any]]]:
        return results.kept_checkpoints(self.path) if self.path else []

    @functools.cached_property
    def _record(self) -> Document:  # type: ignore[override]
        if self.state != "succeeded" or self._trial.job is None:
            return {"outcome": self.state}
        return History(None, lambda: open_storage(self._sweep["home"])).record(self._trial.job)

    def _score(self, metric: str, mode: str, scope: str, *, finite: bool) -> float | None:
        """The trial's score over the scope. Higher is better in either mode."""
        rows = [row for row in map(by_name, self.metrics_history) if metric in row]
        numbers = [
            None if finite and row[metric] in (math.inf, -math.inf) else score(row, metric, mode) for row in rows
        ]
        if scope == "last":
            return numbers[-1] if numbers else None
        if scope == "all":
            return max((number for number in numbers if number is not None), default=None)
        window = numbers if scope == "avg" else numbers[-int(scope.split("-")[1]) :]
        known = [number for number in window if number is not None]
        return statistics.mean(known) if known and len(known) == len(window) else None


class ResultGrid:
    """A sequence of each trial's result, in the order in which the trials were made."""

    def __init__(self, record: JobRecord, backend: Backend, space: Callable[[], Mapping[str, Any]]) -> None:
        self._table = TrialTable.read(backend, record, histories=True)
        self.experiment_path: str = record["root"]
        objects = _LazyObjects(space)
        self._results = [TrialResult(trial, record, objects) for trial in self._table.trials.values()]

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, index: int) -> TrialResult:
        return self._results[index]

    def __iter__(self) -> Iterator[TrialResult]:
        return iter(self._results)

    @property
    def errors(self) -> list[Exception]:
        return [result.error for result in self if result.error]

    @property
    def num_errors(self) -> int:
        return len(self.errors)

    @property
    def num_terminated(self) -> int:
        """Trials that ended by themselves or were stopped by the sweep."""
        return sum(trial.label in ("succeeded", "stopped") for trial in self._table.trials.values())

    def get_best_result(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last", filter_nan_and_inf: bool = True
    ) -> TrialResult:
        """Rank by each trial's `last` value, the best of `all`, or a mean: `avg`, `last-5-avg` or `last-10-avg`.

        NaN, None and text never win. An infinity can, with `filter_nan_and_inf` off.
        """
        if len(self) == 1 and not (metric or mode or self._table.metric):
            return self[0]
        metric, mode = self._ranking(metric, mode)
        if scope not in _SCOPES:
            raise SpecError(f"scope should be one of {', '.join(_SCOPES)} (got {scope!r})")
        found = best(self, lambda result: result._score(metric, mode, scope, finite=filter_nan_and_inf))
        if found is None:
            raise self._nothing_to_rank(metric)
        return found

    def get_dataframe(self, filter_metric: str | None = None, filter_mode: str | None = None) -> Any:
        """A row for each trial: its last result or, with the filter, its best. Needs pandas."""
        import pandas

        ranking = self._ranking(filter_metric, filter_mode) if filter_metric or filter_mode else None
        rows = []
        for result in self:
            trial = result._trial
            chosen = _best_row(trial.history, *ranking) if ranking else by_name(trial.last)
            own = {"trial_id": trial.id, "state": trial.label, "logdir": trial.path}
            rows.append({**chosen, **flatten(trial.config, "config/"), **own})
        return pandas.DataFrame(rows)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write what `fleet trials --csv` prints."""
        with open(path, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            trial_table.write_csv(self._table.trials.values(), file)

    def to_json(self, path: str | os.PathLike[str]) -> None:
        """Write what `fleet trials --json` prints."""
        Path(path).write_text(terminal.strict_json([trial.view() for trial in self._table.trials.values()]) + "\n")

    def __repr__(self) -> str:
        return f"ResultGrid({self._table.headline()})"

    def _ranking(self, metric: str | None, mode: str | None) -> tuple[str, str]:
        check_mode(mode)
        metric, mode = metric or self._table.metric, mode or self._table.mode
        if mode is None or (metric is None and DEFAULT_METRIC not in self._names()):
            raise SpecError(
                f"say which metric to go by and its mode, here or in TuneConfig; trials reported {self._names()}"
            )
        return metric or DEFAULT_METRIC, mode

    def _names(self) -> list[str]:
        return sorted({name for result in self for values in result.metrics_history for name in flatten(values)})

    def _nothing_to_rank(self, metric: str) -> NoBestError:
        names = self._names()
        why = "none has a number for it" if metric in names else f"they reported {', '.join(names) or 'nothing'}"
        failed = f". {self.num_errors} failed, the first with: {self.errors[0]}" if self.errors else ""
        return NoBestError(f"none of {len(self)} trials can be ranked by {metric!r}: {why}{failed}")


def _best_row(history: list[Document], metric: str, mode: str) -> Document:
    return best(map(by_name, history), lambda row: score(row, metric, mode)) or {}
