"""Working out why a process ended, when it did not say."""

import re
import signal
from collections.abc import Iterable

from fleet.model import limits
from fleet.model.state import Failure

_TRACEBACK = "Traceback (most recent call last):"


def from_exit(code: int | None, stderr: Iterable[str], *, out_of_memory: bool) -> Failure:
    if code is None:
        return Failure("node", "ForkServerLost", "the node's fork server died, and its ranks with it")
    if code < 0:
        name = signal.Signals(-code).name if -code in signal.Signals._value2member_map_ else f"signal {-code}"
        hint = ""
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
