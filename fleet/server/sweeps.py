"""Sweeps' tables, kept between requests so that a refresh reads only what the journal has gained."""

import contextlib
import functools
import json
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

from fleet.client.backend import Backend
from fleet.client.display.trial_table import AUTOMATIC_METRICS
from fleet.client.trials import TrialTable
from fleet.model.metrics import by_name, flatten
from fleet.model.records import JobRecord
from fleet.store.documents import Document
from fleet.store.feeds.trials import TrialRecord
from fleet.store.jobs.history import FINISHED, runs_of

TRIALS_SHOWN = 50
_SWEEPS_KEPT = 8
_POINTS_A_SWEEP = 40_000
_MOST_COLUMNS = 12
_MOST_CHOICES = 200
_STEP = "training_iteration"
_COUNTERS = {_STEP: "Iterations", "time_total_s": "Seconds"}


class _JournalReader:
    """How far one sweep's journal has been read."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.table: TrialTable | None = None

    def advance(self, backend: Backend, record: JobRecord, timeout_s: float) -> tuple[TrialTable, bool]:
        """The table, and whether it has caught up."""
        deadline = time.monotonic() + timeout_s
        if self.table is None or not self._last_entry_unchanged(backend, record["home"]):
            self.table = TrialTable(record, histories=True)
            self._runs = runs_of(record)
            self._last: tuple[int, bytes] = (0, b"")
        while self._runs:
            if entries := backend.read(self._runs[0], "results", self._last[0], record["home"]):
                self.table.add(row for _, data in entries for row in json.loads(data))
                self._last = entries[-1]
                _downsample(self.table)
                if time.monotonic() > deadline:
                    return self.table, False
            elif len(self._runs) > 1 or record["state"] in FINISHED:
                self._runs, self._last = self._runs[1:], (0, b"")
            else:
                break
        return self.table, True

    def _last_entry_unchanged(self, backend: Backend, home: str) -> bool:
        """False after a failover that lost the journal's last entries, whose numbers then go to other entries."""
        number = self._last[0]
        return not number or backend.read(self._runs[0], "results", number - 1, home)[:1] == [self._last]


class Tables:
    def __init__(self) -> None:
        self._reading = functools.lru_cache(_SWEEPS_KEPT)(lambda job_id, submitted_at: _JournalReader())

    @contextlib.contextmanager
    def open(
        self, backend: Backend, record: JobRecord, timeout_s: float = math.inf
    ) -> Iterator[tuple[TrialTable, bool]]:
        """The table, which is the caller's alone within the block, and whether it has caught up."""
        reading = self._reading(record["id"], record["submitted_at"])
        with reading.lock:
            yield reading.advance(backend, record, timeout_s)


def view(table: TrialTable, sort: str | None, descending: bool, start: int, metric: str | None) -> Document:
    """One page of trials, by default the best first, each with its curve of `metric`."""
    trials = [(trial, _values(trial)) for trial in table.trials.values()]
    searched = dict.fromkeys(name for trial, _ in trials for name in trial.searched)
    named = (key.removeprefix("metric/") for _, values in trials for key in values if key.startswith("metric/"))
    reported = [name for name in dict.fromkeys([table.metric, *named]) if name and name not in AUTOMATIC_METRICS]
    columns = {
        **{f"metric/{name}": name for name in reported[:_MOST_COLUMNS]},
        **{f"config/{name}": f"config/{name}" if name in reported else name for name in list(searched)[:_MOST_COLUMNS]},
        **{f"metric/{name}": heading for name, heading in _COUNTERS.items()},
    }
    if sort is None:
        sort, descending = (f"metric/{table.metric}", table.mode == "max") if table.mode else ("trial", False)
    if sort != "trial":
        ranked = [pair for pair in trials if _can_rank(pair[1].get(sort))]
        ranked.sort(key=lambda pair: _order(pair[1][sort]), reverse=descending)
        trials = ranked + [pair for pair in trials if not _can_rank(pair[1].get(sort))]
    elif descending:
        trials.reverse()
    metric = metric or next(iter(reported), None)
    summary, best = table.summary(), table.best()
    return {
        **{key: summary[key] for key in ("metric", "mode", "planned")},
        "counts": summary["trials"],
        "best": best and {"id": best.id, "job": best.job, "value": by_name(best.last).get(table.metric or "")},
        "total": len(trials),
        "page": TRIALS_SHOWN,
        "sort": sort,
        "descending": descending,
        "columns": list(map(list, columns.items())),
        "columns_left_out": max(0, len(reported) - _MOST_COLUMNS) + max(0, len(searched) - _MOST_COLUMNS),
        "choices": reported[:_MOST_CHOICES],
        "drawn": metric,
        "trials": [
            {
                "id": trial.id,
                "job": trial.job,
                "state": trial.label,
                "error": trial.error and f"{trial.error['type']}: {trial.error['message']}"[:300],
                "cells": [_cell(values.get(key)) for key in columns],
                "curve": _curve(trial, metric or ""),
            }
            for trial, values in trials[start : start + TRIALS_SHOWN]
        ],
    }


def _values(trial: TrialRecord) -> Document:
    return {"state": trial.label, **flatten(trial.config, "config/"), **by_name(trial.last, "metric/")}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and -1e308 < value < 1e308


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _can_rank(value: object) -> bool:
    return value is not None and value == value


def _order(value: object) -> tuple[bool, Any]:
    return (False, value) if isinstance(value, int | float) else (True, str(value))


def _cell(value: object) -> object:
    """JavaScript would round a large integer, such as a seed."""
    if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**53):
        return value
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:200]


def _curve(trial: TrialRecord, metric: str) -> list[list[Any]]:
    """A point is [iteration, value]. The value is None, which the chart marks, for NaN and infinities."""
    reports = (values for values in map(by_name, trial.history) if metric in values and _is_number(values.get(_STEP)))
    points = ((values[_STEP], values[metric]) for values in reports)
    return [[step, y if _is_number(y) else None] for step, y in points if _is_number(y) or _is_not_finite(y)]


def _downsample(table: TrialTable) -> None:
    """Merge a long history's reports into even spans of iterations. Each keeps every metric's last value in it,
    or its first that is not finite.
    """
    spans = max(8, min(250, _POINTS_A_SWEEP // max(1, len(table.trials))))
    for trial in table.trials.values():
        if len(trial.history) > 2 * spans:
            reports = [values for values in trial.history if _is_number(values.get(_STEP))]
            steps = [values[_STEP] for values in reports] or [0]
            width = (max(steps) / spans - min(steps) / spans) or 1
            merged: dict[float, Document] = {}
            for values in reports:
                span = merged.setdefault(values[_STEP] // width, {})
                span |= {**by_name(values), **{name: y for name, y in span.items() if _is_not_finite(y)}}
            trial.history = list(merged.values())
