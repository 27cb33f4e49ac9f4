"""Starts and supervises the node's fork servers, and asks them to fork ranks."""

import asyncio
import contextlib
import functools
import json
import os
import site
import socket
import subprocess
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal

from fleet.system import processes
from workers.child.forkserver import send_order
from workers.child.namespaces import VARIABLE_PREFIX
from workers.errors import NodeError
from workers.node import orphans, run_as
from workers.node.secrets import inheritable

_CAN_FORK = sys.platform == "linux"
"""A fork of a process that has loaded Apple's frameworks is not safe."""
_KEPT = 3
_KEPT_S = 3600.0
_RESERVED_S = 30.0
"""An attempt that has been given a server may wait this long for its other nodes before it forks."""
_RESTART_AFTER_S = 60.0
"""The delay before restarting one of the node's own servers that died during start-up, and may do so again."""
_SINGLE_THREADED = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def entry_point(python: str, module: str, *arguments: str, may_be_old: bool = False) -> list[str]:
    """Return the command that calls `main` in a module of this package, even if the user has a `workers` module."""
    code = (
        f"sys.path.insert(0, {processes.INSTALL_ROOT!r}); import fleet, workers; del sys.path[0]; "
        f"from workers.child.{module} import main; main()"
    )
    if may_be_old:  # Python 3.10 has no -P.
        return [python, "-c", f"import sys; sys.path[:] = filter(None, sys.path); {code}", *arguments]
    return [python, "-P", "-c", f"import sys; {code}", *arguments]


class PreloadError(Exception):
    pass


@dataclass(frozen=True)
class ServerSpec:
    """Describes a fork server. Jobs that need equal ones share a server."""

    kind: Literal["plain", "bare", "lean", "warm"]
    python: str = sys.executable
    preload: tuple[str, ...] = ()
    environment: frozenset[tuple[str, str]] | None = None
    """A job's own variables, which its modules read on import. None stands for the worker's."""
    container: tuple[int, int] | None = None
    """The container that it runs in, as in `View`."""


@dataclass
class Child:
    pid: int
    exited: "asyncio.Future[int | None]"
    """The exit code, negative for a signal, or None if the fork server died and took the child with it."""
    usage: dict[str, float] = field(default_factory=dict)
    """The child's resource usage as the kernel reports it at exit."""
    used_before: dict[str, float] = field(default_factory=dict)
    """How much of that belongs to earlier trials in the same process."""
    siblings: dict[int, "Child"] = field(default_factory=dict, repr=False, compare=False)
    """Its fork server's children, by pid."""

    def pass_on(self, usage: dict[str, float]) -> "Child":
        """Count as having exited with 0, although the process lives on. Returns what stands for it from now on."""
        successor = Child(self.pid, self.exited.get_loop().create_future(), {}, usage, self.siblings)
        self.siblings[self.pid], self.usage = successor, usage
        self.finish(0)
        return successor

    def finish(self, code: int | None) -> None:
        if not self.exited.done():
            self.exited.set_result(code)


class ForkServer:
    def __init__(self, spec: ServerSpec) -> None:
        self._socket, theirs = socket.socketpair()
        self.installed = _installed()
        private = inheritable(os.environ) if spec.environment is None else dict(spec.environment)
        variables = {**private, **dict.fromkeys(_SINGLE_THREADED, "1"), "PYTHONUNBUFFERED": "1"}
        arguments = str(theirs.fileno()), *spec.preload, spec.kind
        command = entry_point(spec.python, "forkserver", *arguments, may_be_old=spec.kind == "bare")
        if spec.container:
            command = entry_point(sys.executable, "namespaces", json.dumps({"container": spec.container}), *command)
            variables = {VARIABLE_PREFIX + name: value for name, value in variables.items()}
            variables |= {name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH", "PYTHONHOME"}}
        with theirs:
            # In its own session, the server survives a kill of the worker's group, and can clean up.
            self._process = orphans.start_session(
                command,
                env=variables,
                # What a job's own modules print as they are imported could hold its secrets.
                stdout=sys.stderr if spec.environment is None else subprocess.DEVNULL,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                **run_as.as_user(),
            )
        self.modules: dict[str, str] | None = None
        self.unsafe: str | None = None
        """Why this server's forks would be broken."""
        self.broken: str | None = None
        """Why the server could not start."""
        self.used_at = time.monotonic()
        self.alive = True
        self._retired = False
        self._booted = asyncio.Event()
        """Set once the server has started or died."""
        self._buffer = b""
        self._starting: deque[asyncio.Future[Child]] = deque()
        self._children: dict[int, Child] = {}

    @property
    def idle_s(self) -> float:
        return 0.0 if self._children or self._starting or not self.modules else time.monotonic() - self.used_at

    @property
    def wants_restart(self) -> bool:
        return not self.alive and (self.modules is not None or time.monotonic() - self.used_at > _RESTART_AFTER_S)

    def listen(self) -> None:
        if not self._booted.is_set():
            asyncio.get_running_loop().add_reader(self._socket, self._read)

    async def boot(self) -> bool:
        """Wait until the server has started or died. Returns whether it can fork."""
        self.listen()
        await self._booted.wait()
        return self.alive

    async def spawn(self, request: dict[str, Any], descriptors: list[int]) -> Child:
        if not await self.boot():
            raise NodeError("its fork server has stopped")
        try:
            send_order(self._socket, request, descriptors)
        except OSError as error:
            raise NodeError(f"its fork server cannot be reached: {error}") from None
        started: asyncio.Future[Child] = asyncio.get_running_loop().create_future()
        self._starting.append(started)
        return await started

    def retire(self) -> None:
        """Stop the server once its last child has exited."""
        self._retired = True
        if self.alive and not self._children and not self._starting:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()
        if not self._children:
            self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)

    def _read(self) -> None:
        try:
            data = self._socket.recv(1 << 16)
        except OSError:
            data = b""
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        try:
            for message in map(json.loads, lines):
                self._handle(message)
        except (ValueError, LookupError, TypeError):  # A preloaded module has written to the wrong descriptor.
            data = b""
        if not data:
            self._handle_exit()
        elif self._retired:
            self.retire()

    def _handle(self, message: dict[str, Any]) -> None:
        if "modules" in message:
            self.modules, self.unsafe, self.used_at = message["modules"], message["unsafe"], time.monotonic()
            self._booted.set()
        elif "broken" in message:
            self.broken = message["broken"]
        elif "started" in message:
            child = Child(message["started"], asyncio.get_running_loop().create_future(), siblings=self._children)
            self._children[child.pid] = child
            if (started := self._starting.popleft()).cancelled():
                processes.kill_group(child.pid)
            else:
                started.set_result(child)
        elif "exited" in message:
            self.used_at = time.monotonic()
            child = self._children.pop(message["exited"])
            child.usage = message.get("usage", {})
            child.finish(message["code"])
        elif not (started := self._starting.popleft()).cancelled():
            started.set_exception(NodeError(message["error"]))

    def _handle_exit(self) -> None:
        self.alive = False
        self._booted.set()
        asyncio.get_running_loop().remove_reader(self._socket)
        for child in self._children.values():
            processes.kill_group(child.pid)
            child.finish(None)
        self._children.clear()
        for started in self._starting:
            if not started.cancelled():
                started.set_exception(NodeError("its fork server has stopped"))
        self.close()
        orphans.started.discard(self._process.pid)
        if self._process.returncode != 0:  # The server could not kill its ranks' descendants.
            orphans.kill_all()


