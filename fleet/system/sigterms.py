"""Records that a process of a rank has handled a SIGTERM which the job did not send to itself.

Lightning, like many scripts' own handlers, then exits with 0 although its work is not done. Python does not tell a
handler who sent the signal, so this goes by which process got it. The rank's outermost Python process always counts.
The job may stop any other one, such as a server that it started, so those count only if they were training.

`workers/child/startup/site/sitecustomize.py` loads this file into any interpreter of a job, so it uses only the
standard library of Python 3.8, and imports as little of that as it can.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` calls this module, and is much slower to import.
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

FOLDER_VARIABLE = "FLEET_SIGTERM_FOLDER"
OUTERMOST_VARIABLE = "FLEET_OUTERMOST_PYTHON"
"""The worker sets this to nothing, and each Python that finds it so puts its own pid there."""
HANDLED_FILE = "sigterm"
_REPORTER_VARIABLE = "FLEET_RANK_PID"
"""The pid of the process that reports through `fleet.train`, which is the rank whatever has started it."""
_TIMEOUT_COMMAND = rb"(?:[^\0]*/)?timeout\0(?:(?:-[ks]|--kill-after|--signal)\0[^\0]*\0|-[^\0]*\0)*([\d.]+)([smhd]?)\0"
_SECONDS = {b"": 1, b"s": 1, b"m": 60, b"h": 3600, b"d": 86400}


def install() -> None:
    """Wrap this process's handler of SIGTERM, and any that it sets later, including those of asyncio and uvloop."""
    folder = os.environ.get(FOLDER_VARIABLE)
    if not folder or _signal.signal.__module__ != "_signal":  # sitecustomize may have installed it.
        return
    # A shell may later `kill` what it starts with `&`. It has that ignore SIGINT, or else gives it a process group.
    in_background = _signal.getsignal(_signal.SIGINT) == _signal.SIG_IGN or os.getpgrp() == os.getpid() != os.getsid(0)
    if not os.environ.get(OUTERMOST_VARIABLE) and not in_background:
        os.environ[OUTERMOST_VARIABLE] = str(os.getpid())
    deadline = _deadline()  # By the time that a signal arrives, the processes in between may have gone.
    set_handler, get_handler, kill, kill_group = _signal.signal, _signal.getsignal, os.kill, os.killpg

    def signal(number: int, handler: Any) -> Any:
        if number == _signal.SIGTERM and callable(handler):
            handler = _Recording(handler, folder, deadline)
        return _unwrapped(set_handler(number, handler))

    _signal.signal, _signal.getsignal = signal, lambda number: _unwrapped(get_handler(number))
    os.kill, os.killpg = _Sending(kill, folder), _Sending(kill_group, folder)
    if callable(handler := get_handler(_signal.SIGTERM)):
        try:  # noqa: SIM105
            signal(_signal.SIGTERM, handler)
        except ValueError:  # Only the main thread may set a handler.
            pass


class _Sending:
    """Replaces `os.kill` or `os.killpg`. A plain function would become a method in any class that holds it."""

    __module__ = "os"

    def __init__(self, send: Callable[[int, int], None], folder: str) -> None:
        self._send, self._folder, self.__name__ = send, folder, send.__name__

    def __call__(self, target: int, number: int) -> None:
        if number == _signal.SIGTERM and abs(target) != os.getpid():
            _touch(f"{_present(self._folder)}/sent.{abs(target)}")
        self._send(target, number)

    def __reduce__(self) -> str:
        return self.__name__


class _Recording:
    def __init__(self, handler: Callable[[int, Any], Any], folder: str, deadline: float) -> None:
        self.handler, self._folder, self._deadline, self._pid = handler, folder, deadline, os.getpid()

    def __call__(self, number: int, frame: Any) -> Any:
        if self._pid == os.getpid() and self._is_from_outside():  # A fork inherits the handler, but not the work.
            _touch(f"{_present(self._folder)}/{HANDLED_FILE}")
        return self.handler(number, frame)

    def _is_from_outside(self) -> bool:
        if time.monotonic() >= self._deadline:
            return False
        if str(self._pid) in (os.environ.get(OUTERMOST_VARIABLE), os.environ.get(_REPORTER_VARIABLE)):
            return True
        folder = _present(self._folder)
        sent_by_job = any(os.path.exists(f"{folder}/sent.{target}") for target in (self._pid, os.getpgrp()))
        return not sent_by_job and _has_optimizer()


def _present(first_folder: str) -> str:
    """A process that runs several trials has another folder for each."""
    return os.environ.get(FOLDER_VARIABLE) or first_folder


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Recording) else handler


def _deadline() -> float:
    """When a `timeout` that the job has put around this process will end it on purpose, by the monotonic clock."""
    pid, deadline = os.getpid(), float("inf")
    try:
        while pid != os.getsid(0):
            pid = int(_status(pid)[1])
            with open(f"/proc/{pid}/cmdline", "rb") as file:
                command = file.read()
            if b"timeout\0" not in command:
                continue
            import re

            if (found := re.match(_TIMEOUT_COMMAND, command)) and (limit_s := float(found[1]) * _SECONDS[found[2]]):
                age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - int(_status(pid)[19]) / os.sysconf("SC_CLK_TCK")
                deadline = min(deadline, time.monotonic() + limit_s - age_s)
    except (OSError, ValueError):  # Only Linux has /proc.
        pass
    return deadline


def _status(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the command's name."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()


def _has_optimizer() -> bool:
    import gc

    optimizer = getattr(sys.modules.get("torch.optim"), "Optimizer", None)
    return optimizer is not None and any(issubclass(kind, optimizer) for kind in set(map(type, gc.get_objects())))


def _touch(path: str) -> None:
    try:  # noqa: SIM105
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError:
        pass
