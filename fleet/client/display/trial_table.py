"""A sweep's trials as a table: for people, or as CSV."""

import csv
import heapq
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TextIO

from fleet.client.trials import TrialTable
from fleet.model.metrics import by_name, flatten
from fleet.store.feeds.trials import TrialRecord
from fleet.system import terminal

_COUNTERS = {"training_iteration": "ITER", "time_total_s": "TIME"}
AUTOMATIC_METRICS = {*_COUNTERS, "time_this_iter_s", "timestamp", "done", "should_checkpoint"}
"""Every trial reports these, so they get no column among its own metrics."""
_MOST_PARAMETERS = 6
_MOST_METRICS = 4
_WIDEST = 24

Names = Sequence[str] | Mapping[str, str] | None
"""The names to show, or a heading for each."""


@dataclass(frozen=True)
class Columns:
    parameters: Names = None
    metrics: Names = None
    most_rows: int = 20

    def rows(self, table: TrialTable) -> list[list[str]]:
        """The headings, then a row for each trial. If not all fit, the running and the best trials are shown."""
        chosen = {trial.id for trial in heapq.nlargest(self.most_rows, table.trials.values(), key=_interest)}
        trials = [(t, flatten(t.config), by_name(t.last)) for t in table.trials.values() if t.id in chosen]
        searched = [name for trial, _, _ in trials for name in trial.searched]
        reported = [name for _, _, last in trials for name in last if name not in AUTOMATIC_METRICS]
        parameters = _headings(self.parameters, searched, _MOST_PARAMETERS)
        metrics = _headings(self.metrics, [table.metric or "", *reported], _MOST_METRICS)
        metrics = {**({} if self.metrics else _COUNTERS), **metrics}
        parameters = {name: f"config/{h}" if h in metrics.values() else h for name, h in parameters.items()}
        rows = [["TRIAL", "STATE", *map(terminal.cell, (*parameters.values(), *metrics.values()))]]
        for trial, config, last in trials:
            if isinstance(seconds := last.get("time_total_s"), int | float) and 0 <= seconds < 1e12:
                last["time_total_s"] = terminal.duration(seconds)
            values = (*map(config.get, parameters), *map(last.get, metrics))
            rows.append([trial.job or trial.id, trial.label, *map(_cell, values)])
        return rows


def write_csv(trials: Iterable[TrialRecord], file: TextIO) -> None:
    """One row a trial. Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    first, last = ["trial_id", "job_id", "state"], ["error", "path"]
    rows = [
        {
            **flatten(trial.config, "config/"),
            **by_name(trial.last),
            "trial_id": trial.id,
            "job_id": trial.job,
            "state": trial.label,
            "error": trial.error and f"{trial.error['type']}: {trial.error['message']}",
            "path": trial.path,
        }
        for trial in trials
    ]
    names = [*first, *dict.fromkeys(name for row in rows for name in row if name not in (*first, *last)), *last]
    writer = csv.writer(file, lineterminator="\r\n")
    writer.writerow(map(csv_field, names))
    writer.writerows([csv_field(row.get(name)) for name in names] for row in rows)


def _interest(trial: TrialRecord) -> tuple[bool, bool, float]:
    return trial.state == "running", trial.score is not None, trial.score or 0


def _headings(given: Names, found: list[str], most: int) -> dict[str, str]:
    if isinstance(given, Mapping):
        return dict(given)
    return {name: name for name in given or list(dict.fromkeys(filter(None, found)))[:most]}


def _cell(value: object) -> str:
    return "-" if value is None else terminal.cut(terminal.cell(value), _WIDEST)


def csv_field(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
