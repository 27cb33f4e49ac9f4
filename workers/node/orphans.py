"""Processes that outlive a fork server. The worker adopts them, so that it can end them."""

import asyncio
import contextlib
import os
import threading

from fleet.system import processes

_AGAIN_S = 0.05

started: set[int] = set()
"""The worker's own children that lead a session. Whoever starts one adds it here, under `lock`, and waits for it."""
lock = threading.Lock()


def adopt() -> None:
    processes.adopt_orphans()
    started.update(processes.children())  # Those of a script that has become the worker by `exec`.


def reap(*, kill: bool = False) -> bool:
    """Wait for those that have ended. Says whether there were any, ended or not."""
    found = False
    with lock:
        for pid in set(processes.children()) - started:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                # A child in our own session is a helper, such as pip, that one of our threads is waiting for.
                if os.getsid(pid) != os.getsid(0):
                    found = True
                    if kill:
                        processes.kill_group(pid)
                    os.waitpid(pid, os.WNOHANG)
    return found


def kill_all() -> None:
    """Each one's children come to us as it dies, so this goes on until none is left."""
    if reap(kill=True):
        asyncio.get_running_loop().call_later(_AGAIN_S, kill_all)
