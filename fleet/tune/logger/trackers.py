"""What the loggers for experiment trackers share: one run for each trial, which any later driver finds again."""

import collections
import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fleet.client import driver_backend
from fleet.model.metrics import by_name
from fleet.tune.engine.params import SpaceObjects
from fleet.tune.experiment import Trial
from fleet.tune.logger.base import LoggerCallback
from fleet.tune.logger.journal import Journal

_RETRY_AFTER_S = 30.0
_MOST_WAITING = 10_000
"""How many of a trial's results are held while the tracker is away. Beyond that, the oldest are dropped."""

Position = tuple[str, int, int]
"""A result's job, its attempt, and its number in that attempt."""


@dataclass
class _Tracked:
    trial: Trial
    run: Any = None
    sent: Position | None = None
    waiting: collections.deque[tuple[Position, dict[str, Any]]] = field(
        default_factory=lambda: collections.deque(maxlen=_MOST_WAITING)
    )
    ending: str | None = None
    failures: int = 0


class TrackerCallback(LoggerCallback):
    """A tracker that cannot be reached does not fail the sweep. Results wait for it, and the sweep warns.

    The run itself holds the position of its last result, so a new driver sends from the journal what the run lacks.
    """

    def __init__(self) -> None:
        self._tracked: dict[str, _Tracked] = {}
        self._retry_at: float | None = None
        self._has_warned = self._has_begun = False
        self._closed: set[str] = set()
        """The trials whose runs have been sent everything."""

    def get_state(self) -> Any:
        return sorted(self._closed)

    def set_state(self, state: Any) -> None:
        self._closed = set(state)

    def _knows_positions(self) -> bool:
        """Whether `_open` can tell what an earlier driver has sent."""
        return True

    def _open(self, trial: Trial) -> tuple[Any, str | None]:
        """Find the trial's run or create it. Returns it, and the last `position` that it was sent."""
        raise NotImplementedError

    def _send(self, run: Any, result: dict[str, Any], position: str) -> None:
        raise NotImplementedError

    def _close(self, run: Any, trial: Trial, ending: str) -> None:
        """`ending` is "succeeded", "failed" or, if the sweep has ended first, "cancelled"."""
        raise NotImplementedError

    def log_trial_start(self, trial: Trial) -> None:
        (tracked := self._track(trial)).ending = None  # A restored sweep may run a failed trial again.
        self._sync(tracked)

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        assert trial._last_report
        (job, attempt), index, _ = trial._last_report
        (tracked := self._track(trial)).waiting.append(((job, attempt, index), dict(result)))
        self._sync(tracked)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        (tracked := self._track(trial)).ending = "failed" if failed else "succeeded"
        self._sync(tracked)

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if not self._has_begun and self._knows_positions():
            self._catch_up([trial for trial in trials if trial.trial_id not in self._closed or not trial.is_finished()])
        self._has_begun = True

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if self._retry_at is not None and time.monotonic() >= self._retry_at:
            self._sync_all()

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        for trial in trials:
            if trial.last_result and not trial.is_finished():
                self._track(trial)
        for tracked in self._tracked.values():
            tracked.ending = tracked.ending or "cancelled"
        self._sync_all()

    def _catch_up(self, trials: list[Trial]) -> None:
        """An earlier driver may have been lost, or its sweep may have ended, with results that were waiting."""
        last: dict[str, Position] = {}
        for trial in trials:
            if trial._last_report:
                (job, attempt), index, _ = trial._last_report
                last[trial.trial_id], tracked = (job, attempt, index), self._track(trial)
                if trial.is_finished():
                    tracked.ending = "failed" if trial.status == Trial.ERROR else "succeeded"
        for trial_id, row in Journal().new_results() if last else ():
            if trial_id in last:
                tracked, position = self._tracked[trial_id], (row["job"], row["attempt"], row["index"])
                tracked.waiting.append((position, {**row["metrics"], "config": tracked.trial.config}))
                if position == last[trial_id]:  # The hooks will be given the rest.
                    del last[trial_id]
        self._sync_all()

    def _track(self, trial: Trial) -> _Tracked:
        self._closed.discard(trial.trial_id)
        tracked = self._tracked.setdefault(trial.trial_id, _Tracked(trial))
        tracked.trial = trial  # A replay makes new objects.
        return tracked

    def _sync_all(self) -> None:
        self._retry_at = None
        # A run that the tracker keeps refusing must not hold up the others.
        for tracked in sorted(self._tracked.values(), key=lambda each: each.failures):
            self._sync(tracked)

    def _sync(self, tracked: _Tracked) -> None:
        if self._retry_at is not None:
            return
        try:
            if tracked.run is None:
                tracked.run, sent = self._open(tracked.trial)
                tracked.sent = tuple(json.loads(sent)) if sent else None
                if any(position == tracked.sent for position, _ in tracked.waiting):
                    while tracked.waiting[0][0] != tracked.sent:
                        tracked.waiting.popleft()
            while tracked.waiting:
                position, result = tracked.waiting[0]
                if not (tracked.sent and tracked.sent[0] == position[0] and position <= tracked.sent):
                    self._send(tracked.run, result, json.dumps(position))
                    tracked.sent = position
                tracked.waiting.popleft()
            if tracked.ending:
                self._close(tracked.run, tracked.trial, tracked.ending)
                del self._tracked[tracked.trial.trial_id]
                self._closed.add(tracked.trial.trial_id)
        except Exception as error:  # Each library has errors of its own, and lets its HTTP client's through.
            tracked.failures += 1
            self._retry_at = time.monotonic() + _RETRY_AFTER_S
            text = f"{type(self).__name__} is behind, and will try again: {type(error).__name__}: {error}"[:1000]
            print(text)
            if not self._has_warned:
                self._has_warned = True
                driver_backend.persistently(lambda: driver_backend.current().warn(text))


def numbers(result: Mapping[str, Any]) -> dict[str, float]:
    values = by_name({name: value for name, value in result.items() if name not in ("config", "done")})
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


def plain(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config as JSON data, with a name in place of each large or opaque object."""
    return dict(SpaceObjects(config).shown(config))


def own_run() -> tuple[str | None, str | None, bool]:
    """In a rank: an id that lasts through every restart of the run, a name to show, and whether this is rank 0."""
    from fleet.tune.functions import get_context

    context = get_context()
    identity = context.get_trial_id() or _first_job()
    return identity, context.get_trial_name() or context.get_experiment_name() or None, context.get_world_rank() == 0


def _first_job() -> str | None:
    """The job that began the training which this rank's job goes on with."""
    from fleet.client import connection

    if (job_id := os.environ.get("FLEET_JOB_ID")) is None:
        return None
    record = driver_backend.persistently(lambda: connection.current().get(job_id))
    origin = record["attempts"][0]["resume_from"] if record["attempts"] else None
    lineage: str = (origin or {}).get("lineage", "")  # The id of the job that began it, a dot and an attempt's number.
    return lineage.rpartition(".")[0] or job_id
