"""What the user's program is doing: how much work it has done, and which of its lines is running.

Nobody tells a data loader or a dataset whether it feeds training or evaluation, or whether the loop skips batches after
a restart. Both infer it from what this module measures.
"""

import collections
import dis
import functools
import inspect
import itertools
import sys
import traceback
from types import CodeType, FrameType
from typing import Any, NamedTuple

from fleet.system.step_timer import STEP_TIMER


class Counters(NamedTuple):
    """Running totals of this process."""

    steps: int
    """Optimizer steps."""
    autograd_operations: int
    collectives: int
    reports: int

    @classmethod
    def now(cls, reports: int = 0, collectives: int = 0) -> "Counters":
        """The arguments are the session's counts of reports and of Fleet's own collectives."""
        if "torch" not in sys.modules:
            return cls(STEP_TIMER.steps, 0, collectives, reports)
        from fleet.system import torch_internals

        collectives += torch_internals.collectives()
        return cls(STEP_TIMER.steps, torch_internals.autograd_operations(), collectives, reports)

    @property
    def gradient_work(self) -> tuple[int, int]:
        """A value that changes whenever the program runs a model with gradients or steps an optimizer."""
        return self.steps, self.autograd_operations


def gradients_are_on() -> bool:
    return "torch" not in sys.modules or bool(sys.modules["torch"].is_grad_enabled())


def calling_frames() -> list[FrameType]:
    """The program's own frames, from the innermost out to its training function or its script."""

    def is_fleets(frame: FrameType) -> bool:
        package = str(frame.f_globals.get("__package__")).partition(".")[0]
        return package in ("fleet", "workers") or frame.f_globals.get("__name__") == "runpy"

    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return list(itertools.takewhile(lambda frame: not is_fleets(frame), itertools.dropwhile(is_fleets, frames)))


def call_site(depth: int | None = None) -> str:
    """Names the lines that the innermost `depth` frames are running, alike on every rank and in every attempt."""
    return ",".join(f"{frame.f_code.co_name}:{frame.f_lineno}" for frame in calling_frames()[:depth])


def in_for_statement() -> bool:
    """Whether a `for` statement is asking for the next item, and not a call such as `next` or `list`."""
    frames = calling_frames()
    if not frames:
        return False
    names = (dis.opname[frames[0].f_code.co_code[at]] for at in range(frames[0].f_lasti, -1, -2))
    return next((name for name in names if name != "CACHE"), "") in ("FOR_ITER", "SEND")


def in_bare_next() -> bool:
    """Whether `next`, with no default, is asking for the next item."""
    line = [each for frame in calling_frames()[:1] for each in _instructions(frame.f_code, frame.f_lineno)]
    calls = [each.arg for each in line if each.opname == "CALL"]
    return any(each.argval == "next" for each in line) and 2 not in calls


class ContinueDetector:
    """Traces the calling loop while it has one batch, to see whether it runs a guard like `if step < done: continue`.

    Enter it before the batch is handed over, and leave it when the loop asks for the next.
    """

    def __init__(self) -> None:
        self._frames: list[FrameType] = []
        self._lines: collections.deque[tuple[CodeType, int]] = collections.deque(maxlen=3)

    def __enter__(self) -> "ContinueDetector":
        if sys.gettrace() is None:  # A debugger keeps its own trace function.
            self._frames = calling_frames()[:3]
            for frame in self._frames:
                frame.f_trace = self._trace
            # A frame is traced only while there is a global trace function. This one gives None for every new frame.
            sys.settrace(getattr)
        return self

    def __exit__(self, *_: object) -> None:
        if self._frames and sys.gettrace() is getattr:
            sys.settrace(None)
        while self._frames:
            self._frames.pop().f_trace = None

    @property
    def continued(self) -> bool:
        """The last three lines were a guard, `continue`, and the loop's own line."""
        if len(self._lines) < 3:
            return False
        guard, jump = _instructions(*self._lines[0]), _instructions(*self._lines[1])
        # A guard such as `if step % 10` or `if rank != 0` follows the work, and leaves out a log or a save.
        selects = any(each.argrepr == "%" or each.argval in ("==", "!=") for each in guard)
        return all(map(_is_continue, jump)) and not selects

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            self._lines.append((frame.f_code, frame.f_lineno))
        return self._trace


@functools.lru_cache(64)
def _instructions(code: CodeType, line: int) -> list[dis.Instruction]:
    """A rank may not have the source of the function that it runs, so lines are judged by their bytecode."""
    return [each for each in dis.get_instructions(code) if each.positions and each.positions.lineno == line]


def _is_continue(instruction: dis.Instruction) -> bool:
    _, _, start, end = instruction.positions or (None,) * 4
    is_jump = instruction.opname.startswith(("NOP", "EXTENDED_ARG", "JUMP"))
    return is_jump and (end or 0) - (start or 0) == len("continue")
