"""The fork server, which is the parent of every rank. It forks ranks on request, and kills them if the worker dies.

A node runs a warm one that has imported torch, and a plain one that starts any other command. With its first sweep it
adds a lean one for drivers and for trials without torch, whose forks cost a third as much. None may touch CUDA or
threads, since a fork would inherit them broken. A bare one runs in a job's own Python, from 3.10 on, where Fleet's
library cannot.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import sys
import threading
from typing import Any, NoReturn

from fleet.system import processes
from workers.child import namespaces

_WORKING_SET = "workers.child.working_set"
_COMMON = ("numpy.random", "cloudpickle", "fleet.tune", "workers.child.rank")
_PRELOAD = {
    "plain": (),
    "bare": ("torch", "torch._dynamo", "workers.child.bare_rank"),
    "lean": (*_COMMON, "fleet.tune.runtime.driver_process"),
    # torch._dynamo is imported by every optimizer and by DDP, and takes almost as long as torch itself.
    "warm": (
        "torch",
        "torch._dynamo",
        "fleet.train.torch.recovery.obstacles",
        "fleet.train.torch.recovery.units",
        _WORKING_SET,
        *_COMMON,
    ),
}
_SPARE_AFTER_S = 0.1
"""Copying torch's page tables takes 10 ms per rank, so spares are forked once the server has been idle this long."""
_FEWEST_SPARES, _MOST_SPARES = 3, 17
"""Enough for 2 and for 16 ranks, plus their store. Within these bounds there is one spare per running child."""

OFFER = b"K"
"""Begins the line to its worker with which a process whose trial has ended offers itself for the next."""

_BORN_WITH: dict[str, str] = {}
"""The variables that each child inherits, in a form that is quick to compare."""

_Order = tuple[dict[str, Any], list[int]]
"""What a child is to run, and the file descriptors that it is given."""


def main() -> None:
    # A busy worker's descriptor can have a number that is too high for select.
    control, kind = socket.socket(fileno=os.dup(int(sys.argv[1]))), sys.argv[-1]
    os.close(int(sys.argv[1]))
    processes.adopt_orphans()
    runner = "workers.child.bare_rank" if kind == "bare" else "workers.child.rank"
    if _PRELOAD[kind]:
        gc.disable()
        for name in _PRELOAD[kind]:
            importlib.import_module(name)
        _preload(control, sys.argv[2:-1])
        if "torch" in _PRELOAD[kind]:
            with contextlib.suppress(ImportError):  # Some releases of torch import it in the first optimizer step.
                importlib.import_module("torch.profiler._cupti_monitor")
        if kind == "warm":
            _preload_s3()
        sys.modules[runner].prepare_forks()
        # Frozen objects are never visited by a rank's collector, so their pages stay shared.
        gc.freeze()
        gc.enable()
    _BORN_WITH.update(os.environ)
    request = _Server(control, keeps_spares=kind in ("warm", "bare")).serve()
    if "exec" in request:
        _exec(request["exec"])
    sys.modules[runner].run_forked(request)


def _preload_s3() -> None:
    """On a node that is set up for S3, spare each rank that reads from it the start of botocore."""
    if os.environ.get("FLEET_STORAGE", "").startswith("s3://") or any(name.startswith("AWS_") for name in os.environ):
        with contextlib.suppress(Exception):  # A rank that needs it meets the same trouble, and reports it.
            importlib.import_module("fleet.store.objects.s3_session").load_models()


def _preload(control: socket.socket, names: list[str]) -> None:
    """A name may lead to an attribute, since some packages import their heavy parts only when those are asked for."""
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except BaseException as error:
            _say(control, broken=f"cannot preload {name}: {type(error).__name__}: {error}")
            os._exit(1)


