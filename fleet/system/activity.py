"""What the user's program is doing: how much work it has done, and which of its lines is running.

Nobody tells a data loader or a dataset whether it feeds training or evaluation, or whether the loop skips batches after
a restart. Both infer it from what this module measures.
"""

import dis
import functools
import gc
import inspect
import itertools
import os
import sys
import threading
import traceback
import zlib
from types import CodeType, FrameType
from typing import Any, NamedTuple

from fleet.system.step_timer import STEP_TIMER

_reading_main_thread = threading.Lock()
os.register_at_fork(
    before=_reading_main_thread.acquire,
    after_in_parent=_reading_main_thread.release,
    after_in_child=_reading_main_thread.release,
)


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
        if "torch" in sys.modules:
            from fleet.system import torch_internals

            collectives += torch_internals.collectives()
        return cls(*gradient_work(), collectives, reports)

    @property
    def gradient_work(self) -> tuple[int, int]:
        return self.steps, self.autograd_operations


def gradient_work() -> tuple[int, int]:
    """A value that changes whenever the program runs a model with gradients or steps an optimizer."""
    if "torch" not in sys.modules:
        return STEP_TIMER.steps, 0
    from fleet.system import torch_internals

    return STEP_TIMER.steps, torch_internals.autograd_operations()


def stand_in_for_step() -> None:
    """Show some gradient work, so that a loop whose step was not run is not taken to be fetching ahead."""
    torch = sys.modules["torch"]
    with torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).neg()


def gradients_are_on() -> bool:
    return "torch" not in sys.modules or bool(sys.modules["torch"].is_grad_enabled())


def calling_frames(innermost: FrameType | None = None) -> list[FrameType]:
    """The program's own frames, from the innermost out to its training function or its script."""

    def is_fleets(frame: FrameType) -> bool:
        package = str(frame.f_globals.get("__package__")).partition(".")[0]
        return package in ("fleet", "workers") or frame.f_globals.get("__name__") == "runpy"

    frames = (frame for frame, _ in traceback.walk_stack(innermost or inspect.currentframe()))
    return list(itertools.takewhile(lambda frame: not is_fleets(frame), itertools.dropwhile(is_fleets, frames)))


def call_site(depth: int | None = None) -> str:
    """Names the lines that the innermost `depth` frames are running, alike on every rank and in every attempt."""
    lines = ",".join(f"{frame.f_code.co_name}:{frame.f_lineno}" for frame in calling_frames()[:depth])
    return f"{zlib.crc32(lines.encode()):08x}"


def variables(frames: list[FrameType]) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    for frame in frames:
        names = frame.f_locals
        found += list(names.items())
        # Before Python 3.13 this is a copy that the frame keeps, and it would keep old batches and iterators alive.
        # A fourth reference means that a debugger, or a caller of `locals()`, is using it.
        if type(names) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(names) <= 3:
            names.clear()
    return found


def script_epoch() -> int | None:
    """The program's variable `epoch`. Without `set_epoch`, only that shows whether it is still in a saved epoch."""
    found = variables(calling_frames()[:6])
    if threading.current_thread() is not threading.main_thread():  # It may be a thread that fetches ahead.
        found += _main_threads_variables()
    return next((value for name, value in found if name == "epoch" and type(value) is int), None)


def _main_threads_variables() -> list[tuple[str, Any]]:
    """Python 3.11 may collect garbage in the midst of reading a frame, and crashes if its thread returns meanwhile."""
    with _reading_main_thread:
        collects = gc.isenabled()
        gc.disable()
        try:
            return variables(calling_frames(sys._current_frames().get(threading.main_thread().ident or 0)))
        finally:
            if collects:
                gc.enable()


def in_for_statement() -> bool:
    """Whether a `for` statement is asking for the next item, and not a call such as `next` or `list`."""
    frames = calling_frames()
    if not frames:
        return False
    names = (dis.opname[frames[0].f_code.co_code[at]] for at in range(frames[0].f_lasti, -1, -2))
    return next((name for name in names if name != "CACHE"), "") in ("FOR_ITER", "SEND")


