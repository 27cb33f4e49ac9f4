"""The worker's side of its fork servers."""

import asyncio
import contextlib
import functools
import json
import os
import site
import socket
import subprocess
import sys
from collections import deque
from dataclasses import dataclass
from typing import Any

from fleet.system import processes
from workers.forkserver import send_order

_CAN_FORK = sys.platform == "linux"
"""A fork of a process that has loaded Apple's frameworks is not safe."""
_SINGLE_THREADED = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def entry_point(python: str, module: str, *arguments: str) -> list[str]:
    """The command that calls `main` in one of this package's modules, even if a user's `workers` is on the path."""
    code = (
        f"import sys; sys.path.insert(0, {processes.INSTALL_ROOT!r}); import workers; del sys.path[0]; "
        f"from workers.{module} import main; main()"
    )
    return [python, "-P", "-c", code, *arguments]


@dataclass
class Child:
    pid: int
    exited: "asyncio.Future[int | None]"
    """The exit code, negative for a signal, or None if the fork server died and took the child with it."""


class ForkServer:
    def __init__(self, kind: str) -> None:
        self._socket, theirs = socket.socketpair()
        self.installed = _installed()
        self.environment = dict(os.environ)
        private = {name: value for name, value in os.environ.items() if name != "FLEET_REDIS_URL"}
        with theirs:
            self._process = subprocess.Popen(
                entry_point(sys.executable, "forkserver", str(theirs.fileno()), kind),
                env={**private, **dict.fromkeys(_SINGLE_THREADED, "1"), "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=[theirs.fileno()],
                # In a session of its own, it survives a kill of the worker's group, and cleans up.
                start_new_session=True,
            )
        self.modules: dict[str, str] | None = None
        self.alive = True
        self._retired = False
        self._booted: asyncio.Event | None = None
        self._buffer = b""
        self._starting: deque[asyncio.Future[Child]] = deque()
        self._children: dict[int, Child] = {}

    async def boot(self) -> bool:
        """Wait until the server has started, and say whether it can fork."""
        if self._booted is None:
            self._booted = asyncio.Event()
            asyncio.get_running_loop().add_reader(self._socket, self._read)
        await self._booted.wait()
        return self.alive

    async def spawn(self, request: dict[str, Any], descriptors: list[int]) -> Child:
        if not await self.boot():
            raise OSError("the fork server has stopped")
        send_order(self._socket, request, descriptors)
        started: asyncio.Future[Child] = asyncio.get_running_loop().create_future()
        self._starting.append(started)
        return await started

    def retire(self) -> None:
        """Stop once the last child has."""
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
        for message in map(json.loads, lines):
            self._hear(message)
        if not data:
            self._bury()
        elif self._retired:
            self.retire()

    def _hear(self, message: dict[str, Any]) -> None:
        assert self._booted
        if "modules" in message:
            self.modules = message["modules"]
            self._booted.set()
        elif "started" in message:
            child = Child(message["started"], asyncio.get_running_loop().create_future())
            self._children[child.pid] = child
            if (started := self._starting.popleft()).cancelled():
                processes.kill_group(child.pid)
            else:
                started.set_result(child)
        elif "exited" in message:
            _finish(self._children.pop(message["exited"]), message["code"])
        elif not (started := self._starting.popleft()).cancelled():
            started.set_exception(OSError(message["error"]))

    def _bury(self) -> None:
        assert self._booted
        self.alive = False
        self._booted.set()
        asyncio.get_running_loop().remove_reader(self._socket)
        for child in self._children.values():
            processes.kill_group(child.pid)
            _finish(child, None)
        self._children.clear()
        for started in self._starting:
            if not started.cancelled():
                started.set_exception(OSError("the fork server has stopped"))
        self.close()


class Launcher:
    """Keeps the node's servers going."""

    def __init__(self) -> None:
        self._servers = {kind: ForkServer(kind) for kind in (("warm", "plain") if _CAN_FORK else ("plain",))}
        self.torch_users: set[str] = set()
        """Pickled functions that were taken to have no need of torch, and then imported it."""

    def plain(self) -> ForkServer:
        if not self._servers["plain"].alive:
            self._servers["plain"] = ForkServer("plain")
        return self._servers["plain"]

    async def warm(self, *, lean: bool = False) -> ForkServer | None:
        """The warm server or the lean one, once it has booted, or None where there can be none."""
        if not _CAN_FORK:
            return None
        kind = "lean" if lean else "warm"
        server = self._servers[kind] = self._servers.get(kind) or ForkServer(kind)
        # A server sees neither packages that were upgraded after it started, nor new editable installs.
        if (server.modules and not server.alive) or server.installed != _installed():
            old, server = server, ForkServer(kind)
            self._servers[kind] = server
            await old.boot()
            old.retire()
        return server if await server.boot() else None

    def close(self) -> None:
        for server in self._servers.values():
            server.close()


def _finish(child: Child, code: int | None) -> None:
    if not child.exited.done():
        child.exited.set_result(code)


def _installed() -> list[list[str]]:
    folders = filter(os.path.isdir, (*site.getsitepackages(), site.getusersitepackages()))
    return [_packages(path, os.stat(path).st_mtime_ns) for path in folders]


@functools.lru_cache(maxsize=8)
def _packages(folder: str, modified_ns: int) -> list[str]:
    return sorted(name for name in os.listdir(folder) if name.endswith((".dist-info", ".pth")))
