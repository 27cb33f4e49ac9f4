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

from fleet.launch import hydra, ranks
from fleet.system import processes
from fleet.train import link

_PEER_WENT = re.compile(rb"Horovod has been shut down|Fatal error in (internal|P?MPI)_|MPI_\w+ failed")
_GIVE_WAY_S = 5.0
"""A process that fails shuts Horovod down before it exits, so its peers could exit first and take the blame."""
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def run(command: list[str]) -> None:
    program = ranks.for_this_process(command)
    seat = hydra.join()
    if program:
        _run_here(program, seat)
    else:
        _supervise(command, seat)


def _run_here(program: dict[str, Any], seat: hydra.Seat) -> None:
    succeeded, pid = False, os.getpid()

    @atexit.register  # Horovod finalises MPI at exit too. It registers later, so it goes first.
    def leave() -> None:
        if succeeded and os.getpid() == pid:
            seat.leave()

    try:
        ranks.run_here(program)
        succeeded = True
    except SystemExit as stop:
        succeeded = not stop.code
        raise
    except Exception as error:
        if _PEER_WENT.search(str(error).encode(errors="replace")):
            time.sleep(_GIVE_WAY_S)
        raise


def _supervise(command: list[str], seat: hydra.Seat) -> NoReturn:
    command, environment = ranks.for_another_process(command)
    try:
        child = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, pass_fds=[seat.descriptor])
    except OSError as error:
        ranks.refuse(f"cannot run {command[0]}: {error.strerror}", 126)
    signalled = []

    def forward(number: int, _: object) -> None:
        signalled.append(number)
        child.send_signal(number)

    for number in _FORWARDED:
        signal.signal(number, forward)
    os.close(seat.descriptor)
    if link.SOCKET_VARIABLE in os.environ:
        link.connect().ask("hello", owner=child.pid)  # It is the child that the worker should watch for a stop.
    tail = _relay_errors(child)
    for number in _FORWARDED:
        signal.signal(number, signal.SIG_DFL)
    if child.returncode == 0:
        seat.leave()
    elif _PEER_WENT.search(tail) and not signalled:
        time.sleep(_GIVE_WAY_S)
    _end_as(child.returncode)


def _relay_errors(child: subprocess.Popen[bytes]) -> bytes:
    """Returns the last of them once the child has gone, even if its own children still hold the pipe."""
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


def _end_as(code: int) -> NoReturn:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the child's.
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        processes.send_signal(os.getpid(), -code)
    os._exit(code & 0xFF)