class ForLoop(NamedTuple):
    code: CodeType
    body: range
    """The offsets of the loop's instructions."""

    def is_running_in(self, frame: FrameType) -> bool:
        return frame.f_code is self.code and frame.f_lasti in self.body


def asking_loop() -> ForLoop | None:
    """The `for` statement that is asking for an iterator or its next item, through whatever wraps the data."""
    for frame in calling_frames():
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            for each in _instructions(frame.f_code, frame.f_lineno):
                if each.opname == "FOR_ITER" and each.offset >= frame.f_lasti:
                    return ForLoop(frame.f_code, range(each.offset, each.argval))
    return None


def generator_drains() -> bool:
    """Whether a generator that is asking for the next item has something left to yield after its `for` loop."""
    for frame in itertools.takewhile(lambda frame: frame.f_code.co_flags & inspect.CO_GENERATOR, calling_frames()):
        instructions = list(dis.get_instructions(frame.f_code))
        loops = [range(each.offset, each.argval) for each in instructions if each.opname == "FOR_ITER"]
        yields = [each.offset for each in instructions if each.opname == "YIELD_VALUE" and each.offset > frame.f_lasti]
        outside = [at for at in yields if not any(at in loop for loop in loops)]
        if outside and any(frame.f_lasti in loop for loop in loops):
            return True
    return False


def generator_needs_an_item() -> bool:
    """Whether a generator that is asking for the next item has no way to end, after its `for` loop, without a yield."""
    for frame in itertools.takewhile(lambda frame: frame.f_code.co_flags & inspect.CO_GENERATOR, calling_frames()):
        instructions = list(dis.get_instructions(frame.f_code))
        ends = [each.argval for each in instructions if each.opname == "FOR_ITER" and each.offset <= frame.f_lasti]
        if any(end > frame.f_lasti and not _can_return(instructions, end) for end in ends):
            return True
    return False


def _can_return(instructions: list[dis.Instruction], start: int) -> bool:
    """Whether some path from that offset returns before it yields."""
    reached = {start}
    for each, following in itertools.pairwise([*instructions, instructions[-1]]):
        if each.offset not in reached or each.opname in ("YIELD_VALUE", "RAISE_VARARGS", "RERAISE"):
            continue
        if each.opname.startswith("RETURN"):
            return True
        if each.opcode in dis.hasjrel:
            reached.add(each.argval)
        if not each.opname.startswith("JUMP"):
            reached.add(following.offset)
    return False


def in_bare_next() -> bool:
    """Whether `next`, with no default, is asking for the next item, and nothing expects a StopIteration."""
    # An iterator that wraps the data leaves the StopIteration to its own caller.
    frames = list(itertools.dropwhile(lambda frame: frame.f_code.co_name == "__next__", calling_frames()))
    if any(map(_catches_stop, frames[:2])):  # Frames further out catch it for their own iterators.
        return False
    line = [each for frame in frames[:1] for each in _instructions(frame.f_code, frame.f_lineno)]
    calls = [each.arg for each in line if each.opname == "CALL"]
    return any(each.argval == "next" for each in line) and 2 not in calls


def _catches_stop(frame: FrameType) -> bool:
    """Whether the frame is inside a `try` or a `with`, in a function that names StopIteration."""
    guarded = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return "StopIteration" in frame.f_code.co_names and any(each.start <= frame.f_lasti < each.end for each in guarded)


class _Tracing(threading.local):
    def __init__(self) -> None:
        self.detectors: list[ContinueDetector] = []


_tracing = _Tracing()
_IGNORE_NEW_FRAMES = getattr
"""A global trace function, without which no frame is traced. Unlike a lambda, torch.compile does not try to compile it.

Python calls it with a frame, "call" and None, so it gives None.
"""


