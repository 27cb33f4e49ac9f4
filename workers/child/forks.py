"""Makes a fork start and end as a new interpreter would. It runs in Python 3.10 too, with no library but torch."""

import atexit
import contextlib
import gc
import io
import logging
import multiprocessing.process
import os
import signal
import site
import sys
import tempfile
import threading
import time
import weakref
import zipfile
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

from fleet.system import processes, versions
from workers.child import startup

_GROUPS: list[object] = []
_IO_BASE: Any = io.IOBase.__base__
"""This has the same subclasses as `io.IOBase`, but checking for it does not search every abstract class."""


def prepare() -> None:
    """Do once, in the fork server, the work that would make each fork copy many memory pages."""
    sys.path_importer_cache.clear()  # Each fork looks at the folders afresh.
    # At exit, these would unregister each of torch's operators, which takes longer than all else in a short rank.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.detach()
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        dump = dynamo.dump_compile_times  # This formats its table even if logging is off.
        atexit.unregister(dump)
        atexit.register(lambda: dynamo.log.isEnabledFor(logging.INFO) and dump())


def look_new(threads: int) -> None:
    """Reset the state that a fork shares with its siblings or inherits from the server."""
    if generators := sys.modules.get("numpy.random"):
        generators.seed()
    if threads > 1:
        import threadpoolctl

        threadpoolctl.threadpool_limits(threads)
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        if threads > 1:
            torch.set_num_threads(threads)
        keep_groups()
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        old = getattr(sys, name)
        stream = io.TextIOWrapper(io.FileIO(descriptor, "w", False), old.encoding, old.errors, write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if project := os.environ.get(startup.PROJECT_VARIABLE):
        site.addsitedir(project)
    tempfile.tempdir = None
    time.tzset()
    multiprocessing.process.ORIGINAL_DIR = os.getcwd()  # type: ignore[attr-defined]


def keep_groups() -> None:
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


def has_groups() -> bool:
    return bool(_GROUPS)


def exit_code(stop: SystemExit) -> int:
    """As the interpreter does, this prints a value that is not a number."""
    if stop.code is None or isinstance(stop.code, int):
        return stop.code or 0
    print(stop.code, file=sys.stderr)
    return 1


def end(code: int, announce: Callable[[], None] = lambda: None) -> NoReturn:
    """Do what the interpreter does at exit, except for running torch's destructors."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        announce()
        _for_open_files("flush")
        del sys.modules["__main__"], sys.modules["__mp_main__"]
        gc.collect()
        _for_open_files("close")
        _flush_streams()
    finally:
        os._exit(code & 0xFF)


def flush_files() -> None:
    _for_open_files("flush")
    _flush_streams()


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    processes.libc().fflush(None)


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


def host_store(port: int, listener: int) -> NoReturn:
    """Serve an attempt's rendezvous, as torchrun's agent does."""
    _GROUPS.append(open_store(port, listener))
    while True:
        signal.pause()


def open_store(port: int, listener: int) -> Any:
    """Start torch's store on a socket that is already listening."""
    import torch
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    return TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        timeout=timedelta(seconds=60),
        wait_for_workers=False,
        master_listen_fd=listener,
        # Before 2.8, only torch's older server takes a listening socket. Clients cannot tell the two apart.
        use_libuv=versions.release(torch.__version__) >= (2, 8),
    )
