"""Three numbers that a rank and its worker share in memory, for things too frequent for a message."""

import faulthandler
import mmap
import signal
import time
from pathlib import Path

STACK_SIGNAL = signal.SIGURG
"""Asks a rank for its stacks. A process that has not asked for this signal ignores it."""

_BEATS, _CALLS, _STOP_AT = range(3)
_HOLD = -1


class Pulse:
    def __init__(self, folder: Path, *, create: bool = False) -> None:
        self.stack_file = folder / "stack"
        with (folder / "pulse").open("w+b" if create else "r+b") as file:
            if create:
                file.truncate(24)
            self._numbers = memoryview(mmap.mmap(file.fileno(), 24)).cast("q")

    # The rank's side.

    def beat(self, *_: object) -> None:
        self._numbers[_BEATS] += 1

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

    def hold(self) -> None:
        """Make the rank's next call wait while the nodes agree on the call at which all ranks stop."""
        self._numbers[_STOP_AT] = _HOLD

    def stop_at(self, call: int) -> None:
        """0 lets the rank go on without a stop."""
        self._numbers[_STOP_AT] = call
