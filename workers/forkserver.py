"""The parent of every rank. It forks them on request, and outlives the worker just long enough to kill them.

A node runs two: a warm one that has imported torch, and a plain one that starts any other command.
The warm one must touch neither CUDA nor threads, since a fork would inherit them broken.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
from pathlib import Path
from typing import Any, NoReturn

from fleet.system import processes

# torch._dynamo is imported by every optimizer and by DDP, and takes almost as long as torch itself.
_PRELOAD = (
    *("torch", "torch._dynamo", "numpy.random", "cloudpickle"),
    *("fleet.train.torch.stateful", "fleet.tune", "workers.rank"),
)


def main() -> None:
    control, warm = socket.socket(fileno=int(sys.argv[1])), sys.argv[2] == "warm"
    processes.adopt_orphans()
    if warm:
        gc.disable()
        for name in _PRELOAD:
            importlib.import_module(name)
        sys.modules["workers.rank"].prepare_forks()
        # Frozen objects are never visited by a rank's collector, so their pages stay shared.
        gc.freeze()
        gc.enable()
    request = _serve(control)
    if "exec" in request:
        _exec(request["exec"])
    from workers import rank

    rank.run_forked(request)


def _serve(control: socket.socket) -> dict[str, Any]:
    """Returns only in a new child, with what that child is to run."""
    bell, ring = socket.socketpair()
    ring.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(ring.fileno(), warn_on_full_buffer=False)
    children: set[int] = set()
    with contextlib.suppress(EOFError, ConnectionError):
        _say(control, modules=_top_level_modules())
        while True:
            ready, _, _ = select.select([control, bell], [], [])
            if bell in ready:
                bell.recv(4096)
                _reap(control, children)
            if control in ready:
                request, descriptors = _receive(control)
                try:
                    pid = os.fork()
                except OSError as error:
                    _say(control, error=f"cannot fork: {error}")
                else:
                    if pid == 0:
                        signal.set_wakeup_fd(-1)
                        for channel in (control, bell, ring):
                            channel.close()
                        return _become(request, descriptors)
                    children.add(pid)
                    _say(control, started=pid)
                for descriptor in descriptors:
                    os.close(descriptor)
    _kill_everything(children)
    os._exit(0)


def _become(request: dict[str, Any], descriptors: list[int]) -> dict[str, Any]:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.signal_on_parent_death(signal.SIGKILL)
    # While a rank lives, its orphans stay with it. So any stranger among our children outlived its rank.
    processes.adopt_orphans()
    if "store" in request:
        request["store"]["listener"] = descriptors[0]
        return request
    for target, descriptor in enumerate(descriptors, start=1):
        os.dup2(descriptor, target)
        os.close(descriptor)
    wanted = request["environment"]
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in wanted.items() if os.environ.get(name) != value})
    os.chdir(request["folder"])
    return request


def _exec(command: list[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        os.write(2, os.fsencode(f"cannot run {command[0]}: {error.strerror}\n"))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _reap(control: socket.socket, children: set[int]) -> None:
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] in children:
                children.remove(reaped[0])
                ended[reaped[0]] = os.waitstatus_to_exitcode(reaped[1])
    for pid in {*ended, *_children()} - children:
        processes.kill_group(pid)
    for pid, code in ended.items():
        _say(control, exited=pid, code=code)


def _kill_everything(children: set[int]) -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            for pid in {*children, *_children()}:
                processes.kill_group(pid)
            children.discard(os.wait()[0])


def _children() -> list[int]:
    try:
        return [int(pid) for pid in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()]
    except OSError:
        import psutil

        return [child.pid for child in psutil.Process().children()]


def _top_level_modules() -> dict[str, str]:
    """What a fork has imported already, and from where: a user's file of the same name would lose to it."""
    origins = {name: getattr(module, "__file__", None) for name, module in sys.modules.items() if "." not in name}
    return {name: origin for name, origin in origins.items() if origin and name != "workers"}


def _receive(control: socket.socket) -> tuple[dict[str, Any], list[int]]:
    header, descriptors, _, _ = socket.recv_fds(control, 4, 4)
    size, body = int.from_bytes(header), b""
    while header and len(body) < size and (chunk := control.recv(size - len(body))):
        body += chunk
    if not header or len(body) < size:
        raise EOFError
    return json.loads(body), descriptors


def _say(control: socket.socket, **message: object) -> None:
    control.sendall(json.dumps(message).encode() + b"\n")
