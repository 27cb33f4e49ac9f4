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


def install() -> None:
    """Wrap this process's handler of SIGTERM, and any that it sets later, including those of asyncio and uvloop."""
    folder = os.environ.get(FOLDER_VARIABLE)
    if not folder or _signal.signal.__module__ != "_signal":  # sitecustomize may have installed it.
        return
    # A shell ignores SIGINT in what it starts with `&`, which it may later `kill`.
    in_background = _signal.getsignal(_signal.SIGINT) == _signal.SIG_IGN
    if not os.environ.get(OUTERMOST_VARIABLE) and not in_background:
        os.environ[OUTERMOST_VARIABLE] = str(os.getpid())
    set_handler, get_handler, kill, kill_group = _signal.signal, _signal.getsignal, os.kill, os.killpg

    def signal(number: int, handler: Any) -> Any:
        if number == _signal.SIGTERM and callable(handler):
            handler = _Recording(handler, folder)
        return _unwrapped(set_handler(number, handler))

    def noting_target(send: Callable[[int, int], None]) -> Callable[[int, int], None]:
        def wrapper(target: int, number: int) -> None:
            if number == _signal.SIGTERM and abs(target) != os.getpid():
                _touch(f"{folder}/sent.{abs(target)}")
            send(target, number)

        wrapper.__module__, wrapper.__qualname__ = "os", send.__name__  # So that it pickles by name.
        return wrapper

    _signal.signal, _signal.getsignal = signal, lambda number: _unwrapped(get_handler(number))
    os.kill, os.killpg = noting_target(kill), noting_target(kill_group)
    if callable(handler := get_handler(_signal.SIGTERM)):
        try:  # noqa: SIM105
            signal(_signal.SIGTERM, handler)
        except ValueError:  # Only the main thread may set a handler.
            pass


class _Recording:
    def __init__(self, handler: Callable[[int, Any], Any], folder: str) -> None:
        self.handler, self._folder, self._pid = handler, folder, os.getpid()

    def __call__(self, number: int, frame: Any) -> Any:
        if self._pid == os.getpid() and self._is_from_outside():  # A fork inherits the handler, but not the work.
            _touch(f"{self._folder}/{HANDLED_FILE}")
        return self.handler(number, frame)

    def _is_from_outside(self) -> bool:
        if _is_under_timeout():
            return False
        if str(self._pid) in (os.environ.get(OUTERMOST_VARIABLE), os.environ.get(_REPORTER_VARIABLE)):
            return True
        sent_by_job = any(os.path.exists(f"{self._folder}/sent.{target}") for target in (self._pid, os.getpgrp()))
        return not sent_by_job and _has_optimizer()


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Recording) else handler


def _is_under_timeout() -> bool:
    """Whether the job runs this process with `timeout`, which ends it by SIGTERM on purpose."""
    try:
        with open(f"/proc/{os.getppid()}/comm", "rb") as file:
            return file.read() == b"timeout\n"
    except OSError:
        return False


def _has_optimizer() -> bool:
    import gc

    optimizer = getattr(sys.modules.get("torch.optim"), "Optimizer", None)
    return optimizer is not None and any(issubclass(kind, optimizer) for kind in set(map(type, gc.get_objects())))


def _touch(path: str) -> None:
    try:  # noqa: SIM105
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError:
        pass
