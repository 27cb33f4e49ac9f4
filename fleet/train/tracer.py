"""Running torch.profiler over the steps that the worker asks for. `workers.telemetry.traces` is the other end."""

import atexit
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fleet.system.shared_counters import SharedCounters
from fleet.system.step_timer import STEP_TIMER


@dataclass
class _Recording:
    request: dict[str, Any]
    first: int
    profiler: Any


class Tracer:
    def __init__(self, counters: SharedCounters, tell: Callable[..., None]) -> None:
        from torch.autograd import profiler

        self._counters, self._tell, self._pid = counters, tell, os.getpid()
        self._read = 0
        self._queue: list[dict[str, Any]] = []
        self._recording: _Recording | None = None
        self._profiler_in_use = False
        """A profiler has been prepared or started. torch supports one at a time, and may crash on a second."""
        for name, in_use in (("_prepare_profiler", True), ("_enable_profiler", True), ("_disable_profiler", False)):
            setattr(profiler, name, self._stopping_ours_first(getattr(profiler, name), in_use))

    @property
    def wanted(self) -> bool:
        return self._recording is not None or self._counters.trace_count > self._read or bool(self._queue)

    def after_step(self) -> None:
        if self._counters.trace_count > self._read:
            requests = self._counters.trace_requests()
            self._queue += requests[self._read :]
            self._read = len(requests)
        # One step never both ends and starts a trace: the optimizer's open event belongs to the old profiler.
        if self._recording:
            if STEP_TIMER.steps >= self._recording.first + self._recording.request["steps"]:
                self.finish()
                STEP_TIMER.restart_step()
        elif due := next((request for request in self._queue if request["first"] <= STEP_TIMER.steps), None):
            self._queue.remove(due)
            self._begin(due)
            STEP_TIMER.restart_step()

    def forget_requests(self) -> None:
        """The counters are now another trial's."""
        self._read, self._queue = 0, []

    def _begin(self, request: dict[str, Any]) -> None:
        import torch

        if self._profiler_in_use:
            self._tell("trace", request=request["id"], problem="the job's own torch.profiler was running")
            return
        kinds = torch.profiler.ProfilerActivity
        try:
            activities = [kinds.CPU, kinds.CUDA] if torch.cuda.is_initialized() else [kinds.CPU]
            profiler = torch.profiler.profile(activities=activities)
            profiler.start()
        except Exception as error:
            self._profiler_in_use = False
            self._tell("trace", request=request["id"], problem=f"torch.profiler could not start: {error}")
        else:
            self._recording = _Recording(request, STEP_TIMER.steps, profiler)
            atexit.register(self.finish)

    def finish(self) -> None:
        recording, self._recording = self._recording, None
        atexit.unregister(self.finish)
        if recording is None or os.getpid() != self._pid:
            return
        request = recording.request["id"]
        try:
            recording.profiler.stop()
            recording.profiler.export_chrome_trace(str(self._counters.trace_file(request)))
        except Exception as error:
            self._tell("trace", request=request, problem=f"torch.profiler could not save it: {error}")
        else:
            self._tell("trace", request=request, first=recording.first, steps=STEP_TIMER.steps - recording.first)

    def _stopping_ours_first(self, function: Callable[..., Any], in_use: bool) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if in_use and self._recording:
                self.finish()
            self._profiler_in_use = in_use
            return function(*args, **kwargs)

        return call
