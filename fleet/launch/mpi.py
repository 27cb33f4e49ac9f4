"""Running a rank's command as an MPI process, so that it ends as it would have without MPI."""

import atexit
import os
import re
import resource
import select
import signal
import subprocess
import sys
import time
from typing import Any, NoReturn

from fleet.launch import layer_runtime, mpich
from fleet.system import processes
from fleet.train import link

_PEER_FAILED = re.compile(rb"Horovod has been shut down|Fatal error in (internal|P?MPI)_|MPI_\w+ failed")
_PEER_EXIT_WAIT_S = 5.0
"""A process that fails shuts Horovod down before it exits, so its peers could exit first and take the blame."""
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def run(command: list[str]) -> None:
    program = layer_runtime.for_this_process(command)
    membership = mpich.join()
    if program:
        _run_here(program, membership)
    else:
        _supervise(command, membership)


def _run_here(program: dict[str, Any], membership: mpich.Membership) -> None:
    succeeded, pid = False, os.getpid()

    @atexit.register  # Horovod finalises MPI at exit too. It registers later, so it goes first.
    def leave() -> None:
        if succeeded and os.getpid() == pid:
            membership.leave()

    try:
        layer_runtime.run_here(program)
        succeeded = True
    except SystemExit as stop:
        succeeded = not stop.code
        raise
    except Exception as error:
        if _PEER_FAILED.search(str(error).encode(errors="replace")):
            time.sleep(_PEER_EXIT_WAIT_S)
        raise


def _supervise(command: list[str], membership: mpich.Membership) -> NoReturn:
    command, environment = layer_runtime.for_another_process(command)
    try:
        child = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, pass_fds=[membership.descriptor])
    except OSError as error:
        layer_runtime.refuse(f"cannot run {command[0]}: {error.strerror}", 126)
    signalled = []

    def forward(number: int, _: object) -> None:
        signalled.append(number)
        child.send_signal(number)

    for number in _FORWARDED:
        signal.signal(number, forward)
    os.close(membership.descriptor)
    if link.SOCKET_VARIABLE in os.environ:
        link.connect().ask("hello", owner=child.pid)  # It is the child that the worker should watch for a stop.
    tail = _relay_errors(child)
    for number in _FORWARDED:
        signal.signal(number, signal.SIG_DFL)
    if child.returncode == 0:
        membership.leave()
    elif _PEER_FAILED.search(tail) and not signalled:
        time.sleep(_PEER_EXIT_WAIT_S)
    _exit_like_child(child.returncode)


def _relay_errors(child: subprocess.Popen[bytes]) -> bytes:
    """Relay the child's stderr. Returns its tail when the child exits, even if grandchildren hold the pipe."""
    assert child.stderr
    tail = b""
    while True:
        ended = child.poll() is not None
        if select.select([child.stderr], [], [], 0 if ended else 0.02)[0]:
            if not (data := os.read(child.stderr.fileno(), 1 << 16)):
                child.wait()
                return tail
            sys.stderr.buffer.write(data)
            sys.stderr.buffer.flush()
            tail = (tail + data)[-8192:]
        elif ended:
            return tail


def _exit_like_child(code: int) -> NoReturn:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # This process's core dump would overwrite the child's.
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        processes.send_signal(os.getpid(), -code)
    os._exit(code & 0xFF)
