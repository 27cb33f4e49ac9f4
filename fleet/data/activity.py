"""What the loop over a shard does with its batches.

A shard is not told whether it feeds training or evaluation, or whether the script skips batches after a restart, so it
looks. This module holds the private names of torch that it takes. Nothing here runs for each batch.
"""

import contextlib
import dis
import inspect
import itertools
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType

from fleet.system.step_timer import WATCH

Messages = Callable[[], tuple[int, int]]
"""Gives the number of reports, and of Fleet's own collectives, that the rank has made."""


@dataclass(frozen=True)
class Activity:
    """Counters that only rise."""

    steps: int
    """Optimizer steps."""
    graphs: int
    """Operations that autograd has recorded in this thread."""
    collectives: int
    reports: int

    @classmethod
    def now(cls, messages: Messages | None) -> "Activity":
        reports, collectives = messages() if messages else (0, 0)
        torch = sys.modules.get("torch")
        if torch and torch.distributed.is_available():
            for group in list(torch.distributed.distributed_c10d._world.pg_map):
                with contextlib.suppress(RuntimeError):  # MPI does not count them.
                    collectives += group._get_sequence_number_for_group()
        return cls(WATCH.steps, torch.autograd._get_sequence_nr() if torch else 0, collectives, reports)


@dataclass
class Habits:
    """What a loop was seen to do. A checkpoint records it, since a resumed loop has had no time to show it again."""

    site: str = ""
    """Where in the program the loop is."""
    steps: bool = False
    """It steps an optimizer."""
    communicates: bool = True
    """It makes a collective call for each batch. Until it has been seen not to, it is safest to assume so."""
    builds_graphs: bool = False
    """It runs a model with gradients on a batch before it asks for the next."""
    reports_each_batch: bool = False
    fetches_ahead: bool = False
    """A background thread takes the batches, so an unknown number of them were waiting when the loop saved."""


class Loop:
    """One pass's consumer."""

    def __init__(self, messages: Messages | None, before: Habits | None) -> None:
        """`before` is what the same loop did before a restart."""
        self._messages, self._before = messages, before
        frames = list(_callers())
        self.site = f"{zlib.crc32(repr([(frame.f_code.co_name, frame.f_lineno) for frame in frames]).encode()):08x}"
        self.is_for_statement = bool(frames) and _instruction(frames[0]) in ("FOR_ITER", "SEND")
        """Otherwise it calls `next`, and may not expect a pass that has no batches."""
        self.with_gradients = gradients_are_on()
        self._thread = threading.current_thread()
        self._first: Activity | None = None
        self._second: Activity | None = None

    def now(self) -> Activity:
        return Activity.now(self._messages)

    def takes_first_batch(self) -> None:
        self._first = self.now()

    def asks_for_second_batch(self) -> None:
        self._second = self.now()

    def is_idle(self) -> bool:
        """It has neither stepped an optimizer nor reported."""
        now = self.now()
        return self._first is None or (now.steps, now.reports) == (self._first.steps, self._first.reports)

    def habits(self, batches: int) -> Habits:
        """`batches` is how many it has been handed."""
        before, now = self._before or Habits(), self.now()
        if self._first is None:
            return before
        first, second = self._first, self._second or now
        # DDP broadcasts its buffers in the first forward pass of an evaluation, and in no later one.
        since = second if batches > 1 else first
        reports_each_batch = batches > 1 and now.reports - first.reports >= batches and second.reports != first.reports
        return Habits(
            self.site,
            before.steps or now.steps != first.steps,
            now.collectives - since.collectives >= max(1, batches - 1),
            before.builds_graphs or second.graphs != first.graphs,
            before.reports_each_batch or reports_each_batch,
            self._thread not in (threading.current_thread(), threading.main_thread()),
        )


def gradients_are_on() -> bool:
    return "torch" not in sys.modules or bool(sys.modules["torch"].is_grad_enabled())


def _callers() -> Iterator[FrameType]:
    """The program's own frames, from the innermost out to the training function."""

    def frames() -> Iterator[FrameType]:
        frame = inspect.currentframe()
        while frame:
            yield frame
            frame = frame.f_back

    def is_ours(frame: FrameType) -> bool:
        return str(frame.f_globals.get("__name__")).startswith("fleet.")

    return itertools.takewhile(lambda frame: not is_ours(frame), itertools.dropwhile(is_ours, list(frames())))


def _instruction(frame: FrameType) -> str:
    names = (dis.opname[frame.f_code.co_code[at]] for at in range(frame.f_lasti, -1, -2))
    return next((name for name in names if name != "CACHE"), "")
