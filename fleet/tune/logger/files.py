"""Loggers that write files into each trial's folder in storage.

The files are made from the sweep's journal, and not from the hooks' arguments. So they are the same however often the
trial, the driver or the whole sweep has started again.
"""

import csv
import functools
import io
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fleet.client.display.trial_table import csv_field
from fleet.client.driver_backend import persistently
from fleet.model.metrics import flatten
from fleet.store.feeds.trials import TrialRecord, Trials
from fleet.store.objects.storage import open_storage
from fleet.tune.experiment import Trial
from fleet.tune.logger.base import LoggerCallback
from fleet.tune.logger.journal import Journal

_WRITE_EVERY_S = 10.0
_WRITE_SHARE = 0.02
"""The share of the driver's time that a logger may spend on unfinished trials. Files grow, so writes get rarer."""


class _Histories:
    def __init__(self) -> None:
        self._journal = Journal()
        self._table = Trials(self._journal.record, histories=True)

    def of(self, trials: list[Trial]) -> list[TrialRecord]:
        self._table.add(self._journal.new_rows())
        return [self._table.trials[trial.trial_id] for trial in trials if trial.trial_id in self._table.trials]


_histories = functools.cache(_Histories)
"""A driver's loggers share one copy of the results."""


class _FileLogger(LoggerCallback):
    def __init__(self) -> None:
        self._changed: dict[str, Trial] = {}
        self._due_at = 0.0

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        self._changed[trial.trial_id] = trial

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        self._write([trial])

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if (began := time.monotonic()) >= self._due_at:
            self._write(list(self._changed.values()))
            self._due_at = began + max(_WRITE_EVERY_S, (time.monotonic() - began) / _WRITE_SHARE)

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        self._write([trial for trial in trials if trial.trial_id in self._changed or not trial.is_finished()])

    def _files(self, trials: list[Trial]) -> Iterator[tuple[str, dict[str, bytes]]]:
        """Each trial's id, with its files by name."""
        raise NotImplementedError

    def _write(self, trials: list[Trial]) -> None:
        paths = {trial.trial_id: trial.path for trial in trials}
        for trial_id, files in self._files(trials) if trials else ():
            for name, data in files.items() if (path := paths[trial_id]) else ():
                persistently(functools.partial(open_storage(str(path)).put, name, data))
        for trial_id in paths:
            self._changed.pop(trial_id, None)


class CSVLoggerCallback(_FileLogger):
    """Writes `progress.csv`, with a row for each result and a column for every metric that any result has."""

    def _files(self, trials: list[Trial]) -> Iterator[tuple[str, dict[str, bytes]]]:
        for trial in _histories().of(trials):
            if rows := [{**flatten(result), "trial_id": trial.id} for result in trial.history]:
                text = io.StringIO()
                names, writer = dict.fromkeys(name for row in rows for name in row), csv.writer(text)
                writer.writerow(map(csv_field, names))
                writer.writerows([csv_field(row.get(name)) for name in names] for row in rows)
                yield trial.id, {"progress.csv": text.getvalue().encode(errors="backslashreplace")}


class JsonLoggerCallback(_FileLogger):
    """Writes `result.json`, with a line for each result, and the trial's latest config as `params.json`."""

    def _files(self, trials: list[Trial]) -> Iterator[tuple[str, dict[str, bytes]]]:
        for trial in _histories().of(trials):
            lines = (json.dumps({**result, "trial_id": trial.id, "config": trial.config}) for result in trial.history)
            results = "".join(f"{line}\n" for line in lines)
            yield (
                trial.id,
                {"result.json": results.encode(), "params.json": json.dumps(trial.config, indent=2).encode()},
            )


class TBXLoggerCallback(_FileLogger):
    """Writes the event file that `fleet tensorboard` would. It needs the package tensorboard."""

    def __init__(self) -> None:
        import importlib.util

        if importlib.util.find_spec("tensorboard") is None:
            raise ImportError("TBXLoggerCallback needs TensorBoard: pip install tensorboard", name="tensorboard")
        super().__init__()

    @functools.cached_property
    def _export(self) -> tuple[Journal, Any, tempfile.TemporaryDirectory[str]]:
        from fleet.client import tensorboard_export

        journal, folder = Journal(), tempfile.TemporaryDirectory(prefix="tensorboard-")
        return journal, tensorboard_export._SweepRuns(Path(folder.name), journal.record), folder

    def _files(self, trials: list[Trial]) -> Iterator[tuple[str, dict[str, bytes]]]:
        journal, export, _ = self._export
        for row in journal.new_rows():
            export.add(row)
        for trial in trials:
            if (run := export.runs.get(trial.trial_id)) is not None:
                run.flush(truncate=False)
                yield trial.trial_id, {run._path.name: run._path.read_bytes()}