class ContinueDetector:
    """Traces the calling loop while it has one batch, to see whether it runs a guard like `if step < done: continue`.

    Enter it before the batch is handed over, and leave it when the loop asks for the next. It gives way to a debugger
    or a coverage tool that has the thread's trace function.
    """

    def __init__(self) -> None:
        self.frames: list[FrameType] = []
        self._lines: dict[CodeType, list[int]] = {}
        """For each function, the line that asked for the batch, and then the last two that it has run."""
        self._continued = False
        self._active = _tracing.detectors
        self._saw_every_line = False

    def __enter__(self) -> "ContinueDetector":
        frames = calling_frames()[:3]
        self._lines = {frame.f_code: [frame.f_lineno] * 3 for frame in frames}
        if frames and sys.gettrace() in (None, _IGNORE_NEW_FRAMES):
            self.frames, self._active = frames, _tracing.detectors
            self._active.append(self)
            for frame in frames:
                frame.f_trace = _trace
            sys.settrace(_IGNORE_NEW_FRAMES)
        return self

    def __exit__(self, *_: object) -> None:
        if frames := self.frames:
            self._active.remove(self)
            self.frames, self._saw_every_line = [], sys.gettrace() is _IGNORE_NEW_FRAMES
            if self._active is _tracing.detectors:  # Another thread stops tracing at its own next line.
                _stop_unless_needed(frames)

    def note_line(self, code: CodeType, line: int) -> None:
        start, before, last = self._lines[code]
        if line <= start < last:  # The loop has gone round.
            self._continued |= _skips(code, before, last)
        self._lines[code] = [start, last, line]

    @property
    def continued(self) -> bool:
        return self._saw_every_line and self._continued

    @property
    def may_have_missed_it(self) -> bool:
        """Another tool was tracing, and the code after the loop's line has such a guard."""
        if self._saw_every_line:
            return False
        for code, (start, *_) in self._lines.items():
            lines = sorted({line for *_, line in code.co_lines() if line and line > start})
            if any(_skips(code, before, line) for before, line in itertools.pairwise([start, *lines])):
                return True
        return False


def _trace(frame: FrameType, event: str, _: object) -> None:
    for detector in [each for each in _tracing.detectors if frame in each.frames]:
        if event == "line":
            detector.note_line(frame.f_code, frame.f_lineno)
        elif event == "return" and frame is detector.frames[-1]:  # The loop will never ask for its next batch.
            detector.__exit__()
    _stop_unless_needed([frame])


def _stop_unless_needed(frames: list[FrameType]) -> None:
    """Remove only our own trace functions, since a debugger may have started meanwhile."""
    for frame in frames:
        if frame.f_trace is _trace and not any(frame in each.frames for each in _tracing.detectors):
            frame.f_trace = None
    if not _tracing.detectors and sys.gettrace() is _IGNORE_NEW_FRAMES:
        sys.settrace(None)


def _skips(code: CodeType, before: int, line: int) -> bool:
    """Whether `line` has a `continue` whose guard, on that line or else on the one `before`, may skip batches."""
    instructions = _instructions(code, line)
    others = [each for each in instructions if not _may_be_continue(each)]
    # The jump that ends a loop's body borrows the position of the statement before it.
    if {each.positions for each in instructions} == {each.positions for each in others}:
        return False
    # A guard such as `if step % 10` or `if rank != 0` follows the work, and leaves out a log or a save.
    return not any(each.argrepr == "%" or each.argval in ("==", "!=") for each in others or _instructions(code, before))


@functools.lru_cache(64)
def _instructions(code: CodeType, line: int) -> list[dis.Instruction]:
    """A rank may not have the source of the function that it runs, so lines are judged by their bytecode."""
    return [each for each in dis.get_instructions(code) if each.positions and each.positions.lineno == line]


def _may_be_continue(instruction: dis.Instruction) -> bool:
    first, last, start, end = instruction.positions or (None,) * 4
    is_jump = instruction.opname in ("NOP", "EXTENDED_ARG", "JUMP_BACKWARD", "JUMP_FORWARD")
    return is_jump and first == last and (end or 0) - (start or 0) == len("continue")
