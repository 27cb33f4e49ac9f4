"""Detects a stalled or hung rank by comparing it with its own usual pace, and captures its stack."""

import asyncio
import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from fleet.model import limits
from fleet.model.attempts import Stack
from fleet.system import processes
from fleet.system.shared_counters import STACK_SIGNAL, SharedCounters

_STALL_FACTOR = 10
_IDLE_SHARE = 0.05
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_WAITING = re.compile(
    r"torch/(distributed/(?!checkpoint/filesystem)|autograd/|nn/parallel/|recovery/(mirror|orders|buddy_links))"
    r"|fleet/train/link"
)
_HOOKS = "/fleet/train/step_hooks.py"
_OWN_FRAMES = re.compile(r"/workers/child/(rank|forkserver)\.py$|^<frozen runpy>$")


@dataclass
class HangDetector:
    """Is sampled at a steady rate. Steps, reports and stop checks count as beats; output only shows life."""

    minimum_s: float
    timeout_s: float | None
    cpu_s: Callable[[], float]
    """The processor time that the rank has used."""
    silent_s: float = 0.0
    _beats: int = 0
    _reads: int = 0
    _active_samples: int = 0
    _longest_s: float = 0.0
    _cpu_s: float = 0.0
    _flagged: bool = False
    _hung: bool = False

    def sample(
        self, elapsed_s: float, beats: int, reads: int, steps: int | None
    ) -> Literal["stalled", "hung", "revived"] | None:
        """`steps` is None for a program whose steps cannot be seen, such as one that a shell starts."""
        if (beats, reads) != (self._beats, self._reads):
            if self._beats >= 2:  # Starting up, and the first step, say nothing of the usual pace.
                self._longest_s = max(self._longest_s, self.silent_s + elapsed_s)
            self._active_samples += 1
            self._beats, self._reads, self.silent_s = beats, reads, 0.0
            flagged, self._flagged = self._flagged, False
            return "revived" if flagged else None
        self.silent_s += elapsed_s
        underway = self._active_samples >= 5 if steps is None else steps >= 2
        if self.timeout_s and underway and self.silent_s >= self.timeout_s and not self._hung:
            if steps is None and self._has_worked():  # The output may have come before a long compile.
                self.silent_s = 0.0
                return None
            self._hung = True
            return "hung"
        if beats >= 3 and not self._flagged and self.silent_s >= max(self.minimum_s, _STALL_FACTOR * self._longest_s):
            self._flagged = True
            return "stalled"
        return None

    def restart(self) -> None:
        """Forget the silence so far, and any verdict on it: the rank that this one waited for is being replaced."""
        self.silent_s, self._flagged, self._hung = 0.0, False, False

    def _has_worked(self) -> bool:
        before, self._cpu_s = self._cpu_s, self.cpu_s()
        return abs(self._cpu_s - before) > _IDLE_SHARE * self.silent_s


async def take_stack(pid: int, counters: SharedCounters, silent_s: float) -> Stack:
    dump = ""
    with contextlib.suppress(OSError):  # The file is in the rank's own folder.
        counters.stack_file.write_bytes(b"")
        processes.send_signal(pid, STACK_SIGNAL)
        for _ in range(20):
            await asyncio.sleep(0.05)
            before, dump = dump, counters.stack_file.read_text(errors="replace")
            if dump and dump == before:
                break
    # The main thread comes last, its innermost frame first.
    frames = [frame for frame in _FRAME.findall(dump.strip().rpartition("\n\n")[2]) if not frame[0].endswith(_HOOKS)]
    if not frames:
        return Stack("  (no stack: the process is stopped, or is not Python under Fleet)", silent_s, waiting=False)
    outermost = min((at for at, frame in enumerate(frames) if _OWN_FRAMES.search(frame[0])), default=len(frames))
    shown = reversed(frames[:outermost] or frames)
    text = "\n".join(f'  File "{path}", line {line}, in {name}' for path, line, name in shown)
    return Stack(text[-limits.ERROR_CHARS :], silent_s, waiting=bool(_WAITING.search(frames[0][0])))
