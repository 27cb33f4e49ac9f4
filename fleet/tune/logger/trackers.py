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


class TrackerCallback(LoggerCallback):
    """A tracker that cannot be reached does not fail the sweep. Results wait for it, and the sweep warns.

    The run itself holds the position of its last result, since a new driver may be told of that result again.
    """

    def __init__(self) -> None:
        self._tracked: dict[str, _Tracked] = {}
        self._retry_at: float | None = None
        self._has_warned = False

    def _open(self, trial: Trial) -> tuple[Any, str | None]:
        """Find the trial's run or create it. Returns it, and the last `position` that it was sent."""
        raise NotImplementedError

    def _send(self, run: Any, result: dict[str, Any], position: str) -> None:
        raise NotImplementedError

    def _close(self, run: Any, trial: Trial, ending: str) -> None:
        """`ending` is "succeeded", "failed" or, if the sweep has ended first, "cancelled"."""
        raise NotImplementedError

    def log_trial_start(self, trial: Trial) -> None:
        self._sync(self._track(trial))

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        assert trial._last_report
        (job, attempt), index, _ = trial._last_report
        (tracked := self._track(trial)).waiting.append(((job, attempt, index), dict(result)))
        self._sync(tracked)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        (tracked := self._track(trial)).ending = "failed" if failed else "succeeded"
        self._sync(tracked)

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

    def _track(self, trial: Trial) -> _Tracked:
        tracked = self._tracked.setdefault(trial.trial_id, _Tracked(trial))
        tracked.trial = trial  # A replay makes new objects.
        return tracked

    def _sync_all(self) -> None:
        self._retry_at = None
        for tracked in list(self._tracked.values()):
            self._sync(tracked)

    def _sync(self, tracked: _Tracked) -> None:
        if self._retry_at is not None:
            return
        try:
            if tracked.run is None:
                tracked.run, sent = self._open(tracked.trial)
                tracked.sent = tuple(json.loads(sent)) if sent else None
            while tracked.waiting:
                position, result = tracked.waiting[0]
                if not (tracked.sent and tracked.sent[0] == position[0] and position <= tracked.sent):
                    self._send(tracked.run, result, json.dumps(position))
                    tracked.sent = position
                tracked.waiting.popleft()
            if tracked.ending:
                self._close(tracked.run, tracked.trial, tracked.ending)
                del self._tracked[tracked.trial.trial_id]
        except Exception as error:  # Each library has errors of its own, and lets its HTTP client's through.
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
    """In a rank: an id that every attempt shares, a name to show, and whether this is rank 0."""
    from fleet.tune.functions import get_context

    context = get_context()
    identity = context.get_trial_id() or os.environ.get("FLEET_JOB_ID")
    return identity, context.get_trial_name() or context.get_experiment_name() or None, context.get_world_rank() == 0
