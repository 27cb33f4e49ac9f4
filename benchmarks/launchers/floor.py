"""The floor: ranks forked from a process that has imported torch, with no queue, storage, logs or isolation."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.workload import RANKS, ROOT, Workload, check

_COMMAND = [sys.executable, "-P", str(ROOT / "benchmarks/launchers/floor_server.py"), str(RANKS)]
_VARIABLES = {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}


class Floor(contextlib.ExitStack):
    """Its server takes seconds to start, and the first workload waits for that."""

    def __init__(self) -> None:
        super().__init__()
        self._server = subprocess.Popen(
            _COMMAND, env={**os.environ, **_VARIABLES}, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.callback(self._server.wait)
        self.callback(self._server.terminate)

    @contextlib.contextmanager
    def running(self, workload: Workload, max_failures: int = 0) -> Iterator[None]:
        """Start the workload and, after the block, wait for it to succeed."""
        assert self._server.stdin
        assert self._server.stdout
        os.write(self._server.stdin.fileno(), f"{json.dumps([workload.command(None), max_failures])}\n".encode())
        yield
        check(self._server.stdout.readline() == b"succeeded\n", "the bare ranks failed")
