"""Turns an exception or an exit code into a `Failure` that says whether the job or the node is at fault."""

import errno
import re
import signal
import traceback
from collections.abc import Iterable
from typing import Literal

from fleet.model import limits
from fleet.model.errors import DamagedCheckpointError, FleetError, StorageError
from fleet.model.failures import MEMORY_LIMIT, NODE_UNFIT, STORAGE_AWAY, Failure
from workers.errors import NodeError, SetupError

_TRACEBACK = "Traceback (most recent call last):"
_NCCL_ABORT = re.compile(
    r"(Watchdog caught collective operation timeout|watchdog thread terminated with exception: (?!CUDA error)"
    r"|Received a dump signal|Observed flight recorder dump signal).*|CUDA error: uncorrectable.*"
)
"""What torch logs when it aborts a rank because of a peer or the hardware. Other CUDA errors are the rank's own."""
_NODE_ERRNOS = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN, errno.EADDRINUSE),
)


def is_node_trouble(error: BaseException) -> bool:
    """Whether the node has run out of something, or its own disk has failed."""
    if isinstance(error, OSError):
        return error.errno in _NODE_ERRNOS
    return isinstance(error, NodeError | MemoryError) or error.args == ("can't start new thread",)


def unfit(node: str, problem: object) -> Failure:
    return Failure("node", NODE_UNFIT, f"node {node} cannot run it for now: {problem}")


def over_memory_limit(limit_bytes: int, used_bytes: int, *, by_kernel: bool) -> Failure:
    used = f"{limits.size(used_bytes)}{' and asked for more' if by_kernel else ''}"
    message = (
        f"killed for passing its memory limit of {limits.size(limit_bytes)}: with its child processes it used {used} "
        "(raise memory_limit, or try a smaller batch or fewer DataLoader workers)"
    )
    return Failure("process", MEMORY_LIMIT, message, exit_code=-signal.SIGKILL)


def from_error(error: BaseException, node: str, *, otherwise: Literal["setup", "process"] = "setup") -> Failure:
    """Classify an exception in the worker. An unexpected exception gets the kind `otherwise`."""
    name = type(error).__name__
    if is_node_trouble(error):
        return unfit(node, str(error) or name)
    if isinstance(error, SetupError):
        return Failure("setup", name, str(error), local=error.local)
    if isinstance(error, StorageError) and error.transient:
        return Failure("node", STORAGE_AWAY, str(error))
    if isinstance(error, FleetError):
        # Each node has its own credentials, endpoint and mounts, so storage may well serve another.
        local = isinstance(error, StorageError) and not isinstance(error, DamagedCheckpointError)
        return Failure("setup", name, str(error), local=local)
    return Failure(otherwise, name, str(error), "".join(traceback.format_exception(error))[-limits.ERROR_CHARS :])


def from_exit(code: int | None, stderr: Iterable[str], *, out_of_memory: bool) -> Failure:
    if code is None:
        return Failure("node", "ForkServerLost", "the node's fork server died, and its ranks with it")
    if code < 0:
        name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
        hint = ""
        if -code == signal.SIGABRT and (said := next(filter(None, map(_NCCL_ABORT.search, stderr)), None)):
            return Failure("process", "DistBackendError", f"NCCL's watchdog aborted it: {said[0]}", exit_code=code)
        if -code == signal.SIGKILL:
            certainty = "the kernel ran out of memory" if out_of_memory else "often a sign of running out of memory"
            hint = f" ({certainty}; try a smaller batch, fewer ranks a node, or fewer DataLoader workers)"
        return Failure("process", name, f"killed by {name}{hint}", exit_code=code)
    lines = [re.sub(r"^\[rank\d+\]: ", "", line) for line in stderr]
    if _TRACEBACK in lines and code == 1:
        block = lines[len(lines) - 1 - lines[::-1].index(_TRACEBACK) :]
        for position, line in enumerate(block[1:], start=1):
            if match := re.match(r"([\w.]+)(?:: (.*))?$", line):
                text = "\n".join(block[: position + 1])[-limits.ERROR_CHARS :]
                kind = match[1].rpartition(".")[2]
                return Failure("process", kind, match[2] or "", text, exit_code=code, echoed=True)
    last = next((f": {line.strip()}" for line in reversed(lines) if line.strip()), "")
    return Failure("process", "ExitCode", f"exited with code {code}{last}", exit_code=code)
