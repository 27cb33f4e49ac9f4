"""Where a rank's time goes, step by step. The figures are in its pulse, so its worker reads them with no message."""

import os
from collections.abc import MutableSequence
from threading import get_ident, main_thread
from time import monotonic

FIGURES = (
    *("data_s", "sync_s", "steps", "first_step_at"),
    *("step_s", "step_squares", "step_max_s", "step_data_s", "own_s", "own_squares"),
)
"""All are running totals. Those from `step_s` on leave out the first step, which has the start-up in it."""

DATA, SYNC, _STEPS, _FIRST_AT, _STEP, _STEP_SQUARES, _STEP_MAX, _STEP_DATA, _OWN, _OWN_SQUARES = range(len(FIGURES))


class Stopwatch:
    """It does nothing until it is started."""

    def __init__(self) -> None:
        self._figures: MutableSequence[float] = []
        self._thread: int | None = None
        """The one that trains. A thread that loads ahead keeps nobody waiting."""
        self._waiting = False
        self._stepped: set[int] = set()
        self._began = self._data_s = self._sync_s = 0.0
        self.steps = 0

    def start(self, figures: MutableSequence[float]) -> None:
        self._figures, self._thread = figures, main_thread().ident
        os.register_at_fork(after_in_child=self._stop)

    def enter(self) -> float:
        """Begin a wait, for `leave`. Gives 0 for one that does not count, such as one inside another."""
        if self._waiting or get_ident() != self._thread:
            return 0.0
        self._waiting = True
        return monotonic()

    def leave(self, began: float, kind: int) -> None:
        if began and self._thread:
            self._figures[kind] += monotonic() - began
            self._waiting = False

    def step(self, optimizer: int) -> bool:
        """Note an optimizer's step, and say if it ends one of the rank's: of several that take turns, one does."""
        stepped, figures = self._stepped, self._figures
        if self._thread is None:
            return False
        if stepped and optimizer not in stepped:
            stepped.add(optimizer)
            return False
        now, data_s, sync_s = monotonic(), figures[DATA], figures[SYNC]
        if self.steps:
            took = now - self._began
            own = took - (sync_s - self._sync_s)
            figures[_STEP] += took
            figures[_STEP_SQUARES] += took * took
            figures[_STEP_DATA] += data_s - self._data_s
            figures[_OWN] += own
            figures[_OWN_SQUARES] += own * own
            if took > figures[_STEP_MAX]:
                figures[_STEP_MAX] = took
        else:
            figures[_FIRST_AT] = now
        self._began, self._data_s, self._sync_s = now, data_s, sync_s
        self._stepped, self._thread = {optimizer}, get_ident()
        figures[_STEPS] = self.steps = self.steps + 1
        return True

    def excuse(self) -> None:
        """The time since the last step was ours, and is no part of the next."""
        self._began = monotonic()

    def _stop(self) -> None:
        self._thread = None


WATCH = Stopwatch()
