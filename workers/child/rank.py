"""A rank's entry point: it sets up the process, runs the user's program, and reports how that ended."""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import io
import json
import logging
import multiprocessing.process
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import time
import weakref
import zipfile
from datetime import timedelta
from typing import Any, NoReturn

from fleet.model import params
from fleet.model.errors import ExperimentError
from fleet.system import interpreter, pickles, versions
from fleet.train import child_processes, failures, link, log_setup, session
from workers.child import startup

_PICKLED = ("function", "helper", "sweep")
"""The kinds of request whose code arrives as a pickle, not as a program's files."""
_GROUPS: list[object] = []
_IO_BASE: Any = io.IOBase.__base__
"""This has the same subclasses as `io.IOBase`, but checking for it does not search every abstract class."""


def main() -> None:
    """Run a rank in a fresh interpreter."""
    request = json.loads(sys.argv[1])
    code = _run(request)
    if request["kind"] in _PICKLED:
        _exit(code)
    sys.exit(code)


def prepare_forks() -> None:
    """Do once, in the fork server, the work that would make each fork copy many memory pages."""
    _our_modules()
    if codec := sys.modules.get("fleet.model.codec"):  # A driver would otherwise spend most of its start on this.
        codec.prepare()
    sys.path_importer_cache.clear()  # Each fork looks at the folders afresh.
    # At exit, these would unregister each of torch's operators, which takes longer than all else in a short rank.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.detach()
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        dump = dynamo.dump_compile_times  # This formats its table even if logging is off.
        atexit.unregister(dump)
        atexit.register(lambda: dynamo.log.isEnabledFor(logging.INFO) and dump())


def run_forked(request: dict[str, Any]) -> NoReturn:
    """Run a rank in a fork of the warm server or the lean server."""
    if "store" in request:
        _host_store(**request["store"])
    _look_new(request["threads"])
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
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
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
    with backend._running() if backend else contextlib.nullcontext():
        if "torch" in sys.modules:
            _keep_groups()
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


def _look_new(threads: int) -> None:
    """Reset the state that a fork shares with its siblings or inherits from the server."""
    import numpy

    numpy.random.seed()
    if threads > 1:
        import threadpoolctl

        threadpoolctl.threadpool_limits(threads)
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        if threads > 1:
            torch.set_num_threads(threads)
        _keep_groups()
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        old = getattr(sys, name)
        stream = io.TextIOWrapper(io.FileIO(descriptor, "w", False), old.encoding, old.errors, write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tempfile.tempdir = None
    time.tzset()
    multiprocessing.process.ORIGINAL_DIR = os.getcwd()  # type: ignore[attr-defined]


def _keep_groups() -> None:
    """Gloo's destructor can deadlock on the GIL, so no process group is ever destructed."""
    from torch.distributed import distributed_c10d as c10d

    _GROUPS.extend(c10d._world.pg_map)
    create = c10d._new_process_group_helper
    if create.__module__ == __name__:
        return

    def create_and_keep(*args: Any, **kwargs: Any) -> Any:
        _GROUPS.append(made := create(*args, **kwargs))
        return made

    c10d._new_process_group_helper = create_and_keep


def _exit(code: int) -> NoReturn:
    """Do what the interpreter does at exit, except for running torch's destructors."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        link.connect().announce_exit(code)
        _for_open_files("flush")
        del sys.modules["__main__"], sys.modules["__mp_main__"]
        gc.collect()
        _for_open_files("close")
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        ctypes.CDLL(None).fflush(None)
    finally:
        os._exit(code & 0xFF)


def _for_open_files(action: str) -> None:
    """Flush or close every file, outermost first: text wrappers, then archives and compressors, then buffers."""
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, (_IO_BASE, zipfile.ZipFile))}
    found = [item for item in everything if type(item) in kinds]
    found.sort(key=lambda file: (not isinstance(file, io.TextIOBase), type(file).__module__ == "_io"))
    for file in found:
        with contextlib.suppress(Exception):
            if getattr(file, "name", None) not in (0, 1, 2, "<stdin>", "<stdout>", "<stderr>"):
                getattr(file, action)()


def _host_store(port: int, listener: int) -> NoReturn:
    """Serve an attempt's rendezvous, as torchrun's agent does, on a socket that is already listening."""
    import torch
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    _GROUPS.append(
        TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            timeout=timedelta(seconds=60),
            wait_for_workers=False,
            master_listen_fd=listener,
            # Before 2.8, only torch's older server takes a listening socket. Clients cannot tell the two apart.
            use_libuv=versions.release(torch.__version__) >= (2, 8),
        )
    )
    while True:
        signal.pause()
