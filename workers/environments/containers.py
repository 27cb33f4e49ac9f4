"""Starts containers with Apptainer, and keeps them for restarts and later jobs.

A container's own process is only a shell that waits for the worker to go. Fork servers, ranks and `fleet exec` join
its namespaces. So a rank is still the fork server's child, with its own process id, signals, variables and exit code.
"""

import asyncio
import contextlib
import csv
import io
import os
import shutil
import socket
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from fleet.model.mounts import Mount
from fleet.system import processes
from workers.environments.image_cache import ImageCache
from workers.errors import SetupError
from workers.node import orphans, run_as
from workers.node.context import Node

ROOT = "root"
"""The folder of an image's files, within its entry in the cache."""

_KEPT = 3
_KEPT_S = 3600.0
_START_S = 120.0
_OPTIONS = ("--userns", "--cleanenv", "--no-eval", "--no-mount", "home,tmp,cwd", "--pwd", "/")
_WAIT = "echo $$; read _ <&1"


@dataclass(frozen=True)
class ContainerSpec:
    """Jobs that need equal ones share a container."""

    entry: Path
    binds: tuple[Mount, ...]
    inodes: tuple[tuple[int, int], ...]
    """Those of the binds' sources. A container would go on showing a folder that has been replaced since."""
    has_gpus: bool


def apptainer() -> tuple[str, dict[str, str]]:
    """The program, and the variables to run it with. No APPTAINER_* setting of the worker's or the job's applies."""
    program = shutil.which("apptainer")
    if program is None:
        raise SetupError("apptainer is no longer on the worker's PATH", local=True)
    kept = {
        name: value
        for name, value in os.environ.items()
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_") or name in ("HOME", "LD_LIBRARY_PATH")
    }
    path = [os.path.dirname(os.path.realpath(program)), *os.get_exec_path()]  # Conda puts its helpers beside it.
    return program, {**kept, **run_as.variables(), "PATH": os.pathsep.join(path)}


class Container:
    def __init__(self, node: Node, spec: ContainerSpec) -> None:
        self.users, self.idle_since = 0, time.monotonic()
        self.identity = (0, 0)
        """Its shell's process id, and the number of its mount namespace."""
        self.variables: dict[str, str] = {}
        """The image's own."""
        program, variables = apptainer()
        binds = [word for bind in spec.binds for word in ("--mount", _option(bind))]
        gpus = ["--nv"] if spec.has_gpus else []
        command = [program, "--quiet", "exec", *_OPTIONS, *gpus, *binds, str(spec.entry / ROOT), "/bin/sh", "-c", _WAIT]
        self._socket, theirs = socket.socketpair()
        self._errors = tempfile.TemporaryFile(dir=node.folder)  # noqa: SIM115
        with theirs:
            self._process = orphans.start_session(
                command, env=variables, cwd="/", stdout=theirs, stderr=self._errors, **run_as.as_user()
            )
        self.started = node.in_thread(self._wait_for_start)
        """Why it could not start, or an empty string."""

    @property
    def is_dead(self) -> bool:
        return self.started.done() and bool(self.started.result() or self._process.poll() is not None)

    def stop(self) -> None:
        """This blocks."""
        self._socket.close()
        self._errors.close()
        if self._process.poll() is None:
            processes.kill_group(self._process.pid)
        self._process.wait()
        orphans.started.discard(self._process.pid)

    def _wait_for_start(self) -> str:
        self._socket.settimeout(_START_S)
        try:
            with self._socket.makefile("rb") as lines:  # The image's own scripts may print first.
                pid = int(next(line for line in lines if line.strip().isdigit()))
            self.identity = pid, os.stat(f"/proc/{pid}/ns/mnt").st_ino
            self.variables = parse_variables(Path(f"/proc/{pid}/environ").read_bytes())
        except (OSError, StopIteration) as error:
            said = os.pread(self._errors.fileno(), 1 << 16, 0).decode(errors="replace")
            return " ".join(said.split())[-1000:] or str(error) or "it exited at once"
        return ""


class Containers:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._running: dict[ContainerSpec, Container] = {}
        self.images = ImageCache(node, self._stop_those_of)

    async def open(self, spec: ContainerSpec, stack: contextlib.ExitStack) -> Container:
        """The container is kept at least until the stack is closed."""
        if spec in self._running and self._running[spec].is_dead:
            self._stop(spec)
        container = self._running.get(spec) or self._running.setdefault(spec, Container(self._node, spec))

        def release() -> None:
            container.users, container.idle_since = container.users - 1, time.monotonic()

        container.users += 1
        stack.callback(release)
        if problem := await asyncio.shield(container.started):
            raise SetupError(f"Apptainer cannot start the image on {self._node.name}: {problem}", local=True)
        return container

    async def maintain(self) -> None:
        idle = [spec for spec, each in self._running.items() if each.started.done() and not each.users]
        for position, spec in enumerate(sorted(idle, key=lambda spec: -self._running[spec].idle_since)):
            if position >= _KEPT or time.monotonic() - self._running[spec].idle_since > _KEPT_S:
                self._stop(spec)
        await self.images.trim()

    def _stop_those_of(self, entry: Path) -> None:
        for spec in [spec for spec in self._running if spec.entry == entry]:
            self._stop(spec)

    def _stop(self, spec: ContainerSpec) -> None:
        container = self._running.pop(spec)
        self._node.fork_servers.retire_within(container.identity)
        container.started.add_done_callback(lambda _: self._node.in_thread(container.stop))


def parse_variables(data: bytes) -> dict[str, str]:
    pairs = (os.fsdecode(entry).partition("=") for entry in data.split(b"\0"))
    return {name: value for name, equals, value in pairs if name and equals}


def _option(bind: Mount) -> str:
    """Apptainer reads this as a line of CSV, so a path may hold any character."""
    line = io.StringIO()
    fields = ["type=bind", f"source={bind.source}", f"destination={bind.target}", *["ro"] * bind.read_only]
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()