class ForkServerPool:
    """Starts fork servers on demand, restarts dead ones, and retires idle ones."""

    def __init__(self) -> None:
        self._plain = ForkServer(ServerSpec("plain"))
        self._servers = {ServerSpec("warm"): ForkServer(ServerSpec("warm"))} if _CAN_FORK else {}
        """The most recently used server is last."""
        self.torch_users: set[str] = set()
        """Pickled functions that seemed not to need torch, and then imported it."""

    def plain(self) -> ForkServer:
        if not self._plain.alive:
            self._plain = ForkServer(ServerSpec("plain"))
        return self._plain

    async def warm(self, spec: ServerSpec | None = None) -> ForkServer | None:
        """Return a started server, or None if there cannot be one. The default is the node's own, with torch."""
        if not _CAN_FORK:
            return None
        spec = spec or ServerSpec("warm")
        server = self._servers.pop(spec, None) or ForkServer(spec)
        self._servers[spec] = server
        # A server sees neither packages that were upgraded after it started, nor new editable installs.
        if (server.modules and not server.alive) or server.installed != _installed():
            old, server = server, ForkServer(spec)
            self._servers[spec] = server
            await old.boot()
            old.retire()
        if server.alive:
            server.used_at = time.monotonic()
        if await server.boot():
            return server
        if spec.environment is not None and self._servers.get(spec) is server:
            del self._servers[spec]  # A missing package may be installed before the next job.
        if server.broken:
            raise PreloadError(server.broken)
        return None

    def maintain(self) -> None:
        """Start the node's own servers again if they have died, and retire jobs' idle ones, which are large."""
        orphans.reap()
        with contextlib.suppress(OSError):  # The next call tries again.
            if self._plain.wants_restart:
                self._plain = ForkServer(ServerSpec("plain"))
            self._plain.listen()
            for spec, server in list(self._servers.items()):
                if spec.environment is None and server.wants_restart:
                    self._servers[spec] = ForkServer(spec)
                    self._servers[spec].listen()
        idle = [spec for spec, server in self._servers.items() if spec.environment is not None and server.idle_s]
        for position, spec in enumerate(reversed(idle)):
            idle_s = self._servers[spec].idle_s
            if idle_s > _KEPT_S or (position >= _KEPT and idle_s > _RESERVED_S):
                self._servers.pop(spec).retire()

    def retire_within(self, container: tuple[int, int]) -> None:
        for spec in [spec for spec in self._servers if spec.container == container]:
            self._servers.pop(spec).retire()

    def close(self) -> None:
        for server in (*self._servers.values(), self._plain):
            server.close()


def _installed() -> list[list[str]]:
    folders = filter(os.path.isdir, (*site.getsitepackages(), site.getusersitepackages()))
    return [_packages(path, os.stat(path).st_mtime_ns) for path in folders]


@functools.lru_cache(maxsize=8)
def _packages(folder: str, modified_ns: int) -> list[str]:
    return sorted(name for name in os.listdir(folder) if name.endswith((".dist-info", ".pth")))