def _why_unsafe() -> str | None:
    if _cuda_driver_is_initialised() or ("torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()):
        return "a preloaded module has initialised CUDA"
    return "a preloaded module has started a thread" if threading.active_count() > 1 else None


def _cuda_driver_is_initialised() -> bool:
    """`torch.cuda.is_available()` initialises the driver, which breaks forks, and torch keeps no record of that."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:  # Nothing has loaded it.
        return False
    # Until cuInit has been called, this only returns CUDA_ERROR_NOT_INITIALIZED.
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


class _Server:
    def __init__(self, control: socket.socket, *, keeps_spares: bool) -> None:
        self._control, self._keeps_spares = control, keeps_spares
        self._bell, self._ring = socket.socketpair()
        self._children: set[int] = set()
        self._spares: dict[int, socket.socket] = {}
        """Children that were forked ahead of their requests, and the sockets on which they wait for one."""
        self._working_set = sys.modules.get(_WORKING_SET) if sys.platform == "linux" else None
        self._pages: object = None

    def serve(self) -> dict[str, Any]:
        """Serve requests. This returns only in a new child, with the request that the child is to run."""
        self._ring.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._ring.fileno(), warn_on_full_buffer=False)
        with contextlib.suppress(EOFError, ConnectionError):
            _say(self._control, modules=_top_level_modules(), unsafe=_why_unsafe())
            while True:
                wanted = min(max(len(self._children), _FEWEST_SPARES), _MOST_SPARES) if self._keeps_spares else 0
                wait_s = _SPARE_AFTER_S if len(self._spares) < wanted else None
                ready, _, _ = select.select([self._control, self._bell], [], [], wait_s)
                if self._bell in ready:
                    self._bell.recv(4096)
                    self._reap()
                order = self._start() if self._control in ready else None if ready else self._fork_spare()
                if order:
                    return _become(*order)
        processes.kill_descendants(self._children)
        os._exit(0)

    def _start(self) -> _Order | None:
        order = receive_order(self._control)
        try:
            pid = self._hand_to_spare(order) or self._fork()
        except OSError as error:
            _say(self._control, error=f"cannot fork: {error}")
        else:
            if pid == 0:
                return order
            self._children.add(pid)
            _say(self._control, started=pid)
        for descriptor in order[1]:
            os.close(descriptor)
        return None

    def _fork(self) -> int:
        if (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            for channel in (self._control, self._bell, self._ring, *self._spares.values()):
                channel.close()
        return pid

    def _fork_spare(self) -> _Order | None:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError):  # With no spare, the next request forks, and reports any error.
            if self._working_set and self._pages is None:
                self._pages = self._working_set.measure()
            if pid := self._fork():
                self._spares[pid] = ours
                return None
            ours.close()
            if self._working_set:
                self._working_set.populate(self._pages)
            try:
                return receive_order(theirs)
            except (EOFError, OSError):
                os._exit(0)
        ours.close()
        return None

    def _hand_to_spare(self, order: _Order) -> int | None:
        if not self._spares:
            return None
        pid = next(iter(self._spares))  # The newest may still be populating its pages.
        with self._spares.pop(pid) as channel, contextlib.suppress(OSError):
            send_order(channel, *order)
            return pid
        return None

    def _reap(self) -> None:
        ended = {}
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                if reaped[0] in self._children:
                    self._children.remove(reaped[0])
                    ended[reaped[0]] = os.waitstatus_to_exitcode(reaped[1]), usage_of(reaped[2])
                elif reaped[0] in self._spares:
                    self._spares.pop(reaped[0]).close()
        for pid in {*ended, *processes.children()} - self._children - self._spares.keys():
            processes.kill_group(pid)
        for pid, (code, usage) in ended.items():
            _say(self._control, exited=pid, code=code, usage=usage)


def usage_of(used: Any) -> dict[str, float]:
    cpu_s = used.ru_utime + used.ru_stime
    if sys.platform != "linux":  # macOS gives the peak in bytes, and counts operations on the disk, not blocks.
        return {"cpu_s": cpu_s, "peak_rss": used.ru_maxrss}
    disk = {"disk_read": 512 * used.ru_inblock, "disk_written": 512 * used.ru_oublock}
    return {"cpu_s": cpu_s, "peak_rss": 1024 * used.ru_maxrss, **disk}


def send_order(channel: socket.socket, request: dict[str, Any], descriptors: list[int]) -> None:
    body = json.dumps(request).encode()
    socket.send_fds(channel, [len(body).to_bytes(4, "big")], descriptors)
    channel.sendall(body)


def _become(request: dict[str, Any], descriptors: list[int]) -> dict[str, Any]:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.signal_on_parent_death(signal.SIGKILL)
    # A live rank adopts its own orphans. So any unknown child of the server has outlived its rank.
    processes.adopt_orphans()
    if "store" in request:
        request["store"]["listener"] = descriptors[0]
        return request
    processes.volunteer_for_oom_kill()
    if request.get("held"):  # The worker closes this pipe once it has moved the process into its cgroup.
        with open(descriptors.pop(), "rb") as pipe:
            pipe.read()
    redirect_output(descriptors)
    wanted = request["environment"]
    for name in _BORN_WITH.keys() - wanted.keys():
        del os.environ[name]
    for name, value in wanted.items() - _BORN_WITH.items():
        os.environ[name] = value
    if view := request.get("view"):
        _enter(view)
    os.chdir(request["folder"])
    return request


def redirect_output(descriptors: list[int]) -> None:
    for target, descriptor in enumerate(descriptors, start=1):
        os.dup2(descriptor, target)
        os.close(descriptor)


def _enter(view: dict[str, Any]) -> None:
    try:
        namespaces.enter(view)
    except OSError as error:
        os.write(2, os.fsencode(f"cannot enter the job's container or make its mounts: {error}\n"))
        os._exit(126)


def _exec(command: list[str]) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        os.write(2, os.fsencode(f"cannot run {command[0]}: {error.strerror}\n"))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _top_level_modules() -> dict[str, str]:
    """Return the modules that a fork has already imported, with their files. They hide users' files of those names."""
    origins = {name: getattr(module, "__file__", None) for name, module in sys.modules.items() if "." not in name}
    return {name: origin for name, origin in origins.items() if origin and name != "workers"}


def receive_order(control: socket.socket) -> _Order:
    header, descriptors, _, _ = socket.recv_fds(control, 4, 4)
    size, body = int.from_bytes(header, "big"), b""
    while header and len(body) < size and (chunk := control.recv(size - len(body))):
        body += chunk
    if not header or len(body) < size:
        raise EOFError
    return json.loads(body), descriptors


def _say(control: socket.socket, **message: object) -> None:
    control.sendall(json.dumps(message).encode() + b"\n")
