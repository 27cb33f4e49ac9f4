"""Numbers that a rank and its worker share in memory, for things too frequent for a message."""

import faulthandler
import json
import mmap
import signal
import time
from pathlib import Path
from typing import Any

from fleet.system.stopwatch import FIGURES, WATCH

STACK_SIGNAL = signal.SIGURG
"""Asks a rank for its stacks. A process that has not asked for this signal ignores it."""

_BEATS, _CALLS, _STOP_AT, _TRACES = range(4)
_FIGURES_AT = 8 * 4
_SIZE = _FIGURES_AT + 8 * len(FIGURES)
_HOLD = -1


class Pulse:
    def __init__(self, folder: Path, *, create: bool = False) -> None:
        self._folder = folder
        self.stack_file = folder / "stack"
        with (folder / "pulse").open("w+b" if create else "r+b") as file:
            if create:
                file.truncate(_SIZE)
            shared = memoryview(mmap.mmap(file.fileno(), _SIZE))
        self._numbers = shared[:_FIGURES_AT].cast("q")
        self._figures: Any = shared[_FIGURES_AT:].cast("d")

    def trace_file(self, request: str) -> Path:
        return self._folder / f"trace.{request}.json"

    # The rank's side.

    def beat(self) -> None:
        self._numbers[_BEATS] += 1

    def start_stopwatch(self) -> None:
        WATCH.start(self._figures)

    @property
    def traces(self) -> int:
        """How many have been asked for."""
        return self._numbers[_TRACES]

    def trace_requests(self) -> list[dict[str, Any]]:
        count = self.traces  # Read first: the worker may be writing a further line.
        return [json.loads(line) for line in (self._folder / "traces").read_text().splitlines()[:count]]

    def offer_stacks(self) -> None:
        # faulthandler needs no GIL, so it answers even when the rank is stuck in native code.
        faulthandler.register(STACK_SIGNAL, self.stack_file.open("ab"), all_threads=True)

    def should_stop(self) -> bool:
        """Count the call before reading the verdict, so that the worker never chooses a call we have passed."""
        self._numbers[_CALLS] += 1
        while self._numbers[_STOP_AT] == _HOLD:
            time.sleep(0.001)
        return self.stopped

    # The worker's side.

    @property
    def beats(self) -> int:
        return self._numbers[_BEATS] + self._numbers[_CALLS]

    @property
    def calls(self) -> int:
        return self._numbers[_CALLS]

    @property
    def stopped(self) -> bool:
        return 0 < self._numbers[_STOP_AT] <= self._numbers[_CALLS]

    def figures(self) -> dict[str, float]:
        return dict(zip(FIGURES, self._figures.tolist(), strict=True))

    def ask_for_trace(self, request: dict[str, Any]) -> None:
        with (self._folder / "traces").open("a") as file:
            file.write(json.dumps(request) + "\n")
        self._numbers[_TRACES] += 1

    def hold(self) -> None:
        """Make the rank's next call wait while the nodes agree on the call at which all ranks stop."""
        self._numbers[_STOP_AT] = _HOLD

    def stop_at(self, call: int) -> None:
        """0 lets the rank go on without a stop."""
        self._numbers[_STOP_AT] = call
