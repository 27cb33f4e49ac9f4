"""Counters that a rank and its worker share through a mapped file, for updates too frequent to send as messages."""

import contextlib
import faulthandler
import json
import mmap
import os
import signal
import struct
import time
import weakref
from pathlib import Path
from typing import Any, BinaryIO

from fleet.system.step_timer import STEP_TIMER, TIMINGS

STACK_SIGNAL = signal.SIGURG
"""Makes a rank dump its stacks. A process that has no handler for this signal ignores it."""

_OPTIMIZER_STEPS, _STOP_CHECKS, _STOP_AT, _TRACES = range(4)
_TIMINGS_AT = 8 * 4
_SIZE = _TIMINGS_AT + 8 * len(TIMINGS)
_HOLD = -1


class _FileArray:
    """The worker's view of some of the numbers. It reads and writes the file instead of mapping it.

    A mapping raises SIGBUS, which would end every job on the node, if the disk is full or a job truncates the file.
    """

    def __init__(self, descriptor: int, offset: int, count: int, kind: str) -> None:
        self._descriptor, self._offset, self._count, self._kind = descriptor, offset, count, kind

    def __getitem__(self, index: int) -> Any:
        return self.tolist()[index]

    def __setitem__(self, index: int, value: int) -> None:
        with contextlib.suppress(OSError):  # A rank that misses a request to stop is killed at the end of its grace.
            os.pwrite(self._descriptor, struct.pack(self._kind, value), self._offset + 8 * index)

    def tolist(self) -> list[Any]:
        data = os.pread(self._descriptor, 8 * self._count, self._offset).ljust(8 * self._count, b"\0")
        return list(struct.unpack(f"{self._count}{self._kind}", data))


class SharedCounters:
    def __init__(self, folder: Path, *, create: bool = False) -> None:
        """The worker creates the file in the rank's folder, and the rank maps it."""
        self._folder = folder
        self._numbers: memoryview | _FileArray
        self._timings: Any
        self._stacks: BinaryIO | None = None
        if create:
            (folder / "pulse").write_bytes(bytes(_SIZE))  # A sparse file could not be filled on a full disk.
            descriptor = os.open(folder / "pulse", os.O_RDWR)
            weakref.finalize(self, os.close, descriptor)
            self._numbers = _FileArray(descriptor, 0, _TIMINGS_AT // 8, "q")
            self._timings = _FileArray(descriptor, _TIMINGS_AT, len(TIMINGS), "d")
        else:
            self.map(folder)

    @property
    def stack_file(self) -> Path:
        return self._folder / "stack"

    def trace_file(self, request: str) -> Path:
        return self._folder / f"trace.{request}.json"

    # The rank's side.

    def map(self, folder: Path) -> None:
        with (folder / "pulse").open("r+b") as file:
            shared = memoryview(mmap.mmap(file.fileno(), _SIZE))
        self._folder = folder
        self._numbers, self._timings = shared[:_TIMINGS_AT].cast("q"), shared[_TIMINGS_AT:].cast("d")

    def count_optimizer_step(self) -> None:
        self._numbers[_OPTIMIZER_STEPS] += 1

    def start_step_timer(self) -> None:
        STEP_TIMER.start(self._timings)

    @property
    def trace_count(self) -> int:
        """How many traces the worker has requested."""
        return self._numbers[_TRACES]

    def trace_requests(self) -> list[dict[str, Any]]:
        count = self.trace_count  # Read first: the worker may be writing a further line.
        return [json.loads(line) for line in (self._folder / "traces").read_text().splitlines()[:count]]

    def enable_stack_dumps(self) -> None:
        # faulthandler needs no GIL, so it answers even when the rank is stuck in native code.
        former, self._stacks = self._stacks, self.stack_file.open("ab")
        faulthandler.register(STACK_SIGNAL, self._stacks, all_threads=True)
        if former:
            former.close()

    def should_stop(self) -> bool:
        """The check is counted before the stop is read, so that the worker never picks a check that has passed."""
        self._numbers[_STOP_CHECKS] += 1
        while self._numbers[_STOP_AT] == _HOLD:
            time.sleep(0.001)
        return self.stopped

    def set_stop_checks(self, count: int) -> None:
        self._numbers[_STOP_CHECKS] = count

    # The worker's side.

    @property
    def activity(self) -> int:
        """A number that grows for as long as the rank takes steps or checks for a stop."""
        return self._numbers[_OPTIMIZER_STEPS] + self._numbers[_STOP_CHECKS]

    @property
    def optimizer_steps(self) -> int:
        return self._numbers[_OPTIMIZER_STEPS]

    @property
    def stop_checks(self) -> int:
        return self._numbers[_STOP_CHECKS]

    @property
    def stopped(self) -> bool:
        return 0 < self._numbers[_STOP_AT] <= self._numbers[_STOP_CHECKS]

    @property
    def steps(self) -> int:
        """Optimizer steps, or checks for a stop if there have been more of those."""
        return max(self._numbers[_OPTIMIZER_STEPS], self._numbers[_STOP_CHECKS])

    def timings(self) -> dict[str, float]:
        return dict(zip(TIMINGS, self._timings.tolist(), strict=True))

    def ask_for_trace(self, request: dict[str, Any]) -> None:
        with (self._folder / "traces").open("a") as file:
            file.write(json.dumps(request) + "\n")
        self._numbers[_TRACES] += 1

    def hold(self) -> None:
        """Make the rank's next `should_stop` wait, while the nodes agree on the check at which all ranks stop."""
        self._numbers[_STOP_AT] = _HOLD

    def stop_at(self, call: int) -> None:
        """Make `should_stop` true from this call of it onwards. 0 lets the rank continue."""
        self._numbers[_STOP_AT] = call
