"""The process at a tunnel's far end: it runs a command or a shell, or makes connections to a port.

Its standard output is a socket, which the worker relays. `fleet.client.interactive` is at the other end.
"""

import contextlib
import errno
import functools
import json
import os
import shlex
import signal
import socket
import subprocess
import termios
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from fleet.model.tunnels import STDERR, STDIN, STDOUT, TunnelRequest
from fleet.system import network, processes
from fleet.system.multiplexer import Multiplexer, Stream, in_thread, write_all
from workers.child import namespaces

_MARK_EVERY_S = 0.5
_CONNECT_S = 10.0
_LARGEST_SIZE = 0xFFFF


def main() -> None:
    connection = socket.socket(fileno=1)
    length = int.from_bytes(connection.recv(4, socket.MSG_WAITALL))
    setup = json.loads(connection.recv(length, socket.MSG_WAITALL))
    request, multiplexer = TunnelRequest(**setup["request"]), Multiplexer(connection)
    marking = functools.partial(in_thread, _mark_use, Path(setup["used_file"]), multiplexer)
    if request.kind == "forward":
        processes.raise_file_limit()
        marking(lambda: False)
        _forward(multiplexer, request.port)
    else:
        command = _Command(multiplexer, request, setup)
        marking(command.is_working)
        command.serve()
    os._exit(0)


def _mark_use(file: Path, multiplexer: Multiplexer, is_working: Callable[[], bool]) -> NoReturn:
    frames = -1
    while True:
        with contextlib.suppress(OSError):
            if frames != (frames := multiplexer.frames) or is_working():
                file.touch()
        time.sleep(_MARK_EVERY_S)


def _forward(multiplexer: Multiplexer, port: int) -> None:
    def connect(stream: Stream) -> None:
        errors = []
        for host in ("127.0.0.1", "::1"):
            try:
                connection = socket.create_connection((host, port), _CONNECT_S)
            except OSError as error:
                errors.append(error.strerror or error)
                continue
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream.join_to(connection)
            return
        multiplexer.tell(problem=f"cannot connect to port {port} on the node's loopback: {errors[0]}")
        stream.close()

    multiplexer.tell(network=network.namespace_id())
    multiplexer.run(lambda message: in_thread(connect, multiplexer.stream(message["connect"])))


class _Command:
    def __init__(self, multiplexer: Multiplexer, request: TunnelRequest, setup: dict[str, Any]) -> None:
        """Start it. There must be no thread yet, since a terminal is set up between the fork and the exec."""
        self._multiplexer, self._is_shell = multiplexer, request.kind == "shell"
        self._terminal: int | None = None
        variables = setup["variables"]
        head, *arguments = [setup["shell"]] if self._is_shell else shlex.split(request.command)
        if request.terminal is None:
            (stdin, self._input), (output, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
            self._outputs = {STDOUT: output, STDERR: errors}
        else:
            self._terminal, stdin = os.openpty()
            self._input, self._outputs, stdout, stderr = self._terminal, {STDOUT: self._terminal}, stdin, stdin
            self._resize(request.size)
            variables["TERM"] = request.terminal

        def enter() -> None:
            os.setsid() if request.terminal is None else os.login_tty(0)
            namespaces.enter(setup["view"])
            os.chdir(setup["folder"])

        for number in (signal.SIGHUP, signal.SIGQUIT):  # A worker that was started under nohup ignores them.
            signal.signal(number, signal.SIG_DFL)
        try:
            self._process: subprocess.Popen[bytes] | None = subprocess.Popen(
                [setup["python"] if head in ("python", "python3") else head, *arguments],
                stdin=stdin, stdout=stdout, stderr=stderr, env=variables, preexec_fn=enter,
            )  # fmt: skip
        except OSError as error:
            os.write(stderr, os.fsencode(f"cannot run {head}: {error.strerror}\n"))
            self._process, self._code = None, 127 if error.errno == errno.ENOENT else 126
        except subprocess.SubprocessError:
            os.write(stderr, b"cannot enter the rank's folder or its container\n")
            self._process, self._code = None, 126
        for descriptor in {stdin, stdout, stderr}:
            os.close(descriptor)

    def is_working(self) -> bool:
        """A shell that waits at its prompt is not, whatever it has in the background."""
        if not (self._process and self._is_shell):
            return True
        if self._terminal is not None:
            return os.tcgetpgrp(self._terminal) != self._process.pid
        return bool(processes.children(self._process.pid))

    def serve(self) -> None:
        multiplexer = self._multiplexer
        multiplexer.tell(started=True)
        in_thread(self._pass_input, multiplexer.stream(STDIN))
        outputs = [in_thread(self._pass_output, multiplexer.stream(number), number) for number in self._outputs]
        in_thread(self._listen)
        if self._process:
            while (ended := os.wait())[0] != self._process.pid:  # The others are orphans that it has left.
                pass
            self._code = os.waitstatus_to_exitcode(ended[1])
            processes.kill_descendants({self._process.pid})
        for thread in outputs:
            thread.join()
        multiplexer.tell(exit=self._code if self._code >= 0 else 128 - self._code)

    def _listen(self) -> None:
        try:
            self._multiplexer.run(self._obey)
        finally:  # The tunnel has ended. The fork server kills whatever is outside this group.
            if self._process:
                processes.kill_group(self._process.pid)
            os._exit(0)

    def _obey(self, message: dict[str, Any]) -> None:
        if "size" in message:
            self._resize(message["size"])
        elif "signal" in message and self._process:
            processes.send_signal(-self._process.pid, message["signal"])

    def _resize(self, size: tuple[int, int]) -> None:
        if self._terminal is not None:
            termios.tcsetwinsize(self._terminal, (min(size[0], _LARGEST_SIZE), min(size[1], _LARGEST_SIZE)))

    def _pass_input(self, stream: Stream) -> None:
        stream.copy_to(functools.partial(write_all, self._input))
        if self._terminal is None:
            os.close(self._input)

    def _pass_output(self, stream: Stream, number: int) -> None:
        stream.copy_from(functools.partial(os.read, self._outputs[number]))
        if self._terminal is None:  # If the client has stopped reading, the command gets SIGPIPE.
            os.close(self._outputs[number])
