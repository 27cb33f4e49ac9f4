"""Runs one trial after another in this process. `workers.node.kept_processes` is the other end."""

import contextlib
import gc
import json
import os
import resource
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any, Protocol

from fleet.client import driver_backend
from fleet.system import processes
from fleet.train import link, session
from workers.child import forks, forkserver, startup

_THREADS_END_S = 0.1
"""Some threads, such as those that feed a closed queue, end a moment after their work."""


class Runner(Protocol):
    def __call__(self) -> None:
        """Run the trial whose session is current."""

    def release(self) -> bool:
        """Clean up what is kept from one trial to the next. Returns whether there was anything."""


def run_trials(worker: link.Link, runner: Runner) -> None:
    """Return when the process is to end. A trial's error is raised, so no trial runs after one that has failed."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    streams = sys.stdout, sys.stderr
    try:
        while True:
            _run_one(runner)
            if (channel := _offer(worker, runner, streams)) is None:
                return
            session.end()
            signal.setitimer(signal.ITIMER_REAL, 0)
            for number, handler in handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)
            with channel:
                if not _take_next_trial(channel):
                    return
            session.begin_next(worker)
    finally:
        runner.release()


def _run_one(runner: Runner) -> None:
    try:
        runner()
    except SystemExit as stop:  # This is also how `report` ends a trial that its sweep stops or pauses.
        if stop.code not in (None, 0):
            raise


def _offer(worker: link.Link, runner: Runner, streams: tuple[object, object]) -> socket.socket | None:
    """Return the socket on which the next trial will come, if the worker keeps the process. That ends this trial."""
    obstacle = _obstacle(streams)
    if obstacle and runner.release():
        obstacle = _obstacle(streams)
    worker.finish_trace()
    forks.flush_files()
    own, reaped = (
        forkserver.usage_of(resource.getrusage(of)) for of in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    usage = {name: own[name] + reaped[name] for name in own} | {"peak_rss": own["peak_rss"]}
    descriptors: list[int] = []
    worker.exchange(forkserver.OFFER + json.dumps({"obstacle": obstacle, "usage": usage}).encode() + b"\n", descriptors)
    return socket.socket(fileno=descriptors[0]) if descriptors else None


def _obstacle(streams: tuple[object, object]) -> str:
    """What the trial has left that could act in the next one's name, or that only the end of a process completes."""
    gc.collect()
    deadline = time.monotonic() + _THREADS_END_S
    for thread in threading.enumerate():
        # tqdm starts one thread for the rest of the process, which only redraws the bars that are open.
        if thread is not threading.current_thread() and type(thread).__module__ != "tqdm._monitor":
            while thread.is_alive() and time.monotonic() < deadline:  # One that Python did not start cannot be joined.
                time.sleep(0.002)
            if thread.is_alive():
                return f"it left the thread {thread.name} running"
    if children := processes.children():
        return f"it left a child process, {children[0]}"
    own = (os.environ.get(name) for name in (driver_backend.FOLDER_VARIABLE, "FLEET_CHECKPOINT_DIR"))
    folders = tuple(f"{os.path.realpath(folder)}/" for folder in own if folder)
    for path in processes.files_open_for_writing(os.getpid()):
        if path.startswith(folders):
            return f"it left {os.path.basename(path)} open for writing in its folder"
    if (sys.stdout, sys.stderr) != streams or any(getattr(each, "closed", False) for each in streams):
        return "it left sys.stdout or sys.stderr replaced or closed"
    distributed = sys.modules.get("torch.distributed")
    if forks.has_groups() or (distributed and distributed.is_available() and distributed.is_initialized()):
        return "it made a process group"
    if getattr(sys.modules.get("mlflow"), "active_run", lambda: None)():
        return "it left an MLflow run active"
    return ""


def _take_next_trial(channel: socket.socket) -> bool:
    """Wait for a trial, and move to its log, variables and folder. Returns False if the worker has none."""
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    try:
        order, descriptors = forkserver.receive_order(channel)
    except (EOFError, OSError):
        return False
    forkserver.redirect_output(descriptors)
    _change_variables(order["variables"])
    os.chdir(order["folder"])
    startup.follow_job()
    _reset_peak_memory()
    channel.sendall(b"\n")
    return True


def _change_variables(changes: dict[str, Any]) -> None:
    """The others stay as they are, since a module that has set one when it was imported will not do so again."""
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _reset_peak_memory() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_bytes(b"5")
