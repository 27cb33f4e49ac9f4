"""Tying processes' lives together. The `prctl` calls exist on Linux alone, and do nothing elsewhere."""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36

INSTALL_ROOT = str(Path(__file__).parents[2])
"""The folder that holds the `fleet` and `workers` packages."""


def signal_on_parent_death(signal_number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal_number)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def keep_private() -> None:
    """Only root may then read this process's variables, memory and descriptors. What it executes is not affected."""
    _prctl(_PR_SET_DUMPABLE, 0)


def send_signal(pid: int, signal_number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal_number)


def kill_group(pid: int) -> None:
    """Kill a process and the group that it leads, if it has made one yet."""
    send_signal(-pid, signal.SIGKILL)
    send_signal(pid, signal.SIGKILL)


def python_module(module: str, *arguments: str) -> list[str]:
    """The command that runs one of our modules, whatever the current folder holds."""
    return [sys.executable, "-P", "-m", module, *arguments]


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *(ctypes.c_ulong(number) for number in (value, 0, 0, 0)))
