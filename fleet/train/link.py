"""A rank's connection to its worker, over a local socket. `workers.attempt.rank_messages` is the other end.

Each message is one line. A plain report or log is `R` or `L` and then its metrics. Any other message is a JSON
object with an `op`.
"""

import base64
import contextlib
import errno
import importlib.abc
import importlib.machinery
import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from fleet.system import files, pickles, sigterms
from fleet.system.shared_counters import SharedCounters
from fleet.train import failures, pickling, rejoining, step_hooks
from fleet.train.score_times import ScoreTimes

SOCKET_VARIABLE = "FLEET_RANK_SOCKET"
OWNER_VARIABLE = "FLEET_RANK_PID"
RETURN_FILE = "return.pkl"

_links: dict[str, "Link"] = {}

pid = os.getpid()
"""This process's id. Each report needs it twice, and `os.getpid` is a system call."""


def _note_fork() -> None:
    global pid
    pid = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


def connect() -> "Link":
    """This process's link to the worker that started it."""
    address = os.environ[SOCKET_VARIABLE]
    if address not in _links:
        _links[address] = Link(address)
    return _links[address]


def pack(value: object) -> str:
    return base64.b64encode(pickling.with_source(value)).decode()


def unpack(text: str) -> Any:
    return pickles.loads(base64.b64decode(text))


class _Socket(socket.socket):
    pid = 0
    busy = False
    """A message or its reply is in flight. Only code that interrupted it, such as a signal handler, sees this set."""

    def __del__(self) -> None:
        """Close without a ResourceWarning when the socket's thread ends."""
        self.close()


class _ThreadConnection(threading.local):
    """Each thread and each forked child has a connection of its own, so none can take another's reply."""

    socket: _Socket | None = None


class Link:
    def __init__(self, address: str) -> None:
        self._address = address
        self._local = _ThreadConnection()
        self._watched = False
        self._tracer: Any = None
        self.owner = int(os.environ.get(OWNER_VARIABLE, 0))
        self.greeting: dict[str, Any] = self.greet()
        self.folder = Path(self.greeting["folder"])
        self.counters, self.set_up = SharedCounters(self.folder), rejoining.SetUp(self)
        metric = self.greeting.get("snapshot_metric")
        self.score_times = ScoreTimes(metric, self.tell) if metric and self.owner == pid else None

    def reconnect(self) -> None:
        """Follow this process to its next trial. The hooks in torch hold this link and its counters, so those stay."""
        self.close()
        self._address, self._local = os.environ[SOCKET_VARIABLE], _ThreadConnection()
        _links[self._address] = self
        self.greeting = self.greet()
        self.folder, self.set_up = Path(self.greeting["folder"]), rejoining.SetUp(self)
        self.counters.map(self.folder)
        self.counters.enable_stack_dumps()
        self.counters.start_step_timer()
        if self.score_times:
            self.score_times = ScoreTimes(self.greeting["snapshot_metric"], self.tell)
        if self._tracer:
            self._tracer.forget_requests()

    def greet(self) -> Any:
        return self.ask("hello", owner=self.owner, fetches=True)

    def send(self, line: bytes) -> None:
        connection = self._socket()
        connection.busy = True
        connection.sendall(line)
        connection.busy = False

    def tell(self, op: str, **fields: object) -> None:
        self.send(json.dumps({"op": op, **fields}).encode() + b"\n")

    def ask(self, op: str, **fields: object) -> Any:
        return self.exchange(json.dumps({"op": op, **fields}).encode() + b"\n")

    def ask_for_file(self, op: str, **fields: object) -> tuple[Any, int | None]:
        """Return the answer, and the descriptor that the worker has sent with it, if any. The caller closes that."""
        descriptors: list[int] = []
        answer = self.exchange(json.dumps({"op": op, **fields}).encode() + b"\n", descriptors)
        return answer, descriptors[0] if descriptors else None

    def exchange(self, line: bytes, descriptors: list[int] | None = None) -> Any:
        connection = self._socket()
        connection.busy = True
        connection.sendall(line)
        chunks = [b""]
        while not chunks[-1].endswith(b"\n"):
            chunks.append(connection.recv(1 << 16) if descriptors is None else _receive(connection, descriptors))
            if not chunks[-1]:
                raise ConnectionError("this rank's worker has gone")
        connection.busy = False
        return json.loads(b"".join(chunks))

    def watch(self) -> None:
        """Let the worker see this process's step times and, if it stalls, its stack."""
        if not self._watched and self.owner == pid:
            self._watched = True
            self.counters.enable_stack_dumps()
            sigterms.install()
            self.counters.start_step_timer()
            _when_imported("torch", self._count_steps)

    def serve_driver(self) -> None:
        """Run the functions that the job's callbacks send with `execute`, until the callbacks release the rank."""
        number = 0
        while text := self.ask("call", number=number)[0]:
            try:
                only, function = unpack(text)
                answer = pack((True, function() if only in (None, self.greeting["world_rank"]) else None))
            except Exception as error:
                answer = pack((False, failures.describe(error)))
            self.tell("answer", number=number, text=answer)
            number += 1

    def hand_over_return_value(self, data: bytes) -> None:
        with files.replacing(self.folder / RETURN_FILE) as temporary:
            temporary.write_bytes(data)

    def finish_trace(self) -> None:
        if self._tracer:
            self._tracer.finish()

    def fail(self, error: BaseException, kind: str, shown: str = "") -> None:
        self.finish_trace()  # Once the worker knows, this rank is stopped with the rest.
        self.tell("fail", kind=kind, shown=failures.clip(shown), **failures.describe(error))

    def announce_exit(self, code: int) -> None:
        if self.owner == pid:
            with contextlib.suppress(OSError):
                self.tell("exit", code=code)

    def close(self) -> None:
        _links.pop(self._address, None)
        if self._local.socket:
            self._local.socket.close()

    def _socket(self) -> _Socket:
        """This thread's socket. A busy one may hold half a message or get a late reply, so it is replaced."""
        connection = self._local.socket
        if connection is None or connection.busy or connection.pid != pid:
            connection = _Socket(socket.AF_UNIX)
            connection.settimeout(None)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 18)  # Each report counts as about 1 KiB.
            connection.connect(self._address)
            self._local.socket, connection.pid = connection, pid
        return connection

    def _count_steps(self) -> None:
        self._tracer = step_hooks.install(self.counters, self.tell, self._after_step if self.score_times else None)
        if self.set_up.is_alone:
            from fleet.train import replacement_set_up

            replacement_set_up.prepare(self)
        if self.greeting.get("trial"):
            self.tell("torch")  # So that the sweep's next trials here are forked with it.

    def _after_step(self) -> None:
        assert self.score_times
        self.score_times.after_step()


def _receive(connection: socket.socket, descriptors: list[int]) -> bytes:
    data, received, flags, _ = socket.recv_fds(connection, 1 << 16, 1)
    if flags & socket.MSG_CTRUNC:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    for descriptor in received:
        os.set_inheritable(descriptor, False)
    descriptors += received
    return data


def _when_imported(name: str, action: Callable[[], None]) -> None:
    """Run `action` as soon as other code has imported the module."""
    if name in sys.modules:
        action()
        return

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, wanted: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
            spec = importlib.machinery.PathFinder.find_spec(name) if wanted == name else None
            if spec and spec.loader:
                execute = spec.loader.exec_module

                def execute_and_act(module: ModuleType) -> None:
                    execute(module)
                    action()

                spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
            return spec

    sys.meta_path.insert(0, Finder())
