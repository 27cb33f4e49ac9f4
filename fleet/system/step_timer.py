"""Timing a rank's steps and waits. The totals are in its shared counters, where its worker reads them."""

import os
from collections.abc import MutableSequence
from threading import get_ident, main_thread
from time import monotonic

TIMINGS = (
    *("data_s", "sync_s", "steps", "first_step_at"),
    *("step_s", "step_squares", "step_max_s", "step_data_s", "own_s", "own_squares"),
)
"""All are running totals. Those from `step_s` on leave out the first step, which includes start-up."""

DATA, SYNC, _STEPS, _FIRST_AT, _STEP, _STEP_SQUARES, _STEP_MAX, _STEP_DATA, _OWN, _OWN_SQUARES = range(len(TIMINGS))


class StepTimer:
    """Measures nothing until `start` is called."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._stop)

    def _reset(self) -> None:
        self._timings: MutableSequence[float] = []
        self._thread: int | None = None
        """The training thread. Only its waits count, since a prefetching thread's do not delay training."""
        self._waiting = False
        self._stepped: set[int] = set()
        self._began = self._data_s = self._sync_s = 0.0
        self.steps = 0

    def start(self, timings: MutableSequence[float]) -> None:
        self._reset()
        self._timings, self._thread = timings, main_thread().ident

    def begin_wait(self) -> float:
        """Returns the start time for `end_wait`, or 0 for a wait that does not count, such as a nested one."""
        if self._waiting or get_ident() != self._thread:
            return 0.0
        self._waiting = True
        return monotonic()

    def end_wait(self, began: float, kind: int) -> None:
        if began and self._thread:
            self._timings[kind] += monotonic() - began
            self._waiting = False

    def step(self, optimizer: int) -> bool:
        """Record an optimizer's step, and return whether it ends a training step, which may use several optimizers."""
        stepped, timings = self._stepped, self._timings
        if self._thread is None:
            return False
        if stepped and optimizer not in stepped:
            stepped.add(optimizer)
            return False
        now, data_s, sync_s = monotonic(), timings[DATA], timings[SYNC]
        if self.steps:
            took = now - self._began
            own = took - (sync_s - self._sync_s)
            timings[_STEP] += took
            timings[_STEP_SQUARES] += took * took
            timings[_STEP_DATA] += data_s - self._data_s
            timings[_OWN] += own
            timings[_OWN_SQUARES] += own * own
            if took > timings[_STEP_MAX]:
                timings[_STEP_MAX] = took
        else:
            timings[_FIRST_AT] = now
        self._began, self._data_s, self._sync_s = now, data_s, sync_s
        self._stepped, self._thread = {optimizer}, get_ident()
        timings[_STEPS] = self.steps = self.steps + 1
        return True

    def restart_step(self) -> None:
        """Leave the time since the last step out of the next one, because Fleet used it, as in writing a trace."""
        self._began = monotonic()

    def _stop(self) -> None:
        self._thread = None


STEP_TIMER = StepTimer()
