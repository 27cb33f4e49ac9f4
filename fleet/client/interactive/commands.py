"""Runs a command or a shell in a rank, on this process's standard streams. Call these from the main thread."""

import contextlib
import functools
import os
import shlex
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterator

from fleet.client.interactive.tunnel import Tunnel
from fleet.client.job import Job
from fleet.model import credentials, limits
from fleet.model.errors import SpecError
from fleet.model.tunnels import STDERR, STDIN, STDOUT
from fleet.system.multiplexer import in_thread, write_all


def execute(job: Job, rank: int, command: list[str]) -> int:
    """Returns the exit code, as a shell would give it."""
    text = shlex.join(command)
    if len(text) > limits.EXEC_CHARS:
        raise SpecError(f"a command has at most {limits.EXEC_CHARS:,} characters; send a script on standard input")
    if credentials.find(text):
        raise SpecError("the command holds a credential, and every user can read the audit log; use standard input")
    return _run(Tunnel(job, rank), job._backend.open_exec, text)


def shell(job: Job, rank: int) -> int:
    """The shell has a terminal if this process's input is one."""
    tunnel = Tunnel(job, rank)
    if not os.isatty(0):
        return _run(tunnel, job._backend.open_shell)
    with _handling(signal.SIGWINCH, lambda: tunnel.messages.put({"size": termios.tcgetwinsize(0)})):
        terminal = os.environ.get("TERM", "dumb"), *termios.tcgetwinsize(0)
        return _run(tunnel, job._backend.open_shell, *terminal, raw=True)


def _run(tunnel: Tunnel, call: Callable[..., None], *arguments: object, raw: bool = False) -> int:
    stdin = tunnel.multiplexer.stream(STDIN)
    shown = {number: tunnel.multiplexer.stream(number) for number in ((STDOUT,) if raw else (STDOUT, STDERR))}

    def interrupt() -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A second Ctrl-C closes the tunnel.
        tunnel.messages.put({"signal": signal.SIGINT})

    with contextlib.closing(tunnel):
        tunnel.open(call, *arguments)
        with _raw_terminal() if raw else _handling(signal.SIGINT, interrupt):
            in_thread(stdin.copy_from, _read_input)
            outputs = [in_thread(shown[number].copy_to, functools.partial(write_all, number)) for number in shown]
            try:
                while "exit" not in (message := tunnel.next_message()):
                    tunnel.multiplexer.tell(**message)
            except Exception:
                _join(outputs)
                raise
            _join(outputs)
    return int(message["exit"])


def _join(threads: list[threading.Thread]) -> None:
    for thread in threads:
        thread.join()


def _read_input(count: int) -> bytes:
    """An input that cannot be read, as under nohup, is an empty one."""
    try:
        return os.read(0, count)
    except OSError:
        return b""


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # Its window has been closed.
            termios.tcsetattr(0, termios.TCSADRAIN, before)


@contextlib.contextmanager
def _handling(number: int, action: Callable[[], None]) -> Iterator[None]:
    before = signal.signal(number, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(number, before)
