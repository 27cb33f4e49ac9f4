"""A rank's entry point: it sets up the process, runs the user's program, and reports how that ended."""

import contextlib
import functools
import importlib
import io
import json
import os
import pickle
import re
import sys
from typing import Any, NoReturn

from fleet.model import params
from fleet.model.errors import ExperimentError
from fleet.system import interpreter, pickles
from fleet.train import child_processes, failures, link, log_setup, session
from workers.child import forks, reuse, startup

_PICKLED = ("function", "helper", "sweep")
"""The kinds of request whose code arrives as a pickle, not as a program's files."""


def main() -> None:
    """Run a rank in a fresh interpreter."""
    request = json.loads(sys.argv[1])
    code = _run(request)
    if request["kind"] in _PICKLED:
        _exit(code)
    sys.exit(code)


def prepare_forks() -> None:
    _our_modules()
    if codec := sys.modules.get("fleet.model.codec"):  # A driver would otherwise spend most of its start on this.
        codec.prepare()
    forks.prepare()


def run_forked(request: dict[str, Any]) -> NoReturn:
    """Run a rank in a fork of the warm server or the lean server."""
    if "store" in request:
        forks.host_store(**request["store"])
    forks.look_new(request["threads"])
    startup.install()
    _exit(_run(request["python"]))


def _run(request: dict[str, Any]) -> int:
    os.environ[link.OWNER_VARIABLE] = str(os.getpid())
    for name in _our_modules():
        del sys.modules[name]  # A user's own workers.py must be importable.
    if "job_python" in request:
        os.environ[interpreter.JOB_PYTHON_VARIABLE] = request["job_python"]
    interpreter.prepare_main(request)
    worker = link.connect()
    worker.watch()
    if request["kind"] in _PICKLED:
        child_processes.support_pickled_code()
    try:
        if request["kind"] == "function":
            return _run_function(worker, request)
        if request["kind"] == "sweep":
            from fleet.tune.runtime import driver_process

            if request.get("queued"):
                from fleet.launch import queued_sweeps

                return driver_process.serve(worker, request["target"], queued_sweeps.prepare)
            return driver_process.serve(worker, request["target"])
        if request["kind"] == "helper":
            importlib.import_module("fleet.tune.executor").serve(worker)
        else:
            interpreter.run(request)
    except SystemExit as stop:
        return forks.exit_code(stop)
    except BaseException as error:
        _report(worker, error, "setup" if isinstance(error, ExperimentError) else "process")
        return 1
    return 0


@functools.cache
def _our_modules() -> list[str]:
    return [name for name in sys.modules if name.partition(".")[0] == "workers"]


def _run_function(worker: link.Link, request: dict[str, Any]) -> int:
    import cloudpickle

    current = session.current()
    assert current
    try:
        if request["gated"]:
            worker.serve_driver()
        with open(request["target"], "rb") as file:
            function, config, backend, ingest = pickles.load(file)
            log_setup.apply(file)
        if ingest:
            ingest.attach(current)
    except BaseException as error:
        _report(worker, error, "setup")
        return 1
    if hasattr(type(function), "reuses_process"):
        if "torch" in sys.modules:
            forks.keep_groups()
        reuse.run_trials(worker, function)
        return 0
    with backend._running() if backend else contextlib.nullcontext():
        if "torch" in sys.modules:
            forks.keep_groups()
        value = session.call(function, config)
    if value is not None and worker.greeting["world_rank"] == 0:
        try:
            worker.hand_over_return_value(cloudpickle.dumps(value))
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise TypeError(f"the training function's return value cannot be pickled: {error}") from None
    return 0


def _report(worker: link.Link, error: BaseException, kind: str) -> None:
    """The worker writes the traceback to the log, so that followers see it once, at the end."""
    failures.strip_frames(error)
    if isinstance(error, json.JSONDecodeError) and error.doc == params.TOO_LARGE:
        error.args = (error.doc.removeprefix("@"),)
    shown = io.StringIO()
    with contextlib.redirect_stderr(shown), contextlib.suppress(Exception):
        sys.excepthook(type(error), error, error.__traceback__)
    with contextlib.suppress(OSError):
        worker.fail(error, kind, re.sub(r"(?m)^\[rank\d+\]: ", "", shown.getvalue()))


def _exit(code: int) -> NoReturn:
    forks.end(code, lambda: link.connect().announce_exit(code))
