"""Adopts and kills the processes that outlive a fork server."""

import asyncio
import contextlib
import os
import subprocess
import threading
from typing import Any

from fleet.system import processes

_AGAIN_S = 0.05

started: set[int] = set()
"""The session leaders that the worker has started. Whoever starts one waits for it, and then removes it from here."""
_lock = threading.Lock()


def start_session(command: str | list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a process in a session of its own, and keep it from being taken for an orphan."""
    with _lock:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
        started.add(process.pid)
    return process


def adopt() -> None:
    processes.adopt_orphans()
    started.update(processes.children())  # These belong to a script that became the worker by `exec`.


def reap(*, kill: bool = False) -> bool:
    """Reap the orphans that have exited. Returns whether there were any orphans, alive or not."""
    found = False
    with _lock:
        for pid in set(processes.children()) - started:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                # A child in the worker's session is a tool, such as pip, that a thread is waiting for.
                if os.getsid(pid) != os.getsid(0):
                    found = True
                    if kill:
                        processes.kill_group(pid)
                    os.waitpid(pid, os.WNOHANG)
    return found


def kill_all() -> None:
    """Kill orphans until none is left, since the worker adopts each one's children as it dies."""
    if reap(kill=True):
        asyncio.get_running_loop().call_later(_AGAIN_S, kill_all)
